//! A redb database that keeps what it has acknowledged on a disk that fills, fails or rots. The store and the log
//! each have one, on a thread of its own.
//!
//! | The disk | What is done |
//! |---|---|
//! | Refuses a write or a sync | [`file`] tries again until it works, so redb never sees the error |
//! | Fills up | [`reserve`] has allocated the next few megabytes already |
//! | Damages the last commit | [`witness`] knows that it was acknowledged, so it is not taken for a torn one |

mod file;
mod reserve;
mod witness;
mod worker;

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use moorline_kernel::base::{Error, ErrorCode};
use redb::{
    CompactionMode, Database, ReadTransaction, ReadableDatabase, TableDefinition, TableError,
    WriteTransaction,
};

pub(crate) use self::file::DbError;
use self::file::DbFile;
use self::witness::Witness;
pub(crate) use self::worker::Worker;
use crate::sys::state_files::damaged;
use crate::sys::{absent_is_fine, io_error};

/// Everything is read once, at start-up. redb's own default is a gibibyte.
const CACHE: usize = 2 << 20;
/// How many commits the database has had, for the [`Witness`] to be compared with.
const COMMITS: TableDefinition<(), u64> = TableDefinition::new("commits");
/// A smaller file is not worth compacting.
const SMALL: u64 = 4 << 20;
/// How long the contents must stay small before the file is compacted. Under load they soon grow again.
const SETTLE: Duration = Duration::from_secs(5);
/// The progress that redb reports of a repair only if the last commit did not match its checksums.
const ROLLING_BACK: f64 = 0.3;

/// All its methods block.
pub(crate) struct Db {
    /// Absent only while it is being closed.
    database: Option<Database>,
    path: PathBuf,
    file: DbFile,
    witness: Witness,
    commits: u64,
    /// The bytes of its keys and values, and the most that they have been since it was compacted.
    contents: u64,
    peak: u64,
    shrunk_at: Option<Instant>,
}

impl Db {
    /// The file appears whole or not at all, so one that cannot be opened is damaged, never merely new.
    pub fn create(
        path: &Path,
        fill: impl FnOnce(&WriteTransaction) -> Result<(), redb::Error>,
    ) -> Result<(), Error> {
        Witness::remove(path).map_err(io_error(path.display()))?;
        crate::sys::disk::replace_file(path, |draft| {
            let made = || -> Result<(), redb::Error> {
                let database = Database::builder().set_cache_size(CACHE).create(draft)?;
                let transaction = database.begin_write()?;
                fill(&transaction)?;
                transaction.commit()?;
                Ok(database.close()?)
            };
            made().map_err(io::Error::other)
        })
    }

    pub fn remove(path: &Path) -> Result<(), Error> {
        absent_is_fine(std::fs::remove_file(path))
            .and_then(|()| Witness::remove(path))
            .map_err(io_error(path.display()))
    }

    /// Into another directory. It is not open.
    pub fn move_to(path: &Path, dir: &Path) -> std::io::Result<()> {
        let moved = dir.join(path.file_name().expect("it is a file"));
        absent_is_fine(std::fs::rename(Witness::path(path), Witness::path(&moved)))?;
        std::fs::rename(path, moved)
    }

    /// Verifies all of it. `reserve` is the least room that it keeps for its own growth.
    pub fn open(path: &Path, reserve: u64) -> Result<Self, Error> {
        let file = DbFile::open(path, reserve).map_err(|error| explain(path, error.into()))?;
        let (mut witness, seen) = Witness::open(path);
        if seen.interrupted {
            file.write_again().map_err(io_error(path.display()))?;
        }
        witness.begin();
        let database = guarded(path, || {
            let shown = path.display().to_string();
            let mut builder = Database::builder();
            builder.set_cache_size(CACHE).set_check_integrity_on_open(true).set_repair_callback(
                move |repair| {
                    if repair.progress() == ROLLING_BACK {
                        tracing::warn!(
                            "the last write to {shown} was cut short or is damaged, and has been dropped"
                        );
                    }
                },
            );
            Ok(builder.create_with_backend(file.clone())?)
        })?;
        let commits = guarded(path, || match database.begin_read()?.open_table(COMMITS) {
            Err(TableError::TableDoesNotExist(_)) => Ok(0),
            table => Ok(redb::ReadableTable::get(&table?, ())?.map_or(0, |count| count.value())),
        })?;
        if commits < seen.commits {
            let why = format!(
                "it has lost a write that was acknowledged. On a sole controller, deleting {} starts it without that write",
                Witness::path(path).display()
            );
            return Err(damaged(path, why));
        }
        witness.end(commits);
        // How full it once was is not known, but a file is seldom over four times its contents.
        let peak = file.length() / 4;
        let database = Some(database);
        let path = path.to_owned();
        Ok(Self { database, path, file, witness, commits, contents: 0, peak, shrunk_at: None })
    }

