//! Tests an application's own task and policy on real nodes, in virtual time.
//!
//! The task is a writer that must have one owner, and the policy keeps it off one host. Put the body
//! of `main` in a `#[test]` of your own.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use moorline::{Context, Node, Peer, Tier, Workload};
use moorline_sim::{Cluster, Violation};
use tokio::time::sleep;

/// An outside system that remembers the fence of each write.
type Database = Arc<Mutex<Vec<u64>>>;

async fn write_until_stopped(ctx: Context, database: Database) {
    while !ctx.is_stopped() {
        database.lock().unwrap().push(ctx.fence().get());
        sleep(Duration::from_millis(100)).await;
    }
}

/// Cuts the writer's host off for a minute. Returns the fences that wrote, in order.
pub async fn partition_the_writer(cluster: Cluster) -> Vec<u64> {
    let database = Database::default();
    let controller = cluster.start("boss", Node::controller("").no_host()).await.unwrap();
    let mut hosts = Vec::new();
    for name in ["east", "west", "laptop"] {
        let database = database.clone();
        let host = Node::host("")
            .obey(controller.id())
            .label("power", if name == "laptop" { "battery" } else { "mains" })
            .admit(|work| work.env().contains_key("OWNER").then_some(()).ok_or("say who owns it".into()))
            .task("writer", move |ctx| write_until_stopped(ctx, database.clone()));
        hosts.push(cluster.start(name, host).await.unwrap());
    }

    let plane = controller.plane();
    plane.apply_peers(["east", "west", "laptop"].map(|name| Peer::new(name, Tier::Paired))).await.unwrap();
    let writer = Workload::task("writer").exclusive().env("OWNER", "billing").require("power == mains");
    plane.apply(writer).await.unwrap().ready().await.unwrap();

    cluster.isolate(plane.instances(None).await.unwrap()[0].node_name.as_deref().unwrap());
    sleep(Duration::from_secs(60)).await;
    cluster.heal();
    sleep(Duration::from_secs(60)).await;

    let mut fences = database.lock().unwrap().clone();
    fences.dedup();
    fences
}

fn main() -> Result<(), Violation> {
    for seed in 0..10 {
        let fences = Cluster::run_twice(seed, partition_the_writer)?;
        assert!(fences.is_sorted(), "a former owner wrote: {fences:?}");
        println!("seed {seed}: the owners were {fences:?}, the same in both runs");
    }
    Ok(())
}
