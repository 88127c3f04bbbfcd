//! Real nodes on the simulated ports.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use moorline::{BoxError, Context, JobType, Node, Pack, Workload};
use moorline_sim::{Cluster, Faults};
use tokio::time::sleep;

use crate::secs;

#[path = "../../examples/fenced_writer.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod example;

#[path = "../../examples/planted_bug.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod planted_bug;

#[test]
fn the_example_holds_for_twenty_seeds() {
    for seed in 0..20 {
        let fences = Cluster::run_twice(seed, example::partition_the_writer).unwrap();
        assert_eq!(fences, [1, 2]);
    }
}

#[test]
fn running_twice_finds_code_that_is_not_deterministic() {
    static RUNS: AtomicU64 = AtomicU64::new(0);
    let outcome = Cluster::run_twice(1, async |cluster| {
        let moody = Node::controller("").task("moody", async |_| {
            tokio::time::sleep(secs(3 + RUNS.fetch_add(1, Ordering::Relaxed))).await
        });
        let node = cluster.start("solo", moody).await.unwrap();
        node.plane().apply(Workload::task("moody")).await.unwrap();
        tokio::time::sleep(secs(20)).await;
    });
    let violation = outcome.unwrap_err();
    assert_eq!((&*violation.invariant, violation.at), ("deterministic", secs(3)));
}

#[test]
fn a_crashed_node_finds_its_store_again() {
    let fences = Cluster::run_twice(1, async |cluster| {
        let builder = || Node::controller("").task("idle", |ctx| ctx.stopped());
        let mut fences = Vec::new();
        for _ in 0..2 {
            let node = cluster.start("solo", builder()).await.unwrap();
            node.plane().apply(Workload::task("idle")).await.unwrap().ready().await.unwrap();
            fences.push(node.plane().instances(None).await.unwrap()[0].fence.unwrap().get());
            cluster.crash("solo");
        }
        fences
    });
    assert_eq!(fences, Ok(vec![1, 1]));
}

#[test]
fn a_test_that_waits_for_ever_ends() {
    assert_eq!(
        Cluster::run(1, async |_| std::future::pending::<()>().await).unwrap_err().invariant,
        "test-ends"
    );
}

#[test]
fn a_task_that_reports_lives_on_a_poor_network_and_one_that_does_not_is_restarted() {
    let restarts = Cluster::run_twice(1, async |cluster| {
        cluster.degrade(5, secs(1) / 20);
        let boss = cluster.start("boss", Node::controller("").no_host()).await.unwrap();
        let chatty = async |ctx: moorline::Context| {
            while tokio::time::timeout(secs(1) / 4, ctx.stopped()).await.is_err() {
                ctx.report_alive();
            }
        };
        let host = Node::host("").join(boss.plane().invite().await.unwrap().token);
        let _host =
            cluster.start("h0", host.task("chatty", chatty).task("mute", |ctx| ctx.stopped())).await.unwrap();
        for name in ["chatty", "mute"] {
            let work = Workload::task(name).liveness(moorline::Check::reported());
            assert_eq!(boss.plane().apply(work).await.unwrap().applied().workload, name);
        }
        tokio::time::sleep(secs(120)).await;
        Vec::from_iter(boss.plane().instances(None).await.unwrap().iter().map(|one| one.restarts > 0))
    });
    assert_eq!(restarts, Ok(vec![false, true]));
}

#[test]
fn a_campaign_finds_the_planted_bug_and_shrinks_it_to_a_schedule_that_replays() {
    let test =
        |with_ids| async move |cluster| planted_bug::every_payment_counts_once(cluster, with_ids).await;
    let finding = Cluster::campaign(0..200, test(false)).unwrap_err();
    assert!((1..=5).contains(&finding.faults.len()), "{finding}");
    assert!(finding.violation.message.contains("the balance is not what was paid"), "{finding}");
    assert!(finding.report.contains("account/") && finding.report.contains("test-passes"));

    let faults: Faults = finding.faults.to_string().parse().unwrap();
    assert_eq!(Cluster::replay(finding.seed, &faults, test(false)).unwrap_err().violation, finding.violation);
    Cluster::replay(finding.seed, &faults, test(true)).unwrap();
}

