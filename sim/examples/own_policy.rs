//! An application's own placement policy, tested in the simulator: payments run on the cheapest audited
//! host. When that host crashes they move to the next cheapest, and wait for it while a change freeze lasts.
//! Each seed runs twice, and both runs must be the same.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use moorline::{BoxError, Node, NodeBuilder, Plane, Workload};
use moorline_sim::Cluster;

/// The name, the price, and whether it is audited.
const HOSTS: [(&str, &str, bool); 4] =
    [("bargain", "1", false), ("cheap", "2", true), ("middle", "5", true), ("dear", "9", true)];
const POLL: Duration = Duration::from_millis(100);
const FREEZE: &str = "a change freeze is on";

fn with_policy(controller: NodeBuilder, frozen: Arc<AtomicBool>) -> NodeBuilder {
    controller
        .placement_filter(|c| c.label("audited").is_some() || c.workload() != "payments")
        .placement_score(|c| c.label("price").and_then(|p| p.parse().ok()).map_or(i64::MIN, |p: i64| -p))
        // Only a gate may refuse because of something other than the candidate.
        .placement_gate(move |_| if frozen.load(Ordering::Relaxed) { Err(FREEZE.into()) } else { Ok(()) })
}

/// Waits until payments are ready on a host other than `lost`, and returns its name.
async fn owner(plane: &Plane, lost: Option<&str>) -> moorline::Result<String> {
    loop {
        let ready = plane.instances(None).await?.into_iter().filter(|instance| instance.ready);
        if let Some(name) = ready.filter_map(|instance| instance.node_name).find(|n| Some(n.as_str()) != lost)
        {
            return Ok(name);
        }
        tokio::time::sleep(POLL).await;
    }
}

async fn story(cluster: &Cluster) -> Result<[String; 2], BoxError> {
    let frozen = Arc::new(AtomicBool::new(false));
    let controller =
        cluster.start("controller", with_policy(Node::controller("").no_host(), frozen.clone())).await?;
    let plane = controller.plane();
    let invitation = plane.invite().uses(4).await?;
    let mut hosts = Vec::new();
    for (name, price, audited) in HOSTS {
        let host = Node::host("")
            .join(&invitation.token)
            .label("price", price)
            .task("payments", |ctx| ctx.stopped());
        hosts.push(cluster.start(name, host).await?);
        if audited {
            plane.set_labels(name, [("audited", "true")]).await?;
        }
    }

    plane.apply(Workload::task("payments").exclusive()).await?.ready().await?;
    let first = owner(&plane, None).await?;

    frozen.store(true, Ordering::Relaxed);
    cluster.crash(&first);
    while !plane
        .instances(None)
        .await?
        .iter()
        .any(|i| i.reason.as_ref().is_some_and(|why| why.contains(FREEZE)))
    {
        tokio::time::sleep(POLL).await;
    }

    frozen.store(false, Ordering::Relaxed);
    let second = owner(&plane, Some(&first)).await?;
    Ok([first, second])
}

pub fn main() -> Result<(), BoxError> {
    for seed in 0..5 {
        let [first, second] = Cluster::run_twice(seed, async |cluster| {
            let limited = tokio::time::timeout(Duration::from_secs(120), story(&cluster));
            limited.await.expect("two virtual minutes are enough").map_err(|error| error.to_string())
        })??;
        println!("seed {seed}: {first} crashed, and payments moved to {second} after the freeze");
        assert_eq!([first, second], ["cheap", "middle"]);
    }
    Ok(())
}
