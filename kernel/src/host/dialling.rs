//! A host that was given a controller's address keeps a connection to every controller.

use std::collections::BTreeMap;

use super::Host;
use crate::base::{Addr, Instant, NodeId, Timers};
use crate::io::Io;
use crate::limits;
use crate::model::Version;

#[derive(Default)]
pub(super) struct Dialling {
    addresses: Vec<(NodeId, Addr)>,
    /// The membership that `addresses` follows.
    membership: Version,
    /// When each address was last seen to be down.
    down_since: BTreeMap<Addr, Instant>,
    timers: Timers<Addr>,
    /// When an announcement may next cause a dial.
    next_hunch: Instant,
}

impl Dialling {
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn on_heard(&mut self, from: NodeId) {
        self.down_since.retain(|addr, _| !self.addresses.iter().any(|(id, at)| *id == from && at == addr));
    }
}

impl Host {
    /// A host that has no address and does not discover dials nobody, and waits for the leader to dial it.
    pub(super) fn list_addresses(&mut self, io: &Io) {
        let named = self.enrolment.controllers.iter().filter_map(|(id, addr)| Some((*id, addr.clone()?)));
        let mut addresses: Vec<_> = named.collect();
        if let Some(membership) =
            io.allegiance.membership().filter(|_| self.discovers || !addresses.is_empty())
        {
            addresses
                .extend(membership.seats.iter().filter_map(|(id, seat)| Some((*id, seat.addr.clone()?))));
            addresses.retain(|(id, _)| *id != io.me && membership.seats.contains_key(id));
        }
        addresses.sort();
        addresses.dedup();
        let mut timers = Timers::default();
        addresses.iter().for_each(|(_, addr)| timers.set(addr.clone(), io.now));
        self.dialling =
            Dialling { addresses, membership: io.allegiance.version(), timers, ..Dialling::default() };
    }

    pub fn on_lost(&mut self, io: &mut Io, peer: NodeId) {
        let Dialling { addresses, down_since, timers, .. } = &mut self.dialling;
        for (_, addr) in addresses.iter().filter(|(id, _)| *id == peer) {
            let since = *down_since.entry(addr.clone()).or_insert(io.now);
            // A controller that comes back waits only so long for its hosts, so the pause stays short.
            let outage = (io.now - since).min(limits::HEARTBEAT * 4);
            timers.set(addr.clone(), io.now + io.entropy.backoff(outage));
        }
    }

    /// A controller may have moved. Whoever is there has to prove its key, as at any address.
    pub fn on_discovered(&mut self, io: &mut Io, peer: NodeId, addr: &Addr) {
        let lost = self.obeys(io.me, &io.allegiance, peer) && !io.can_reach(peer);
        if lost && io.now >= self.dialling.next_hunch && io.links.can_dial() {
            self.dialling.next_hunch = io.now + limits::HEARTBEAT / 4;
            io.links.dial(io.now, addr.clone());
        }
    }

    pub fn on_answered(&mut self, io: &mut Io, addr: &Addr, answered: Option<NodeId>) {
        let there = self.dialling.addresses.iter().filter(|(id, at)| at == addr && Some(*id) != answered);
        for wanted in there.map(|(id, _)| *id).collect::<Vec<_>>() {
            if !self.dialling.down_since.contains_key(addr) {
                tracing::warn!(%addr, controller = %wanted, ?answered, "the controller does not answer; retrying");
            }
            self.on_lost(io, wanted);
        }
    }

    pub(super) fn flush_dials(&mut self, io: &mut Io) {
        if self.dialling.membership != io.allegiance.version() {
            self.uplink.touch();
            self.list_addresses(io);
        }
        while let Some(addr) = self.dialling.timers.pop(io.now) {
            if self.dialling.addresses.iter().any(|(id, at)| *at == addr && !io.can_reach(*id)) {
                io.links.dial(io.now, addr);
            }
        }
    }
}
