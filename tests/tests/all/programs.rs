//! What a process is given, and how it is stopped, limited and reconfigured, at any level of isolation.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use moorline_tests::{column, until, until_eq};
use serde_json::json;

use crate::support::*;

#[test]
fn the_main_process_is_signalled_first_and_what_is_left_after_it() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let child = r#"trap 'echo child; exit' TERM; echo up; while :; do sleep 0.05; done"#;
    let script =
        format!(r#"({child}) & trap 'sleep 0.5; echo main; exit' USR1; while :; do sleep 0.05; done"#);
    deploy(&fleet, &node, "pool", &script, "stop_signal = 'usr1'\nstop_grace = '50s'");
    until_eq(["up"], || output(&node, "pool"));
    node.json("stop pool --wait");
    let said: Vec<_> = output(&node, "pool").into_iter().filter(|line| line != "Terminated").collect();
    assert_eq!(said, ["up", "main", "child"]);
}

#[test]
fn a_process_has_the_variables_of_a_service() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    fleet.write("one.env", "\u{feff}export A='x y'\r\nB=file\r\n");
    let script = r#"[ "$USER" = "$(id -un)" ] && [ -x "$SHELL" ] && printf é | wc -m; echo "$A $B $C""#;
    let keys = json!({"env_file": "one.env", "env": {"B": "env", "C": r#"{{"{{"}}port.x}}"#}});
    assert_eq!(shell_job(&fleet, &node, script, keys), "1\nx y env {{port.x}}\n");
}

#[test]
fn a_file_with_a_signal_changes_under_the_process_and_any_other_starts_a_rollout() {
    let fleet = fleet();
    let mut node = fleet.up("solo", "");
    node.feed("secret set pw", "hunter2").json();
    deploy(&fleet, &node, "app", "exec sleep 600", "ports.http = 'auto'");
    let script = "note; show() { echo $(cat fixed etc/live.conf); }; trap show HUP; show; while :; do sleep 0.05; done";
    let apply = |node: &moorline_tests::Member, fixed: &str, live: &str| {
        fleet.write("live.conf", format!("{live} {{{{secret.PW}}}}\nto {{{{backend.app}}}};\n"));
        let rest = format!(
            "connects_to = ['app']\nsecrets.PW = 'pw'\nfiles.fixed.text = '{fixed} '\n\
             files.'etc/live.conf' = {{ source = 'live.conf', template = true, on_change = 'SIGHUP' }}"
        );
        deploy(&fleet, node, "front", script, &rest);
    };
    let shows = |node: &moorline_tests::Member, start: &str| {
        let ports = node
            .json("ps app")
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["ports"]["http"].clone())
            .collect::<Vec<_>>();
        let backends: String = ports.iter().map(|port| format!(" to 127.0.0.1:{port};")).collect();
        until_eq(Some(format!("{start} hunter2{backends}")), || output(node, "front").pop());
    };
    apply(&node, "a", "one");
    shows(&node, "a one");
    apply(&node, "a", "two");
    shows(&node, "a two");
    node.kill();
    node.restart();
    node.json("scale app 2 --wait");
    shows(&node, "a two");
    started::<1>(&fleet, "front");
    apply(&node, "b", "two");
    started::<2>(&fleet, "front");
}

#[test]
fn a_config_file_is_never_written_through_a_link() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    fs::create_dir(fleet.path("elsewhere")).unwrap();
    let script = r#"rm -r etc; ln -s "$OUT/elsewhere" etc; exit 1"#;
    workload(&fleet, "web", script, "files.'etc/app.conf'.text = 'x'");
    node.json("apply web.toml");
    until("the refusal", || node.json("ps")[0]["reason"].as_str()?.contains("etc/app.conf").then_some(()));
    assert_eq!(fs::read_dir(fleet.path("elsewhere")).unwrap().count(), 0);
}

#[test]
fn a_command_can_go_with_a_package() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    fs::create_dir(fleet.path("app")).unwrap();
    let entry = fleet.write("app/run", "#!/bin/sh\necho entry\n");
    fs::set_permissions(entry, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    fleet.write("app/words", "packed");
    node.json("pack app --name app --entry run --out app.moor");
    fleet.write(
        "w.toml",
        "name = 'w'\npackage = 'app.moor'\nrestart = 'never'\ncommand = ['cat', '{{package}}/words']",
    );
    node.json("apply w.toml");
    until_eq(["packed"], || output(&node, "w"));
}

