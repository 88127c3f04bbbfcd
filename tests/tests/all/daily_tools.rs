//! `restart`, `top`, `show`, `history`, `diff`, `apply --prune`, held updates and `schema`.

use std::fs;
use std::process::Command;

use moorline_tests::{Outcome, column, until, until_eq};
use serde_json::json;

use crate::support::*;

#[test]
fn show_prints_a_file_that_applies_unchanged_and_diff_and_history_name_the_keys() {
    let fleet = fleet();
    let node = fleet.up("boss", "");
    let rest = "replicas = 2\nports.api = 'auto'\nresources.memory = '10MiB'\nfiles.'a b.conf'.text = \"x\\n'y'\"\nupdate.max_surge = 1";
    deploy(&fleet, &node, "web", IDLE, &format!("env.A = '1'\n{rest}"));
    fleet.write("shown.toml", Outcome::of(&mut node.plain("show web", &[])).text());
    assert_eq!(node.json("apply shown.toml")[0]["change"], "unchanged");

    workload(&fleet, "web", IDLE, &format!("env.A = '2'\nenv.B = '3'\n{rest}"));
    let diff = Outcome::of(&mut node.plain("diff web.toml", &[])).text();
    assert_eq!(diff, "web: would be updated\n  - env.A = \"1\"\n  + env.A = \"2\"\n  + env.B = \"3\"\n");
    assert_eq!(node.json("workloads")[0]["revision"], 1);
    node.json("apply web.toml --wait --timeout 60s");
    node.json("restart web --wait --timeout 60s");
    let history = node.json("history web");
    assert_eq!(column(&history, "cause"), ["apply", "apply", "restart"]);
    assert_eq!((&history[1]["changed"], &history[2]["current"]), (&json!(["env"]), &json!(true)));

    let before = alive(&fleet, "web");
    node.json("restart web --replica 1 --wait --timeout 60s");
    assert_eq!(
        Vec::from_iter(before.iter().filter(|start| start.process.is_running()).map(|start| start.replica)),
        [0]
    );
    node.json("stop web");
    assert_has(node.run("apply web.toml").stderr, &["it is stopped, and stays so"]);
    assert_has(node.run("diff shown.toml").stderr, &["it was stopped, and this starts it"]);
}

#[test]
fn pruning_removes_only_what_the_set_made_and_never_a_volume() {
    let fleet = fleet();
    let node = fleet.up("boss", "");
    deploy(&fleet, &node, "other", IDLE, "");
    fs::create_dir(fleet.path("set")).unwrap();
    for (name, rest) in [("web", ""), ("db", "volumes = ['data']")] {
        workload(&fleet, name, IDLE, rest);
        fs::rename(fleet.path(&format!("{name}.toml")), fleet.path(&format!("set/{name}.toml"))).unwrap();
    }
    node.json("apply set --wait --timeout 60s");
    let names = || column(&node.json("workloads"), "name");
    fs::write(fleet.path("set/db.toml"), "name = ").unwrap();
    node.run("apply set --prune").error(2, "invalid-file");
    fs::remove_file(fleet.path("set/db.toml")).unwrap();
    node.json("apply set");
    node.run("apply set/web.toml --prune").error(2, "invalid");
    assert_eq!(column(&node.json("diff set --prune"), "change"), ["unchanged", "removed"]);
    assert_eq!(names(), ["db", "other", "web"]);
    node.json("apply ./set/ --prune --wait");
    until_eq(["other", "web"], names);
    assert_eq!(column(&node.json("volume ls"), "state"), ["ready"]);
    assert_has(node.run("diff set --set another").stderr, &["it leaves the set"]);
    fs::remove_file(fleet.path("set/web.toml")).unwrap();
    assert_has(node.run("apply set --prune").error(2, "invalid-file"), &["has no .toml"]);
    assert_eq!(names(), ["other", "web"]);
}

