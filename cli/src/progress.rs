//! A sign of life from work that has no steps to report.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::output::note;

/// Until it is dropped, says what is being done: after two seconds, and then every five.
#[must_use]
pub struct Progress {
    _running: mpsc::Sender<()>,
}

impl Progress {
    /// It has a thread of its own, since some of that work blocks.
    pub fn of(doing: &'static str) -> Self {
        let ((running, ended), began) = (mpsc::channel(), Instant::now());
        let _ = std::thread::Builder::new().spawn(move || {
            let mut pause = Duration::from_secs(2);
            while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                note(format_args!("{doing}: {}s so far", began.elapsed().as_secs()));
                pause = Duration::from_secs(5);
            }
        });
        Self { _running: running }
    }

    pub async fn during<T>(doing: &'static str, work: impl IntoFuture<Output = T>) -> T {
        let _progress = Self::of(doing);
        work.await
    }
}
