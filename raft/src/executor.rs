//! The runtime that openraft is given: its tasks run only inside [`Executor::run`], on a clock that moves only by
//! [`Executor::advance`].
//!
//! The channels are tokio's, which need no runtime. They wake their waiters in a random order, so tasks that are ready
//! together run in the order in which they were spawned.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use openraft::{AsyncRuntime, TokioRuntime};
use parking_lot::Mutex;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::SeedableRng;
use tracing::{Dispatch, Level};

/// Far enough from zero for openraft to subtract its timeouts.
const START: Time = Time(Duration::from_secs(3600));

thread_local! {
    /// openraft asks for the time, and spawns, through functions that take no runtime.
    static RUNNING: RefCell<Option<Arc<Mutex<Shared>>>> = const { RefCell::new(None) };
}

pub(crate) struct Executor {
    shared: Arc<Mutex<Shared>>,
    tasks: BTreeMap<u64, (BoxFuture<'static, ()>, Waker)>,
    ready: Arc<Mutex<BTreeSet<u64>>>,
    spawned: u64,
}

/// What the tasks can reach.
struct Shared {
    now: Time,
    timers: BTreeMap<(Time, u64), Waker>,
    timers_set: u64,
    new_tasks: Vec<BoxFuture<'static, ()>>,
    random: ChaCha8Rng,
}

struct Wakeup {
    task: u64,
    ready: Arc<Mutex<BTreeSet<u64>>>,
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ready.lock().insert(self.task);
    }
}

fn running<T>(work: impl FnOnce(&Arc<Mutex<Shared>>) -> T) -> T {
    RUNNING.with_borrow(|shared| work(shared.as_ref().expect("only an executor's tasks get here")))
}

impl Executor {
    pub fn seeded(seed: u64) -> Self {
        let random = ChaCha8Rng::seed_from_u64(seed);
        let shared =
            Shared { now: START, timers: BTreeMap::new(), timers_set: 0, new_tasks: Vec::new(), random };
        Self {
            shared: Arc::new(Mutex::new(shared)),
            tasks: BTreeMap::new(),
            ready: Arc::default(),
            spawned: 0,
        }
    }

    pub fn now(&self) -> Time {
        self.shared.lock().now
    }

    /// The task first runs in the next [`run`](Self::run), after those that were added before it.
    pub fn add(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.shared.lock().new_tasks.push(Box::pin(task));
    }

    pub fn advance(&mut self, by: Duration) {
        let mut shared = self.shared.lock();
        shared.now += by;
        let now = shared.now;
        while let Some(timer) = shared.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            timer.remove().wake();
        }
    }

    /// How far the clock must advance for a task to wake.
    pub fn next_timer(&self) -> Option<Duration> {
        let shared = self.shared.lock();
        shared.timers.first_key_value().map(|((at, _), _)| *at - shared.now)
    }

    pub fn is_idle(&self) -> bool {
        self.ready.lock().is_empty() && self.shared.lock().new_tasks.is_empty()
    }

    /// Returns once every task waits.
    pub fn run(&mut self) {
        if !self.is_idle() {
            let shared = self.shared.clone();
            enter(shared, || self.poll_tasks());
        }
    }

    fn poll_tasks(&mut self) {
        while !self.is_idle() {
            let mut round = std::mem::take(&mut *self.ready.lock());
            for future in std::mem::take(&mut self.shared.lock().new_tasks) {
                self.spawned += 1;
                let waker = Waker::from(Arc::new(Wakeup { task: self.spawned, ready: self.ready.clone() }));
                self.tasks.insert(self.spawned, (future, waker));
                round.insert(self.spawned);
            }
            for task in round {
                if let Some((future, waker)) = self.tasks.get_mut(&task)
                    && future.poll_unpin(&mut Context::from_waker(waker)).is_ready()
                {
                    self.tasks.remove(&task);
                }
            }
        }
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        let new_tasks = std::mem::take(&mut self.shared.lock().new_tasks);
        enter(self.shared.clone(), || drop((std::mem::take(&mut self.tasks), new_tasks)));
    }
}

/// Does `work` as the executor's tasks are run.
///
/// openraft warns of what is normal here, such as a controller that restarts, so its lines reach only a subscriber that
/// enables `openraft` at the debug level. No task may log for Moorline: `tracing` could switch that line off for good.
fn enter<T>(shared: Arc<Mutex<Shared>>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Arc<Mutex<Shared>>>);

    impl Drop for Restore {
        fn drop(&mut self) {
            RUNNING.set(self.0.take());
        }
    }

    let _restore = Restore(RUNNING.replace(Some(shared)));
    let is_wanted = tracing::enabled!(target: "openraft", Level::DEBUG);
    let _silence = (!is_wanted).then(|| tracing::dispatcher::set_default(&Dispatch::none()));
    // Inside one of tokio's tasks, its channels would otherwise refuse to go on once that task's budget was spent.
    tokio::task::coop::unconstrained(async { work() }).now_or_never().expect("it awaits nothing")
}

