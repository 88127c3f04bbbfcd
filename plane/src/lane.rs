//! Blocking work that the kernel can order in bursts of thousands.
//!
//! Tokio starts a thread for each blocking call that finds none idle, until its pool is full. That pool is the
//! application's, and the log writes through it. A trickle of later calls then keeps every one of those threads alive.

use std::collections::VecDeque;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// The threads that one lane takes at most.
const WIDTH: usize = 8;

/// Starts its work in order, on a few of the runtime's blocking threads. The kernel's limits bound what waits.
#[derive(Clone, Default)]
pub(crate) struct Lane(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

impl Lane {
    /// The work is done even if the node stops first.
    pub fn push(&self, work: impl FnOnce() + Send + 'static) {
        let mut queue = self.0.lock();
        queue.waiting.push_back(Box::new(work));
        if queue.threads < WIDTH {
            queue.threads += 1;
            drop(queue);
            let lane = self.clone();
            tokio::task::spawn_blocking(move || lane.drain());
        }
    }

    /// A panic in the work is passed on. Dropping the future calls off work that has not begun.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (done, outcome) = oneshot::channel();
        self.push(move || {
            if !done.is_closed() {
                let _ = done.send(catch_unwind(AssertUnwindSafe(work)));
            }
        });
        outcome.await.expect("a lane drops no work").unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn drain(&self) {
        while let Some(work) = self.next() {
            // A panic must not cost the lane a thread.
            let _ = catch_unwind(AssertUnwindSafe(work));
        }
    }

    /// A thread that finds nothing leaves under the same lock, so no work is left without one.
    fn next(&self) -> Option<Box<dyn FnOnce() + Send>> {
        let mut queue = self.0.lock();
        let work = queue.waiting.pop_front();
        queue.threads -= usize::from(work.is_none());
        work
    }
}

impl fmt::Debug for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lane").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::time::Duration;

    use futures::FutureExt;
    use parking_lot::RwLock;

    use super::*;
    use crate::ports::blocking;

    #[test]
    fn a_burst_leaves_the_pool_free_and_only_what_was_called_off_goes_undone() {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().max_blocking_threads(WIDTH + 1).build().unwrap();
        let (gate, done) = (Arc::new(RwLock::new(())), Arc::new(AtomicUsize::new(0)));
        let work = |amount| {
            let (gate, done) = (gate.clone(), done.clone());
            move || {
                drop(gate.read());
                done.fetch_add(amount, Ordering::Relaxed);
            }
        };
        let closed = gate.write();
        runtime.block_on(async {
            let lane = Lane::default();
            (0..100).for_each(|_| lane.push(work(1)));
            assert_eq!(lane.run(work(1_000)).now_or_never(), None);
            tokio::time::timeout(Duration::from_secs(30), blocking(|| ())).await.unwrap();
        });
        drop(closed);
        drop(runtime);
        assert_eq!(done.load(Ordering::Relaxed), 100);
    }

    #[tokio::test]
    async fn a_panic_reaches_its_caller_and_costs_no_thread() {
        let lane = Lane::default();
        (0..WIDTH).for_each(|_| lane.push(|| panic!("unheard")));
        let panic = AssertUnwindSafe(lane.run(|| panic!("heard"))).catch_unwind().await.unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"heard"));
        assert_eq!(lane.run(|| 7).await, 7);
    }
}
