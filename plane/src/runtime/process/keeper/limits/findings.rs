//! What the watching threads have found, and how they tell the keeper's main thread.

use std::io::Write;
use std::os::unix::net::UnixStream;

use moorline_kernel::base::{Instant, units};
use moorline_kernel::model::Consumption;
use parking_lot::Mutex;
use rustix::process::Pid;

use crate::runtime::process::keeper::launch_spec::Bounds;

pub(super) struct Shared {
    pub bounds: Bounds,
    /// The first process of the run's namespace, which is Moorline's own.
    pub init: Option<Pid>,
    pub findings: Mutex<Findings>,
    pub wake: UnixStream,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Findings {
    pub breach: Option<Breach>,
    /// It has had more than its share of the processors, and is to hold still until then.
    pub throttled_until: Option<Instant>,
    pub consumption: Option<Consumption>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Breach {
    Memory(u64),
    Pids(u64),
    Disk(u64),
    /// With the bytes that it holds.
    FullDisk(u64),
}

impl Shared {
    /// For what the main thread has to act on.
    pub fn alert(&self, change: impl FnOnce(&mut Findings)) {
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
