//! Snapshots and tar files of volumes, on real disks.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use moorline_tests::{Fleet, Outcome, column, until, until_eq};
use serde_json::json;

use crate::support::*;
use crate::trees::*;

/// Writes each number to `a`, and then to `z`, with other files between them in a listing.
const COUNTS: &str = r#"cd "{{volume.data}}"; note; n=$(cat z 2>/dev/null || echo 0)
    while :; do n=$((n + 1)); echo $n >a.new; mv a.new a; echo $n >z.new; mv z.new z; done"#;

fn number(file: &Path) -> u64 {
    fs::read_to_string(file).map_or(0, |text| text.trim().parse().unwrap())
}

fn tar(fleet: &Fleet, args: &str) {
    Outcome::of(Command::new("tar").args(args.split(' ')).current_dir(fleet.path(""))).text();
}

#[test]
fn a_snapshot_is_of_one_moment_restarts_nothing_and_outlives_the_disk_that_it_was_taken_of() {
    let fleet = fleet();
    let (controller, [mut first, second]) = fleet.cluster(["", ""]);
    controller.json("volume create data h0 --wait");
    let live = dir_of(&controller, &first);
    fill(&live.join("files"), 300, Path::new("/"));
    let wanted = tree(&live.join("files"));
    deploy(&fleet, &controller, "app", COUNTS, "volumes = ['data']");
    assert_has(controller.run("doctor").stdout, &["no snapshot on another host", "volume snapshot data"]);

    let before = until("a write", || Some(number(&live.join("z"))).filter(|count| *count > 0));
    let snapshot = controller.json("volume snapshot data");
    assert_eq!((&snapshot["state"], &snapshot["node"]), (&json!("ready"), &json!(second.id)));
    let after = number(&live.join("a"));
    until("the writer to go on", || (number(&live.join("z")) > after).then_some(()));
    let [old] = started(&fleet, "app");
    assert!(!controller.run("doctor").stdout.contains("no snapshot"));
    assert_has(
        controller.json("metrics")["metrics"].as_str().unwrap(),
        &[
            "\nmoorline_volume_snapshot_age_seconds{volume=\"data\"} ",
            "\nmoorline_volumes_without_snapshot 0\n",
        ],
    );

    controller.json("volume export data moment.tar --snapshot 1");
    tar(&fleet, "-xf moment.tar ./a ./z");
    let [a, z] = ["a", "z"].map(|name| number(&fleet.path(name)));
    assert!(before <= z && a <= after && (a == z || a == z + 1), "{before} {z} {a} {after}");

    first.power_off();
    fs::remove_dir_all(&first.dir).unwrap();
    until_eq("offline", || controller.sees(&first)["health"].clone());
    controller.json("volume restore data --wait");
    let [_, new] = started(&fleet, "app");
    assert!(new.node == second.id && new.fence > old.fence);
    assert_tree(&dir_of(&controller, &second).join("files"), &wanted);
}

#[test]
fn a_second_snapshot_sends_only_what_changed_and_a_restore_keeps_what_it_replaces() {
    let fleet = fleet();
    let (controller, [first, second]) = fleet.cluster(["", ""]);
    controller.json("volume create data h0 --wait");
    let file = dir_of(&controller, &first).join("rows");
    let original = random(16 << 20);
    fs::write(&file, &original).unwrap();
    controller.json("volume snapshot data --keep 2");
    for page in 0..20 {
        File::options()
            .write(true)
            .open(&file)
            .unwrap()
            .write_all_at(&random(8192), page * 100 * 8192)
            .unwrap();
    }
    let sent = controller.json("volume snapshot data")["bytes_sent"].as_u64().unwrap();
    assert!((20 * 8192..(16 << 20) / 20).contains(&sent), "{sent}");

    let changed = fs::read(&file).unwrap();
    assert_eq!(controller.json("volume restore data --snapshot 1 --wait")["node"], first.id);
    assert!(fs::read(dir_of(&controller, &first).join("rows")).unwrap() == original);
    assert!(fs::read(&file).unwrap() == changed);
    assert_eq!(column(&controller.json("volume ls --removed"), "name"), ["data"]);

    controller.json("volume snapshot data");
    until_eq(["2", "3"], || column(&controller.json("volume snapshots data"), "number"));
    let left = || (on_disk(&first).len(), fs::read_dir(second.dir.join("snapshots")).unwrap().count());
    // The copy that the restore replaced has its day, until it is named again.
    controller.json("volume rm data --now");
    until_eq((1, 0), left);
    assert!(fs::read(&file).unwrap() == changed);
    controller.json("volume rm data --now");
    until_eq((0, 0), left);
}

