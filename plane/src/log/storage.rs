//! openraft's log storage, on redb.

use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::path::Path;
use std::sync::Arc;

use moorline_kernel::base::Error;
use moorline_kernel::base::codec::{self, Kind};
use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{Entry, LogId, LogState, RaftLogReader, StorageError, StorageIOError, Vote};
use parking_lot::RwLock;
use redb::{Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Types;
use super::format::{Position, StoredEntry, StoredVote, Voter};
use crate::ports::blocking;
use crate::ports::store::{create_database, open_database};

const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
const STATE: TableDefinition<&str, &[u8]> = TableDefinition::new("state");

pub(super) type Stored<T> = Result<T, StorageError<Voter>>;
type Work<T> = Result<T, redb::Error>;

#[derive(Clone)]
pub(super) struct Storage(Arc<RwLock<Option<Database>>>);

fn decode<T: DeserializeOwned>(kind: Kind, bytes: &[u8]) -> Work<T> {
    codec::decode(kind, bytes).map_err(|error| redb::StorageError::Corrupted(error.to_string()).into())
}

fn put(transaction: &WriteTransaction, key: &str, value: &impl Serialize) -> Work<()> {
    transaction.open_table(STATE)?.insert(key, &codec::encode(Kind::RaftState, value)[..])?;
    Ok(())
}

#[expect(clippy::result_large_err, reason = "openraft's traits fix the error type")]
impl Storage {
    pub fn create(path: &Path) -> Result<(), Error> {
        create_database(path, |transaction| {
            transaction.open_table(ENTRIES)?;
            Ok(transaction.open_table(STATE).map(drop)?)
        })
    }

    pub fn open(path: &Path) -> Result<Self, Error> {
        Ok(Self(Arc::new(RwLock::new(Some(open_database(path)?)))))
    }

    /// Lets go of the file, even if one of openraft's tasks still has a clone.
    pub fn close(&self) {
        self.0.write().take();
    }

    fn with<T>(&self, work: impl FnOnce(&Database) -> Work<T>) -> io::Result<T> {
        work(self.0.read().as_ref().ok_or(io::ErrorKind::NotConnected)?).map_err(io::Error::other)
    }

    /// Reads are of entries that were just written, and so come from the cache.
    fn read<T>(&self, work: impl FnOnce(&ReadTransaction) -> Work<T>) -> Stored<T> {
        self.with(|database| work(&database.begin_read()?))
            .map_err(|error| StorageIOError::read(&error).into())
    }

    async fn write(&self, work: impl FnOnce(&WriteTransaction) -> Work<()> + Send + 'static) -> Stored<()> {
        let storage = self.clone();
        let commit = move |database: &Database| {
            let transaction = database.begin_write()?;
            work(&transaction)?;
            Ok(transaction.commit()?)
        };
        blocking(move || storage.with(commit)).await.map_err(|error| StorageIOError::write(&error).into())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Stored<Option<T>> {
        self.read(|tx| {
            tx.open_table(STATE)?.get(key)?.map(|value| decode(Kind::RaftState, value.value())).transpose()
        })
    }

    pub async fn set(&self, key: &'static str, value: impl Serialize + Send + 'static) -> Stored<()> {
        self.write(move |transaction| put(transaction, key, &value)).await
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

    pub fn last_index(&self) -> Stored<u64> {
        Ok(self.state()?.last_log_id.map_or(0, |id| id.index))
    }
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> Stored<Vec<Entry<Types>>> {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        self.read(|transaction| {
            let entries = transaction.open_table(ENTRIES)?;
            let rows = entries.range(bounds)?;
            rows.map(|row| Ok(decode::<StoredEntry>(Kind::RaftEntry, row?.1.value())?.into())).collect()
        })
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
        self.set("vote", StoredVote::from(vote)).await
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
