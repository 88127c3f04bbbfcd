//! Volumes on real disks: handoffs under kills, adoption, cutovers, restores and retirement.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use moorline_tests::{Fleet, Outcome, column, throughout, until, until_eq};
use serde_json::json;

use crate::support::*;
use crate::trees::*;

const KEEPS: &str = r#"echo "$MOORLINE_NODE" >>"{{volume.data}}/visits"; note; exec sleep 600"#;

#[test]
fn a_move_keeps_all_that_files_have_and_mends_whatever_an_earlier_try_left() {
    let fleet = fleet();
    let (controller, [source, mut target]) = fleet.cluster(["", ""]);
    controller.json("volume create data h0 --wait");
    let (from, outside) = (dir_of(&controller, &source), fleet.path("outside"));
    fs::create_dir(&outside).unwrap();
    fill(&from, 300, &outside);
    let wanted = tree(&from);

    let part = dir_of(&controller, &target).with_added_extension("part");
    fs::create_dir_all(part.join("stray")).unwrap();
    symlink(&outside, part.join("d1")).unwrap();
    fs::create_dir_all(part.join("d4/f4")).unwrap();
    fs::write(part.join("d4/f104"), "xxxxxxxxxxxx").unwrap();
    fs::write(part.join("d4/f204"), "x").unwrap();
    fs::write(part.join("large"), &wanted[Path::new("large")].content[..1_000_000]).unwrap();
    let resumed = File::open(part.join("large")).unwrap();

    // The list is made long before the target can fetch anything.
    target.terminate();
    let mut controller = controller;
    controller.terminate();
    controller.restart();
    controller.json("volume move data --to h1");
    throughout(seconds(1.0), || assert_eq!(controller.json("volume show data")["state"], "mirroring"));
    target.restart();
    arrived(&controller, &target);

    assert_tree(&dir_of(&controller, &target), &wanted);
    assert_eq!(
        (resumed.metadata().unwrap().len(), fs::read_dir(outside).unwrap().count(), on_disk(&source)),
        (3_000_000, 0, vec![])
    );
    controller.json("volume rm data");
    assert_eq!((controller.json("volume ls"), on_disk(&target).is_empty()), (json!([]), false));
    controller.json("volume reclaim data h1 --wait");
    assert_tree(&dir_of(&controller, &target), &wanted);
    controller.json("volume rm data --now");
    until_eq((json!([]), vec![]), || (controller.json("volume ls"), on_disk(&target)));
}

/// Commits a row at a time, and then records outside the volume that it did.
const WRITER: &str = r#"
import os, sqlite3, sys, time
db = sqlite3.connect(sys.argv[1] + "/live.db", isolation_level=None)
db.execute("pragma journal_mode=wal")
db.execute("create table if not exists rows (n integer primary key, fence, padding)")
while True:
    n = db.execute("insert into rows values (null, ?, randomblob(500))", [int(os.environ["MOORLINE_FENCE"])]).lastrowid
    with open(sys.argv[2], "a") as acknowledged:
        print(n, os.environ["MOORLINE_FENCE"], file=acknowledged)
    time.sleep(0.01)
"#;
const READER: &str = r#"
import sqlite3, sys
db = sqlite3.connect(sys.argv[1] + "/live.db")
assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
for row in db.execute("select n, fence from rows order by n"):
    print(*row)
"#;

