//! Leases for exclusive instances.
//!
//! A host counts its lease from when it sent the heartbeat that asked. The leader grants only after a
//! quorum has confirmed it, in a round that began after the heartbeat arrived, so any later leader
//! took over after the lease began. Each leader then waits a whole lease from its own last grant, or
//! from its own start, and so outwaits every lease that any leader gave.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::fleet::{Fleet, Watch};
use super::leader::Leader;
use crate::base::{Instant, NodeId};
use crate::io::Io;
use crate::ledger::{Ledger, Phase};
use crate::port::{Effect, LogCommand};
use crate::wire::{Session, ToHost};

/// A slow round does not hold up the next for longer than this.
const OVERLAP: Duration = Duration::from_millis(200);
const ROUNDS: usize = 16;

type Requests = BTreeMap<NodeId, (Session, u64)>;

#[derive(Debug, Default)]
pub(super) struct Leases {
    waiting: Requests,
    rounds: VecDeque<(u64, Instant, Requests)>,
}

impl Leases {
    pub fn request(&mut self, host: NodeId, session: Session, seq: u64) {
        self.waiting.insert(host, (session, seq));
    }

    pub fn flush(&mut self, io: &mut Io, term: u64) {
        if self.waiting.is_empty()
            || self.rounds.back().is_some_and(|(_, began, _)| io.now < *began + OVERLAP)
        {
            return;
        }
        if self.rounds.len() == ROUNDS {
            self.rounds.pop_front();
        }
        // Random, so that an answer to an earlier reign's round cannot pass for this one's.
        let id = io.entropy.u64();
        self.rounds.push_back((id, io.now, std::mem::take(&mut self.waiting)));
        io.effects.push_back(Effect::Log(LogCommand::Confirm { id, term }));
    }
}

impl Leader {
    pub fn on_confirmed(&mut self, io: &mut Io, ledger: &Ledger, id: u64, leading: bool) {
        let Some(position) = self.leases.rounds.iter().position(|round| round.0 == id) else { return };
        let (_, _, requests) = self.leases.rounds.remove(position).expect("it was just found");
        for (host, (session, seq)) in requests.into_iter().filter(|_| leading) {
            let mut fences = Vec::new();
            for (fence, _) in
                ledger.instances_on(host).filter(|(_, row)| row.lease.is_some() && row.phase == Phase::Active)
            {
                if let Some(watch) = self.fleet.watches.get_mut(&fence).filter(|watch| !watch.revoked) {
                    watch.leased_at = io.now;
                    fences.push(fence);
                }
            }
            io.tell_host(host, ToHost::Lease { session, seq, fences });
        }
    }
}

impl Fleet {
    /// When the instance has certainly stopped, if no clock runs more than 4% fast or slow.
    pub fn lease_over_at(&self, watch: &Watch, lease: Duration) -> Instant {
        watch.leased_at.max(self.listening_since) + lease + lease / 10 + Duration::from_millis(250)
    }
}
