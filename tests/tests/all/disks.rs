//! Disks that fill, stall and rot under running nodes. `fault_rig.rs` tries each fault at each write.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use moorline_tests::{Fault, Fleet, Member, Mounts, Outcome, column, throughout, until, until_eq};
use serde_json::json;

use crate::support::*;

/// A controller that runs no work, a host on a faulty disk, and a sound host.
fn with_one_faulty_host(fleet: &Fleet) -> (Member, [Member; 2]) {
    let controller = fleet.up("controller", "--no-host");
    let args = format!("host --listen 127.0.0.1:0 --controller {}", controller.id);
    let hosts =
        [fleet.member("faulty").on_faulty_disk().started(&args), fleet.host("sound", &controller, "")];
    controller.trust(&hosts);
    (controller, hosts)
}

fn disk_failing(node: &Member) -> bool {
    node.run("metrics").text().contains("local_disk_failing 1")
}

#[test]
fn a_keeper_whose_disk_has_stalled_still_ends_its_process_by_the_lease() {
    let fleet = fleet();
    let (controller, [faulty, sound]) = with_one_faulty_host(&fleet);
    let chatty = format!("(while :; do echo working; sleep 0.05; done) & {SOLE}");
    let rest = "exclusive = true\nlease = '2s'\nmove_after = '1s'\nplacement.prefer = ['name == faulty']";
    deploy(&fleet, &controller, "sole", &chatty, rest);
    faulty.disk().fail(Fault::Stall);
    until("a write to stall", || faulty.disk().has_struck().then_some(()));
    faulty.freeze();

    let [first, second] = started(&fleet, "sole");
    assert_eq!([&first.node, &second.node], [&faulty.id, &sound.id]);
    assert!(!first.process.is_running() && fleet.lines("overlaps").is_empty());
}

#[test]
fn a_process_is_not_held_up_by_a_stalled_log_and_the_gap_is_named() {
    let fleet = fleet();
    let node = fleet.member("solo").on_faulty_disk().started("up --listen 127.0.0.1:0");
    let script = r#"until [ -e "$OUT/go" ]; do sleep 0.05; done; seq 1000000; note; exec sleep 600"#;
    deploy(&fleet, &node, "chatty", script, "");
    node.disk().fail(Fault::Stall);
    fleet.write("go", "");
    started::<1>(&fleet, "chatty");
    node.disk().heal();
    until("the note", || {
        output(&node, "chatty").iter().any(|line| line.contains("were dropped here")).then_some(())
    });
}

#[test]
fn a_node_whose_own_log_is_not_read_keeps_its_leases() {
    let fleet = fleet();
    let (_reader, writer) = std::io::pipe().unwrap();
    rustix::pipe::fcntl_setpipe_size(&writer, 4096).unwrap();
    let mut node = fleet.member("solo");
    node.start_with("up --listen 127.0.0.1:0", |command| {
        _ = command.env("MOORLINE_LOG", "moorline=trace").stderr(writer)
    });
    deploy(&fleet, &node, "sole", SOLE, "exclusive = true\nlease = '2s'");
    throughout(seconds(5.0), || assert_eq!(column(&node.json("ps sole"), "state"), ["running"]));
    started::<1>(&fleet, "sole");
    node.terminate();
}

#[test]
fn a_host_whose_disk_hangs_shows_a_problem_and_its_work_goes_elsewhere() {
    let fleet = fleet();
    let (controller, [faulty, sound]) = with_one_faulty_host(&fleet);
    faulty.disk().fail(Fault::Stall);
    let job = json!({"command": ["sh", "-c", format!("echo ran >>{}", fleet.path("runs").display())]});
    fleet.write("jobs.json", json!({"job": vec![job; 10]}).to_string());
    controller.json("job submit jobs.json");
    deploy(&fleet, &controller, "web", IDLE, "replicas = 4");
    until_eq(10, || controller.json("job queue")["succeeded"].clone());
    assert!(started::<4>(&fleet, "web").iter().all(|start| start.node == sound.id));
    assert_eq!(controller.sees(&faulty)["problem"]["code"], "io");
    assert!(disk_failing(&faulty) && faulty.run("doctor").status == Some(1));
    assert_has(controller.run("doctor").error(1, "failed"), &[&format!("{}: its disk is full", faulty.name)]);

    faulty.disk().heal();
    until_eq(json!(null), || controller.sees(&faulty)["problem"].clone());
    throughout(seconds(1.0), || {
        assert_eq!((fleet.lines("runs").len(), starts(&fleet, "web").len()), (10, 4))
    });
}

