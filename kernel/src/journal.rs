//! Batches a node's writes, and tells when each is durable.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::codec::{self, DecodeError, Kind};
use crate::base::{Error, ErrorCode, Instant};
use crate::port::{Batch, Records, StoreEvent};

const RETRY: Duration = Duration::from_millis(500);

/// One batch is in flight at a time, and all that is written meanwhile shares the next sync.
#[derive(Debug, Default)]
pub(crate) struct Journal {
    pending: Batch,
    /// Kept so that a failed batch can be tried again, with the last ticket that it covers.
    in_flight: Option<(Batch, Ticket)>,
    issued: Ticket,
    durable: Ticket,
    /// The last ticket that has been tried, with or without success.
    tried: Ticket,
    retry_at: Option<Instant>,
}

/// Stands for a write, and for all before it. The default is durable from the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

/// The first byte of a record's key.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Space {
    Cluster = 1,
    Nodes = 2,
    Peers = 3,
    Bindings = 4,
    Workloads = 5,
    Instances = 6,
    Audit = 7,
    Checkpoints = 8,
    Rosters = 9,
    Receipts = 10,
    Enrolments = 32,
    HostInstances = 33,
    Allegiance = 34,
}

impl Space {
    pub fn key(self, key: &impl Serialize) -> Vec<u8> {
        postcard::to_extend(key, vec![self as u8]).expect("our keys encode")
    }
}

impl Journal {
    pub fn write<K: Serialize, V: Serialize>(&mut self, space: Space, key: &K, value: Option<&V>) -> Ticket {
        self.write_encoded(space.key(key), value.map(|value| codec::encode(Kind::Record, value)))
    }

    pub fn write_encoded(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) -> Ticket {
        self.pending.0.insert(key, value);
        self.issued.0 += 1;
        self.issued
    }

    /// The ticket of everything written so far.
    pub fn latest(&self) -> Ticket {
        self.issued
    }

    pub fn is_durable(&self, ticket: Ticket) -> bool {
        ticket <= self.durable
    }

    pub fn was_tried(&self, ticket: Ticket) -> bool {
        ticket <= self.tried
    }

    pub fn is_failing(&self) -> bool {
        self.tried > self.durable
    }

    pub fn poll_batch(&mut self, now: Instant) -> Option<Batch> {
        if self.in_flight.is_some() || self.pending.0.is_empty() || self.retry_at.is_some_and(|at| now < at) {
            return None;
        }
        self.retry_at = None;
        let batch = std::mem::take(&mut self.pending);
        self.in_flight = Some((batch.clone(), self.issued));
        Some(batch)
    }

    pub fn handle(&mut self, now: Instant, event: StoreEvent) {
        let Some((batch, ticket)) = self.in_flight.take() else { return };
        match event {
            StoreEvent::Durable => self.durable = ticket,
            StoreEvent::Failed(error) => {
                if !self.is_failing() {
                    tracing::error!(%error, "cannot write to the store; retrying");
                }
                let newer = std::mem::replace(&mut self.pending, batch);
                self.pending.0.extend(newer.0);
                self.retry_at = Some(now + RETRY);
            }
        }
        self.tried = ticket;
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.retry_at
    }
}

/// The records of one space, as they were found at start-up.
pub(crate) fn read<K: DeserializeOwned, V: DeserializeOwned>(
    records: &Records,
    space: Space,
) -> impl Iterator<Item = Result<(K, V), Error>> {
    records.range(vec![space as u8]..vec![space as u8 + 1]).map(move |(key, value)| {
        let both =
            codec::decode_bare(&key[1..]).and_then(|key| Ok((key, codec::decode(Kind::Record, value)?)));
        both.map_err(|error| {
            let newer = matches!(error, DecodeError::Version(version) if version > codec::VERSION);
            let code = if newer { ErrorCode::Incompatible } else { ErrorCode::Damaged };
            code.with(format!("a record in {space:?} cannot be read: {error}"))
        })
    })
}
