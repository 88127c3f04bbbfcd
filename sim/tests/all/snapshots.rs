//! Snapshots. The built-in invariants check that each is of one moment, and that none is deleted early.

use moorline::{ErrorCode, SnapshotInfo, SnapshotState, VolumeState};
use moorline_kernel::api::{Reply, Request, SnapshotRequest};

use super::volumes::{data, store};
use super::*;

fn snapshots(sim: &mut Sim) -> Vec<SnapshotInfo> {
    match sim.call(Request::Snapshot(SnapshotRequest::List { only: None })) {
        Ok(Reply::Snapshots(all)) => all,
        other => panic!("{other:?}"),
    }
}

fn ready(sim: &mut Sim) -> Vec<u64> {
    snapshots(sim).iter().filter(|one| one.state == SnapshotState::Ready).map(|one| one.number).collect()
}

#[test]
fn a_snapshot_pauses_its_writer_and_outlives_the_volumes_host() {
    let mut sim = fleet(2);
    let before = sim.deploy(store());
    sim.say("snapshot name=data");
    sim.run_for(secs(2)).unwrap();
    assert_eq!((ready(&mut sim), &*snapshots(&mut sim)[0].node_name), (vec![1], "h1"));
    assert_eq!((sim.running(), count(&sim, "state/writer-paused-for-a-snapshot")), (before.clone(), 1));

    sim.say("wipe node=h0 keep_key=false");
    sim.run_for(secs(30)).unwrap();
    sim.say("restore-volume name=data");
    sim.run_for(secs(3)).unwrap();
    assert_eq!((data(&mut sim).state, sim.places()), (VolumeState::Ready, vec!["h1".into()]));
    assert!(sim.running()[0].fence > before[0].fence);
}

#[test]
fn a_snapshot_is_whole_or_absent_whoever_loses_power_whenever() {
    for (victim, step) in
        ["c0", "h0", "h1"].into_iter().flat_map(|node| (0..20).map(move |step| (node, step)))
    {
        let mut sim = fleet(2);
        sim.deploy(store());
        sim.act(&"snapshot name=data".parse().unwrap());
        sim.run_for(Duration::from_millis(10 + step * 45)).unwrap();
        sim.power_off(victim);
        sim.run_for(secs(2)).unwrap();
        sim.settle().unwrap();
        assert_eq!(snapshots(&mut sim).len(), ready(&mut sim).len(), "{victim} {step}");
        sim.say("snapshot name=data");
        sim.run_for(secs(2)).unwrap();
        assert_eq!((ready(&mut sim).pop(), sim.places()), (Some(2), vec!["h0".into()]), "{victim} {step}");
    }
}

#[test]
fn a_schedule_keeps_the_newest_and_none_gives_way_to_one_that_failed() {
    let mut sim = fleet(2);
    sim.deploy(store());
    sim.say("schedule-snapshots name=data every_s=10 kept=2");
    sim.run_for(secs(45)).unwrap();
    assert_eq!(ready(&mut sim), [4, 5]);

    sim.say("disk node=h1 fault=crowded");
    sim.run_for(secs(60)).unwrap();
    assert_eq!(ready(&mut sim), [4, 5]);
    assert!(data(&mut sim).snapshot_problem.is_some());
}

#[test]
fn a_copy_goes_only_to_a_host_that_could_hold_the_volume() {
    let mut sim = fleet(2);
    sim.say("set-tier node=h0 tier=pinned");
    sim.deploy(store().min_tier(Tier::Pinned));
    for to in [None, Some("h1"), Some("c0"), Some("h0")] {
        let take = SnapshotRequest::Take {
            name: "data".parse().unwrap(),
            to: to.map(Into::into),
            for_export: false,
        };
        assert_eq!(sim.call(Request::Snapshot(take)).unwrap_err().code(), ErrorCode::Conflict, "{to:?}");
    }
    sim.say("set-tier node=h1 tier=pinned");
    sim.say("snapshot name=data");
    sim.run_for(secs(2)).unwrap();
    assert_eq!(ready(&mut sim), [1]);
}
