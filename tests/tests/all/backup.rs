//! Backups, and restoring one.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use moorline_tests::{Fleet, Member, column, until, until_eq};

use crate::support::*;
use crate::trees::{dir_of, random};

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
    node.json("backup saved --recovery-key key --new-key");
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
        fleet.run("restore bad --recovery-key key --dir new --json").error(1, "damaged");
    }
    assert!(!fleet.path("new").exists());
}

#[test]
fn a_recovery_key_that_was_put_away_is_not_replaced_unasked() {
    let fleet = fleet();
    let (node, other) = (fleet.up("solo", ""), fleet.up("other", ""));
    let public = node.json("backup monday --recovery-key key")["recovery_key"].clone();
    fs::rename(fleet.path("key"), fleet.path("safe")).unwrap();
    for (member, file) in [(&node, "monday"), (&node, "tuesday"), (&other, "monday")] {
        let refusal = member.run(&format!("backup {file} --recovery-key key")).error(1, "conflict");
        assert_has(refusal, &[public.as_str().unwrap(), "--new-key"]);
    }
    assert!(!fleet.path("key").exists());
    fleet.run("backup monday --verify --recovery-key safe").text();
    assert_ne!(node.json("backup tuesday --recovery-key key --new-key")["recovery_key"], public);
}

fn secret_of(node: &Member) -> Vec<u8> {
    let text = fs::read_to_string(node.dir.join("key")).unwrap();
    (0..32).map(|at| u8::from_str_radix(&text[2 * at..2 * at + 2], 16).unwrap()).collect()
}

/// The steps of "After losing every machine" in the manual.
#[test]
fn a_cluster_that_has_lost_every_machine_is_rebuilt_from_a_backup_and_an_export() {
    let fleet = fleet();
    let mut controller = fleet.up("controller", "--no-host");
    let mut host = fleet.joined("old", &controller, "");
    controller.json("node tier old pinned");
    controller.feed("secret set password", "hunter2-secret").json();
    fs::create_dir(fleet.path("app")).unwrap();
    let script = "#!/bin/sh\necho $URL $PASSWORD $(cat $MOORLINE_VOLUME_DATA/rows)\nexec sleep 600\n";
    fs::set_permissions(fleet.write("app/run", script), fs::Permissions::from_mode(0o755)).unwrap();
    fleet.run("pack app").text();
    fleet.write("db.toml", "name = 'db'\npackage = 'app.moor'\nvolumes = ['data']\nenv.URL = 'hunter2-env'\nsecrets.PASSWORD = 'password'");
    controller.json("apply db.toml --wait");
    fs::write(dir_of(&controller, &host).join("rows"), "rows").unwrap();
    let input = [&b"hunter2-input"[..], &random(3 << 20)].concat();
    fleet.write("input", &input);
    fleet.write(
        "copy.toml",
        "command = ['sh', '-c', 'cp $MOORLINE_INPUT $MOORLINE_OUTPUT']\ninput_file = 'input'",
    );
    controller.json("job submit --wait copy.toml");
    fleet.write("input", &input[1..]);
    controller.json("job submit --require name==new copy.toml");

    assert_eq!(controller.json("backup saved --recovery-key key")["blobs"], 3);
    controller.json("volume export data data.tar");
    assert!(!fs::read(fleet.path("saved")).unwrap().windows(6).any(|bytes| bytes == b"unter2"));
    host.power_off();
    fs::remove_dir_all(&host.dir).unwrap();
    fs::remove_file(fleet.path("app.moor")).unwrap();

    fleet.run("backup saved --verify --recovery-key key").text();
    assert_eq!(restore(&fleet, &mut controller, "")["missing"], serde_json::json!([]));
    until_eq("offline", || controller.sees(&host)["health"].clone());
    controller.json("node retire old --lost");
    let _new = fleet.member("new").started(&format!("host --join {}", controller.invite("--tier pinned")));
    until_eq("healthy", || controller.json("node show new")["health"].clone());
    controller.json("volume import data data.tar");

    until("the workload", || controller.run("logs db").stdout.find("hunter2-env hunter2-secret rows"));
    for (job, wanted) in [(1, &input[..]), (2, &input[1..])] {
        controller.json(&format!("job output {job} --out result"));
        assert!(fs::read(fleet.path("result")).unwrap() == wanted);
    }
}

#[test]
fn a_damaged_blob_is_mended_from_another_controller_and_never_backed_up() {
    let fleet = fleet();
    let all = fleet.controllers(3);
    fleet.write("job.toml", "command = ['sh', '-c', 'seq 100000 >$MOORLINE_OUTPUT']");
    all[0].json("job submit --wait job.toml");
    let blob = |member: &Member| {
        let files = || {
            fs::read_dir(member.dir.join("blobs")).into_iter().flatten().map(|entry| entry.unwrap().path())
        };
        until("its copy", || files().find(|path| path.extension().is_none()))
    };
    let files = [0, 1, 2].map(|at| blob(&all[at]));
    let whole = fs::read(&files[0]).unwrap();
    let damage = |at: usize| fs::write(&files[at], random(whole.len() as u64)).unwrap();

    for (at, command) in
        ["job output 1 --out result", "backup saved --recovery-key key"].into_iter().enumerate()
    {
        damage(at);
        all[at].json(command);
        assert!(fs::read(&files[at]).unwrap() == whole && fs::read(fleet.path("result")).unwrap() == whole);
    }
    fleet.run("backup saved --verify --recovery-key key").text();
}

#[test]
fn a_volume_that_is_newer_than_the_backup_is_listed_and_its_workload_waits_for_that() {
    let fleet = fleet();
    let (mut controller, [host]) = fleet.cluster([""]);
    controller.json("backup saved --recovery-key key");
    deploy(&fleet, &controller, "db", IDLE, "volumes = ['data']");
    let data = dir_of(&controller, &host);
    restore(&fleet, &mut controller, "");
    controller.json("apply db.toml");
    until("the reason", || controller.json("ps").to_string().find("moorline volume reclaim data h0"));
    assert_eq!(column(&controller.json("volume ls"), "state"), ["unknown"]);
    controller.run("volume create data h0").error(1, "conflict");

    controller.json("volume reclaim data h0 --wait");
    started::<2>(&fleet, "db");
    assert_eq!(dir_of(&controller, &host), data);
}
