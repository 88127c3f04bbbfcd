//! The library as a guest in an application's process: its results, its log lines, and a subscriber that blocks.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use moorline::{Context, Job, JobState, JobType, Node, Workload};
use moorline_tests::{PATIENCE, eventually};
use tokio::sync::mpsc;
use tracing::instrument::WithSubscriber;

use crate::support::*;

/// A runtime all of whose threads log to this writer.
fn logging_to<W: std::io::Write>(
    level: tracing::Level,
    writer: impl Fn() -> W + Send + Sync + 'static,
) -> (tokio::runtime::Runtime, tracing::Dispatch) {
    let dispatch =
        tracing::Dispatch::new(tracing_subscriber::fmt().with_max_level(level).with_writer(writer).finish());
    let shared = dispatch.clone();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime
        .worker_threads(3)
        .enable_all()
        .on_thread_start(move || std::mem::forget(tracing::dispatcher::set_default(&shared)));
    (runtime.build().unwrap(), dispatch)
}

struct Call<F>(F);

impl<F: FnMut(&str)> std::io::Write for Call<F> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn a_job_that_finishes_during_a_shutdown_is_delivered_and_one_that_gives_up_is_not() {
    const LARGE: JobType<(), String> = JobType::new("large");
    let fleet = fleet();
    let node =
        Node::controller(fleet.path("controller")).listen("127.0.0.1:0").no_host().start().await.unwrap();
    let (plane, (tell, mut began)) = (node.plane(), mpsc::unbounded_channel());
    let handler = move |ctx: Context, ()| {
        tell.send(()).unwrap();
        async move {
            ctx.stopped().await;
            Ok("x".repeat(3 << 20))
        }
    };
    let host = Node::host(fleet.path("host")).join(plane.invite().await.unwrap().token).concurrency(2);
    let host = host.handler(LARGE, handler).task("waits", |ctx| ctx.stopped()).start().await.unwrap();
    let (finishes, gives_up) = (
        plane.submit(LARGE.job(&())).await.unwrap(),
        plane.submit(Job::from(Workload::task("waits"))).await.unwrap(),
    );
    began.recv().await.unwrap();
    eventually("the task", async || {
        (gives_up.info().await.unwrap().state == JobState::Running).then_some(())
    })
    .await;

    host.shutdown().await.unwrap();
    let info = finishes.info().await.unwrap();
    assert_eq!((info.state, info.attempts), (JobState::Succeeded, 1));
    assert_eq!(finishes.result().await.unwrap().len(), 3 << 20);
    assert_eq!(gives_up.info().await.unwrap().state, JobState::Queued);
}

#[tokio::test]
async fn floats_come_back_as_they_were_and_a_result_that_json_cannot_hold_fails_its_job() {
    const ROOTS: JobType<Vec<f64>, Vec<Option<f64>>> = JobType::new("roots");
    let fleet = fleet();
    let roots =
        |numbers: Vec<f64>| Vec::from_iter(numbers.into_iter().map(|number| Some(number.sqrt() / 7.0)));
    let node = Node::controller(fleet.path("node"))
        .handler(ROOTS, move |_, numbers| async move { Ok(roots(numbers)) });
    let node = node.start().await.unwrap();
    let run = async |numbers: &Vec<f64>| node.plane().submit(ROOTS.job(numbers)).await?.result().await;

    let numbers = Vec::from_iter((0..200).map(|number| f64::from(number) / 3.0));
    assert_eq!(run(&numbers).await.unwrap(), roots(numbers));
    assert_has(run(&vec![-1.0]).await.unwrap_err().message(), &["its result cannot be written", "NaN"]);
    assert_has(run(&vec![f64::INFINITY]).await.unwrap_err().message(), &["the input", "inf"]);
}

#[test]
fn healthy_nodes_warn_of_nothing() {
    let (fleet, lines) = (fleet(), Arc::new(Mutex::new(String::new())));
    let written = lines.clone();
    let (runtime, dispatch) = logging_to(tracing::Level::WARN, move || {
        let written = written.clone();
        Call(move |line: &str| written.lock().unwrap().push_str(line))
    });
    let life = async {
        let first = || Node::controller(fleet.path("first")).listen("127.0.0.1:0");
        first().start().await.unwrap().shutdown().await.unwrap();
        let first = first().start().await.unwrap();
        let (plane, mut others) = (first.plane(), Vec::new());
        for name in ["second", "third"] {
            let token = plane.invite().tier(moorline::Tier::Pinned).await.unwrap().token;
            let other = Node::host(fleet.path(name))
                .name(name)
                .listen("127.0.0.1:0")
                .bootstrap(&first.listen_addrs()[0]);
            others.push(other.join(token).start().await.unwrap());
            eventually("a new member", async || plane.add_controller(name).await.ok()).await;
        }
        // Past Kademlia's first bootstrap, and its lookups.
        tokio::time::sleep(seconds(4.0)).await;
        for node in others.into_iter().chain([first]) {
            node.shutdown().await.unwrap();
        }
    };
    runtime.block_on(life.with_subscriber(dispatch));
    assert_eq!(*lines.lock().unwrap(), "");
}

#[test]
fn an_exclusive_task_ends_with_its_lease_while_the_subscriber_blocks_its_node() {
    let (fleet, blocking, steps) = (fleet(), Arc::new(AtomicBool::new(false)), Arc::new(AtomicU32::new(0)));
    let blocks = blocking.clone();
    let (runtime, _) = logging_to(tracing::Level::TRACE, move || {
        let blocks = blocks.clone();
        Call(move |line: &str| {
            let began = std::time::Instant::now();
            while line.contains("moorline_kernel")
                && blocks.load(Ordering::Relaxed)
                && began.elapsed() < PATIENCE
            {
                std::thread::sleep(seconds(0.01));
            }
        })
    });
    let counted = steps.clone();
    let deaf = move |_| {
        let steps = counted.clone();
        async move {
            while steps.fetch_add(1, Ordering::Relaxed) < u32::MAX {
                tokio::task::yield_now().await;
            }
        }
    };
    let _node = runtime.block_on(async {
        let node = Node::controller(fleet.path("node")).task("deaf", deaf).start().await.unwrap();
        node.plane()
            .apply(Workload::task("deaf").exclusive().lease(seconds(2.0)))
            .await
            .unwrap()
            .ready()
            .await
            .unwrap();
        node
    });
    blocking.store(true, Ordering::Relaxed);
    std::thread::sleep(seconds(3.0));
    let at_the_end = steps.load(Ordering::Relaxed);
    moorline_tests::throughout(seconds(1.0), || assert_eq!(steps.load(Ordering::Relaxed), at_the_end));
    blocking.store(false, Ordering::Relaxed);
}
