//! A host that was given a controller's address keeps a connection to every controller.

use std::collections::BTreeMap;

use super::enrolment::Enrolment;
use crate::base::{Addr, Error, Instant, NodeId, Timers};
use crate::io::Io;
use crate::limits;
use crate::model::Version;

#[derive(Default)]
pub(crate) struct Dialling {
    /// It looks for other nodes, and so also dials the controllers that it learns of.
    discovers: bool,
    addresses: Vec<(NodeId, Addr)>,
    /// The membership that `addresses` follows.
    membership: Version,
    /// When each address was last seen to be down.
    down_since: BTreeMap<Addr, Instant>,
    timers: Timers<Addr>,
    /// When an announcement may next cause a dial.
    next_hunch: Instant,
    /// The controllers that last spoke another protocol. One of release 1 hangs up as soon as it has said so.
    mismatches: BTreeMap<NodeId, Error>,
}

impl Dialling {
    /// A host that has no address and does not discover dials nobody, and waits for the leader to dial it.
    pub fn new(io: &Io, enrolment: &Enrolment, discovers: bool) -> Self {
        let named = enrolment.named().iter().filter_map(|(id, addr)| Some((*id, addr.clone()?)));
        let mut addresses: Vec<_> = named.collect();
        if let Some(membership) = io.membership.membership().filter(|_| discovers || !addresses.is_empty()) {
            addresses.extend(
                membership.members.iter().filter_map(|(id, member)| Some((*id, member.addr.clone()?))),
            );
            addresses.retain(|(id, _)| membership.members.contains_key(id));
        }
        addresses.retain(|(id, _)| *id != io.me);
        addresses.sort();
        addresses.dedup();
        let mut timers = Timers::default();
        for (_, addr) in &addresses {
            timers.set(addr.clone(), io.now);
        }
        Self { discovers, addresses, membership: io.membership.version(), timers, ..Self::default() }
    }

    pub fn restart(&mut self, io: &Io, enrolment: &Enrolment) {
        *self = Self::new(io, enrolment, self.discovers);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn on_mismatch(&mut self, controller: NodeId, problem: &Error) {
        if self.mismatches.insert(controller, problem.clone()).is_none() {
            tracing::warn!("{problem}");
        }
    }

    pub fn mismatch(&self, controller: NodeId) -> Option<&Error> {
        self.mismatches.get(&controller)
    }

    pub fn on_heard(&mut self, from: NodeId) {
        self.mismatches.remove(&from);
        self.down_since.retain(|addr, _| !self.addresses.iter().any(|(id, at)| *id == from && at == addr));
    }

    pub fn on_lost(&mut self, io: &mut Io, peer: NodeId) {
        let Self { addresses, down_since, timers, .. } = self;
        for (_, addr) in addresses.iter().filter(|(id, _)| *id == peer) {
            let since = *down_since.entry(addr.clone()).or_insert(io.now);
            // A controller that comes back waits only so long for its hosts, so the pause stays short.
            let outage = (io.now - since).min(limits::HEARTBEAT * 4);
            timers.set(addr.clone(), io.now + io.entropy.backoff(outage));
        }
    }

    /// A controller may have moved. Whoever is there has to prove its key, as at any address.
    pub fn on_discovered(&mut self, io: &mut Io, enrolment: &Enrolment, peer: NodeId, addr: &Addr) {
        let lost = enrolment.obeys(io, peer) && !io.can_reach(peer);
        if lost && io.now >= self.next_hunch && io.links.can_dial() {
            self.next_hunch = io.now + limits::HEARTBEAT / 4;
            io.links.dial(io.now, addr.clone());
        }
    }

    pub fn on_answered(&mut self, io: &mut Io, addr: &Addr, answered: Option<NodeId>) {
        let there = self.addresses.iter().filter(|(id, at)| at == addr && Some(*id) != answered);
        for wanted in there.map(|(id, _)| *id).collect::<Vec<_>>() {
            if !self.down_since.contains_key(addr) {
                tracing::warn!(%addr, controller = %wanted, ?answered, "the controller does not answer; retrying");
            }
            self.on_lost(io, wanted);
        }
    }

    /// Says whether the controllers have changed.
    pub fn flush(&mut self, io: &mut Io, enrolment: &Enrolment) -> bool {
        let changed = self.membership != io.membership.version();
        if changed {
            self.restart(io, enrolment);
        }
        while let Some(addr) = self.timers.pop(io.now) {
            if self.addresses.iter().any(|(id, at)| *at == addr && !io.can_reach(*id)) {
                io.links.dial(io.now, addr);
            }
        }
        changed
    }
}
