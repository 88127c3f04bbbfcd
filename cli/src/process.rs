//! The signals and limits of a command that keeps running.

use moorline::Result;
use tokio::signal::unix::{SignalKind, signal};

use crate::output::io_error;

/// A function that waits for the next SIGINT or SIGTERM.
pub fn interruption() -> Result<impl AsyncFnMut()> {
    let mut interrupt = signal(SignalKind::interrupt()).map_err(io_error)?;
    let mut terminate = signal(SignalKind::terminate()).map_err(io_error)?;
    Ok(async move || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Each connection and each instance takes a descriptor, and the usual soft limit is 1,024.
pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let raised = limit.maximum.unwrap_or(u64::MAX).min(65_536);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit { current: limit.current.map(|current| current.max(raised)), ..limit },
    );
}
