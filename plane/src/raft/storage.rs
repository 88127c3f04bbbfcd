//! openraft's log storage, on a database's thread.

use std::cmp::Ordering;
use std::fmt::Debug;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use moorline_kernel::LogStart;
use moorline_kernel::base::Error;
use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::model::Version;
use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{Entry, EntryPayload, LogId, LogState, RaftLogReader, StorageError, StorageIOError, Vote};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::format::{Compaction, Meta, StoredEntry};
use super::table::{self, Change, Head, Indexes};
use super::types::{Types, Voter};
use crate::store::db::{Db, DbError, Worker};
use crate::sys::state_files::damaged;
use crate::sys::stopped;

pub(super) type Stored<T> = Result<T, StorageError<Voter>>;

/// Bytes of entries in one append, unless a single entry is larger.
const APPEND_BYTES: usize = 512 << 10;
/// Room for thousands of the entries that stop and remove work.
const RESERVE: u64 = 8 << 20;

/// openraft stops for good at any error. So a write waits for as long as the disk refuses it, and the log's owner
/// learns of the wait from [`failure`](Self::trouble).
#[derive(Clone)]
pub(super) struct Storage {
    worker: Worker,
    status: Arc<Mutex<Status>>,
}

#[derive(Default)]
struct Status {
    /// The head as it is on the disk.
    head: Head,
    /// Set before it is stored.
    vote: Vote<Voter>,
    bytes: u64,
    writes: usize,
    /// Since when no write has ended, while there are any.
    waiting_since: Option<Instant>,
    failure: Option<String>,
}

impl Status {
    /// The database's thread has got through something, so the disk works.
    fn on_progress(&mut self) {
        self.waiting_since = (self.writes > 0).then(Instant::now);
        self.failure = None;
    }
}

fn open_database(path: &Path) -> Result<(Db, Head), Error> {
    let db = Db::open(path, RESERVE)?;
    db.read(table::head).map(|head| (db, head))
}

impl Storage {
    pub fn create(path: &Path, epoch: u32) -> Result<(), Error> {
        Db::create(path, |transaction| table::create(transaction, epoch))
    }

    /// Opens the log that goes with the store, and makes it if it may be new. This blocks.
    pub fn open(path: &Path, start: LogStart) -> Result<Self, Error> {
        if !start.joining || path.try_exists().unwrap_or(true) {
            let (db, head) = open_database(path)?;
            match head.epoch.cmp(&start.applied.epoch) {
                Ordering::Equal => return Self::start(db, head),
                Ordering::Greater => return Err(damaged(path, "it is of a later recovery than the store")),
                // A recovery has taken what it held into the store.
                Ordering::Less => {}
            }
        }
        Self::create(path, start.applied.epoch)?;
        open_database(path).and_then(|(db, head)| Self::start(db, head))
    }

    fn start(mut db: Db, head: Head) -> Result<Self, Error> {
        db.count(db.read(table::weight)?);
        let vote = head.vote.unwrap_or_default();
        let bytes = db.contents();
        let status = Arc::new(Mutex::new(Status { head, vote, bytes, ..Status::default() }));
        let failure = DbError::new({
            let status = status.clone();
            move |why| {
                let failure = format!("cannot write to {why}");
                status.lock().failure = Some(failure.clone());
                tracing::error!("{failure}; retrying");
            }
        });
        // A database that upkeep has found broken fails its next write too, which stops the log.
        let tended = {
            let status = status.clone();
            move |_: Result<&Db, Error>| status.lock().on_progress()
        };
        Ok(Self { worker: Worker::start("moorline-log", db, failure, tended)?, status })
    }

    /// The ledger's entries after `applied`, in a log that is not running. This blocks.
    pub fn tail(path: &Path, applied: Version) -> Result<Vec<(u64, Vec<u8>)>, Error> {
        let (db, head) = open_database(path)?;
        if head.epoch != applied.epoch {
            return Ok(Vec::new());
        } else if head.compaction.last_log_id.is_some_and(|id| id.index > applied.index) {
            return Err(damaged(path, "it does not continue from the store"));
        }
        let after = (Bound::Excluded(applied.index), Bound::Unbounded);
        let entries = db.read(|transaction| table::entries(transaction, after, usize::MAX))?;
        let ledgers = |entry: Entry<Types>| match entry.payload {
            EntryPayload::Normal(bytes) => Some((entry.log_id.index, bytes)),
            _ => None,
        };
        Ok(entries.into_iter().filter_map(ledgers).collect())
    }

