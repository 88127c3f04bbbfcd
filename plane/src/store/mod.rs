//! The store port, on redb.

pub(crate) mod db;
mod table;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::future::BoxFuture;
use moorline_kernel::base::Error;
use moorline_kernel::format::{TableId, release_1};
use moorline_kernel::port::{Batch, Input, Records, StoreEvent};

use self::db::{Db, DbError, Worker};
use crate::kernel_io::{Inbox, Port};
use crate::sys::os;
use crate::sys::state_files::damaged;

/// What stopping and removing work adds to the store is small.
const RESERVE: u64 = 2 << 20;

/// Writes on a thread of its own, which also watches how much room the disk has.
pub struct Store {
    worker: Worker,
    inbox: Inbox,
    free: Arc<AtomicU64>,
}

impl Store {
    /// Makes an empty store.
    pub fn create(path: &Path) -> Result<(), Error> {
        Db::create(path, table::create)
    }

    /// Opens a store that exists, and reads all of it. This blocks.
    pub fn open(path: &Path, inbox: Inbox) -> Result<(Self, Records), Error> {
        let (db, records) = load(path)?;
        let free = Arc::new(AtomicU64::new(os::disk_room(path).unwrap_or(0)));
        let failure = DbError::new({
            let inbox = inbox.clone();
            move |why| inbox.send(Input::Store(StoreEvent::Stalled(why)))
        });
        let tended = {
            let inbox = inbox.clone();
            let free = free.clone();
            let path = path.to_owned();
            move |tended: Result<&Db, Error>| {
                let room = os::disk_room(&path);
                free.store(room.unwrap_or(0), Ordering::Relaxed);
                inbox.send(Input::Store(match tended {
                    Ok(db) if db.has_reserve() => StoreEvent::Room(room.unwrap_or(u64::MAX)),
                    Ok(_) => StoreEvent::Room(0),
                    Err(error) => StoreEvent::Failed(error),
                }));
            }
        };
        let worker = Worker::start("moorline-store", db, failure, tended)?;
        Ok((Self { worker, inbox, free }, records))
    }

    /// The bytes that were free on its disk when it last looked. Looking can hang, so nothing else does.
    pub(crate) fn free(&self) -> Arc<AtomicU64> {
        self.free.clone()
    }
}

fn load(path: &Path) -> Result<(Db, Records), Error> {
    let mut db = Db::open(path, RESERVE)?;
    let mut records = db.read(table::read_all)?;
    db.count(records.iter().map(|(key, value)| table::weight(key, value)).sum());
    if release_1::wrote(&records) {
        records = convert(path, &records)?;
        // One transaction, so a cut leaves all the old rows or all the new.
        let rows = records.iter().map(|(key, value)| (key.clone(), Some(value.clone())));
        let batch = Batch { clear_below: TableId::LEDGER_START, changes: Arc::new(rows.collect()) };
        db.write(|transaction| table::write(transaction, &batch))?;
    }
    Ok((db, records))
}

fn convert(path: &Path, old: &Records) -> Result<Records, Error> {
    release_1::convert_rows(old).map_err(|error| damaged(path, error))
}

/// What a store that no node has open would hold once it is opened. It converts nothing on the disk. This blocks.
pub(crate) fn peek(path: &Path) -> Result<Records, Error> {
    let records = Db::open(path, RESERVE)?.read(table::read_all)?;
    if release_1::wrote(&records) { convert(path, &records) } else { Ok(records) }
}

/// Reads a store that no node has open, and writes what `change` makes of its records. This blocks.
pub(crate) fn rewrite<T>(
    path: &Path,
    change: impl FnOnce(&Records) -> Result<(Batch, T), Error>,
) -> Result<T, Error> {
    let (mut db, records) = load(path)?;
    let (batch, result) = change(&records)?;
    db.write(|transaction| table::write(transaction, &batch)).map(|()| result)
}

impl Port<Batch> for Store {
    fn submit(&mut self, batch: Batch) {
        let inbox = self.inbox.clone();
        self.worker.push(move |db| {
            let written = db.write(|transaction| table::write(transaction, &batch));
            inbox.send(Input::Store(written.map_or_else(StoreEvent::Failed, |()| StoreEvent::Durable)));
        });
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(self.worker.close())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        drop(self.worker.close());
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}
