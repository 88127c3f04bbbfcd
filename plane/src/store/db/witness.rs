//! A small file beside a database, which says how many of its commits were acknowledged.
//!
//! After a crash, redb takes a last commit that fails its checksums for one that was cut short, and drops it. The
//! witness tells the two apart, without a second sync for each commit: it is written before a commit is acknowledged,
//! which outlasts the process, and synced about a second later, which outlasts the machine.
//!
//! It can only be behind, never ahead. So one that is missing or cannot be written stops nothing.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use crate::sys::absent_is_fine;
use crate::sys::os::private_file;

/// The count, whether a write is under way, and a checksum of both.
const LENGTH: usize = 8 + 1 + 8;

pub(super) struct Witness {
    file: Option<File>,
    commits: u64,
    writing: bool,
    unsynced: bool,
}

/// What it said when it was opened.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Testimony {
    pub commits: u64,
    /// The last process ended in the middle of a write.
    pub interrupted: bool,
}

fn encode(commits: u64, writing: bool) -> Vec<u8> {
    let body = [&commits.to_le_bytes()[..], &[writing.into()]].concat();
    [&body[..], &blake3::hash(&body).as_bytes()[..8]].concat()
}

fn decode(bytes: &[u8]) -> Option<Testimony> {
    let commits = u64::from_le_bytes(*bytes.first_chunk()?);
    let interrupted = *bytes.get(8)? != 0;
    (bytes == encode(commits, interrupted)).then_some(Testimony { commits, interrupted })
}

impl Witness {
    pub fn path(database: &Path) -> PathBuf {
        database.with_extension("commits")
    }

    pub fn remove(database: &Path) -> io::Result<()> {
        absent_is_fine(fs::remove_file(Self::path(database)))
    }

    pub fn open(database: &Path) -> (Self, Testimony) {
        let path = Self::path(database);
        let mut bytes = Vec::new();
        let file = private_file()
            .read(true)
            .open(&path)
            .and_then(|file| (&file).take(LENGTH as u64).read_to_end(&mut bytes).map(|_| file))
            .inspect_err(|error| tracing::warn!("cannot open {}: {error}", path.display()))
            .ok();
        let said = decode(&bytes).unwrap_or(Testimony { commits: 0, interrupted: !bytes.is_empty() });
        (Self { file, commits: said.commits, writing: said.interrupted, unsynced: false }, said)
    }

    pub fn is_writing(&self) -> bool {
        self.writing
    }

    pub fn begin(&mut self) {
        self.writing = true;
        self.write();
    }

    /// The database has this many commits, and all that was written to it is durable.
    pub fn end(&mut self, commits: u64) {
        self.commits = commits;
        self.writing = false;
        self.write();
    }

    fn write(&mut self) {
        if let Some(file) = &mut self.file {
            let _ = file.rewind().and_then(|()| file.write_all(&encode(self.commits, self.writing)));
            self.unsynced = true;
        }
    }

    pub fn sync(&mut self) {
        if std::mem::take(&mut self.unsynced)
            && self.file.as_ref().is_some_and(|file| file.sync_data().is_err())
        {
            self.write();
        }
    }
}
