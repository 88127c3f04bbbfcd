//! One application on several members, as real nodes on the simulated ports.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use moorline::{
    CatchUp, Context, ErrorCode, JobError, JobState, JobType, Node, NodeBuilder, Overlap, Plane, Schedule,
    Status, Workload, WorkloadChange,
};
use moorline_sim::Cluster;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use crate::secs;

const SECRET: &str = "5f0c9e1b7a3d48e2916cb04fa7d25e83c1b96f047e2a8d53b0c4719fe6a32d85";
const TREE: JobType<u32, u32> = JobType::new("tree");
const SLOW: JobType<u64, u64> = JobType::new("slow");

/// Counts the leaves of a binary tree of jobs.
async fn tree(ctx: Context, depth: u32) -> Result<u32, JobError> {
    let Some(below) = depth.checked_sub(1) else { return Ok(1) };
    let mut leaves = 0;
    for child in ctx.plane().submit_all([(); 2].map(|()| TREE.job(&below).may_submit("tree"))).await? {
        leaves += child.result().await?;
    }
    Ok(leaves)
}

/// Adds its own seconds to the results that it waited for.
async fn slow(ctx: Context, seconds: u64) -> Result<u64, JobError> {
    let mut sum = seconds;
    for other in ctx.after() {
        sum += other.typed(SLOW).result().await?;
    }
    for second in 0..seconds {
        ctx.progress(&second)?;
        sleep(secs(1)).await;
    }
    Ok(sum)
}

async fn serve(ctx: Context) -> Result<(), moorline::BoxError> {
    let greeting: Option<String> = ctx.config()?;
    let mut incoming = ctx.listen("main")?;
    while let Some(mut stream) = incoming.accept().await {
        stream
            .write_all(format!("{} {}", greeting.as_deref().unwrap_or("replica"), ctx.replica()).as_bytes())
            .await?;
        stream.shutdown().await?;
    }
    Ok(())
}

fn member() -> NodeBuilder {
    Node::member("")
        .members(["a", "b", "c"])
        .cluster_secret(SECRET)
        .concurrency(2)
        .handler(TREE, tree)
        .handler(SLOW, slow)
        .task("serve", serve)
}

async fn start<const N: usize>(cluster: &Cluster, names: [&str; N]) -> [Node; N] {
    let mut nodes = Vec::new();
    for name in names {
        nodes.push(cluster.start(name, member()).await.unwrap());
    }
    while nodes[0].plane().nodes().await.unwrap().iter().filter(|node| node.concurrency > 0).count() < N {
        sleep(secs(1)).await;
    }
    nodes.try_into().unwrap()
}

async fn leader(plane: &Plane) -> String {
    plane.controllers().await.unwrap().into_iter().find(|one| one.leader).unwrap().name
}

async fn read(stream: Result<moorline::Stream, moorline::Error>) -> String {
    let mut text = String::new();
    stream.unwrap().read_to_string(&mut text).await.unwrap();
    text
}

fn web() -> Workload {
    Workload::task("serve").port("main", None)
}

#[test]
fn more_parents_than_slots_finish_wherever_they_run() {
    let leaves = Cluster::run_twice(1, async |cluster| {
        let [_a, _b, _c, d] = start(&cluster, ["a", "b", "c", "d"]).await;
        let job = d.plane().submit(TREE.job(&5).may_submit("tree")).await.unwrap();
        let leaves = job.result().await.unwrap();
        let hosts = BTreeSet::from_iter(
            d.plane()
                .jobs()
                .await
                .unwrap()
                .into_iter()
                .filter(|job| job.parent.is_some())
                .filter_map(|job| job.node_name),
        );
        (leaves, hosts.len())
    });
    assert_eq!(leaves, Ok((32, 4)));
}

#[test]
fn a_task_submits_only_under_its_fence_and_a_cancelled_parent_takes_its_children_along() {
    Cluster::run(1, async |cluster| {
        let (sender, mut handles) = tokio::sync::mpsc::unbounded_channel();
        let node = Node::controller("").handler(SLOW, slow).task("hand", move |ctx| {
            sender.send(ctx.plane()).unwrap();
            ctx.stopped()
        });
        let node = cluster.start("solo", node).await.unwrap();
        let plane = node.plane();
        let hand = Workload::task("hand").may_submit("slow");
        plane.apply(hand.clone()).await.unwrap();
        let of_task = handles.recv().await.unwrap();
        let own = of_task.submit(SLOW.job(&1)).await.unwrap();
        assert_eq!(own.result().await, Ok(1));
        let other = plane.submit(SLOW.job(&0)).await.unwrap();
        let refusals = [
            of_task.submit(TREE.job(&0)).await.map(drop),
            of_task.job(other.id()).info().await.map(drop),
            of_task.stop("hand").await,
        ];
        assert_eq!(refusals.map(|result| result.unwrap_err().code()), [ErrorCode::Forbidden; 3]);
        plane.stop("hand").await.unwrap();
        plane.ready("hand").await.unwrap();
        assert_eq!(of_task.submit(SLOW.job(&1)).await.unwrap_err().code(), ErrorCode::Forbidden);

        let parent = plane.submit(moorline::Job::from(hand)).await.unwrap();
        let child = handles.recv().await.unwrap().submit(SLOW.job(&1000)).await.unwrap().id();
        parent.cancel().await.unwrap();
        assert_eq!(plane.job(child).info().await.unwrap().state, JobState::Cancelled);
    })
    .unwrap();
}

