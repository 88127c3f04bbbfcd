//! Several controllers: growing, shrinking, and going on without some of them.

use std::fs;
use std::process::Command;

use moorline::{BoxError, Context, Event, Health, Node, Peer, Runtime, Seed, Tier, Workload};
use moorline_tests::{Member, PATIENCE, column, eventually, leader, throughout, until, until_eq};
use tokio::time::timeout;

use crate::support::*;

fn names(controller: &Member) -> Vec<String> {
    column(&controller.json("controllers ls"), "name")
}

#[test]
fn a_cluster_grows_to_three_and_loses_its_leader_without_restarting_anything() {
    let fleet = fleet();
    let mut all = fleet.controllers(2);
    assert_has(all[1].run("controllers ls").stderr, &["two controllers, no failure is tolerated"]);
    let worker =
        fleet.member("worker").started(&format!("host --controller {} --label work=yes", all[0].contact()));
    all[1].json(&format!("peers add {}", worker.id));
    let rest = "placement.require = ['work == yes']";
    deploy(&fleet, &all[1], "web", IDLE, rest);
    deploy(&fleet, &all[1], "sole", SOLE, &format!("{rest}\nexclusive = true\nlease = '8s'"));
    all.push(fleet.host("c2", &all[1], ""));
    all[1].add_controller(&all[2]);
    assert_eq!(names(&all[2]), ["c0", "c1", "c2"]);

    let gone = leader(&all);
    let mut events = all[(gone + 1) % 3].stream("events");
    until("the stream to begin", || {
        Some(all[gone].json("start web")).and_then(|_| events.next_within(seconds(0.2)))
    });
    all[gone].power_off();
    all[(gone + 2) % 3].json("scale web 2");
    until("the event, on either controller", || events.next().filter(|event| event["action"] == "scale"));
    throughout(seconds(9.0), || assert_eq!(alive(&fleet, "sole").len(), 1));
    started::<1>(&fleet, "sole");
    assert!(started::<2>(&fleet, "web").iter().all(|start| start.process.is_running()));

    all[gone].restart();
    assert_eq!(column(&all[gone].json("workloads"), "replicas"), ["1", "2"]);
}

#[test]
fn without_a_quorum_calls_fail_and_stale_reads_say_what_they_are() {
    let fleet = fleet();
    let mut all = fleet.controllers(3);
    deploy(&fleet, &all[0], "web", IDLE, "");
    all[1].kill();
    all[2].kill();
    until_eq(true, || all[0].run("workloads").stdout.contains("no-quorum"));
    assert_has(all[0].run("scale web 3").error(1, "no-quorum"), &["1 of 3", "nothing was changed"]);
    let stale = all[0].run("workloads --stale");
    assert_has(&stale.stderr, &["may be out of date"]);
    let stale = stale.json();
    assert_eq!([column(&stale, "name"), column(&stale, "stale")], [["web"], ["true"]]);
    assert_eq!(column(&all[0].json("controllers ls --stale"), "leader"), ["false"; 3]);
    assert_eq!(all[0].json("id --stale"), all[0].json("id"));

    all[2].restart();
    leader(&all);
    all[0].run("scale web 3 --stale").error(2, "invalid");
    assert_eq!(column(&all[2].json("workloads"), "replicas"), ["1"]);
}

#[test]
fn a_dead_controller_and_the_leader_can_be_removed_but_not_the_quorum() {
    let fleet = fleet();
    let mut all = fleet.controllers(3);
    let paired = fleet.host("paired", &all[0], "");
    all[0].json(&format!("peers add {}", paired.addr()));
    assert_has(all[1].run("controllers add paired").error(1, "conflict"), &["`pinned`"]);
    all[2].freeze();
    assert_has(all[0].run("controllers remove c1").error(1, "conflict"), &["no quorum", "c2"]);
    all[2].kill();
    all[1].json("controllers remove c2");

    let first = leader(&all);
    all[first].json(&format!("controllers remove c{first}"));
    let last = &all[1 - first];
    assert_eq!(names(last), [last.name.as_str()]);
    assert_has(
        last.run(&format!("controllers remove {}", last.name)).error(1, "conflict"),
        &["only controller"],
    );

    // The dead one learns of its removal when it is back, and both go on as hosts.
    all[2].restart();
    for removed in [&all[first], &all[2]] {
        until_eq(false, || removed.dir.join("log.redb").exists());
        removed.run("nodes").error(1, "not-controller");
        until_eq("healthy", || all[1 - first].sees(removed)["health"].clone());
    }
    all[1 - first].add_controller(&all[first]);
}

