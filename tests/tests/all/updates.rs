//! Rollouts, rollbacks and drains.

use moorline_tests::{Fleet, column, throughout, until, until_eq};

use crate::support::*;

/// Writes `+VERSION` and `-VERSION` to one file, in which appends give all processes one order.
fn versioned(version: &str) -> String {
    format!(
        r#"trap 'echo -{version} >>"$OUT/history"; exit 0' TERM; echo +{version} >>"$OUT/history"; touch up; note; sleep 600 & wait"#
    )
}

const GATE: &str = "readiness = { command = ['test', '-e', 'up'], interval = '100ms' }";

/// The fewest and the most processes at once, from when there first were `replicas`.
fn extremes(fleet: &Fleet, replicas: usize) -> (i32, i32) {
    let counts = fleet.lines("history").into_iter().scan(0, |count, line| {
        *count += if line.starts_with('+') { 1 } else { -1 };
        Some(*count)
    });
    counts
        .skip(replicas - 1)
        .fold((i32::MAX, 0), |(fewest, most), count| (fewest.min(count), most.max(count)))
}

#[test]
fn a_rollout_keeps_its_limits_and_its_spread_and_can_be_rolled_back() {
    let fleet = fleet();
    let (controller, hosts) = fleet.cluster(["", ""]);
    let rest = format!("replicas = 4\n{GATE}\nupdate = {{ max_surge = 1, min_ready = '50ms' }}");
    deploy(&fleet, &controller, "web", &versioned("1"), &rest);
    deploy(&fleet, &controller, "web", &versioned("2"), &rest);
    assert_eq!(column(&controller.json("ps"), "revision"), ["2"; 4]);
    assert_eq!(extremes(&fleet, 4), (4, 5));
    assert_eq!(alive(&fleet, "web").iter().filter(|start| start.node == hosts[0].id).count(), 2);

    controller.json("rollback web --wait --timeout 60s");
    assert_eq!(fleet.lines("history")[12..], ["+1", "-2"].repeat(4));
    assert_eq!(controller.json("apply web.toml")[0]["change"], "unchanged");
}

#[test]
fn a_rollout_without_surge_stops_first() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let rest = format!(
        "replicas = 3\n{GATE}\nupdate = {{ max_surge = 0, max_unavailable = 1, min_ready = '50ms' }}"
    );
    deploy(&fleet, &node, "web", &versioned("1"), &rest);
    deploy(&fleet, &node, "web", &versioned("2"), &rest);
    assert_eq!(fleet.lines("history")[3..], ["-1", "+2"].repeat(3));
}

#[test]
fn a_failing_update_rolls_itself_back_and_stops_nothing_that_works() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let rest = format!("replicas = 2\n{GATE}\nrestart.backoff = '20ms'\nupdate.min_ready = '50ms'");
    deploy(&fleet, &node, "web", &versioned("1"), &rest);
    let good = started::<2>(&fleet, "web");
    workload(&fleet, "web", "exit 3", &rest);
    assert_has(node.run("apply web.toml --wait --timeout 60s").error(1, "failed"), &["exited with code 3"]);
    assert_eq!(column(&node.json("workloads"), "state"), ["rolled-back"]);
    assert_eq!(alive(&fleet, "web"), good);
}

#[test]
fn a_drain_starts_the_replacement_first_unless_the_replica_is_exclusive() {
    let fleet = fleet();
    let (controller, [old, new]) = fleet.cluster(["--label disk=ssd", ""]);
    let rest = "placement.prefer = ['disk == ssd']\nupdate.min_ready = '50ms'";
    deploy(&fleet, &controller, "web", &versioned("1"), &format!("{rest}\n{GATE}"));
    let slow_to_stop = format!("trap '' TERM; {SOLE}");
    deploy(
        &fleet,
        &controller,
        "sole",
        &slow_to_stop,
        &format!("{rest}\nexclusive = true\nstop_grace = '500ms'"),
    );
    started::<1>(&fleet, "sole");
    let drained = controller.json("node drain h0 --wait --timeout 60s");
    assert!(drained["status"] == "draining" && drained["instances"] == 0, "{drained}");
    assert_eq!(old.workers(), []);
    assert_eq!(fleet.lines("history"), ["+1", "+1", "-1"]);
    for name in ["web", "sole"] {
        assert_eq!(started(&fleet, name).map(|start| start.node), [old.id.as_str(), &new.id]);
    }
    assert_eq!(fleet.lines("overlaps"), [""; 0]);
}

#[test]
fn a_drain_without_room_names_its_blocker_and_keeps_its_deadline() {
    let fleet = fleet();
    let (controller, [host, _full]) = fleet.cluster(["--capacity slots=1", "--capacity slots=0"]);
    deploy(&fleet, &controller, "web", IDLE, "resources.custom.slots = 1");
    let [start] = started(&fleet, "web");
    assert_has(controller.run("node drain h0 --timeout 1s").error(1, "timeout"), &["web", "slots"]);
    assert!(start.process.is_running());
    assert_has(
        controller.run("node drain h0 --deadline 1s --timeout 60s").error(1, "failed"),
        &["web/0 is down"],
    );
    assert_eq!(host.workers(), []);
    assert_eq!(column(&controller.json("ps"), "state"), ["pending"]);
    controller.json("node enable h0");
    assert_eq!(started::<2>(&fleet, "web")[1].node, host.id);
}

#[test]
fn a_disabled_host_keeps_its_work_gets_no_more_and_cannot_enable_itself() {
    let fleet = fleet();
    let (controller, [mut host]) = fleet.cluster([""]);
    deploy(&fleet, &controller, "web", IDLE, "");
    let first = started::<1>(&fleet, "web");
    assert_eq!(controller.json("node disable h0 --wait")["status"], "disabled");
    host.terminate();
    host.restart();
    until("the host to be back", || Some(()).filter(|()| controller.sees(&host)["health"] == "healthy"));
    controller.json("scale web 2");
    throughout(seconds(0.5), || assert_eq!(alive(&fleet, "web"), first));
    assert_eq!(controller.sees(&host)["status"], "disabled");
    controller.json("node enable h0");
    until_eq(2, || alive(&fleet, "web").len());
}
