//! A node's state directory: its key, its lock, and the marker of its format and role.

use std::fs::{self, File, TryLockError};

use std::path::{Path, PathBuf};
use std::time::Duration;

use moorline_kernel::base::{Error, ErrorCode, Identity, Site};
use parking_lot::Mutex;

use crate::store;
use crate::sys::disk::{empty_folder, replace_file};
use crate::sys::key_file::{read_key, write_key};
use crate::sys::os::{self, private_dir, private_file};
use crate::sys::state_files::{FORMAT, KEY, LOCK, LOG, STORE, damaged, read_small};
use crate::sys::{absent_is_fine, io_error, random};

const FORMAT_VERSION: u32 = 3;
/// That of release 1.
const OLDEST_FORMAT: u32 = 2;
/// The folders in which a node deletes what it does not know.
const OWNED: [&str; 6] = ["instances", "logs", "cache", "blobs", "packages", "claims"];

/// Directories whose node was dropped in this process, and is still winding down.
static CLOSING: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Held by one node at a time.
#[derive(Debug)]
pub(crate) struct StateDir {
    pub path: PathBuf,
    lock: File,
}

impl StateDir {
    /// Creates the directory if need be, and locks it. This blocks.
    pub fn lock(path: &Path) -> Result<Self, Error> {
        read_role(path)?;
        private_dir(path).map_err(io_error(format_args!("cannot create {}", path.display())))?;
        let path = path.canonicalize().map_err(io_error(path.display()))?;
        let lock = private_file().open(path.join(LOCK)).map_err(io_error(path.join(LOCK).display()))?;
        // A process that was just killed, or `moorline id`, may hold the lock for a moment more.
        let mut tries = 20;
        loop {
            let closing = CLOSING.lock().contains(&path);
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path, lock }),
                Err(TryLockError::Error(error)) => return Err(io_error(path.join(LOCK).display())(error)),
                Err(TryLockError::WouldBlock) if closing || tries > 0 => tries -= i32::from(!closing),
                Err(TryLockError::WouldBlock) => {
                    return Err(
                        ErrorCode::Locked.with(format!("another node is running in {}", path.display()))
                    );
                }
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Has the next `lock` in this process wait for the node there to finish.
    pub fn mark_closing(path: &Path) {
        CLOSING.lock().push(path.to_owned());
    }

    /// The node's key, made if the directory is new.
    pub fn identity(&self) -> Result<Identity, Error> {
        self.identity_or(None)
    }

    /// The same, where the application may have a key of its own.
    pub fn identity_or(&self, given: Option<Identity>) -> Result<Identity, Error> {
        if let Some(stored) = read_identity(&self.path)? {
            return match given {
                Some(given) if given.id() != stored.id() => Err(ErrorCode::Conflict.with(format!(
                    "{} belongs to the node {}, and the key that was given is that of {}",
                    self.path.display(),
                    stored.id(),
                    given.id()
                ))),
                _ => Ok(stored),
            };
        }
        let path = self.path.join(KEY);
        if [FORMAT, STORE, LOG].iter().any(|name| self.path.join(name).exists()) {
            return Err(damaged(&path, "it is missing"));
        }
        if let Some(name) = OWNED.iter().find(|name| self.path.join(name).exists()) {
            return Err(ErrorCode::Conflict.with(format!("{} holds no node, but has its own `{name}`, which a node would clear out; use another directory", self.path.display())));
        }
        match given {
            Some(given) => self.set_key(&given).map(|()| given),
            None => self.new_key(),
        }
    }

    fn new_key(&self) -> Result<Identity, Error> {
        let identity = Identity::from_secret(&random()?);
        write_key(&self.path.join(KEY), &identity).map(|()| identity)
    }

    pub fn set_key(&self, identity: &Identity) -> Result<(), Error> {
        write_key(&self.path.join(KEY), identity)
    }

    /// Whether a node has started here before. It may start in another role only if it has really become
    /// that, by being added to the controllers or removed from them.
    pub fn is_established(&self, role: &str) -> Result<bool, Error> {
        match read_role(&self.path)? {
            Some(stored) if stored == role => self.raise_format().map(|()| true),
            Some(_) if self.path.join(LOG).exists() == (role == "controller") => {
                self.raise_format()?;
                self.establish(role).map(|()| true)
            }
            Some(stored) => Err(ErrorCode::Conflict.with(format!(
                "{} belongs to a {stored}; start it as one, or use another directory",
                self.path.display()
            ))),
            None => Ok(false),
        }
    }

