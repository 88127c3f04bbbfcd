//! Machines that form a cluster by themselves, and upgrades of the application on them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::{Child, Command};

use moorline::{ErrorCode, JobState, Node, Plane};
use moorline_tests::{ClosedPort, Fleet, Member, Process, column, eventually, until, until_eq};
use rustix::process::Signal;

use crate::support::*;

/// Addresses on loopback that no other test has: the port is held on 127.0.0.1.
fn addresses<const N: usize>(port: &ClosedPort) -> [String; N] {
    std::array::from_fn(|n| format!("127.0.0.{}:{}", n + 2, port.addr.port()))
}

fn start(fleet: &Fleet, name: &str, listen: &str, list: &[String]) -> Member {
    fleet
        .member(name)
        .started(&format!("up --listen {listen} --members {} --cluster-secret-file secret", list.join(",")))
}

fn voters(member: &Member) -> BTreeSet<String> {
    let rows: Vec<serde_json::Value> =
        serde_json::from_str(&member.run("controllers ls").stdout).unwrap_or_default();
    rows.iter()
        .map(
            |row| if row["state"] == "voting" { row["id"].as_str().unwrap().into() } else { row.to_string() },
        )
        .collect()
}

fn ids<'a>(members: impl IntoIterator<Item = &'a Member>) -> BTreeSet<String> {
    members.into_iter().map(|member| member.id.clone()).collect()
}

#[test]
fn members_wait_for_each_other_take_in_a_host_and_give_a_wiped_one_its_place_back() {
    let (fleet, port) = (fleet(), ClosedPort::reserve());
    let [a, b, c, d] = addresses(&port);
    let list = [a.clone(), b.clone(), c.clone()];
    fleet.write("secret", fleet.run("cluster-secret --json").stdout);
    let unlisted = start(&fleet, "d", &d, &list);
    let mut members = vec![start(&fleet, "c", &c, &list), start(&fleet, "a", &a, &list)];
    assert_has(members[0].run("nodes").error(1, "no-quorum"), &[&format!("{b} does not answer")]);
    members.push(start(&fleet, "b", &b, &list));
    until_eq(ids(&members), || voters(&unlisted));

    deploy(&fleet, &unlisted, "web", IDLE, "replicas = 4");
    assert_eq!(column(&unlisted.json("nodes"), "tier"), ["pinned"; 4]);
    unlisted.run("join-secret show").error(1, "forbidden");
    members[0].run("controllers add d").error(1, "conflict");

    let mut wiped = members.remove(0);
    wiped.power_off();
    fs::remove_dir_all(&wiped.dir).unwrap();
    drop(wiped);
    members.push(start(&fleet, "c2", &c, &list));
    until_eq(ids(&members), || voters(&members[2]));
    assert_eq!(column(&members[2].json("workloads"), "name"), ["web"]);
}

#[test]
fn a_weak_secret_and_a_list_without_one_are_refused() {
    let fleet = fleet();
    let up = "up --json --listen 127.0.0.1:0 --members 127.0.0.1:1";
    fleet.write("secret", "hunter2\n");
    assert_has(
        fleet.run(&format!("{up} --cluster-secret-file secret")).error(2, "invalid-file"),
        &["too weak"],
    );
    assert_has(fleet.run(up).error(2, "invalid"), &["moorline cluster-secret"]);
}

#[test]
fn an_invitation_for_a_controller_gives_a_voter_in_one_paste() {
    let fleet = fleet();
    let first = fleet.up("c0", "");
    let token = first.invite("--controller --uses 2");
    let others = ["c1", "c2"]
        .map(|name| fleet.member(name).started(&format!("host --join {token} --listen 127.0.0.1:0")));
    until_eq(ids(others.iter().chain([&first])), || voters(&others[1]));
}

