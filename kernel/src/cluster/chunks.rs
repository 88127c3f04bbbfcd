//! Long messages between controllers. Only a few chunks of one are under way at a time, so a snapshot
//! or a large entry holds up the heartbeats and leases behind it by no more than those chunks.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{Instant, NodeId};
use crate::limits;
use crate::wire::ToPeerController;

/// Chunks of one long message that may be unacknowledged.
const WINDOW: usize = 4;
/// A long message that has lost a chunk is given up. Whoever wanted it sent tries again.
const IDLE: Duration = Duration::from_secs(3);
/// Long messages under way in each direction.
const OPEN: usize = 64;

#[derive(Debug)]
pub(crate) struct Chunks {
    pub chunk_bytes: usize,
    outgoing: BTreeMap<(NodeId, u64), Outgoing>,
    incoming: BTreeMap<(NodeId, u64), Incoming>,
}

#[derive(Debug)]
struct Outgoing {
    bytes: Vec<u8>,
    sent: usize,
    unacknowledged: Vec<u64>,
    moved: Instant,
}

#[derive(Debug, Default)]
struct Incoming {
    bytes: Vec<u8>,
    /// Chunks that overtook an earlier one, by offset.
    early: BTreeMap<u64, Vec<u8>>,
    moved: Instant,
}

impl Chunks {
    pub fn new(chunk_bytes: usize) -> Self {
        Self { chunk_bytes, outgoing: BTreeMap::new(), incoming: BTreeMap::new() }
    }

    /// Returns the first chunks to send.
    pub fn begin(
        &mut self,
        now: Instant,
        to: NodeId,
        message_id: u64,
        bytes: Vec<u8>,
    ) -> Vec<ToPeerController> {
        if self.outgoing.len() < OPEN {
            self.outgoing.insert(
                (to, message_id),
                Outgoing { bytes, sent: 0, unacknowledged: Vec::new(), moved: now },
            );
        }
        self.on_got(now, to, message_id, u64::MAX)
    }

    /// Returns the next chunks to send.
    pub fn on_got(
        &mut self,
        now: Instant,
        from: NodeId,
        message_id: u64,
        offset: u64,
    ) -> Vec<ToPeerController> {
        let Some(out) = self.outgoing.get_mut(&(from, message_id)) else { return Vec::new() };
        out.unacknowledged.retain(|sent| *sent != offset);
        out.moved = now;
        let mut chunks_due = Vec::new();
        while out.unacknowledged.len() < WINDOW && out.sent < out.bytes.len() {
            let offset = out.sent as u64;
            let length = out.bytes.len() as u64;
            let bytes = out.bytes[out.sent..out.bytes.len().min(out.sent + self.chunk_bytes)].to_vec();
            out.sent += bytes.len();
            out.unacknowledged.push(offset);
            chunks_due.push(ToPeerController::Chunk { message_id, length, offset, bytes });
        }
        if out.unacknowledged.is_empty() {
            self.outgoing.remove(&(from, message_id));
        }
        chunks_due
    }

    /// Returns the long message, if this chunk completes it.
    pub fn on_chunk(
        &mut self,
        now: Instant,
        key: (NodeId, u64),
        length: u64,
        offset: u64,
        bytes: Vec<u8>,
    ) -> Option<Vec<u8>> {
        let within =
            length <= limits::LONG_MESSAGE_BYTES as u64 && offset.checked_add(bytes.len() as u64)? <= length;
        if !within || (self.incoming.len() >= OPEN && !self.incoming.contains_key(&key)) {
            return None;
        }
        let message_id = self.incoming.entry(key).or_default();
        if offset >= message_id.bytes.len() as u64 && message_id.early.len() < OPEN {
            message_id.moved = now;
            message_id.early.insert(offset, bytes);
        }
        while let Some(next) = message_id.early.remove(&(message_id.bytes.len() as u64)) {
            message_id.bytes.extend(next);
        }
        (message_id.bytes.len() as u64 >= length)
            .then(|| self.incoming.remove(&key))?
            .map(|message_id| message_id.bytes)
    }

    /// Whether a long message to or from `peer` is making progress.
    pub fn is_busy_with(&self, peer: NodeId) -> bool {
        self.outgoing.keys().chain(self.incoming.keys()).any(|(other, _)| *other == peer)
    }

    pub fn expire(&mut self, now: Instant) {
        self.outgoing.retain(|_, message_id| now < message_id.moved + IDLE);
        self.incoming.retain(|_, message_id| now < message_id.moved + IDLE);
    }

    pub fn len(&self) -> usize {
        self.outgoing.len() + self.incoming.len()
    }
}
