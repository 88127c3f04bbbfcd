//! What `standard` isolation adds to a start and to an instance's memory, beside `none` on the same node.

use std::time::{Duration, SystemTime};

use moorline::{Isolation, Job, Plane, Workload};
use moorline_tests::{Fleet, Member};

const STARTS: usize = 300;
const INSTANCES: u32 = 50;
const LEVELS: [Isolation; 2] = [Isolation::None, Isolation::Standard];

/// From submitting a command until it has read the clock, and until its result, which counts the walls' removal too.
async fn start(plane: &Plane, level: Isolation) -> [Duration; 2] {
    let job = Job::command(["sh", "-c", "exec date +%s%N >$MOORLINE_OUTPUT"]);
    let began = SystemTime::now();
    let job = plane.submit(job.named(&level.to_string()).isolation(level)).await.unwrap();
    job.wait().await.unwrap();
    let whole = began.elapsed().unwrap();
    let mut output = Vec::new();
    job.write_output(&mut output).await.unwrap();
    let nanos = str::from_utf8(&output).unwrap().trim().parse().unwrap();
    let ran = SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos);
    [ran.duration_since(began).unwrap(), whole]
}

/// In KiB: the proportional share of every process but the node, with its page tables.
fn memory(node: &Member) -> u64 {
    let kib = |text: Option<&str>| {
        text.and_then(|text| text.split_whitespace().next()?.parse().ok()).unwrap_or(0u64)
    };
    let of = |process: moorline_tests::Process| {
        let rollup = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", process.0)).unwrap_or_default();
        kib(rollup.lines().find_map(|line| line.strip_prefix("Pss:")))
            + kib(process.status("VmPTE").as_deref())
    };
    node.processes().into_iter().filter(|process| *process != node.process()).map(of).sum()
}

#[tokio::main]
async fn main() {
    let fleet = Fleet::new(env!("CARGO_BIN_EXE_moorline-under-test"));
    let node = fleet.up("solo", "");
    let plane = Plane::attach(&node.dir).await.unwrap();
    println!("layers: {}", plane.this_node().await.unwrap().isolation.unwrap().layers);

    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..STARTS {
        for (level, times) in LEVELS.into_iter().zip(&mut times) {
            times.push(start(&plane, level).await);
        }
    }
    for (part, until) in ["it runs", "its result"].into_iter().enumerate() {
        let [bare, confined] = times.each_mut().map(|times| {
            times.select_nth_unstable_by_key(STARTS / 2, |time| time[part]).1[part].as_secs_f64() * 1e3
        });
        println!(
            "a job until {until}, median of {STARTS}: {bare:.2} ms, and {confined:.2} ms confined ({:.2} times)",
            confined / bare
        );
    }

    let mut sizes = Vec::new();
    for level in LEVELS {
        let idle = Workload::process("idle", ["sleep", "600"]).isolation(level).replicas(INSTANCES);
        plane.apply(idle).await.unwrap().ready().await.unwrap();
        sizes.push(memory(&node) as f64 / f64::from(INSTANCES));
        node.json("unload idle --wait");
    }
    println!(
        "an instance of {INSTANCES}: {:.0} KiB, and {:.0} KiB confined ({:.2} times)",
        sizes[0],
        sizes[1],
        sizes[1] / sizes[0]
    );
}
