//! The file under a database, which waits out a disk's errors.
//!
//! redb refuses everything after one error, until it has been opened again, and that reads the whole file. Worse,
//! Linux marks the pages of a failed sync as clean: they can be read back, and the next sync succeeds without them.
//! So this keeps the writes since the last good sync, and writes them all again before it tries another. A large
//! transaction is synced in parts, so that those copies stay small.

use std::fs::File;
use std::io;
use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redb::backends::FileBackend;
use redb::{BackendError, StorageBackend};

use super::reserve::Reserve;

/// The pause between tries, which doubles.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const CLOSING: Duration = Duration::from_secs(5);
const PAGE: usize = 4096;
/// Bytes that are read or zeroed at once.
const CHUNK: u64 = 1 << 20;
/// The copies of unsynced writes may take this many bytes, or an eighth of the file if that is more.
const UNSYNCED: u64 = 2 << 20;

/// Has a file wait out errors rather than return them.
pub(crate) struct DbError {
    /// Told of the first error in each run of them.
    tell: Box<dyn Fn(String) + Send + Sync>,
    given_up: AtomicBool,
}

impl DbError {
    pub fn new(tell: impl Fn(String) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { tell: Box::new(tell), given_up: AtomicBool::new(false) })
    }

    /// From now on, errors are returned.
    pub fn give_up(&self) {
        self.given_up.store(true, Ordering::Relaxed);
    }
}

/// Only one thread at a time uses a database, so the lock is held while waiting.
#[derive(Clone)]
pub(super) struct DbFile(Arc<Shared>);

struct Shared {
    name: String,
    backend: FileBackend,
    state: Mutex<State>,
}

struct State {
    unsynced: Vec<(u64, Vec<u8>)>,
    unsynced_bytes: u64,
    /// The length that redb has set. The file is longer while its end serves as the reserve.
    length: u64,
    reserve: Reserve,
    failure: Option<Arc<DbError>>,
}

type Io<T = ()> = Result<T, BackendError>;

/// A node that has stopped, or failed to start, may still be closing the file on its own thread.
fn await_other_writers(backend: &FileBackend) -> io::Result<()> {
    let began = Instant::now();
    loop {
        match backend.try_lock_range(Bound::Unbounded, Bound::Unbounded) {
            Ok(true) => {
                return backend.unlock_range(Bound::Unbounded, Bound::Unbounded).map_err(io::Error::other);
            }
            Ok(false) if began.elapsed() < CLOSING => std::thread::sleep(Duration::from_millis(5)),
            Ok(false) => return Err(io::ErrorKind::ResourceBusy.into()),
            // This file system has no locks.
            Err(_) => return Ok(()),
        }
    }
}

impl DbFile {
    pub fn open(path: &Path, reserve: u64) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let backend = FileBackend::new(file.try_clone()?);
        await_other_writers(&backend)?;
        let length = file.metadata()?.len();
        if length == 0 {
            // redb would take an empty file for a new database.
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it is empty"));
        }
        let reserve = Reserve::new(file, path, reserve);
        let state =
            Mutex::new(State { unsynced: Vec::new(), unsynced_bytes: 0, length, reserve, failure: None });
        Ok(Self(Arc::new(Shared { name: path.display().to_string(), backend, state })))
    }

    pub fn wait_out_errors(&self, failure: Arc<DbError>) {
        self.0.state.lock().failure = Some(failure);
    }

    pub fn length(&self) -> u64 {
        self.0.state.lock().length
    }

    pub fn has_reserve(&self) -> bool {
        self.0.state.lock().reserve.is_whole()
    }

    pub fn top_up(&self) {
        let state = &mut *self.0.state.lock();
        state.reserve.top_up(state.length);
    }

    /// Makes the disk hold what reading the file shows, after a process that may have died on a failed sync.
    pub fn write_again(&self) -> io::Result<()> {
        let backend = &self.0.backend;
        let length = self.length();
        let mut buffer = vec![0; CHUNK as usize];
        let mut copy = || -> Io {
            for start in (0..length).step_by(CHUNK as usize) {
                let chunk = &mut buffer[..CHUNK.min(length - start) as usize];
                backend.read(start, chunk)?;
                for (offset, page) in (start..).step_by(PAGE).zip(chunk.chunks(PAGE)) {
                    // Zeros may be a hole, which a full disk has no room to fill.
                    backend
                        .write(offset, page)
                        .or_else(|error| if page == [0; PAGE] { Ok(()) } else { Err(error) })?;
                }
            }
            backend.sync_data()
        };
        copy().map_err(io::Error::other)
    }

    fn sync(&self, state: &mut State) -> Io {
        let backend = &self.0.backend;
        self.persist(state, |state, again| {
            for (offset, bytes) in state.unsynced.iter().filter(|_| again) {
                backend.write(*offset, bytes)?;
            }
            backend.sync_data()
        })?;
        state.unsynced = Vec::new();
        state.unsynced_bytes = 0;
        Ok(())
    }

    /// `attempt` is told whether it has failed before.
    fn persist(&self, state: &mut State, mut attempt: impl FnMut(&State, bool) -> Io) -> Io {
        let Err(mut error) = attempt(state, false) else { return Ok(()) };
        let is_full = matches!(&error, BackendError::Io(error) if error.kind() == io::ErrorKind::StorageFull);
        if is_full && state.reserve.release() && attempt(state, true).is_ok() {
            return Ok(());
        }
        let Some(failure) = state.failure.clone() else { return Err(error) };
        (failure.tell)(format!("{}: {error}", self.0.name));
        let mut pause = FIRST_PAUSE;
        while !failure.given_up.load(Ordering::Relaxed) {
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
            match attempt(state, true) {
                Ok(()) => return Ok(()),
                Err(again) => error = again,
            }
        }
        Err(error)
    }
}