#[test]
fn an_invariant_of_the_application_ends_the_run_and_needs_no_fault_if_none_is_to_blame() {
    let finding = Cluster::campaign(0..4, async |cluster| {
        cluster.supervise("solo", || Node::controller("")).await?;
        let clock = cluster.clone();
        cluster.invariant(
            "is-early",
            move || if clock.now() < secs(5) { Ok(()) } else { Err("it is late".into()) },
        );
        cluster.faults(secs(30)).await;
        Ok(())
    })
    .unwrap_err();
    assert_eq!(finding.to_string(), "`is-early` broke at 5.000s: it is late\nwith seed 0, and no fault");
}

#[test]
fn a_schedule_that_is_mistyped_names_its_line() {
    let error = |text: &str| text.parse::<Faults>().unwrap_err().to_string();
    assert!(error("# a comment\r\n\r\n2s crash node=a aim=now").starts_with("line 3: write a fault as in"));
    assert!(error("2s for 1s wipe node=a keep_key=true").starts_with("line 1: the faults are crash,"));
}

#[test]
fn a_panic_in_a_task_or_in_what_it_has_spawned_fails_the_run() {
    for spawns in [false, true] {
        let violation = Cluster::run(1, async |cluster| {
            let task = move |ctx: Context| async move {
                assert!(spawns, "it cannot be");
                tokio::spawn(async { panic!("it cannot be") });
                ctx.stopped().await
            };
            let node = cluster.start("solo", Node::controller("").task("shaky", task)).await.unwrap();
            node.plane().apply(Workload::task("shaky")).await.unwrap();
            sleep(secs(5)).await;
        })
        .unwrap_err();
        assert_eq!((&*violation.invariant, violation.node.as_deref()), ("no-panic", Some("solo")));
        assert!(
            violation.message.contains("cluster.rs") && violation.message.ends_with("it cannot be"),
            "{violation}"
        );
    }
}

#[test]
fn a_pause_holds_what_a_task_has_spawned_and_a_crash_ends_it() {
    Cluster::run(1, async |cluster| {
        let ticks = Arc::new(AtomicU64::new(0));
        let counted = ticks.clone();
        let task = move |ctx: Context| {
            let ticks = counted.clone();
            tokio::spawn(async move {
                loop {
                    sleep(secs(1)).await;
                    ticks.fetch_add(1, Ordering::Relaxed);
                }
            });
            ctx.stopped()
        };
        let node = cluster.start("solo", Node::controller("").task("ticker", task)).await.unwrap();
        node.plane().apply(Workload::task("ticker")).await.unwrap().ready().await.unwrap();
        let ticks_in = async |time| {
            sleep(time).await;
            ticks.swap(0, Ordering::Relaxed)
        };
        assert_eq!(ticks_in(secs(7) / 2).await, 3);
        cluster.pause("solo", secs(10));
        assert_eq!((ticks_in(secs(9)).await, ticks_in(secs(5) / 2).await), (0, 2));
        cluster.crash("solo");
        assert_eq!(ticks_in(secs(10)).await, 0);
    })
    .unwrap();
}

#[test]
fn a_volume_keeps_its_files_through_a_crash_a_move_and_a_restore() {
    Cluster::run_twice(1, async |cluster| {
        let (sender, mut starts) = tokio::sync::mpsc::unbounded_channel();
        let count_starts = move |ctx: Context| {
            let sender = sender.clone();
            async move {
                let file = ctx.volume("data").ok_or("no volume")?.join("starts");
                let starts = std::fs::read(&file).unwrap_or_default().len() + 1;
                std::fs::write(&file, vec![0; starts])?;
                sender.send((ctx.node(), starts))?;
                ctx.stopped().await;
                Ok::<(), BoxError>(())
            }
        };
        let boss = cluster.start("boss", Node::controller("").no_host()).await.unwrap();
        let plane = boss.plane();
        let token = plane.invite().uses(2).await.unwrap().token;
        let host = || Node::host("").join(&token).task("db", count_starts.clone());
        let _east = cluster.start("east", host()).await.unwrap();
        plane.apply(Workload::task("db").volume("data")).await.unwrap();
        assert_eq!(starts.recv().await, Some((cluster.id("east"), 1)));
        cluster.crash("east");
        let _hosts = (cluster.start("east", host()).await, cluster.start("west", host()).await);
        assert_eq!(starts.recv().await, Some((cluster.id("east"), 2)));

        plane.snapshot_volume("data", None).await.unwrap();
        assert_eq!(starts.recv().await, Some((cluster.id("east"), 3)));
        plane.move_volumes(["data"], "west").await.unwrap();
        assert_eq!(starts.recv().await, Some((cluster.id("west"), 4)));
        plane.stop("db").await.unwrap();
        plane.ready("db").await.unwrap();
        plane.restore_volume("data", None, None).await.unwrap();
        plane.start("db").await.unwrap();
        assert_eq!(starts.recv().await.unwrap().1, 3);
    })
    .unwrap();
}

