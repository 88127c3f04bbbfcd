//! Keeps a run within its limits, and measures what it uses.
//!
//! Asking about a process or a directory can block on a stalled disk, so each is done on a thread of its own. The keeper's
//! main thread only reads what they have found.

pub(crate) mod cgroup;
mod disk;
mod processes;

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::base::{Instant, units};
use moorline_kernel::model::Consumption;
use parking_lot::Mutex;
use rustix::process::Pid;

use super::launch_spec::Bounds;

/// A run that ends sooner than this needs no threads.
const FIRST_LOOK: Duration = Duration::from_millis(50);

pub(super) struct Watch {
    shared: Arc<Shared>,
    /// The threads that have yet to be started.
    unstarted: Vec<fn(&Shared)>,
    start_at: Instant,
}

struct Shared {
    bounds: Bounds,
    /// The first process of the run's namespace, which is Moorline's own.
    init: Option<Pid>,
    findings: Mutex<Findings>,
    wake: UnixStream,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Findings {
    pub breach: Option<Breach>,
    /// It has had more than its share of the processors, and is to hold still until then.
    pub throttled_until: Option<Instant>,
    pub consumption: Option<Consumption>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Breach {
    Memory(u64),
    Pids(u64),
    Disk(u64),
    /// With the bytes that it holds.
    FullDisk(u64),
}

impl Watch {
    pub fn new(bounds: Bounds, init: Option<Pid>, wake: UnixStream, now: Instant) -> Self {
        let mut unstarted: Vec<fn(&Shared)> = vec![processes::watch];
        if bounds.limits.disk.is_some() || bounds.default_pids.is_some() {
            unstarted.push(disk::watch);
        }
        let shared = Arc::new(Shared { bounds, init, findings: Mutex::default(), wake });
        Self { shared, unstarted, start_at: now + FIRST_LOOK }
    }

    /// Returns when to call this again.
    pub fn poll(&mut self, now: Instant) -> Option<Instant> {
        if self.start_at <= now {
            self.start_at = now + FIRST_LOOK;
            self.unstarted.retain(|&watch| {
                let shared = self.shared.clone();
                std::thread::Builder::new().stack_size(128 << 10).spawn(move || watch(&shared)).is_err()
            });
        }
        (!self.unstarted.is_empty()).then_some(self.start_at)
    }

    pub fn findings(&self) -> Findings {
        *self.shared.findings.lock()
    }
}

impl Shared {
    /// For what the main thread has to act on.
    fn alert(&self, change: impl FnOnce(&mut Findings)) {
        change(&mut self.findings.lock());
        let _ = (&self.wake).write(&[0]);
    }
}

impl Breach {
    pub fn reason(self) -> String {
        match self {
            Self::Memory(limit) => format!("it passed its memory limit of {}", units::size(limit)),
            Self::Pids(limit) => {
                format!("it passed its limit of {limit} processes and threads; see `limits.pids`")
            }
            Self::Disk(limit) => format!("it passed its disk limit of {}", units::size(limit)),
            Self::FullDisk(held) => format!(
                "it was filling the host's disk, with {} in its home, /tmp and cache; `limits.disk` allows more",
                units::size(held)
            ),
        }
    }
}
