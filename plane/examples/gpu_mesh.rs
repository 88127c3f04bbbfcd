//! A GPU mesh: two workers each take half of a declared GPU, and answer over streams. The application routes
//! prompts to them with `connect`, and goes on getting answers when a worker's host stops.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use moorline::{BoxError, Check, Context, Node, Plane, Workload};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

async fn worker(ctx: Context) -> Result<(), BoxError> {
    let mut incoming = ctx.listen("api")?;
    ctx.set_ready(true);
    while let Some(mut stream) = incoming.accept().await {
        let host = ctx.node();
        tokio::spawn(async move {
            let mut prompt = String::new();
            stream.read_to_string(&mut prompt).await?;
            stream.write_all(format!("{} {host}", prompt.to_uppercase()).as_bytes()).await?;
            stream.shutdown().await
        });
    }
    Ok(())
}

/// Returns the name of the host that answered.
async fn ask(plane: &Plane) -> Result<String, BoxError> {
    let mut stream = plane.connect("worker").await?;
    stream.write_all(b"hello").await?;
    stream.shutdown().await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    let host = answer.strip_prefix("HELLO ").ok_or("a wrong answer")?;
    Ok(plane.node(host).await?.name)
}

async fn run(dir: &Path) -> Result<(), BoxError> {
    let controller = Node::controller(dir.join("controller")).listen("127.0.0.1:0").no_host().start().await?;
    let plane = controller.plane();
    let invitation = plane.invite().uses(3).await?;
    let mut hosts = BTreeMap::new();
    for name in ["gpu1", "gpu2", "gpu3"] {
        let host =
            Node::host(dir.join(name)).name(name).gpu("model=demo,memory=24GiB").task("worker", worker);
        hosts.insert(name.to_string(), host.join(&invitation.token).start().await?);
    }

    // GPU work is packed by default, and both halves would share one device.
    let workers = Workload::task("worker").replicas(2).gpu(0.5).gpu_model("demo").apart_from("worker");
    plane
        .apply(workers.port("api", None).readiness(Check::reported()))
        .await?
        .ready_within(Duration::from_secs(30))
        .await?;

    let mut before = BTreeSet::new();
    while before.len() < 2 {
        before.insert(ask(&plane).await?);
    }
    println!("answers come from {before:?}");

    let stopped = before.first().ok_or("no worker")?;
    hosts.remove(stopped).ok_or("an unknown host")?.stop_all().await?;
    println!("{stopped} has stopped");

    // No call is retried here: any that fails ends the example with its error.
    let mut after = BTreeSet::new();
    let mut calls = 0;
    while after.len() < 2 {
        after.insert(ask(&plane).await?);
        calls += 1;
    }
    assert!(!after.contains(stopped));
    println!("all {calls} calls since were answered, from {after:?}");

    for node in hosts.into_values().chain([controller]) {
        node.stop_all().await?;
    }
    Ok(())
}

#[tokio::main]
pub async fn main() -> Result<(), BoxError> {
    let dir = tempfile::tempdir()?;
    tokio::time::timeout(Duration::from_secs(60), run(dir.path())).await?
}
