//! Replicas, and what a host does for them by itself.

use std::cell::RefCell;
use std::rc::Rc;

use moorline::{Check, InstanceState, RestartPolicy, Workload, WorkloadState};
use moorline_kernel::api::{Reply, Request};

use crate::{Script, fleet, secs, web};

#[test]
fn scaling_keeps_replica_numbers_and_drops_the_highest() {
    let mut sim = fleet(2);
    let before = sim.deploy(web(2));
    sim.say("scale name=web replicas=4");
    assert_eq!(sim.places(), ["h0", "h0", "h1", "h1"]);
    sim.say("scale name=web replicas=2");
    assert_eq!(sim.running(), before);
}

#[test]
fn every_host_follows_the_hosts_that_are_trusted() {
    let mut sim = fleet(3);
    sim.say("peers list=[h0/paired] keep=[]");
    sim.deploy(web(1).every_host());
    assert_eq!(sim.places(), ["h0"]);
    sim.trust_all().unwrap();
    sim.run_for(secs(1)).unwrap();
    assert_eq!(sim.places(), ["h0", "h1", "h2"]);
    sim.power_off("h1");
    sim.run_for(secs(60)).unwrap();
    assert_eq!(sim.places(), ["h0", "h2"]);
}

#[test]
fn work_that_no_host_can_run_waits_and_says_what_is_needed() {
    for (workload, reason) in [
        (Workload::task("render"), "2 hosts are without the runtime `task:render`"),
        (Workload::task("sim").require("os == windows"), "2 hosts are not matching `os == windows`"),
        (
            Workload::task("sim").cpu(5.0),
            "2 hosts are short of cpu (most free: 4); it asks for 5 cores, and can never fit on these hosts, where the most is 4: lower `resources.cpu`, or add a larger host",
        ),
    ] {
        let mut sim = fleet(1);
        sim.apply(workload).unwrap();
        assert!(sim.why_pending().ends_with(reason), "{}", sim.why_pending());
    }
}

#[test]
fn a_host_restarts_work_after_a_crash_and_a_reboot_with_no_controller() {
    let mut sim = fleet(1);
    let fence = sim.deploy(web(1))[0].fence;
    sim.power_off("c0");
    sim.say("kill node=h0");
    assert_eq!((sim.running()[0].fence, sim.running()[0].restarts), (fence, 1));
    sim.power_off("h0");
    sim.say("restart node=h0");
    assert_eq!(sim.running()[0].fence, fence);
}

#[test]
fn the_restart_policy_decides_what_follows_an_exit() {
    use RestartPolicy::{Always, Never, OnFailure};
    for (policy, behaviour, rests_as) in [
        (Always, "finish", None),
        (OnFailure, "finish", Some(InstanceState::Succeeded)),
        (OnFailure, "crash", None),
        (Never, "crash", Some(InstanceState::Failed)),
    ] {
        let mut sim = fleet(1);
        sim.apply(web(1).restart(policy).env("SIM", behaviour)).unwrap();
        sim.run_for(secs(3)).unwrap();
        let instance = sim.instances().unwrap().remove(0);
        assert_eq!((instance.restarts == 0).then_some(instance.state), rests_as, "{policy:?} {behaviour}");
    }
}

#[test]
fn a_failed_liveness_check_restarts_and_a_failed_readiness_check_does_not() {
    let check = || Check::tcp("80").start_grace(secs(1));
    let mut sim = fleet(1);
    sim.apply(web(1).env("SIM", "hang").readiness(check())).unwrap();
    sim.apply(web(1).named("zombie").env("SIM", "hang").liveness(check())).unwrap();
    sim.run_for(secs(8)).unwrap();
    let shown = sim.instances().unwrap();
    assert_eq!(shown.iter().map(|i| i.restarts).collect::<Vec<_>>(), [0, 1]);
    assert_eq!(
        (shown[0].ready, shown[0].reason.as_deref()),
        (false, Some("its readiness check does not pass: no"))
    );
}

#[test]
fn a_replica_that_keeps_failing_on_one_host_moves_to_another() {
    let mut sim = fleet(2);
    sim.say("runtime node=h0 fault=fail-starts");
    sim.apply(web(1).prefer("name == h0")).unwrap();
    sim.until_state(WorkloadState::Ready);
    assert_eq!(sim.places(), ["h1"]);
}

#[test]
fn a_replica_that_fails_on_every_host_is_explained_by_its_exit() {
    let mut sim = fleet(2);
    sim.apply(web(1).env("SIM", "crash")).unwrap();
    for _ in 0..10 {
        sim.run_for(secs(30)).unwrap();
        let reasons = sim.workloads().unwrap().remove(0).reasons;
        assert!(
            reasons[0].starts_with("replica 0: restarting on h") && reasons[0].contains("exited"),
            "{reasons:?}"
        );
    }
}

#[test]
fn a_week_of_failures_has_capped_backoff_and_bounded_state() {
    let mut sim = fleet(0);
    sim.apply(Workload::process("web", ["web"]).env("SIM", "crash-late").backoff(secs(1), secs(30))).unwrap();
    let starts = Rc::new(RefCell::new(Vec::new()));
    let (seen, mut last) = (starts.clone(), None);
    sim.invariant("note-starts", move |sim| {
        let run = sim.running().first().map(|run| run.restarts);
        if run.is_some() && std::mem::replace(&mut last, run) != run {
            seen.borrow_mut().push(sim.now());
        }
        Ok(())
    });
    sim.run_for(secs(3600)).unwrap();
    let after_an_hour = sim.disk_bytes("c0");
    sim.run_for(secs(7 * 24 * 3600)).unwrap();

    let pauses: Vec<u64> = starts.borrow().windows(2).map(|pair| (pair[1] - pair[0]).as_secs() - 5).collect();
    assert_eq!(pauses[..7], [1, 2, 4, 8, 16, 30, 30]);
    assert_eq!((pauses.iter().max(), pauses.len() / 1000), (Some(&30), 17));
    // Only the count of restarts has grown, from one byte to two.
    assert_eq!(sim.disk_bytes("c0"), after_an_hour + 1);
}

#[test]
fn history_stays_bounded_while_a_replica_fails_on_every_host() {
    let mut sim = fleet(3);
    sim.apply(web(1).env("SIM", "crash-late")).unwrap();
    sim.run_for(secs(6 * 3600)).unwrap();
    let Ok(Reply::Instances(kept)) = sim.call(Request::Instances { workload: None, ended: true }) else {
        panic!()
    };
    assert!(kept.len() <= 4 && kept[0].fence.unwrap().get() > 50, "{kept:?}");
    assert!(["c0", "h0", "h1", "h2"].iter().all(|node| sim.disk_bytes(node) < 64 << 10));
}