#[test]
#[ignore = "needs Python, for SQLite"]
fn a_live_database_and_ten_thousand_files_arrive_whole_whichever_party_is_killed_at_whichever_step() {
    let (fleet, python) = (fleet(), std::env::var("MOORLINE_TEST_PYTHON").unwrap_or("python3".into()));
    let (controller, [first, second]) = fleet.cluster(["", ""]);
    let mut parties = [first, second, controller];
    parties[2].json("volume create data h0 --wait");
    fill(&dir_of(&parties[2], &parties[0]).join("files"), 10_000, Path::new("/"));
    let wanted = tree(&dir_of(&parties[2], &parties[0]).join("files"));
    let command = json!([python, "-c", WRITER, "{{volume.data}}", fleet.path("acknowledged")]);
    fleet.write("db.toml", format!("name = 'db'\nvolumes = ['data']\ncommand = {command}"));
    parties[2].json("apply db.toml --wait");

    let steps = ["intent", "copy", "frozen", "whole", "consumed"];
    for (round, (step, victim)) in steps
        .into_iter()
        .flat_map(|step| ["source", "target", "leader"].map(|victim| (step, victim)))
        .enumerate()
    {
        let (source, target, rows) = (round % 2, 1 - round % 2, fleet.lines("acknowledged").len());
        until("the writer to write", || (fleet.lines("acknowledged").len() > rows + 2).then_some(()));
        let copy = dir_of(&parties[2], &parties[target]);
        parties[2].json(&format!("volume move data --to h{target}"));
        let began = std::time::Instant::now();
        while !match step {
            "intent" => true,
            "frozen" => parties[2].json("volume show data")["state"] != "mirroring",
            "copy" => copy.with_added_extension("part").join("files/d50/f50").exists() || copy.exists(),
            "whole" => copy.exists(),
            _ => parties[2].json("volume show data")["node"] == parties[target].id,
        } {
            assert!(began.elapsed() < moorline_tests::PATIENCE, "{step} was never reached");
            std::thread::sleep(seconds(0.001));
        }
        let struck = &mut parties[match victim {
            "source" => source,
            "target" => target,
            _ => 2,
        }];
        struck.power_off();
        struck.restart();

        arrived(&parties[2], &parties[target]);
        assert!(
            tree(&copy.join("files")) == wanted,
            "the files differ after a kill of the {victim} at {step}"
        );
        assert_eq!(on_disk(&parties[source]), [] as [PathBuf; 0]);
    }

    parties[2].json("stop db --wait");
    let stored =
        Outcome::of(Command::new(python).args(["-c", READER]).arg(dir_of(&parties[2], &parties[1]))).text();
    let stored: Vec<_> = stored.lines().collect();
    assert!(
        fleet.lines("acknowledged").iter().all(|row| stored.contains(&&**row)),
        "an acknowledged row is gone"
    );
    assert!(
        stored.iter().map(|row| row.split(' ').nth(1).unwrap().parse::<u64>().unwrap()).is_sorted(),
        "two writers took turns"
    );
}

fn legacy(fleet: &Fleet) -> String {
    fs::create_dir_all(fleet.path("old/app")).unwrap();
    fleet.write("old/app/visits", "before\n");
    fleet.path("old/app").display().to_string()
}

#[test]
fn a_cutover_takes_a_directory_from_another_system_and_its_workload_waits_for_it() {
    let fleet = fleet();
    let (path, (controller, [_source, target])) = (legacy(&fleet), fleet.cluster(["--adopt-under old", ""]));
    assert_has(
        controller.run(&format!("volume adopt other h1 {path} --wait")).error(1, "failed"),
        &["--adopt-under"],
    );
    symlink(fleet.path("h0"), fleet.path("old/link")).unwrap();
    controller
        .run(&format!("volume adopt key h0 {} --wait", fleet.path("old/link").display()))
        .error(1, "failed");
    controller.run(&format!("volume adopt up h0 {path}/../..")).error(2, "invalid");

    let edit = format!("cutover edit plan --mutation a --if-revision 0 --directory data h0 {path} h1");
    assert_eq!([(); 2].map(|()| controller.json(&edit)["revision"].clone()), [1, 1]);
    workload(&fleet, "app", KEEPS, "volumes = ['data']");
    controller.json("apply app.toml");
    until("the reason", || controller.json("ps").to_string().contains("the cutover `plan`").then_some(()));

    assert_has(controller.run("cutover rm plan").error(1, "conflict"), &["`app` waits"]);
    assert_eq!(controller.json("cutover start plan --timeout 60s")["state"], "done");
    started::<1>(&fleet, "app");
    assert_eq!(
        fs::read_to_string(dir_of(&controller, &target).join("visits")).unwrap(),
        format!("before\n{}\n", target.id)
    );
    assert_eq!(fleet.lines("old/app/visits"), ["before"]);
}

