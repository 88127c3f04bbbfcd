//! Keyed actors, as real nodes on the simulated ports.

mod counters;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use futures::future::join_all;
use moorline::{
    Actor, ActorContext, ActorType, BoxError, CallError, Context, ErrorCode, Node, NodeBuilder, Peer, Plane,
    Tier, Workload,
};
use moorline_sim::Cluster;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::secs;

const SECRET: &str = "5f0c9e1b7a3d48e2916cb04fa7d25e83c1b96f047e2a8d53b0c4719fe6a32d85";
const COUNTER: ActorType<Ask, u64> = ActorType::new("counter");

#[derive(Serialize, Deserialize)]
enum Ask {
    Add(u64),
    /// After so many milliseconds.
    AddSlowly(u64),
    /// How many calls this activation has had before.
    Age,
    AddAndFail,
    AddAndPanic,
    Store(String, usize),
    RemindIn(u64),
    RemindEvery(u64),
    CancelReminder,
    AddTo(String),
}

struct Counter {
    count: u64,
    calls: u64,
}

impl Counter {
    async fn activate(ctx: ActorContext) -> Result<Self, BoxError> {
        if ctx.key() == b"broken" {
            return Err("no such tenant".into());
        }
        Ok(Self { count: ctx.state().get("count").await?.unwrap_or(0), calls: 0 })
    }

    async fn add(&mut self, ctx: &ActorContext, more: u64) -> Result<(), BoxError> {
        self.count += more;
        if more > 0 {
            ctx.state().put("count", &self.count).await?;
        }
        Ok(())
    }
}

impl Actor for Counter {
    type Request = Ask;
    type Reply = u64;

    const IDLE: Duration = secs(20);
    const MAILBOX: usize = 4;

    async fn call(&mut self, ctx: &ActorContext, ask: Ask) -> Result<u64, BoxError> {
        self.calls += 1;
        match ask {
            Ask::Add(more) => self.add(ctx, more).await?,
            Ask::AddSlowly(ms) => {
                sleep(Duration::from_millis(ms)).await;
                self.add(ctx, 1).await?
            }
            Ask::Age => return Ok(self.calls - 1),
            Ask::AddAndFail => self.add(ctx, 1).await.and(Err("out of stock".into()))?,
            Ask::AddAndPanic => {
                self.add(ctx, 1).await?;
                panic!("it cannot be")
            }
            Ask::Store(name, bytes) => ctx.state().put_bytes(&name, &vec![7; bytes]).await?,
            Ask::RemindIn(seconds) => ctx.remind_after("add", secs(seconds))?,
            Ask::RemindEvery(seconds) => ctx.remind_every("add", secs(seconds))?,
            Ask::CancelReminder => ctx.cancel_reminder("add")?,
            Ask::AddTo(other) => return Ok(ctx.actor(COUNTER, other).call(&Ask::Add(1)).await?),
        }
        Ok(self.count)
    }

    async fn remind(&mut self, ctx: &ActorContext, _: &str) -> Result<(), BoxError> {
        self.add(ctx, 100).await
    }
}

fn member() -> NodeBuilder {
    Node::member("").members(["a", "b", "c"]).cluster_secret(SECRET).actor(COUNTER, Counter::activate)
}

async fn members<const N: usize>(cluster: &Cluster, names: [&str; N], workload: Workload) -> [Node; N] {
    let mut nodes = Vec::new();
    for name in names {
        nodes.push(cluster.start(name, member()).await.unwrap());
    }
    while nodes[0].plane().nodes().await.unwrap().iter().filter(|node| node.concurrency > 0).count() < N {
        sleep(secs(1)).await;
    }
    nodes[0].plane().apply(workload).await.unwrap().ready().await.unwrap();
    nodes.try_into().unwrap()
}

async fn solo(cluster: &Cluster) -> (Node, Plane) {
    let node = cluster.start("solo", Node::controller("").actor(COUNTER, Counter::activate)).await.unwrap();
    let plane = node.plane();
    plane.apply(Workload::actors(COUNTER).shards(2)).await.unwrap();
    (node, plane)
}

async fn ask(plane: &Plane, key: &str, ask: Ask) -> Result<u64, (ErrorCode, bool)> {
    plane.actor(COUNTER, key).call(&ask).await.map_err(verdict)
}

fn verdict(error: CallError) -> (ErrorCode, bool) {
    (error.code(), error.may_have_run())
}

