//! The names of the files in a state directory, and what to say when one of them is damaged.

use std::fmt::Display;
use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;

use moorline_kernel::base::{Error, ErrorCode};

use super::io_error;

pub(crate) const STORE: &str = "store.redb";
pub(crate) const LOG: &str = "log.redb";
pub(crate) const SOCKET: &str = "admin.sock";
pub(crate) const FORMAT: &str = "format";
pub(crate) const KEY: &str = "key";
pub(crate) const PROTECTIONS: &str = "protections.json";
pub(crate) const BLOBS: &str = "blobs";
pub(crate) const LOCK: &str = "lock";

/// Whether a node is running in the directory.
pub(crate) fn is_locked(path: &Path) -> bool {
    File::open(path.join(LOCK))
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

pub(crate) fn read_small(path: &Path) -> Result<Option<String>, Error> {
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
