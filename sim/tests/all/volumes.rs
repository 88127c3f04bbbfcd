//! Volumes and cutovers. The built-in invariants check each start for one writer and for every earlier write.

use moorline::{CutoverInfo, CutoverState, Error, ErrorCode, VolumeInfo, VolumeState};
use moorline_kernel::api::{CutoverRequest, Heading, Reply, Request, VolumeRequest};
use moorline_kernel::ledger::Subject;

use super::*;

pub fn store() -> Workload {
    web(1).volume("data").prefer("name == h0")
}

pub fn data(sim: &mut Sim) -> VolumeInfo {
    sim.volumes().unwrap().remove(0)
}

fn refusal(sim: &mut Sim, request: VolumeRequest) -> Error {
    sim.call(Request::Volume(request)).unwrap_err()
}

fn moving(to: &str) -> VolumeRequest {
    VolumeRequest::Move { names: vec!["data".parse().unwrap()], to: to.into() }
}

#[test]
fn a_replica_stays_with_its_volume_through_an_update_an_outage_and_an_unload() {
    let mut sim = fleet(2);
    sim.deploy(store());
    sim.deploy(web(1).volume("data").prefer("name == h1"));
    assert_eq!(sim.places(), ["h0"]);

    sim.power_off("h0");
    sim.run_for(secs(60)).unwrap();
    assert!(sim.why_pending().contains("without its volumes") && sim.running().is_empty());
    sim.restart("h0");
    sim.apply(store().named("rival")).unwrap();
    sim.run_for(secs(15)).unwrap();
    assert!(sim.why_pending().contains("still held by web/0"));
    assert_eq!(
        refusal(&mut sim, VolumeRequest::Remove { name: "data".parse().unwrap(), copy: None, now: false })
            .code(),
        ErrorCode::Conflict
    );

    sim.say("unload name=web");
    assert_eq!((sim.places(), data(&mut sim).writer), (vec!["h0".into()], Some("rival".into())));
    sim.say("unload name=rival");
    assert_eq!(data(&mut sim).state, VolumeState::Ready);
    sim.say("delete-volume name=data");
    assert_eq!(sim.volumes().unwrap(), []);
    assert_eq!(sim.apply(store().replicas(2)).unwrap_err().code(), ErrorCode::Invalid);
}

#[test]
fn a_handoff_ends_with_one_copy_whoever_loses_power_whenever() {
    for (victim, after_ms) in
        ["c0", "h0", "h1"].into_iter().flat_map(|node| (0..25).map(move |step| (node, step * 70)))
    {
        let mut sim = fleet(2);
        sim.deploy(store());
        sim.call(Request::Volume(moving("h1"))).unwrap();
        sim.run_for(Duration::from_millis(after_ms)).unwrap();
        sim.power_off(victim);
        sim.run_for(secs(2)).unwrap();
        sim.settle().unwrap();
        let info = data(&mut sim);
        assert_eq!(
            (sim.places(), &*info.node_name, info.leftovers),
            (vec!["h1".into()], "h1", vec![]),
            "{victim} {after_ms}"
        );
    }
}

#[test]
fn a_move_to_a_host_that_is_away_stops_nothing_and_can_be_called_off_and_one_that_strands_its_workload_is_refused()
 {
    let mut sim = fleet(2);
    let before = sim.deploy(store());
    assert!(refusal(&mut sim, moving("c0")).message().contains("could not follow"));
    sim.isolate("h1");
    sim.say("move-volume name=data node=h1");
    sim.run_for(secs(20)).unwrap();
    assert_eq!((data(&mut sim).state, sim.running()), (VolumeState::Mirroring, before.clone()));
    sim.say("move-volume name=data node=h0");
    assert_eq!((data(&mut sim).state, sim.running()), (VolumeState::Ready, before));

    sim.deploy(store().volume("more"));
    assert!(refusal(&mut sim, moving("h1")).message().contains("move them together"));
}

