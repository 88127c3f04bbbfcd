//! Everything that a keeper writes to the disk, on a thread of its own. Any write can block for ever, and the
//! keeper's main thread has a lease to enforce.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::launch_spec::Dirs;
use super::protocol;
use crate::logs::files::Writer;

/// Output that may wait for the disk. A command that is further ahead is made to wait, until the disk has stalled.
const BACKLOG: usize = 256 << 10;
/// What a stalled disk is kept. Further output is dropped, so that the command runs on.
const STALLED_BACKLOG: usize = 1 << 20;
const STALL: Duration = Duration::from_secs(1);
/// The log rotates between writes, so this bounds how far a file overshoots.
const WRITE_BYTES: usize = 64 << 10;

pub(super) struct DiskWriter {
    shared: Arc<Shared>,
    started: bool,
}

struct Shared {
    dirs: Dirs,
    pending: Mutex<Pending>,
    arrived: Condvar,
    /// Wakes the main thread, when it has something to wait for.
    wake: UnixStream,
}

#[derive(Default)]
struct Pending {
    output: Vec<u8>,
    /// When the output from each position on was read.
    times: Vec<(usize, u64)>,
    dropped: u64,
    exit: Option<Vec<u8>>,
    /// Since when the disk has been waited for, without progress.
    waiting_since: Option<Instant>,
    finished: bool,
}

impl Pending {
    fn is_stalled(&self) -> bool {
        self.waiting_since.is_some_and(|since| since.elapsed() >= STALL)
    }

    fn note_time(&mut self) {
        let now_ms = crate::sys::machine::now().wall_ms;
        if self.times.last().is_none_or(|(_, last)| *last != now_ms) {
            self.times.push((self.output.len(), now_ms));
        }
    }

    fn note_gap(&mut self) {
        if let dropped @ 1.. = std::mem::take(&mut self.dropped) {
            self.note_time();
            let _ = writeln!(
                self.output,
                "\n({dropped} bytes of output were dropped here, as the disk did not take them)"
            );
        }
    }
}

impl DiskWriter {
    pub fn new(dirs: Dirs, wake: UnixStream) -> Self {
        Self {
            shared: Arc::new(Shared { dirs, pending: Mutex::default(), arrived: Condvar::new(), wake }),
            started: false,
        }
    }

    /// Whether the command's output should be read now.
    pub fn wants_output(&self) -> bool {
        let pending = self.shared.pending.lock();
        pending.output.len() < BACKLOG || pending.is_stalled()
    }

    pub fn append(&mut self, bytes: &[u8]) {
        self.submit(|pending| {
            if pending.output.len() < STALLED_BACKLOG {
                pending.note_time();
                pending.output.extend_from_slice(bytes);
            } else {
                pending.dropped += bytes.len() as u64;
            }
        });
    }

    /// Records how the run ended, after the last of its output.
    pub fn finish(&mut self, record: Vec<u8>) {
        self.submit(|pending| pending.exit = Some(record));
        if !self.started {
            // The system has no thread to give, and by now there is no deadline to miss.
            self.shared.serve();
        }
    }

    pub fn is_finished(&self) -> bool {
        self.shared.pending.lock().finished
    }

    pub fn is_stalled(&self) -> bool {
        self.shared.pending.lock().is_stalled()
    }

    /// A command that prints nothing needs no thread until it ends.
    fn submit(&mut self, change: impl FnOnce(&mut Pending)) {
        let mut pending = self.shared.pending.lock();
        change(&mut pending);
        pending.waiting_since.get_or_insert_with(Instant::now);
        drop(pending);
        self.shared.arrived.notify_one();
        if !self.started {
            let shared = self.shared.clone();
            self.started =
                std::thread::Builder::new().stack_size(128 << 10).spawn(move || shared.serve()).is_ok();
        }
    }
}

impl Shared {
    fn serve(&self) {
        let mut writer = Writer::new(self.dirs.logs.clone().into());
        let mut pending = self.pending.lock();
        while !pending.finished {
            pending.note_gap();
            if !pending.output.is_empty() {
                let output = std::mem::take(&mut pending.output);
                let times = std::mem::take(&mut pending.times);
                if output.len() >= BACKLOG {
                    self.wake();
                }
                for (number, piece) in output.chunks(WRITE_BYTES).enumerate() {
                    let start = number * WRITE_BYTES;
                    let first = times.partition_point(|(position, _)| *position <= start) - 1;
                    let within =
                        times[first..].iter().take_while(|(position, _)| *position < start + piece.len());
                    let times = Vec::from_iter(
                        within.map(|(position, time)| (position.saturating_sub(start), *time)),
                    );
                    // On a full disk output is dropped, so that the command runs on.
                    let _ = MutexGuard::unlocked(&mut pending, || writer.append(piece, &times));
                    pending.waiting_since = Some(Instant::now());
                }
            } else if let Some(record) = pending.exit.take() {
                let path = PathBuf::from(&self.dirs.instance).join(protocol::EXIT);
                let _ = MutexGuard::unlocked(&mut pending, || std::fs::write(path, record));
                pending.finished = true;
            } else {
                pending.waiting_since = None;
                self.arrived.wait(&mut pending);
            }
        }
        self.wake();
    }

    fn wake(&self) {
        let _ = (&self.wake).write(&[0]);
    }
}
