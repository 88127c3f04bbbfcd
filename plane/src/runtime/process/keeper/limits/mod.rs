//! Keeps a run within its limits, and measures what it uses.
//!
//! Asking about a process or a directory can block on a stalled disk, so each is done on a thread of its own. The keeper's
//! main thread only reads what they have found.

pub(crate) mod cgroup;
mod disk;
mod findings;
mod processes;

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::base::Instant;
use parking_lot::Mutex;
use rustix::process::Pid;

pub(super) use self::findings::Breach;
use self::findings::{Findings, Shared};
use super::launch_spec::Bounds;

/// A run that ends sooner than this needs no threads.
const FIRST_LOOK: Duration = Duration::from_millis(50);

pub(super) struct Watch {
    shared: Arc<Shared>,
    /// The threads that have yet to be started.
    unstarted: Vec<fn(&Shared)>,
    start_at: Instant,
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
