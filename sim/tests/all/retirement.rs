//! Retiring hosts that take part, and hosts that are gone.

use moorline::{Disposition, ErrorCode, Peer, RetirementInfo, Status, VolumeState};
use moorline_kernel::api::{Reply, Request};

use super::volumes::{data, store};
use super::*;

fn retire(sim: &mut Sim, node: &str, lost: bool, if_generation: Option<u64>) -> Result<(), ErrorCode> {
    sim.call(Request::Retire { node: node.into(), lost, if_generation, deadline: secs(600) })
        .map(drop)
        .map_err(|error| error.code())
}

fn shown(sim: &mut Sim, node: &str) -> NodeInfo {
    let Ok(Reply::Nodes(mut one)) = sim.call(Request::Node { node: node.into() }) else {
        panic!("{node} is not known")
    };
    one.remove(0)
}

fn record(sim: &mut Sim, node: &str) -> RetirementInfo {
    shown(sim, node).retirement.expect("it has a record")
}

#[test]
fn a_withdrawn_host_hands_on_its_work_and_volumes_and_signs_for_its_instances() {
    let mut sim = fleet(2);
    sim.apply_peers(["h0", "h1"].map(|name| Peer::new(name, Tier::Pinned))).unwrap();
    for name in ["seen", "unseen"] {
        sim.say(&format!("set-secret name={name} workload= list=[] quoted=false roll=false"));
    }
    sim.deploy(store().volume("more").secret("A", "seen"));
    let had: Vec<_> =
        sim.deploy(web(1).named("front").prefer("name == h0")).iter().map(|run| run.fence).collect();
    sim.invariant("front-serves", |sim| {
        sim.running().iter().any(|run| run.workload == "front").then_some(()).ok_or("it is down".into())
    });

    assert_eq!(retire(&mut sim, "h0", true, None), Err(ErrorCode::NodeStillReporting));
    assert_eq!(retire(&mut sim, "h0", false, Some(1)), Err(ErrorCode::Conflict));
    assert_eq!(retire(&mut sim, "c0", false, None), Err(ErrorCode::Conflict));
    assert_eq!((shown(&mut sim, "h0").status, shown(&mut sim, "h0").retirement), (Status::Online, None));
    assert_eq!(retire(&mut sim, "h0", false, Some(0)), Ok(()));
    assert_eq!(retire(&mut sim, "h0", false, None), Err(ErrorCode::NodeAlreadyRetired));
    sim.say("enable node=h0");
    sim.run_for(secs(10)).unwrap();

    assert_eq!((shown(&mut sim, "h0").status, sim.places()), (Status::Retired, vec!["h1".to_owned(); 2]));
    let done = record(&mut sim, "h0");
    assert_eq!(
        (done.disposition, done.generation, done.confirmed, done.abandoned),
        (Disposition::Withdrawn, 2, had, vec![])
    );
    assert_eq!((done.secrets, done.quarantined), (Some(vec!["seen".into()]), vec![]));
    assert_eq!(retire(&mut sim, "h0", true, None), Err(ErrorCode::NodeAlreadyRetired));
}

#[test]
fn a_lost_host_is_retired_only_after_its_lease_and_its_volume_is_never_made_anew() {
    let mut sim = fleet(2);
    sim.deploy(store().exclusive().lease(secs(30)));
    sim.deploy(web(1).named("front").prefer("name == h0"));
    sim.isolate("h0");
    assert_eq!(retire(&mut sim, "h0", false, None), Ok(()));
    assert_eq!(retire(&mut sim, "h0", true, None), Err(ErrorCode::NodeStillReporting));
    sim.run_for(secs(6)).unwrap();
    assert_eq!(retire(&mut sim, "h0", true, Some(1)), Ok(()));
    assert_eq!(retire(&mut sim, "h0", true, None), Err(ErrorCode::NodeAlreadyRetired));
    sim.run_for(secs(20)).unwrap();
    assert!(shown(&mut sim, "h0").blockers[0].contains("lease"));
    sim.run_for(secs(20)).unwrap();

    let done = record(&mut sim, "h0");
    assert_eq!((done.generation, done.abandoned.len(), done.quarantined), (3, 2, vec!["data".into()]));
    assert_eq!(data(&mut sim).state, VolumeState::Quarantined);
    assert!(sim.why_pending().contains("quarantined"));

    // It is no longer listed, and only ever waits to be dialled.
    sim.apply_peers([Peer::new("h1", Tier::Paired)]).unwrap();
    sim.heal();
    sim.run_for(secs(30)).unwrap();
    assert_eq!(sim.places(), ["h1"]);
}

