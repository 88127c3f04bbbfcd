//! The processor time, the memory and the threads of a run's processes, by `/proc`.

use std::time::Duration;

use moorline_kernel::model::Consumption;
use rustix::process::{Pid, getpid};

use super::findings::{Breach, Shared};
use crate::runtime::process::keeper::tree;
use crate::sys::machine::monotonic;

/// How often a run is measured against a limit that it names, and how often otherwise.
const CLOSELY: Duration = Duration::from_millis(100);
const LOOSELY: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Reading {
    /// Of the processes that live, and of those that they have waited for.
    cpu: Duration,
    threads: u64,
    /// Pages that processes share count once for each.
    memory: u64,
}

pub(super) fn watch(shared: &Shared) {
    let Shared { bounds, init, .. } = shared;
    // A cgroup needs no help, but for a fork bomb, which it would hold at the limit for ever.
    let measured = |limit: Option<u64>| limit.filter(|_| bounds.cgroup.is_none());
    let memory_limit = measured(bounds.memory);
    let cpu_limit = measured(bounds.limits.cpu_millis);
    let closely = memory_limit.or(cpu_limit).or(bounds.limits.pids).is_some();
    let mut before = (monotonic(), Duration::ZERO);
    let mut reported = before;
    let mut total = Duration::ZERO;
    let mut memory = 0;
    let mut exact_at = before.0;
    // The time that it has used beyond its share.
    let mut debt = Duration::ZERO;
    loop {
        let mut processes = tree::descendants(&[getpid()]);
        processes.retain(|pid| Some(*pid) != *init);
        let reading = read(&processes);
        let now = monotonic();
        let used = reading.cpu.saturating_sub(before.1);
        total += used;
        if let Some(millis) = cpu_limit {
            let cores = millis as f64 / 1000.0;
            debt = (debt + used).saturating_sub((now - before.0).mul_f64(cores));
            if !debt.is_zero() {
                shared.alert(|found| found.throttled_until = Some(now + debt.div_f64(cores)));
            }
        }
        before = (now, reading.cpu);
        if now - reported.0 >= LOOSELY || shared.findings.lock().consumption.is_none() {
            let cores = (total - reported.1).as_secs_f64() / (now - reported.0).max(LOOSELY).as_secs_f64();
            let cpu_millis = (cores * 1000.0) as u64;
            if processes.len() == 1 {
                memory = reading.memory;
            } else if exact_at <= now {
                // That walks the pages of every process, and so gets a hundredth of the time at most.
                memory = exact_memory(&processes);
                exact_at = now + (monotonic() - now) * 100;
            }
            shared.findings.lock().consumption =
                Some(Consumption { cpu_ms: total.as_millis() as u64, cpu_millis, memory });
            reported = (now, total);
        }

        let was_refused =
            || bounds.cgroup.as_ref().is_some_and(|group| super::cgroup::refused_a_fork(group.as_ref()));
        let too_many = bounds.pids().filter(|limit| reading.threads > *limit || was_refused());
        let too_large =
            memory_limit.filter(|limit| reading.memory > *limit && exact_memory(&processes) > *limit);
        if let Some(breach) = too_many.map(Breach::Pids).or(too_large.map(Breach::Memory)) {
            return shared.alert(|found| found.breach = Some(breach));
        }
        std::thread::sleep(if closely { CLOSELY } else { LOOSELY });
    }
}

fn read(processes: &[Pid]) -> Reading {
    let mut reading = Reading::default();
    for pid in processes {
        let stat = tree::stat(*pid);
        let number = |at: usize| stat.get(at).and_then(|field| field.parse::<u64>().ok()).unwrap_or(0);
        // Linux reports a hundred ticks a second on every architecture that Rust supports.
        reading.cpu += Duration::from_millis(10 * (11..=14).map(number).sum::<u64>());
        reading.threads += number(17);
        reading.memory += own_memory(*pid);
    }
    reading
}

/// Mapped files are left out: the kernel takes those pages back when it needs them.
fn own_memory(pid: Pid) -> u64 {
    bytes(&tree::read(pid, "status"), ["RssAnon:", "RssShmem:"]).unwrap_or(0)
}

/// Shared pages are divided among their processes, where the kernel will tell.
fn exact_memory(processes: &[Pid]) -> u64 {
    let share = |pid| bytes(&tree::read(pid, "smaps_rollup"), ["Pss_Anon:", "Pss_Shmem:"]);
    processes.iter().map(|pid| share(*pid).unwrap_or_else(|| own_memory(*pid))).sum()
}

/// The sum of these fields, which are in kibibytes.
fn bytes(text: &str, fields: [&str; 2]) -> Option<u64> {
    let kib = |field| {
        text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    Some(fields.into_iter().map(kib).sum::<Option<u64>>()? * 1024)
}
