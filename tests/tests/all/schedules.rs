//! Schedules, and reading workloads back, from the command line.

use moorline_tests::{column, until};
use serde_json::json;

use crate::support::*;

#[test]
fn each_slot_runs_once_and_is_told_its_time_through_a_kill() {
    let fleet = fleet();
    let mut node = fleet.up("node", "");
    workload(
        &fleet,
        "tick",
        "echo $MOORLINE_SCHEDULED_MS >>$OUT/slots",
        "every = '1s'\ncatch_up = 'all'\noverlap = 'allow'",
    );
    assert_eq!(column(&node.json("schedule apply tick.toml"), "change"), ["created"]);
    let slots = |count| until("slots", || Some(fleet.lines("slots")).filter(|lines| lines.len() >= count));
    slots(2);
    node.kill();
    node.restart();
    slots(5);
    node.json("schedule pause tick");
    let made = until("the last job", || {
        let jobs = node.json("job ls");
        column(&jobs, "state").iter().all(|state| state == "succeeded").then(|| column(&jobs, "scheduled_ms"))
    });
    let mut told = slots(made.len());
    told.sort();
    assert_eq!(told, made);
    assert!(
        made.windows(2).all(|pair| pair[0].parse::<u64>().unwrap() + 1000 == pair[1].parse::<u64>().unwrap()),
        "{made:?}"
    );

    assert_eq!(column(&node.json("schedule apply tick.toml"), "change"), ["unchanged"]);
    let shown = node.json("schedule show tick");
    assert_has(node.run("logs tick").error(1, "not-found"), &[&format!("job logs {}", shown["last_job"])]);
    assert_eq!((&shown["paused"], &shown["next_ms"]), (&json!(true), &json!(null)));
    assert_has(
        node.json("metrics")["metrics"].as_str().unwrap(),
        &[r#"moorline_schedule_last_success_timestamp_seconds{schedule="tick"} 1"#],
    );
    assert_eq!(node.json("schedule run tick")["name"], "tick");
    node.json("schedule rm tick");
    assert_eq!(node.json("schedule ls"), json!([]));
}

#[test]
fn the_mistakes_in_a_schedule_file_are_named_with_their_lines() {
    let fleet = fleet();
    for (keys, line, part) in [
        ("cron = '61 * * * *'", 3, "not a cron expression"),
        ("cron = '0 3 * * *'\ntimezone = 'Paris'", 4, "not a time zone"),
        ("every = '1h'\ntimezone = 'UTC'", 4, "goes with `cron`"),
        ("every = '1h'\ncron = '@daily'", 3, "exactly one of"),
        ("every = '1h'\nkey = 'k'", 4, "have no `key`"),
        ("every = '1h'\noverlap = 'queue'", 4, "replace"),
    ] {
        fleet.write("s.toml", format!("name = 's'\ncommand = ['true']\n{keys}"));
        assert_has(
            fleet.run("schedule apply s.toml --json").error(2, "invalid-file"),
            &[&format!("line {line}:"), part],
        );
    }
}

#[test]
fn a_workload_is_read_back_changed_and_applied_unless_another_came_first() {
    let fleet = fleet();
    let node = fleet.up("node", "");
    deploy(
        &fleet,
        &node,
        "web",
        r#"echo "$MOORLINE_CONFIG" >>$OUT/configs; exec sleep 600"#,
        "config = { b = [1, 2.5], a = 'x' }",
    );
    let mut definition = node.json("definition web");
    definition["config"]["a"] = json!("y");
    fleet.write("web.json", definition.to_string());
    node.json("apply web.json --if-revision 1 --wait");
    assert_eq!(fleet.lines("configs"), [r#"{"a":"x","b":[1,2.5]}"#, r#"{"a":"y","b":[1,2.5]}"#]);
    assert_has(node.run("apply web.toml --if-revision 1").error(1, "conflict"), &["is at revision 2"]);
}
