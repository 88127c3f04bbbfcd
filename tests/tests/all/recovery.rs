//! Recovering from a lost quorum, and what becomes of the controllers that a recovery leaves behind.

use std::fs;

use moorline_tests::{column, until, until_eq};

use crate::support::*;

#[test]
fn one_survivor_recovers_the_cluster_with_its_last_write_and_grows_again() {
    let fleet = fleet();
    let mut all = fleet.controllers(3);
    deploy(&fleet, &all[0], "web", IDLE, "placement.require = ['name == c1']");
    all[2].power_off();
    // With only two left, the survivor has this in its log, and not yet in its store.
    all[1].json("scale web 2");
    all[0].power_off();
    all[1].run("controllers recover").error(1, "locked");
    all[1].kill();
    all[1].json("controllers recover");
    all[1].restart();
    assert_eq!(column(&all[1].json("controllers ls"), "name"), ["c1"]);
    until_eq(["running"; 2], || column(&all[1].json("ps"), "state"));
    started::<2>(&fleet, "web");

    // An old controller that comes back learns of the new epoch, and is only a host.
    all[2].restart();
    until_eq(false, || all[2].dir.join("log.redb").exists());
    all[1].add_controller(&all[2]);
    assert_eq!(column(&all[2].json("workloads"), "replicas"), ["2"]);
}

#[test]
fn a_stale_follower_recovers_a_live_cluster_only_by_force_and_the_others_keep_their_ledgers() {
    let fleet = fleet();
    let mut all = fleet.controllers(3);
    all[2].terminate();
    until_eq(Some(0), || all[0].feed("secret set acknowledged", "value").status);
    assert_has(all[2].run("controllers recover").error(1, "conflict"), &["needs no recovery", "--force"]);

    all[2].json("controllers recover --force");
    all[2].restart();
    for old in &all[..2] {
        until("its ledger to be set aside", || old.dir.join("set-aside/epoch-0").exists().then_some(()));
    }
    assert_eq!(column(&all[2].json("secret ls"), "name"), [""; 0]);

    // What was set aside is a state directory, from which the lost writes can be had back.
    let kept = fleet.path("kept");
    fs::rename(all[0].dir.join("set-aside/epoch-0"), &kept).unwrap();
    drop(all);
    fleet.run("controllers recover --epoch 2 --dir kept").text();
    let node = fleet.member("kept").started("up --listen 127.0.0.1:0");
    assert_eq!(column(&node.json("secret ls"), "name"), ["acknowledged"]);
}

#[test]
fn the_old_directory_of_a_restored_controller_stands_down_and_starts_nothing_exclusive() {
    let fleet = fleet();
    let mut old = fleet.up("old", "");
    let host = fleet.host("host", &old, "");
    old.trust([&host]);
    deploy(
        &fleet,
        &old,
        "sole",
        SOLE,
        "exclusive = true\nlease = '2s'\nplacement.require = ['name != host']",
    );
    old.json("timing --lease 2s");
    old.json("backup saved --recovery-key key");
    old.json("down");
    old.exited();

    fleet.run("restore saved --recovery-key key --dir new").text();
    let new = fleet.member("new").started("up --listen 127.0.0.1:0");
    until_eq("healthy", || new.sees(&host)["health"].clone());
    started::<2>(&fleet, "sole");

    // The second time, it knows by itself.
    for _ in 0..2 {
        let ended = old.run("up --listen 127.0.0.1:0");
        assert_eq!(ended.status, Some(1));
        assert_has(ended.stdout, &["restored elsewhere", "--epoch 2"]);
    }
    assert_eq!((starts(&fleet, "sole").len(), fleet.lines("overlaps")), (2, vec![]));
    until_eq("healthy", || new.sees(&host)["health"].clone());
}