#[tokio::test]
async fn a_node_takes_the_applications_key_and_no_other_afterwards() {
    let dir = tempfile::tempdir().unwrap();
    let address = std::net::SocketAddr::from(([127, 0, 0, 1], 0));
    // The first test vector of RFC 8032.
    let key = hex::decode("9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60").unwrap();
    let node =
        Node::controller(&dir).identity(key.try_into().unwrap()).listen(address).start().await.unwrap();
    assert_eq!(node.id().to_hex(), "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a");
    node.stop_all().await.unwrap();
    assert_eq!(
        Node::controller(&dir).identity([1; 32]).start().await.unwrap_err().code(),
        ErrorCode::Conflict
    );
}

/// One process of the example.
struct Replica(Child);

impl Drop for Replica {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_example_is_upgraded_under_load_and_no_job_fails_or_runs_twice() {
    let (fleet, port) = (fleet(), ClosedPort::reserve());
    let list = addresses::<4>(&port);
    let secret = Node::new_cluster_secret().unwrap();
    let start = |program: &str, n: usize| {
        let mut command = Command::new(program);
        command
            .arg(fleet.path(&format!("m{n}")))
            .arg(&list[n])
            .env("MEMBERS", list[..3].join(","))
            .env("SECRET", &secret);
        Replica(
            command
                .stdout(File::options().create(true).append(true).open(fleet.path("runs")).unwrap())
                .spawn()
                .unwrap(),
        )
    };
    let (old, new) = (env!("CARGO_BIN_EXE_replicas-under-test"), env!("CARGO_BIN_EXE_replicas-2-under-test"));
    let mut replicas = [0, 1, 2].map(|n| start(old, n));
    // The load comes from a member that runs no work, and stays up.
    let member = Node::member(fleet.path("load"))
        .members(&list[..3])
        .cluster_secret(&secret)
        .listen(&list[3])
        .no_host();
    let node = member.start().await.unwrap();
    let plane = node.plane();
    eventually("the schedule", async || plane.schedule_info("nightly").await.ok()).await;

    let (stop, stopped) = tokio::sync::watch::channel(false);
    let load = async |plane: Plane, stopped: tokio::sync::watch::Receiver<bool>| {
        while !*stopped.borrow() {
            match plane.run_schedule("nightly").await {
                Ok(job) => assert_eq!(job.result().await.unwrap(), b"55"),
                // The controller that it had asked was stopping.
                Err(error) => assert_eq!(error.code(), ErrorCode::Unconfirmed, "{error}"),
            }
        }
    };
    let loads = [(); 4].map(|()| tokio::spawn(load(plane.clone(), stopped.clone())));
    let some_more = async || {
        let before = fleet.lines("runs").len();
        eventually("more runs", async || (fleet.lines("runs").len() > before + 100).then_some(())).await
    };
    for (n, replica) in replicas.iter_mut().enumerate() {
        some_more().await;
        Process(replica.0.id()).signal(Signal::INT);
        assert!(until("its exit", || replica.0.try_wait().unwrap()).success());
        *replica = start(new, n);
        eventually("its return", async || {
            let nodes = plane.nodes().await.ok()?;
            let upgraded =
                nodes.iter().filter(|node| node.runtimes.iter().any(|runtime| runtime == "job:count@2"));
            (upgraded.count() == n + 1).then_some(())
        })
        .await;
    }
    some_more().await;
    stop.send(true).unwrap();
    futures::future::try_join_all(loads).await.unwrap();

    let jobs = eventually("the last jobs", async || {
        plane.jobs().await.ok().filter(|jobs| jobs.iter().all(|job| job.state.is_finished()))
    })
    .await;
    let flawed =
        Vec::from_iter(jobs.iter().filter(|job| job.state != JobState::Succeeded || job.attempts != 1));
    assert!(flawed.is_empty(), "{flawed:#?}");
    let runs = fleet.lines("runs");
    assert_eq!((runs.len(), BTreeSet::from_iter(&runs).len()), (jobs.len(), jobs.len()));
    assert_eq!(
        BTreeSet::from_iter(jobs.iter().map(|job| &*job.runtime)),
        ["job:count", "job:count@2", "job:nightly"].into()
    );
    assert_eq!(plane.schedule_info("nightly").await.unwrap().cron.unwrap(), "0 4 * * *");
}
