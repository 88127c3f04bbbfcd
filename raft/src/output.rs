//! What a replica gives back.

use std::collections::VecDeque;
use std::sync::Arc;

use moorline_kernel::port::{LogEvent, Members};
use parking_lot::Mutex;

use crate::disk::DiskRequest;

#[derive(Debug)]
pub enum Output {
    /// For the kernel.
    Event(LogEvent),
    /// For the kernel too, as [`LogEvent::Members`]. The entry at `index` made these the members.
    Members {
        index: u64,
        members: Members,
    },
    Disk(DiskRequest),
}

/// The one queue that a replica and its tasks share, so that outputs keep their order.
#[derive(Clone, Default)]
pub(crate) struct Outputs(Arc<Mutex<VecDeque<Output>>>);

impl Outputs {
    pub fn push(&self, output: Output) {
        self.0.lock().push_back(output);
    }

    pub fn tell(&self, event: LogEvent) {
        self.push(Output::Event(event));
    }

    pub fn pop(&self) -> Option<Output> {
        self.0.lock().pop_front()
    }
}
