//! Each command, with the JSON fields and exit statuses that scripts rely on.

use std::collections::BTreeSet;

use moorline::NodeId;
use moorline_tests::{ClosedPort, Outcome, Process, column, until, until_eq};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn the_demo_places_moves_and_refuses_and_leaves_nothing_behind() {
    let fleet = fleet();
    let demo = fleet.run("demo --json").json();
    assert_eq!(
        BTreeSet::from_iter(column(&demo["placed"], "node_name")),
        ["alpha".into(), "beta".into()].into()
    );
    assert_eq!(column(&demo["moved"], "node_name"), ["beta", "beta"]);
    assert_eq!(column(&demo["refused"], "code"), ["key-mismatch"]);
    assert_has(demo["output"].to_string(), &["hello from replica"]);
    let root = fleet.path("").components().collect::<std::path::PathBuf>();
    let from_demo =
        |process: &Process| process.env().values().any(|value| value.starts_with(root.to_str().unwrap()));
    until_eq([], || Process::all().into_iter().filter(from_demo).collect::<Vec<_>>());
    assert_eq!(std::fs::read_dir(fleet.path("")).unwrap().count(), 0);
}

#[test]
fn an_identity_is_stable_until_it_is_reset() {
    let fleet = fleet();
    let first = fleet.run("--json --dir a id").json();
    let id = first["id"].as_str().unwrap();
    assert!(id.starts_with("12D3KooW"), "{id}");
    assert_eq!(first["key"], id.parse::<NodeId>().unwrap().to_hex());
    assert_eq!(fleet.run("id --dir a").text().trim(), id);
    let second = fleet.run("id --reset --dir a --json").json();
    assert_ne!(second["id"], id);
    assert_eq!(fleet.run("id --dir a --json").json(), second);
    // Without --dir, MOORLINE_DIR counts.
    assert_eq!(fleet.run("id").text(), fleet.run("id --dir default").text());
}

#[test]
fn a_reset_host_is_a_new_node_with_no_work_and_no_controller() {
    let fleet = fleet();
    let (controller, [mut host]) = fleet.cluster([""]);
    deploy(&fleet, &controller, "web", IDLE, "");
    let [start] = started(&fleet, "web");
    host.run("id --reset").error(1, "locked");
    host.terminate();
    host.id = host.json("id --reset")["id"].as_str().unwrap().into();
    host.start("host --listen 127.0.0.1:0");
    until_eq(false, || start.process.is_running());
    assert_eq!(
        column(&controller.json(&format!("peers add {}", host.addr()))["failed"], "code").last().unwrap(),
        "not-enrolled"
    );
}

#[test]
fn failures_have_their_exit_status_and_code() {
    let fleet = fleet();
    for usage in ["frobnicate", "scale web many", "apply", "ps --nonsense", "apply x --timeout 5"] {
        fleet.run(&format!("{usage} --json")).error(2, "invalid");
        let plain = fleet.run(usage);
        assert_eq!((plain.status, plain.stdout.as_str()), (Some(2), ""));
    }
    assert_has(fleet.run("nodes --json").error(1, "not-running"), &["moorline up", "--dir"]);
    assert_has(fleet.run("check nowhere.toml --json").error(2, "invalid-file"), &["nowhere.toml"]);
    fleet.run("up --listen 127.0.0.1:0 --capacity cpu=lots --json").error(2, "invalid");
    fleet.run("host --listen 127.0.0.1:0 --controller nobody --json").error(2, "invalid");

    let (controller, [host]) = fleet.cluster([""]);
    for verb in
        ["ps", "logs", "stop", "start", "unload", "rollback", "node drain", "node enable", "peers remove"]
    {
        assert_has(controller.run(&format!("{verb} ghost")).error(1, "not-found"), &["ghost"]);
    }
    controller.run("scale ghost 2").error(1, "not-found");
    controller.run("node show 12D3KooW").error(1, "ambiguous");
    assert_eq!(controller.json(&format!("node show {}", &host.id[48..]))["id"], host.id);
    assert_has(
        controller.run(&format!("node retire {}", &host.id[49..])).error(1, "not-found"),
        &["4 characters"],
    );
    for verb in ["nodes", "ps", "events", "audit"] {
        host.run(verb).error(1, "not-controller");
    }
    let taken = fleet.run(&format!("up --dir other --listen {} --json", host.addr())).error(1, "io");
    assert_has(taken, &["cannot listen", "in use"]);
}