#[test]
fn a_recovery_in_the_middle_of_a_move_quarantines_the_volume_until_it_is_reclaimed() {
    let mut sim = fleet(2);
    sim.deploy(store());
    sim.isolate("h1");
    sim.say("move-volume name=data node=h1");
    sim.say("recover node=c0");
    sim.settle().unwrap();
    assert_eq!((data(&mut sim).state, sim.running()), (VolumeState::Quarantined, vec![]));

    // A wrong choice can be corrected, and nothing can be moved on the strength of it.
    sim.say("stop name=web");
    sim.call(Request::Volume(VolumeRequest::Reclaim {
        name: "data".parse().unwrap(),
        node: "h1".into(),
        copy: None,
    }))
    .unwrap();
    sim.run_for(secs(1)).unwrap();
    assert!(refusal(&mut sim, moving("h0")).message().contains("quarantined: h1 does not have it"));
    sim.call(Request::Volume(VolumeRequest::Reclaim {
        name: "data".parse().unwrap(),
        node: "h0".into(),
        copy: None,
    }))
    .unwrap();
    sim.say("start name=web");
    assert_eq!(sim.places(), ["h0"]);
}

#[test]
fn a_target_without_room_refuses_a_move_before_anything_stops() {
    let mut sim = fleet(2);
    let before = sim.deploy(store());
    sim.say("disk node=h1 fault=crowded");
    sim.say("move-volume name=data node=h1");
    sim.run_for(secs(2)).unwrap();
    let info = data(&mut sim);
    assert_eq!((info.state, info.refusal.as_deref()), (VolumeState::Ready, Some("h1: there is no room")));
    assert_eq!(sim.running(), before);
}

#[test]
fn a_writer_goes_on_when_its_target_dies_in_the_last_step_of_a_move() {
    let mut sim = fleet(2);
    sim.deploy(store());
    sim.call(Request::Volume(moving("h1"))).unwrap();
    sim.run_until(secs(5), |sim| sim.running().is_empty()).unwrap();
    sim.power_off("h1");
    sim.run_for(secs(30)).unwrap();
    assert_eq!(sim.places(), ["h0"]);
    sim.settle().unwrap();
    assert_eq!(sim.places(), ["h1"]);
}

#[test]
fn a_drain_takes_volumes_along_only_when_it_is_asked_to() {
    let mut sim = fleet(2);
    sim.deploy(store());
    sim.say("drain node=h0 deadline_s=5");
    sim.run_for(secs(20)).unwrap();
    assert_eq!((&*data(&mut sim).node_name, sim.running()), ("h0", vec![]));
    sim.say("evacuate node=h0");
    sim.run_for(secs(5)).unwrap();
    assert_eq!((&*data(&mut sim).node_name, sim.places()), ("h1", vec!["h1".into()]));
}

#[test]
fn a_removed_volume_can_be_reclaimed_for_a_day_that_no_clock_shortens() {
    let mut sim = fleet(1);
    let removed = |sim: &mut Sim| match sim.call(Request::Volume(VolumeRequest::Removed)) {
        Ok(Reply::Volumes(all)) => all.len(),
        other => panic!("{other:?}"),
    };
    sim.deploy(store());
    let id = data(&mut sim).copy;
    sim.say("unload name=web");
    sim.say("remove-volume name=data");
    sim.say("wall-jump node=c0 seconds=200000");
    sim.run_for(secs(300)).unwrap();
    assert_eq!((sim.volumes().unwrap(), removed(&mut sim)), (vec![], 1));
    sim.say("reclaim-volume name=data");
    sim.deploy(store());
    assert_eq!((data(&mut sim).copy, removed(&mut sim)), (id, 0));

    sim.say("unload name=web");
    sim.say("remove-volume name=data");
    sim.run_for(secs(24 * 3600 - 10)).unwrap();
    assert_eq!(removed(&mut sim), 1);
    sim.run_for(secs(200)).unwrap();
    assert_eq!((sim.volumes().unwrap(), removed(&mut sim)), (vec![], 0));
}

#[test]
fn deleting_a_volume_leaves_an_earlier_one_of_its_name() {
    let mut sim = fleet(1);
    sim.deploy(store());
    let first = data(&mut sim).copy;
    sim.say("unload name=web");
    sim.say("remove-volume name=data");
    assert!(sim.apply(store()).unwrap().warnings[0].contains("moorline volume reclaim data h0"));
    sim.run_for(secs(1)).unwrap();
    sim.say("unload name=web");
    sim.say("delete-volume name=data");
    sim.say("reclaim-volume name=data");
    assert_eq!(data(&mut sim).copy, first);
}

