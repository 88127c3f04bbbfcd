//! Seeds: hosts inside the controller's process.

use moorline::{BoxError, Context, ErrorCode, Node, Plane, Role, Runtime, Seed, Tier, Workload};
use moorline_tests::{Fleet, PATIENCE, eventually};

use crate::support::*;

#[path = "../../../plane/examples/seed.rs"]
#[expect(dead_code, reason = "the test has its own `main`")]
mod example;

struct Lamp;

impl Runtime for Lamp {
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        ctx.stopped().await;
        Ok(())
    }
}

fn lamp(name: &str, tier: Tier) -> Seed {
    Seed::new(name, tier).runtime("lamp", Lamp)
}

async fn start(fleet: &Fleet) -> Node {
    let builder = Node::controller(fleet.path("hub")).name("hub").listen("127.0.0.1:0");
    builder.seed(lamp("porch", Tier::Paired)).seed(lamp("cellar", Tier::Discovered)).start().await.unwrap()
}

/// Applies a workload, and returns the name of its host or, if it has to wait, nothing.
async fn place(plane: &Plane, name: &str) -> Option<String> {
    plane.apply(Workload::custom(name, "lamp")).await.unwrap();
    let hopeless = |reason: &str| reason.contains("2 hosts are below tier");
    let settled = |i: &moorline::InstanceInfo| i.ready || i.reason.as_deref().is_some_and(hopeless);
    eventually("a decision", async || plane.instances(Some(name)).await.unwrap().pop().filter(settled))
        .await
        .node_name
}

#[tokio::test]
async fn a_seed_has_a_lasting_key_of_its_own_and_a_sync_leaves_it_alone() {
    let fleet = fleet();
    let node = start(&fleet).await;
    let (porch, cellar) =
        (node.plane().node("porch").await.unwrap(), node.plane().node("cellar").await.unwrap());
    assert!(porch.id != node.id() && porch.id != cellar.id);
    assert_eq!((porch.role, porch.tier, cellar.tier), (Role::Seed, Tier::Paired, Tier::Discovered));
    assert_eq!(node.plane().apply_peers([]).await.unwrap().changes, []);
    assert_eq!(place(&node.plane(), "glow").await.unwrap(), "porch");
    node.shutdown().await.unwrap();

    let node = start(&fleet).await;
    node.plane().ready("glow").await.unwrap();
    assert_eq!(node.plane().instances(None).await.unwrap()[0].node, Some(porch.id));
    assert_eq!(node.plane().nodes().await.unwrap().len(), 3);
}

#[tokio::test]
async fn a_change_of_a_seeds_tier_holds_for_the_very_next_placement() {
    let fleet = fleet();
    let node = start(&fleet).await;
    let plane = node.plane();
    let (porch, cellar) = (plane.node("porch").await.unwrap().id, plane.node("cellar").await.unwrap().id);
    assert!(plane.set_tier(porch, Tier::Discovered).await.unwrap());
    assert_eq!(place(&plane, "first").await, None);
    assert!(plane.set_tier(cellar, Tier::Pinned).await.unwrap());
    plane.apply_peers([]).await.unwrap();
    assert_eq!(place(&plane, "second").await.unwrap(), "cellar");
    assert!(!plane.set_tier(Node::identity(fleet.path("stranger")).unwrap(), Tier::Pinned).await.unwrap());
}

#[tokio::test]
async fn a_seeds_name_is_its_alone() {
    let fleet = fleet();
    let twins = Node::controller(fleet.path("twins"))
        .seed(lamp("porch", Tier::Paired))
        .seed(lamp("porch", Tier::Pinned));
    let error = twins.start().await.unwrap_err();
    assert_eq!((error.code(), error.message()), (ErrorCode::Invalid, "the name `porch` is given twice"));

    let node = start(&fleet).await;
    let host = Node::host(fleet.path("host")).name("porch").obey(contact(&node)).start().await.unwrap();
    let named =
        async || node.plane().node(host.id()).await.ok().filter(|info| info.name.starts_with("porch"));
    assert_ne!(eventually("the host", named).await.name, "porch");
    assert_eq!(node.plane().node("porch").await.unwrap().role, Role::Seed);
}

#[tokio::test]
async fn the_example_puts_a_message_on_its_device_and_clears_it() {
    let shown = tokio::time::timeout(PATIENCE, example::demonstrate()).await.unwrap().unwrap();
    assert_eq!(shown, ["1 Welcome", "2 Closing soon", ""]);
}
