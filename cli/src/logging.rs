//! A long-running command's log. It is written on a thread of its own, so that a stalled disk or a full pipe holds up
//! no heartbeat and no lease.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Lines that may wait. Further ones are dropped, and counted.
const BACKLOG: usize = 8192;
const FLUSH: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<SyncSender<Item>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

enum Item {
    Log(Vec<u8>),
    Flush(mpsc::Sender<()>),
}

/// Standard error: through the queue, once there is one.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else { return io::stderr().write(bytes) };
        if queue.try_send(Item::Log(bytes.to_vec())).is_err() {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(bytes.len())
    }

    /// Waits for a second at most.
    fn flush(&mut self) -> io::Result<()> {
        let (done, flushed) = mpsc::channel();
        if QUEUE.get().is_some_and(|queue| queue.try_send(Item::Flush(done)).is_ok()) {
            let _ = flushed.recv_timeout(FLUSH);
        }
        Ok(())
    }
}

/// Has standard error written in the background from now on.
pub fn never_wait() -> io::Result<()> {
    let (queue, items) = mpsc::sync_channel(BACKLOG);
    let write = move || {
        for item in items {
            match item {
                Item::Log(line) => _ = io::stderr().write_all(&line),
                Item::Flush(done) => _ = done.send(()),
            }
            if let dropped @ 1.. = DROPPED.swap(0, Ordering::Relaxed) {
                let _ = writeln!(
                    io::stderr(),
                    "{dropped} lines of this log were dropped while it could not be written"
                );
            }
        }
    };
    std::thread::Builder::new().name("moorline-stderr".into()).spawn(write)?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

/// `MOORLINE_LOG` takes a level, or `target=level` pairs.
pub fn log_to_stderr(default: LevelFilter) {
    let default = || Targets::new().with_target("moorline", default);
    let filter =
        std::env::var("MOORLINE_LOG").ok().and_then(|text| text.parse().ok()).unwrap_or_else(default);
    let lines =
        tracing_subscriber::fmt::layer().with_writer(|| Stderr).with_target(false).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(filter).init();
}