    fn database(&self) -> &Database {
        self.database.as_ref().expect("it is open")
    }

    pub fn read<T>(&self, work: impl FnOnce(&ReadTransaction) -> Result<T, redb::Error>) -> Result<T, Error> {
        guarded(&self.path, || work(&self.database().begin_read()?))
    }

    /// Returns once it is durable. `work` returns the bytes of keys and values that it has added, less those that it
    /// has removed.
    pub fn write(
        &mut self,
        work: impl FnOnce(&WriteTransaction) -> Result<i64, redb::Error>,
    ) -> Result<(), Error> {
        self.witness.begin();
        let growth = guarded(&self.path, || {
            let transaction = self.database().begin_write()?;
            let growth = work(&transaction)?;
            transaction.open_table(COMMITS)?.insert((), self.commits + 1)?;
            transaction.commit()?;
            Ok(growth)
        })?;
        self.commits += 1;
        self.witness.end(self.commits);
        self.count(growth);
        Ok(())
    }

    /// Adds to the bytes that it is known to hold.
    pub fn count(&mut self, growth: i64) {
        self.contents = self.contents.saturating_add_signed(growth);
        self.peak = self.peak.max(self.contents);
    }

    pub fn contents(&self) -> u64 {
        self.contents
    }

    /// Whether the reserve is whole.
    pub fn has_reserve(&self) -> bool {
        self.file.has_reserve()
    }

    /// The upkeep that is due every second or so.
    fn tend(&mut self) -> Result<(), Error> {
        self.witness.sync();
        if self.contents >= self.peak / 3 || self.file.length() < SMALL {
            self.shrunk_at = None;
        } else if self.shrunk_at.get_or_insert_with(Instant::now).elapsed() >= SETTLE {
            self.witness.begin();
            let database = self.database.as_mut().expect("it is open");
            guarded(&self.path, || Ok(database.compact(CompactionMode::Maximum)?))?;
            self.witness.end(self.commits);
            self.peak = self.contents;
        }
        self.file.top_up();
        Ok(())
    }
}

impl Drop for Db {
    fn drop(&mut self) {
        let sound = !self.witness.is_writing();
        self.witness.begin();
        let closed = self
            .database
            .take()
            .is_some_and(|database| guarded(&self.path, || Ok(database.close()?)).is_ok());
        if sound && closed {
            self.witness.end(self.commits);
        }
    }
}

/// redb can panic on a damaged file.
fn guarded<T>(path: &Path, work: impl FnOnce() -> Result<T, redb::Error>) -> Result<T, Error> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(|error| explain(path, error)),
        Err(_) => Err(damaged(path, "it cannot be read")),
    }
}

fn explain(path: &Path, error: redb::Error) -> Error {
    use io::ErrorKind::{InvalidData, NotFound, ResourceBusy, UnexpectedEof};
    let in_use = || ErrorCode::Locked.with(format!("{} is in use", path.display()));
    match error {
        redb::Error::DatabaseAlreadyOpen => in_use(),
        redb::Error::Io(error) if error.kind() == ResourceBusy => in_use(),
        redb::Error::Io(error) if !matches!(error.kind(), InvalidData | NotFound | UnexpectedEof) => {
            io_error(path.display())(error)
        }
        error => damaged(path, error),
    }
}

#[cfg(test)]
mod tests;
