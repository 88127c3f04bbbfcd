//! What a process is started with, and how it and its descendants are ended.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use moorline::{Keeper, Node, read_workloads};
use moorline_tests::{Fleet, Process, column, eventually, until, until_eq};
use rustix::process::Signal;

use crate::support::*;

/// Leaves a plain child, a grandchild whose parent has gone, and one in a session of its own that
/// ignores SIGTERM and has no environment to be known by.
const FAMILY: &str = r#"sleep 600 & echo $! >>"$OUT/kin"
    (sleep 600 & echo $! >>"$OUT/kin")
    (setsid sh -c 'trap "" TERM; echo $$ >>"$OUT/kin"; exec env -i sleep 90' &)"#;

fn kin(fleet: &Fleet) -> Vec<Process> {
    fleet.lines("kin").iter().map(|id| Process(id.parse().unwrap())).collect()
}

#[test]
fn a_process_gets_a_clean_environment_and_no_descriptor_or_ignored_signal() {
    let fleet = fleet();
    let mut node = fleet.member("solo");
    node.start_with("up --listen 127.0.0.1:0", |command| {
        // SAFETY: `dup` is async-signal-safe. Its copy is not close-on-exec, as with a careless library.
        unsafe { command.pre_exec(|| Ok(rustix::io::dup(rustix::stdio::stderr()).map(std::mem::forget)?)) };
        command.env("APPLICATION_SECRET", "hunter2").env("LANG", "de_DE.ISO-8859-1");
    });
    let spec = "name = 'web'\ncommand = ['sleep', '600']\nports.http = 'auto'";
    fleet.write("web.toml", format!("{spec}\nenv.URL = '$HOST:{{{{port.http}}}}/{{{{other}}}}'"));
    node.json("apply web.toml --wait");
    let (row, process) = (node.json("ps")[0].clone(), until("the process", || node.workers().pop()));
    let (fence, port, dir) = (&row["fence"], &row["ports"]["http"], node.dir.display());
    let user = moorline_tests::Outcome::of(Command::new("sh").args(["-c", "getent passwd $(id -u)"])).text();
    let user: Vec<_> = user.trim().split(':').collect();
    let wanted = [
        ("USER", user[0].into()),
        ("LOGNAME", user[0].into()),
        ("SHELL", user[6].into()),
        ("LANG", "C.UTF-8".into()),
        ("CUDA_VISIBLE_DEVICES", String::new()),
        ("HOME", format!("{dir}/instances/{fence}/home")),
        ("MOORLINE_CACHE", format!("{dir}/cache/web")),
        ("MOORLINE_FENCE", fence.to_string()),
        ("MOORLINE_INGRESS_FILE", format!("{dir}/instances/{fence}/ingress")),
        ("MOORLINE_INSTANCE", format!("{dir}/instances/{fence}")),
        ("MOORLINE_NODE", node.id.clone()),
        ("MOORLINE_PORT_HTTP", port.to_string()),
        ("MOORLINE_REPLICA", "0".into()),
        ("MOORLINE_WORKLOAD", "web".into()),
        ("PATH", std::env::var("PATH").unwrap()),
        ("PYTHONUNBUFFERED", "1".into()),
        ("URL", format!("$HOST:{port}/{{{{other}}}}")),
    ];
    assert_eq!(process.env(), BTreeMap::from(wanted.map(|(key, value)| (key.to_owned(), value))));
    let proc = Path::new("/proc").join(process.0.to_string());
    assert_eq!(fs::read_link(proc.join("cwd")).unwrap(), Path::new(&process.env()["HOME"]));
    // The loader has a library open for a moment.
    until_eq(["0", "1", "2"], || {
        fs::read_dir(proc.join("fd")).unwrap().flatten().map(|fd| fd.file_name()).collect::<Vec<_>>()
    });
    for mask in ["SigIgn", "SigBlk"] {
        let standard_signals = u64::from_str_radix(&process.status(mask).unwrap(), 16).unwrap() & 0x7fff_ffff;
        assert_eq!(standard_signals, 0, "{mask}");
    }
}

#[test]
fn home_is_new_for_each_instance_and_the_cache_lasts() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let script = r#"echo "home=$(ls) cache=$(ls "$MOORLINE_CACHE")"; touch mine "$MOORLINE_CACHE/kept"; note; exec sleep 600"#;
    deploy(&fleet, &node, "web", script, "");
    let [first] = started(&fleet, "web");
    let home = node.dir.join(format!("instances/{}/home", first.fence));
    assert!(home.join("mine").exists());
    node.json("stop web --wait");
    until_eq(false, || home.exists());
    node.json("start web");
    until_eq(["home= cache=", "home= cache=kept"], || {
        let mut lines = output(&node, "web");
        lines.sort();
        lines
    });
}

