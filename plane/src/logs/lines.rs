//! Cuts the chunks of one log into lines, each with the time of its first byte.

use std::time::Duration;

use moorline_kernel::model::LogChunk;
use tokio::time::Instant;

/// How long a follower waits for the end of a line, which a progress bar or a prompt never brings.
const UNFINISHED: Duration = Duration::from_secs(1);
/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 64 << 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Line {
    pub offset: u64,
    pub time_ms: Option<u64>,
    pub starts_run: bool,
    pub text: String,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Lines {
    /// Where the next chunk begins.
    offset: u64,
    /// The line that has begun, with its bytes so far.
    partial: Option<(Line, Vec<u8>, Instant)>,
    /// What comes before the next line end is left out: the reader began in the middle of that line.
    skips: bool,
    /// The line that is being written has been shown as far as it went.
    shown: bool,
}

impl Lines {
    /// For a reader that begins at the start of a line.
    pub fn at(offset: u64) -> Self {
        Self { offset, ..Self::default() }
    }

    /// For one that begins anywhere, and wants only whole lines.
    pub fn after(offset: u64) -> Self {
        Self { offset, skips: offset > 0, ..Self::default() }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Where another reader would begin, to get all that this one has yet to give.
    pub fn resume_at(&self) -> u64 {
        self.partial.as_ref().map_or(self.offset, |(line, ..)| line.offset)
    }

    /// The lines that the chunk completes.
    pub fn push(&mut self, chunk: &LogChunk) -> Vec<Line> {
        let mut lines = Vec::new();
        let marks = chunk.marks.as_deref().unwrap_or_default();
        let begin = |offset: u64| {
            let mark = marks[..marks.partition_point(|mark| mark.offset <= offset)].last();
            let starts_run = mark.is_some_and(|mark| mark.starts_run && mark.offset == offset);
            Line { offset, time_ms: mark.map(|mark| mark.time_ms), starts_run, text: String::new() }
        };
        if self.offset > 0 && !self.skips && chunk.offset > self.offset {
            lines.extend(self.finish());
            let text = format!("({} bytes of the log are missing here)", chunk.offset - self.offset);
            lines.push(Line { offset: self.offset, starts_run: false, text, ..begin(chunk.offset) });
        }
        self.offset = chunk.offset;
        let mut rest = &chunk.bytes[..];
        while !rest.is_empty() {
            let room = LONGEST_LINE - self.partial.as_ref().map_or(0, |(_, bytes, _)| bytes.len());
            let end = rest.iter().take(room + 1).position(|byte| *byte == b'\n');
            let (piece, after) = rest.split_at(end.map_or(room.min(rest.len()), |end| end + 1));
            let was_shown = std::mem::take(&mut self.shown) && piece == b"\n";
            if self.skips {
                self.skips = end.is_none();
            } else if !was_shown {
                self.partial
                    .get_or_insert_with(|| (begin(self.offset), Vec::new(), Instant::now()))
                    .1
                    .extend(piece);
                if end.is_some() || !after.is_empty() {
                    lines.extend(self.finish());
                }
            }
            self.offset = self.offset.saturating_add(piece.len() as u64);
            rest = after;
        }
        lines
    }

    /// The line that has begun, as far as it goes.
    pub fn finish(&mut self) -> Option<Line> {
        let (line, bytes, _) = self.partial.take()?;
        Some(Line { text: String::from_utf8_lossy(&bytes).lines().next().unwrap_or_default().into(), ..line })
    }

    /// The same, if it has stayed unfinished for a while. Of a bar that redraws itself, only the last state.
    pub fn overdue(&mut self) -> Option<Line> {
        self.partial.as_ref().filter(|(_, _, since)| since.elapsed() >= UNFINISHED)?;
        self.shown = true;
        let line = self.finish()?;
        Some(Line { text: line.text.rsplit('\r').find(|state| !state.is_empty())?.into(), ..line })
    }
}

#[cfg(test)]
mod tests {
    use moorline_kernel::model::LogMark;

    use super::*;

    #[test]
    fn a_line_has_the_time_of_its_first_byte_however_the_log_is_cut() {
        let text = b"one\r\ntwo\n\nthree";
        let marks = [(0, true), (2, false), (9, true)].map(|(offset, starts_run)| LogMark {
            offset,
            time_ms: 100 + offset,
            starts_run,
        });
        for size in 1..=text.len() {
            let mut lines = Lines::default();
            let mut all = Vec::new();
            for bytes in text.chunks(size) {
                all.extend(lines.push(&LogChunk::new(lines.offset(), bytes.into(), marks)));
            }
            assert_eq!(lines.resume_at(), 10);
            all.extend(lines.finish());
            let all =
                Vec::from_iter(all.iter().map(|line| (&*line.text, line.time_ms.unwrap(), line.starts_run)));
            assert_eq!(
                all,
                [("one", 100, true), ("two", 102, false), ("", 109, true), ("three", 109, false)]
            );
        }
    }

    #[test]
    fn a_long_line_comes_in_pieces_and_a_gap_is_named() {
        let mut lines = Lines::at(5);
        let bytes = [&[b'x'; 2 * LONGEST_LINE][..], b"\n"].concat();
        let all = lines.push(&LogChunk::new(12, bytes, []));
        assert_eq!(all[0].text, "(7 bytes of the log are missing here)");
        assert_eq!(Vec::from_iter(all[1..].iter().map(|line| line.text.len())), [LONGEST_LINE; 2]);
    }
}
