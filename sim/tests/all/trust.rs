//! The rules of `docs/trust.md`, by number. What a host checks of each message is tested in the kernel.

use moorline::{BoxError, Context, ErrorCode, Health, Node, Peer, Runtime, Seed, SyncReport, Tier, Workload};
use moorline_kernel::api::{Reply, Request};
use moorline_kernel::limits::DIAL_DEADLINE;
use moorline_sim::{Cluster, Setup, Sim};

use crate::{Script, fleet, secs, web};

use Tier::{Discovered, Paired, Pinned};

fn with_stranger(hosts: usize) -> Sim {
    Sim::new(Setup::new(1).hosts(hosts).stranger())
}

fn codes(report: &SyncReport) -> Vec<(&str, ErrorCode)> {
    report.failed.iter().map(|failure| (failure.addr.as_deref().unwrap_or(""), failure.code)).collect()
}

fn set_tier(sim: &mut Sim, node: &str, tier: Tier) -> bool {
    sim.call(Request::SetTier { node: sim.id(node), tier }).unwrap() == Reply::Known(true)
}

fn restart_controller(sim: &mut Sim) {
    sim.power_off("c0");
    sim.say("restart node=c0");
}

#[test]
fn rule_1_nothing_is_placed_on_a_discovered_host_whatever_it_or_the_workload_says() {
    assert!(Discovered < Paired && Paired < Pinned);
    let mut sim = with_stranger(1);
    sim.say("peers list=[h0/discovered] keep=[]");
    sim.say("lie node=h0");
    sim.apply(Workload::process("web", ["web"]).require("tier == pinned").min_tier(Discovered)).unwrap();
    sim.run_for(secs(30)).unwrap();
    let liar = sim.node("h0");
    assert_eq!((liar.tier, liar.health, &*liar.labels["tier"]), (Discovered, Health::Healthy, "pinned"));
    assert!(sim.why_pending().contains("1 host is below tier `paired`"));
    assert_eq!(sim.running(), []);
}

#[test]
fn rule_1_a_workload_may_ask_for_a_higher_tier() {
    let mut sim = with_stranger(2);
    sim.say("peers list=[h0/paired,h1/pinned/key] keep=[]");
    sim.deploy(web(3).min_tier(Pinned));
    assert_eq!(sim.places(), ["h1"; 3]);
}

#[test]
fn rule_2_the_list_raises_lowers_and_drops() {
    let mut sim = with_stranger(3);
    sim.say("peers list=[h0/paired,h1/pinned,h2/pinned] keep=[]");
    let report = sim.apply_peers([Peer::new("h0", Pinned), Peer::new("h1", Paired)]).unwrap();
    let mut changes: Vec<_> = report.changes.iter().map(|c| (&*c.name, c.from, c.to)).collect();
    changes.sort();
    assert_eq!(changes, [("h0", Paired, Pinned), ("h1", Pinned, Paired), ("h2", Pinned, Discovered)]);
    assert_eq!(["h0", "h1", "h2"].map(|name| sim.node(name).tier), [Pinned, Paired, Discovered]);
}

#[test]
fn rule_3_demotion_evicts_nothing_and_adds_nothing() {
    let mut sim = fleet(1);
    let fence = sim.deploy(web(1))[0].fence;
    sim.apply_peers([]).unwrap();
    sim.say("kill node=h0");
    sim.say("scale name=web replicas=2");
    sim.run_for(secs(60)).unwrap();
    assert_eq!(sim.running().iter().map(|run| (run.fence, run.restarts)).collect::<Vec<_>>(), [(fence, 1)]);
    assert_eq!((sim.node("h0").tier, sim.instances().unwrap()[0].restarts), (Discovered, 1));
    assert!(sim.why_pending().contains("below tier"));

    sim.say("stop name=web");
    assert_eq!(sim.running(), []);
    sim.say("unload name=web");
    assert_eq!((sim.workloads().unwrap().len(), sim.node("h0").instances), (0, 0));
}

#[test]
fn rule_4_a_sync_leaves_alone_controllers_and_kept_addresses() {
    let mut sim = fleet(2);
    sim.say("peers list=[] keep=[h0]");
    assert_eq!(["c0", "h0", "h1"].map(|name| sim.tier(name)), [Pinned, Paired, Discovered]);
    sim.say("peers list=[c0/paired,h0/discovered/key-only] keep=[h0]");
    assert_eq!(["c0", "h0"].map(|name| sim.tier(name)), [Paired, Discovered]);
}

#[test]
fn rule_5_a_pin_gives_its_tier_to_that_key_only() {
    let mut sim = with_stranger(2);
    sim.say("peers list=[h0/paired] keep=[]");
    let pin = Peer::new("h0", Pinned).with_key(sim.id("h1"));
    let report = sim.apply_peers([pin.clone()]).unwrap();
    assert_eq!(codes(&report), [("h0:7420", ErrorCode::KeyMismatch)]);
    assert_eq!((sim.tier("h0"), sim.tier("h1")), (Discovered, Pinned));
    // The machine that answered has not described the pinned key.
    assert!(sim.node("h1").runtimes.is_empty());

    sim.apply_peers([pin, Peer::by_key(sim.id("h0"), Paired)]).unwrap();
    assert_eq!(sim.tier("h0"), Paired);
}