async fn shards_by_host(plane: &Plane) -> Vec<usize> {
    let mut hosts = BTreeMap::new();
    for shard in plane.resolve("counter").await.unwrap() {
        *hosts.entry(shard.node).or_insert(0) += 1;
    }
    hosts.into_values().collect()
}

#[test]
fn a_key_has_one_count_whichever_node_calls_and_activating_it_writes_nothing() {
    let counts = Cluster::run_twice(1, async |cluster| {
        let nodes = members(&cluster, ["a", "b", "c", "d"], Workload::actors(COUNTER).shards(8)).await;
        for key in 0..50 {
            assert_eq!(ask(&nodes[key % 4].plane(), &key.to_string(), Ask::Add(0)).await, Ok(0));
        }
        assert_eq!(nodes[0].plane().states().await.unwrap(), []);
        let mut counts = Vec::new();
        for node in &nodes {
            counts.push(node.plane().actor(COUNTER, [0, 255, 10]).call(&Ask::Add(2)).await.unwrap());
        }
        assert_eq!(nodes[3].plane().states().await.unwrap()[0].keys, 1);
        counts
    });
    assert_eq!(counts, Ok(vec![2, 4, 6, 8]));
}

#[test]
fn a_call_that_fails_or_panics_stores_nothing_and_ends_only_its_own_activation() {
    Cluster::run(1, async |cluster| {
        cluster.allow_panics();
        let (_node, plane) = solo(&cluster).await;
        for key in ["ann", "bob", "cy", "di"] {
            assert_eq!(ask(&plane, key, Ask::Add(1)).await, Ok(1));
        }
        for (key, request, words) in
            [("ann", Ask::AddAndFail, "out of stock"), ("bob", Ask::AddAndPanic, "it cannot be")]
        {
            let error = plane.actor(COUNTER, key).call(&request).await.unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
            assert_eq!(verdict(error), (ErrorCode::Failed, true));
            assert_eq!(
                (ask(&plane, key, Ask::Age).await, ask(&plane, key, Ask::Add(0)).await),
                (Ok(0), Ok(1))
            );
        }
        assert_eq!([ask(&plane, "cy", Ask::Age).await, ask(&plane, "di", Ask::Age).await], [Ok(1); 2]);
        assert_eq!(ask(&plane, "broken", Ask::Age).await, Err((ErrorCode::Failed, false)));
    })
    .unwrap();
}

#[test]
fn each_refusal_names_its_cause_and_says_whether_the_call_may_have_run() {
    Cluster::run(1, async |cluster| {
        let (_node, plane) = solo(&cluster).await;
        let slow = join_all((0..7).map(|_| ask(&plane, "ann", Ask::AddSlowly(100)))).await;
        assert_eq!(slow.iter().filter(|result| **result == Err((ErrorCode::Busy, false))).count(), 2);
        assert_eq!(ask(&plane, "ann", Ask::Add(0)).await, Ok(5));

        let impatient = plane.actor(COUNTER, "ann").timeout(secs(1)).call(&Ask::AddSlowly(2000)).await;
        assert_eq!(impatient.map_err(verdict), Err((ErrorCode::Timeout, true)));
        assert_eq!(ask(&plane, &"k".repeat(513), Ask::Age).await, Err((ErrorCode::Limit, false)));
        assert_eq!(ask(&plane, &"k".repeat(512), Ask::Add(1)).await, Ok(1));
        assert_eq!(
            ask(&plane, "ann", Ask::Store("x".repeat(4 << 20), 0)).await,
            Err((ErrorCode::Limit, false))
        );
        let untyped =
            async |workload| plane.actor_in::<u8, u64>(workload, "ann").call(&1).await.map_err(verdict);
        assert_eq!(untyped("counter").await, Err((ErrorCode::Incompatible, false)));
        assert_eq!(untyped("other").await, Err((ErrorCode::NotFound, false)));

        let store = async |name: &str, bytes| {
            plane
                .actor(COUNTER, "bob")
                .call(&Ask::Store(name.into(), bytes))
                .await
                .map_err(|error| error.to_string())
        };
        assert!(store("a", 65_537).await.unwrap_err().contains("a value takes at most 64.0 KiB"));
        for name in ["a", "b", "c"] {
            store(name, 65_536).await.unwrap();
        }
        assert!(store("d", 65_536).await.unwrap_err().contains("takes at most 256.0 KiB"));

        plane.stop("counter").await.unwrap();
        plane.ready("counter").await.unwrap();
        assert_eq!(ask(&plane, "ann", Ask::Age).await, Err((ErrorCode::Timeout, false)));
    })
    .unwrap();
}