#[test]
fn up_applies_its_files_and_down_ends_everything() {
    let fleet = fleet();
    workload(&fleet, "web", IDLE, "replicas = 2");
    let mut node = fleet.up("solo", "web.toml --label zone=eu-1 --capacity cpu=64,slots=2");
    let port = node.addr().replace("127.0.0.1:", "");
    assert_eq!(
        node.listen,
        [format!("/ip4/127.0.0.1/tcp/{port}"), format!("/ip4/127.0.0.1/udp/{port}/quic-v1")]
    );
    started::<2>(&fleet, "web");
    let row = node.sees(&node);
    let fields =
        ["name", "tier", "status", "health", "problem"].map(|field| row.get(field).cloned().unwrap());
    assert_eq!(json!(fields), json!(["solo", "pinned", "online", "healthy", null]));
    assert_eq!(
        (&row["labels"]["zone"], &row["labels"]["os"]),
        (&json!("eu-1"), &json!(std::env::consts::OS))
    );
    assert_eq!((&row["capacity"]["cpu"], &row["capacity"]["custom"]["slots"]), (&json!(64.0), &json!(2)));

    node.json("down");
    assert_eq!(alive(&fleet, "web"), []);
    assert_eq!(node.exited(), Some(0));
    assert_eq!(node.processes(), []);
    node.run("down").error(1, "not-running");

    node.restart();
    started::<4>(&fleet, "web");
}

#[test]
fn a_workload_is_applied_scaled_stopped_started_and_unloaded() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    workload(&fleet, "web", "echo hello $MOORLINE_REPLICA; note; exec sleep 600", "replicas = 2");
    let change = |flags: &str| node.json(&format!("apply web.toml {flags}"))[0]["change"].clone();
    assert_eq!(change("--dry-run"), "created");
    assert_eq!(node.json("ps"), json!([]));
    assert_eq!(change("--wait"), "created");

    let mut first = started::<2>(&fleet, "web");
    first.sort_by_key(|start| start.replica);
    let ps = node.json("ps web");
    assert_eq!(column(&ps, "workload"), ["web", "web"]);
    assert_eq!(column(&ps, "replica"), ["0", "1"]);
    assert_eq!(column(&ps, "node"), [node.id.as_str(); 2]);
    assert_eq!(column(&ps, "state"), ["running"; 2]);
    assert_eq!(column(&ps, "reason"), ["null"; 2]);
    assert_eq!(column(&ps, "fence"), first.each_ref().map(|start| start.fence.to_string()));

    node.json("scale web 1 --wait");
    until_eq([first[0].clone()], || alive(&fleet, "web"));
    assert_eq!(change("--wait"), "unchanged");
    assert_eq!(alive(&fleet, "web").len(), 1);

    node.json("stop web --wait");
    assert_eq!((alive(&fleet, "web"), node.json("ps")), (vec![], json!([])));
    assert!(column(&node.json("ps --all"), "state").contains(&"stopped".into()));
    assert!(output(&node, "web").contains(&"hello 0".into()));
    assert_eq!(change("--wait"), "unchanged");
    node.json("start web --wait");
    let [.., again] = started::<3>(&fleet, "web");
    assert!(again.replica == 0 && again.fence > first[1].fence, "{again:?}");

    assert_eq!(change("--force --wait"), "updated");
    started::<4>(&fleet, "web");
    node.json("unload web --wait");
    assert_eq!((alive(&fleet, "web"), node.json("workloads")), (vec![], json!([])));
    for left in ["logs", "cache", "instances"] {
        until_eq(0, || std::fs::read_dir(node.dir.join(left)).unwrap().count());
    }
}