#[test]
fn a_change_of_controllers_is_finished_after_a_crash_in_the_middle_of_it() {
    let fleet = fleet();
    let mut all = fleet.controllers(3);
    let states = |member: &Member| {
        let listed = member.run("controllers ls");
        serde_json::from_str(&listed.stdout)
            .ok()
            .filter(serde_json::Value::is_array)
            .map(|rows| column(&rows, "state"))
    };
    let mut fourth = fleet.host("c3", &all[0], "");
    all[0].json(&format!("peers add {} pinned {}", fourth.addr(), fourth.id));
    until_eq("healthy", || all[0].sees(&fourth)["health"].clone());

    // The newcomer dies once it is a member and before it votes, and then the leader does.
    let _adding = all[0].stream("controllers add c3");
    until("the new member", || states(&all[0]).filter(|states| states.len() == 4));
    fourth.kill();
    let dead = leader(&all);
    all[dead].kill();
    fourth.restart();
    let witness = (dead + 1) % 3;
    until_eq(Some(vec!["voting".to_owned(); 4]), || states(&all[witness]));
    all[dead].restart();

    // The leader dies as soon as a removal is in the ledger.
    until_eq(vec!["true"; 4], || column(&all[witness].json("controllers ls"), "reachable"));
    all.push(fourth);
    let dead = leader(&all);
    let (leaving, witness) = ((dead + 1) % 4, (dead + 2) % 4);
    all[leaving].freeze();
    let _removing = all[witness].stream(&format!("controllers remove c{leaving}"));
    until("the removal", || states(&all[witness]).filter(|states| *states != ["voting"; 4]));
    all[dead].kill();
    all[leaving].thaw();
    all[dead].restart();
    until_eq(Some(vec!["voting".to_owned(); 3]), || states(&all[witness]));
    until_eq(false, || all[leaving].dir.join("log.redb").exists());
    deploy(&fleet, &all[dead], "web", IDLE, "");
}

#[test]
fn a_host_that_slept_while_every_controller_was_replaced_follows_the_chain() {
    let fleet = fleet();
    let mut first = fleet.up("first", "--no-host");
    let mut sleeper = fleet.host("sleeper", &first, "--label work=yes");
    first.trust([&sleeper]);
    sleeper.terminate();
    let second = fleet.host("second", &first, "");
    first.add_controller(&second);
    second.json("controllers remove first");
    first.power_off();
    let third = fleet.host("third", &second, "");
    second.add_controller(&third);
    third.json("controllers remove second");

    sleeper.restart();
    deploy(&fleet, &third, "web", IDLE, "placement.require = ['work == yes']");
    assert_eq!(started::<1>(&fleet, "web")[0].node, sleeper.id);
}

#[test]
fn a_former_controller_sends_a_host_that_only_dials_on_to_its_successor() {
    let fleet = fleet();
    let first = fleet.up("first", "");
    let mut sleeper = fleet.member("sleeper").started(&format!("host --controller {}", first.contact()));
    first.json(&format!("peers add {}", sleeper.id));
    sleeper.terminate();
    let second = fleet.host("second", &first, "");
    first.add_controller(&second);
    first.json("controllers remove first");
    sleeper.restart();
    until_eq("healthy", || second.sees(&sleeper)["health"].clone());
}

#[test]
fn a_host_refuses_a_controller_once_it_knows_of_its_removal() {
    let fleet = fleet();
    let mut old = fleet.up("old", "--no-host");
    let mut host = fleet.host("host", &old, "--label work=yes");
    old.trust([&host]);
    old.terminate();
    let copy = fleet.path("copy");
    assert!(Command::new("cp").arg("-a").args([&old.dir, &copy]).status().unwrap().success());
    old.restart();
    let mut new = fleet.host("new", &old, "");
    old.add_controller(&new);
    new.json("controllers remove old");
    deploy(&fleet, &new, "web", IDLE, "placement.require = ['work == yes']");
    for member in [&mut new, &mut old, &mut host] {
        member.terminate();
    }

    // The removed key comes back as a leader, and the host still has it on its command line.
    fs::remove_dir_all(&old.dir).and_then(|()| fs::rename(copy, &old.dir)).unwrap();
    host.restart();
    old.restart();
    until_eq("not-enrolled", || old.sees(&host)["problem"]["code"].clone());
    assert_eq!(alive(&fleet, "web").len(), 1);
}

