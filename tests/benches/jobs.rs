//! Empty, durable jobs over three hosts that are processes of their own, against the disk's own rate of commits.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use moorline::{JobType, Node, Plane};
use moorline_tests::{Process, eventually};
use serde_json::json;

const EMPTY: JobType<(), ()> = JobType::new("empty");
const HOSTS: [&str; 3] = ["a", "b", "c"];
const JOBS: usize = 50_000;
const ROUNDS: usize = 5;
const DEPTHS: [usize; 2] = [100_000, 1_000_000];
const PAIRS: usize = 9;

fn median(mut all: Vec<f64>) -> f64 {
    all.sort_by(f64::total_cmp);
    all[all.len() / 2]
}

/// A second, one after another: of one row in the store's own database, and of a bare write that is synced.
fn commits(dir: &Path) -> [f64; 2] {
    let rate = |commit: &mut dyn FnMut(u64)| {
        let began = Instant::now();
        (0..1000).for_each(commit);
        1000.0 / began.elapsed().as_secs_f64()
    };
    let (database, mut file) = (
        redb::Database::create(dir.join("rate.redb")).unwrap(),
        std::fs::File::create(dir.join("rate")).unwrap(),
    );
    let rows = rate(&mut |number| {
        let transaction = database.begin_write().unwrap();
        transaction
            .open_table(redb::TableDefinition::<u64, u64>::new("rows"))
            .unwrap()
            .insert(number, number)
            .unwrap();
        transaction.commit().unwrap();
    });
    [rows, rate(&mut |_| file.write_all(&[0; 64]).and_then(|()| file.sync_data()).unwrap())]
}

async fn cluster(dir: &Path) -> (Node, Vec<Child>) {
    let node =
        Node::controller(dir.join("controller")).no_host().listen("127.0.0.1:0").start().await.unwrap();
    let (plane, mut hosts) = (node.plane(), Vec::new());
    for name in HOSTS {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .env("HOST_DIR", dir.join(name))
            .env("TOKEN", plane.invite().name(name).await.unwrap().token.as_str());
        hosts.push(command.stdin(Stdio::piped()).spawn().unwrap());
        eventually("the host", async || plane.node(name).await.ok().filter(|host| host.concurrency > 0))
            .await;
    }
    (node, hosts)
}

async fn stop((node, hosts): (Node, Vec<Child>)) {
    node.stop_all().await.unwrap();
    hosts.into_iter().for_each(|mut host| _ = host.wait());
}

/// From the first submission until every result has been read.
async fn in_batches(plane: &Plane) -> f64 {
    let (began, mut all) = (Instant::now(), Vec::new());
    for _ in 0..JOBS / 1000 {
        all.extend(plane.submit_all((0..1000).map(|_| EMPTY.job(&()))).await.unwrap());
    }
    for job in all {
        job.result().await.unwrap();
    }
    JOBS as f64 / began.elapsed().as_secs_f64()
}

/// 500 callers each submit a job, wait for it, and submit the next.
async fn one_by_one(plane: &Plane) -> f64 {
    let began = Instant::now();
    let caller = |plane: Plane| async move {
        for _ in 0..JOBS / 500 {
            plane.submit(EMPTY.job(&())).await.unwrap().result().await.unwrap();
        }
    };
    futures::future::try_join_all((0..500).map(|_| tokio::spawn(caller(plane.clone())))).await.unwrap();
    JOBS as f64 / began.elapsed().as_secs_f64()
}

/// Seconds from a submission to its result, after pauses that fall at every point between two heartbeats.
async fn idle(plane: &Plane) -> Vec<f64> {
    let mut times = Vec::new();
    for turn in 0..50 {
        tokio::time::sleep(Duration::from_millis(100 + turn * 37 % 200)).await;
        let began = Instant::now();
        plane.submit(EMPTY.job(&())).await.unwrap().result().await.unwrap();
        times.push(began.elapsed().as_secs_f64());
    }
    times
}