#[test]
fn a_job_gets_the_results_that_it_waited_for_and_its_progress_can_be_watched() {
    let seen = Cluster::run_twice(1, async |cluster| {
        let [a, _b, _c] = start(&cluster, ["a", "b", "c"]).await;
        let plane = a.plane();
        let first = plane.submit_all([SLOW.job(&2), SLOW.job(&5)]).await.unwrap();
        let last = plane.submit(SLOW.job(&3).after(first[0].id()).after(first[1].id())).await.unwrap();
        let progress: Vec<u64> = last.progress::<u64>().try_collect().await.unwrap();
        (progress, last.result().await.unwrap())
    });
    assert_eq!(seen, Ok((vec![0, 1, 2], 10)));
}

#[test]
fn an_input_that_one_host_cannot_read_goes_to_one_that_can() {
    Cluster::run(1, async |cluster| {
        const OLD: JobType<u32, ()> = JobType::new("count");
        const NEW: JobType<String, ()> = JobType::new("count");
        let old = cluster.start("a", member().handler(OLD, async |_, _| Ok(()))).await.unwrap();
        let _others = (
            cluster.start("b", member().handler(NEW, async |_, _| Ok(()))).await,
            cluster.start("c", member()).await,
        );
        while old.plane().nodes().await.unwrap().iter().any(|node| node.concurrency == 0) {
            sleep(secs(1)).await;
        }
        for job in old.plane().submit_all((0..20).map(|_| NEW.job(&"text".into()))).await.unwrap() {
            let info = job.wait().await.unwrap();
            assert_eq!(
                (info.state, info.attempts, info.node_name.as_deref()),
                (JobState::Succeeded, 1, Some("b"))
            );
        }
    })
    .unwrap();
}

#[test]
fn every_slot_has_one_job_through_the_loss_of_the_leader_and_of_the_quorum() {
    Cluster::run(1, async |cluster| {
        let names = ["a", "b", "c"];
        let [_a, _b, _c, d] = start(&cluster, ["a", "b", "c", "d"]).await;
        let plane = d.plane();
        let schedule =
            Schedule::every("tick", secs(5), SLOW.job(&0)).catch_up(CatchUp::All).overlap(Overlap::Allow);
        plane.schedule(schedule).await.unwrap();
        sleep(secs(20)).await;
        cluster.isolate(&leader(&plane).await);
        sleep(secs(20)).await;
        for name in names {
            cluster.isolate(name);
        }
        sleep(secs(60)).await;
        cluster.heal();
        sleep(secs(20)).await;
        let slots =
            Vec::from_iter(plane.jobs().await.unwrap().into_iter().filter_map(|job| job.scheduled_ms));
        assert!(slots.len() >= 24 && slots.windows(2).all(|pair| pair[1] == pair[0] + 5000), "{slots:?}");
    })
    .unwrap();
}

#[test]
fn an_older_version_leaves_alone_what_a_newer_one_has_applied() {
    Cluster::run(1, async |cluster| {
        let old = cluster.start("a", member().app_version("1.9")).await.unwrap();
        let new = cluster.start("b", member().app_version("1.10")).await.unwrap();
        let _c = cluster.start("c", member()).await.unwrap();
        new.plane()
            .apply(web().config(&"new").require("app.version > 1.9"))
            .await
            .unwrap()
            .ready()
            .await
            .unwrap();
        let late = old.plane().apply(web().config(&"old")).await.unwrap();
        assert_eq!((late.applied().change, late.applied().warnings.len()), (WorkloadChange::Unchanged, 1));
        assert_eq!(new.plane().resolve("serve").await.unwrap()[0].node, new.id());
        assert_eq!(read(old.plane().connect("serve").await).await, "new 0");

        let read_back = new.plane().definition("serve").await.unwrap();
        new.plane().apply(read_back.clone().config(&"first")).await.unwrap();
        assert_eq!(
            new.plane().apply(read_back.config(&"second")).await.unwrap_err().code(),
            ErrorCode::Conflict
        );
        let before_scaling = new.plane().definition("serve").await.unwrap();
        new.plane().scale("serve", 2).await.unwrap();
        assert_eq!(new.plane().apply(before_scaling).await.unwrap_err().code(), ErrorCode::Conflict);
        let typo = new.plane().apply(Workload::task("serv")).await.unwrap();
        assert_eq!(typo.applied().warnings, ["no host has `task:serv` yet; is `task:serve` meant?"]);
    })
    .unwrap();
}

