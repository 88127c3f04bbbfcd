//! How the log lies in its database.

use std::ops::Bound;

use moorline_kernel::base::codec::{self, Kind};
use openraft::{Entry, LogId, Vote};
use redb::{ReadTransaction, ReadableTable, TableDefinition, WriteTransaction};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::format::{Compaction, Meta, Position, StoredEntry, StoredVote};
use super::types::{Types, Voter};

const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
const STATE: TableDefinition<&str, &[u8]> = TableDefinition::new("state");

type Work<T> = Result<T, redb::Error>;
pub(super) type Indexes = (Bound<u64>, Bound<u64>);

/// All that the log holds but its entries.
#[derive(Clone, Default)]
pub(super) struct Head {
    pub epoch: u32,
    pub vote: Option<Vote<Voter>>,
    pub purged: Option<LogId<Voter>>,
    pub last: Option<LogId<Voter>>,
    pub compaction: Meta,
}

/// One write.
pub(super) enum Change {
    Vote(StoredVote),
    /// Encoded entries, by index.
    Append(Vec<(u64, Vec<u8>)>),
    Truncate {
        from: u64,
    },
    Purge {
        through: LogId<Voter>,
    },
    /// Drops every entry, since a snapshot up to here has replaced them.
    Restart {
        after: LogId<Voter>,
    },
    /// The point of compaction only ever moves forward.
    Compact(Compaction),
}

fn decode<T: DeserializeOwned>(kind: Kind, bytes: &[u8]) -> Work<T> {
    codec::decode(kind, bytes).map_err(|error| redb::StorageError::Corrupted(error.to_string()).into())
}

fn get<T: DeserializeOwned>(
    state: &impl ReadableTable<&'static str, &'static [u8]>,
    key: &str,
) -> Work<Option<T>> {
    state.get(key)?.map(|value| decode(Kind::RaftState, value.value())).transpose()
}

fn put(transaction: &WriteTransaction, key: &str, value: &impl Serialize) -> Work<()> {
    transaction.open_table(STATE)?.insert(key, &codec::encode(Kind::RaftState, value)[..])?;
    Ok(())
}

pub(super) fn create(transaction: &WriteTransaction, epoch: u32) -> Work<()> {
    transaction.open_table(ENTRIES)?;
    put(transaction, "epoch", &epoch)
}

pub(super) fn head(transaction: &ReadTransaction) -> Work<Head> {
    let state = transaction.open_table(STATE)?;
    let entries = transaction.open_table(ENTRIES)?;
    let purged = get::<Position>(&state, "purged")?.map(Into::into);
    let last = entries.last()?.map(|(_, value)| decode::<StoredEntry>(Kind::RaftEntry, value.value()));
    Ok(Head {
        epoch: get(&state, "epoch")?.unwrap_or_default(),
        vote: get::<StoredVote>(&state, "vote")?.map(Into::into),
        purged,
        last: last.transpose()?.map(|last| Entry::from(last).log_id).or(purged),
        compaction: get::<Compaction>(&state, "compacted")?.map(Meta::from).unwrap_or_default(),
    })
}

/// The bytes of all the entries.
pub(super) fn weight(transaction: &ReadTransaction) -> Work<i64> {
    transaction.open_table(ENTRIES)?.iter()?.map(|row| Ok(row?.1.value().len() as i64)).sum()
}

/// The first of them, and as many more as fit in `bytes`.
pub(super) fn entries(
    transaction: &ReadTransaction,
    indexes: Indexes,
    bytes: usize,
) -> Work<Vec<Entry<Types>>> {
    let table = transaction.open_table(ENTRIES)?;
    let mut entries = Vec::new();
    let mut total = 0;
    for row in table.range(indexes)? {
        let (_, stored) = row?;
        total += stored.value().len();
        if total > bytes && !entries.is_empty() {
            break;
        }
        entries.push(decode::<StoredEntry>(Kind::RaftEntry, stored.value())?.into());
    }
    Ok(entries)
}

fn remove(transaction: &WriteTransaction, indexes: Indexes) -> Work<i64> {
    let mut growth = 0;
    transaction.open_table(ENTRIES)?.retain_in(indexes, |_, entry| {
        growth -= entry.len() as i64;
        false
    })?;
    Ok(growth)
}

/// Returns by how much the entries' weight has grown.
pub(super) fn write(transaction: &WriteTransaction, change: Change) -> Work<i64> {
    match change {
        Change::Vote(vote) => put(transaction, "vote", &vote).map(|()| 0),
        Change::Append(rows) => {
            let mut table = transaction.open_table(ENTRIES)?;
            let mut growth = 0;
            for (index, bytes) in rows {
                let old = table.insert(index, &bytes[..])?.map_or(0, |old| old.value().len());
                growth += bytes.len() as i64 - old as i64;
            }
            Ok(growth)
        }
        Change::Truncate { from } => remove(transaction, (Bound::Included(from), Bound::Unbounded)),
        Change::Purge { through } => {
            put(transaction, "purged", &Position::from(through))?;
            remove(transaction, (Bound::Unbounded, Bound::Included(through.index)))
        }
        Change::Restart { after } => {
            put(transaction, "purged", &Position::from(after))?;
            remove(transaction, (Bound::Unbounded, Bound::Unbounded))
        }
        Change::Compact(compaction) => {
            let old = get::<Compaction>(&transaction.open_table(STATE)?, "compacted")?;
            if old.is_none_or(|old| old.index() <= compaction.index()) {
                put(transaction, "compacted", &compaction)?;
            }
            Ok(0)
        }
    }
}
