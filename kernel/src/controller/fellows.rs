//! A controller's dealings with the others: a connection to each, pings, and the log's messages.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Controller;
use super::parcels::Parcels;
use crate::base::codec::{self, Kind};
use crate::base::{Addr, ClusterId, Instant, NodeId};
use crate::io::Io;
use crate::limits;
use crate::model::{Chain, Membership, Version};
use crate::port::{Effect, LogCommand};
use crate::wire::{Message, Ping, ToHost, ToPeerController};

pub(super) const PING: Duration = Duration::from_millis(500);

pub(super) struct Fellows {
    pub parcels: Parcels,
    /// The last ping from each.
    pub heard: BTreeMap<NodeId, (Instant, Ping)>,
    pub ping_at: Instant,
    pub relay_at: Instant,
    pub dialling: BTreeSet<Addr>,
}

impl Fellows {
    pub fn new(now: Instant, chunk_bytes: usize) -> Self {
        let parcels = Parcels::new(chunk_bytes);
        Self { parcels, heard: BTreeMap::new(), ping_at: now, relay_at: now, dialling: BTreeSet::new() }
    }
}

impl Controller {
    /// The newest membership known here, which is ahead of the ledger's while that catches up.
    pub fn membership<'a>(&'a self, io: &'a Io) -> &'a Membership {
        io.allegiance.membership().unwrap_or(&self.ledger.cluster.membership)
    }

    fn era(&self, io: &Io) -> (ClusterId, u32) {
        (io.allegiance.cluster().unwrap_or(self.ledger.cluster.id), self.membership(io).version.epoch)
    }

    pub(super) fn others(&self, io: &Io) -> Vec<NodeId> {
        self.membership(io).seats.keys().copied().filter(|id| *id != io.me).collect()
    }

    pub fn follow(&self, io: &mut Io, chain: &Chain) {
        if chain.cluster == self.ledger.cluster.id {
            let seats = &self.ledger.cluster.membership.seats;
            io.allegiance.follow(&mut io.journal, chain, |signer| seats.contains_key(&signer));
        }
    }

    pub(super) fn tell(&mut self, io: &mut Io, to: NodeId, message: ToPeerController) {
        if !io.links.is_connected(to) {
            return;
        }
        let (cluster, epoch) = self.era(io);
        let whole = codec::encode(Kind::Message, &Message::ToPeerController { cluster, epoch, message });
        if whole.len() <= self.fellows.parcels.chunk_bytes {
            return io.links.send(to, whole);
        }
        if whole.len() > limits::LONG_MESSAGE_BYTES {
            return tracing::error!(%to, bytes = whole.len(), "a message to another controller is too long to send");
        }
        let pieces = self.fellows.parcels.begin(io.now, to, io.entropy.u64(), whole);
        self.tell_briefly(io, to, pieces);
    }

    fn tell_briefly(&self, io: &mut Io, to: NodeId, messages: impl IntoIterator<Item = ToPeerController>) {
        let (cluster, epoch) = self.era(io);
        messages
            .into_iter()
            .for_each(|message| io.send(to, &Message::ToPeerController { cluster, epoch, message }));
    }

    fn ping(&self, io: &Io) -> ToPeerController {
        ToPeerController::Ping(Ping {
            membership: io.allegiance.version(),
            applied: self.log_is_open.then_some(self.ledger.cluster.version),
            stalled: self.stalled.is_some() || io.journal.is_failing(),
            addr: io.addr.clone(),
            seeds: self.seeds.clone(),
            lacking: self.stock.lacking(),
        })
    }

    /// Tells a node that knows the membership `known` of those that it has missed.
    pub(super) fn send_chain(&self, io: &mut Io, to: NodeId, known: Version) {
        if known < self.ledger.cluster.membership.version {
            io.tell_host(to, ToHost::Chain(self.ledger.chain_after(known)));
        }
    }

    pub fn on_fellow(&mut self, io: &mut Io, from: NodeId, era: (ClusterId, u32), message: ToPeerController) {
        let mine = self.era(io);
        let is_fellow = era == mine && self.membership(io).seats.contains_key(&from);
        if let ToPeerController::Ping(ping) = &message
            && era.0 == mine.0
        {
            // This is how a controller that slept learns who has joined, or that it was removed.
            self.send_chain(io, from, ping.membership);
            if !is_fellow && ping.membership > io.allegiance.version() {
                self.tell_briefly(io, from, [self.ping(io)]);
            }
        }
        if !is_fellow {
            return io.refuse(from, "not a controller of this cluster and epoch");
        }
        match message {
            ToPeerController::Ping(ping) => {
                self.with_leader(|leader, ledger| {
                    leader.seating.hear(from, io.now, &ping);
                    leader.assess(io, ledger, from);
                });
                self.fellows.heard.insert(from, (io.now, ping));
            }
            ToPeerController::Log(bytes) if self.log_is_open => {
                io.effects.push_back(Effect::Log(LogCommand::Receive { from, bytes }));
            }
            ToPeerController::Call { caller, actor, request } if caller.node == from => {
                self.serve(io, caller, actor, *request)
            }
            ToPeerController::Answer { caller, reply } => self.on_answer(io, caller, reply),
            ToPeerController::Events(events) => io.effects.extend(events.into_iter().map(Effect::Event)),
            ToPeerController::Fetch if self.ledger.is_founded() => self.lend(io, from),
            ToPeerController::NextPage { snapshot, number } => self.on_next_page(io, from, snapshot, number),
            ToPeerController::Holding(held) => self.on_holding(io, from, &held),
            ToPeerController::Page(page) => self.on_page(io, from, page),
            ToPeerController::Got { parcel, offset } => {
                let pieces = self.fellows.parcels.on_got(io.now, from, parcel, offset);
                self.tell_briefly(io, from, pieces);
            }
            ToPeerController::Piece { parcel, length, offset, bytes } => {
                self.tell_briefly(io, from, [ToPeerController::Got { parcel, offset }]);
                let whole = self.fellows.parcels.on_piece(io.now, (from, parcel), length, offset, bytes);
                match whole.map(|whole| codec::decode(Kind::Message, &whole)) {
                    Some(Ok(Message::ToPeerController { cluster, epoch, message }))
                        if !matches!(message, ToPeerController::Piece { .. }) =>
                    {
                        self.on_fellow(io, from, (cluster, epoch), message);
                    }
                    Some(_) => io.refuse(from, "a parcel that cannot be read"),
                    None => {}
                }
            }
            ToPeerController::Log(_) | ToPeerController::Call { .. } | ToPeerController::Fetch => {
                io.refuse(from, "not expected now")
            }
        }
    }

    pub(super) fn flush_fellows(&mut self, io: &mut Io) {
        if io.now < self.fellows.ping_at {
            return;
        }
        self.fellows.ping_at = io.now + PING;
        self.fellows.parcels.expire(io.now);
        let seats = self.membership(io).seats.clone();
        self.fellows.heard.retain(|id, _| seats.contains_key(id));
        for (id, seat) in seats.into_iter().filter(|(id, _)| *id != self.identity.id()) {
            if io.links.is_connected(id) {
                self.tell_briefly(io, id, [self.ping(io)]);
            } else if let Some(addr) = seat.addr.filter(|addr| self.fellows.dialling.insert(addr.clone())) {
                io.links.dial(io.now, addr);
            }
        }
        self.flush_transfers(io);
    }
}