#[test]
fn rule_6_a_binding_outlives_restarts_clocks_and_its_entry() {
    let mut sim = with_stranger(1);
    sim.apply_peers([Peer::new("H0", Paired)]).unwrap();
    restart_controller(&mut sim);
    sim.apply_peers([]).unwrap();
    sim.say("swap a=h0 b=x0");
    sim.say("wall-jump node=c0 seconds=-2000000000");
    restart_controller(&mut sim);

    let report = sim.apply_peers([Peer::new("h0.:7420", Paired)]).unwrap();
    assert_eq!(codes(&report), [("h0:7420", ErrorCode::KeyMismatch)]);
    for part in [sim.id("h0").to_string(), sim.id("x0").to_string(), "moorline peers forget h0:7420".into()] {
        assert!(report.failed[0].message.contains(&part), "{:?}", report.failed);
    }
    sim.run_for(secs(120)).unwrap();
    assert_eq!((sim.tier("h0"), sim.tier("x0")), (Paired, Discovered));

    sim.say("forget node=h0");
    assert_eq!((sim.tier("h0"), sim.tier("x0")), (Discovered, Paired));
}

#[test]
fn rule_6_pinned_without_a_key_works_and_shows_the_line_to_write() {
    let mut sim = with_stranger(1);
    let report = sim.apply_peers([Peer::new("h0", Pinned)]).unwrap();
    assert_eq!(sim.tier("h0"), Pinned);
    assert!(report.warnings[0].ends_with(&format!("h0:7420 pinned {}", sim.id("h0"))), "{report:?}");
}

#[test]
fn rule_6_a_full_disk_never_reopens_first_use() {
    // A call is refused while the log's disk refuses a write.
    let sync = |sim: &mut Sim| loop {
        match sim.trust_all() {
            Ok(report) => return report,
            Err(error) => assert!(sim.now() < secs(300), "{error}"),
        }
        sim.run_for(secs(1)).unwrap();
    };
    for crash in ["now", "before-sync", "after-sync", "before-send"] {
        let mut sim = with_stranger(1);
        sim.say("disk node=c0 fault=failing");
        sync(&mut sim);
        sim.act(&format!("reboot node=c0 aim={crash}").parse().unwrap());
        sim.run_for(secs(5)).unwrap();
        sim.say("swap a=h0 b=x0");
        restart_controller(&mut sim);
        assert_eq!(codes(&sync(&mut sim)), [("h0:7420", ErrorCode::KeyMismatch)], "{crash}");
    }
}

#[test]
fn rule_7_a_key_gets_its_lowest_tier_wherever_it_connects_from() {
    let mut sim = with_stranger(2);
    sim.say("peers list=[h0/pinned,h0/paired/key-only,h1/pinned] keep=[]");
    sim.say("swap a=h0 b=h1");
    sim.run_for(secs(30)).unwrap();
    let shown = ["h0", "h1"].map(|name| sim.node(name)).map(|node| (node.tier, node.health));
    assert_eq!(shown, [(Paired, Health::Healthy), (Pinned, Health::Healthy)]);
}

#[test]
fn rule_7_a_host_that_dials_in_is_matched_by_key_only() {
    let mut sim = Sim::new(Setup::new(1).hosts(1).dial_only("h0"));
    sim.apply_peers([Peer::new("h0", Pinned)]).unwrap();
    assert_eq!((sim.node("h0").tier, sim.node("h0").health), (Discovered, Health::Healthy));
    sim.say("peers list=[h0/paired/key-only] keep=[]");
    sim.deploy(web(1));
    assert_eq!(sim.places(), ["h0"]);
}

#[test]
fn rule_8_repeats_are_merged_and_contradictions_refused() {
    let mut sim = fleet(2);
    let error =
        sim.apply_peers([Peer::new("H0", Paired), Peer::new("/dns/h0./tcp/7420", Pinned)]).unwrap_err();
    assert_eq!(error.message(), "`h0:7420 pinned` contradicts `h0:7420 paired`");
    assert_eq!(sim.tier("h1"), Paired);

    sim.apply_peers([Peer::new("H0", Paired), Peer::new("h0.:7420", Paired)]).unwrap();
    assert!(matches!(sim.call(Request::Peers), Ok(Reply::Peers(list)) if list.len() == 1));
}

