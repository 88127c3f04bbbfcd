//! Follows the logs on this node, and passes their lines to a [`Sink`].
//!
//! It reads what the instances have written already, on a thread of its own, so a sink that is slow or away holds up
//! nothing. How far a process's log has been passed on is noted beside it, after each batch. So a restart of the node
//! loses no line, and repeats a batch at most.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fs, io};

use moorline_kernel::base::{Error, Name};
use moorline_kernel::model::{Assignment, Fence};
use parking_lot::Mutex;

use super::sink::{Author, Outlet, Sink};
use super::{Lines, MemoryLog, files};
use crate::sys::io_error;

const ROUND: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);
/// How long the deletion of a log waits for its last lines to go.
const DRAIN: Duration = Duration::from_secs(2);
/// Tasks that have ended, and whose lines are kept for a sink that is away.
const ENDED_TASKS: usize = 1024;
const PROGRESS: &str = "shipped";

/// The thread ends with the last clone.
#[derive(Clone)]
pub(crate) struct Shipper(Arc<Mutex<BTreeMap<Fence, Followed>>>);

#[derive(Clone)]
pub(crate) enum Source {
    Files,
    Memory(Arc<Mutex<MemoryLog>>),
}

struct Followed {
    author: Author,
    source: Source,
    has_ended: bool,
}

struct Worker {
    followed: Weak<Mutex<BTreeMap<Fence, Followed>>>,
    sink: Sink,
    outlet: Option<Outlet>,
    node: Name,
    /// Holds a folder for each fence.
    logs: PathBuf,
    readers: BTreeMap<Fence, Lines>,
}

impl Shipper {
    pub fn start(sink: Sink, node: Name, logs: PathBuf) -> Result<Self, Error> {
        let followed = Arc::default();
        let worker = Worker {
            followed: Arc::downgrade(&followed),
            sink,
            outlet: None,
            node,
            logs,
            readers: BTreeMap::new(),
        };
        let thread = std::thread::Builder::new().name("moorline-shipper".into()).spawn(|| worker.run());
        thread.map(|_| Self(followed)).map_err(io_error("cannot pass logs on"))
    }

    pub fn follow(&self, assignment: &Assignment, source: Source) {
        let job = assignment.attempt.as_ref().map(|attempt| attempt.job);
        let author = Author {
            workload: assignment.workload.clone(),
            replica: job.is_none().then_some(assignment.replica),
            job,
            fence: assignment.fence,
        };
        self.0.lock().insert(assignment.fence, Followed { author, source, has_ended: false });
    }

    /// The process will write no more.
    pub fn finish(&self, fence: Fence) {
        if let Some(followed) = self.0.lock().get_mut(&fence) {
            followed.has_ended = true;
        }
    }

    /// Waits a moment for the last lines of a log that is about to be deleted, and then gives them up. This blocks.
    pub fn await_drained(&self, fence: Fence) {
        let deadline = Instant::now() + DRAIN;
        let is_left =
            || self.0.lock().get(&fence).is_some_and(|followed| matches!(followed.source, Source::Files));
        while is_left() {
            if Instant::now() >= deadline {
                self.0.lock().remove(&fence);
            }
            std::thread::sleep(ROUND / 10);
        }
    }
}

impl Worker {
    fn run(mut self) {
        self.resume();
        let mut is_failing = false;
        while let Some(followed) = self.followed.upgrade() {
            let result = self.round(&followed);
            drop(followed);
            self.outlet.take_if(|_| result.is_err() || !self.sink.stays_open());
            match (&result, std::mem::replace(&mut is_failing, result.is_err())) {
                (Err(error), false) => {
                    tracing::warn!(%error, "cannot pass logs on; they wait, and this goes on trying")
                }
                (Ok(true), true) => tracing::info!("logs are passed on again"),
                _ => {}
            }
            std::thread::sleep(result.map_or(RETRY, |is_busy| if is_busy { ROUND / 100 } else { ROUND }));
        }
    }

    /// Takes up the logs of an earlier start, whose processes may have ended since.
    fn resume(&mut self) {
        let Some(followed) = self.followed.upgrade() else { return };
        for entry in fs::read_dir(&self.logs).into_iter().flatten().flatten() {
            let noted = fs::read(entry.path().join(PROGRESS)).unwrap_or_default();
            if let Ok((author, _)) = serde_json::from_slice::<(Author, u64)>(&noted) {
                followed.lock().entry(author.fence).or_insert(Followed {
                    author,
                    source: Source::Files,
                    has_ended: true,
                });
            }
        }
    }

    /// Says whether anything was read.
    fn round(&mut self, followed: &Mutex<BTreeMap<Fence, Followed>>) -> io::Result<bool> {
        let due = {
            let mut followed = followed.lock();
            let is_dropped =
                |one: &Followed| matches!(&one.source, Source::Memory(log) if Arc::strong_count(log) == 1);
            let excess = followed.values().filter(|one| is_dropped(one)).count().saturating_sub(ENDED_TASKS);
            followed.extract_if(.., |_, one| is_dropped(one)).take(excess).count();
            Vec::from_iter(
                followed
                    .values()
                    .map(|one| (one.author.clone(), one.has_ended || is_dropped(one), one.source.clone())),
            )
        };
        let mut is_busy = false;
        for (author, has_ended, source) in due {
            let has_more = self.pass_on(&author, &source, has_ended)?;
            is_busy |= has_more;
            if has_ended && !has_more {
                followed
                    .lock()
                    .extract_if(author.fence..=author.fence, |_, one| {
                        one.has_ended || !matches!(one.source, Source::Files)
                    })
                    .count();
            }
        }
        let followed = followed.lock();
        self.readers.retain(|fence, _| followed.contains_key(fence));
        Ok(is_busy)
    }

    /// One chunk. Says whether there was any.
    fn pass_on(&mut self, author: &Author, source: &Source, has_ended: bool) -> io::Result<bool> {
        let folder = self.logs.join(author.fence.to_string());
        let is_new = !self.readers.contains_key(&author.fence);
        let noted = || {
            let noted = fs::read(folder.join(PROGRESS)).ok().filter(|_| matches!(source, Source::Files))?;
            serde_json::from_slice::<(Author, u64)>(&noted).ok().map(|(_, offset)| Lines::at(offset))
        };
        let mut reader = self.readers.get(&author.fence).cloned().or_else(noted).unwrap_or_default();
        let chunk = match source {
            Source::Files => files::read(&folder, reader.offset()),
            Source::Memory(log) => log.lock().read(reader.offset()),
        };
        let mut lines = reader.push(&chunk);
        lines.extend(if has_ended && chunk.bytes.is_empty() { reader.finish() } else { reader.overdue() });
        if !lines.is_empty() {
            let outlet = match &mut self.outlet {
                Some(outlet) => outlet,
                None => self.outlet.insert(self.sink.open()?),
            };
            outlet.send(&self.node, author, &lines)?;
        }
        if matches!(source, Source::Files) && (!lines.is_empty() || (is_new && !has_ended)) {
            // On a full disk, lines are repeated after a restart.
            let _ = crate::sys::os::private_dir(&folder).and_then(|()| {
                fs::write(folder.join(PROGRESS), serde_json::to_vec(&(author, reader.resume_at()))?)
            });
        }
        self.readers.insert(author.fence, reader);
        Ok(!chunk.bytes.is_empty())
    }
}

impl std::fmt::Debug for Shipper {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Shipper").finish_non_exhaustive()
    }
}
