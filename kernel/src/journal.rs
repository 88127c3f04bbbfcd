//! Batches a node's writes, and tells when each is durable.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::codec::{self, DecodeError, Kind};
use crate::base::{Error, ErrorCode, Instant};
use crate::port::{Batch, Changes, Records, StoreEvent};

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
    Invitations = 11,
    Redemptions = 12,
    Federations = 13,
    Secrets = 14,
    Exposures = 15,
    Volumes = 16,
    Retirements = 17,
    Cutovers = 18,
    JobKinds = 19,
    Jobs = 20,
    Claims = 21,
    Blobs = 22,
    Revocations = 23,
    Enrolments = 32,
    HostInstances = 33,
    Allegiance = 34,
    HostVolumes = 35,
}

impl Space {
    /// The spaces below this are the ledger's.
    pub const LEDGER_END: u8 = 32;

    pub fn of_ledger(key: &[u8]) -> Option<Self> {
        use Space::*;
        [
            Cluster,
            Nodes,
            Peers,
            Bindings,
            Workloads,
            Instances,
            Audit,
            Checkpoints,
            Rosters,
            Receipts,
            Invitations,
            Redemptions,
            Federations,
            Secrets,
            Exposures,
            Volumes,
            Retirements,
            Cutovers,
            JobKinds,
            Jobs,
            Claims,
            Blobs,
            Revocations,
        ]
        .into_iter()
        .find(|space| key.first() == Some(&(*space as u8)))
    }

    pub fn decode<K: DeserializeOwned, V: DeserializeOwned>(
        self,
        key: &[u8],
        value: &[u8],
    ) -> Result<(K, V), Error> {
        let both =
            codec::decode_bare(&key[1..]).and_then(|key| Ok((key, codec::decode(Kind::Record, value)?)));
        both.map_err(|error| {
            let newer = matches!(error, DecodeError::Version(version) if version > codec::VERSION);
            let code = if newer { ErrorCode::Incompatible } else { ErrorCode::Damaged };
            code.with(format!("a record in {self:?} cannot be read: {error}"))
        })
    }

    pub fn key(self, key: &impl Serialize) -> Vec<u8> {
        postcard::to_extend(key, vec![self as u8]).expect("our keys encode")
    }
}

impl Journal {
    pub fn write<K: Serialize, V: Serialize>(&mut self, space: Space, key: &K, value: Option<&V>) -> Ticket {
        let value = value.map(|value| codec::encode(Kind::Record, value));
        Arc::make_mut(&mut self.pending.changes).insert(space.key(key), value);
        self.issued.0 += 1;
        self.issued
    }

    /// Deletes all of the ledger's rows and writes these, in a time that does not depend on their number.
    pub fn replace_ledger(&mut self, rows: Changes) {
        self.follow_with(Batch { clear_below: Space::LEDGER_END, changes: Arc::new(rows) });
        self.issued.0 += 1;
    }

    fn follow_with(&mut self, later: Batch) {
        let (pending, mut changes) = (&mut self.pending, Arc::unwrap_or_clone(later.changes));
        if later.clear_below == 0 {
            return Arc::make_mut(&mut pending.changes).extend(changes);
        }
        for (key, value) in pending.changes.range(vec![later.clear_below]..) {
            changes.entry(key.clone()).or_insert_with(|| value.clone());
        }
        *pending =
            Batch { clear_below: later.clear_below.max(pending.clear_below), changes: Arc::new(changes) };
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
        if self.in_flight.is_some()
            || self.pending == Batch::default()
            || self.retry_at.is_some_and(|at| now < at)
        {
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
                self.follow_with(newer);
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
    records.range(vec![space as u8]..vec![space as u8 + 1]).map(move |(key, value)| space.decode(key, value))
}
