//! The data in a file, and the holes between.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

/// The first run of data that ends after `offset`.
pub(super) fn next_data(file: &File, offset: u64) -> io::Result<Option<Range<u64>>> {
    let found = rustix::fs::seek(file, SeekFrom::Data(offset))
        .and_then(|start| Ok(start..rustix::fs::seek(file, SeekFrom::Hole(start))?));
    match found {
        Ok(data) => Ok(Some(data)),
        Err(Errno::NXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Replaces `bytes` with as much of that part of the file as there is.
pub(super) fn read_part(file: &File, offset: u64, length: usize, bytes: &mut Vec<u8>) -> io::Result<()> {
    bytes.resize(length, 0);
    let mut filled = 0;
    while filled < length
        && let read @ 1.. = file.read_at(&mut bytes[filled..], offset + filled as u64)?
    {
        filled += read;
    }
    bytes.truncate(filled);
    Ok(())
}

#[cfg(target_os = "linux")]
pub(super) fn punch(file: &File, hole: Range<u64>) -> io::Result<()> {
    use rustix::fs::FallocateFlags;
    Ok(rustix::fs::fallocate(
        file,
        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        hole.start,
        hole.end - hole.start,
    )?)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn punch(_: &File, _: Range<u64>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Sets the disk to work on what is new, and frees the memory of what it has finished. So the last sync, on which
/// durability rests, has little to do, and a large file keeps using the same few pages of the cache.
pub(super) fn write_behind(file: &File) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
    #[cfg(not(target_os = "linux"))]
    let _ = file;
}
