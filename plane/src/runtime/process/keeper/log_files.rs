//! An instance's output on disk: a few files, each named by the offset of its first byte.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use moorline_kernel::limits;
use moorline_kernel::port::LogChunk;

use crate::sys::os::private_file;

const FILE_BYTES: u64 = 2 << 20;
const FILES: usize = 4;

pub(super) struct Writer {
    dir: PathBuf,
    /// The file being written, and the offset at which it starts.
    current: Option<(File, u64)>,
    /// Nothing has been written yet, so a line that an earlier run left unfinished is still to be ended.
    is_new_run: bool,
}

fn path(dir: &Path, start: u64) -> PathBuf {
    dir.join(format!("{start:016}.log"))
}

fn starts(dir: &Path) -> Vec<u64> {
    let start = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".log")?.parse().ok();
    let mut starts: Vec<u64> = fs::read_dir(dir).into_iter().flatten().flatten().filter_map(start).collect();
    starts.sort_unstable();
    starts
}

fn ends_a_line(file: &File) -> io::Result<bool> {
    let Some(last) = file.metadata()?.len().checked_sub(1) else { return Ok(true) };
    let mut byte = [0];
    std::os::unix::fs::FileExt::read_exact_at(file, &mut byte, last).map(|()| byte == *b"\n")
}

impl Writer {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, current: None, is_new_run: true }
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let open = |start| {
            private_file().read(true).append(true).open(path(&self.dir, start)).map(|file| (file, start))
        };
        let (mut file, mut start) = match self.current.take() {
            Some(current) => current,
            None => {
                crate::sys::os::private_dir(&self.dir)?;
                let (mut file, start) = open(starts(&self.dir).pop().unwrap_or(0))?;
                if std::mem::take(&mut self.is_new_run) && !ends_a_line(&file)? {
                    file.write_all(b"\n")?;
                }
                (file, start)
            }
        };
        let length = file.metadata()?.len();
        if length >= FILE_BYTES {
            (file, start) = open(start + length)?;
            for old in starts(&self.dir).into_iter().rev().skip(FILES) {
                fs::remove_file(path(&self.dir, old))?;
            }
        }
        self.current.insert((file, start)).0.write_all(bytes)
    }
}

/// Output from `offset` on or, if that has been rotated away, from the oldest that is left.
pub(crate) fn read(dir: &Path, offset: u64) -> LogChunk {
    let starts = starts(dir);
    if offset == LogChunk::END {
        let end = |start: &u64| start + fs::metadata(path(dir, *start)).map_or(0, |file| file.len());
        return LogChunk { offset: starts.last().map_or(0, end), bytes: Vec::new() };
    }
    let holding = starts.iter().rposition(|start| *start <= offset).unwrap_or(0);
    // A file can be rotated away between the listing and the read.
    let read = |&start: &u64| {
        let mut file = File::open(path(dir, start)).ok()?;
        let offset = offset.max(start);
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(offset - start)).ok()?;
        file.take(limits::LOG_CHUNK_BYTES as u64).read_to_end(&mut bytes).ok()?;
        Some(LogChunk { offset, bytes })
    };
    starts.iter().skip(holding).find_map(read).unwrap_or(LogChunk { offset, bytes: Vec::new() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_runs_never_share_a_line() {
        let dir = tempfile::tempdir().unwrap();
        for text in ["fatal", "fatal\n", "again"] {
            Writer::new(dir.path().into()).append(text.as_bytes()).unwrap();
        }
        assert_eq!(read(dir.path(), 0).bytes, b"fatal\nfatal\nagain");
    }

    #[test]
    fn rotation_keeps_the_newest_output_at_its_own_offsets() {
        let dir = tempfile::tempdir().unwrap();
        for block in 0..20u8 {
            // A new writer each time, as after an error.
            Writer { is_new_run: false, ..Writer::new(dir.path().into()) }
                .append(&vec![block; 1 << 20])
                .unwrap();
        }
        assert_eq!(starts(dir.path()).len(), FILES);
        let mut offset = read(dir.path(), 0).offset;
        assert_eq!(offset, 12 << 20);
        while let chunk = read(dir.path(), offset)
            && !chunk.bytes.is_empty()
        {
            assert!(chunk.bytes.iter().all(|byte| u64::from(*byte) == offset >> 20));
            offset += chunk.bytes.len() as u64;
        }
        assert_eq!((offset, read(dir.path(), LogChunk::END).offset), (20 << 20, 20 << 20));
    }
}