#[test]
fn a_retired_key_stays_refused_without_its_record_and_through_a_restart_of_every_controller() {
    let mut sim = Sim::new(Setup::new(1).controllers(3).hosts(2));
    sim.trust_all().unwrap();
    let asleep = if sim.leader() == Some("c1") { "c2" } else { "c1" };
    sim.power_off(asleep);
    sim.say("retire node=h0 lost=false");
    sim.run_for(secs(3)).unwrap();
    sim.say("forget-retired node=h0");
    ["c0", "c1", "c2"].into_iter().for_each(|node| sim.power_off(node));
    sim.settle().unwrap();

    let (key, report) = (sim.id("h0"), sim.trust_all().unwrap());
    assert_eq!(Vec::from_iter(report.failed.iter().map(|failure| failure.code)), [ErrorCode::Revoked]);
    assert!(sim.nodes().unwrap().iter().all(|node| node.id != key));
    assert_eq!(retire(&mut sim, &key.to_string(), true, None), Err(ErrorCode::NodeAlreadyRetired));
}

#[test]
fn a_host_is_not_retired_while_another_may_still_let_it_in() {
    let mut sim = fleet(2);
    sim.deploy(web(1).port("api", None).require("name == h1").move_after(None));
    sim.deploy(web(1).named("caller").connects_to("web").require("name == h0"));
    sim.isolate("h0");
    sim.isolate("h1");
    sim.run_for(secs(6)).unwrap();
    assert_eq!(retire(&mut sim, "h0", true, None), Ok(()));
    sim.run_for(secs(60)).unwrap();
    assert!(shown(&mut sim, "h0").blockers[0].starts_with("h1 has not confirmed"));
    sim.heal();
    sim.run_for(secs(20)).unwrap();
    assert_eq!(shown(&mut sim, "h0").status, Status::Retired);
}

#[test]
fn a_revocation_makes_a_withdrawal_lost_and_abandons_only_what_had_not_moved() {
    let mut sim = fleet(2);
    sim.deploy(web(1).prefer("name == h0"));
    let stuck = sim.deploy(web(1).named("stuck").require("name == h0"))[1].fence;
    sim.say("retire node=h0 lost=false");
    sim.say("revoke node=h0");
    let done = record(&mut sim, "h0");
    assert_eq!((done.disposition, done.confirmed, done.abandoned), (Disposition::Lost, vec![], vec![stuck]));
}

#[test]
fn a_withdrawal_waits_for_a_quarantined_volume_and_a_lost_target_for_its_source() {
    let mut sim = fleet(3);
    sim.deploy(store());
    sim.isolate("h2");
    sim.say("move-volume name=data node=h2");
    sim.say("recover node=c0");
    sim.settle().unwrap();
    sim.say("retire node=h0 lost=false");
    sim.run_for(secs(60)).unwrap();
    assert!(shown(&mut sim, "h0").blockers[0].contains("quarantined"));
    sim.say("reclaim-volume name=data");
    sim.run_for(secs(10)).unwrap();
    assert_eq!(shown(&mut sim, "h0").status, Status::Retired);

    let source = data(&mut sim).node_name;
    let target = if source == "h1" { "h2" } else { "h1" };
    sim.isolate(target);
    sim.say(&format!("move-volume name=data node={target}"));
    sim.isolate(&source);
    sim.run_for(secs(6)).unwrap();
    sim.say(&format!("retire node={target} lost=true"));
    assert!(shown(&mut sim, target).blockers[0].starts_with(&format!("{source} has not confirmed")));
}
