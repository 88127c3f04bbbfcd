//! What the test and the library that it preloads both know. Each compiles this file for itself.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

/// Names the directory whose files fail.
pub const DISK: &str = "MOORLINE_FAULTY_DISK";
/// Names the directory that holds the plan, and what would survive a power cut.
pub const CONTROL: &str = "MOORLINE_FAULTY_CONTROL";
/// Milliseconds that are added to every sync of any file. It needs no plan.
pub const SLOW_SYNCS: &str = "MOORLINE_SLOW_SYNCS";
/// A file of [`WORDS`] words, which every process maps.
pub const PLAN: &str = "plan";
pub const WORDS: usize = 6;

#[derive(Clone, Copy)]
pub enum Word {
    /// A [`Fault`], or 0.
    Fault,
    /// The operations of the kind that it strikes, so far.
    Count,
    /// It begins at the operation of this number.
    At,
    /// Milliseconds for which it lasts.
    Lasts,
    /// When it began, on the monotonic clock, or 0.
    Began,
    /// While this is not 0, no thread can be started.
    NoThreads,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Writes, and new directories, fail with `ENOSPC`.
    Full = 1,
    /// Writes fail with `EIO`, after half of their bytes have landed.
    FailedWrites,
    /// Syncs fail with `EIO`. As on Linux, what they covered can still be read, and no later sync writes it.
    FailedSyncs,
    /// Every write and sync waits.
    Stall,
    /// A process that writes or syncs is killed.
    PowerCut,
}

impl Fault {
    pub const ALL: [Self; 5] =
        [Self::Full, Self::FailedWrites, Self::FailedSyncs, Self::Stall, Self::PowerCut];
}

/// The name, under [`CONTROL`], of a file's durable bytes. With the extension `dirty`, it is a list of the writes
/// since the last sync, as pairs of an offset and a length. A rename keeps the name, and a new file gets another.
pub fn shadow_name(file: &Metadata) -> String {
    let born = file.created().ok().and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok());
    format!("{}-{}", file.ino(), born.unwrap_or_default().as_nanos())
}

pub fn ranges(dirty: &[u8]) -> impl Iterator<Item = (u64, u64)> {
    let (words, _) = dirty.as_chunks::<8>();
    words
        .as_chunks()
        .0
        .iter()
        .map(|[offset, length]| (u64::from_ne_bytes(*offset), u64::from_ne_bytes(*length)))
}
