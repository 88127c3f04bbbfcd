//! Batches a node's writes, and tells when each is durable and how the disk is doing.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::codec::Kind;
use crate::base::{Error, Instant};
use crate::format::{TableId, numbered};
use crate::port::{Batch, Changes, Records, StoreEvent};

/// A batch that takes this long has met a disk that hangs.
const HUNG: Duration = Duration::from_secs(5);

/// After this long without a write, an empty batch finds out whether the disk still answers.
const PROBE_AFTER: Duration = Duration::from_secs(20);

/// A disk with less room than this is full.
const LEAST_ROOM: u64 = 1 << 20;

/// One batch is in flight at a time, and all that is written meanwhile shares the next sync.
#[derive(Debug)]
pub(crate) struct Journal {
    pending: Batch,
    in_flight: Option<InFlight>,
    issued: Ticket,
    durable: Ticket,
    /// Why batches do not land. It stands until one lands promptly, so that a disk which crawls does not flap.
    stalled: Option<String>,
    probe_at: Instant,
    room: u64,
}

#[derive(Debug)]
struct InFlight {
    /// The last ticket that it covers.
    ticket: Ticket,
    /// Absent once it is known to have stalled.
    hung_at: Option<Instant>,
}

/// Stands for a write, and for all before it. The default is durable from the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

impl Journal {
    pub fn new(now: Instant) -> Self {
        Self {
            pending: Batch::default(),
            in_flight: None,
            issued: Ticket::default(),
            durable: Ticket::default(),
            stalled: None,
            probe_at: now + PROBE_AFTER,
            room: u64::MAX,
        }
    }

    pub fn write<K: Serialize, V: numbered::Value>(
        &mut self,
        table: TableId,
        key: &K,
        value: Option<&V>,
    ) -> Ticket {
        let value = value.map(|value| numbered::encode(Kind::Row, value));
        Arc::make_mut(&mut self.pending.changes).insert(table.key(key), value);
        self.issued.0 += 1;
        self.issued
    }

    /// Deletes all of the ledger's rows and writes these, in a time that does not depend on their number.
    pub fn replace_ledger(&mut self, mut rows: Changes) {
        for (key, value) in self.pending.changes.range(vec![TableId::LEDGER_END]..) {
            rows.insert(key.clone(), value.clone());
        }
        self.pending = Batch { clear_below: TableId::LEDGER_END, changes: Arc::new(rows) };
        self.issued.0 += 1;
    }

    /// The ticket of everything written so far.
    pub fn latest(&self) -> Ticket {
        self.issued
    }

    pub fn is_durable(&self, ticket: Ticket) -> bool {
        ticket <= self.durable
    }

    /// Whether waiting any longer for this write is pointless: it is durable, or the disk has stalled.
    pub fn was_tried(&self, ticket: Ticket) -> bool {
        self.is_durable(ticket) || self.stalled.is_some()
    }

    /// Whether writes do not land.
    pub fn is_stalled(&self) -> bool {
        self.stalled.is_some()
    }

    /// Whether the disk is unfit for new work. On a full one, records still land, out of their reserve.
    pub fn is_failing(&self) -> bool {
        self.is_stalled() || self.room < LEAST_ROOM
    }

    /// The bytes that new work may take.
    pub fn room(&self) -> u64 {
        self.room.saturating_sub(LEAST_ROOM)
    }

    /// Counts bytes against the room, until the store next says how much there is.
    pub fn spend(&mut self, bytes: u64) {
        self.room -= bytes.min(self.room());
    }

    pub fn poll_batch(&mut self, now: Instant) -> Option<Batch> {
        if self.in_flight.is_some() || (self.pending == Batch::default() && now < self.probe_at) {
            return None;
        }
        self.in_flight = Some(InFlight { ticket: self.issued, hung_at: Some(now + HUNG) });
        Some(std::mem::take(&mut self.pending))
    }

    /// Says whether there is news for those who wait on the disk. An error means that the node cannot go on.
    pub fn handle(&mut self, now: Instant, event: StoreEvent) -> Result<bool, Error> {
        match event {
            StoreEvent::Durable => self.on_durable(now),
            StoreEvent::Stalled(why) => self.stall(why),
            StoreEvent::Room(room) => {
                match (std::mem::replace(&mut self.room, room) < LEAST_ROOM, room < LEAST_ROOM) {
                    (false, true) => tracing::error!("the disk is full; this node takes no new work"),
                    (true, false) => tracing::info!("the disk has room again"),
                    _ => return Ok(false),
                }
            }
            StoreEvent::Failed(error) => return Err(error),
        }
        Ok(true)
    }

    fn on_durable(&mut self, now: Instant) {
        let Some(InFlight { ticket, hung_at }) = self.in_flight.take() else { return };
        self.durable = ticket;
        let prompt = hung_at.is_some();
        if prompt && self.stalled.take().is_some() {
            tracing::info!("the store can be written again");
        }
        self.probe_at = if prompt { now + PROBE_AFTER } else { now };
    }

    fn stall(&mut self, why: String) {
        let Some(in_flight) = &mut self.in_flight else { return };
        in_flight.hung_at = None;
        if self.stalled.is_none() {
            tracing::error!("cannot write to the store: {why}; this node takes no new work");
        }
        self.stalled = Some(why);
    }

    /// Says whether the batch in flight has just been found to hang.
    pub fn notice_hang(&mut self, now: Instant) -> bool {
        let hung = self.in_flight.as_ref().and_then(|batch| batch.hung_at).is_some_and(|at| at <= now);
        if hung {
            self.stall("the disk does not answer".into());
        }
        hung
    }

    /// The process stood still, so the time that has passed says nothing against the disk.
    pub fn on_pause(&mut self, now: Instant) {
        if let Some(InFlight { hung_at: Some(at), .. }) = &mut self.in_flight {
            *at = now + HUNG;
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.in_flight.as_ref().map_or(Some(self.probe_at), |batch| batch.hung_at)
    }
}

/// The rows of one table, as they were found at start-up.
pub(crate) fn read_rows<K: DeserializeOwned, V: numbered::Value>(
    records: &Records,
    table: TableId,
) -> impl Iterator<Item = Result<(K, V), Error>> {
    let rows =
        records.range(table.prefix().to_vec()..).take_while(move |(key, _)| key.starts_with(&table.prefix()));
    rows.map(move |(key, value)| Ok((table.decode_key(key)?, table.decode_row(value)?)))
}
