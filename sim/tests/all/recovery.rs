//! Recoveries by mistake, and restores of a backup that is out of date.

use moorline::VolumeState;

use super::volumes::{data, store};
use super::*;

fn trio() -> Sim {
    let mut sim = Sim::new(Setup::new(1).controllers(3).hosts(1));
    sim.trust_all().unwrap();
    sim.run_for(secs(10)).unwrap();
    sim
}

#[test]
fn a_stale_follower_does_not_recover_a_cluster_that_has_a_quorum() {
    let mut sim = trio();
    sim.crash("c2");
    sim.deploy(web(1));
    sim.say("ask-to-recover node=c2");
    sim.settle().unwrap();
    assert_eq!(
        (count(&sim, "state/recovery-by-mistake-refused"), count(&sim, "fault/recovery-from-a-lost-quorum")),
        (1, 0)
    );
    assert_eq!(sim.workloads().unwrap().len(), 1);
}

#[test]
fn a_lone_controller_recovers_and_those_that_return_set_their_ledgers_aside() {
    let mut sim = trio();
    sim.power_off("c0");
    sim.power_off("c1");
    sim.run_for(secs(10)).unwrap();
    sim.say("ask-to-recover node=c2");
    sim.settle().unwrap();
    assert_eq!((sim.leader(), count(&sim, "state/ledger-set-aside")), (Some("c2"), 2));
}

#[test]
fn a_volume_that_is_newer_than_the_backup_is_listed_and_never_made_empty() {
    let mut sim = fleet(2);
    sim.run_for(secs(10)).unwrap();
    sim.say("backup");
    sim.deploy(store());
    let id = data(&mut sim).copy;
    sim.power_off("h0");
    sim.say("restore-backup");
    sim.apply(store()).unwrap();
    sim.run_for(secs(60)).unwrap();
    assert!(sim.why_pending().contains("h0 has not said"));

    sim.restart("h0");
    sim.run_for(secs(30)).unwrap();
    assert!(sim.why_pending().contains("moorline volume reclaim data h0"));
    assert_eq!(data(&mut sim).state, VolumeState::Unknown);
    sim.say("reclaim-volume name=data");
    sim.run_for(secs(2)).unwrap();
    assert_eq!((data(&mut sim).copy, sim.places()), (id, vec!["h0".into()]));
}

#[test]
fn a_volume_that_moved_after_the_backup_runs_nowhere_until_its_new_copy_is_reclaimed() {
    let mut sim = fleet(2);
    sim.deploy(store());
    sim.run_for(secs(10)).unwrap();
    sim.say("backup");
    sim.say("move-volume name=data node=h1");
    sim.run_for(secs(5)).unwrap();
    sim.say("restore-backup");
    sim.settle().unwrap();
    assert_eq!((data(&mut sim).state, sim.running()), (VolumeState::Quarantined, vec![]));
    sim.say("reclaim-volume name=data");
    sim.run_for(secs(2)).unwrap();
    assert_eq!((sim.volumes().unwrap().len(), sim.places()), (1, vec!["h1".into()]));
}

#[test]
fn a_volume_that_was_lost_with_its_controller_is_quarantined_until_it_is_imported() {
    let mut sim = fleet(0);
    sim.deploy(Workload::process("db", ["db"]).volume("data"));
    sim.run_for(secs(10)).unwrap();
    sim.say("backup");
    sim.say("restore-backup");
    sim.run_for(secs(10)).unwrap();
    assert!(sim.why_pending().contains("c0 does not have it"));
    sim.say("import-volume name=data");
    assert_eq!(sim.places(), ["c0"]);
}