#[test]
fn an_activation_is_put_away_when_it_is_idle_or_memory_is_short_and_its_state_stays() {
    Cluster::run(1, async |cluster| {
        let (_node, plane) = solo(&cluster).await;
        ask(&plane, "ann", Ask::Add(3)).await.unwrap();
        sleep(secs(15)).await;
        assert_eq!(ask(&plane, "ann", Ask::Age).await, Ok(1));
        sleep(secs(30)).await;
        assert_eq!(ask(&plane, "ann", Ask::Age).await, Ok(0));
        cluster.set_memory_short("solo", true);
        sleep(secs(4)).await;
        assert_eq!(
            (ask(&plane, "ann", Ask::Age).await, ask(&plane, "ann", Ask::Add(0)).await),
            (Ok(0), Ok(3))
        );
    })
    .unwrap();
}

#[test]
fn after_a_kill_every_key_answers_within_six_seconds_and_a_call_with_an_id_counts_once() {
    for (seed, victim) in [(1, 0), (1, 1), (1, 2), (2, 0), (2, 1), (2, 2)] {
        Cluster::run(seed, async |cluster| {
            let names = ["a", "b", "c"];
            let nodes = members(&cluster, names, Workload::actors(COUNTER).shards(6)).await;
            let plane = nodes[(victim + 1) % 3].plane();
            let add = |key: u32| {
                plane.actor(COUNTER, key.to_string()).with_id("first").call(&Ask::AddSlowly(key as u64 * 10))
            };
            let kill = async {
                sleep(Duration::from_millis(150)).await;
                cluster.crash(names[victim]);
                cluster.now()
            };
            let (counts, killed_at) = futures::join!(join_all((0..30).map(add)), kill);
            assert!(cluster.now() - killed_at < secs(6), "{:?}", cluster.now() - killed_at);
            assert_eq!(counts, vec![Ok(1); 30]);
            assert_eq!(join_all((0..30).map(add)).await, vec![Ok(1); 30]);
        })
        .unwrap();
    }
}

#[test]
fn a_call_without_an_id_is_not_repeated_once_it_may_have_run() {
    Cluster::run(1, async |cluster| {
        let [a, _b, _c, _d] =
            members(&cluster, ["a", "b", "c", "d"], Workload::actors(COUNTER).shards(1).prefer("name == d"))
                .await;
        let plane = a.plane();
        let freeze = async {
            sleep(secs(1)).await;
            cluster.pause("d", secs(30));
        };
        let (result, ()) = futures::join!(ask(&plane, "ann", Ask::AddSlowly(2000)), freeze);
        assert_eq!(result, Err((ErrorCode::Unconfirmed, true)));
        sleep(secs(40)).await;
        assert_eq!(ask(&plane, "ann", Ask::Add(0)).await, Ok(0));
    })
    .unwrap();
}

#[test]
fn no_call_fails_in_a_hand_over_a_drain_or_a_rollout_and_the_shards_even_out() {
    Cluster::run(1, async |cluster| {
        let workload = Workload::actors(COUNTER).shards(12);
        let [a, b, c] = members(&cluster, ["a", "b", "c"], workload.clone()).await;
        let plane = a.plane();
        let is_over = AtomicBool::new(false);
        let client = async |key: u32| {
            let mut count = 0;
            while !is_over.load(Ordering::Relaxed) {
                count += 1;
                assert_eq!(ask(&plane, &key.to_string(), Ask::AddSlowly(200)).await, Ok(count));
            }
        };
        let operator = async {
            let d = cluster.start("d", member()).await.unwrap();
            sleep(secs(8)).await;
            assert_eq!(shards_by_host(&plane).await, [3; 4]);
            let mut nodes = vec![d];
            for (name, node) in [("b", b), ("c", c)] {
                node.hand_over().await.unwrap();
                sleep(secs(1)).await;
                assert_eq!(shards_by_host(&plane).await, [4; 3]);
                nodes.push(cluster.start(name, member()).await.unwrap());
                sleep(secs(10)).await;
                assert_eq!(shards_by_host(&plane).await, [3; 4]);
            }
            plane.apply(workload.env("RELEASE", "2")).await.unwrap().ready().await.unwrap();
            plane.drain("d", secs(60)).await.unwrap();
            sleep(secs(5)).await;
            assert_eq!(shards_by_host(&plane).await, [4; 3]);
            is_over.store(true, Ordering::Relaxed);
            nodes
        };
        futures::join!(join_all((0..12).map(client)), operator);
    })
    .unwrap();
}

