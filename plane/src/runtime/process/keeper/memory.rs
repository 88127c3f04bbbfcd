//! Watches a run's memory against its limit.

use std::thread::JoinHandle;

use rustix::process::getpid;

use super::tree;

pub(super) struct MemoryWatch {
    pub limit: u64,
    /// The exact figure takes each process's memory lock, which one that waits for a stalled disk may hold.
    exact: Option<JoinHandle<u64>>,
}

/// The sum of one field, in kibibytes, of one file of each descendant. In bytes.
fn total(file: &str, field: &str) -> u64 {
    let kib = |text: String| {
        text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    tree::descendants(&[getpid()]).into_iter().filter_map(|pid| kib(tree::read(pid, file))).sum::<u64>()
        * 1024
}

impl MemoryWatch {
    pub fn new(limit: u64) -> Self {
        Self { limit, exact: None }
    }

    /// Whether a figure is on its way.
    pub fn is_measuring(&self) -> bool {
        self.exact.is_some()
    }

    /// The first figure is cheap and counts shared pages once per process; the second divides them.
    pub fn is_exceeded(&mut self) -> bool {
        if let Some(exact) = self.exact.take_if(|exact| exact.is_finished()) {
            return exact.join().is_ok_and(|used| used > self.limit);
        }
        if self.exact.is_none() && total("status", "VmRSS:") > self.limit {
            self.exact = std::thread::Builder::new().spawn(|| total("smaps_rollup", "Pss:")).ok();
            // If no thread could be started for an exact measurement, the estimate has to do.
            return self.exact.is_none();
        }
        false
    }
}
