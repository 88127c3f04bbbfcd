//! A trace through a real controller on disk, with a Seed for each node. A share of a GPU counts as a whole
//! one, as it does for Kubernetes. The last line is JSON.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use moorline::{BoxError, Context, Error, Node, Runtime, Seed, Tier, Workload};
use moorline_sim::{Trace, TraceRow};

/// Workloads in one call.
const BATCH: usize = 256;
/// It is over when nothing has started for this long.
const QUIET: Duration = Duration::from_secs(2);

/// Counts the starts, and notes the last.
#[derive(Clone)]
struct Idle(Arc<Mutex<(usize, Instant)>>);

impl Runtime for Idle {
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        self.0.lock().map(|mut starts| *starts = (starts.0 + 1, Instant::now())).unwrap();
        ctx.stopped().await;
        Ok(())
    }
}

fn seed(node: TraceRow, idle: &Idle) -> Seed {
    let capacity = format!("cpu={},memory={}B", node.cpu_millis as f64 / 1000.0, node.memory);
    let seed = Seed::new(&node.name, Tier::Paired).runtime("idle", idle.clone()).capacity(&capacity);
    if node.gpus == 0 { seed } else { seed.gpu(&format!("model={},count={}", node.models[0], node.gpus)) }
}

fn workload(task: &TraceRow) -> Workload {
    Workload::custom(&task.name, "idle")
        .cpu(task.cpu_millis as f64 / 1000.0)
        .memory(task.memory)
        .gpu(task.gpus.into())
}

fn peak_mib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")).unwrap();
    kib.parse::<f64>().unwrap() / 1024.0
}

/// On one thread, like the `moorline` command.
#[tokio::main(flavor = "current_thread")]
pub async fn run(Trace { nodes, tasks, .. }: Trace) -> Result<(), Error> {
    let (dir, idle) = (tempfile::tempdir().unwrap(), Idle(Arc::new(Mutex::new((0, Instant::now())))));
    let builder = nodes
        .into_iter()
        .fold(Node::controller(&dir).no_host(), |builder, node| builder.seed(seed(node, &idle)));
    let node = builder.start().await?;
    let (plane, idle_mib, began) = (node.plane(), peak_mib(), Instant::now());
    for batch in tasks.chunks(BATCH) {
        plane.apply_all(batch.iter().map(workload)).await?;
    }
    while idle.0.lock().unwrap().1.max(began).elapsed() < QUIET {
        tokio::time::sleep(QUIET / 10).await;
    }
    let ((started, last), peak_mib) = (*idle.0.lock().unwrap(), peak_mib());
    let placed: u32 = plane.nodes().await?.iter().map(|node| node.instances).sum();
    assert_eq!(placed as usize, started);
    let seconds = (last - began).as_secs_f64();
    let figures = serde_json::json!({
        "tasks": tasks.len(),
        "placed": placed,
        "seconds": seconds,
        "placed_per_second": f64::from(placed) / seconds,
        "idle_mib": idle_mib,
        "peak_mib": peak_mib,
    });
    println!("{figures}");
    node.stop_all().await
}