#[test]
fn a_wait_that_runs_out_says_why_and_cancels_nothing() {
    let fleet = fleet();
    let controller = fleet.up("controller", "");
    workload(&fleet, "web", IDLE, "placement.require = ['zone == mars']");
    assert_has(
        controller.run("apply web.toml --timeout 300ms").error(1, "timeout"),
        &["0 of 1", "zone == mars"],
    );
    let waiting = &controller.json("ps")[0];
    assert_eq!((&waiting["state"], &waiting["node"]), (&json!("pending"), &Value::Null));
    assert_has(waiting["reason"].to_string(), &["zone == mars"]);

    let host = fleet.host("rover", &controller, "--label zone=mars");
    controller.trust([&host]);
    assert_eq!(started::<1>(&fleet, "web")[0].node, host.id);
}

#[test]
fn a_command_that_cannot_start_is_explained() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    fleet.write("typo.toml", "name = 'typo'\ncommand = ['no-such-program']\nrestart = 'never'");
    assert_has(node.run("apply typo.toml --wait").error(1, "failed"), &["cannot start `no-such-program`"]);
    fleet.write("line.toml", "name = 'line'\ncommand = ['ls /tmp']\nrestart = 'never'");
    assert_has(node.run("apply line.toml --wait").error(1, "failed"), &["No shell reads it"]);
}

#[test]
fn explain_names_the_check_that_a_placed_instance_fails() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    fleet.write("deaf.toml", "name = 'deaf'\ncommand = ['sleep', '600']\nreadiness.command = ['false']");
    node.json("apply deaf.toml");
    until("the reason", || {
        let said = Outcome::of(&mut node.plain("explain deaf", &[])).text();
        said.contains("it is not ready: its readiness check does not pass").then_some(())
    });
}

#[test]
fn logs_are_followed_across_hosts_until_the_workload_is_unloaded() {
    let fleet = fleet();
    let (controller, hosts) = fleet.cluster(["", ""]);
    let script = r#"echo early; until [ -e "$OUT/go" ]; do sleep 0.05; done; echo late >&2; exec sleep 600"#;
    deploy(&fleet, &controller, "web", script, "replicas = 2");
    let mut logs = controller.stream("logs -f web");
    let mut next_two =
        || BTreeSet::from_iter(logs.by_ref().take(2).map(|l| json!([l["node"], l["line"]]).to_string()));
    let from_both =
        |line: &str| BTreeSet::from(hosts.each_ref().map(|host| json!([host.id, line]).to_string()));
    assert_eq!(next_two(), from_both("early"));
    fleet.write("go", "");
    assert_eq!(next_two(), from_both("late"));
    controller.json("unload web");
    assert_eq!((logs.next(), logs.status()), (None, Some(0)));
}

#[test]
fn output_cannot_send_control_codes_to_a_terminal() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    deploy(&fleet, &node, "web", r"printf 'a\033[2Jb\377'; exec sleep 600", "");
    until_eq(["a\u{1b}[2Jb\u{fffd}"], || output(&node, "web"));
    assert_eq!(fleet.run("logs web --dir solo").text(), "web/0 | a\\u{1b}[2Jb\u{fffd}\n");
}

#[test]
fn peers_are_added_listed_and_removed() {
    let fleet = fleet();
    let (controller, closed) = (fleet.up("controller", ""), ClosedPort::reserve());
    let host = fleet.host("gpu1", &controller, "");
    fleet.write("peers", format!("{}\n{}\n", host.addr(), closed.addr));
    let report = controller.json("peers apply peers");
    assert_eq!(column(&report["changes"], "node"), [host.id.as_str()]);
    assert_eq!(column(&report["failed"], "addr"), [closed.addr.to_string()]);
    assert_eq!(column(&report["failed"], "code"), ["unreachable"]);
    assert_has(&column(&report["failed"], "message")[0], &["refused"]);

    fleet.write("nobody", "[]");
    assert_eq!(column(&controller.json("peers apply nobody --dry-run")["changes"], "to"), ["discovered"]);
    assert_eq!(controller.sees(&host)["tier"], "paired");

    controller.json(&format!("peers remove {}", closed.addr));
    controller.json(&format!("peers add {} pinned {}", host.addr(), host.id));
    let key = host.json("id")["key"].clone();
    let listed = json!([{"addr": host.addr(), "tier": "pinned", "key": key, "node": host.id, "invited": false, "problem": null}]);
    assert_eq!(controller.json("peers ls"), listed);
    assert_eq!(column(&controller.json("peers remove gpu1")["changes"], "to"), ["discovered"]);
    assert_eq!(controller.json("peers ls"), json!([]));
}

