//! How fast the simulator runs, and how large a cluster it holds.

use std::time::{Duration, Instant};

use moorline::{Workload, WorkloadState};
use moorline_sim::{Campaign, Scenario, Setup, Sim};

const HOSTS: usize = 10_000;

fn speed(label: &str, generate: fn(u64) -> Scenario) {
    let summary = Campaign::new(0..500).scenarios(generate).threads(1).run(|_| {});
    assert!(summary.failures.is_empty(), "{:?}", summary.failures);
    let (simulated, real) = (summary.virtual_seconds, summary.wall_seconds);
    println!(
        "{label}: {simulated:.0} virtual s in {real:.1} s on one core, {:.0} times real time",
        simulated / real
    );
}

fn scale() {
    let (mut sim, began) = (Sim::new(Setup::new(1).hosts(HOSTS)), Instant::now());
    assert_eq!(sim.trust_all().unwrap().failed, []);
    sim.apply(Workload::process("web", ["web"]).replicas(2 * HOSTS as u32)).unwrap();
    while sim.workloads().unwrap()[0].state != WorkloadState::Ready {
        sim.run_for(Duration::from_millis(100)).unwrap();
    }
    assert_eq!(sim.running().len(), 2 * HOSTS);
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
    println!(
        "{HOSTS} hosts and {} instances: converged after {:.1} virtual s, in {:.1} s, with a peak of {}",
        2 * HOSTS,
        sim.now().as_secs_f64(),
        began.elapsed().as_secs_f64(),
        peak.map_or("unknown memory".into(), |kib: u64| format!("{} MiB", kib >> 10)),
    );
}

fn main() {
    speed("1 controller and 4 hosts", |seed| Scenario::generate_for(Setup::new(seed).hosts(4)));
    speed("3 controllers and 2 hosts", |seed| {
        Scenario::generate_for(Setup::new(seed).controllers(3).hosts(2))
    });
    scale();
}
