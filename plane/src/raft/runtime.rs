//! Runs openraft without its log lines.
//!
//! It warns of what is normal here, such as a controller that restarts, and the node itself reports what needs the
//! operator. A subscriber that enables `openraft` at the debug level gets them all.

use std::time::Duration;

use openraft::{AsyncRuntime, TokioRuntime as Tokio};
use tracing::instrument::{WithDispatch, WithSubscriber};
use tracing::{Dispatch, Level};

/// None of Moorline's own events may be reached from inside this: `tracing` could switch them off for good.
pub(super) fn quietly<F: Future>(future: F) -> WithDispatch<F> {
    match tracing::enabled!(target: "openraft", Level::DEBUG) {
        true => future.with_current_subscriber(),
        false => future.with_subscriber(Dispatch::none()),
    }
}

/// Tokio, but for how it spawns.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Quiet;

impl AsyncRuntime for Quiet {
    type JoinError = <Tokio as AsyncRuntime>::JoinError;
    type JoinHandle<T: Send + 'static> = <Tokio as AsyncRuntime>::JoinHandle<T>;
    type Sleep = <Tokio as AsyncRuntime>::Sleep;
    type Instant = <Tokio as AsyncRuntime>::Instant;
    type TimeoutError = <Tokio as AsyncRuntime>::TimeoutError;
    type Timeout<R, T: Future<Output = R> + Send> = <Tokio as AsyncRuntime>::Timeout<R, T>;
    type ThreadLocalRng = <Tokio as AsyncRuntime>::ThreadLocalRng;
    type OneshotSender<T: Send> = <Tokio as AsyncRuntime>::OneshotSender<T>;
    type OneshotReceiverError = <Tokio as AsyncRuntime>::OneshotReceiverError;
    type OneshotReceiver<T: Send> = <Tokio as AsyncRuntime>::OneshotReceiver<T>;

    fn spawn<T: Future<Output: Send + 'static> + Send + 'static>(future: T) -> Self::JoinHandle<T::Output> {
        Tokio::spawn(quietly(future))
    }

    fn sleep(duration: Duration) -> Self::Sleep {
        Tokio::sleep(duration)
    }

    fn sleep_until(deadline: Self::Instant) -> Self::Sleep {
        Tokio::sleep_until(deadline)
    }

    fn timeout<R, F: Future<Output = R> + Send>(duration: Duration, future: F) -> Self::Timeout<R, F> {
        Tokio::timeout(duration, future)
    }

    fn timeout_at<R, F: Future<Output = R> + Send>(
        deadline: Self::Instant,
        future: F,
    ) -> Self::Timeout<R, F> {
        Tokio::timeout_at(deadline, future)
    }

    fn is_panic(error: &Self::JoinError) -> bool {
        Tokio::is_panic(error)
    }

    fn thread_rng() -> Self::ThreadLocalRng {
        Tokio::thread_rng()
    }

    fn oneshot<T: Send>() -> (Self::OneshotSender<T>, Self::OneshotReceiver<T>) {
        Tokio::oneshot()
    }
}
