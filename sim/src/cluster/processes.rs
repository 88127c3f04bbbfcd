//! Each node's process is a tokio runtime of its own, so that a crash ends all that was spawned in it, and a pause holds it.
//!
//! They share the test's thread. The test's runtime sets the time, since its paused clock jumps to its next timer. It hands
//! over whenever its clock has moved, and before it lets that move while a node has work. tokio does not tell when a
//! runtime's next timer is due, so the test's clock also stops at each `TICK`, by which a node's timers may be late.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::time::{Instant, advance};

use crate::base::Node;

pub(super) const TICK: Duration = Duration::from_millis(5);

/// Each paused clock starts at the real time. The test's is put this far ahead, so that a node's can always be advanced to it.
const HEAD_START: Duration = Duration::from_secs(24 * 3600);

/// What the world says of a process.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Condition {
    Awake,
    Paused,
    Ended,
}

#[derive(Default)]
pub(super) struct Processes {
    all: Mutex<Vec<Arc<Process>>>,
    /// That of the test's runtime.
    waker: AtomicWaker,
}

struct Process {
    node: Node,
    life: u64,
    runtime: Runtime,
    idle: Arc<Idle>,
    is_paused: AtomicBool,
    /// The time to which it has been run.
    reached: Mutex<Option<Instant>>,
}

/// Set when a runtime has no task left to run.
#[derive(Default)]
struct Idle {
    is_set: AtomicBool,
    waker: AtomicWaker,
}

fn paused() -> Builder {
    let mut builder = Builder::new_current_thread();
    builder.enable_time().start_paused(true);
    builder
}

impl Processes {
    /// The runtime for the test, with the time at which that begins.
    pub fn main_runtime(self: &Arc<Self>) -> (Runtime, Instant) {
        let [parks, wakes] = [self.clone(), self.clone()];
        // A runtime that has been woken does not move its clock.
        let before_time_moves = move || {
            if parks.has_work() {
                parks.waker.wake();
            }
        };
        let seen = Mutex::new(None);
        let after_time_moves = move || {
            let now = Instant::now();
            if seen.lock().replace(now) != Some(now) {
                wakes.waker.wake();
            }
        };
        let runtime = paused().on_thread_park(before_time_moves).on_thread_unpark(after_time_moves).build();
        let runtime = runtime.expect("a runtime without I/O needs nothing from the system");
        let began = runtime.block_on(async {
            advance(HEAD_START).await;
            Instant::now()
        });
        (runtime, began)
    }

    pub fn add(&self, node: Node, life: u64) -> Handle {
        let idle = Arc::<Idle>::default();
        let shared = idle.clone();
        let on_idle = move || {
            shared.is_set.store(true, Ordering::Relaxed);
            shared.waker.wake();
        };
        let runtime = paused()
            .on_thread_park(on_idle)
            .build()
            .expect("a runtime without I/O needs nothing from the system");
        let handle = runtime.handle().clone();
        self.all.lock().push(Arc::new(Process {
            node,
            life,
            runtime,
            idle,
            is_paused: false.into(),
            reached: Mutex::default(),
        }));
        handle
    }

    pub fn is_empty(&self) -> bool {
        self.all.lock().is_empty()
    }

    fn has_work(&self) -> bool {
        self.all.lock().iter().any(|process| process.has_work())
    }

    /// Runs the test's runtime until `test` is ready, or the nodes are due. `served` is the time to which those have been run.
    pub fn run_main<T>(
        &self,
        main: &Runtime,
        served: Instant,
        mut test: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, Instant> {
        main.block_on(std::future::poll_fn(|cx| {
            self.waker.register(cx.waker());
            let now = Instant::now();
            if now == served
                && let Poll::Ready(value) = test.as_mut().poll(cx)
            {
                return Poll::Ready(Ok(value));
            }
            if now > served || self.has_work() { Poll::Ready(Err(now)) } else { Poll::Pending }
        }))
    }

    /// Brings each process to `now`, and runs them until none has work. `after` is told of each that has had a turn.
    pub fn serve(&self, now: Instant, condition: impl Fn(Node, u64) -> Condition, after: impl Fn(Node)) {
        loop {
            let all = self.all.lock().clone();
            for process in all {
                let condition = condition(process.node, process.life);
                process.is_paused.store(condition == Condition::Paused, Ordering::Relaxed);
                match condition {
                    Condition::Ended => self.all.lock().retain(|other| !Arc::ptr_eq(other, &process)),
                    Condition::Awake if process.has_work() || *process.reached.lock() != Some(now) => {
                        process.run_to(now);
                        after(process.node);
                    }
                    Condition::Awake | Condition::Paused => {}
                }
            }
            if !self.has_work() {
                return;
            }
        }
    }

    pub fn end_all(&self) {
        let all = std::mem::take(&mut *self.all.lock());
        drop(all);
    }
}

impl Process {
    /// A task that is woken from outside its runtime goes to that one's global queue.
    fn has_work(&self) -> bool {
        !self.is_paused.load(Ordering::Relaxed) && self.runtime.handle().metrics().global_queue_depth() > 0
    }

    fn run_to(&self, now: Instant) {
        *self.reached.lock() = Some(now);
        self.runtime.block_on(async {
            // Whole milliseconds, or its timers would be rounded by when the runtime happened to be made.
            let gap = Duration::from_millis((now - Instant::now()).as_millis() as u64);
            if !gap.is_zero() {
                advance(gap).await;
            }
            self.idle.is_set.store(false, Ordering::Relaxed);
            std::future::poll_fn(|cx| {
                self.idle.waker.register(cx.waker());
                if self.idle.is_set.load(Ordering::Relaxed) { Poll::Ready(()) } else { Poll::Pending }
            })
            .await
        });
    }
}