#[test]
fn logs_are_bounded_and_keep_the_newest_output_in_order() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    deploy(&fleet, &node, "loud", "seq -f %02000.0f 6000; note", "restart = 'never'");
    until_eq(["succeeded"], || column(&node.json("ps --all"), "state"));
    let dir = node.dir.join(format!("logs/{}", started::<1>(&fleet, "loud")[0].fence));
    let files = fs::read_dir(dir).unwrap().map(|file| file.unwrap().path());
    let kept: u64 = files
        .filter(|path| path.extension().is_some_and(|end| end == "log"))
        .map(|path| path.metadata().unwrap().len())
        .sum();
    assert!((6 << 20..9 << 20).contains(&kept), "{kept}");
    let numbers: Vec<u32> = output(&node, "loud").iter().skip(1).map(|line| line.parse().unwrap()).collect();
    assert_eq!(numbers.len() as u64, (kept - 1) / 2001);
    assert_eq!(numbers, Vec::from_iter(numbers[0]..=6000));
}

#[test]
fn a_stop_is_sigterm_and_after_the_grace_sigkill() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let polite = "trap 'echo bye; exit 0' TERM; note; sleep 600 & wait";
    deploy(&fleet, &node, "polite", polite, "stop_grace = '10m'");
    let deaf = "trap 'echo no' TERM; note; while :; do sleep 600 & wait; done";
    deploy(&fleet, &node, "deaf", deaf, "stop_grace = '1s'");
    let ([_], [_]) = (started(&fleet, "polite"), started(&fleet, "deaf"));

    node.json("stop polite --wait --timeout 60s");
    assert_eq!(output(&node, "polite"), ["bye"]);
    let asked = Instant::now();
    node.json("stop deaf --wait --timeout 60s");
    assert!(asked.elapsed() >= seconds(1.0));
    assert_eq!(output(&node, "deaf"), ["no"]);
    assert_eq!(node.workers(), []);
}

#[test]
fn every_descendant_ends_with_its_instance_and_none_is_left_a_zombie() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    deploy(&fleet, &node, "stopped", &format!("{FAMILY}; note; exec sleep 600"), "stop_grace = '200ms'");
    let exits = format!(r#"{FAMILY}; note; until [ -e "$OUT/go" ]; do sleep 0.05; done"#);
    deploy(&fleet, &node, "exits", &exits, "restart = 'never'");
    until_eq(6, || kin(&fleet).into_iter().filter(|process| process.is_running()).count());
    let leaders = ["stopped", "exits"].map(|name| started::<1>(&fleet, name)[0].process);
    let keepers = leaders.map(|process| process.parent().unwrap());

    fleet.write("go", "");
    node.json("stop stopped --wait");
    until_eq(["succeeded"], || column(&node.json("ps --all exits"), "state"));
    let left: Vec<_> = kin(&fleet).into_iter().chain(leaders).chain(keepers).filter(|p| p.exists()).collect();
    assert_eq!(left, []);
}

#[test]
fn what_a_killed_keeper_leaves_is_ended_before_the_restart() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    deploy(&fleet, &node, "web", &format!("{FAMILY}\n{IDLE}"), "restart.backoff = '20ms'");
    let [first] = started(&fleet, "web");
    // The last of them has no parent, no session and no environment of the instance's.
    let kin = until("the family", || {
        Some(kin(&fleet)).filter(|kin| kin.len() == 3 && kin.iter().any(|one| one.env().is_empty()))
    });
    first.process.parent().unwrap().signal(Signal::KILL);
    let [_, second] = started(&fleet, "web");
    assert_eq!(second.fence, first.fence);
    assert!(!first.process.is_running() && !kin.iter().any(|one| one.is_running()));
    node.json("stop web --wait");
}

#[test]
#[ignore = "needs nginx"]
fn no_worker_of_nginx_outlives_a_stop_after_its_keeper_was_killed() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    fleet.write("nginx.conf", "daemon off; worker_processes 2; pid nginx.pid; error_log stderr; events {}");
    deploy(
        &fleet,
        &node,
        "web",
        r#"note; exec nginx -p . -e stderr -c "$OUT/nginx.conf""#,
        "restart.backoff = '1h'\nrestart.max_backoff = '1h'",
    );
    let [master] = started(&fleet, "web");
    let children =
        || Process::all().into_iter().filter(|one| one.parent() == Some(master.process)).collect::<Vec<_>>();
    let workers = until("the workers", || Some(children()).filter(|workers| workers.len() == 2));
    master.process.parent().unwrap().signal(Signal::KILL);
    node.json("stop web --wait");
    assert!(!workers.iter().any(|worker| worker.is_running()));
}

