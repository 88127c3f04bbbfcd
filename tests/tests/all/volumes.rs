//! Volumes on real disks: handoffs under kills, adoption, cutovers, restores and retirement.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use moorline_tests::{Fleet, Member, Outcome, column, throughout, until, until_eq};
use serde_json::{Value, json};

use crate::support::*;

const KEEPS: &str = r#"echo "$MOORLINE_NODE" >>"{{volume.data}}/visits"; note; exec sleep 600"#;

/// Mode, time, count of names, and content or target, of everything under `root`.
type Tree = BTreeMap<PathBuf, (u32, i64, i64, u64, Vec<u8>)>;

fn tree(root: &Path) -> Tree {
    let (mut found, mut pending) = (Tree::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        let meta = fs::symlink_metadata(&path).unwrap();
        let (names, content) = if meta.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            (0, Vec::new())
        } else if meta.is_symlink() {
            (0, fs::read_link(&path).unwrap().as_os_str().as_bytes().into())
        } else {
            (meta.nlink(), fs::read(&path).unwrap())
        };
        found.insert(
            path.strip_prefix(root).unwrap().into(),
            (meta.mode(), meta.mtime(), meta.mtime_nsec(), names, content),
        );
    }
    found
}

/// Small files, and one of everything that is awkward.
fn fill(root: &Path, files: usize, outside: &Path) {
    for number in 0..files {
        fs::create_dir_all(root.join(format!("d{}", number % 100))).unwrap();
        fs::write(root.join(format!("d{}/f{number}", number % 100)), number.to_string().repeat(number % 50))
            .unwrap();
    }
    fs::create_dir_all(root.join("empty/inner")).unwrap();
    fs::write(root.join(OsStr::from_bytes(b"\xff \n-odd")), "odd").unwrap();
    fs::write(root.join("large"), Vec::from_iter((0..3_000_000u32).map(|n| (n % 251) as u8))).unwrap();
    fs::hard_link(root.join("d1/f1"), root.join("hard")).unwrap();
    for (name, target) in
        [("near", Path::new("d1/f1")), ("dangling", Path::new("../nothing")), ("far", outside)]
    {
        symlink(target, root.join(name)).unwrap();
    }
    File::open(root.join("d2/f2")).unwrap().set_modified(UNIX_EPOCH + Duration::new(1_000_000, 123)).unwrap();
    for (name, mode) in [("d2/f2", 0o400), ("d3/f3", 0o751), ("empty", 0o500)] {
        fs::set_permissions(root.join(name), Permissions::from_mode(mode)).unwrap();
    }
}

fn dir_of(controller: &Member, host: &Member) -> PathBuf {
    host.dir.join(controller.json("volume show data")["path"].as_str().unwrap())
}

fn on_disk(host: &Member) -> Vec<PathBuf> {
    fs::read_dir(host.dir.join("volumes")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn arrived(controller: &Member, host: &Member) {
    until_eq(json!(["ready", host.id, []]), || {
        let info: Value =
            serde_json::from_str(&controller.run("volume show data").stdout).unwrap_or_default();
        json!([info["state"], info["node"], info["leftovers"]])
    });
}

#[test]
fn a_move_keeps_modes_times_and_links_and_mends_whatever_an_earlier_try_left() {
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
    fs::write(part.join("large"), &wanted[Path::new("large")].4[..1_000_000]).unwrap();
    let resumed = File::open(part.join("large")).unwrap();

    // The list is made long before the leader can grant anything.
    target.terminate();
    let mut controller = controller;
    controller.terminate();
    controller.restart();
    controller.json("volume move data --to h1");
    throughout(seconds(1.0), || assert_eq!(controller.json("volume show data")["state"], "freezing"));
    target.restart();
    arrived(&controller, &target);

    assert!(tree(&dir_of(&controller, &target)) == wanted);
    assert_eq!(
        (resumed.metadata().unwrap().len(), fs::read_dir(outside).unwrap().count(), on_disk(&source)),
        (3_000_000, 0, vec![])
    );
    controller.json("volume rm data");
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

    let steps = ["intent", "grant", "copy", "whole", "consumed"];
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
            "grant" => parties[2].json("volume show data")["state"] != "freezing",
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
    until("the problem", || controller.json("volume show data")["problem"].as_str().map(drop));
    assert_eq!(column(&controller.json("volume ls"), "state"), ["creating", "quarantined"]);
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
