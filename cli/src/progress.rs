//! A sign of life from work that has no steps to report.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use moorline::PullProgress;

use crate::output::{note, size};
use crate::status_line::StatusLine;

/// Work that ends sooner says nothing.
const QUIET: Duration = Duration::from_secs(2);
const REDRAW_EVERY: Duration = Duration::from_secs(1);
const LOG_EVERY: Duration = Duration::from_secs(5);

/// What has been heard of a pull since the last report.
static PULL: Mutex<Option<String>> = Mutex::new(None);

fn pull() -> MutexGuard<'static, Option<String>> {
    PULL.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn show_pull(PullProgress { image, bytes, total, .. }: &PullProgress) {
    *pull() = Some(format!("; {} of {} of {image} pulled", size(*bytes), size(*total)));
}

/// Until it is dropped, says what is being done: in place on a terminal, and otherwise line by line.
#[must_use]
pub struct Progress {
    stop: mpsc::Sender<()>,
    reporter: Option<JoinHandle<()>>,
}

impl Progress {
    /// It has a thread of its own, since some of that work blocks.
    pub fn of(doing: &'static str) -> Self {
        let (stop, stopped) = mpsc::channel();
        let began = Instant::now();
        let report = move || {
            let runs_after = |pause| stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
            if !runs_after(QUIET) {
                return;
            }
            let line = StatusLine::open();
            loop {
                let pull = pull().take().unwrap_or_default();
                let text = format!("{doing}: {}s so far{pull}", began.elapsed().as_secs());
                match &line {
                    Some(line) => line.set(text),
                    None => note(text),
                }
                if !runs_after(if line.is_some() { REDRAW_EVERY } else { LOG_EVERY }) {
                    return;
                }
            }
        };
        Self { stop, reporter: std::thread::Builder::new().spawn(report).ok() }
    }

    pub async fn during<T>(doing: &'static str, work: impl IntoFuture<Output = T>) -> T {
        let _progress = Self::of(doing);
        work.await
    }
}

impl Drop for Progress {
    /// Waits until the line is cleared, since the process may be about to exit.
    fn drop(&mut self) {
        let _ = self.stop.send(());
        if let Some(reporter) = self.reporter.take() {
            let _ = reporter.join();
        }
    }
}