#[test]
fn a_keeper_that_greets_a_restarted_node_late_keeps_its_ports_and_its_exit_counts() {
    let fleet = fleet();
    let mut node = fleet.up("solo", "");
    deploy(&fleet, &node, "web", IDLE, "ports.http = 'auto'\nrestart.backoff = '20ms'");
    started::<1>(&fleet, "web")[0].process.signal(Signal::KILL);
    let [_, second] = started(&fleet, "web");
    let row = |node: &moorline_tests::Member| {
        ["state", "restarts", "ports"].map(|field| node.json("ps")[0][field].clone())
    };
    let before =
        until("its second run", || Some(row(&node)).filter(|row| row[0] == "running" && row[1] == 1));

    let keeper = second.process.parent().unwrap();
    node.terminate();
    keeper.signal(Signal::STOP);
    node.restart();
    keeper.signal(Signal::CONT);
    until_eq(before, || row(&node));
    second.process.signal(Signal::KILL);
    started::<3>(&fleet, "web");
}

#[test]
fn a_stop_does_not_wait_for_ever_for_a_frozen_keeper() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    deploy(&fleet, &node, "web", IDLE, "stop_grace = '0s'");
    let [start] = started(&fleet, "web");
    start.process.parent().unwrap().signal(Signal::STOP);
    node.json("stop web --wait --timeout 60s");
    assert!(!start.process.is_running());
}

#[test]
fn a_memory_limit_counts_descendants_and_spares_the_modest() {
    let fleet = fleet();
    let node = fleet.up("solo", "");
    let limit = "restart = 'never'\nlimits.memory = '32MiB'";
    deploy(&fleet, &node, "modest", IDLE, limit);
    // `tail` holds its unfinished line in memory.
    workload(&fleet, "greedy", "(head -c 100000000 /dev/zero; sleep 600) | tail", limit);
    node.json("apply greedy.toml");
    until_eq(["failed"], || column(&node.json("ps --all greedy"), "state"));
    assert_has(&column(&node.json("ps --all greedy"), "reason")[0], &["memory limit of 32"]);
    assert_eq!(node.workers(), [started::<1>(&fleet, "modest")[0].process]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_timed_out_checks_leave_no_zombie_and_the_application_keeps_its_children() {
    let fleet = fleet();
    // For clearing up only: the node is this process, as it is in an application.
    let member = fleet.member("application");
    // A zombie keeps nothing but its name, and other tests have children here too.
    let keeper = fleet.path("counted-keeper");
    std::os::unix::fs::symlink(fleet.program(), &keeper).unwrap();
    let node = Node::controller(&member.dir)
        .processes(Keeper::at(keeper))
        .isolation(moorline::Isolation::None)
        .start()
        .await
        .unwrap();
    let mut own_child = Command::new("sh").args(["-c", "exit 42"]).spawn().unwrap();

    let check = r#"command = ['sh', '-c', 'sleep 600 & echo $! >>"$OUT/kin"; wait']"#;
    let rest = format!("replicas = 25\n[readiness]\n{check}\ninterval = '10ms'\ntimeout = '250ms'");
    workload(&fleet, "web", IDLE, &rest);
    node.plane().apply_all(read_workloads(fleet.path("web.toml")).unwrap()).await.unwrap();
    for count in [250, 500, 750, 1000] {
        eventually("more checks", async || (fleet.lines("kin").len() >= count).then_some(())).await;
    }
    let instance = node.plane().instances(None).await.unwrap().remove(0);
    assert_has(instance.reason.unwrap(), &["timed out"]);
    node.stop_all().await.unwrap();

    let is_keeper = |p: &Process| {
        p.parent() == Some(Process(std::process::id()))
            && p.status("Name").is_some_and(|n| n == "counted-keeper")
    };
    until_eq([], || Process::all().into_iter().filter(is_keeper).collect::<Vec<_>>());
    assert_eq!(member.workers(), []);
    let is_zombie = |p: &Process| !p.is_running() && p.status("Name").is_some_and(|name| name == "sleep");
    until_eq([], || kin(&fleet).into_iter().filter(is_zombie).collect::<Vec<_>>());
    assert_eq!(own_child.wait().unwrap().code(), Some(42));
}