#[test]
fn large_inputs_and_outputs_and_packages_travel_as_blobs() {
    const DOUBLE: JobType<Vec<u8>, Vec<u8>> = JobType::new("double").bytes_in().bytes_out();
    let dir = tempfile::tempdir().unwrap();
    std::fs::create_dir(dir.path().join("app")).unwrap();
    std::fs::write(dir.path().join("app/run"), "#!/bin/sh\n").unwrap();
    let executable = std::os::unix::fs::PermissionsExt::from_mode(0o755);
    std::fs::set_permissions(dir.path().join("app/run"), executable).unwrap();
    let package = Pack::new(dir.path().join("app")).entry("run").write(dir.path().join("app.pkg")).unwrap();
    Cluster::run_twice(1, async |cluster| {
        let boss = cluster.start("boss", Node::controller("").no_host()).await.unwrap();
        let plane = boss.plane();
        let host = Node::host("")
            .join(plane.invite().await.unwrap().token)
            .processes(moorline::Keeper::at("unused"));
        let _host =
            cluster.start("h0", host.handler(DOUBLE, async |_, input| Ok(input.repeat(2)))).await.unwrap();
        let input = Vec::from_iter((0..2_000_000).map(|n: u32| n as u8));
        assert!(plane.submit(DOUBLE.job(&input)).await.unwrap().result().await.unwrap() == input.repeat(2));
        assert_eq!(
            plane.apply(Workload::package("app", &package)).await.unwrap().ready().await.unwrap().ready,
            1
        );
    })
    .unwrap();
}

#[test]
fn a_reader_on_a_follower_is_told_of_the_events_that_a_cut_or_a_new_leader_cost_it() {
    use futures::FutureExt;
    use moorline::Event;

    const MACHINES: [&str; 3] = ["a", "b", "c"];
    let gaps = Cluster::run(1, async |cluster| {
        let secret = "5f0c9e1b7a3d48e2916cb04fa7d25e83c1b96f047e2a8d53b0c4719fe6a32d85";
        let mut nodes = Vec::new();
        for name in MACHINES {
            let member = Node::member("").members(MACHINES).cluster_secret(secret);
            nodes.push(cluster.start(name, member).await.unwrap());
        }
        let apply = async |on: usize, name: &str| {
            nodes[on].plane().apply(Workload::task(name)).await.unwrap();
            tokio::time::sleep(secs(15)).await;
        };
        apply(0, "first").await;
        let controllers = nodes[0].plane().controllers().await.unwrap();
        let leads = |node: &Node| controllers.iter().any(|one| one.leader && one.id == node.id());
        let leader = nodes.iter().position(leads).unwrap();
        let follower = (leader + 1) % 3;
        let mut events = nodes[follower].plane().events();
        let mut has_gap = || {
            let arrived = Vec::from_iter(std::iter::from_fn(|| events.next().now_or_never().flatten()));
            assert!(!arrived.is_empty());
            arrived.iter().any(|event| matches!(event, Event::Missed { .. }))
        };

        apply(leader, "heard").await;
        let when_calm = has_gap();
        cluster.isolate(MACHINES[follower]);
        apply(leader, "unheard").await;
        cluster.heal();
        tokio::time::sleep(secs(15)).await;
        apply(leader, "heard-again").await;
        let after_a_cut = has_gap();
        cluster.crash(MACHINES[leader]);
        apply(follower, "under-another").await;
        [when_calm, after_a_cut, has_gap()]
    });
    assert_eq!(gaps, Ok([false, true, true]));
}
