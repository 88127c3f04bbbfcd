//! A controller's dealings with the others: a connection to each, pings, and the log's messages.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::chunks::Chunks;
use super::event_relay::EventRelay;
use super::view::ClusterView;
use crate::api::Event;
use crate::base::codec::Kind;
use crate::base::{Addr, ClusterId, Instant, NodeId, codec};
use crate::format::numbered;
use crate::io::Io;
use crate::limits;
use crate::model::Membership;
use crate::port::Effect;
use crate::wire::{Message, Ping, ToPeerController};

pub(crate) const PING: Duration = Duration::from_millis(500);

/// Under load, events share a message to the other controllers.
const RELAY_GAP: Duration = Duration::from_millis(50);

pub(crate) struct PeerControllers {
    chunks: Chunks,
    /// The last ping from each.
    heard: BTreeMap<NodeId, (Instant, Ping)>,
    ping_at: Instant,
    relay_at: Instant,
    relay: EventRelay,
    dialling: BTreeSet<Addr>,
    /// Who is connected from a controller's address, which another machine may have taken. That one is not dialled again,
    /// since further connections would push out those that carry its streams.
    answered: BTreeMap<Addr, NodeId>,
}

/// The cluster, and its recovery epoch. Controllers of different eras have nothing to say to each other.
pub(crate) type Era = (ClusterId, u32);

impl<'a> ClusterView<'a> {
    /// The newest membership known here, which is ahead of the ledger's while that catches up.
    pub fn newest_membership<'b>(self, io: &'b Io) -> &'b Membership
    where
        'a: 'b,
    {
        io.membership.membership().unwrap_or(&self.controllers.membership)
    }

    pub fn other_controllers(self, io: &Io) -> Vec<NodeId> {
        self.newest_membership(io).members.keys().copied().filter(|id| *id != io.me).collect()
    }

    fn era(self, io: &Io) -> Era {
        (io.membership.cluster().unwrap_or(self.cluster.id), self.newest_membership(io).version.epoch)
    }
}

fn send(io: &mut Io, view: ClusterView, to: NodeId, messages: impl IntoIterator<Item = ToPeerController>) {
    let (cluster, epoch) = view.era(io);
    for message in messages {
        io.send(to, &Message::ToPeerController { cluster, epoch, message });
    }
}

impl PeerControllers {
    pub fn new(now: Instant, chunk_bytes: usize) -> Self {
        Self {
            chunks: Chunks::new(chunk_bytes),
            heard: BTreeMap::new(),
            ping_at: now,
            relay_at: now,
            relay: EventRelay::default(),
            dialling: BTreeSet::new(),
            answered: BTreeMap::new(),
        }
    }

    /// The last ping from each, and when it came.
    pub fn heard(&self) -> &BTreeMap<NodeId, (Instant, Ping)> {
        &self.heard
    }

    /// Whether a long message to or from `peer` is making progress.
    pub fn is_busy_with(&self, peer: NodeId) -> bool {
        self.chunks.is_busy_with(peer)
    }

    pub fn on_answered(&mut self, addr: &Addr, key: Option<NodeId>) {
        if self.dialling.remove(addr) {
            self.answered.extend(key.map(|key| (addr.clone(), key)));
        }
    }

    pub fn tell(&mut self, io: &mut Io, view: ClusterView, to: NodeId, message: ToPeerController) {
        if !io.links.is_connected(to) {
            return;
        }
        let (cluster, epoch) = view.era(io);
        let whole = numbered::encode(Kind::Message, &Message::ToPeerController { cluster, epoch, message });
        if whole.len() <= self.chunks.chunk_bytes {
            return io.links.send(to, whole);
        }
        if whole.len() > limits::LONG_MESSAGE_BYTES {
            return tracing::error!(%to, bytes = whole.len(), "a message to another controller is too long to send");
        }
        let chunks_due = self.chunks.begin(io.now, to, io.entropy.u64(), whole);
        send(io, view, to, chunks_due);
    }

