//! The state of ordinary tasks, on real nodes.

use moorline::{Changes, Context, ErrorCode, Job, Node, NodeBuilder, Peer, Tier, Workload};
use moorline_sim::Cluster;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::sleep;

use crate::secs;

/// Gives nodes a task that hands its context to the test.
fn handing() -> (impl Fn(NodeBuilder) -> NodeBuilder, UnboundedReceiver<Context>) {
    let (sender, contexts) = unbounded_channel();
    let add = move |node: NodeBuilder| {
        let sender = sender.clone();
        node.task("hand", move |ctx| {
            sender.send(ctx.clone()).unwrap();
            ctx.stopped()
        })
    };
    (add, contexts)
}

#[test]
fn state_follows_its_replica_through_a_move_and_a_rotation_and_the_former_owner_is_refused() {
    Cluster::run(1, async |cluster| {
        let (with_task, mut contexts) = handing();
        let boss = cluster.start("boss", Node::controller("").no_host()).await.unwrap();
        let _east = cluster.start("east", with_task(Node::host("").obey(boss.id()))).await.unwrap();
        let _west = cluster.start("west", with_task(Node::host("").obey(boss.id()))).await.unwrap();
        let plane = boss.plane();
        plane.apply_peers(["east", "west"].map(|name| Peer::new(name, Tier::Paired))).await.unwrap();
        plane.apply(Workload::task("hand").host("east")).await.unwrap();
        let old = contexts.recv().await.unwrap().state();
        old.apply(
            Changes::new()
                .put("user/ann", &1)
                .put("user/bob", &[2])
                .put_bytes("raw", &[255, 0])
                .put("gone", &()),
        )
        .await
        .unwrap();
        old.delete("gone").await.unwrap();
        plane.rotate_data_key().await.unwrap();
        sleep(secs(2)).await;
        assert_eq!(plane.data_key().await.unwrap().oldest_generation, 2);

        plane.apply(Workload::task("hand").host("west")).await.unwrap();
        let new = contexts.recv().await.unwrap().state();
        let refusals = [
            old.put("user/ann", &9).await,
            old.get::<u8>("user/ann").await.map(drop),
            old.list("").await.map(drop),
        ];
        assert_eq!(refusals.map(|result| result.unwrap_err().code()), [ErrorCode::Forbidden; 3]);
        assert_eq!(new.list("user/").await.unwrap(), ["user/ann", "user/bob"]);
        assert_eq!((new.get("user/ann").await, new.get::<()>("gone").await), (Ok(Some(1)), Ok(None)));
        assert_eq!(new.get_bytes("raw").await, Ok(Some(vec![255, 0])));
        assert_eq!(new.get::<String>("user/bob").await.unwrap_err().code(), ErrorCode::Incompatible);
        assert_eq!(new.put("user/ann", &2).await, Ok(()));
    })
    .unwrap();
}

#[test]
fn changes_over_a_limit_are_refused_whole_and_replicas_and_jobs_share_nothing() {
    Cluster::run(1, async |cluster| {
        let (with_task, mut contexts) = handing();
        let node = cluster.start("solo", with_task(Node::controller(""))).await.unwrap();
        node.plane().apply(Workload::task("hand").replicas(2)).await.unwrap();
        let [state, other] = [contexts.recv().await.unwrap().state(), contexts.recv().await.unwrap().state()];
        let large = vec![0; 64 << 10];
        let many = |count| {
            (0..count).fold(Changes::new().put("small", &1), |changes, name: u8| {
                changes.put_bytes(&name.to_string(), &large)
            })
        };
        let unfit =
            [many(4), Changes::new().put_bytes("a", &[0; 65_537]), Changes::new().delete(&"n".repeat(257))];
        for changes in unfit {
            assert_eq!(state.apply(changes).await.unwrap_err().code(), ErrorCode::Limit);
        }
        assert_eq!(state.put("nan", &f64::NAN).await.unwrap_err().code(), ErrorCode::Invalid);
        assert_eq!(state.list("").await.unwrap(), [""; 0]);
        state.apply(many(3)).await.unwrap();
        assert_eq!((state.list("").await.unwrap().len(), other.list("").await.unwrap().len()), (4, 0));

        node.plane().submit(Job::from(Workload::task("hand"))).await.unwrap();
        assert_eq!(
            contexts.recv().await.unwrap().state().list("").await.unwrap_err().code(),
            ErrorCode::Forbidden
        );
    })
    .unwrap();
}