impl std::fmt::Debug for Executor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Executor").field("tasks", &self.tasks.len()).finish_non_exhaustive()
    }
}

impl AsyncRuntime for Executor {
    type JoinError = oneshot::Canceled;
    type JoinHandle<T: Send + 'static> = oneshot::Receiver<T>;
    type Sleep = Sleep;
    type Instant = Time;
    type TimeoutError = &'static str;
    type Timeout<R, T: Future<Output = R> + Send> = Timeout<T>;
    type ThreadLocalRng = ChaCha8Rng;
    type Mpsc = <TokioRuntime as AsyncRuntime>::Mpsc;
    type Watch = <TokioRuntime as AsyncRuntime>::Watch;
    type Oneshot = <TokioRuntime as AsyncRuntime>::Oneshot;
    type Mutex<T: Send + 'static> = <TokioRuntime as AsyncRuntime>::Mutex<T>;

    fn spawn<T: Future<Output: Send + 'static> + Send + 'static>(future: T) -> Self::JoinHandle<T::Output> {
        let (sender, handle) = oneshot::channel();
        let task = Box::pin(future.map(|output| drop(sender.send(output))));
        running(|shared| shared.lock().new_tasks.push(task));
        handle
    }

    fn sleep(duration: Duration) -> Sleep {
        Self::sleep_until(now() + duration)
    }

    fn sleep_until(deadline: Time) -> Sleep {
        Sleep { shared: running(Arc::clone), deadline, timer: None }
    }

    fn timeout<R, F: Future<Output = R> + Send>(duration: Duration, future: F) -> Timeout<F> {
        Self::timeout_at(now() + duration, future)
    }

    fn timeout_at<R, F: Future<Output = R> + Send>(deadline: Time, future: F) -> Timeout<F> {
        Timeout { future: Box::pin(future), sleep: Self::sleep_until(deadline) }
    }

    /// A task's panic unwinds out of [`Executor::run`].
    fn is_panic(_: &Self::JoinError) -> bool {
        false
    }

    fn thread_rng() -> ChaCha8Rng {
        running(|shared| ChaCha8Rng::from_rng(&mut shared.lock().random))
    }

    fn new(_threads: usize) -> Self {
        Self::seeded(0)
    }

    /// The clock skips to each timer.
    fn block_on<F: Future<Output = T>, T>(&mut self, future: F) -> T {
        let mut future = pin!(future);
        let waker = Waker::from(Arc::new(Wakeup { task: 0, ready: Arc::default() }));
        loop {
            let polled =
                enter(self.shared.clone(), || future.as_mut().poll(&mut Context::from_waker(&waker)));
            match polled {
                Poll::Ready(output) => return output,
                Poll::Pending if self.is_idle() => {
                    self.advance(self.next_timer().expect("something can still happen"))
                }
                Poll::Pending => self.run(),
            }
        }
    }
}

/// The time of the executor whose task calls this.
pub(crate) fn now() -> Time {
    running(|shared| shared.lock().now)
}

/// A reading of an executor's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(Duration);

impl openraft::Instant for Time {
    fn now() -> Self {
        now()
    }

    fn checked_add(&self, duration: Duration) -> Option<Self> {
        self.0.checked_add(duration).map(Self)
    }

    fn checked_sub(&self, duration: Duration) -> Option<Self> {
        self.0.checked_sub(duration).map(Self)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0 + duration)
    }
}

impl AddAssign<Duration> for Time {
    fn add_assign(&mut self, duration: Duration) {
        self.0 += duration;
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0 - duration)
    }
}

impl SubAssign<Duration> for Time {
    fn sub_assign(&mut self, duration: Duration) {
        self.0 -= duration;
    }
}

impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

pub(crate) struct Sleep {
    shared: Arc<Mutex<Shared>>,
    deadline: Time,
    timer: Option<u64>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let Self { shared, deadline, timer } = self.get_mut();
        let mut shared = shared.lock();
        if *deadline <= shared.now {
            return Poll::Ready(());
        }
        shared.timers_set += 1;
        let timer = *timer.get_or_insert(shared.timers_set);
        shared.timers.insert((*deadline, timer), context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some(timer) = self.timer {
            self.shared.lock().timers.remove(&(self.deadline, timer));
        }
    }
}

pub(crate) struct Timeout<F> {
    future: Pin<Box<F>>,
    sleep: Sleep,
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, &'static str>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.future.poll_unpin(context) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => self.sleep.poll_unpin(context).map(|()| Err("timed out")),
        }
    }
}