    /// Returns the message if it is whole, and from a controller of this era. `own` is what this one would ping with.
    pub fn receive(
        &mut self,
        io: &mut Io,
        view: ClusterView,
        from: NodeId,
        era: Era,
        message: ToPeerController,
        own: &dyn Fn(&Io) -> Ping,
    ) -> Option<ToPeerController> {
        let mine = view.era(io);
        let is_peer = era == mine && view.newest_membership(io).members.contains_key(&from);
        if let ToPeerController::Ping(ping) = &message
            && era.0 == mine.0
        {
            // This is how a controller that slept learns who has joined, or that it was removed.
            view.send_chain(io, from, ping.membership);
            if !is_peer && ping.membership > io.membership.version() {
                send(io, view, from, [ToPeerController::Ping(own(io))]);
            }
        }
        match message {
            _ if !is_peer => io.refuse(from, "not a controller of this cluster and epoch"),
            ToPeerController::Got { message_id, offset } => {
                let chunks_due = self.chunks.on_got(io.now, from, message_id, offset);
                send(io, view, from, chunks_due);
            }
            ToPeerController::Chunk { message_id, length, offset, bytes } => {
                send(io, view, from, [ToPeerController::Got { message_id, offset }]);
                let whole = self.chunks.on_chunk(io.now, (from, message_id), length, offset, bytes)?;
                match codec::body(Kind::Message, &whole).and_then(numbered::from_slice) {
                    Ok(Message::ToPeerController { cluster, epoch, message })
                        if !matches!(message, ToPeerController::Chunk { .. }) =>
                    {
                        return self.receive(io, view, from, (cluster, epoch), message, own);
                    }
                    _ => io.refuse(from, "a long message that cannot be read"),
                }
            }
            ToPeerController::Ping(ref ping) => {
                self.heard.insert(from, (io.now, ping.clone()));
                return Some(message);
            }
            message => return Some(message),
        }
        None
    }

    /// Pings or dials each of the others, if that is due. Says whether it was.
    pub fn ping_all(&mut self, io: &mut Io, view: ClusterView, own: &dyn Fn(&Io) -> Ping) -> bool {
        if io.now < self.ping_at {
            return false;
        }
        self.ping_at = io.now + PING;
        self.chunks.expire(io.now);
        let mut members = view.newest_membership(io).members.clone();
        self.heard.retain(|id, _| members.contains_key(id));
        self.answered.retain(|addr, key| io.links.is_connected_at(*key, addr));
        members.remove(&io.me);
        for (id, member) in members {
            if io.links.is_connected(id) {
                send(io, view, id, [ToPeerController::Ping(own(io))]);
            } else if let Some(addr) = member.addr
                && !self.answered.contains_key(&addr)
                && self.dialling.insert(addr.clone())
            {
                io.links.dial(io.now, addr);
            }
        }
        true
    }

    /// Passes the leader's events on to the other controllers, whose readers see the same stream.
    pub fn relay_events(&mut self, io: &mut Io, view: ClusterView, leads: bool) {
        if leads && self.relay.take_over(io.me) {
            io.push(Effect::Event(Event::missed(0)));
        }
        if io.has_events_to_relay() {
            if io.now < self.relay_at {
                return;
            }
            self.relay_at = io.now + RELAY_GAP;
        }
        let events = io.take_events_to_relay(leads && view.newest_membership(io).members.len() > 1);
        if !events.is_empty() {
            let batch = self.relay.next(io.me);
            for other in view.other_controllers(io) {
                self.tell(io, view, other, ToPeerController::Events { events: events.clone(), batch });
            }
        }
    }

    pub fn on_events(&mut self, io: &mut Io, from: NodeId, batch: u64, events: Vec<Event>) {
        let gap = self.relay.receive(from, batch).then(|| Event::missed(0));
        for event in gap.into_iter().chain(events) {
            io.push(Effect::Event(event));
        }
    }

    pub fn deadline(&self, io: &Io, view: ClusterView) -> Option<Instant> {
        let ping = (view.newest_membership(io).members.len() > 1).then_some(self.ping_at);
        ping.into_iter().chain(io.has_events_to_relay().then_some(self.relay_at)).min()
    }

    pub fn len(&self) -> usize {
        self.chunks.len()
    }
}
