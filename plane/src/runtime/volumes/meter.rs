//! How a thread that works on a volume tells of its progress, and hears that it is to stop.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use moorline_kernel::base::Instant;
use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub(super) struct Meter {
    bytes: AtomicU64,
    orders: Mutex<Orders>,
    ordered: Condvar,
}

#[derive(Default)]
struct Orders {
    cancelled: bool,
    /// The volume holds still until then.
    capture: Option<Instant>,
}

impl Orders {
    fn check(&self) -> io::Result<()> {
        if self.cancelled { Err(io::Error::other("it was called off")) } else { Ok(()) }
    }
}

impl Meter {
    pub fn add(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Fails once the work has been cancelled.
    pub fn check(&self) -> io::Result<()> {
        self.orders.lock().check()
    }

    pub fn cancel(&self) {
        self.orders.lock().cancelled = true;
        self.ordered.notify_all();
    }

    pub fn sleep(&self, time: Duration) -> io::Result<()> {
        let mut orders = self.orders.lock();
        self.ordered.wait_while_for(&mut orders, |orders| !orders.cancelled, time);
        orders.check()
    }

    pub fn capture(&self, until: Instant) {
        self.orders.lock().capture = Some(until);
        self.ordered.notify_all();
    }

    /// Has `ask` tell the kernel, and waits until the volume holds still. Returns until when it does.
    pub fn await_capture(&self, ask: impl FnOnce()) -> io::Result<Instant> {
        let mut orders = self.orders.lock();
        orders.capture = None;
        ask();
        self.ordered.wait_while(&mut orders, |orders| !orders.cancelled && orders.capture.is_none());
        orders.check().map(|()| orders.capture.take().expect("it was waited for"))
    }
}