#[test]
fn a_port_that_an_outsider_holds_is_a_refusal() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let outsider = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = outsider.local_addr().unwrap().port();
    workload(&fleet, "web", IDLE, &format!("ports.http = {port}\nreadiness.tcp = 'http'"));
    node.json("apply web.toml");
    until("the refusal", || node.json("ps --all").to_string().contains("another program").then_some(()));
    assert_eq!(starts(&fleet, "web"), []);
    drop(outsider);
    started::<1>(&fleet, "web");
}

#[test]
fn a_program_that_goes_into_the_background_is_told_so() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    workload(&fleet, "daemon", "setsid sleep 600 &", "");
    node.json("apply daemon.toml");
    until("the reason", || node.json("ps")[0]["reason"].as_str()?.contains("foreground").then_some(()));
}

#[test]
fn a_follower_sees_a_progress_bar() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    deploy(&fleet, &node, "bar", r"printf '\r1%%\r2%%'; exec sleep 600", "");
    assert_eq!(node.stream("logs bar --follow").next().unwrap()["line"], "2%");
}

#[test]
fn limits_hold_by_measuring_and_use_is_reported() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    deploy(&fleet, &node, "busy", "note; while :; do :; done", "limits.cpu = 0.1");
    let [busy] = started(&fleet, "busy");
    until("it to be slowed", || busy.process.status("State").filter(|state| state.starts_with('T')));
    let row = until("its use", || {
        Some(node.json("ps busy")[0].clone()).filter(|row| row["cpu_seconds"].as_f64() > Some(0.0))
    });
    assert!(row["memory"].as_u64() > Some(0));
    assert_has(fleet.run("--dir solo metrics").text(), &["moorline_instance_memory_bytes{workload=\"busy\""]);
    node.json("unload busy --wait");

    let script = "head -c 3000000 /dev/urandom >f; exec sleep 600";
    workload(&fleet, "filler", script, "limits.disk = '2MiB'\nrestart = 'never'");
    node.json("apply filler.toml");
    until_eq(["it passed its disk limit of 2.0 MiB"], || column(&node.json("ps filler"), "reason"));
}

#[test]
fn a_connection_made_while_the_node_restarts_waits_for_it() {
    let fleet = fleet();
    let mut node = fleet.up("solo", "");
    deploy(&fleet, &node, "server", "exec sleep 600", "ports.echo = 'auto'");
    deploy(&fleet, &node, "client", "exec sleep 600", "connects_to = ['server']");
    let server = TcpListener::bind(("127.0.0.1", port_of(&node, "server", "echo"))).unwrap();
    let proxy = port_of(&node, "client", "to.server");

    node.terminate();
    let mut waiting = TcpStream::connect(("127.0.0.1", proxy)).unwrap();
    waiting.write_all(b"hello").unwrap();
    node.restart();
    server.set_nonblocking(true).unwrap();
    let (mut arrived, _) = until("the connection", || server.accept().ok());
    let mut said = [0; 5];
    arrived.read_exact(&mut said).unwrap();
    assert_eq!(&said, b"hello");
}

#[test]
fn an_orderly_restart_first_takes_its_instances_out_of_the_routes() {
    let fleet = fleet();
    let (controller, [mut host]) = fleet.cluster([""]);
    deploy(&fleet, &controller, "web", IDLE, "ports.http = 'auto'");
    let routed = || controller.json("resolve web").as_array().unwrap().len();
    until_eq(1, routed);
    host.terminate();
    assert_eq!(routed(), 0);
    host.restart();
    until_eq(1, routed);
    started::<1>(&fleet, "web");
}

#[test]
fn a_mistake_in_a_key_of_a_process_is_named() {
    let fleet = fleet();
    fleet.write("bad.env", "A=1\nB\n");
    for (keys, message) in [
        ("isolation = 'high'", "none, standard or strict"),
        ("writable = ['data']", "not an absolute path"),
        ("isolation = 'strict'\nwritable = ['/srv']", "use a volume"),
        ("capabilities = ['sys_admin']", "net_bind_service"),
        ("stop_signal = 'STOP'", "SIGQUIT"),
        ("limits.pids = 0", "at least 1"),
        ("files.'../x'.text = ''", "inside the working directory"),
        ("files.app.conf = { text = '' }", "needs quotes"),
        ("files.x = { text = '{{backend.db}}', template = true }", "`connects_to`"),
        ("files.x = { source = 'absent' }", "absent"),
        ("env.A = '{{secret.A}}'", "only in `files`"),
        ("env_file = 'bad.env'", "bad.env: line 2"),
    ] {
        fleet.write("w.toml", format!("name = 'w'\ncommand = ['true']\n{keys}"));
        assert_has(fleet.run("check w.toml --json").error(2, "invalid-file"), &[message]);
    }
}