#[test]
fn a_reminder_wakes_its_actor_once_through_a_restart_and_ids_are_forgotten_in_time() {
    Cluster::run(1, async |cluster| {
        let (_node, plane) = solo(&cluster).await;
        ask(&plane, "once", Ask::RemindIn(60)).await.unwrap();
        ask(&plane, "often", Ask::RemindEvery(40)).await.unwrap();
        plane.actor(COUNTER, "passer-by").with_id("x").call(&Ask::Age).await.unwrap();
        cluster.crash("solo");
        let (_node, plane) = solo(&cluster).await;
        sleep(secs(50)).await;
        assert_eq!(
            (ask(&plane, "once", Ask::Add(0)).await, ask(&plane, "often", Ask::Add(0)).await),
            (Ok(0), Ok(100))
        );
        sleep(secs(80)).await;
        assert_eq!(
            (ask(&plane, "once", Ask::Add(0)).await, ask(&plane, "often", Ask::CancelReminder).await),
            (Ok(100), Ok(300))
        );
        assert_eq!(plane.states().await.unwrap()[0].keys, 3);
        sleep(secs(190)).await;
        assert_eq!(
            (plane.states().await.unwrap()[0].keys, ask(&plane, "often", Ask::Add(0)).await),
            (2, Ok(300))
        );
    })
    .unwrap();
}

#[test]
fn only_work_that_connects_to_the_actors_calls_them_and_it_needs_no_leader_for_that() {
    Cluster::run(1, async |cluster| {
        let boss = cluster.start("boss", Node::controller("").no_host()).await.unwrap();
        let (sender, mut contexts) = tokio::sync::mpsc::unbounded_channel();
        let front = move |ctx: Context| {
            sender.send(ctx.clone()).unwrap();
            ctx.stopped()
        };
        let _back = cluster
            .start("back", Node::host("").obey(boss.id()).actor(COUNTER, Counter::activate))
            .await
            .unwrap();
        let front =
            cluster.start("front", Node::host("").obey(boss.id()).task("front", front)).await.unwrap();
        let plane = boss.plane();
        plane.apply_peers(["back", "front"].map(|name| Peer::new(name, Tier::Paired))).await.unwrap();
        plane
            .apply(Workload::actors(COUNTER).shards(2).lease(secs(60)).connects_to("counter"))
            .await
            .unwrap();
        assert_eq!(ask(&plane, "ann", Ask::AddTo("bob".into())).await, Ok(1));

        plane.apply(Workload::task("front").named("stranger")).await.unwrap();
        let stranger = contexts.recv().await.unwrap();
        assert_eq!(
            stranger.actor(COUNTER, "bob").call(&Ask::Add(0)).await.map_err(verdict),
            Err((ErrorCode::Forbidden, false))
        );
        for plane in [stranger.plane(), front.plane()] {
            assert_eq!(ask(&plane, "bob", Ask::Add(0)).await, Err((ErrorCode::Forbidden, false)));
        }
        plane.apply(Workload::task("front").connects_to("counter")).await.unwrap();
        let caller = contexts.recv().await.unwrap();
        assert_eq!(caller.actor(COUNTER, "bob").call(&Ask::Add(1)).await, Ok(2));
        cluster.crash("boss");
        sleep(secs(5)).await;
        assert_eq!(ask(&caller.plane(), "bob", Ask::Add(0)).await, Ok(2));
    })
    .unwrap();
}

#[test]
fn the_number_of_shards_is_fixed_for_as_long_as_the_workload_or_its_state_exists() {
    Cluster::run(1, async |cluster| {
        let (_node, plane) = solo(&cluster).await;
        let reshard = async || {
            plane.apply(Workload::actors(COUNTER).shards(3)).await.map(drop).map_err(|error| error.code())
        };
        assert_eq!(reshard().await, Err(ErrorCode::Conflict));
        assert_eq!(plane.scale("counter", 3).await.unwrap_err().code(), ErrorCode::Conflict);
        assert_eq!(
            plane.apply(Workload::actors(COUNTER).shards(2).replicas(1)).await.unwrap_err().code(),
            ErrorCode::Invalid
        );
        ask(&plane, "ann", Ask::Add(5)).await.unwrap();
        assert_eq!(plane.remove_state("counter").await.unwrap_err().code(), ErrorCode::Conflict);

        let unload = async || {
            plane.unload("counter").await.unwrap();
            sleep(secs(2)).await;
        };
        unload().await;
        assert_eq!(reshard().await, Err(ErrorCode::Conflict));
        plane.apply(Workload::actors(COUNTER).shards(2)).await.unwrap();
        assert_eq!(ask(&plane, "ann", Ask::Add(0)).await, Ok(5));
        unload().await;
        plane.remove_state("counter").await.unwrap();
        assert_eq!((reshard().await, ask(&plane, "ann", Ask::Add(0)).await), (Ok(()), Ok(0)));
    })
    .unwrap();
}

