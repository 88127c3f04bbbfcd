//! Restarts of Moorline itself, which ordinary work should not notice.

use std::process::Command;

use moorline_tests::{Lines, Member, Outcome, Process, column, throughout, until, until_eq};
use rustix::process::Signal;

use crate::support::*;

const COUNTER: &str =
    r#"note; n=0; while :; do n=$((n+1)); echo $n; echo $n >>"$OUT/count"; sleep 0.05; done"#;

fn is_adopted_with_its_logs_after(end: fn(&mut Member)) {
    let fleet = fleet();
    let (controller, [mut host]) = fleet.cluster([""]);
    deploy(&fleet, &controller, "web", COUNTER, "move_after = 'never'");
    let [start] = started(&fleet, "web");
    end(&mut host);
    let alone = fleet.lines("count").len() + 5;
    until("output without a host", || fleet.lines("count").get(alone).cloned());
    host.restart();
    until_eq("healthy", || controller.sees(&host)["health"].clone());
    controller.json("apply web.toml --wait");
    let row = &controller.json("ps")[0];
    assert!(row["fence"] == start.fence && row["restarts"] == 0 && row["state"] == "running", "{row}");

    // Only a host that has adopted the process can stop it.
    assert!(start.process.is_running());
    controller.json("stop web --wait");
    until_eq(false, || start.process.is_running());
    let numbers: Vec<usize> =
        output(&controller, "web").iter().filter_map(|line| line.parse().ok()).collect();
    assert!(numbers.len() > alone);
    assert_eq!(numbers, Vec::from_iter(1..=numbers.len()));
    started::<1>(&fleet, "web");
}

#[test]
fn a_process_and_its_logs_are_adopted_after_sigterm_of_the_host() {
    is_adopted_with_its_logs_after(Member::terminate);
}

#[test]
fn a_process_and_its_logs_are_adopted_after_sigkill_of_the_host() {
    is_adopted_with_its_logs_after(Member::kill);
}

#[test]
fn an_exit_while_the_host_was_away_is_reported_with_its_status() {
    let fleet = fleet();
    let mut node = fleet.up("solo", "");
    deploy(
        &fleet,
        &node,
        "once",
        r#"note; until [ -e "$OUT/go" ]; do sleep 0.05; done; exit 9"#,
        "restart = 'never'",
    );
    started::<1>(&fleet, "once");
    node.kill();
    fleet.write("go", "");
    until_eq([], || node.processes());
    node.restart();
    until_eq(["exited with code 9"], || column(&node.json("ps --all"), "reason"));
    started::<1>(&fleet, "once");
}

#[test]
fn an_orderly_restart_moves_nothing_though_it_outlasts_move_after() {
    let fleet = fleet();
    let (controller, mut hosts) = fleet.cluster(["", ""]);
    deploy(&fleet, &controller, "web", IDLE, "move_after = '2s'");
    let [start] = started(&fleet, "web");
    let host = host_of(&mut hosts, &start);
    host.terminate();
    throughout(seconds(3.0), || assert_eq!(column(&controller.json("ps --all"), "node"), [host.id.as_str()]));
    host.restart();
    until_eq("online", || controller.sees(host)["status"].clone());
    assert_eq!(starts(&fleet, "web"), alive(&fleet, "web"));
    assert_eq!(starts(&fleet, "web"), [start]);
}

#[test]
fn after_a_reboot_ordinary_work_starts_with_no_controller_and_exclusive_work_waits() {
    let fleet = fleet();
    let (mut controller, [mut host]) = fleet.cluster([""]);
    deploy(&fleet, &controller, "web", IDLE, "restart.backoff = '20ms'");
    deploy(&fleet, &controller, "sole", SOLE, "exclusive = true");
    let ([before], [owner]) = (started(&fleet, "web"), started(&fleet, "sole"));
    controller.kill();
    host.power_off();
    host.restart();
    let [_, after] = started(&fleet, "web");
    assert_eq!(after.fence, before.fence);
    after.process.signal(Signal::KILL);
    started::<3>(&fleet, "web");
    assert_eq!(starts(&fleet, "sole").len(), 1);

    controller.restart();
    assert!(started::<2>(&fleet, "sole")[1].fence > owner.fence);
    assert!(started::<3>(&fleet, "web")[2].process.is_running());
}

#[test]
#[ignore = "needs root, for a PID namespace in which to choose the next process id"]
fn an_unrelated_process_with_a_reused_id_survives() {
    if std::env::var_os("MOORLINE_TEST_OWN_PIDS").is_none() {
        // The test runs itself again, under a shell that collects orphans as `init` does.
        let mut again = Command::new("unshare");
        again.args(["--pid", "--kill-child", "--mount-proc", "sh", "-c", r#""$0" "$@" & wait $!"#]);
        again.arg(std::env::current_exe().unwrap()).args(["--ignored", "with_a_reused_id_survives"]);
        return assert_has(Outcome::of(again.env("MOORLINE_TEST_OWN_PIDS", "1")).text(), &["1 passed"]);
    }
    let fleet = fleet();
    let mut node = fleet.up("solo", "");
    deploy(&fleet, &node, "web", IDLE, "");
    let [start] = started(&fleet, "web");
    let former = [start.process, start.process.parent().unwrap()];
    node.power_off();
    let strangers = former.map(|Process(id)| {
        until("the id to be given out again", || {
            std::fs::write("/proc/sys/kernel/ns_last_pid", (id - 1).to_string()).unwrap();
            Some(Lines::of(Command::new("sleep").arg("600"))).filter(|stranger| stranger.process().0 == id)
        })
    });
    node.restart();
    started::<2>(&fleet, "web");
    node.json("down");
    assert!(strangers.iter().all(|stranger| stranger.process().is_running()));
}
