//! An edge fleet: a Seed fronts a lobby sign that cannot run Moorline, and three kiosks join by invitation.
//! Each kiosk runs a sensor that reports a vital. One goes away, and gets its sensor back on its return.

use std::path::Path;
use std::time::Duration;

use moorline::{
    BoxError, Context, Health, Node, NodeBuilder, NodeInfo, Plane, Runtime, Seed, Tier, Workload,
};
use tokio::sync::watch;

/// Stands in for a device's own API.
struct Sign(watch::Sender<String>);

impl Runtime for Sign {
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        self.0.send_replace(ctx.args().join(" "));
        ctx.stopped().await;
        self.0.send_replace(String::new());
        Ok(())
    }
}

async fn kiosk(host: NodeBuilder, celsius: f64) -> moorline::Result<Node> {
    let sensor = move |ctx: Context| {
        ctx.set_vital("celsius", celsius);
        ctx.stopped()
    };
    host.label("kind", "kiosk").task("sensor", sensor).start().await
}

fn reading(node: &NodeInfo) -> Option<f64> {
    node.vitals.as_ref()?.extra.get("celsius").copied()
}

/// Polls, because a new vital raises no event.
async fn until(plane: &Plane, name: &str, holds: impl Fn(&NodeInfo) -> bool) -> moorline::Result<()> {
    let mut poll = tokio::time::interval(Duration::from_millis(50));
    loop {
        poll.tick().await;
        if holds(&plane.node(name).await?) {
            return Ok(());
        }
    }
}

async fn run(dir: &Path) -> Result<(), BoxError> {
    let (display, mut shown) = watch::channel(String::new());
    let seed = Seed::new("lobby-sign", Tier::Paired).runtime("sign", Sign(display)).capacity("slots=1");
    let controller =
        Node::controller(dir.join("controller")).listen("127.0.0.1:0").seed(seed).start().await?;
    let plane = controller.plane();

    plane.apply(Workload::custom("message", "sign").args(["Welcome"]).resource("slots", 1)).await?;
    println!("the sign shows {:?}", *shown.wait_for(|text| text == "Welcome").await?);

    plane.apply(Workload::task("sensor").every_host().require("kind == kiosk")).await?;
    let host = |name: &str| Node::host(dir.join(name)).name(name);
    let invitation = plane.invite().uses(3).await?;
    let mut kiosks = Vec::new();
    let weather = [("north", 18.5), ("south", 24.0), ("west", 21.5)];
    for (name, celsius) in weather {
        kiosks.push(kiosk(host(name).join(&invitation.token), celsius).await?);
    }
    for (name, celsius) in weather {
        until(&plane, name, |node| reading(node) == Some(celsius)).await?;
        println!("{name} reports {celsius} degrees");
    }

    kiosks.pop().ok_or("no kiosk")?.shutdown().await?;
    until(&plane, "west", |node| node.health != Health::Healthy).await?;
    println!("west is away");

    // Its directory remembers the cluster, so it needs no token.
    kiosks.push(kiosk(host("west"), 19.5).await?);
    until(&plane, "west", |node| node.health == Health::Healthy && reading(node) == Some(19.5)).await?;
    println!("west is back, and reports 19.5 degrees");

    for node in kiosks.into_iter().chain([controller]) {
        node.stop_all().await?;
    }
    assert_eq!(*shown.borrow(), "", "the sign is blank once its workload has stopped");
    Ok(())
}

#[tokio::main]
pub async fn main() -> Result<(), BoxError> {
    let dir = tempfile::tempdir()?;
    tokio::time::timeout(Duration::from_secs(60), run(dir.path())).await?
}
