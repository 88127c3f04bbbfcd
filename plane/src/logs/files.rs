//! A process's output on disk: a few files, each named by the offset of its first byte. Beside each is a file of
//! marks, which say when its bytes were written.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use moorline_kernel::limits;
use moorline_kernel::model::{LogChunk, LogMark};

use crate::sys::os::{private_dir, private_file};

/// A file is left for the next once it, or its marks, have this many bytes.
const FILE_BYTES: u64 = 2 << 20;
const FILES: usize = 4;
/// An offset, and a time whose highest bit says that a run starts.
const MARK_BYTES: usize = 16;
const STARTS_RUN: u64 = 1 << 63;

#[cfg_attr(not(unix), expect(dead_code, reason = "only a keeper writes them"))]
pub(crate) struct Writer {
    dir: PathBuf,
    current: Option<Current>,
    /// Nothing has been written yet, so a line that an earlier run left unfinished is still to be ended.
    is_new_run: bool,
}

/// The file that is being written.
struct Current {
    start: u64,
    text: File,
    marks: File,
}

fn path(dir: &Path, start: u64, extension: &str) -> PathBuf {
    dir.join(format!("{start:016}.{extension}"))
}

fn starts(dir: &Path) -> Vec<u64> {
    let start = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".log")?.parse().ok();
    let mut starts: Vec<u64> = fs::read_dir(dir).into_iter().flatten().flatten().filter_map(start).collect();
    starts.sort_unstable();
    starts
}

fn ends_a_line(mut file: &File) -> io::Result<bool> {
    let Some(last) = file.metadata()?.len().checked_sub(1) else { return Ok(true) };
    let mut byte = [0];
    file.seek(SeekFrom::Start(last))?;
    file.read_exact(&mut byte).map(|()| byte == *b"\n")
}

impl Current {
    fn open(dir: &Path, start: u64) -> io::Result<Self> {
        let open = |extension| private_file().read(true).append(true).open(path(dir, start, extension));
        Ok(Self { start, text: open("log")?, marks: open("marks")? })
    }
}

#[cfg_attr(not(unix), expect(dead_code, reason = "only a keeper writes them"))]
impl Writer {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, current: None, is_new_run: true }
    }

    /// `times` say when the bytes from each position on were written. The first is for position 0.
    pub fn append(&mut self, bytes: &[u8], times: &[(usize, u64)]) -> io::Result<()> {
        let mut current = match self.current.take() {
            Some(current) => current,
            None => {
                private_dir(&self.dir)?;
                let mut current = Current::open(&self.dir, starts(&self.dir).pop().unwrap_or(0))?;
                if self.is_new_run && !ends_a_line(&current.text)? {
                    current.text.write_all(b"\n")?;
                }
                current
            }
        };
        let mut length = current.text.metadata()?.len();
        let mut marked = current.marks.metadata()?.len();
        if length > 0 && length.max(marked) >= FILE_BYTES {
            current = Current::open(&self.dir, current.start + length)?;
            length = 0;
            marked = 0;
            for old in starts(&self.dir).into_iter().rev().skip(FILES) {
                fs::remove_file(path(&self.dir, old, "log"))?;
                let _ = fs::remove_file(path(&self.dir, old, "marks"));
            }
        } else if marked % MARK_BYTES as u64 != 0 {
            marked -= marked % MARK_BYTES as u64;
            current.marks.set_len(marked)?;
        }
        let current = self.current.insert(current);
        let mut marks = Vec::with_capacity(times.len() * MARK_BYTES);
        for (position, time_ms) in times {
            let flag = if std::mem::take(&mut self.is_new_run) { STARTS_RUN } else { 0 };
            marks.extend((current.start + length + *position as u64).to_le_bytes());
            marks.extend((time_ms | flag).to_le_bytes());
        }
        // They go first, so that no reader finds the bytes without them. A full disk must not leave them ahead of the bytes.
        let _ = current.marks.write_all(&marks);
        current.text.write_all(bytes).inspect_err(|_| _ = current.marks.set_len(marked))
    }
}

/// Output from `offset` on or, if that has been rotated away, from the oldest that is left.
pub(crate) fn read(dir: &Path, offset: u64) -> LogChunk {
    let starts = starts(dir);
    if offset == LogChunk::END {
        let end = |start: &u64| start + fs::metadata(path(dir, *start, "log")).map_or(0, |file| file.len());
        return LogChunk::empty(starts.last().map_or(0, end));
    }
    let holding = starts.iter().rposition(|start| *start <= offset).unwrap_or(0);
    // A file can be rotated away between the listing and the read.
    let read = |&start: &u64| {
        let mut file = File::open(path(dir, start, "log")).ok()?;
        let offset = offset.max(start);
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(offset - start)).ok()?;
        file.take(limits::LOG_CHUNK_BYTES as u64).read_to_end(&mut bytes).ok()?;
        let marks =
            (!bytes.is_empty()).then(|| marks_from(&path(dir, start, "marks"), offset).ok()).flatten();
        Some(LogChunk::new(offset, bytes, marks.into_iter().flatten()))
    };
    starts.iter().skip(holding).find_map(read).unwrap_or(LogChunk::empty(offset))
}

/// From the one that `offset` falls under.
fn marks_from(path: &Path, offset: u64) -> io::Result<impl Iterator<Item = LogMark> + use<>> {
    let mut file = File::open(path)?;
    let (mut low, mut high) = (0, file.metadata()?.len() / MARK_BYTES as u64);
    while high - low > 1 {
        let middle = low.midpoint(high);
        file.seek(SeekFrom::Start(middle * MARK_BYTES as u64))?;
        if next_mark(&mut file)?.offset <= offset { low = middle } else { high = middle }
    }
    file.seek(SeekFrom::Start(low * MARK_BYTES as u64))?;
    let mut reader = BufReader::new(file);
    Ok(std::iter::from_fn(move || next_mark(&mut reader).ok()))
}

fn next_mark(file: &mut impl Read) -> io::Result<LogMark> {
    let mut halves = [[0; MARK_BYTES / 2]; 2];
    file.read_exact(halves.as_flattened_mut())?;
    let [offset, time] = halves.map(u64::from_le_bytes);
    Ok(LogMark { offset, time_ms: time & !STARTS_RUN, starts_run: time & STARTS_RUN != 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_runs_never_share_a_line() {
        let dir = tempfile::tempdir().unwrap();
        for text in ["fatal", "fatal\n", "again"] {
            Writer::new(dir.path().into()).append(text.as_bytes(), &[(0, 7)]).unwrap();
        }
        assert_eq!(read(dir.path(), 0).bytes, b"fatal\nfatal\nagain");
    }

    #[test]
    fn rotation_keeps_the_newest_output_at_its_own_offsets() {
        let dir = tempfile::tempdir().unwrap();
        for block in 0..20u8 {
            // A new writer each time, as after an error.
            Writer { is_new_run: false, ..Writer::new(dir.path().into()) }
                .append(&vec![block; 1 << 20], &[])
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
