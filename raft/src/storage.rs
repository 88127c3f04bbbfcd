//! openraft's log storage.
//!
//! openraft does nothing else while a call here is under way, so only the saving of a vote waits for the disk. Every
//! other change takes effect in memory at once, and joins the next write. So a leader sends an entry while it syncs
//! it, entries that arrive during one sync share the next, and a full disk holds up no heartbeat.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use futures::channel::oneshot;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::TypeConfigExt;
use openraft::{LogIdOptionExt, LogState, RaftLogReader};
use parking_lot::Mutex;

use crate::disk::{Change, DiskRequest, Row, within};
use crate::format::{Head, decode_entry, encode_entry};
use crate::output::{Output, Outputs};
use crate::types::{Entry, LogId, Meta, Types, Vote};

/// Bytes of entries in one append, unless a single entry is larger.
const APPEND_BYTES: usize = 512 << 10;

#[derive(Clone)]
pub(crate) struct Storage {
    state: Arc<Mutex<State>>,
    outputs: Outputs,
}

struct State {
    /// As it will be once every change is written.
    head: Head,
    tail: Tail,
    queued: Vec<Change>,
    /// Those who wait for the queued changes, and for the write in progress.
    waiting: Vec<IOFlushed<Types>>,
    writing: Option<Vec<IOFlushed<Types>>>,
    /// How many writes have been begun.
    writes: u64,
    is_saving_vote: bool,
    reads: VecDeque<oneshot::Sender<Vec<Row>>>,
}

/// The last entries of the log, which include all that are not yet on the disk.
#[derive(Default)]
struct Tail {
    first: u64,
    /// Each with the number of the write that stores it.
    rows: VecDeque<(u64, Row)>,
    bytes: usize,
}

impl Tail {
    fn end(&self) -> u64 {
        self.first + self.rows.len() as u64
    }

    fn push(&mut self, index: u64, write: u64, row: Row) {
        if index != self.end() {
            self.drop_from(index);
            if self.rows.is_empty() {
                self.first = index;
            }
        }
        self.bytes += row.len();
        self.rows.push_back((write, row));
    }

    fn drop_first(&mut self) {
        self.bytes -= self.rows.pop_front().map_or(0, |(_, row)| row.len());
        self.first += 1;
    }

    fn drop_before(&mut self, index: u64) {
        while self.first < index.min(self.end()) {
            self.drop_first();
        }
        self.first = self.first.max(index);
    }

    fn drop_from(&mut self, index: u64) {
        while self.end() > index.max(self.first) {
            self.bytes -= self.rows.pop_back().map_or(0, |(_, row)| row.len());
        }
        self.first = self.first.min(index);
    }

    fn read(&self, indexes: &Range<u64>, bytes: usize) -> Vec<Row> {
        let place = |index: u64| (index.clamp(self.first, self.end()) - self.first) as usize;
        let start = place(indexes.start);
        within(bytes, self.rows.range(start..place(indexes.end).max(start)).map(|(_, row)| row))
    }
}

impl State {
    fn drop_through(&mut self, through: LogId) {
        if Some(through) <= self.head.purged {
            return;
        }
        self.head.purged = Some(through);
        if self.head.last.next_index() <= through.index + 1 {
            self.head.last = Some(through);
        }
        self.tail.drop_before(through.index + 1);
        self.queued.extend([Change::purged(through), Change::Remove(0..through.index + 1)]);
    }

    fn drop_after(&mut self, last: Option<LogId>) {
        if self.head.last.next_index() <= last.next_index() {
            return;
        }
        self.head.last = last.max(self.head.purged);
        self.tail.drop_from(last.next_index());
        self.queued.push(Change::Remove(last.next_index()..u64::MAX));
    }
}

impl Storage {
    pub fn new(head: Head, outputs: Outputs) -> Self {
        let mut state = State {
            tail: Tail { first: head.last.next_index(), ..Tail::default() },
            head,
            queued: Vec::new(),
            waiting: Vec::new(),
            writing: None,
            writes: 0,
            is_saving_vote: false,
            reads: VecDeque::new(),
        };
        // Release 1 recorded a snapshot in one write and dropped what it replaces in another, so it could crash in between.
        if let Some(through) = state.head.compaction.last_log_id.filter(|id| Some(*id) > state.head.last) {
            state.drop_after(None);
            state.drop_through(through);
        }
        Self { state: Arc::new(Mutex::new(state)), outputs }
    }

    /// Set before it is durable, and so before anyone can count it.
    pub fn vote(&self) -> Option<Vote> {
        self.state.lock().head.vote
    }

    pub fn is_saving_vote(&self) -> bool {
        self.state.lock().is_saving_vote
    }

    pub fn compaction(&self) -> Meta {
        self.state.lock().head.compaction.clone()
    }

    pub fn compacted(&self) -> u64 {
        self.state.lock().head.compacted()
    }

