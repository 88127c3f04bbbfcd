//! The index against a plain scan, and how its cost grows with the hosts and the instances.

use std::time::Instant;

use moorline_kernel::placement::Spread;
use moorline_sim::{Trace, TraceRow};

const RUNS: usize = 5;

fn median(mut measure: impl FnMut() -> f64) -> f64 {
    let mut figures: Vec<_> = (0..RUNS).map(|_| measure()).collect();
    figures.sort_by(f64::total_cmp);
    figures[RUNS / 2]
}

/// Microseconds for each decision, after the first `skipped`.
fn cost(trace: &Trace, skipped: usize) -> f64 {
    median(|| {
        let (mut seen, mut span) = (0, (Instant::now(), Instant::now()));
        trace.pack_with(|engine, ask| {
            seen += 1;
            if seen == skipped + 1 {
                span.0 = Instant::now();
            } else if seen == trace.tasks.len() {
                span.1 = Instant::now();
            }
            engine.choose(ask, &mut Spread::default()).ok()
        });
        (span.1 - span.0).as_secs_f64() * 1e6 / (trace.tasks.len() - skipped - 1) as f64
    })
}

/// The same mix of nodes and tasks, and as many tasks for each node. If they `differ`, each node's CPU and
/// memory are multiplied by factors of its own, from 0.5 to 1.5.
fn scaled(trace: &Trace, hosts: usize, differ: bool) -> Trace {
    let node = |n: usize| {
        let row = trace.nodes[n * trace.nodes.len() / hosts].clone();
        let vary = |amount: u64, prime: usize| match differ {
            true => (amount as f64 * (0.5 + (n * prime % hosts) as f64 / hosts as f64)) as u64,
            false => amount,
        };
        TraceRow { cpu_millis: vary(row.cpu_millis, 7919), memory: vary(row.memory, 3571), ..row }
    };
    let tasks = trace.tasks.iter().cycle().take(trace.tasks.len() * hosts / trace.nodes.len());
    let mut scaled = Trace::default();
    (scaled.nodes, scaled.tasks) = ((0..hosts).map(node).collect(), tasks.cloned().collect());
    scaled
}

pub fn run(trace: &Trace) {
    let scan = || trace.pack_with(|engine, ask| engine.scan(ask, &mut Spread::default()));
    assert_eq!(trace.pack().places, scan().places);
    let (indexed, plain) =
        (median(|| trace.pack().decisions_per_second), median(|| scan().decisions_per_second));
    println!("decisions a second: index {indexed:.0}, scan {plain:.0}, {:.1} times as many", indexed / plain);

    for (differ, hosts) in [(false, "as in the trace"), (true, "that all differ")] {
        let (small, mut large) = (scaled(trace, 1000, differ), scaled(trace, 10_000, differ));
        let (few, many) = (cost(&small, 0), cost(&large, 0));
        println!("hosts {hosts}: 1,000 {few:.1} us, 10,000 {many:.1} us, {:.2} times as much", many / few);
        large.tasks.truncate(small.tasks.len());
        let early = cost(&large, 0);
        println!("  10,000 with only the tasks of 1,000: {early:.1} us, {:.2} times as much", early / few);
    }

    let (mut crowded, idle) = (trace.clone(), 100 * trace.nodes.len());
    crowded.tasks.splice(0..0, vec![TraceRow::default(); idle]);
    let (bare, full) = (cost(trace, 0), cost(&crowded, idle));
    println!(
        "after {idle} instances that reserve nothing: {full:.1} us against {bare:.1} us, {:.2} times",
        full / bare
    );
}
