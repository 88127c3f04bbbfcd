//! Metrics, `doctor`, and the manners of the command.

use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use moorline::{JobType, Node};
use moorline_tests::{Member, Outcome, until, until_eq};
use serde_json::Value;

use crate::support::*;

/// The exit status, and each finding as `STATUS CHECK: MESSAGE FIX`.
fn doctor(member: &Member, flags: &str) -> (Option<i32>, String) {
    let outcome = member.run(&format!("doctor {flags}"));
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let line = |check: &Value| {
        let [status, check, message, fix] =
            ["status", "check", "message", "fix"].map(|key| check[key].as_str().unwrap_or_default());
        format!("{status} {check}: {message} {fix}\n")
    };
    (outcome.status, report["checks"].as_array().unwrap().iter().map(line).collect())
}

#[track_caller]
fn diagnoses(member: &Member, status: i32, parts: &[&str]) {
    until(&format!("{parts:?}"), || {
        let (exit, report) = doctor(member, "");
        (exit == Some(status) && parts.iter().all(|part| report.contains(part))).then_some(())
    })
}

#[test]
fn the_doctor_finds_a_taken_port_and_an_open_key_and_changes_nothing() {
    let fleet = fleet();
    let (member, taken) = (fleet.member("node"), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let (status, report) = doctor(&member, "--listen 127.0.0.1:0");
    assert_has(format!("{status:?} {report}"), &["Some(0)", "ok permissions", "warning node", "ok ports"]);

    fs::set_permissions(member.dir.join("key"), fs::Permissions::from_mode(0o644)).unwrap();
    let (status, report) = doctor(&member, &format!("--listen {}", taken.local_addr().unwrap()));
    assert_has(
        format!("{status:?} {report}"),
        &["Some(1)", "failed permissions", "chmod go= '", "failed ports"],
    );
    assert_eq!(fs::metadata(member.dir.join("key")).unwrap().permissions().mode() & 0o777, 0o644);
    assert!(
        fleet.run("doctor --listen 127.0.0.1:0").text().contains("does not exist yet")
            && !fleet.path("default").exists()
    );
}

#[test]
fn the_doctor_and_the_metrics_follow_a_cluster_as_it_loses_its_quorum() {
    let fleet = fleet();
    let mut all = fleet.controllers(3);
    let host = fleet.joined("h", &all[0], "");
    diagnoses(
        &all[1],
        0,
        &["ok quorum: 3 of 3 controllers answer, and 1 more", "ok versions", "ok disk", "warning ports"],
    );
    diagnoses(&host, 0, &["ok quorum: it is served by the leader", "ok reachability", "only dials out"]);

    let stranger = fleet.member("stranger").started("host --listen 127.0.0.1:0");
    diagnoses(&stranger, 1, &["failed reachability: this host obeys no controller"]);
    all[0].json(&format!("peers add {}", stranger.addr()));
    diagnoses(&all[0], 1, &["failed trust", "moorline host --controller 12D3"]);
    all[0].json(&format!("peers remove {}", stranger.addr()));

    stranger.freeze();
    diagnoses(&stranger, 1, &["failed node: the node is running, and has not answered"]);
    stranger.thaw();

    all[2].kill();
    until("two of three", || doctor(&all[0], "").1.contains("warning quorum: 2 of 3").then_some(()));
    all[1].kill();
    diagnoses(&all[0], 1, &["failed quorum", "warning reachability: not connected"]);
    diagnoses(&host, 1, &["failed quorum"]);
    for command in ["metrics", "metrics --stale"] {
        let metrics = all[0].json(command)["metrics"].as_str().unwrap().to_owned();
        assert!(
            metrics.contains("\nmoorline_quorum 0\n") && !metrics.contains("moorline_nodes"),
            "{metrics}"
        );
    }
}

#[test]
fn the_count_of_offline_nodes_falls_once_they_are_retired_revoked_or_no_longer_trusted() {
    let fleet = fleet();
    let (controller, hosts) = fleet.cluster(["", "", ""]);
    let offline = || {
        let metrics = controller.json("metrics");
        metrics["metrics"]
            .as_str()?
            .lines()
            .find_map(|line| line.strip_prefix("moorline_nodes{health=\"offline\"} ")?.parse().ok())
    };
    hosts.iter().for_each(|host| _ = host.json("down --stale"));
    until_eq(Some(3), offline);
    for (command, left) in
        [("node retire h0 --lost", 2), ("node revoke h1", 1), ("node tier h2 discovered", 0)]
    {
        controller.json(command);
        assert_eq!(offline(), Some(left), "{command}");
    }
}

#[test]
fn metrics_are_served_by_a_node_and_by_a_command_beside_it() {
    let fleet = fleet();
    let controller = fleet.up("boss", "--metrics 127.0.0.1:0");
    let host = fleet.joined("h", &controller, "");
    deploy(&fleet, &controller, "web", IDLE, "replicas = 2\nplacement.require = ['name == h']");
    controller.json("job submit --wait -- true");
    let log = controller.log();
    let addr = log.split_once("http://").unwrap().1.split_once('/').unwrap().0;
    let (status, text) = http(addr, "GET /metrics", "prometheus.example");
    let wanted = [
        "text/plain; version=0.0.4",
        "\nmoorline_quorum 1\n",
        "\nmoorline_local_leads 1\n",
        "\nmoorline_nodes{health=\"healthy\"} 2\n",
        "\nmoorline_node_instances{node=\"h\"} 2\n",
        "\nmoorline_workload_ready_replicas{workload=\"web\"} 2\n",
        "\n# TYPE moorline_jobs_finished_total counter\nmoorline_jobs_finished_total 1\n",
    ];
    assert_has(text, &wanted);
    assert_eq!((status, http(addr, "GET /", addr).0), (200, 404));

    let mut beside = host.stream("metrics --listen 0");
    let addr = beside.next().unwrap()["listen"].as_str().unwrap().to_owned();
    let (_, text) = http(&addr, "GET /metrics", &addr);
    assert!(text.contains("\nmoorline_local_instances 2\n") && !text.contains("moorline_quorum"), "{text}");
}

#[test]
fn one_call_lets_the_commands_work_against_an_application() {
    let (fleet, runtime) = (fleet(), tokio::runtime::Runtime::new().unwrap());
    let app = fleet.member("app");
    let node = Node::controller(&app.dir).name("app").listen("127.0.0.1:0").task("idle", |ctx| ctx.stopped());
    let node = node.handler(JobType::<(), u8>::new("seven"), |_, ()| async { Ok(7) }).admin_socket();
    let node = runtime.block_on(node.start()).unwrap();
    fleet.write("idle.toml", "name = 'idle'\ntask = 'idle'\nports.api = 'auto'");
    let commands = "apply idle.toml --wait; ps; workloads; explain idle; scale idle 2 --wait; resolve idle; rebalance; nodes; node ls; \
        node show app; node label app a=b; peers ls; invite; join-policy; federation export; controllers ls; timing; ingress; \
        job submit --type seven --wait; job output 1; job queue; package ls; secret ls; secret rotate; volume create data app --wait; \
        volume remove data; cutover ls; audit verify; backup file --recovery-key key; metrics; doctor; id; stop idle --wait; unload idle";
    for command in commands.split("; ") {
        assert!(!app.json(command).is_null(), "{command}");
    }
    assert!(app.stream("ui").next().unwrap()["url"].is_string());
    app.json("down");
    assert_eq!(runtime.block_on(node.stopped()), Ok(()));
}

#[test]
fn bash_completes_verbs_and_flags() {
    let fleet = fleet();
    let script = fleet.write("completions", fleet.run("completions bash").text());
    let ask = "source $0; COMP_WORDS=(moorline job submit --att); COMP_CWORD=3; _moorline moorline --att submit; echo $COMPREPLY";
    assert_eq!(Outcome::of(Command::new("bash").args(["-c", ask]).arg(script)).text().trim(), "--attempts");
    for shell in ["zsh", "fish"] {
        assert_has(fleet.run(&format!("completions {shell}")).text(), &["doctor", "attempts"]);
    }
}

#[test]
fn no_color_and_a_closed_pipe_are_respected_and_tables_hold_only_text() {
    let fleet = fleet();
    let node = fleet.up("node", "--label note=a\u{202e}b");
    node.json("job submit --wait -- echo \u{1b}]0;title\u{7}");
    let command = |args: &str| {
        let mut command = Command::new(fleet.program());
        command
            .args(args.split(' '))
            .arg("--dir")
            .arg(&node.dir)
            .env("CLICOLOR_FORCE", "1")
            .env_remove("NO_COLOR");
        command
    };
    assert!(Outcome::of(&mut command("--help")).text().contains('\u{1b}'));
    for args in [
        "--help",
        "nodes",
        "node show node",
        "job ls",
        "job show 1",
        "audit",
        "doctor",
        "metrics",
        "completions zsh",
    ] {
        let text = Outcome::of(command(args).env("NO_COLOR", "1")).text();
        assert!(!text.contains(['\u{1b}', '\u{7}', '\u{202e}']), "{args}: {text:?}");

        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut child = command(args).stdout(writer).stderr(Stdio::piped()).spawn().unwrap();
        let mut said = String::new();
        child.stderr.take().unwrap().read_to_string(&mut said).unwrap();
        assert_eq!((child.wait().unwrap().code(), &*said), (Some(0), ""), "{args}");
    }
    for (args, status) in
        [("--json scale nope 3", 1), ("--json job submit --wait -- false", 1), ("events", 0)]
    {
        let mut child = command(args).stdout(std::io::pipe().unwrap().1).spawn().unwrap();
        until_eq(Some(status), || {
            node.json("job submit -- true");
            child.try_wait().unwrap().and_then(|status| status.code())
        });
    }
    assert_has(Outcome::of(&mut command("--json nodes")).text(), &[r"a\u202eb"]);
    assert_has(Outcome::of(&mut command("completions bash")).text(), &["discovered paired pinned"]);
    until_eq(false, || node.log().contains('\u{1b}'));
}