#[test]
fn a_taken_name_gets_a_suffix() {
    let (fleet, elsewhere) = (fleet(), fleet());
    let controller = fleet.up("twin", "");
    let host = elsewhere.host("twin", &controller, "");
    controller.trust([&host]);
    let name = controller.sees(&host)["name"].as_str().unwrap().to_owned();
    assert!(name.starts_with("twin-"), "{name}");
    assert_eq!(controller.json("node show twin")["id"], controller.id);
    assert_eq!(controller.json(&format!("node show {}", &host.id[40..]))["name"], name);
}

#[test]
fn events_stream_until_the_node_stops() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let mut events = node.stream("events");
    until("the stream to open", || {
        node.json("node disable solo");
        node.json("node enable solo");
        events.next_within(seconds(0.1))
    });
    deploy(&fleet, &node, "web", IDLE, "");
    let applied = events.find(|event| event["event"] == "workload").unwrap();
    assert_eq!(applied["workload"], "web");
    let running = events.find(|event| event["event"] == "instance" && event["state"] == "running").unwrap();
    assert_eq!(running["fence"], started::<1>(&fleet, "web")[0].fence);
    node.json("down");
    assert_eq!(events.status(), Some(0));
}

#[test]
fn the_audit_log_says_who_did_what() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let host = fleet.host("gpu1", &controller, "");
    controller.json(&format!("peers add {}", host.addr()));
    deploy(&fleet, &controller, "web", IDLE, "");
    controller.json("scale web 0 --wait");
    controller.json("peers remove gpu1");

    let audit = controller.json("audit");
    let (records, actions) = (audit.as_array().unwrap(), column(&audit, "action"));
    for action in ["list", "bind", "tier", "place", "scale", "unlist"] {
        assert!(actions.contains(&action.into()), "{action} is not in {actions:?}");
    }
    let scale = records.iter().find(|record| record["action"] == "scale").unwrap();
    assert_eq!(scale["actor"], format!("uid {}", rustix::process::geteuid().as_raw()));
    assert_eq!(controller.json("audit --after 3")[0], records[3]);
    let check = controller.json("audit verify");
    let last = check["last"].as_u64().unwrap() as usize;
    assert_eq!((&check["first"], &check["head"]), (&json!(1), &controller.json("audit")[last - 1]["hash"]));
}

#[test]
fn two_processes_give_a_campaign_the_same_trace_hash() {
    let fleet = fleet();
    let [one, two] =
        [1, 2].map(|threads| fleet.run(&format!("sim run --seeds 0..8 --threads {threads} --json")).json());
    assert_eq!((&one["seeds"], &one["failures"]), (&8.into(), &serde_json::json!([])));
    assert_eq!(one["trace_hash"].as_str().map(str::len), Some(64));
    assert_eq!(one["trace_hash"], two["trace_hash"]);
}

#[test]
fn a_replay_that_breaks_an_invariant_names_it_and_draws_it() {
    let fleet = fleet();
    let steps = "1s apply name=web version=1 replicas=1\n2s disk node=c0 fault=lying\n3s scale name=web replicas=3\n\
                 4s crash node=c0 aim=now\n5s restart node=c0\n6s settle broken=[]";
    fleet.write("lie.scenario", format!("setup seed=1 controllers=1 hosts=0\n{steps}"));
    let mut replay = fleet.member("unused").stream("sim replay lie.scenario --report lie.html");
    let invariant = replay.next().unwrap()["failures"][0]["invariant"].clone();
    assert_eq!((invariant.as_str(), replay.status()), (Some("acknowledged-changes-survive"), Some(1)));
    assert_has(fleet.lines("lie.html").concat(), &["acknowledged-changes-survive", "<svg"]);
}
