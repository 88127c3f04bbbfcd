//! Canaries, the job before an update, workloads that start after others, and restarts.

use moorline::{JobState, WorkloadState};
use moorline_sim::Sim;

use crate::{Script, fleet, secs};

/// The version that each replica of a workload runs.
fn versions(sim: &mut Sim, workload: &str) -> String {
    sim.run_for(secs(30)).unwrap();
    let mut running = sim.running();
    running.retain(|run| run.workload == workload);
    running.sort_by_key(|run| run.replica);
    running.iter().map(|run| run.env["VERSION"].as_str()).collect()
}

fn state(sim: &mut Sim) -> (WorkloadState, String) {
    let web = sim.workloads().unwrap().into_iter().find(|one| one.name == "web").unwrap();
    (web.state, web.reasons.join("; "))
}

fn with_web() -> Sim {
    let mut sim = fleet(3);
    sim.say("disable node=c0");
    sim.say("apply name=web version=1 replicas=3");
    assert_eq!(versions(&mut sim, "web"), "111");
    sim
}

#[test]
fn canaries_hold_through_a_lost_host_and_a_restarted_leader_until_they_are_promoted() {
    let mut sim = with_web();
    sim.say("apply name=web version=2 replicas=3 canary=1");
    assert_eq!(versions(&mut sim, "web"), "211");
    let held = sim.running().into_iter().find(|run| run.replica == 2).unwrap();
    sim.power_off(&held.node);
    sim.crash("c0");
    sim.restart("c0");
    sim.say("scale name=web replicas=4");
    assert_eq!(versions(&mut sim, "web"), "2111");
    assert_eq!(state(&mut sim).0, WorkloadState::Held);
    sim.say("promote name=web");
    assert_eq!(versions(&mut sim, "web"), "2222");
}

#[test]
fn a_rollback_takes_the_canaries_back() {
    let mut sim = with_web();
    sim.say("apply name=web version=2 replicas=3 canary=2");
    assert_eq!(versions(&mut sim, "web"), "221");
    sim.say("rollback name=web");
    assert_eq!((versions(&mut sim, "web"), state(&mut sim).0), ("111".into(), WorkloadState::Ready));
}

#[test]
fn an_update_rolls_only_if_its_job_succeeds_and_that_runs_once() {
    let mut sim = with_web();
    sim.say("apply name=web version=2 replicas=3 before_ms=50 before=fail");
    assert_eq!(versions(&mut sim, "web"), "111");
    let (state, why) = state(&mut sim);
    assert!(state == WorkloadState::RolledBack && why.contains("`update.before` failed"), "{state}: {why}");
    sim.say("apply name=web version=3 replicas=3 before_ms=4000");
    sim.crash("c0");
    sim.restart("c0");
    assert_eq!(versions(&mut sim, "web"), "333");
    let jobs = Vec::from_iter(sim.jobs().unwrap().iter().map(|job| (job.state, job.attempts)));
    assert_eq!(jobs, [(JobState::Failed, 1), (JobState::Succeeded, 1)]);
}

#[test]
fn no_rollback_goes_to_a_revision_whose_job_has_failed() {
    let mut sim = fleet(1);
    sim.say("apply name=web version=1 replicas=1 before_ms=50 before=fail");
    assert_eq!((versions(&mut sim, "web"), state(&mut sim).0), ("".into(), WorkloadState::Failed));
    sim.say("apply name=web version=2 replicas=1");
    sim.say("rollback name=web");
    assert_eq!(versions(&mut sim, "web"), "2");
}

#[test]
fn a_workload_starts_only_once_the_other_is_ready_and_then_outlives_it() {
    let mut sim = fleet(2);
    sim.say("apply name=web version=1 replicas=2 after=db");
    assert_eq!(versions(&mut sim, "web"), "");
    assert!(state(&mut sim).1.contains("`db`, which has not been applied"));
    sim.say("apply name=db version=1 replicas=1 checked=true behaviour=hang");
    assert_eq!(versions(&mut sim, "web"), "");
    sim.say("apply name=db version=2 replicas=1 checked=true");
    assert_eq!(versions(&mut sim, "web"), "11");
    sim.say("stop name=db");
    assert_eq!(versions(&mut sim, "web"), "11");
    sim.say("stop name=web");
    sim.say("start name=web");
    assert_eq!(versions(&mut sim, "web"), "");
}

#[test]
fn a_restart_replaces_what_it_names_and_keeps_every_replica_serving() {
    let mut sim = with_web();
    sim.invariant("all-serve", |sim| {
        let serving = sim.running().iter().filter(|run| run.serving).count();
        if serving >= 3 { Ok(()) } else { Err(format!("only {serving} serve")) }
    });
    let mut replaced_by = |line| {
        let before = Vec::from_iter(sim.running().iter().map(|run| run.fence));
        sim.say(line);
        assert_eq!(versions(&mut sim, "web"), "111");
        let mut new = Vec::from_iter(
            sim.running().iter().filter(|run| !before.contains(&run.fence)).map(|run| run.replica),
        );
        new.sort();
        new
    };
    assert_eq!(replaced_by("restart-replica name=web replica=1"), [1]);
    assert_eq!(replaced_by("restart-workload name=web"), [0, 1, 2]);
}
