//! The paths of a volume's files, and errors that name them.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

pub(super) fn within(root: &Path, path: &[u8]) -> PathBuf {
    if path.is_empty() { root.to_owned() } else { root.join(OsStr::from_bytes(path)) }
}

/// The directory's path, and the last name.
pub(super) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter()
        .rposition(|byte| *byte == b'/')
        .map_or((&[], path), |slash| (&path[..slash], &path[slash + 1..]))
}

pub(super) fn joined(dir: &[u8], name: &[u8]) -> Vec<u8> {
    if dir.is_empty() { name.to_vec() } else { [dir, b"/", name].concat() }
}

pub(super) fn about(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{error}: {}", path.display()))
}

/// For a path inside a volume, which is shorter and is the same on every host.
pub(super) fn about_entry(path: &[u8]) -> impl FnOnce(io::Error) -> io::Error {
    move |error| {
        io::Error::new(
            error.kind(),
            format!(
                "`{}`: {error}",
                within(Path::new("."), path.strip_prefix(b"./").unwrap_or(path)).display()
            ),
        )
    }
}

/// An error that trying again at once would only repeat.
pub(super) fn refusal(why: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, why.to_string())
}

pub(super) fn is_refusal(error: &io::Error) -> bool {
    use io::ErrorKind::{
        FileTooLarge, InvalidFilename, PermissionDenied, QuotaExceeded, StorageFull, TooManyLinks,
        Unsupported,
    };
    matches!(
        error.kind(),
        Unsupported
            | StorageFull
            | QuotaExceeded
            | FileTooLarge
            | PermissionDenied
            | InvalidFilename
            | TooManyLinks
    )
}

/// Leads to the files of a volume that is being written. Its writer could put a link in the place of any directory, and
/// so have the node read what it may not read itself. Each directory is therefore opened from the one before.
pub(super) struct Beneath {
    root: PathBuf,
    /// The last that was opened, by its path in the volume.
    dir: Option<(Vec<u8>, OwnedFd)>,
}

impl Beneath {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), dir: None }
    }

    /// A path to the directory that leads through no link. It holds until the next call.
    pub fn dir(&mut self, path: &[u8]) -> io::Result<PathBuf> {
        if self.dir.as_ref().is_none_or(|(open, _)| open != path) {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let mut dir = rustix::fs::open(&self.root, flags, Mode::empty())?;
            for name in path.split(|byte| *byte == b'/').filter(|name| !name.is_empty()) {
                dir = rustix::fs::openat(&dir, name, flags, Mode::empty())?;
            }
            self.dir = Some((path.to_vec(), dir));
        }
        Ok(match &self.dir {
            Some((_, dir)) if cfg!(target_os = "linux") => {
                format!("/proc/self/fd/{}/.", std::os::fd::AsRawFd::as_raw_fd(dir)).into()
            }
            _ => within(&self.root, path),
        })
    }

    /// Only its last name may be a link.
    pub fn entry(&mut self, path: &[u8]) -> io::Result<PathBuf> {
        let (dir, name) = split(path);
        Ok(within(&self.dir(dir)?, name))
    }
}