    pub fn vote(&self) -> Vote<Voter> {
        self.status.lock().vote
    }

    pub fn last_id(&self) -> Option<LogId<Voter>> {
        self.status.lock().head.last
    }

    pub fn compaction(&self) -> Meta {
        self.status.lock().head.compaction.clone()
    }

    /// The bytes of all its entries.
    pub fn bytes(&self) -> u64 {
        self.status.lock().bytes
    }

    /// Why the write in progress has failed so far.
    pub fn failure(&self) -> Option<String> {
        self.status.lock().failure.clone()
    }

    pub fn has_hung_for(&self, time: Duration) -> bool {
        self.status.lock().waiting_since.is_some_and(|since| since.elapsed() > time)
    }

    /// Lets go of the file, even if one of openraft's tasks still has a clone.
    pub fn close(&self) -> impl Future<Output = ()> + use<> {
        self.worker.close()
    }

    async fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Db) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (answer, answered) = oneshot::channel();
        self.worker.push(move |db| drop(answer.send(work(db))));
        answered.await.unwrap_or_else(|_| Err(stopped()))
    }

    async fn write(&self, change: Change) -> Stored<()> {
        {
            let mut status = self.status.lock();
            status.writes += 1;
            status.waiting_since.get_or_insert_with(Instant::now);
        }
        let status = self.status.clone();
        let written = self.ask(move |db| {
            db.write(|transaction| table::write(transaction, change))?;
            let head = db.read(table::head)?;
            let mut status = status.lock();
            status.head = head;
            status.bytes = db.contents();
            status.writes -= 1;
            status.on_progress();
            Ok(())
        });
        written.await.map_err(|error| StorageIOError::write(&error).into())
    }

    async fn entries(&self, indexes: Indexes, bytes: usize) -> Stored<Vec<Entry<Types>>> {
        let read = self.ask(move |db| db.read(|transaction| table::entries(transaction, indexes, bytes)));
        read.await.map_err(|error| StorageIOError::read(&error).into())
    }

    pub async fn record_compaction(&self, compaction: Compaction) -> Stored<()> {
        self.write(Change::Compact(compaction)).await
    }

    /// Drops the entries that a snapshot replaced, if a crash came before openraft did.
    pub async fn finish_install(&self) -> Stored<()> {
        match self.compaction().last_log_id.filter(|id| Some(*id) > self.last_id()) {
            Some(after) => self.write(Change::Restart { after }).await,
            None => Ok(()),
        }
    }
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> Stored<Vec<Entry<Types>>> {
        self.entries((range.start_bound().cloned(), range.end_bound().cloned()), usize::MAX).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> Stored<Vec<Entry<Types>>> {
        self.entries((Bound::Included(start), Bound::Excluded(end)), APPEND_BYTES).await
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> Stored<LogState<Types>> {
        let head = &self.status.lock().head;
        Ok(LogState { last_purged_log_id: head.purged, last_log_id: head.last })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote<Voter>) -> Stored<()> {
        self.status.lock().vote = *vote;
        self.write(Change::Vote(vote.into())).await
    }

    async fn read_vote(&mut self) -> Stored<Option<Vote<Voter>>> {
        Ok(self.status.lock().head.vote)
    }

    async fn append<I: IntoIterator<Item = Entry<Types>> + Send>(
        &mut self,
        entries: I,
        flushed: LogFlushed<Types>,
    ) -> Stored<()> {
        let encode = |entry: Entry<Types>| {
            (entry.log_id.index, codec::encode(Kind::RaftEntry, &StoredEntry::from(entry)))
        };
        let rows = entries.into_iter().map(encode).collect();
        self.write(Change::Append(rows)).await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId<Voter>) -> Stored<()> {
        self.write(Change::Truncate { from: from.index }).await
    }

    async fn purge(&mut self, through: LogId<Voter>) -> Stored<()> {
        self.write(Change::Purge { through }).await
    }
}
