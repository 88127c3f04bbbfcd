//! The shortest whole program: a cluster of one node, which keeps a task running and does one job.

use moorline::{Context, JobType, Node, Workload};

const SQUARE: JobType<u64, u64> = JobType::new("square");

async fn index(ctx: Context) {
    println!("shard {} is mine", ctx.replica());
    ctx.stopped().await;
}

#[tokio::main]
async fn main() -> moorline::Result<()> {
    let node = Node::controller("state")
        .task("index", index)
        .handler(SQUARE, async |_, n| Ok(n * n))
        .start()
        .await?;
    let plane = node.plane();
    plane.apply(Workload::task("index").replicas(2).exclusive()).await?.ready().await?;
    println!("12 squared is {}", plane.submit(SQUARE.job(&12)).await?.result().await?);
    node.shutdown().await
}