#[test]
fn peer_files_on_two_controllers_do_not_fight_nor_unseat_anyone() {
    let fleet = fleet();
    let mut first = fleet.up("first", "--peers first.peers");
    let (second, host) =
        (fleet.host("second", &first, "--peers second.peers"), fleet.host("host", &first, ""));
    let list = |own: &str, tier: &str| {
        format!("{} {own} {}\n{} {tier} {}\n", second.addr(), second.id, host.addr(), host.id)
    };
    fleet.write("first.peers", list("pinned", "paired"));
    until_eq("healthy", || first.sees(&second)["health"].clone());
    first.json("controllers add second");
    fleet.write("second.peers", list("paired", "pinned"));
    until_eq("pinned", || first.sees(&host)["tier"].clone());
    assert_eq!(column(&first.json("controllers ls"), "state"), ["voting"; 2]);
    assert_has(
        first.sees(&second)["problem"].to_string(),
        &["only `paired`", "still votes", "controllers remove second"],
    );

    first.terminate();
    first.restart();
    until_eq(Some(0), || second.run("nodes").status);
    throughout(seconds(2.0), || assert_eq!(second.sees(&host)["tier"], "pinned"));
    fleet.write("first.peers", format!("{} paired {}\n", host.addr(), host.id));
    until_eq("paired", || second.sees(&host)["tier"].clone());
    assert_eq!(names(&first), ["first", "second"]);
}

#[test]
fn a_damaged_controller_is_refused_by_name_and_rebuilt_from_the_others() {
    let fleet = fleet();
    let mut all = fleet.controllers(3);
    deploy(&fleet, &all[0], "web", IDLE, "replicas = 0");
    all[2].terminate();
    fs::write(all[2].dir.join("log.redb"), "rubbish").unwrap();
    assert_has(all[2].run("host --listen 127.0.0.1:0").error(1, "damaged"), &["c2/log.redb"]);

    // It keeps its key and has forgotten its votes, so it must not become a member again unasked.
    for file in ["log.redb", "store.redb", "format"] {
        fs::remove_file(all[2].dir.join(file)).unwrap();
    }
    all[2].restart();
    until_eq("damaged", || all[0].json("controllers ls")[2]["problem"]["code"].clone());
    all[2].run("nodes").error(1, "not-controller");
    all[0].json("controllers remove c2");
    all[0].json("controllers add c2");
    all[0].kill();
    until_eq(Some(0), || all[2].run("scale web 1").status);
}

struct Lamp;

impl Runtime for Lamp {
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        ctx.log("lit");
        ctx.stopped().await;
        Ok(())
    }
}

async fn add_controller(first: &Node, builder: moorline::NodeBuilder) -> Node {
    let (plane, node) =
        (first.plane(), builder.listen("127.0.0.1:0").obey(contact(first)).start().await.unwrap());
    plane.add_peer(Peer::by_key(node.id(), Tier::Pinned)).await.unwrap();
    eventually("the host", async || plane.node(node.id()).await.ok().filter(|n| n.health == Health::Healthy))
        .await;
    plane.add_controller(node.id()).await.unwrap();
    node
}

#[tokio::test(flavor = "multi_thread")]
async fn a_seed_is_used_while_another_controller_leads() {
    let fleet = fleet();
    let first = Node::controller(fleet.path("first")).listen("127.0.0.1:0").start().await.unwrap();
    let lamp = Seed::new("porch", Tier::Paired).runtime("lamp", Lamp);
    let second = add_controller(&first, Node::host(fleet.path("second")).seed(lamp)).await;
    let (plane, mut events) = (first.plane(), second.plane().events());
    let glow = plane.apply(Workload::custom("glow", "lamp")).await.unwrap();
    timeout(PATIENCE, glow.ready()).await.unwrap().unwrap();
    assert_eq!(plane.instances(None).await.unwrap()[0].node_name.as_deref(), Some("porch"));
    assert_eq!(
        timeout(PATIENCE, second.plane().logs("glow").follow(true).next())
            .await
            .unwrap()
            .unwrap()
            .unwrap()
            .line,
        "lit"
    );
    while !matches!(timeout(PATIENCE, events.next()).await.unwrap().unwrap(), Event::Instance(instance) if instance.ready)
    {
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_ledger_and_a_call_larger_than_a_frame_reach_the_other_controller() {
    let fleet = fleet();
    let first = Node::controller(fleet.path("first")).listen("127.0.0.1:0").start().await.unwrap();
    let bulky = |stem: &'static str| {
        (0..100).map(move |n| {
            Workload::task("idle").named(&format!("{stem}{n}")).env("PAD", "x".repeat(90_000)).replicas(0)
        })
    };
    first.plane().apply_all(bulky("a")).await.unwrap();
    let second = add_controller(&first, Node::host(fleet.path("second"))).await;
    second.plane().apply_all(bulky("b")).await.unwrap();
    first.shutdown().await.unwrap();
    let own_copy = async || second.plane().stale().workloads().await.ok().filter(|all| all.len() == 200);
    eventually("its own copy", own_copy).await;
}