#[test]
fn a_log_that_cannot_be_written_says_so_keeps_exclusive_work_alive_and_is_not_read_again() {
    let fleet = fleet();
    let controller = fleet.member("controller").on_faulty_disk().started("up --no-host --listen 127.0.0.1:0");
    let host = fleet.host("host", &controller, "");
    controller.trust([&host]);
    deploy(&fleet, &controller, "sole", SOLE, "exclusive = true\nlease = '4s'");
    deploy(&fleet, &controller, "web", IDLE, "replicas = 0");
    controller.disk().fail(Fault::Full);
    assert_has(controller.run("scale web 1").error(1, "unconfirmed"), &["log.redb", "No space left"]);
    assert_has(controller.run("stop sole").error(1, "io"), &["nothing was changed", "No space left"]);
    assert!(disk_failing(&controller));

    let read = || {
        let io = fs::read_to_string(format!("/proc/{}/io", controller.process().0)).unwrap();
        io.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse::<u64>().ok()).unwrap()
    };
    let before = read();
    // Longer than the lease, and than the leader's wait for an entry.
    throughout(seconds(12.0), || assert_eq!(alive(&fleet, "sole").len(), 1));
    assert!(read() - before < fs::metadata(controller.dir.join("log.redb")).unwrap().len() * 4 + (1 << 20));

    controller.disk().heal();
    started::<1>(&fleet, "web");
    started::<1>(&fleet, "sole");
    controller.json("audit verify");
}

#[test]
fn what_a_killed_node_failed_to_sync_is_not_built_upon() {
    let fleet = fleet();
    let mut node = fleet.member("solo").on_faulty_disk().started("up --no-host --listen 127.0.0.1:0");
    let apply = |node: &Member, name: &str| {
        workload(&fleet, name, IDLE, &format!("replicas = 0\nenv.PAD = '{}'", "x".repeat(20_000)));
        node.run(&format!("apply {name}.toml"))
    };
    apply(&node, "first").json();
    node.disk().fail(Fault::FailedSyncs);
    assert_eq!(apply(&node, "doubtful").status, Some(1));
    node.kill();
    node.disk().heal();
    node.restart();
    apply(&node, "last").json();
    let before = column(&node.json("workloads"), "name");
    node.cut_power(false);
    node.restart();
    assert_eq!(column(&node.json("workloads"), "name"), before);
}

#[test]
fn a_flipped_bit_in_the_last_entry_is_reported_with_the_way_on() {
    let fleet = fleet();
    let mut node = fleet.up("solo", "--no-host");
    deploy(&fleet, &node, "web", "MARK-OF-THE-LAST-ENTRY", "replicas = 0");
    node.json("node label solo mark=MARK-OF-THE-LABEL");
    node.kill();
    let (log, mark) = (node.dir.join("log.redb"), b"MARK-OF-THE-LABEL");
    let mut bytes = fs::read(&log).unwrap();
    let at = bytes.windows(mark.len()).position(|window| window == mark).unwrap();
    bytes[at] ^= 1;
    fs::write(log, bytes).unwrap();

    for _ in 0..2 {
        assert_has(node.run("up --listen 127.0.0.1:0").error(1, "damaged"), &["acknowledged", "log.commits"]);
    }
    fs::remove_file(node.dir.join("log.commits")).unwrap();
    node.restart();
    assert_eq!(column(&node.json("workloads"), "name"), ["web"]);
}

