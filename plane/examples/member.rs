//! One of three equal copies that form a cluster, and share six shards of a task. `docs/guides/embed.md` runs it.

use moorline::{BoxError, Context, Node, Workload};

async fn index(ctx: Context) {
    ctx.log(format!("shard {} is mine, under fence {}", ctx.replica(), ctx.fence()));
    ctx.stopped().await;
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let me = std::env::args().nth(1).ok_or("give 1, 2 or 3")?;
    let node = Node::member(format!("state-{me}"))
        .members(["127.0.0.1:7431", "127.0.0.1:7432", "127.0.0.1:7433"])
        .listen(format!("127.0.0.1:743{me}"))
        .cluster_secret_file("cluster.secret")
        .task("index", index)
        .admin_socket()
        .start()
        .await?;
    node.plane().apply(Workload::task("index").replicas(6).exclusive()).await?.ready().await?;
    println!("copy {me} is ready");
    Ok(node.stopped().await?)
}
