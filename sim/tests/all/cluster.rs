//! Real nodes on the simulated ports.

use std::sync::atomic::{AtomicU64, Ordering};

use moorline::{Node, Workload};
use moorline_sim::Cluster;

use crate::secs;

#[path = "../../examples/fenced_writer.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod example;

#[test]
fn the_example_holds_for_twenty_seeds() {
    for seed in 0..20 {
        let fences = Cluster::run_twice(seed, example::partition_the_writer).unwrap();
        assert_eq!(fences, [1, 2]);
    }
}

#[test]
fn running_twice_finds_code_that_is_not_deterministic() {
    static RUNS: AtomicU64 = AtomicU64::new(0);
    let outcome = Cluster::run_twice(1, async |cluster| {
        let moody = Node::controller("").task("moody", async |_| {
            tokio::time::sleep(secs(3 + RUNS.fetch_add(1, Ordering::Relaxed))).await
        });
        let node = cluster.start("solo", moody).await.unwrap();
        node.plane().apply(Workload::task("moody")).await.unwrap();
        tokio::time::sleep(secs(20)).await;
    });
    let violation = outcome.unwrap_err();
    assert_eq!((&*violation.invariant, violation.at), ("deterministic", secs(3)));
}

#[test]
fn a_crashed_node_finds_its_store_again() {
    let fences = Cluster::run_twice(1, async |cluster| {
        let builder = || Node::controller("").task("idle", |ctx| ctx.stopped());
        let mut fences = Vec::new();
        for _ in 0..2 {
            let node = cluster.start("solo", builder()).await.unwrap();
            node.plane().apply(Workload::task("idle")).await.unwrap().ready().await.unwrap();
            fences.push(node.plane().instances(None).await.unwrap()[0].fence.unwrap().get());
            cluster.crash("solo");
        }
        fences
    });
    assert_eq!(fences, Ok(vec![1, 1]));
}

#[test]
fn a_test_that_waits_for_ever_ends() {
    assert_eq!(
        Cluster::run(1, async |_| std::future::pending::<()>().await).unwrap_err().invariant,
        "test-ends"
    );
}

#[test]
fn a_task_that_reports_lives_on_a_poor_network_and_one_that_does_not_is_restarted() {
    let restarts = Cluster::run_twice(1, async |cluster| {
        cluster.degrade(5, secs(1) / 20);
        let boss = cluster.start("boss", Node::controller("").no_host()).await.unwrap();
        let chatty = async |ctx: moorline::Context| {
            while tokio::time::timeout(secs(1) / 4, ctx.stopped()).await.is_err() {
                ctx.report_alive();
            }
        };
        let host = Node::host("").join(boss.plane().invite().await.unwrap().token);
        let _host =
            cluster.start("h0", host.task("chatty", chatty).task("mute", |ctx| ctx.stopped())).await.unwrap();
        for name in ["chatty", "mute"] {
            let work = Workload::task(name).liveness(moorline::Check::reported());
            assert_eq!(boss.plane().apply(work).await.unwrap().applied().workload, name);
        }
        tokio::time::sleep(secs(120)).await;
        Vec::from_iter(boss.plane().instances(None).await.unwrap().iter().map(|one| one.restarts > 0))
    });
    assert_eq!(restarts, Ok(vec![false, true]));
}
