//! Reading a workload's output from its hosts, merged by time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use moorline_kernel::api::{InstanceInfo, InstanceState, Request};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::limits;
use moorline_kernel::model::{Fence, LogChunk};
use serde::Serialize;

use super::jobs::passes;
use super::pulled::Pulled;
use super::{Plane, ask};
use crate::logs::{Line, Lines};

const FOLLOW_EVERY: Duration = Duration::from_millis(200);
/// How far from its end a log is first looked at, for its last lines.
const FIRST_LOOK: u64 = 16 << 10;

/// One line of an instance's output. Standard output and standard error are one stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LogLine {
    /// The workload's name.
    pub workload: String,
    /// The replica's number.
    pub replica: u32,
    /// The instance's fence.
    pub fence: Fence,
    /// Its host.
    pub node: NodeId,
    /// The text, without its line end. It may hold control characters.
    pub line: String,
    /// When it was written, by its host's clock, in milliseconds since 1970. What release 1 wrote has no time.
    pub time_ms: Option<u64>,
    /// How many bytes the instance had written before it.
    pub offset: u64,
    /// Whether it is the first line of a run.
    pub starts_run: bool,
}

/// A workload's output, as a [`Stream`](futures::Stream). Its instances' lines are merged by time, as far as their
/// hosts' clocks agree.
#[derive(Debug)]
#[must_use]
pub struct Logs(Pulled<Reader, Result<LogLine, Error>>);

/// It reads in rounds. The first has what was written before it began, and each later one what has come since.
struct Reader {
    plane: Plane,
    workload: String,
    replica: Option<u32>,
    follow: bool,
    tail: Option<usize>,
    since_ms: Option<u64>,
    rounds: u64,
    cursors: BTreeMap<Fence, Cursor>,
    /// The instances that have to be read before it is known whose line is next.
    unread: Vec<Fence>,
    /// Those that have a line ready, by its time.
    heads: BTreeSet<(Option<u64>, Fence)>,
    /// The last lines so far, which are given out when the first round ends.
    kept: VecDeque<LogLine>,
    /// An instance has more than this round took of it.
    is_behind: bool,
}

struct Cursor {
    info: InstanceInfo,
    lines: Lines,
    ready: VecDeque<Line>,
    /// Where the log ended when it was first read. A busy instance would never let the first round catch up.
    end: Option<u64>,
    /// This round has more to read of it.
    has_more: bool,
    /// The instance has ended, and has been read to its end.
    done: bool,
    unreachable: bool,
}

impl Plane {
    /// The output that a workload's hosts have kept so far, of its ended instances too.
    pub fn logs(&self, workload: &str) -> Logs {
        let reader = Reader {
            plane: self.clone(),
            workload: workload.into(),
            replica: None,
            follow: false,
            tail: None,
            since_ms: None,
            rounds: 0,
            cursors: BTreeMap::new(),
            unread: Vec::new(),
            heads: BTreeSet::new(),
            kept: VecDeque::new(),
            is_behind: false,
        };
        Logs(Pulled::new(reader, |mut reader| Box::pin(async move { reader.next().await })))
    }
}

impl Logs {
    /// If `true`, goes on with new output and new instances until the workload is unloaded.
    pub fn follow(mut self, follow: bool) -> Self {
        self.0.reader().follow = follow;
        self
    }

    /// Reads one replica only. One that has no instance is `not-found`, unless it is followed.
    pub fn replica(mut self, replica: u32) -> Self {
        self.0.reader().replica = Some(replica);
        self
    }

    /// Of what has been written so far, only this many lines, the last.
    pub fn tail(mut self, lines: usize) -> Self {
        self.0.reader().tail = Some(lines);
        self
    }

    /// Leaves out the lines that were written before then.
    pub fn since(mut self, time: SystemTime) -> Self {
        self.0.reader().since_ms =
            Some(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64);
        self
    }

    /// The next line. A host that is out of reach gives one `unreachable` error, after which reading
    /// goes on with the others. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<Result<LogLine, Error>> {
        futures::StreamExt::next(self).await
    }
}

impl Reader {
    async fn next(&mut self) -> Option<Result<LogLine, Error>> {
        loop {
            let step = if let Some(fence) = self.unread.pop() {
                self.read(fence).await
            } else if let Some(line) = self.take_earliest() {
                let Some(most) = self.tail.filter(|_| self.rounds == 1) else { return Some(Ok(line)) };
                self.kept.push_back(line);
                self.kept.drain(..self.kept.len().saturating_sub(most));
                continue;
            } else if let Some(line) = self.kept.pop_front() {
                return Some(Ok(line));
            } else if self.rounds > 0 && !self.follow {
                return None;
            } else {
                self.begin_round().await
            };
            if let Err(error) = step {
                return Some(Err(error));
            }
        }
    }

    fn take_earliest(&mut self) -> Option<LogLine> {
        let (_, fence) = self.heads.pop_first()?;
        let cursor = self.cursors.get_mut(&fence).expect("it has a line");
        let Line { offset, time_ms, starts_run, text } = cursor.ready.pop_front().expect("it has a line");
        let InstanceInfo { workload, replica, node, .. } = &cursor.info;
        let node = node.expect("it has been placed");
        let line = LogLine {
            workload: workload.clone(),
            replica: *replica,
            fence,
            node,
            line: text,
            time_ms,
            offset,
            starts_run,
        };
        self.file(fence);
        Some(line)
    }

