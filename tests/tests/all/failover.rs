//! Hosts and leaders that die or freeze.

use std::time::Instant;

use moorline_tests::{Member, column, throughout, until, until_eq};

use crate::support::*;

#[test]
fn a_dead_hosts_replica_runs_elsewhere_with_default_settings() {
    let fleet = fleet();
    let (controller, mut hosts) = fleet.cluster(["", ""]);
    deploy(&fleet, &controller, "web", IDLE, "");
    let [first] = started(&fleet, "web");
    let dead = host_of(&mut hosts, &first);
    dead.kill();
    let [_, second] = started(&fleet, "web");
    assert!(second.node != first.node && second.replica == 0 && second.fence > first.fence);
    until_eq("offline", || controller.sees(dead)["health"].clone());

    // The host's process alone had died, so the replica runs twice until it is back.
    assert_eq!(alive(&fleet, "web").len(), 2);
    dead.restart();
    until_eq(1, || alive(&fleet, "web").len());
    until_eq([alive(&fleet, "web")[0].fence.to_string()], || column(&controller.json("ps"), "fence"));
    started::<2>(&fleet, "web");
}

#[test]
fn down_hands_work_over_without_waiting_for_any_timeout() {
    let fleet = fleet();
    let (controller, [first, second]) = fleet.cluster(["--label disk=ssd", ""]);
    let patient = "move_after = '1h'\nplacement.prefer = ['disk == ssd']";
    deploy(&fleet, &controller, "web", IDLE, patient);
    deploy(&fleet, &controller, "sole", SOLE, &format!("exclusive = true\nlease = '1h'\n{patient}"));
    let ([_], [_]) = (started(&fleet, "web"), started(&fleet, "sole"));
    first.json("down");
    for name in ["web", "sole"] {
        assert_eq!(started(&fleet, name).map(|start| start.node), [first.id.as_str(), &second.id]);
    }
    assert_eq!(fleet.lines("overlaps"), [""; 0]);
}

/// `lose` takes the owner's host away, and `regain` brings it back.
fn an_exclusive_replica_has_one_owner(lose: fn(&mut Member), regain: fn(&mut Member)) {
    let fleet = fleet();
    let (controller, mut hosts) = fleet.cluster(["", ""]);
    // Deaf to SIGTERM, so that only the keeper's deadline can end it.
    let rest = "exclusive = true\nlease = '3s'\nmove_after = '1s'\nstop_grace = '10m'";
    deploy(&fleet, &controller, "sole", &format!("trap '' TERM; {SOLE}"), rest);
    let [first] = started(&fleet, "sole");
    let host = host_of(&mut hosts, &first);
    lose(host);
    let lost = Instant::now();
    let second = until("a new owner", || starts(&fleet, "sole").get(1).cloned());
    assert!(!first.process.is_running() && second.node != first.node && second.fence > first.fence);
    assert!(lost.elapsed() > seconds(1.5), "move_after must not cut a lease short");

    regain(host);
    until_eq("healthy", || controller.sees(host)["health"].clone());
    until_eq([second.fence.to_string()], || column(&controller.json("ps"), "fence"));
    assert_eq!(host.workers(), []);
    assert_eq!(starts(&fleet, "sole"), [first, second]);
    assert_eq!(fleet.lines("overlaps"), [""; 0]);
}

#[test]
fn an_exclusive_replica_has_one_owner_when_its_host_is_killed() {
    an_exclusive_replica_has_one_owner(Member::kill, Member::restart);
}

#[test]
fn an_exclusive_replica_has_one_owner_when_its_host_is_frozen() {
    an_exclusive_replica_has_one_owner(|host| host.freeze(), |host| host.thaw());
}

#[test]
fn a_frozen_leader_moves_no_healthy_work_and_exclusive_work_returns_with_a_higher_fence() {
    let fleet = fleet();
    let (controller, _hosts) = fleet.cluster(["", ""]);
    deploy(&fleet, &controller, "web", IDLE, "replicas = 2\nmove_after = '2s'");
    deploy(&fleet, &controller, "sole", SOLE, "exclusive = true\nlease = '4s'");
    let (web, [owner]) = (started::<2>(&fleet, "web"), started(&fleet, "sole"));
    let before = placed(&controller, "--all web");
    controller.freeze();
    // That takes longer than `move_after`.
    until_eq(false, || owner.process.is_running());
    controller.thaw();
    assert!(started::<2>(&fleet, "sole")[1].fence > owner.fence);
    throughout(seconds(2.5), || assert_eq!(alive(&fleet, "web"), web));
    assert_eq!(placed(&controller, "--all web"), before);
    assert_eq!(fleet.lines("overlaps"), [""; 0]);
}

#[test]
fn a_restarted_leader_moves_no_healthy_work() {
    let fleet = fleet();
    let (mut controller, _hosts) = fleet.cluster(["", ""]);
    deploy(&fleet, &controller, "web", IDLE, "replicas = 2\nmove_after = '2s'");
    deploy(&fleet, &controller, "sole", SOLE, "exclusive = true");
    let all = || (alive(&fleet, "web"), alive(&fleet, "sole"));
    let running = (started::<2>(&fleet, "web").to_vec(), started::<1>(&fleet, "sole").to_vec());
    let before = placed(&controller, "--all");
    controller.kill();
    throughout(seconds(2.5), || assert_eq!(all(), running));
    controller.restart();
    throughout(seconds(2.5), || assert_eq!(all(), running));
    assert_eq!(placed(&controller, "--all"), before);
}
