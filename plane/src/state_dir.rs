//! A node's state directory: its key, its lock, and the marker of its format and role.

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io;

use std::path::{Path, PathBuf};
use std::time::Duration;

use moorline_kernel::base::{Error, ErrorCode, Identity, Site};
use parking_lot::Mutex;

use crate::disk::{absent_is_fine, empty_folder, replace_file};
use crate::os::{self, private_dir, private_file};
use crate::ports::io_error;

const FORMAT_VERSION: u32 = 2;
pub(crate) const STORE: &str = "store.redb";
pub(crate) const LOG: &str = "log.redb";
pub(crate) const SOCKET: &str = "admin.sock";
const FORMAT: &str = "format";
const KEY: &str = "key";
const LOCK: &str = "lock";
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

    pub fn is_locked(path: &Path) -> bool {
        File::open(path.join(LOCK))
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Has the next `lock` in this process wait for the node there to finish.
    pub fn mark_closing(path: &Path) {
        CLOSING.lock().push(path.to_owned());
    }

    /// The node's key, made if the directory is new.
    pub fn identity(&self) -> Result<Identity, Error> {
        if let Some(identity) = read_identity(&self.path)? {
            return Ok(identity);
        }
        let path = self.path.join(KEY);
        if [FORMAT, STORE, LOG].iter().any(|name| self.path.join(name).exists()) {
            return Err(damaged(&path, "it is missing"));
        }
        if let Some(name) = OWNED.iter().find(|name| self.path.join(name).exists()) {
            return Err(ErrorCode::Conflict.with(format!("{} holds no node, but has its own `{name}`, which a node would clear out; use another directory", self.path.display())));
        }
        self.new_key()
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
            Some(stored) if stored == role => Ok(true),
            Some(_) if self.path.join(LOG).exists() == (role == "controller") => {
                self.establish(role).map(|()| true)
            }
            Some(stored) => Err(ErrorCode::Conflict.with(format!(
                "{} belongs to a {stored}; start it as one, or use another directory",
                self.path.display()
            ))),
            None => Ok(false),
        }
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
            let message = "holds a cluster's ledger, which a new key would cut off; delete the directory to start afresh";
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
        let hash = blake3::hash(format!("{} {:?} {:?}", crate::machine::boot(), dir?, lock?).as_bytes());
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

pub(crate) fn write_key(path: &Path, identity: &Identity) -> Result<(), Error> {
    // Any 32 bytes are a key, so without the id a flipped bit would pass for another node.
    replace_file(path, |draft| {
        fs::write(draft, format!("{}\n{}\n", hex::encode(identity.secret()), identity.id()))
    })
}

pub(crate) fn read_identity(dir: &Path) -> Result<Option<Identity>, Error> {
    read_role(dir).and_then(|_| read_key(&dir.join(KEY)))
}

pub(crate) fn read_key(path: &Path) -> Result<Option<Identity>, Error> {
    let path = path.to_owned();
    let Some(text) = read_small(&path)? else { return Ok(None) };
    let (mut words, mut secret) = (text.split_whitespace(), [0; 32]);
    hex::decode_to_slice(words.next().unwrap_or_default(), &mut secret)
        .map_err(|_| damaged(&path, "it does not begin with 64 hex digits"))?;
    let identity = Identity::from_secret(&secret);
    if !words.eq([identity.id().to_string()]) {
        return Err(damaged(&path, "its key does not match the id after it"));
    }
    if fs::metadata(&path).is_ok_and(|metadata| os::is_open_to_others(&metadata)) {
        tracing::warn!(path = %path.display(), "others could read the node's key; making it owner-only");
        os::set_mode(&path, 0o600).map_err(io_error(path.display()))?;
    }
    Ok(Some(identity))
}

fn read_role(dir: &Path) -> Result<Option<String>, Error> {
    let path = dir.join(FORMAT);
    let Some(text) = read_small(&path)? else { return Ok(None) };
    let words: Vec<&str> = text.split_whitespace().collect();
    match (&words[..], words.get(1).and_then(|version| version.parse::<u32>().ok())) {
        (["moorline", _, role @ ("controller" | "host")], Some(FORMAT_VERSION)) => Ok(Some((*role).to_owned())),
        (["moorline", ..], Some(version)) if version > FORMAT_VERSION => {
            Err(ErrorCode::Incompatible.with(format!(
                "{} has format {version}, from a newer Moorline; this one reads up to format {FORMAT_VERSION}",
                dir.display()
            )))
        }
        _ => Err(damaged(&path, "it is not a format marker")),
    }
}

fn read_small(path: &Path) -> Result<Option<String>, Error> {
    let read = File::open(path).and_then(|file| io::read_to_string(io::Read::take(file, 4096)));
    match read {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(damaged(path, error)),
        Err(error) => Err(io_error(path.display())(error)),
    }
}

pub(crate) fn damaged(path: &Path, why: impl Display) -> Error {
    ErrorCode::Damaged.with(format!(
        "{} is damaged: {why}. To rebuild the node from its cluster, move {STORE}, {LOG} and {FORMAT} aside \
         and start it as a host; if it was the only controller, restore a backup",
        path.display()
    ))
}

pub(crate) fn random() -> Result<[u8; 32], Error> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| ErrorCode::Io.with(format!("no randomness: {error}")))?;
    Ok(bytes)
}

pub(crate) fn random_number() -> Result<u64, Error> {
    Ok(u64::from_le_bytes(*random()?.first_chunk().expect("there are 32 bytes")))
}