#[test]
fn a_migration_runs_after_its_database_and_before_the_canaries() {
    let fleet = fleet();
    let node = fleet.up("boss", "");
    node.feed("secret set key --workload web", "first").json();
    let web = |version: u32, status: u8| {
        let migrate = json!(["sh", "-c", format!("echo migrate $V $KEY >>$OUT/steps; exit {status}")]);
        let rest = format!(
            "replicas = 2\nenv.V = '{version}'\nsecrets.KEY = 'key'\nafter = ['db']\nupdate.canary = 1\nupdate.before.command = {migrate}"
        );
        workload(&fleet, "web", "echo web $V $KEY >>$OUT/steps; exec sleep 600", &rest);
    };
    web(1, 0);
    node.json("apply web.toml");
    deploy(
        &fleet,
        &node,
        "db",
        "echo db >>$OUT/steps; exec sleep 600",
        "readiness.command = ['sh', '-c', 'test -s $OUT/steps']",
    );
    node.json("apply web.toml --wait --timeout 60s");
    let mut seen = 0;
    let mut next_steps = |wanted: &[&str]| {
        until_eq(wanted, || fleet.lines("steps").split_off(seen));
        seen += wanted.len();
    };
    next_steps(&["db", "migrate 1 first", "web 1 first", "web 1 first"]);
    web(2, 1);
    assert_has(
        node.run("apply web.toml --wait --timeout 60s").error(1, "failed"),
        &["`update.before` failed"],
    );
    next_steps(&["migrate 2 first"]);
    assert_has(node.run("apply web.toml").stderr, &["it was rolled back from this", "--force"]);
    web(3, 0);
    assert_has(node.run("apply web.toml --wait --timeout 60s").stderr, &["moorline promote web"]);
    next_steps(&["migrate 3 first", "web 3 first"]);
    node.json("promote web --wait --timeout 60s");
    next_steps(&["web 3 first"]);
    node.feed("secret set key --roll --wait", "second").json();
    assert_eq!(column(&node.json("ps web"), "revision"), ["4", "4"]);
    next_steps(&["web 3 second", "web 3 second"]);

    // A roll reaches the replicas that canaries hold back too.
    web(4, 0);
    node.json("apply web.toml --wait --timeout 60s");
    next_steps(&["migrate 4 second", "web 4 second"]);
    node.feed("secret set key --roll --wait", "third").json();
    node.json("rollback web --wait --timeout 60s");
    for replica in ["web/0", "web/1"] {
        assert_eq!(crate::exec::shell(&node, replica, "echo $V $KEY").text(), "3 third\n");
    }
}

#[test]
fn top_puts_the_busiest_first_and_ps_remembers_a_crash() {
    let fleet = fleet();
    let node = fleet.up("boss", "");
    deploy(&fleet, &node, "calm", "test -e $OUT/crashed && exec sleep 600; touch $OUT/crashed; exit 3", "");
    deploy(
        &fleet,
        &node,
        "hot",
        "for n in $(seq 600); do timeout 0.05 sh -c 'while :; do :; done'; sleep 0.1; done",
        "",
    );
    until("the order", || {
        Some(node.json("top"))
            .filter(|top| column(top, "workload") == ["hot", "calm"] && top[0]["memory"].is_u64())
    });
    let calm = node.json("ps calm")[0].clone();
    assert_eq!(
        (&calm["state"], &calm["ready"], &calm["restarts"]),
        (&json!("running"), &json!(true), &json!(1))
    );
    assert_has(calm["reason"].as_str().unwrap(), &["code 3"]);
}

#[test]
#[ignore = "needs jsonschema, in the Python that MOORLINE_TEST_PYTHON names"]
fn the_schema_takes_every_example_and_refuses_a_mistyped_key() {
    let fleet = fleet();
    let script = "import json, sys, tomllib, jsonschema
schema = json.load(open(sys.argv[1]))
jsonschema.Draft7Validator.check_schema(schema)
print(jsonschema.Draft7Validator(schema).is_valid(tomllib.load(open(sys.argv[2], 'rb'))))";
    let is_valid = |kind: &str, file: &std::path::Path| {
        let schema = fleet.write("schema.json", fleet.run(&format!("schema {kind}")).text());
        let mut python = Command::new(std::env::var_os("MOORLINE_TEST_PYTHON").unwrap_or("python3".into()));
        Outcome::of(python.args(["-c", script]).arg(schema).arg(file)).text() == "True\n"
    };
    let examples = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let workloads = Vec::from_iter(examples.filter(|path| {
        path.extension().is_some_and(|end| end == "toml") && moorline::read_workloads(path).is_ok()
    }));
    assert!(workloads.len() > 2);
    for file in workloads {
        assert!(is_valid("workload", &file), "{}", file.display());
    }
    for (kind, good, bad) in [
        ("workload", "name = 'a'\ncommand = ['a']\nupdate.canary = 1", "update.canaries = 1"),
        ("job", "command = ['a']", "attempts = true"),
        ("schedule", "name = 'a'\ncommand = ['a']\nevery = '1m'", "overlap = 'never'"),
        ("peers", "[[peer]]\naddr = 'a:7420'", "teir = 'pinned'"),
        ("node", "no_exec = true", "noexec = true"),
    ] {
        assert!(is_valid(kind, &fleet.write("file.toml", good)), "{kind}");
        assert!(!is_valid(kind, &fleet.write("file.toml", format!("{good}\n{bad}"))), "{kind}");
    }
}