impl StorageBackend for DbFile {
    fn len(&self) -> Io<u64> {
        Ok(self.length())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Io {
        let state = &mut *self.0.state.lock();
        if offset.saturating_add(out.len() as u64) > state.length {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        self.persist(state, |_, _| self.0.backend.read(offset, out))
    }

    fn set_len(&self, length: u64) -> Io {
        let state = &mut *self.0.state.lock();
        let backend = &self.0.backend;
        let real = backend.len()?;
        state.unsynced.retain(|(offset, _)| *offset < length);
        if length > real || (length < real && state.reserve.can_spare_its_end(real)) {
            self.persist(state, |_, _| backend.set_len(length))?;
            if length < real {
                state.reserve.on_truncated();
            }
        }
        // What was kept past the end has old pages in it, where redb is promised zeros.
        let kept = state.length..length.min(real);
        for start in kept.clone().step_by(CHUNK as usize) {
            let zeros = vec![0; CHUNK.min(kept.end - start) as usize];
            self.persist(state, |_, _| backend.write(start, &zeros))?;
        }
        state.length = length;
        state.reserve.top_up(length);
        Ok(())
    }

    fn sync_data(&self) -> Io {
        self.sync(&mut self.0.state.lock())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Io {
        let state = &mut *self.0.state.lock();
        self.persist(state, |_, _| self.0.backend.write(offset, bytes))?;
        state.unsynced.push((offset, bytes.to_vec()));
        state.unsynced_bytes += bytes.len() as u64;
        // The kernel may write any page early, so redb cannot tell.
        if state.unsynced_bytes > UNSYNCED.max(state.length / 8) { self.sync(state) } else { Ok(()) }
    }

    fn close(&self) -> Io {
        self.0.backend.close()
    }

    fn try_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Io<bool> {
        self.0.backend.try_lock_range(start, end)
    }

    fn try_lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> Io<bool> {
        self.0.backend.try_lock_shared_range(start, end)
    }

    fn lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Io {
        self.0.backend.lock_range(start, end)
    }

    fn lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> Io {
        self.0.backend.lock_shared_range(start, end)
    }

    fn unlock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Io {
        self.0.backend.unlock_range(start, end)
    }

    fn query_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Io<bool> {
        self.0.backend.query_lock_range(start, end)
    }
}

impl std::fmt::Debug for DbFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("DbFile").field(&self.0.name).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_transaction_is_not_kept_whole_in_memory() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        std::fs::write(&path, vec![0; 4 << 20]).unwrap();
        let file = DbFile::open(&path, 0).unwrap();
        for offset in (0..4 << 20).step_by(PAGE) {
            file.write(offset, &[1; PAGE]).unwrap();
            assert!((file.0.state.lock().unsynced.len() * PAGE) as u64 <= UNSYNCED);
        }
        assert!(std::fs::read(&path).unwrap() == vec![1; 4 << 20]);
    }
}