    /// Puts the instance where it is next needed.
    fn file(&mut self, fence: Fence) {
        let cursor = &self.cursors[&fence];
        match cursor.ready.front() {
            Some(line) => _ = self.heads.insert((line.time_ms, fence)),
            None if cursor.has_more => self.unread.push(fence),
            None => {}
        }
    }

    async fn begin_round(&mut self) -> Result<(), Error> {
        if self.rounds > 0 && !std::mem::take(&mut self.is_behind) {
            tokio::time::sleep(FOLLOW_EVERY).await;
        }
        let listed = self.plane.all_instances(Some(&self.workload)).await;
        self.rounds += 1;
        if self.rounds > 1 && listed.as_ref().is_err_and(passes) {
            return Ok(());
        }
        self.follow &= listed.is_ok();
        let mut instances = match listed {
            Err(error) if error.code() == ErrorCode::NotFound && self.rounds > 1 => return Ok(()),
            listed => listed?,
        };
        if let Some(replica) = self.replica {
            instances.retain(|info| info.replica == replica);
            if instances.is_empty() && !self.follow {
                let why =
                    format!("`{}` has no instance of replica {replica}, current or ended", self.workload);
                return Err(ErrorCode::NotFound.with(why));
            }
        }
        let mut old = std::mem::take(&mut self.cursors);
        for (fence, info) in instances.into_iter().rev().filter_map(|info| Some((info.fence?, info))) {
            let cursor = match old.remove(&fence) {
                Some(cursor) => Cursor { info, has_more: !cursor.done, ..cursor },
                None => Cursor {
                    info,
                    lines: Lines::default(),
                    ready: VecDeque::new(),
                    end: None,
                    has_more: true,
                    done: false,
                    unreachable: false,
                },
            };
            self.cursors.insert(fence, cursor);
            self.file(fence);
        }
        Ok(())
    }

    async fn fetch(&self, fence: Fence, offset: u64) -> Result<LogChunk, Error> {
        ask!(self.plane, Request::Logs { fence, offset }, Logs)
    }

    /// Goes back from the end of a log until it has the lines that are wanted.
    async fn seek(&self, fence: Fence, end: u64) -> Result<Lines, Error> {
        let (mut start, mut step, mut line_ends) = (end, FIRST_LOOK, 0);
        while start > step && (self.tail.is_some() || self.since_ms.is_some()) {
            let chunk = self.fetch(fence, start - step).await?;
            if chunk.offset > start - step {
                break;
            }
            line_ends += chunk.bytes.iter().take(step as usize).filter(|byte| **byte == b'\n').count();
            start -= step;
            let written_ms = chunk.marks.iter().flatten().next().map(|mark| mark.time_ms);
            if self.tail.is_some_and(|lines| line_ends > lines)
                || written_ms.zip(self.since_ms).is_some_and(|(at, since)| at < since)
            {
                return Ok(Lines::after(start));
            }
            step = (step * 4).min(limits::LOG_CHUNK_BYTES as u64);
        }
        Ok(Lines::default())
    }

    async fn next_chunk(&mut self, fence: Fence) -> Result<LogChunk, Error> {
        if self.rounds == 1 && self.cursors[&fence].end.is_none() {
            let end = self.fetch(fence, LogChunk::END).await?.offset;
            let lines = self.seek(fence, end).await?;
            let cursor = self.cursors.get_mut(&fence).expect("it was just read");
            cursor.end = Some(end);
            cursor.lines = lines;
        }
        self.fetch(fence, self.cursors[&fence].lines.offset()).await
    }

    /// Reads one chunk.
    async fn read(&mut self, fence: Fence) -> Result<(), Error> {
        let fetched = self.next_chunk(fence).await;
        let cursor = self.cursors.get_mut(&fence).expect("each instance in a round has a cursor");
        let chunk = match fetched {
            Ok(chunk) => chunk,
            Err(error) => {
                cursor.has_more = false;
                let is_passing = self.follow && passes(&error);
                let told = is_passing
                    || std::mem::replace(&mut cursor.unreachable, true)
                    || error.code() == ErrorCode::NotFound;
                let InstanceInfo { workload, replica, .. } = &cursor.info;
                return if told {
                    Ok(())
                } else {
                    Err(error.code().with(format!("{workload}/{replica}: {error}")))
                };
            }
        };
        let has_ended = matches!(
            cursor.info.state,
            InstanceState::Stopped
                | InstanceState::Succeeded
                | InstanceState::Failed
                | InstanceState::Refused
        );
        let is_backlog = cursor.end.is_some_and(|end| self.rounds == 1 && chunk.end() < end);
        cursor.unreachable = false;
        // In a later round each has one chunk, so that one which writes without pause keeps no other from its turn.
        cursor.has_more = is_backlog && !chunk.bytes.is_empty();
        cursor.done = has_ended && (chunk.bytes.is_empty() || (self.rounds == 1 && !is_backlog));
        self.is_behind |= chunk.bytes.len() >= FIRST_LOOK as usize;
        let mut lines = cursor.lines.push(&chunk);
        if cursor.done || (!cursor.has_more && !self.follow) {
            lines.extend(cursor.lines.finish());
        } else if self.follow {
            lines.extend(cursor.lines.overdue());
        }
        cursor
            .ready
            .extend(lines.into_iter().filter(|line| line.time_ms.is_none() || line.time_ms >= self.since_ms));
        self.file(fence);
        Ok(())
    }
}

impl futures::Stream for Logs {
    type Item = Result<LogLine, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll(cx)
    }
}
