//! `moorline ps` as a remote operator on loopback, beside the same command on the controller's own directory; and
//! the live page of a large cluster.

use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use moorline::{Context, Job, Node, Seed, Tier, Workload};
use moorline_tests::{Fleet, Member};
use serde_json::Value;

const TURNS: usize = 100;

fn time(member: &Member) -> Duration {
    let began = Instant::now();
    assert_eq!(member.json("ps").as_array().map(Vec::len), Some(10));
    began.elapsed()
}

fn remote_ps(fleet: &Fleet) {
    let controllers = fleet.controllers(3);
    let operator = fleet.operator("ann", &controllers[0], "--role read");
    fleet.write("web.toml", "name = 'web'\ncommand = ['sleep', '600']\nreplicas = 10");
    controllers[0].json("apply web.toml --wait --timeout 60s");

    let (mut local, mut remote): (Vec<_>, Vec<_>) =
        (0..TURNS).map(|_| (time(&controllers[0]), time(&operator))).unzip();
    local.sort();
    remote.sort();
    for (name, rank) in [("median", TURNS / 2), ("95th percentile", TURNS * 95 / 100)] {
        let (local, remote) = (local[rank], remote[rank]);
        println!(
            "{name}: local {local:.1?}, remote {remote:.1?}, which is {:.1?} more",
            remote.saturating_sub(local)
        );
    }
}

struct Idle;

impl moorline::Runtime for Idle {
    async fn run(&self, ctx: Context) -> Result<(), moorline::BoxError> {
        ctx.stopped().await;
        Ok(())
    }
}

/// A thousand hosts with an instance each, and 100,000 jobs that wait.
async fn large_cluster(member: &Member) -> Node {
    let seeds = (0..999).map(|n| Seed::new(&format!("host-{n}"), Tier::Paired).runtime("idle", Idle));
    let node = seeds
        .fold(Node::controller(&member.dir).admin_socket(), |node, seed| node.seed(seed))
        .start()
        .await
        .unwrap();
    node.plane().apply(Workload::custom("agent", "idle").every_host()).await.unwrap().ready().await.unwrap();
    for batch in 0..10 {
        let jobs = (0..10_000).map(|n| Job::command(["convert".into(), format!("photo-{batch}-{n}.png")]));
        node.plane().submit_all(jobs).await.unwrap();
    }
    node
}

fn live_page(fleet: &Fleet) {
    let (runtime, member) = (tokio::runtime::Runtime::new().unwrap(), fleet.member("large"));
    let node = runtime.block_on(large_cluster(&member));
    let mut command = member.stream("ui");
    let ready = command.next().unwrap();
    let (addr, (_, token)) =
        (ready["listen"].as_str().unwrap(), ready["url"].as_str().unwrap().split_once('?').unwrap());
    for (name, query) in [
        ("the overview", ""),
        ("a search of all jobs", "q=photo-0-17.png"),
        ("a workload", "view=workload/agent"),
    ] {
        let mut oldest_ms = 0;
        let mut times = Vec::from_iter((0..20).map(|_| {
            std::thread::sleep(Duration::from_millis(200));
            let began = Instant::now();
            let mut socket = TcpStream::connect(addr).unwrap();
            socket
                .write_all(format!("GET /state?{token}&{query} HTTP/1.1\r\nHost: {addr}\r\n\r\n").as_bytes())
                .unwrap();
            let answer = std::io::read_to_string(socket).unwrap();
            let took = began.elapsed();
            let state: Value = serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap();
            oldest_ms = oldest_ms.max(state["age_ms"].as_u64().unwrap());
            took
        }));
        times.sort();
        println!("{name}: median {:.1?}, from a reading that was at most {oldest_ms} ms old", times[10]);
    }
    runtime.block_on(node.stop_all()).unwrap();
}

fn main() {
    let fleet = Fleet::new(env!("CARGO_BIN_EXE_moorline-under-test"));
    remote_ps(&fleet);
    live_page(&fleet);
}