#[test]
fn no_reply_leaves_before_its_write_is_durable() {
    Cluster::run(1, async |cluster| {
        let (_node, plane) = solo(&cluster).await;
        ask(&plane, "ann", Ask::Add(1)).await.unwrap();
        cluster.disk("solo", moorline_sim::DiskFault::Hung);
        let replies = Arc::new(AtomicU64::new(0));
        let counted = replies.clone();
        tokio::spawn(async move {
            ask(&plane, "ann", Ask::Add(1)).await.map(|_| counted.fetch_add(1, Ordering::Relaxed))
        });
        sleep(secs(2)).await;
        assert_eq!(replies.load(Ordering::Relaxed), 0);
        cluster.disk("solo", moorline_sim::DiskFault::None);
        sleep(secs(3)).await;
        assert_eq!(replies.load(Ordering::Relaxed), 1);
    })
    .unwrap();
}

#[test]
fn counters_hold_under_random_faults() {
    Cluster::campaign(0..24, counters::counters_under_faults).unwrap();
}

#[test]
fn a_seed_of_that_campaign_means_one_run() {
    for seed in 0..3 {
        Cluster::run_twice(seed, async |cluster| counters::counters_under_faults(cluster).await.unwrap())
            .unwrap();
    }
}

#[test]
fn a_flood_of_state_on_slow_disks_ends_no_lease_and_holds_up_no_placement() {
    Cluster::run(1, async |cluster| {
        let names = ["a", "b", "c"];
        let nodes = members(&cluster, names, Workload::actors(COUNTER).shards(6)).await;
        let plane = nodes[0].plane();
        let owners = plane.resolve("counter").await.unwrap();
        for name in names {
            cluster.disk(name, moorline_sim::DiskFault::Slow);
        }
        let stored = AtomicU64::new(0);
        let store = async |key: usize| {
            ask(&nodes[key % 3].plane(), &key.to_string(), Ask::Store("big".into(), 64 << 10)).await.unwrap();
            stored.fetch_add(1, Ordering::Relaxed);
        };
        let operator = async {
            while stored.load(Ordering::Relaxed) == 0 {
                sleep(Duration::from_millis(10)).await;
            }
            plane.apply(Workload::task("absent").replicas(0)).await.unwrap();
            stored.load(Ordering::Relaxed)
        };
        let (_, stored_by_then) = futures::join!(join_all((0..200).map(store)), operator);
        assert!(stored_by_then < 200, "the operator waited for all of it");
        assert_eq!(plane.resolve("counter").await.unwrap(), owners);
    })
    .unwrap();
}

#[test]
fn a_call_that_outlasts_the_lease_is_finished_in_a_planned_move_unless_its_host_is_cut_off() {
    for way in ["drain", "hand-over", "cut"] {
        Cluster::run(1, async |cluster| {
            let workload = Workload::actors(COUNTER).shards(1).prefer("name == d");
            let [a, _b, _c, d] = members(&cluster, ["a", "b", "c", "d"], workload).await;
            let plane = a.plane();
            let operator = async {
                sleep(secs(1)).await;
                if way == "hand-over" {
                    return d.hand_over().await.unwrap();
                }
                plane.drain("d", secs(60)).await.unwrap();
                sleep(secs(1)).await;
                if way == "cut" {
                    cluster.isolate("d");
                }
                sleep(secs(10)).await;
            };
            let (result, ()) = futures::join!(ask(&plane, "ann", Ask::AddSlowly(9000)), operator);
            let expected =
                if way == "cut" { (Err((ErrorCode::Unconfirmed, true)), Ok(0)) } else { (Ok(1), Ok(1)) };
            assert_eq!((result, ask(&plane, "ann", Ask::Add(0)).await), expected, "{way}");
        })
        .unwrap();
    }
}
