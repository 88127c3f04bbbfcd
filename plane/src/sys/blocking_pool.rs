//! Threads for blocking work.
//!
//! They are not tokio's. Its blocking pool is the application's, starts a thread for each call of a burst, and
//! panics when the system has no thread to give. Here the work waits until there is one.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;

/// The threads that a pool takes at most, by default.
const WIDTH: usize = 8;
/// The threads of the shared pool, for all work that has no pool of its own. A volume's move holds one throughout.
const SHARED_WIDTH: usize = 512;
/// How long a thread waits for more work.
const LINGER: Duration = Duration::from_secs(2);
/// The pause before asking the system for a thread again.
const RETRY: Duration = Duration::from_millis(100);

static SHARED: LazyLock<BlockingPool> = LazyLock::new(|| BlockingPool::new(SHARED_WIDTH));

/// Runs blocking work off the runtime, as [`BlockingPool::run`] does.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    if is_inline() { work() } else { SHARED.run(work).await }
}

thread_local! {
    static INLINE: Cell<bool> = const { Cell::new(false) };
}

/// Has this thread do its own blocking work. A simulation needs that, since its time would race past another thread.
pub fn set_inline(inline: bool) {
    INLINE.set(inline);
}

pub(crate) fn is_inline() -> bool {
    INLINE.get()
}

/// Does blocking work at once, or else, on a thread of the runtime's, has another do it.
pub(crate) fn off_the_runtime(work: impl FnOnce() + Send + 'static) {
    if tokio::runtime::Handle::try_current().is_ok() { SHARED.push(work) } else { work() }
}

/// Starts its work in order, on a few threads. The kernel's limits bound what waits.
#[derive(Clone)]
pub(crate) struct BlockingPool(Arc<Shared>);

struct Shared {
    width: usize,
    queue: Mutex<Queue>,
    arrived: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    working: usize,
    retrying: bool,
}

impl Default for BlockingPool {
    fn default() -> Self {
        Self::new(WIDTH)
    }
}

impl BlockingPool {
    fn new(width: usize) -> Self {
        Self(Arc::new(Shared { width, queue: Mutex::default(), arrived: Condvar::new() }))
    }

    /// A pool that finishes each piece of work before it starts the next.
    pub fn serial() -> Self {
        Self::new(1)
    }

    /// The work is done even if the node stops first.
    pub fn push(&self, work: impl FnOnce() + Send + 'static) {
        let mut queue = self.0.queue.lock();
        queue.waiting.push_back(Box::new(work));
        self.0.arrived.notify_one();
        self.add_thread(queue);
    }

    /// A panic in the work is passed on. Dropping the future calls off work that has not begun.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (done, outcome) = oneshot::channel();
        self.push(move || {
            if !done.is_closed() {
                let _ = done.send(catch_unwind(AssertUnwindSafe(work)));
            }
        });
        outcome.await.expect("a pool drops no work").unwrap_or_else(|panic| resume_unwind(panic))
    }

    pub fn is_idle(&self) -> bool {
        let queue = self.0.queue.lock();
        queue.waiting.is_empty() && queue.working == 0
    }

    pub async fn idle(&self) {
        while !self.is_idle() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Starts a thread if some work has none to take it.
    fn add_thread(&self, mut queue: MutexGuard<'_, Queue>) {
        if queue.threads >= self.0.width.min(queue.working + queue.waiting.len()) {
            return;
        }
        queue.threads += 1;
        let pool = self.clone();
        let builder = std::thread::Builder::new().name("moorline-io".into());
        if MutexGuard::unlocked(&mut queue, || builder.spawn(move || pool.serve(LINGER))).is_ok() {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else {
            // The caller is on a thread that may block.
            drop(queue);
            return self.serve(Duration::ZERO);
        };
        queue.threads -= 1;
        if !std::mem::replace(&mut queue.retrying, true) {
            let pool = self.clone();
            runtime.spawn(async move {
                tokio::time::sleep(RETRY).await;
                let mut queue = pool.0.queue.lock();
                queue.retrying = false;
                pool.add_thread(queue);
            });
        }
    }

    /// A thread that finds nothing leaves under the same lock, so no work is left without one.
    fn serve(&self, linger: Duration) {
        let mut queue = self.0.queue.lock();
        loop {
            self.0.arrived.wait_while_for(&mut queue, |queue| queue.waiting.is_empty(), linger);
            let Some(work) = queue.waiting.pop_front() else { break };
            queue.working += 1;
            // A panic must not cost the pool a thread.
            let _ = MutexGuard::unlocked(&mut queue, || catch_unwind(AssertUnwindSafe(work)).map_err(drop));
            queue.working -= 1;
        }
        queue.threads -= 1;
    }
}

impl fmt::Debug for BlockingPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockingPool").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures::FutureExt;
    use parking_lot::RwLock;

    use super::*;
    #[tokio::test]
    async fn a_burst_takes_few_threads_and_only_what_was_called_off_goes_undone() {
        let gate = Arc::new(RwLock::new(()));
        let done = Arc::new(AtomicUsize::new(0));
        let work = |amount| {
            let gate = gate.clone();
            let done = done.clone();
            move || {
                drop(gate.read());
                done.fetch_add(amount, Ordering::Relaxed);
            }
        };
        let pool = BlockingPool::default();
        {
            let _closed = gate.write();
            for _ in 0..100 {
                pool.push(work(1));
            }
            assert_eq!(pool.run(work(1_000)).now_or_never(), None);
            assert_eq!(pool.0.queue.lock().threads, WIDTH);
        }
        pool.idle().await;
        assert_eq!(done.load(Ordering::Relaxed), 100);
    }

    #[tokio::test]
    async fn a_panic_reaches_its_caller_and_costs_no_thread() {
        let pool = BlockingPool::default();
        for _ in 0..WIDTH {
            pool.push(|| panic!("unheard"));
        }
        let panic = AssertUnwindSafe(pool.run(|| panic!("heard"))).catch_unwind().await.unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"heard"));
        assert_eq!(pool.run(|| 7).await, 7);
    }
}
