use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use moorline_kernel::api::{InstanceInfo, InstanceState, Request};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::model::Fence;
use moorline_kernel::port::LogChunk;
use serde::Serialize;
use tokio::time::Instant;

use super::pulled::Pulled;
use super::{Plane, ask};

const FOLLOW_EVERY: Duration = Duration::from_millis(200);
/// How long a follower waits for the end of a line, which a progress bar or a prompt never brings.
const UNFINISHED: Duration = Duration::from_secs(1);
/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 64 << 10;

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
}

/// A workload's output, read from its hosts one instance after another, as a [`Stream`](futures::Stream).
#[derive(Debug)]
#[must_use]
pub struct Logs(Pulled<Reader, Result<LogLine, Error>>);

struct Reader {
    plane: Plane,
    workload: String,
    replica: Option<u32>,
    follow: bool,
    rounds: u64,
    /// The instances still to read in this round.
    round: VecDeque<InstanceInfo>,
    cursors: BTreeMap<Fence, Cursor>,
    lines: VecDeque<LogLine>,
}

#[derive(Debug, Default)]
struct Cursor {
    offset: u64,
    /// Unless it is followed, where the log ended when it was first read. A busy instance would never let it catch up.
    end: Option<u64>,
    partial: Vec<u8>,
    /// Since when a follower has held that back.
    partial_since: Option<Instant>,
    /// The line that is being written has been shown as far as it went.
    shown: bool,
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
            rounds: 0,
            round: Default::default(),
            cursors: Default::default(),
            lines: Default::default(),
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

    /// The next line. A host that is out of reach gives one `unreachable` error, after which reading
    /// goes on with the others. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<Result<LogLine, Error>> {
        futures::StreamExt::next(self).await
    }
}

impl Reader {
    async fn next(&mut self) -> Option<Result<LogLine, Error>> {
        loop {
            if let Some(line) = self.lines.pop_front() {
                return Some(Ok(line));
            }
            let result = match self.round.is_empty() {
                true if self.rounds > 0 && !self.follow => return None,
                true => self.begin_round().await,
                false => self.read().await,
            };
            if let Err(error) = result {
                return Some(Err(error));
            }
        }
    }

    async fn begin_round(&mut self) -> Result<(), Error> {
        if self.rounds > 0 {
            tokio::time::sleep(FOLLOW_EVERY).await;
        }
        let listed = self.plane.all_instances(Some(&self.workload)).await;
        self.rounds += 1;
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
        self.cursors = instances
            .iter()
            .filter_map(|info| info.fence)
            .map(|f| (f, old.remove(&f).unwrap_or_default()))
            .collect();
        self.round =
            instances.into_iter().filter(|info| info.fence.is_some_and(|f| !self.cursors[&f].done)).collect();
        Ok(())
    }

    async fn fetch(&mut self, fence: Fence) -> Result<LogChunk, Error> {
        let read = async |offset| ask!(self.plane, Request::Logs { fence, offset }, Logs);
        let cursor = &self.cursors[&fence];
        let chunk = read(cursor.offset).await?;
        if !self.follow && cursor.end.is_none() && !chunk.bytes.is_empty() {
            let end = read(LogChunk::END).await?.offset;
            self.cursors.get_mut(&fence).expect("it was just read").end = Some(end);
        }
        Ok(chunk)
    }

    /// Reads one chunk of the first instance in the round.
    async fn read(&mut self) -> Result<(), Error> {
        let info = self.round[0].clone();
        let (fence, node) = info.fence.zip(info.node).expect("a round holds placed instances");
        let fetched = self.fetch(fence).await;
        let cursor = self.cursors.get_mut(&fence).expect("each instance in a round has a cursor");
        let chunk = match fetched {
            Ok(chunk) => chunk,
            Err(error) => {
                self.round.pop_front();
                let told =
                    std::mem::replace(&mut cursor.unreachable, true) || error.code() == ErrorCode::NotFound;
                return if told {
                    Ok(())
                } else {
                    Err(error.code().with(format!("{}/{}: {error}", info.workload, info.replica)))
                };
            }
        };
        let reached = chunk.offset.saturating_add(chunk.bytes.len() as u64);
        let at_end = chunk.bytes.is_empty() || cursor.end.is_some_and(|end| reached >= end);
        let ended = matches!(
            info.state,
            InstanceState::Stopped
                | InstanceState::Succeeded
                | InstanceState::Failed
                | InstanceState::Refused
        );
        if cursor.offset > 0
            && let missed @ 1.. = chunk.offset.saturating_sub(cursor.offset)
        {
            cursor.partial.extend((!cursor.partial.is_empty()).then_some(b'\n'));
            cursor.partial.extend(format!("({missed} bytes of the log are missing here)\n").bytes());
        }
        cursor.offset = reached;
        cursor.unreachable = false;
        cursor.done = at_end && ended;
        // An instance that writes without pause must not keep the others from their turn.
        if at_end || chunk.bytes.len() < LONGEST_LINE && self.follow {
            self.round.pop_front();
        } else if self.follow {
            self.round.rotate_left(1);
        }
        cursor.partial.extend(chunk.bytes);
        let text = cursor.take_text(cursor.done || (at_end && !self.follow), self.follow);
        let line = |line: &str| LogLine {
            workload: info.workload.clone(),
            replica: info.replica,
            fence,
            node,
            line: line.into(),
        };
        self.lines.extend(text.lines().map(line));
        Ok(())
    }
}

impl Cursor {
    /// The whole lines that have come, or `all` of it.
    fn take_text(&mut self, all: bool, follow: bool) -> String {
        if !self.partial.is_empty() && std::mem::take(&mut self.shown) && self.partial[0] == b'\n' {
            self.partial.remove(0);
        }
        let lines = self.partial.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        if lines > 0 || self.partial.is_empty() {
            self.partial_since = None;
        }
        let whole =
            if all || (lines == 0 && self.partial.len() > LONGEST_LINE) { self.partial.len() } else { lines };
        let mut text = String::from_utf8_lossy(self.partial.drain(..whole).as_slice()).into_owned();
        if follow
            && !self.partial.is_empty()
            && self.partial_since.get_or_insert_with(Instant::now).elapsed() >= UNFINISHED
        {
            // Of a bar that redraws itself, only the last state.
            let unfinished = String::from_utf8_lossy(&self.partial);
            text += unfinished.rsplit('\r').find(|state| !state.is_empty()).unwrap_or_default();
            self.partial.clear();
            self.partial_since = None;
            self.shown = true;
        }
        text
    }
}

impl futures::Stream for Logs {
    type Item = Result<LogLine, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll(cx)
    }
}
