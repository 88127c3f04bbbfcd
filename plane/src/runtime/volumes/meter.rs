//! How a thread that works on a volume tells of its progress, and hears that it is to stop.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

#[derive(Default)]
pub(super) struct Meter {
    bytes: AtomicU64,
    cancelled: AtomicBool,
}

impl Meter {
    /// Fails once the work has been cancelled.
    pub fn add(&self, bytes: u64) -> io::Result<()> {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        if self.cancelled.load(Ordering::Relaxed) {
            Err(io::Error::other("it was called off"))
        } else {
            Ok(())
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }
}
