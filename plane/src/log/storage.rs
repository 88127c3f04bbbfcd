//! openraft's log storage, on redb.

use std::cmp::Ordering;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use moorline_kernel::LogStart;
use moorline_kernel::base::Error;
use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::model::Version;
use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{Entry, EntryPayload, LogId, LogState, RaftLogReader, StorageError, StorageIOError, Vote};
use parking_lot::{Mutex, RwLock};
use redb::{Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Types;
use super::format::{Compaction, Meta, Position, StoredEntry, StoredVote, Voter};
use crate::ports::blocking;
use crate::ports::store::{create_database, open_database};
use crate::state_dir::damaged;

const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
const STATE: TableDefinition<&str, &[u8]> = TableDefinition::new("state");

pub(super) type Stored<T> = Result<T, StorageError<Voter>>;
type Work<T> = Result<T, redb::Error>;

/// Bytes of entries in one append, unless a single entry is larger.
const APPEND_BYTES: usize = 512 << 10;
const RETRY: Duration = Duration::from_millis(250);
const HUNG: Duration = Duration::from_secs(3);

/// openraft stops for good at any error. So a write that fails, as on a full disk, is tried again until
/// it succeeds, and the log's owner learns of the wait from [`trouble`](Self::trouble).
#[derive(Clone)]
pub(super) struct Storage(Arc<Shared>);

struct Shared {
    path: PathBuf,
    /// After a failed write, redb refuses everything until it is opened again.
    database: RwLock<Option<Database>>,
    /// One write at a time, so that only one of them opens the database again.
    turn: tokio::sync::Mutex<()>,
    status: Mutex<Status>,
}

#[derive(Default)]
struct Status {
    vote: Vote<Voter>,
    last: Option<LogId<Voter>>,
    writing_since: Option<Instant>,
    trouble: Option<String>,
    closing: bool,
}

fn decode<T: DeserializeOwned>(kind: Kind, bytes: &[u8]) -> Work<T> {
    codec::decode(kind, bytes).map_err(|error| redb::StorageError::Corrupted(error.to_string()).into())
}

fn put(transaction: &WriteTransaction, key: &str, value: &impl Serialize) -> Work<()> {
    transaction.open_table(STATE)?.insert(key, &codec::encode(Kind::RaftState, value)[..])?;
    Ok(())
}

#[expect(clippy::result_large_err, reason = "openraft's traits fix the error type")]
impl Storage {
    pub fn create(path: &Path, epoch: u32) -> Result<(), Error> {
        create_database(path, |transaction| {
            transaction.open_table(ENTRIES)?;
            put(transaction, "epoch", &epoch)
        })
    }

    pub fn open(path: &Path) -> Result<Self, Error> {
        let (database, turn, status) =
            (RwLock::new(Some(open_database(path)?)), Default::default(), Default::default());
        let storage = Self(Arc::new(Shared { path: path.to_owned(), database, turn, status }));
        let found =
            storage.get::<StoredVote>("vote").and_then(|vote| Ok((vote, storage.state()?.last_log_id)));
        let (vote, last) = found.map_err(|error| damaged(path, error))?;
        *storage.0.status.lock() =
            Status { vote: vote.map(Into::into).unwrap_or_default(), last, ..Status::default() };
        Ok(storage)
    }

    /// Opens the log that goes with the store, and makes it if it may be new. This blocks.
    pub fn open_for(path: &Path, start: LogStart) -> Result<Self, Error> {
        if !start.joining || path.exists() {
            let storage = Self::open(path)?;
            match storage.epoch().map_err(|error| damaged(path, error))?.cmp(&start.applied.epoch) {
                Ordering::Equal => return Ok(storage),
                Ordering::Greater => return Err(damaged(path, "it is of a later recovery than the store")),
                // A recovery has taken what it held into the store.
                Ordering::Less => {}
            }
        }
        Self::create(path, start.applied.epoch).and_then(|()| Self::open(path))
    }

    fn epoch(&self) -> Stored<u32> {
        Ok(self.get("epoch")?.unwrap_or_default())
    }

    /// The ledger's entries after `applied`.
    pub fn tail(&self, applied: Version) -> Stored<Vec<(u64, Vec<u8>)>> {
        if self.epoch()? != applied.epoch {
            return Ok(Vec::new());
        }
        if self.compaction()?.last_log_id.is_some_and(|id| id.index > applied.index) {
            return Err(StorageIOError::read(&io::Error::other("it does not continue from the store")).into());
        }
        let entries =
            self.entries((Bound::Excluded(applied.index), Bound::Unbounded), usize::MAX)?.into_iter();
        let ledgers = |entry: Entry<Types>| match entry.payload {
            EntryPayload::Normal(bytes) => Some((entry.log_id.index, bytes)),
            _ => None,
        };
        Ok(entries.filter_map(ledgers).collect())
    }

    pub fn vote(&self) -> Vote<Voter> {
        self.0.status.lock().vote
    }

    pub fn last_id(&self) -> Option<LogId<Voter>> {
        self.0.status.lock().last
    }

    /// Why the write in progress has failed so far.
    pub fn trouble(&self) -> Option<String> {
        self.0.status.lock().trouble.clone()
    }

    pub fn is_hung(&self) -> bool {
        self.0.status.lock().writing_since.is_some_and(|since| since.elapsed() > HUNG)
    }

    pub fn stop_retrying(&self) {
        self.0.status.lock().closing = true;
    }

    /// Lets go of the file, even if one of openraft's tasks still has a clone. This blocks.
    pub fn close(&self) {
        let _turn = self.0.turn.blocking_lock();
        self.0.database.write().take();
    }

    fn with<T>(&self, work: impl FnOnce(&Database) -> Work<T>) -> io::Result<T> {
        work(self.0.database.read().as_ref().ok_or(io::ErrorKind::NotConnected)?).map_err(io::Error::other)
    }

    /// Reads are of entries that were just written, and so come from the cache.
    fn read<T>(&self, work: impl FnOnce(&ReadTransaction) -> Work<T>) -> Stored<T> {
        self.with(|database| work(&database.begin_read()?))
            .map_err(|error| StorageIOError::read(&error).into())
    }

    /// A read that fails beside a failing write waits for that write.
    async fn patiently<T>(&self, read: impl Fn(&Self) -> Stored<T>) -> Stored<T> {
        if let Ok(value) = read(self) {
            return Ok(value);
        }
        let _turn = self.0.turn.lock().await;
        read(self)
    }

    fn try_write(&self, work: impl Fn(&WriteTransaction) -> Work<()>) -> io::Result<()> {
        if self.0.database.read().is_none() {
            let database = open_database(&self.0.path).map_err(io::Error::other)?;
            *self.0.database.write() = Some(database);
        }
        let result = self.with(|database| {
            let transaction = database.begin_write()?;
            work(&transaction)?;
            Ok(transaction.commit()?)
        });
        let failed = result.is_err().then(|| self.0.database.write().take());
        drop(failed);
        result
    }

    async fn write(
        &self,
        work: impl Fn(&WriteTransaction) -> Work<()> + Send + Sync + 'static,
    ) -> Stored<()> {
        let (_turn, work) = (self.0.turn.lock().await, Arc::new(work));
        self.0.status.lock().writing_since = Some(Instant::now());
        while !self.0.status.lock().closing {
            let (storage, work) = (self.clone(), work.clone());
            let Err(error) = blocking(move || storage.try_write(&*work)).await else {
                let last = self.state()?.last_log_id;
                let mut status = self.0.status.lock();
                (status.last, status.writing_since) = (last, None);
                if status.trouble.take().is_some() {
                    tracing::info!("the log can be written again");
                }
                return Ok(());
            };
            let trouble = format!("cannot write to {}: {error}", self.0.path.display());
            if self.trouble().is_none() {
                tracing::error!("{trouble}; retrying");
                self.0.status.lock().trouble = Some(trouble);
            }
            tokio::time::sleep(RETRY).await;
        }
        Err(StorageIOError::write(&io::Error::from(io::ErrorKind::NotConnected)).into())
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Stored<Option<T>> {
        self.read(|tx| {
            tx.open_table(STATE)?.get(key)?.map(|value| decode(Kind::RaftState, value.value())).transpose()
        })
    }

    pub fn compaction(&self) -> Stored<Meta> {
        Ok(self.get::<Compaction>("compacted")?.map(Meta::from).unwrap_or_default())
    }

    /// It only ever moves forward.
    pub async fn record_compaction(&self, compaction: Compaction) -> Stored<()> {
        self.write(move |transaction| {
            let old = transaction
                .open_table(STATE)?
                .get("compacted")?
                .map(|old| decode::<Compaction>(Kind::RaftState, old.value()));
            match old.transpose()?.is_none_or(|old| old.index() <= compaction.index()) {
                true => put(transaction, "compacted", &compaction),
                false => Ok(()),
            }
        })
        .await
    }

    /// Drops the entries that a snapshot replaced, if a crash came before openraft did.
    pub async fn finish_install(&self) -> Stored<()> {
        let Some(compacted) = self.compaction()?.last_log_id.filter(|id| Some(*id) > self.last_id()) else {
            return Ok(());
        };
        self.write(move |transaction| {
            transaction.open_table(ENTRIES)?.retain(|_, _| false)?;
            put(transaction, "purged", &Position::from(compacted))
        })
        .await
    }

    /// The first of them, and as many more as fit in `bytes`.
    fn entries(&self, bounds: (Bound<u64>, Bound<u64>), bytes: usize) -> Stored<Vec<Entry<Types>>> {
        self.read(|transaction| {
            let (table, mut entries, mut total) = (transaction.open_table(ENTRIES)?, Vec::new(), 0);
            for row in table.range(bounds)? {
                let (_, stored) = row?;
                total += stored.value().len();
                if total > bytes && !entries.is_empty() {
                    break;
                }
                entries.push(decode::<StoredEntry>(Kind::RaftEntry, stored.value())?.into());
            }
            Ok(entries)
        })
    }

    fn state(&self) -> Stored<LogState<Types>> {
        let last_purged_log_id = self.get::<Position>("purged")?.map(Into::into);
        let last = self.read(|transaction| {
            let entries = transaction.open_table(ENTRIES)?;
            entries
                .last()?
                .map(|(_, value)| decode::<StoredEntry>(Kind::RaftEntry, value.value()))
                .transpose()
        })?;
        Ok(LogState {
            last_purged_log_id,
            last_log_id: last.map(|last| Entry::from(last).log_id).or(last_purged_log_id),
        })
    }
}

#[expect(clippy::result_large_err, reason = "openraft's traits fix the error type")]
impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> Stored<Vec<Entry<Types>>> {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        self.patiently(|storage| storage.entries(bounds, usize::MAX)).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> Stored<Vec<Entry<Types>>> {
        self.patiently(|storage| {
            storage.entries((Bound::Included(start), Bound::Excluded(end)), APPEND_BYTES)
        })
        .await
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> Stored<LogState<Types>> {
        self.state()
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote<Voter>) -> Stored<()> {
        self.0.status.lock().vote = *vote;
        let vote = StoredVote::from(vote);
        self.write(move |transaction| put(transaction, "vote", &vote)).await
    }

    async fn read_vote(&mut self) -> Stored<Option<Vote<Voter>>> {
        Ok(self.get::<StoredVote>("vote")?.map(Into::into))
    }

    async fn append<I: IntoIterator<Item = Entry<Types>> + Send>(
        &mut self,
        entries: I,
        flushed: LogFlushed<Types>,
    ) -> Stored<()> {
        let encode = |entry: Entry<Types>| {
            (entry.log_id.index, codec::encode(Kind::RaftEntry, &StoredEntry::from(entry)))
        };
        let rows: Vec<_> = entries.into_iter().map(encode).collect();
        let insert = move |transaction: &WriteTransaction| {
            let mut table = transaction.open_table(ENTRIES)?;
            rows.iter().try_for_each(|(index, bytes)| Ok(table.insert(index, &bytes[..]).map(drop)?))
        };
        self.write(insert).await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId<Voter>) -> Stored<()> {
        self.write(move |transaction| {
            Ok(transaction.open_table(ENTRIES)?.retain_in(from.index.., |_, _| false)?)
        })
        .await
    }

    async fn purge(&mut self, through: LogId<Voter>) -> Stored<()> {
        let purge = move |transaction: &WriteTransaction| {
            transaction.open_table(ENTRIES)?.retain_in(..=through.index, |_, _| false)?;
            put(transaction, "purged", &Position::from(through))
        };
        self.write(purge).await
    }
}
