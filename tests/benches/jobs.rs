//! Empty, durable jobs over three hosts that are processes of their own, against the disk's own rate of commits.

use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use moorline::{JobType, Node, Plane};
use moorline_tests::{Process, eventually};

const EMPTY: JobType<(), ()> = JobType::new("empty");
const HOSTS: [&str; 3] = ["a", "b", "c"];
const JOBS: usize = 50_000;
const ROUNDS: usize = 5;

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

/// For each job, while at least `depth` are queued: seconds, and seconds of the controller's processor time.
async fn under(depth: usize, dir: &Path) -> [f64; 2] {
    let cluster = cluster(&dir.join(depth.to_string())).await;
    let (plane, me) = (cluster.0.plane(), Process(std::process::id()));
    for host in HOSTS {
        plane.disable(host).await.unwrap();
    }
    let mut marks = Vec::new();
    for _ in 0..(depth + JOBS) / 10_000 {
        marks.extend(plane.submit_all((0..10_000).map(|_| EMPTY.job(&()))).await.unwrap().pop());
    }
    // The rows follow the log to the disk at leisure, which is no part of running a job.
    tokio::time::sleep(Duration::from_secs(10)).await;
    let (began, spent) = (Instant::now(), me.cpu_time());
    for host in HOSTS {
        plane.enable(host).await.unwrap();
    }
    marks[JOBS / 10_000 - 1].wait().await.unwrap();
    let costs = [began.elapsed(), me.cpu_time() - spent].map(|time| time.as_secs_f64() / JOBS as f64);
    println!(
        "with {depth} queued: {:.0} µs a job, {:.0} µs of them on the controller, which has {}",
        costs[0] * 1e6,
        costs[1] * 1e6,
        me.status("VmRSS").unwrap()
    );
    stop(cluster).await;
    costs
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

    let (few, many) = (under(100_000, dir.path()).await, under(1_000_000, dir.path()).await);
    println!(
        "ten times the queue costs {:.2} of the time, and {:.2} of the controller's",
        many[0] / few[0],
        many[1] / few[1]
    );
}