    /// Marks a directory of an older format as this one's, which must come before anything here is written in the
    /// present format. A directory that cannot be converted stays as the older release can open it.
    pub fn raise_format(&self) -> Result<(), Error> {
        match read_marker(&self.path)? {
            Some((version, role)) if version < FORMAT_VERSION => {
                store::peek(&self.path.join(STORE))?;
                self.establish(&role)
            }
            _ => Ok(()),
        }
    }

    /// Whether its node founded a cluster alone, or has been started as a controller since.
    pub fn is_a_controllers(&self) -> Result<bool, Error> {
        Ok(read_role(&self.path)?.is_some_and(|role| role == "controller"))
    }

    /// Whether neither a node nor its key is here.
    pub fn is_new(&self) -> bool {
        [FORMAT, KEY, STORE, LOG].iter().chain(&OWNED).all(|name| !self.path.join(name).exists())
    }

    /// From here on, a missing file is damage.
    pub fn establish(&self, role: &str) -> Result<(), Error> {
        replace_file(&self.path.join(FORMAT), |draft| {
            fs::write(draft, format!("moorline {FORMAT_VERSION} {role}\n"))
        })
    }

    pub fn lost_marker(&self) -> Error {
        damaged(&self.path.join(FORMAT), "it is missing")
    }

    /// Replaces the key, and forgets everything that belonged to it.
    pub fn reset(&self) -> Result<Identity, Error> {
        if read_role(&self.path)?.is_none() {
            // No node has started here, so at most the key is ours.
            return self.identity().and_then(|_| self.new_key());
        }
        if self.path.join(LOG).exists() {
            let message = "holds a cluster's ledger, which a new key would cut off; to start afresh, move the directory away, and keep any volumes that it has";
            return Err(ErrorCode::Conflict.with(format!("{} {message}", self.path.display())));
        }
        // The key goes last, so that an interrupted reset leaves no state under a new key.
        for folder in ["logs", "cache", "claims"].map(|name| self.path.join(name)) {
            empty_folder(&folder).map_err(io_error(folder.display()))?;
        }
        for path in [STORE, FORMAT].map(|name| self.path.join(name)) {
            absent_is_fine(fs::remove_file(&path)).map_err(io_error(path.display()))?;
        }
        self.new_key()
    }

    /// Changes with a reboot, and differs in a copy of the directory.
    pub fn site(&self) -> Result<Site, Error> {
        let files =
            [fs::metadata(&self.path), self.lock.metadata()].map(|file| file.map(|file| os::file_id(&file)));
        let [dir, lock] = files.map(|file| file.map_err(io_error(self.path.display())));
        let hash = blake3::hash(format!("{} {:?} {:?}", crate::sys::machine::boot(), dir?, lock?).as_bytes());
        Ok(Site(u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer"))))
    }
}

impl Drop for StateDir {
    fn drop(&mut self) {
        // Closing the file is not enough while a child between fork and exec has a copy of it.
        let _ = self.lock.unlock();
        CLOSING.lock().retain(|path| *path != self.path);
    }
}

pub(crate) fn read_identity(dir: &Path) -> Result<Option<Identity>, Error> {
    read_role(dir).and_then(|_| read_key(&dir.join(KEY)))
}

fn read_role(dir: &Path) -> Result<Option<String>, Error> {
    Ok(read_marker(dir)?.map(|(_, role)| role))
}

/// The directory's format, and its node's role.
fn read_marker(dir: &Path) -> Result<Option<(u32, String)>, Error> {
    let path = dir.join(FORMAT);
    let Some(text) = read_small(&path)? else { return Ok(None) };
    let words: Vec<&str> = text.split_whitespace().collect();
    match (&words[..], words.get(1).and_then(|version| version.parse::<u32>().ok())) {
        (["moorline", _, role @ ("controller" | "host")], Some(version @ OLDEST_FORMAT..=FORMAT_VERSION)) => Ok(Some((version, (*role).to_owned()))),
        (["moorline", ..], Some(version)) if version > FORMAT_VERSION => {
            Err(ErrorCode::Incompatible.with(format!(
                "{} has format {version}, from a newer Moorline; this one reads up to format {FORMAT_VERSION}",
                dir.display()
            )))
        }
        _ => Err(damaged(&path, "it is not a format marker")),
    }
}