#[test]
fn a_damaged_snapshot_is_not_restored_and_the_next_one_does_not_rely_on_it() {
    let fleet = fleet();
    let (controller, [first, mut second]) = fleet.cluster(["", ""]);
    controller.json("volume create data h0 --wait");
    let rows = random(100_000);
    fs::write(dir_of(&controller, &first).join("rows"), &rows).unwrap();
    controller.json("volume snapshot data");
    let snapshots = second.dir.join("snapshots");
    let (segment, _) = tree(&snapshots).into_iter().find(|(_, kept)| kept.content == rows).unwrap();
    fs::write(snapshots.join(segment), random(100_000)).unwrap();

    assert_has(controller.run("volume export data rows.tar --snapshot 1").stdout, &["damaged"]);
    assert!(!fleet.path("rows.tar").exists());
    second.terminate();
    second.restart();
    until_eq("healthy", || controller.sees(&second)["health"].clone());
    controller.json("volume snapshot data");
    controller.json("volume restore data --wait");
    assert!(fs::read(dir_of(&controller, &first).join("rows")).unwrap() == rows);
}

#[test]
#[ignore = "needs GNU tar"]
fn gnu_tar_reads_an_export_and_writes_what_can_be_imported() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    node.json("volume create data solo --wait");
    fill(&dir_of(&node, &node), 100, Path::new("/"));
    let wanted = tree(&dir_of(&node, &node));
    node.json("volume export data ours.tar");
    assert!(fleet.path("ours.tar").metadata().unwrap().len() < 5 << 20);
    fs::create_dir(fleet.path("out")).unwrap();
    tar(&fleet, "--xattrs --xattrs-include=* -xpf ours.tar -C out");
    assert_tree(&fleet.path("out"), &wanted);

    tar(&fleet, "--xattrs --xattrs-include=* --sparse --format=posix -cf theirs.tar -C out .");
    for file in ["ours.tar", "theirs.tar"] {
        node.json("volume rm data --now");
        until_eq(json!([]), || node.json("volume ls"));
        node.json(&format!("volume import data {file}"));
        assert_tree(&dir_of(&node, &node), &wanted);
    }

    tar(&fleet, "--sparse --format=gnu -cf plain.tar -C out sparse d3/f3");
    let plain = node.dir.join(node.json("volume import plain plain.tar")["path"].as_str().unwrap());
    for name in ["sparse", "d3/f3"] {
        assert!(fs::read(plain.join(name)).unwrap() == wanted[Path::new(name)].content);
    }
}

#[test]
fn a_tar_file_that_is_cut_short_or_leads_outside_leaves_no_volume_and_touches_nothing() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    fs::create_dir_all(fleet.path("in/outside")).unwrap();
    fleet.write("in/outside/file", random(5000));
    std::os::unix::fs::symlink(fleet.path("in/outside"), fleet.path("in/link")).unwrap();
    tar(&fleet, "-cf whole.tar -C in outside outside/file");
    tar(&fleet, "-czf packed.tar -C in outside");
    tar(&fleet, "-cf link.tar -C in link link/file");
    tar(&fleet, "-cPf up.tar -C in/outside ../outside/file");
    let whole = fs::read(fleet.path("whole.tar")).unwrap();
    fleet.write("short.tar", &whole[..3000]);
    fleet.write("empty.tar", "");
    fs::remove_file(fleet.path("in/outside/file")).unwrap();

    for file in ["packed", "link", "up", "short", "empty"] {
        assert_has(
            node.run(&format!("volume import data {file}.tar")).error(2, "invalid"),
            &["was not imported"],
        );
        assert_eq!((node.json("volume ls"), on_disk(&node)), (json!([]), vec![]), "{file}");
    }
    assert!(!fleet.path("in/outside/file").exists());
    node.feed("volume import data -", whole).json();
    node.run("volume import data whole.tar").error(1, "conflict");
    fleet.write("notes", "not a tar file");
    node.run("volume export data notes").error(1, "conflict");
}
