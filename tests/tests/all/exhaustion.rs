//! Nodes that run out of threads or descriptors, and clients that ask for too much.

use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use futures::FutureExt;
use moorline::Plane;
use moorline_tests::{column, throughout, until, until_eq};
use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::json;

use crate::support::*;

fn limit_descriptors(soft: u64, hard: u64) -> impl FnOnce(&mut Command) {
    move |command| {
        let limit =
            move || Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(soft), maximum: Some(hard) })?);
        // SAFETY: it makes one system call.
        unsafe { command.pre_exec(limit) };
    }
}

#[test]
fn a_node_that_can_start_no_thread_still_commits_and_catches_up_afterwards() {
    let fleet = fleet();
    let node = fleet.member("solo").on_faulty_disk().started("up --listen 127.0.0.1:0");
    node.disk().refuse_threads(true);
    let threads = || std::fs::read_dir(format!("/proc/{}/task", node.process().0)).unwrap().flatten();
    let is_pooled = |thread: std::fs::DirEntry| {
        std::fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"moorline-io\n")
    };
    until_eq(false, || threads().any(is_pooled));

    workload(&fleet, "web", IDLE, "");
    node.json("apply web.toml");
    let job = node.json("job submit -- true")["id"].clone();
    throughout(seconds(1.0), || assert_eq!(column(&node.json("workloads"), "name"), ["web"]));
    node.disk().refuse_threads(false);
    started::<1>(&fleet, "web");
    until_eq("succeeded", || node.json(&format!("job show {job}"))["state"].clone());
}

#[test]
fn at_the_limit_on_descriptors_a_restart_doubles_nothing() {
    let (fleet, args) = (fleet(), "up --listen 127.0.0.1:0");
    let mut node = fleet.member("solo");
    node.start_with(args, limit_descriptors(128, 128));
    workload(&fleet, "web", IDLE, "replicas = 70");
    node.json("apply web.toml");
    until("the refusal", || {
        column(&node.json("ps"), "reason").iter().any(|why| why.contains("128 open files")).then_some(())
    });
    let running = started::<64>(&fleet, "web");

    node.terminate();
    let refusal = node.try_start(args, limit_descriptors(48, 48)).unwrap_err();
    assert_has(refusal.to_string(), &["cannot tell which", "48 open files"]);
    node.start_with(args, limit_descriptors(128, 128));
    until_eq(64, || node.json("workloads")[0]["ready"].clone());
    assert_eq!(alive(&fleet, "web"), running);
    node.json("down");
    until_eq(0, || alive(&fleet, "web").len());
}

#[test]
fn work_gets_the_limit_on_descriptors_that_the_node_was_started_with() {
    let fleet = fleet();
    let mut node = fleet.member("solo");
    node.start_with("up --listen 127.0.0.1:0", limit_descriptors(1024, 4096));
    deploy(&fleet, &node, "web", "ulimit -Sn; ulimit -Hn; exec sleep 600", "");
    until_eq(["1024", "4096"], || output(&node, "web"));
    let own = std::fs::read_to_string(format!("/proc/{}/limits", node.process().0)).unwrap();
    assert!(own.lines().any(|line| line.split_whitespace().take(4).eq(["Max", "open", "files", "4096"])));
}

#[tokio::test]
async fn readers_of_events_and_silent_clients_keep_no_command_out() {
    let fleet = fleet();
    let mut node = fleet.member("solo");
    node.start_with("up --no-host --listen 127.0.0.1:0", limit_descriptors(512, 512));
    let plane = Plane::attach(&node.dir).await.unwrap();
    let _silent: Vec<_> =
        (0..140).map(|_| UnixStream::connect(node.dir.join("admin.sock")).unwrap()).collect();
    let mut readers: Vec<_> = (0..300).map(|_| plane.events()).collect();
    plane.nodes().await.unwrap();

    let refusal = readers.last_mut().unwrap().next().await.unwrap();
    assert_has(refusal.to_string(), &["as many waiting clients"]);
    assert!(readers[0].next().now_or_never().is_none());
}

#[test]
fn logs_end_although_the_work_never_stops_printing() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let script =
        "while :; do seq -f 'a line of a busy server, which has the number %g' 2000; sleep 0.01; done";
    deploy(&fleet, &node, "chatty", script, "");
    fleet.write("job.json", json!({"command": ["sh", "-c", script]}).to_string());
    node.json("job submit job.json");
    until_eq("running", || node.json("job show 1")["state"].clone());
    for command in ["logs chatty", "job logs 1"] {
        let printed = until(command, || {
            Some(fleet.run(&format!("--dir solo {command}")).text()).filter(|text| !text.is_empty())
        });
        assert!(printed.lines().count() < 200_000, "more than a log keeps");
    }
}

#[test]
fn one_piped_input_is_held_once_for_a_whole_batch() {
    let fleet = fleet();
    let node = fleet.up("solo", "--no-host");
    fleet.write("jobs.json", json!({"job": vec![json!({"command": ["true"]}); 1000]}).to_string());
    // A copy for each job would take two gibibytes.
    let script =
        r#"ulimit -d 500000; head -c 2000000 /dev/zero | "$0" --dir solo job submit jobs.json --input -"#;
    moorline_tests::Outcome::of(
        Command::new("sh").args(["-c", script]).arg(fleet.program()).current_dir(fleet.path("")),
    )
    .text();
    assert_eq!(node.json("job queue")["queued"], 1000);
}
