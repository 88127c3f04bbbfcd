//! The lease of an exclusive instance that runs inside the node's process.
//!
//! The kernel stops the instance when its lease ends, but the kernel's thread can be held up, by the application's
//! own log subscriber for one. So the instance is held to the same deadline here, as a keeper holds a process.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use moorline_kernel::port::LeaseEnd;
use parking_lot::Mutex;

use crate::kernel_io::Clock;

/// tokio's timers stand still while the machine sleeps, so they are never trusted for longer than this.
const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Lease {
    end: Arc<Mutex<LeaseEnd>>,
    clock: Clock,
}

impl Lease {
    pub fn new(end: LeaseEnd, clock: Clock) -> Self {
        Self { end: Arc::new(Mutex::new(end)), clock }
    }

    /// A renewal that comes after the deadline revives nothing.
    pub fn renew(&self, new: LeaseEnd) {
        let mut end = self.end.lock();
        if (self.clock)().mono < end.stop_at {
            *end = new.max(*end);
        }
    }

    /// Completes when the instance is to stop, with the time that it has for that.
    pub async fn lapse(&self) -> Duration {
        loop {
            let now = (self.clock)().mono;
            let end = *self.end.lock();
            if end.stop_at <= now {
                return end.kill_at - now;
            }
            tokio::time::sleep(LOOK_EVERY.min(end.stop_at - now)).await;
        }
    }

    pub fn is_over(&self) -> bool {
        self.end.lock().kill_at <= (self.clock)().mono
    }

    /// The work is never polled after the lease is over, even if it is woken before its supervisor is.
    pub async fn bound<F: Future>(self, work: F) -> F::Output {
        let mut work = pin!(work);
        std::future::poll_fn(|cx| if self.is_over() { Poll::Pending } else { work.as_mut().poll(cx) }).await
    }
}
