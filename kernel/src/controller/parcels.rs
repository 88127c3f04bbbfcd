//! Long messages between controllers. Only a few pieces of one are under way at a time, so a snapshot
//! or a large entry holds up the heartbeats and leases behind it by no more than those pieces.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{Instant, NodeId};
use crate::limits;
use crate::wire::ToPeerController;

/// Pieces of one parcel that may be unacknowledged.
const WINDOW: usize = 4;
/// A parcel that has lost a piece is given up. Whoever wanted it sent tries again.
const IDLE: Duration = Duration::from_secs(3);
/// Parcels under way in each direction.
const OPEN: usize = 64;

#[derive(Debug)]
pub(super) struct Parcels {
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
    /// Pieces that overtook an earlier one, by offset.
    early: BTreeMap<u64, Vec<u8>>,
    moved: Instant,
}

impl Parcels {
    pub fn new(chunk_bytes: usize) -> Self {
        Self { chunk_bytes, outgoing: BTreeMap::new(), incoming: BTreeMap::new() }
    }

    /// Returns the first pieces to send.
    pub fn begin(&mut self, now: Instant, to: NodeId, parcel: u64, bytes: Vec<u8>) -> Vec<ToPeerController> {
        if self.outgoing.len() < OPEN {
            self.outgoing
                .insert((to, parcel), Outgoing { bytes, sent: 0, unacknowledged: Vec::new(), moved: now });
        }
        self.on_got(now, to, parcel, u64::MAX)
    }

    /// Returns the next pieces to send.
    pub fn on_got(&mut self, now: Instant, from: NodeId, parcel: u64, offset: u64) -> Vec<ToPeerController> {
        let Some(out) = self.outgoing.get_mut(&(from, parcel)) else { return Vec::new() };
        out.unacknowledged.retain(|sent| *sent != offset);
        out.moved = now;
        let mut pieces = Vec::new();
        while out.unacknowledged.len() < WINDOW && out.sent < out.bytes.len() {
            let (offset, length) = (out.sent as u64, out.bytes.len() as u64);
            let bytes = out.bytes[out.sent..out.bytes.len().min(out.sent + self.chunk_bytes)].to_vec();
            out.sent += bytes.len();
            out.unacknowledged.push(offset);
            pieces.push(ToPeerController::Piece { parcel, length, offset, bytes });
        }
        if out.unacknowledged.is_empty() {
            self.outgoing.remove(&(from, parcel));
        }
        pieces
    }

    /// Returns the parcel, if this piece completes it.
    pub fn on_piece(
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
        let parcel = self.incoming.entry(key).or_default();
        if offset >= parcel.bytes.len() as u64 && parcel.early.len() < OPEN {
            parcel.moved = now;
            parcel.early.insert(offset, bytes);
        }
        while let Some(next) = parcel.early.remove(&(parcel.bytes.len() as u64)) {
            parcel.bytes.extend(next);
        }
        (parcel.bytes.len() as u64 >= length).then(|| self.incoming.remove(&key))?.map(|parcel| parcel.bytes)
    }

    /// Whether a long message to or from `peer` is making progress.
    pub fn is_busy_with(&self, peer: NodeId) -> bool {
        self.outgoing.keys().chain(self.incoming.keys()).any(|(other, _)| *other == peer)
    }

    pub fn expire(&mut self, now: Instant) {
        self.outgoing.retain(|_, parcel| now < parcel.moved + IDLE);
        self.incoming.retain(|_, parcel| now < parcel.moved + IDLE);
    }

    pub fn len(&self) -> usize {
        self.outgoing.len() + self.incoming.len()
    }
}
