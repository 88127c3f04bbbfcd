//! Restart policies, backoff, and readiness and liveness checks.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use moorline_tests::{Member, column, until, until_eq};

use crate::support::*;

const QUICK: &str = "interval = '50ms'\nfailures = 2\nstart_grace = '0s'";

fn ready(node: &Member) -> Vec<String> {
    column(&node.json("ps"), "ready")
}

/// Waits until the one instance is not ready, for a reason that has `part` in it.
#[track_caller]
fn unready_because(node: &Member, part: &str) {
    until_eq("", || {
        let row = &node.json("ps")[0];
        if row["ready"] == false && row["reason"].to_string().contains(part) {
            String::new()
        } else {
            row.to_string()
        }
    });
}

#[test]
fn each_restart_policy_does_what_it_says() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let third_time_lucky = r#"note; [ "$(wc -l <"$OUT/retries.starts")" = 3 ]"#;
    workload(&fleet, "retries", third_time_lucky, "restart = { policy = 'on-failure', backoff = '20ms' }");
    workload(&fleet, "once", "note; exit 7", "restart = 'never'");
    workload(&fleet, "always", "note", "restart.backoff = '20ms'");
    node.json("apply retries.toml once.toml always.toml");
    until_eq(["succeeded"], || column(&node.json("ps --all retries"), "state"));
    until_eq(["exited with code 7"], || column(&node.json("ps --all once"), "reason"));
    until("restarts after success", || starts(&fleet, "always").get(3).cloned());
    let ([first, _, third], [_]) = (started(&fleet, "retries"), started(&fleet, "once"));
    assert_eq!(first.fence, third.fence);
}

#[test]
fn the_pause_before_a_restart_doubles_up_to_its_cap() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let script = r#"date +%s%3N >>"$OUT/times"; exit 1"#;
    workload(&fleet, "flaky", script, "restart = { backoff = '25ms', max_backoff = '100ms' }");
    node.json("apply flaky.toml");
    // Without the cap, this many restarts would take far longer than any wait here.
    let times = until("16 starts", || Some(fleet.lines("times")).filter(|times| times.len() >= 16));
    let times: Vec<u64> = times.iter().map(|time| time.parse().unwrap()).collect();
    for (pair, least) in times.windows(2).zip([25, 50].into_iter().chain([100; 13])) {
        assert!(pair[1] - pair[0] >= least, "{times:?}");
    }
}

#[test]
fn a_replica_that_keeps_failing_on_one_host_moves_to_another() {
    let fleet = fleet();
    let (controller, [bad, good]) = fleet.cluster(["--label disk=ssd", ""]);
    let script = format!(r#"note; [ "$MOORLINE_NODE" = {} ] && exec sleep 600"#, good.id);
    workload(&fleet, "web", &script, "restart.backoff = '20ms'\nplacement.prefer = ['disk == ssd']");
    controller.json("apply web.toml");
    until("the move", || alive(&fleet, "web").into_iter().find(|start| start.node == good.id));
    assert_eq!(starts(&fleet, "web")[0].node, bad.id);
    until_eq([good.id.as_str()], || column(&controller.json("ps"), "node"));
}

#[test]
fn a_command_check_decides_readiness_and_restarts_nothing() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    workload(
        &fleet,
        "web",
        IDLE,
        &format!("[readiness]\ncommand = ['sh', '-c', 'test -e \"$OUT/ok\"']\n{QUICK}"),
    );
    node.json("apply web.toml");
    unready_because(&node, "exited with code 1");
    assert_has(node.run("apply web.toml --timeout 100ms").error(1, "timeout"), &["exited with code 1"]);
    let ok = fleet.write("ok", "");
    node.json("apply web.toml --wait");
    assert_eq!(ready(&node), ["true"]);
    std::fs::remove_file(ok).unwrap();
    unready_because(&node, "exited with code 1");
    started::<1>(&fleet, "web");
}

#[test]
fn a_tcp_check_follows_the_port_that_the_host_chose() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let script = r#"echo {{port.db}} >"$OUT/port"; exec sleep 600"#;
    workload(&fleet, "db", script, &format!("ports.db = 'auto'\n[readiness]\ntcp = 'db'\n{QUICK}"));
    node.json("apply db.toml");
    let port: u16 = until("the port", || fleet.lines("port").pop()).parse().unwrap();
    unready_because(&node, &format!("port {port}"));
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    until_eq(["true"], || ready(&node));
    drop(listener);
    unready_because(&node, "refused");
}

