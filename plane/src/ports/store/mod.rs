//! The store port, on redb.

mod table;

use std::path::{Path, PathBuf};
use std::sync::mpsc;

use futures::future::BoxFuture;
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::port::{Batch, Input, Records, StoreEvent};
use redb::{Database, DatabaseError, StorageError};
use tokio::sync::oneshot;

use super::{Inbox, Port, io_error};
use crate::state_dir;

/// Everything is read once, at start-up. redb's own default is a gibibyte.
const CACHE: usize = 2 << 20;

/// Writes on a thread of its own, because a commit blocks until the disk has it.
#[derive(Debug)]
pub struct Store {
    batches: mpsc::Sender<Batch>,
    closed: oneshot::Receiver<()>,
}

impl Store {
    /// Makes an empty store.
    pub fn create(path: &Path) -> Result<(), Error> {
        create_database(path, table::create)
    }

    /// Opens a store that exists, and reads all of it. This blocks.
    pub fn open(path: &Path, inbox: Inbox) -> Result<(Self, Records), Error> {
        let (database, records) = load(path)?;
        let ((batches, queue), (done, closed)) = (mpsc::channel(), oneshot::channel());
        let mut writer = Writer { path: path.to_owned(), database: Some(database) };
        let serve = move || {
            for batch in queue {
                inbox.send(Input::Store(
                    writer.write(&batch).map_or_else(StoreEvent::Failed, |()| StoreEvent::Durable),
                ));
            }
            drop(writer);
            let _ = done.send(());
        };
        std::thread::Builder::new()
            .name("moorline-store".into())
            .spawn(serve)
            .map_err(io_error("cannot start a thread"))?;
        Ok((Self { batches, closed }, records))
    }
}

fn load(path: &Path) -> Result<(Database, Records), Error> {
    let database = open_database(path)?;
    let records = table::read_all(&database).map_err(|error| state_dir::damaged(path, error))?;
    Ok((database, records))
}

struct Writer {
    path: PathBuf,
    /// After a failed write, redb refuses everything until it is opened again.
    database: Option<Database>,
}

impl Writer {
    fn write(&mut self, batch: &Batch) -> Result<(), String> {
        let database =
            self.database.take().map_or_else(|| open_database(&self.path), Ok).map_err(|e| e.to_string())?;
        table::commit(&database, batch).map_err(|error| format!("{}: {error}", self.path.display()))?;
        self.database = Some(database);
        Ok(())
    }
}

/// Reads a store that no node has open, and writes what `change` makes of its records. This blocks.
pub(crate) fn rewrite<T>(
    path: &Path,
    change: impl FnOnce(&Records) -> Result<(Batch, T), Error>,
) -> Result<T, Error> {
    let (database, records) = load(path)?;
    let (batch, result) = change(&records)?;
    table::commit(&database, &batch)
        .map_err(|error| io_error(path.display())(std::io::Error::other(error)))?;
    Ok(result)
}

impl Port<Batch> for Store {
    fn submit(&mut self, batch: Batch) {
        let _ = self.batches.send(batch);
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        let Self { closed, .. } = *self;
        Box::pin(async { drop(closed.await) })
    }
}

/// The file appears whole or not at all, so one that cannot be opened is damaged, never merely new.
pub(crate) fn create_database(
    path: &Path,
    fill: impl FnOnce(&redb::WriteTransaction) -> Result<(), redb::Error>,
) -> Result<(), Error> {
    crate::disk::replace_file(path, |draft| {
        let made = || -> Result<(), redb::Error> {
            let database = Database::builder().set_cache_size(CACHE).create(draft)?;
            let transaction = database.begin_write()?;
            fill(&transaction)?;
            transaction.commit()?;
            Ok(database.close()?)
        };
        made().map_err(std::io::Error::other)
    })
}

pub(crate) fn open_database(path: &Path) -> Result<Database, Error> {
    use std::io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
    let open = || Database::builder().set_cache_size(CACHE).set_check_integrity_on_open(true).open(path);
    match std::panic::catch_unwind(open) {
        Ok(Ok(database)) => Ok(database),
        Ok(Err(DatabaseError::Storage(StorageError::Io(error))))
            if !matches!(error.kind(), InvalidData | NotFound | UnexpectedEof) =>
        {
            Err(io_error(path.display())(error))
        }
        Ok(Err(DatabaseError::DatabaseAlreadyOpen)) => {
            Err(ErrorCode::Locked.with(format!("{} is in use", path.display())))
        }
        Ok(Err(error)) => Err(state_dir::damaged(path, error)),
        Err(_) => Err(state_dir::damaged(path, "it cannot be read")),
    }
}