/// Keeps `depth` jobs queued, and runs a round on top of them for each line that it reads. It answers with the cost of a
/// job: seconds, and seconds of the controller's processor time.
async fn under(depth: usize, dir: &Path) {
    let cluster = cluster(dir).await;
    let (plane, me, mut marks) = (cluster.0.plane(), Process(std::process::id()), VecDeque::new());
    let finished = async || plane.queue().await.unwrap().finished;
    loop {
        for host in HOSTS {
            plane.disable(host).await.unwrap();
        }
        while marks.len() < (depth + JOBS) / 10_000 {
            marks.extend(plane.submit_all((0..10_000).map(|_| EMPTY.job(&()))).await.unwrap().pop());
        }
        // The rows follow the log to the disk at leisure, and those of a submission are no part of running a job.
        tokio::time::sleep(Duration::from_secs(3)).await;
        println!("ready");
        if tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await.unwrap().is_none() {
            return stop(cluster).await;
        }
        let (before, began, spent) = (finished().await, Instant::now(), me.cpu_time());
        for host in HOSTS {
            plane.enable(host).await.unwrap();
        }
        let last = marks.drain(..JOBS / 10_000).next_back().unwrap();
        last.wait().await.unwrap();
        let (times, count) = ([began.elapsed(), me.cpu_time() - spent], finished().await - before);
        println!("{}", json!(times.map(|time| time.as_secs_f64() / count as f64)));
    }
}

/// A process that runs [`under`], so that each depth has a heap of its own.
struct Deep(Child, Lines<BufReader<ChildStdout>>);

impl Deep {
    fn start(depth: usize, dir: &Path) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env("QUEUE_DEPTH", depth.to_string()).env("QUEUE_DIR", dir.join(depth.to_string()));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "ready");
        Self(child, lines)
    }

    fn round(&mut self) -> [f64; 2] {
        writeln!(self.0.stdin.as_ref().unwrap()).unwrap();
        let [costs, _ready] = [(); 2].map(|()| self.1.next().unwrap().unwrap());
        serde_json::from_str(&costs).unwrap()
    }
}

/// The two depths take turns, so that the machine's drift falls on both alike.
fn compare_depths(dir: &Path) {
    let mut queues = DEPTHS.map(|depth| Deep::start(depth, dir));
    let pairs = Vec::from_iter((0..PAIRS).map(|_| queues.each_mut().map(Deep::round)));
    for (side, Deep(mut child, _)) in queues.into_iter().enumerate() {
        let [time, cpu] =
            [0, 1].map(|cost| median(pairs.iter().map(|pair| pair[side][cost] * 1e6).collect()));
        let (depth, memory) = (DEPTHS[side], Process(child.id()).status("VmRSS").unwrap());
        println!(
            "with {depth} queued: {time:.0} µs a job, {cpu:.0} µs of them on the controller, which has {memory}"
        );
        assert!(child.wait().unwrap().success());
    }
    for (cost, name) in ["time", "controller's processor time"].into_iter().enumerate() {
        let mut ratios = Vec::from_iter(pairs.iter().map(|[few, many]| many[cost] / few[cost]));
        ratios.sort_by(f64::total_cmp);
        let [least, middle, most] = [0, PAIRS / 2, PAIRS - 1].map(|at| ratios[at]);
        println!(
            "ten times the queue costs {middle:.2} of the {name}, as a median; from {least:.2} to {most:.2}"
        );
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    if let (Ok(dir), Ok(token)) = (std::env::var("HOST_DIR"), std::env::var("TOKEN")) {
        let _node = Node::host(dir)
            .join(token)
            .concurrency(64)
            .handler(EMPTY, |_, ()| async { Ok(()) })
            .start()
            .await
            .unwrap();
        return drop(tokio::task::spawn_blocking(|| std::io::read_to_string(std::io::stdin())).await);
    }
    if let (Ok(depth), Ok(dir)) = (std::env::var("QUEUE_DEPTH"), std::env::var("QUEUE_DIR")) {
        return under(depth.parse().unwrap(), dir.as_ref()).await;
    }
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let cluster = cluster(dir.path()).await;
    let (plane, mut rounds) = (cluster.0.plane(), Vec::new());
    let times = idle(&plane).await;
    for _ in 0..ROUNDS {
        let [rows, syncs] = commits(dir.path());
        rounds.push([rows, syncs, in_batches(&plane).await, one_by_one(&plane).await]);
    }
    stop(cluster).await;
    let [rows, syncs, batched, single] =
        std::array::from_fn(|column| median(rounds.iter().map(|round| round[column]).collect()));
    println!("the disk: {rows:.0} single commits a second, and {syncs:.0} bare syncs");
    println!(
        "in batches of 1,000: {batched:.0} jobs a second, {:.1} times the commits and {:.1} times the syncs",
        batched / rows,
        batched / syncs
    );
    println!(
        "one by one, from 500 callers: {single:.0} jobs a second, {:.1} times and {:.1} times",
        single / rows,
        single / syncs
    );
    let worst = times.iter().copied().fold(0.0, f64::max);
    println!(
        "on an idle cluster, from submission to result: median {:.1} ms, worst of 50 {:.1} ms",
        median(times) * 1e3,
        worst * 1e3
    );
    compare_depths(dir.path());
}