#[test]
fn a_job_that_is_run_by_hand_hides_no_other_from_the_rule_for_overlaps() {
    Cluster::run(1, async |cluster| {
        let plane = cluster.start("solo", Node::controller("").handler(SLOW, slow)).await.unwrap();
        let plane = plane.plane();
        let running = async |name: &str| {
            let jobs = plane.jobs().await.unwrap();
            jobs.iter().filter(|job| job.name == name && job.state == JobState::Running).count()
        };
        for (name, overlap) in [("skip", Overlap::Skip), ("replace", Overlap::Replace)] {
            plane.schedule(Schedule::every(name, secs(10), SLOW.job(&600)).overlap(overlap)).await.unwrap();
            sleep(secs(12)).await;
            let by_hand = plane.run_schedule(name).await.unwrap();
            if overlap == Overlap::Skip {
                by_hand.cancel().await.unwrap();
            }
            sleep(secs(25)).await;
            plane.pause_schedule(name).await.unwrap();
            sleep(secs(2)).await;
            assert_eq!(running(name).await, 1, "{name}");
        }
    })
    .unwrap();
}

#[test]
fn slots_that_were_missed_are_not_skipped_for_a_job_from_before_the_outage() {
    Cluster::run(1, async |cluster| {
        let solo = || Node::controller("").handler(SLOW, slow);
        let node = cluster.start("solo", solo()).await.unwrap();
        node.plane()
            .schedule(Schedule::every("tick", secs(10), SLOW.job(&3)).catch_up(CatchUp::All))
            .await
            .unwrap();
        while !node.plane().jobs().await.unwrap().iter().any(|job| job.state == JobState::Running) {
            sleep(secs(1)).await;
        }
        cluster.crash("solo");
        sleep(secs(60)).await;
        let node = cluster.start("solo", solo()).await.unwrap();
        sleep(secs(90)).await;
        let slots =
            Vec::from_iter(node.plane().jobs().await.unwrap().into_iter().filter_map(|job| job.scheduled_ms));
        assert!(slots.len() > 12 && slots.windows(2).all(|pair| pair[1] - pair[0] == 10_000), "{slots:?}");
    })
    .unwrap();
}

#[test]
fn a_hand_over_moves_work_and_leadership_away_and_the_work_spreads_back() {
    Cluster::run(1, async |cluster| {
        let mut nodes = Vec::from(start(&cluster, ["a", "b", "c"]).await);
        let name = leader(&nodes[0].plane()).await;
        let leaving = nodes.remove(nodes.iter().position(|node| node.id() == cluster.id(&name)).unwrap());
        let plane = nodes[0].plane();
        plane.apply(web().replicas(6)).await.unwrap().ready().await.unwrap();
        let jobs = plane.submit_all([(); 6].map(|()| SLOW.job(&15))).await.unwrap();
        sleep(secs(1)).await;

        leaving.hand_over().await.unwrap();
        let here = async || {
            plane.resolve("serve").await.unwrap().iter().filter(|one| one.node == cluster.id(&name)).count()
        };
        assert_eq!((plane.workload("serve").await.unwrap().ready, here().await), (6, 0));
        assert_ne!(leader(&plane).await, name);
        for job in jobs {
            assert_eq!(job.wait().await.unwrap().attempts, 1);
        }

        let _back = cluster.start(&name, member()).await.unwrap();
        sleep(secs(60)).await;
        assert_eq!((plane.node(&name).await.unwrap().status, here().await), (Status::Online, 2));
    })
    .unwrap();
}

#[test]
fn any_member_reaches_a_chosen_instance_without_a_leader() {
    Cluster::run(1, async |cluster| {
        let [_a, _b, _c, _d, e] = start(&cluster, ["a", "b", "c", "d", "e"]).await;
        let plane = e.plane();
        plane.apply(web().replicas(2).host("d")).await.unwrap().ready().await.unwrap();
        assert!(read(plane.connect("serve").await).await.starts_with("replica"));
        for name in ["a", "b", "c"] {
            cluster.crash(name);
        }
        sleep(Duration::from_secs(10)).await;
        let endpoints = plane.resolve("serve").await.unwrap();
        let answers = futures::stream::iter(&endpoints)
            .then(async |one| read(plane.connect_to("serve", one).await).await);
        assert_eq!(answers.collect::<Vec<_>>().await, ["replica 0", "replica 1"]);
    })
    .unwrap();
}
