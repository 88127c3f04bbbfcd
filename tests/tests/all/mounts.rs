//! Nothing that is mounted inside the node's directories is deleted, copied or handed to another user.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use moorline_tests::{Fleet, Mounts, Outcome, until, until_eq};
use serde_json::json;

use crate::support::*;
use crate::trees::{dir_of, on_disk, random};

/// On the same file system as the nodes, so that only a mount's id tells it apart.
fn share(fleet: &Fleet) -> PathBuf {
    fs::create_dir(fleet.path("share")).unwrap();
    fleet.write("share/dataset", "the only copy");
    fleet.path("share")
}

fn bind(share: &Path, target: &Path) {
    fs::create_dir_all(target).unwrap();
    Outcome::of(Command::new("mount").arg("--bind").args([share, target])).text();
}

fn unmount(target: &Path) {
    Outcome::of(Command::new("umount").arg(target)).text();
}

#[test]
#[ignore = "needs root, for a mount namespace"]
fn what_a_job_has_mounted_outlasts_the_job_its_cache_and_its_node() {
    let (_mounts, fleet) = (Mounts::private(), fleet());
    let (share, (controller, [mut host])) = (share(&fleet), fleet.cluster([""]));
    let script = r#"for dir in . "$MOORLINE_CACHE" "${MOORLINE_OUTPUT%/*}"; do
        mkdir -p $dir/deep/data && touch $dir/scratch $dir/file && mount --bind "$1" $dir/deep/data &&
        mount --bind "$1/dataset" $dir/file || exit 1; done"#;
    fleet.write("job.json", json!({"command": ["sh", "-c", script, "sh", share]}).to_string());
    controller.json("job submit --wait job.json");
    for folder in ["instances/1/home", "claims/1"] {
        until_eq(false, || host.dir.join(folder).join("scratch").exists());
        assert!(host.dir.join(folder).join("deep/data/dataset").exists());
    }
    until("the warning", || host.log().find("a file system is mounted on"));

    host.terminate();
    assert_has(host.run("id --reset").error(1, "io"), &["mounted on", "unmount it"]);
    assert!(moorline::Node::delete_directory(&host.dir).is_err());
    assert_eq!(fleet.lines("share/dataset"), ["the only copy"]);
}

#[test]
#[ignore = "needs root, for a mount namespace"]
fn a_volume_with_a_mount_inside_is_neither_moved_nor_emptied_until_that_has_gone() {
    let (_mounts, fleet) = (Mounts::private(), fleet());
    let (share, (controller, hosts)) = (share(&fleet), fleet.cluster(["", ""]));
    let problem = || controller.json("volume show data")["problem"].as_str().map(str::to_owned);
    controller.json("volume create data h0 --wait");
    let inside = |host: usize| {
        hosts[host].dir.join(controller.json("volume show data")["path"].as_str().unwrap()).join("nfs")
    };

    bind(&share, &inside(0));
    assert_has(
        controller.run("volume move data --to h1 --wait").error(1, "failed"),
        &["mounted there", "nfs"],
    );
    unmount(&inside(0));
    controller.json("volume move data --to h1 --wait");
    assert!(inside(1).exists() && !inside(1).join("dataset").exists());

    bind(&share, &inside(1));
    controller.json("volume rm data --now");
    assert_has(until("the refusal", problem), &["mounted on"]);
    assert_eq!(fleet.lines("share/dataset"), ["the only copy"]);
}

#[test]
#[ignore = "needs root, for a mount namespace and to change user"]
fn a_mount_is_neither_handed_to_the_works_user_nor_packed() {
    let (_mounts, fleet) = (Mounts::private(), fleet());
    fs::set_permissions(fleet.path(""), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let (share, node) = (share(&fleet), fleet.up("solo", "--run-as nobody"));
    bind(&share, &node.dir.join("cache/web"));
    deploy(&fleet, &node, "web", "exec sleep 600", "");
    assert_eq!(share.metadata().unwrap().uid(), 0);
    node.json("unload web --wait");

    bind(&share, &fleet.path("app/data"));
    assert_has(fleet.run("pack app --json").error(2, "invalid"), &["mounted on"]);
    assert_eq!(fleet.lines("share/dataset"), ["the only copy"]);
}

#[test]
#[ignore = "needs root, for a small disk and a device"]
fn what_the_target_has_no_room_for_or_could_not_keep_refuses_a_move_before_anything_stops() {
    let (mut mounts, fleet) = (Mounts::private(), fleet());
    mounts.small_disk(&fleet.path("h1"), "32m");
    let (controller, [source, target]) = fleet.cluster(["", ""]);
    controller.json("volume create data h0 --wait");
    deploy(&fleet, &controller, "app", IDLE, "volumes = ['data']");
    let file = dir_of(&controller, &source).join("file");
    let refusal = || controller.run("volume move data --to h1 --wait").error(1, "failed");

    fs::write(&file, random(40 << 20)).unwrap();
    assert_has(refusal(), &["h1", "no room"]);
    assert_has(controller.run("volume snapshot data").error(1, "failed"), &["h1", "no room"]);
    fs::remove_file(&file).unwrap();
    Outcome::of(Command::new("mknod").arg(&file).args(["c", "1", "3"])).text();
    assert_has(refusal(), &["file", "device"]);
    assert_eq!((starts(&fleet, "app").len(), alive(&fleet, "app").len()), (1, 1));
    until_eq(0, || on_disk(&target).len());

    fs::remove_file(&file).unwrap();
    fs::File::create(&file).unwrap().set_len(1 << 30).unwrap();
    controller.json("volume move data --to h1 --wait");
    assert_eq!(dir_of(&controller, &target).join("file").metadata().unwrap().len(), 1 << 30);
}