/// Answers `/health` with a status that the test chooses, on a port of loopback.
struct Page {
    port: u16,
    /// Zero ends the server.
    status: Arc<AtomicU16>,
}

impl Page {
    fn serve(status: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let page = Self { port: listener.local_addr().unwrap().port(), status: Arc::new(status.into()) };
        let status = page.status.clone();
        std::thread::spawn(move || {
            for mut stream in
                listener.incoming().flatten().take_while(|_| status.load(Ordering::Relaxed) != 0)
            {
                let head: Vec<_> = BufReader::new(&stream)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|l| !l.is_empty())
                    .collect();
                let known = head.first().is_some_and(|line| line == "GET /health HTTP/1.1");
                let status = if known { status.load(Ordering::Relaxed) } else { 404 };
                let _ = stream.write_all(format!("HTTP/1.1 {status} Whatever\r\n\r\n").as_bytes());
            }
        });
        page
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.status.store(0, Ordering::Relaxed);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

#[test]
fn an_http_check_decides_readiness_by_the_status() {
    let (fleet, page) = (fleet(), Page::serve(503));
    let node = fleet.up("solo", "");
    workload(&fleet, "web", IDLE, &format!("[readiness]\nhttp = {}\npath = '/health'\n{QUICK}", page.port));
    node.json("apply web.toml");
    unready_because(&node, "503");
    page.status.store(204, Ordering::Relaxed);
    until_eq(["true"], || ready(&node));
}

#[test]
fn a_failed_liveness_check_of_any_kind_restarts_the_process_in_place() {
    let (fleet, page) = (fleet(), Page::serve(200));
    let (node, ok) = (fleet.up("solo", ""), fleet.write("ok", ""));
    let probes = [
        ("command", format!("command = ['test', '-e', {:?}]", ok.display().to_string())),
        ("tcp", format!("tcp = {}", page.port)),
        ("http", format!("http = {}\npath = '/health'", page.port)),
    ];
    let firsts = probes.map(|(name, probe)| {
        deploy(&fleet, &node, name, IDLE, &format!("restart.backoff = '20ms'\n[liveness]\n{probe}\n{QUICK}"));
        (name, started::<1>(&fleet, name)[0].clone())
    });
    moorline_tests::throughout(seconds(0.4), || {
        assert!(firsts.iter().all(|(_, first)| first.process.is_running()))
    });
    std::fs::remove_file(ok).unwrap();
    drop(page);
    for (name, first) in firsts {
        let second = until("a restart", || starts(&fleet, name).get(1).cloned());
        assert!(second.fence == first.fence && !first.process.exists(), "{name}");
        assert_has(node.log(), &["its liveness check failed"]);
    }
}

#[test]
fn a_change_that_is_no_revision_does_not_rerun_finished_work() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    for timing in ["", "move_after = '9s'"] {
        workload(&fleet, "once", "note", &format!("restart = 'never'\n{timing}"));
        node.json("apply once.toml");
        until_eq(["succeeded"], || column(&node.json("ps --all"), "state"));
    }
    assert_eq!(starts(&fleet, "once").len(), 1);
}

#[test]
fn a_burst_of_volumes_starts_checks_and_ends_takes_few_threads() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    // An idle thread lasts ten seconds, so each count is about the most of the phase before it.
    let threads = || node.process().threads();
    workload(
        &fleet,
        "many",
        "exec sleep 600",
        "replicas = 150\n[readiness]\ncommand = ['true']\ninterval = '30s'\ntimeout = '30s'",
    );
    let volumes = |owner| Vec::from_iter((0..16).map(|n| format!("v{owner}-{n}")));
    for owner in 0..8 {
        workload(&fleet, &format!("w{owner}"), "exec sleep 600", &format!("volumes = {:?}", volumes(owner)));
    }
    let owners = String::from_iter((0..8).map(|owner| format!("w{owner}.toml ")));
    node.json(&format!("apply {owners}many.toml --wait"));
    let started = threads();
    node.json("unload many --wait");
    until_eq(8, || std::fs::read_dir(node.dir.join("instances")).unwrap().count());
    assert!(started.max(threads()) < 64, "{started}, then {}", threads());
}