#[test]
fn a_restore_from_before_a_move_neither_rolls_a_volume_back_nor_deletes_it() {
    let fleet = fleet();
    let (path, (mut controller, [_source, target])) =
        (legacy(&fleet), fleet.cluster(["--adopt-under old", ""]));
    controller.json("volume create data h0 --wait");
    controller.json(&format!("volume adopt old h0 {path} --wait"));
    controller.json("backup saved --recovery-key recovery");
    controller.json("volume move data old --to h1 --wait");
    arrived(&controller, &target);
    let newer = dir_of(&controller, &target).join("newer");
    fs::write(&newer, "").unwrap();

    controller.power_off();
    fs::remove_dir_all(&controller.dir).unwrap();
    controller.json("restore saved --recovery-key recovery");
    controller.restart();
    until_eq(["quarantined", "unknown", "quarantined", "unknown"], || {
        column(&controller.json("volume ls"), "state")
    });
    controller.run("volume move data --to h1").error(1, "conflict");
    assert_eq!(controller.json("volume reclaim data h1 --wait")["state"], "ready");
    assert!(newer.exists());
}

#[test]
fn a_survivors_checks_still_know_its_volume_and_a_missing_one_is_never_made_anew() {
    let fleet = fleet();
    let mut node = fleet.up("node", "");
    let check = r#"liveness = { command = ["sh", "-c", "test -d {{volume.data}} -a -d \"$MOORLINE_VOLUME_DATA\""], interval = "50ms", start_grace = "0s" }"#;
    deploy(&fleet, &node, "app", KEEPS, &format!("volumes = ['data']\n{check}"));
    node.terminate();
    node.restart();
    throughout(seconds(1.5), || {
        assert_eq!((starts(&fleet, "app").len(), alive(&fleet, "app").len()), (1, 1))
    });

    fs::remove_dir_all(dir_of(&node, &node)).unwrap();
    until("the reason", || {
        node.json("ps").to_string().contains("the volume `data` cannot be used").then_some(())
    });
    assert_eq!((starts(&fleet, "app").len(), on_disk(&node)), (1, vec![]));
}

#[test]
fn a_retired_host_hands_its_volume_on_through_the_relay_and_a_new_machine_takes_its_name() {
    let fleet = fleet();
    let controller = fleet.up("controller", "--no-host");
    let mut old = fleet.joined("gpu1", &controller, "");
    deploy(&fleet, &controller, "app", KEEPS, "volumes = ['data']");
    let other = fleet.joined("gpu2", &controller, "");
    controller.run("node retire gpu1 --lost").error(1, "node-still-reporting");

    let retired = controller.json("node retire gpu1 --timeout 60s");
    assert_eq!((&retired["status"], &retired["retirement"]["confirmed"]), (&json!("retired"), &json!([1])));
    started::<2>(&fleet, "app");
    assert_eq!(
        fs::read_to_string(dir_of(&controller, &other).join("visits")).unwrap(),
        format!("{}\n{}\n", old.id, other.id)
    );
    assert_eq!((old.exited(), on_disk(&old)), (Some(1), vec![]));
    controller.run("node retire gpu1").error(1, "node-already-retired");

    fs::remove_dir_all(&old.dir).unwrap();
    let new = fleet.joined("gpu1", &controller, "");
    until_eq("gpu1", || controller.sees(&new)["name"].clone());
    controller.json(&format!("node forget {}", old.id));
    controller.run(&format!("peers add {}", old.id)).error(1, "revoked");
}

#[test]
fn apply_names_a_volume_that_is_new_or_left_unused_and_a_drain_says_what_it_strands() {
    let fleet = fleet();
    let (controller, [first, second]) = fleet.cluster(["", ""]);
    let apply = |volume: &str| {
        workload(&fleet, "app", IDLE, &format!("volumes = ['{volume}']\nplacement.prefer = ['name == h0']"));
        controller.run("apply app.toml --wait").stderr
    };
    assert_has(apply("data"), &["`data` is new"]);
    assert_has(apply("dtaa"), &["`dtaa` is new", "`data` is left unused"]);
    assert!(!apply("data").contains("is new"));
    fs::write(dir_of(&controller, &first).join("rows"), "rows").unwrap();

    for flags in ["", "--deadline 1s --wait"] {
        assert_has(
            controller.run(&format!("node drain h0 {flags}")).error(1, "failed"),
            &["app", "--move-volumes"],
        );
    }
    controller.json("node drain h0 --move-volumes --wait");
    assert_eq!(column(&controller.json("volume ls"), "node_name"), ["h1"; 2]);
    assert_eq!(column(&controller.json("workloads"), "state"), ["ready"]);
    assert_eq!(fs::read(dir_of(&controller, &second).join("rows")).unwrap(), b"rows");
}
