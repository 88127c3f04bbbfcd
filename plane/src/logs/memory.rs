//! A task's output, of which the end is kept in memory.

use std::collections::VecDeque;

use moorline_kernel::limits;
use moorline_kernel::model::{LogChunk, LogMark};

/// The oldest lines give way.
const LOG_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct MemoryLog {
    /// How many bytes have given way.
    start: u64,
    bytes: VecDeque<u8>,
    marks: VecDeque<LogMark>,
    /// The present run has written something.
    has_begun: bool,
}

impl MemoryLog {
    pub fn begin_run(&mut self) {
        self.has_begun = false;
    }

    pub fn append(&mut self, line: &[u8], time_ms: u64) {
        let starts_run = !std::mem::replace(&mut self.has_begun, true);
        if starts_run || self.marks.back().is_none_or(|last| last.time_ms != time_ms) {
            self.marks.push_back(LogMark { offset: self.end(), time_ms, starts_run });
        }
        self.bytes.extend(&line[line.len().saturating_sub(LOG_BYTES)..]);
        while self.bytes.len() > LOG_BYTES {
            let line =
                self.bytes.iter().position(|byte| *byte == b'\n').map_or(self.bytes.len(), |end| end + 1);
            self.bytes.drain(..line);
            self.start += line as u64;
        }
        while self.marks.get(1).is_some_and(|second| second.offset <= self.start) {
            self.marks.pop_front();
        }
    }

    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn read(&self, offset: u64) -> LogChunk {
        let offset = match offset {
            LogChunk::END => self.end(),
            // The log starts afresh with the node, so a reader may be past its end.
            _ if offset > self.end() => self.start,
            _ => offset.max(self.start),
        };
        let bytes = self.bytes.iter().skip((offset - self.start) as usize).take(limits::LOG_CHUNK_BYTES);
        let first = self.marks.partition_point(|mark| mark.offset <= offset).saturating_sub(1);
        LogChunk::new(offset, bytes.copied().collect(), self.marks.iter().skip(first).copied())
    }
}