#[test]
fn the_files_give_room_back_once_the_ledger_has_shrunk() {
    let fleet = fleet();
    let node = fleet.up("solo", "--no-host");
    let one = |n| json!({"name": format!("w{n}"), "command": ["true"], "replicas": 0, "env": {"PAD": format!("{n:0>60000}")}});
    for batch in 0..4 {
        fleet.write(
            "all.json",
            json!({"workload": (batch * 100..batch * 100 + 100).map(one).collect::<Vec<_>>()}).to_string(),
        );
        node.json("apply all.json");
    }
    let taken = || {
        ["store.redb", "log.redb"]
            .map(|name| node.dir.join(name).metadata().unwrap().blocks() >> 11)
            .iter()
            .sum::<u64>()
    };
    until("the rows", || (node.dir.join("store.redb").metadata().unwrap().len() > 24_000_000).then_some(()));
    let peak = taken();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let plane = &moorline::Plane::attach(&node.dir).await.unwrap();
        futures::future::try_join_all((0..399).map(async |n| plane.unload(&format!("w{n}")).await))
            .await
            .unwrap();
    });
    until(&format!("less than a third of {peak} MiB"), || (taken() < peak / 3).then_some(()));
    assert_eq!(column(&node.json("workloads"), "name"), ["w399"]);
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn work_that_fills_a_sole_controllers_disk_can_be_removed_even_after_a_restart() {
    let (fleet, mut mounts) = (fleet(), Mounts::private());
    mounts.small_disk(&fleet.path("solo"), "32m");
    let mut node = fleet.up("solo", "");
    deploy(&fleet, &node, "sole", SOLE, "exclusive = true");
    deploy(&fleet, &node, "hog", "while :; do cat /dev/zero >>fill; sleep 0.01; done 2>/dev/null", "");
    until("the metric", || disk_failing(&node).then_some(()));
    assert_has(node.run("doctor").error(1, "failed"), &["disk", "full"]);
    assert_has(node.run("job submit -- true").error(1, "io"), &["nothing was changed", "no room"]);
    for round in 0..300 {
        node.json(&format!("node label solo round={round}"));
    }
    node.terminate();
    node.restart();

    node.json("unload hog --wait --timeout 60s");
    until("room", || (!disk_failing(&node)).then_some(()));
    node.json("job submit --wait -- true");
    started::<1>(&fleet, "sole");
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn a_batch_that_the_disk_has_no_room_for_is_refused_and_blocks_nothing() {
    let (fleet, mut mounts) = (fleet(), Mounts::private());
    mounts.small_disk(&fleet.path("solo"), "32m");
    let node = fleet.up("solo", "");
    deploy(&fleet, &node, "web", IDLE, "");

    Outcome::of(Command::new("fallocate").args(["-l", "20M"]).arg(node.dir.join("ballast"))).text();
    until("a look at the disk", || {
        (node.json("nodes")[0]["vitals"]["disk_free"].as_u64()? < 12 << 20).then_some(())
    });
    let job = json!({"command": ["true", "x".repeat(7000)]});
    fleet.write("jobs.json", json!({"job": vec![job; 1000]}).to_string());
    assert_has(node.run("job submit jobs.json").error(1, "io"), &["no room"]);
    node.json("unload web --wait");
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn the_doctor_finds_the_full_disk_of_a_stopped_node() {
    let fleet = fleet();
    let mut mounts = Mounts::private();
    mounts.small_disk(&fleet.path("solo"), "32m");
    let mut node = fleet.up("solo", "");
    node.terminate();
    assert_eq!(node.json("doctor --listen 127.0.0.1:0")["ok"], true);

    std::fs::write(node.dir.join("ballast"), vec![1; 32 << 20]).unwrap_err();
    assert_has(node.run("doctor --listen 127.0.0.1:0").error(1, "failed"), &["disk", "is full"]);
}
