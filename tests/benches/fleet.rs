//! A thousand hosts on one controller, or `HOSTS`: what they cost it, and how soon they are back after its restart.
//!
//! The controller is a process of the command. The hosts are whole nodes, each with its own key, state directory and
//! libp2p connection, in copies of this process.

use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use moorline::{Event, Health, Node, Plane, Role, Workload};
use moorline_tests::{Fleet, eventually};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const SPAN: Duration = Duration::from_secs(300);
/// A host has five files open.
const HOSTS_IN_A_PROCESS: usize = 1000;

async fn all_healthy(plane: &Plane, hosts: usize) {
    eventually("every host", async || {
        // Listing the nodes is work for the controller too.
        tokio::time::sleep(Duration::from_micros(60 * hosts as u64)).await;
        let nodes = plane.nodes().await.ok()?;
        let healthy = nodes.iter().filter(|node| node.role == Role::Host && node.health == Health::Healthy);
        (healthy.count() == hosts).then_some(())
    })
    .await
}

/// Runs until its input is closed.
async fn run_hosts(dir: &Path, token: &str, count: usize) {
    let host =
        |n| Node::host(dir.join(format!("h{n}"))).join(token).task("idle", |ctx| ctx.stopped()).start();
    let _nodes: Vec<Node> =
        stream::iter(0..count).map(host).buffer_unordered(32).try_collect().await.unwrap();
    println!();
    tokio::task::spawn_blocking(|| std::io::stdin().read(&mut [0])).await.unwrap().unwrap();
    std::process::exit(0);
}

#[tokio::main]
async fn main() {
    let hosts: usize =
        std::env::var("HOSTS").map_or(1000, |text| text.parse().expect("it is a whole number"));
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    if let Ok(token) = std::env::var("FLEET_TOKEN") {
        return run_hosts(&std::env::current_dir().unwrap(), &token, hosts).await;
    }
    let fleet = Fleet::new(env!("CARGO_BIN_EXE_moorline-under-test"));
    let mut controller = fleet.up("controller", "--no-host");
    let plane = Plane::attach(&controller.dir).await.unwrap();

    let (token, began) = (plane.invite().uses(hosts as u32).await.unwrap().token, Instant::now());
    let mut groups = Vec::new();
    for first in (0..hosts).step_by(HOSTS_IN_A_PROCESS) {
        let dir = fleet.path(&format!("from-{first}"));
        std::fs::create_dir(&dir).unwrap();
        let mut group = Command::new(std::env::current_exe().unwrap())
            .current_dir(dir)
            .env("FLEET_TOKEN", token.to_string())
            .env("HOSTS", HOSTS_IN_A_PROCESS.min(hosts - first).to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        group.stdout.take().unwrap().read_exact(&mut [0]).expect("its hosts start");
        groups.push(group);
    }
    all_healthy(&plane, hosts).await;
    println!("{hosts} hosts started and joined with one invitation in {:.1?}", began.elapsed());
    plane.apply(Workload::task("idle").every_host()).await.unwrap().ready().await.unwrap();

    let (process, mut events, mut lapses) = (controller.process(), plane.events(), 0);
    let (before, began) = (process.cpu_time(), Instant::now());
    let watch = async {
        while let Some(event) = events.next().await {
            lapses += usize::from(matches!(event, Event::Node { .. } | Event::Missed { .. }));
        }
    };
    tokio::time::timeout(SPAN, watch).await.expect_err("the controller stays up");
    let cores = (process.cpu_time() - before).as_secs_f64() / began.elapsed().as_secs_f64();
    println!("over {SPAN:?}: {lapses} changes of health; the controller used {cores:.3} of a core");
    println!("its peak resident memory: {}", process.status("VmHWM").unwrap());

    for _ in 0..5 {
        controller.kill();
        let began = Instant::now();
        controller.restart();
        all_healthy(&plane, hosts).await;
        let (took, peak) = (began.elapsed(), controller.process().status("VmHWM").unwrap());
        println!("after SIGKILL and a restart, all were healthy in {took:.2?}; peak memory {peak}");
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
    let replaced = plane.all_instances(None).await.unwrap().len() - hosts;
    println!("instances replaced meanwhile: {replaced}");
    for mut group in groups {
        group.wait().unwrap();
    }
}
