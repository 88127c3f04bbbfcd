//! Backups, restoring one, and recovering from a lost quorum.

use std::fs;
use std::time::Instant;

use moorline_tests::{Fleet, Member, column, until_eq};

use crate::support::*;

/// Restores `saved` into a new directory, which the old controller's name and key move to.
fn restore(fleet: &Fleet, controller: &mut Member, flags: &str) -> serde_json::Value {
    controller.power_off();
    fs::remove_dir_all(&controller.dir).unwrap();
    let restored =
        controller.json(&format!("restore saved --recovery-key {} {flags}", fleet.path("key").display()));
    controller.restart();
    restored
}

#[test]
fn a_restored_cluster_adopts_what_runs_and_outwaits_the_old_leases() {
    let fleet = fleet();
    let (mut controller, hosts) = fleet.cluster(["", ""]);
    deploy(&fleet, &controller, "web", IDLE, "replicas = 2");
    deploy(&fleet, &controller, "sole", SOLE, "exclusive = true\nlease = '5s'");
    controller.json("timing --lease 5s");
    let info = controller.json("backup saved --recovery-key key");
    assert_eq!((&info["workloads"], &info["controller"]), (&2.into(), &controller.id.as_str().into()));

    // After the backup, one host's work moves to the other, and a workload is added.
    let moved = &started::<2>(&fleet, "web")[0].node;
    controller.json(&format!("node drain {moved} --wait"));
    deploy(&fleet, &controller, "late", IDLE, "");
    let (web, owners) = (alive(&fleet, "web"), starts(&fleet, "sole"));
    let began = Instant::now();
    let restored = restore(&fleet, &mut controller, "");
    assert_eq!(restored["epoch"], 1);
    assert_has(restored["warning"].to_string(), &["demotions", "bound later"]);

    until_eq(owners.len() + 1, || starts(&fleet, "sole").len());
    assert!(began.elapsed() >= seconds(5.0) && starts(&fleet, "sole").last().unwrap().fence > 1 << 40);
    assert_eq!(fleet.lines("overlaps"), [""; 0]);
    until_eq(["ready"; 2], || column(&controller.json("workloads"), "state"));
    assert_eq!((alive(&fleet, "web"), starts(&fleet, "web").len(), alive(&fleet, "late")), (web, 3, vec![]));
    controller.json("audit verify");

    // A second restore of the same backup would repeat the epoch, and with it fences.
    restore(&fleet, &mut controller, "");
    until_eq(true, || controller.sees(&hosts[0])["problem"].to_string().contains("recover --epoch 2"));
    controller.terminate();
    controller.json("controllers recover --epoch 2");
    controller.restart();
    until_eq("healthy", || controller.sees(&hosts[0])["health"].clone());
}

#[test]
fn a_backup_that_is_altered_or_has_another_key_is_refused() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let public = node.json("backup other --recovery-key wrong")["recovery_key"].clone();
    node.json("backup saved --recovery-key key");
    node.json(&format!("backup public --recovery-key {}", public.as_str().unwrap()));
    node.run(&format!("backup typo --recovery-key {}", &public.as_str().unwrap()[1..])).error(2, "invalid");
    node.run("backup key --recovery-key key").error(1, "conflict");
    fleet.run("backup public --verify --recovery-key wrong --json").json();
    fleet.run("restore saved --recovery-key wrong --dir new --json").error(1, "key-mismatch");
    assert_has(fleet.run("restore saved --recovery-key key --dir made --json").text(), &[&node.id]);
    fleet.run("restore other --recovery-key wrong --dir made --json").error(1, "conflict");

    let whole = fs::read(fleet.path("saved")).unwrap();
    let secret = secret_of(&node);
    assert!(!whole.windows(32).any(|bytes| bytes == secret));
    let mut altered = whole.clone();
    altered[whole.len() / 2] ^= 1;
    for bytes in [&altered[..], &whole[..whole.len() - 1], b""] {
        fleet.write("bad", bytes);
        assert_has(fleet.run("backup bad --verify --json").error(1, "damaged"), &["bad"]);
        fleet.run("restore bad --recovery-key wrong --dir new --json").error(1, "damaged");
    }
    assert!(!fleet.path("new").exists());
}

fn secret_of(node: &Member) -> Vec<u8> {
    let text = fs::read_to_string(node.dir.join("key")).unwrap();
    (0..32).map(|at| u8::from_str_radix(&text[2 * at..2 * at + 2], 16).unwrap()).collect()
}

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