fn edit(sim: &mut Sim, mutation: &str, revision: u64, subject: Subject, to: &str) -> Result<u64, ErrorCode> {
    let (name, mutation) = ("plan".parse().unwrap(), mutation.parse().unwrap());
    let edits = vec![(subject, Some(Heading { to: to.into(), from: None }))];
    let edited = sim.call(Request::Cutover(CutoverRequest::Edit { name, mutation, revision, edits }));
    edited.map(|_| plan(sim).revision).map_err(|error| error.code())
}

fn plan(sim: &mut Sim) -> CutoverInfo {
    let Ok(Reply::Cutovers(mut all)) = sim.call(Request::Cutover(CutoverRequest::List { only: None })) else {
        panic!()
    };
    all.remove(0)
}

#[test]
fn a_cutover_ignores_a_repeated_batch_and_goes_on_only_with_every_hosts_evidence() {
    let mut sim = fleet(3);
    sim.deploy(store());
    sim.deploy(web(2).named("front").prefer("name == h0"));
    let (volume, front) =
        (|| Subject::Volume("data".parse().unwrap()), || Subject::Workload("front".parse().unwrap()));
    assert_eq!(edit(&mut sim, "one", 0, volume(), "h1"), Ok(1));
    assert_eq!(edit(&mut sim, "one", 0, volume(), "h1"), Ok(1));
    assert_eq!(edit(&mut sim, "one", 1, volume(), "h2"), Err(ErrorCode::Conflict));
    assert_eq!(edit(&mut sim, "two", 0, front(), "h2"), Err(ErrorCode::Conflict));
    assert_eq!(edit(&mut sim, "two", 1, front(), "h2"), Ok(2));

    // The two targets are never in reach together, so their evidence is never fresh together.
    sim.isolate("h2");
    sim.call(Request::Cutover(CutoverRequest::Start { name: "plan".parse().unwrap(), revision: 2 })).unwrap();
    assert_eq!(edit(&mut sim, "three", 2, front(), "h1"), Err(ErrorCode::Conflict));
    sim.run_for(secs(2)).unwrap();
    assert_eq!(plan(&mut sim).blockers, ["h2 has given no fresh evidence"]);
    sim.isolate("h1");
    sim.run_for(secs(6)).unwrap();
    sim.heal();
    sim.isolate("h1");
    sim.run_for(secs(30)).unwrap();
    assert_eq!((plan(&mut sim).state, sim.places()), (CutoverState::Prepared, vec!["h0".to_owned(); 3]));

    sim.heal();
    sim.run_for(secs(40)).unwrap();
    assert_eq!(
        (plan(&mut sim).state, sim.places()),
        (CutoverState::Done, ["h1", "h2", "h2"].map(String::from).into())
    );
}

#[test]
fn a_cutover_strands_no_workload_and_begins_a_move_again_that_was_called_off() {
    let mut sim = fleet(2);
    sim.deploy(store().volume("more"));
    sim.deploy(web(1).named("front"));
    let volume = |name: &str| Subject::Volume(name.parse().unwrap());
    let start = |sim: &mut Sim, revision| {
        sim.call(Request::Cutover(CutoverRequest::Start { name: "plan".parse().unwrap(), revision }))
    };
    assert_eq!(
        edit(&mut sim, "a", 0, Subject::Workload("front".parse().unwrap()), "c0"),
        Err(ErrorCode::Conflict)
    );
    assert_eq!(edit(&mut sim, "a", 0, volume("data"), "h1"), Ok(1));
    assert!(start(&mut sim, 1).unwrap_err().message().contains("move them together"));
    assert_eq!(edit(&mut sim, "b", 1, volume("more"), "h1"), Ok(2));

    start(&mut sim, 2).unwrap();
    while plan(&mut sim).state == CutoverState::Prepared {
        sim.run_for(Duration::from_millis(5)).unwrap();
    }
    sim.say("move-volume name=data node=h0");
    sim.run_for(secs(20)).unwrap();
    assert_eq!((plan(&mut sim).state, &*data(&mut sim).node_name), (CutoverState::Done, "h1"));

    sim.say("revoke node=h1");
    assert_eq!(edit(&mut sim, "b", 1, volume("more"), "h1"), Ok(2));
}
