//! Keeps a copy from filling the disk that the node and other work need.

use std::io;
use std::path::Path;

use moorline_kernel::base::units;

use super::paths::refusal;
use crate::sys::os::{disk_room, disk_size};

/// A twentieth of the disk is left free, or this if that is less.
const MARGIN: u64 = 256 << 20;
/// What a file takes beside its data, roughly.
pub(super) const PER_FILE: u64 = 4 << 10;

/// Refuses if the file system of `dir` has no room for so many bytes more.
pub(super) fn check_room(dir: &Path, bytes: u64) -> io::Result<()> {
    let Some((room, size)) = disk_room(dir).zip(disk_size(dir)).filter(|_| bytes > 0) else { return Ok(()) };
    let spare = room.saturating_sub(MARGIN.min(size / 20));
    if bytes > spare {
        let mebibytes = |bytes: u64| units::size(bytes.next_multiple_of(1 << 20));
        return Err(refusal(format_args!(
            "there is no room: the copy needs {} more, and the disk can spare {}",
            mebibytes(bytes),
            units::size(spare >> 20 << 20)
        )));
    }
    Ok(())
}
