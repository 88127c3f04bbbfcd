//! What three controllers cost in writes, and how long writes stop when the leader goes.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use moorline::{Health, Node, Peer, Plane, Tier, Workload};
use moorline_tests::{Fleet, Member, eventually, leader};

const SPAN: Duration = Duration::from_secs(4);
const ROWS: usize = 200_000;
const KILLS: usize = 10;

/// Starts a host in this process, and makes it a controller.
async fn add(first: &Node, dir: PathBuf) -> Node {
    let (plane, host) =
        (first.plane(), Node::host(dir).obey(first.id()).listen("127.0.0.1:0").start().await.unwrap());
    plane.add_peer(Peer::new(&host.listen_addrs()[0], Tier::Pinned).with_key(host.id())).await.unwrap();
    eventually("the host", async || plane.node(host.id()).await.ok().filter(|n| n.health == Health::Healthy))
        .await;
    plane.add_controller(host.id()).await.unwrap();
    host
}

async fn cluster(dir: &Path, controllers: usize) -> Vec<Node> {
    let mut nodes = vec![Node::controller(dir.join("0")).listen("127.0.0.1:0").start().await.unwrap()];
    for number in 1..controllers {
        nodes.push(add(&nodes[0], dir.join(number.to_string())).await);
    }
    nodes
}

/// How long a third controller takes to join a large ledger, and the longest that a write took meanwhile.
async fn snapshot() -> (Duration, Duration) {
    let dir = tempfile::tempdir().unwrap();
    let nodes = cluster(dir.path(), 2).await;
    let (plane, idle) =
        (nodes[0].plane(), |n: usize| Workload::task("idle").named(&format!("w{n}")).replicas(0));
    for first in (0..ROWS).step_by(5000) {
        plane.apply_all((first..first + 5000).map(idle)).await.unwrap();
    }
    tokio::time::sleep(Duration::from_secs(3)).await;
    let (began, mut longest) = (Instant::now(), Duration::ZERO);
    let write = async {
        loop {
            let asked = Instant::now();
            plane.start("w0").await.unwrap();
            longest = longest.max(asked.elapsed());
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let _third = tokio::select! {
        third = add(&nodes[0], dir.path().join("third")) => third,
        never = write => never,
    };
    (began.elapsed(), longest)
}

/// Writes a second, with the writers shared evenly among the first `callers` controllers. All the
/// controllers are in this process, and on one disk.
async fn rate(writers: usize, controllers: usize, callers: usize) -> f64 {
    let dir = tempfile::tempdir().unwrap();
    let nodes = cluster(dir.path(), controllers).await;
    let began = Instant::now();
    let write = move |writer: usize, plane: Plane| async move {
        let mut count = 0;
        while began.elapsed() < SPAN {
            count += 1;
            plane
                .apply(
                    Workload::task("idle")
                        .named(&format!("w{writer}"))
                        .env("N", count.to_string())
                        .replicas(0),
                )
                .await
                .unwrap();
        }
        count
    };
    let writers = (0..writers).map(|writer| tokio::spawn(write(writer, nodes[writer % callers].plane())));
    let total: u32 = futures::future::join_all(writers).await.into_iter().map(Result::unwrap).sum();
    let rate = f64::from(total) / began.elapsed().as_secs_f64();
    for node in nodes {
        node.stop_all().await.unwrap();
    }
    rate
}

/// For each time that the leader is ended, the longest gap between two writes on another controller.
async fn pauses(end: fn(&mut Member)) -> Vec<Duration> {
    let mut all = Fleet::new(env!("CARGO_BIN_EXE_moorline-under-test")).controllers(3);
    let mut pauses = Vec::new();
    for _ in 0..KILLS {
        until_all_answer(&all).await;
        let dead = leader(&all);
        let plane = Plane::attach(&all[(dead + 1) % 3].dir).await.unwrap();
        plane.apply(Workload::task("idle").replicas(0)).await.unwrap();
        let writer = tokio::spawn(async move {
            let began = Instant::now();
            let mut last = began;
            let mut longest = Duration::ZERO;
            while began.elapsed() < Duration::from_millis(1500) {
                plane.start("idle").await.unwrap();
                longest = longest.max(std::mem::replace(&mut last, Instant::now()).elapsed());
            }
            longest
        });
        tokio::time::sleep(Duration::from_millis(300)).await;
        end(&mut all[dead]);
        pauses.push(writer.await.unwrap());
        all[dead].restart();
    }
    pauses.sort();
    pauses
}

async fn until_all_answer(all: &[Member]) {
    for member in all {
        let plane = Plane::attach(&member.dir).await.unwrap();
        eventually("the controllers", async || {
            plane.controllers().await.ok().filter(|all| all.iter().all(|c| c.reachable))
        })
        .await;
    }
}

#[tokio::main]
async fn main() {
    for writers in [64, 512] {
        let (one, at_leader, anywhere) =
            (rate(writers, 1, 1).await, rate(writers, 3, 1).await, rate(writers, 3, 3).await);
        println!("{writers} writers: one controller {one:.0} writes/s");
        println!(
            "  three, all writers at the leader: {at_leader:.0} writes/s, {:.2} of one",
            at_leader / one
        );
        println!("  three, writers on all of them: {anywhere:.0} writes/s, {:.2} of one", anywhere / one);
    }
    for (how, end) in [("stopped in order", Member::terminate as fn(&mut Member)), ("killed", Member::kill)] {
        let pauses = pauses(end).await;
        println!(
            "writes pause when the leader is {how}: median {:.2?}, worst of {KILLS} {:.2?}",
            pauses[KILLS / 2],
            pauses[KILLS - 1]
        );
    }
    let (joined, longest) = snapshot().await;
    println!(
        "a third controller joins a ledger of {ROWS} workloads in {joined:.2?}; the longest write took {longest:.2?}"
    );
}