    /// Of the entries on the disk.
    pub fn bytes(&self) -> u64 {
        self.state.lock().head.bytes
    }

    /// Asks the disk for all the changes that wait, unless it is still writing. Says whether it did.
    pub fn begin_write(&self) -> bool {
        let mut state = self.state.lock();
        if state.writing.is_some() || state.queued.is_empty() {
            return false;
        }
        state.writing = Some(std::mem::take(&mut state.waiting));
        state.writes += 1;
        self.outputs.push(Output::Disk(DiskRequest::Write(std::mem::take(&mut state.queued))));
        true
    }

    pub fn on_written(&self, bytes: u64) {
        let mut state = self.state.lock();
        state.head.bytes = bytes;
        for waiter in state.writing.take().expect("a write was outstanding") {
            waiter.io_completed(Ok(()));
        }
    }

    pub fn on_read(&self, rows: Vec<Row>) {
        let _ = self.state.lock().reads.pop_front().expect("a read was outstanding").send(rows);
    }

    /// Lets go of durable entries up to `applied`, until no more than `bytes` are in memory.
    pub fn trim(&self, applied: u64, bytes: usize) {
        let mut state = self.state.lock();
        let durable = state.writes - u64::from(state.writing.is_some());
        let tail = &mut state.tail;
        while tail.bytes > bytes && tail.first <= applied && tail.rows[0].0 <= durable {
            tail.drop_first();
        }
    }

    /// The point of compaction only ever moves forward.
    pub fn record_compaction(&self, meta: &Meta) {
        let mut state = self.state.lock();
        if meta.last_log_id >= state.head.compaction.last_log_id {
            state.head.compaction = meta.clone();
            state.queued.push(Change::compacted(meta));
        }
    }

    /// Records another's snapshot, and drops what it replaces, in one write.
    pub async fn install(&self, meta: &Meta) -> io::Result<()> {
        self.record_compaction(meta);
        if let Some(through) = meta.last_log_id {
            self.state.lock().drop_through(through);
        }
        self.written().await
    }

    /// Waits until the changes so far are durable.
    async fn written(&self) -> io::Result<()> {
        let (sender, written) = Types::oneshot();
        self.notify(IOFlushed::signal(sender));
        written.await.map_err(io::Error::other)?
    }

    fn notify(&self, waiter: IOFlushed<Types>) {
        let state = &mut *self.state.lock();
        match &mut state.writing {
            _ if !state.queued.is_empty() => state.waiting.push(waiter),
            Some(waiting) => waiting.push(waiter),
            None => waiter.io_completed(Ok(())),
        }
    }

    /// The first of the entries, and as many more as fit in `bytes`.
    async fn entries(&self, indexes: Range<u64>, bytes: usize) -> io::Result<Vec<Entry>> {
        let (older, newer) = {
            let mut state = self.state.lock();
            let on_disk =
                indexes.start.max(state.head.purged.next_index())..indexes.end.min(state.tail.first);
            let older = (!on_disk.is_empty()).then(|| {
                let (sender, rows) = oneshot::channel();
                state.reads.push_back(sender);
                self.outputs.push(Output::Disk(DiskRequest::Read { indexes: on_disk, bytes }));
                rows
            });
            // A read of the disk that stops early must not be followed by these.
            let follows = older.is_none() || bytes == usize::MAX;
            (older, if follows { state.tail.read(&indexes, bytes) } else { Vec::new() })
        };
        let older = match older {
            Some(rows) => rows.await.map_err(io::Error::other)?,
            None => Vec::new(),
        };
        older.iter().chain(&newer).map(|row| decode_entry(row).map_err(io::Error::other)).collect()
    }
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let start = match range.start_bound() {
            Bound::Included(index) => *index,
            Bound::Excluded(index) => index.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(index) => index.saturating_add(1),
            Bound::Excluded(index) => *index,
            Bound::Unbounded => u64::MAX,
        };
        self.entries(start..end, usize::MAX).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.entries(start..end, APPEND_BYTES).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.vote())
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let head = &self.state.lock().head;
        Ok(LogState { last_purged_log_id: head.purged, last_log_id: head.last })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        {
            let mut state = self.state.lock();
            state.head.vote = Some(*vote);
            state.is_saving_vote = true;
            state.queued.push(Change::vote(*vote));
        }
        let written = self.written().await;
        self.state.lock().is_saving_vote = false;
        written
    }

    async fn append<I: IntoIterator<Item = Entry> + Send>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        {
            let state = &mut *self.state.lock();
            for entry in entries {
                let id = entry.log_id;
                let row = encode_entry(entry);
                state.head.last = Some(id);
                state.tail.push(id.index, state.writes + 1, row.clone());
                state.queued.push(Change::Append(id.index, row));
            }
        }
        self.notify(flushed);
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.state.lock().drop_after(last);
        Ok(())
    }

    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        self.state.lock().drop_through(through);
        Ok(())
    }
}