#[test]
fn rule_9_a_sync_reports_each_failure_under_one_deadline_and_retries() {
    let mut sim = with_stranger(4);
    sim.crash("h1");
    sim.power_off("h2");
    sim.power_off("h3");
    let began = sim.now();
    let report = sim.trust_all().unwrap();
    use ErrorCode::{Timeout, Unreachable};
    assert_eq!(codes(&report), [("h1:7420", Unreachable), ("h2:7420", Timeout), ("h3:7420", Timeout)]);
    assert!(sim.now() - began < DIAL_DEADLINE + secs(1));
    assert_eq!(sim.tier("h0"), Paired);

    sim.run_for(secs(600)).unwrap();
    ["h1", "h2", "h3"].into_iter().for_each(|name| sim.restart(name));
    sim.run_for(secs(20)).unwrap();
    assert_eq!(["h1", "h2", "h3"].map(|name| sim.tier(name)), [Paired; 3]);
}

#[test]
fn rule_9_a_demotion_waits_for_no_dial_and_no_late_answer_undoes_it() {
    let mut sim = with_stranger(2);
    sim.say("peers list=[h0/pinned] keep=[]");
    sim.pause("h1", secs(3));
    sim.say("peers list=[h1/pinned] keep=[]");
    assert_eq!(sim.tier("h0"), Discovered);
    // The dial to h1 is still out.
    sim.say("peers list=[] keep=[]");
    sim.run_for(secs(20)).unwrap();
    assert_eq!(sim.tier("h1"), Discovered);
}

#[test]
fn rule_10_set_tier_is_durable_and_yields_to_the_next_sync() {
    let mut sim = with_stranger(1);
    sim.trust_all().unwrap();
    assert!(set_tier(&mut sim, "h0", Pinned));
    assert!(!set_tier(&mut sim, "x0", Pinned));
    restart_controller(&mut sim);
    assert_eq!((sim.tier("h0"), sim.tier("x0")), (Pinned, Discovered));
    sim.trust_all().unwrap();
    assert_eq!(sim.tier("h0"), Paired);
}

struct Device;

impl Runtime for Device {
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        ctx.stopped().await;
        Ok(())
    }
}

#[test]
fn rule_11_a_seed_is_a_host_under_the_operators_name_and_tier() {
    Cluster::run(1, async |cluster| {
        let builder = || Node::controller("").seed(Seed::new("lamp", Paired).runtime("device", Device));
        let controller = cluster.start("boss", builder()).await.unwrap();
        let _namesake = cluster.start("h0", Node::host("").name("lamp").obey(controller.id())).await.unwrap();
        let plane = controller.plane();
        plane.apply_peers([Peer::new("h0", Paired)]).await.unwrap();
        let seed = plane.node("lamp").await.unwrap();
        assert_eq!((seed.role, seed.tier), (moorline::Role::Seed, Paired));
        assert_ne!(seed.id, controller.id());
        assert!(plane.node(cluster.id("h0")).await.unwrap().name.starts_with("lamp-"));

        plane.apply(Workload::custom("on", "device")).await.unwrap().ready().await.unwrap();
        assert!(plane.set_tier(seed.id, Discovered).await.unwrap());
        plane.scale("on", 2).await.unwrap();
        tokio::time::sleep(secs(10)).await;
        let hosts: Vec<_> = plane.instances(None).await.unwrap().iter().map(|i| i.node).collect();
        assert_eq!(hosts, [Some(seed.id), None]);

        controller.shutdown().await.unwrap();
        let controller = cluster.start("boss", builder()).await.unwrap();
        let again = controller.plane().node("lamp").await.unwrap();
        assert_eq!((again.id, again.tier), (seed.id, Discovered));
    })
    .unwrap();
}

#[test]
fn rule_12_a_host_obeys_only_the_controllers_that_its_owner_named() {
    Cluster::run(1, async |cluster| {
        let controller = cluster.start("boss", Node::controller("").no_host()).await.unwrap();
        let host =
            Node::host("").obey(cluster.id("other")).label("site", "secret").task("idle", |c| c.stopped());
        let host = cluster.start("h0", host).await.unwrap();
        let plane = controller.plane();
        let report = plane.apply_peers([Peer::new("h0", Paired)]).await.unwrap();
        assert_eq!(codes(&report), [("h0:7420", ErrorCode::NotEnrolled)]);

        plane.apply(Workload::task("idle")).await.unwrap();
        tokio::time::sleep(secs(30)).await;
        let shown = plane.node(host.id()).await.unwrap();
        assert_eq!((shown.labels.len(), shown.runtimes.len(), shown.instances), (0, 0, 0));
        let fix = format!("moorline host --controller {}", controller.id());
        assert!(shown.problem.unwrap().message().contains(&fix));
    })
    .unwrap();
}

#[test]
fn rule_12_after_a_refusal_the_next_host_is_tried() {
    let mut sim = fleet(2);
    // Hosts with odd numbers refuse this name.
    sim.deploy(web(2).named("picky"));
    assert_eq!(sim.places(), ["h0"; 2]);
    sim.apply(web(1).named("picky").require("name == h1")).unwrap();
    sim.run_for(secs(5)).unwrap();
    assert!(!sim.places().contains(&"h1".into()));
}
