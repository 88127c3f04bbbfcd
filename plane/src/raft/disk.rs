//! The log's disk: a database, on a thread of its own.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use moorline_kernel::LogStart;
use moorline_kernel::base::Error;
use moorline_kernel::model::Version;
use moorline_raft::{Change, Content, DiskReply, DiskRequest, Head, Row};
use redb::{ReadTransaction, ReadableTable, TableDefinition, WriteTransaction};
use tokio::sync::mpsc;

use crate::store::db::{Db, DbError, Worker};
use crate::sys::state_files::damaged;

const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
const STATE: TableDefinition<&str, &[u8]> = TableDefinition::new("state");

/// Room for thousands of the entries that stop and remove work.
const RESERVE: u64 = 8 << 20;

type Work<T> = Result<T, redb::Error>;

pub(super) struct Disk {
    worker: Worker,
    sender: mpsc::UnboundedSender<Result<DiskReply, Error>>,
    replies: mpsc::UnboundedReceiver<Result<DiskReply, Error>>,
}

impl Disk {
    /// Opens the log that goes with the store, and makes it if it may be new. This blocks.
    pub fn open(path: &Path, start: &LogStart) -> Result<(Self, Head), Error> {
        if !start.joining || path.try_exists().unwrap_or(true) {
            let (db, head) = open_database(path)?;
            match head.epoch.cmp(&start.applied.epoch) {
                Ordering::Equal => return Ok((Self::start(db)?, head)),
                Ordering::Greater => return Err(damaged(path, "it is of a later recovery than the store")),
                // A recovery has taken what it held into the store.
                Ordering::Less => {}
            }
        }
        create(path, start.applied.epoch)?;
        let (db, head) = open_database(path)?;
        Ok((Self::start(db)?, head))
    }

    fn start(db: Db) -> Result<Self, Error> {
        let (sender, replies) = mpsc::unbounded_channel();
        let refusals = sender.clone();
        let failure = DbError::new(move |why| {
            let why = format!("cannot write to {why}");
            let _ = refusals.send(Ok(DiskReply::Refused(why.clone())));
            tracing::error!("{why}; retrying");
        });
        // A database that upkeep has found broken fails its next write too, which stops the log.
        let upkeep = sender.clone();
        let tended = move |_: Result<&Db, Error>| drop(upkeep.send(Ok(DiskReply::Working)));
        Ok(Self { worker: Worker::start("moorline-log", db, failure, tended)?, sender, replies })
    }

    pub fn submit(&self, request: DiskRequest) {
        let sender = self.sender.clone();
        self.worker.push(move |db| drop(sender.send(serve(db, request))));
    }

    /// An error means that the database is of no further use.
    pub async fn reply(&mut self) -> Result<DiskReply, Error> {
        self.replies.recv().await.expect("a sender is kept here")
    }

    /// Returns once it has let go of the file.
    pub async fn close(self) {
        self.worker.close().await;
    }
}

/// Makes an empty log for a recovery epoch. This blocks.
pub(super) fn create(path: &Path, epoch: u32) -> Result<(), Error> {
    Db::create(path, |transaction| write(transaction, vec![Change::epoch(epoch)]).map(drop))
}

/// The ledger's entries after `applied`, in a log that is not running. This blocks.
pub(super) fn tail(path: &Path, applied: Version) -> Result<Vec<(u64, Vec<u8>)>, Error> {
    let (db, head) = open_database(path)?;
    if head.epoch != applied.epoch {
        return Ok(Vec::new());
    } else if head.compacted() > applied.index {
        return Err(damaged(path, "it does not continue from the store"));
    }
    let mut entries = Vec::new();
    for row in db.read(|transaction| read(transaction, applied.index + 1..u64::MAX, usize::MAX))? {
        if let (index, Content::Ledger(bytes)) = Content::read(&row).map_err(|error| damaged(path, error))? {
            entries.push((index, bytes));
        }
    }
    Ok(entries)
}

fn open_database(path: &Path) -> Result<(Db, Head), Error> {
    let mut db = Db::open(path, RESERVE)?;
    let (head, bytes) = db.read(|transaction| {
        let mut state = BTreeMap::new();
        for row in transaction.open_table(STATE)?.iter()? {
            let (key, value) = row?;
            state.insert(key.value().to_owned(), value.value().to_vec());
        }
        let entries = transaction.open_table(ENTRIES)?;
        let bytes = entries.iter()?.map(|row| Ok(row?.1.value().len() as u64)).sum::<Work<u64>>()?;
        let last = entries.last()?;
        Ok((Head::read(&state, last.as_ref().map(|(_, row)| row.value()), bytes), bytes))
    })?;
    db.count(bytes as i64);
    Ok((db, head.map_err(|error| damaged(path, error))?))
}

fn serve(db: &mut Db, request: DiskRequest) -> Result<DiskReply, Error> {
    match request {
        DiskRequest::Write(changes) => {
            db.write(|transaction| write(transaction, changes))?;
            Ok(DiskReply::Written(db.contents()))
        }
        DiskRequest::Read { indexes, bytes } => {
            db.read(|transaction| read(transaction, indexes, bytes)).map(DiskReply::Read)
        }
    }
}

fn read(transaction: &ReadTransaction, indexes: Range<u64>, bytes: usize) -> Work<Vec<Row>> {
    let mut rows = Vec::new();
    let mut total = 0;
    for row in transaction.open_table(ENTRIES)?.range(indexes)? {
        let (_, stored) = row?;
        total += stored.value().len();
        if total > bytes && !rows.is_empty() {
            break;
        }
        rows.push(stored.value().into());
    }
    Ok(rows)
}

/// Returns by how many bytes the entries have grown.
fn write(transaction: &WriteTransaction, changes: Vec<Change>) -> Work<i64> {
    let mut entries = transaction.open_table(ENTRIES)?;
    let mut growth = 0;
    for change in changes {
        match change {
            Change::Put(key, value) => drop(transaction.open_table(STATE)?.insert(key, &value[..])?),
            Change::Append(index, row) => {
                let old = entries.insert(index, &row[..])?.map_or(0, |old| old.value().len());
                growth += row.len() as i64 - old as i64;
            }
            Change::Remove(indexes) => entries.retain_in(indexes, |_, row| {
                growth -= row.len() as i64;
                false
            })?,
        }
    }
    Ok(growth)
}

#[cfg(test)]
mod tests {
    use moorline_raft::MemoryDisk;

    use super::*;

    /// openraft's storage suite and the campaigns run on the disk in memory, so this carries them over.
    #[test]
    fn the_database_answers_as_the_disk_in_memory_does() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("log");
        create(&path, 3).unwrap();
        let (mut db, head) = open_database(&path).unwrap();
        assert_eq!(head.epoch, 3);
        let mut memory = MemoryDisk::new(3);
        let request = |step: u64| {
            let [kind, a, b, ..] = blake3::hash(&step.to_le_bytes()).as_bytes().map(u64::from);
            let indexes = a % 20..a % 20 + b % 6;
            let append = |index| Change::Append(index, vec![a as u8; b as usize].into());
            match kind % 4 {
                0 => DiskRequest::Write(vec![Change::Remove(indexes), append(b % 20)]),
                1 => DiskRequest::Write(indexes.map(append).collect()),
                _ => DiskRequest::Read { indexes, bytes: kind as usize * 2 },
            }
        };
        for step in 0..300 {
            assert_eq!(serve(&mut db, request(step)).unwrap(), memory.serve(request(step)), "step {step}");
        }
    }
}
