//! The outside world as the controller and the hosts of one node share it.

use crate::allegiance::VerifiedMembership;
use crate::ledger::Caller;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::api::{Event, Reply};
use crate::base::codec::{self, Kind};
use crate::base::{Addr, Entropy, Error, Instant, NodeId, Now, Site};
use crate::journal::Journal;
use crate::limits;
use crate::links::Links;
use crate::model::Templates;
use crate::port::{CallId, Effect};
use crate::wire::{Message, ToController, ToHost};

pub(crate) struct Io {
    pub now: Instant,
    pub wall_ms: u64,
    pub me: NodeId,
    pub site: Site,
    pub links: Links,
    pub journal: Journal,
    pub entropy: Entropy,
    /// Those of the local hosts' instances.
    pub templates: Templates,
    pub effects: VecDeque<Effect>,
    /// The node's own host and its Seeds.
    pub local_hosts: BTreeSet<NodeId>,
    /// Messages between this node's controller and its local hosts, which need no socket.
    pub local: VecDeque<Local>,
    /// Keys that may have become something else to this node.
    pub reviews: BTreeSet<NodeId>,
    pub refused_messages: u64,
    pub disk_free: Option<u64>,
    pub allegiance: VerifiedMembership,
    /// Where other nodes can dial this one.
    pub addr: Option<Addr>,
    /// Where it listens, without loopback unless that is all.
    pub listening: Vec<Addr>,
    /// Why the node must stop, once its hosts have left.
    pub failure: Option<Error>,
    /// The Seeds of other controllers, each with the controller that runs it. Only a leader has any.
    pub remote_seeds: BTreeMap<NodeId, NodeId>,
    /// The leader's answers, on their way to the controller that each call was made on.
    pub answers: Vec<(Caller, Result<Reply, Error>)>,
    /// The leader's events, on their way to the other controllers. Absent if there are none to tell.
    pub relayed: Option<Vec<Event>>,
}

/// Each names the local host that it is for, or from.
pub(crate) enum Local {
    ToHost(NodeId, ToHost),
    ToController(NodeId, ToController),
}

impl Io {
    pub fn new(
        now: Now,
        (me, site): (NodeId, Site),
        entropy: &[u8; 32],
        allegiance: VerifiedMembership,
    ) -> Self {
        Self {
            now: now.mono,
            wall_ms: now.wall_ms,
            me,
            site,
            links: Links::new(me),
            journal: Journal::new(now.mono),
            entropy: Entropy::new(entropy),
            templates: Templates::default(),
            effects: VecDeque::new(),
            local_hosts: BTreeSet::new(),
            local: VecDeque::new(),
            reviews: BTreeSet::new(),
            refused_messages: 0,
            disk_free: None,
            allegiance,
            addr: None,
            listening: Vec::new(),
            failure: None,
            remote_seeds: BTreeMap::new(),
            answers: Vec::new(),
            relayed: None,
        }
    }

    /// The same moment, with nothing connected to it.
    pub fn detached(&self) -> Self {
        Self::new(
            Now { mono: self.now, wall_ms: self.wall_ms },
            (self.me, self.site),
            &[0; 32],
            VerifiedMembership::default(),
        )
    }

    /// Says whether that changes what others are told. A QUIC address is dialled over TCP as well, and is
    /// the one that fails under a wrong clock, so it counts only where there is no other.
    pub fn set_listening(&mut self, mut addrs: Vec<Addr>) -> bool {
        // A link-local address means nothing without its interface.
        addrs.retain(|addr| !addr.host().starts_with("fe80:"));
        let rank = |addr: &Addr| (addr.is_loopback(), addr.is_quic());
        let best = addrs.iter().map(rank).min();
        addrs.retain(|addr| Some(rank(addr)) == best);
        addrs.truncate(limits::ADDRESSES);
        std::mem::replace(&mut self.listening, addrs) != self.listening
    }

    pub fn tell_host(&mut self, host: NodeId, message: ToHost) {
        if self.local_hosts.contains(&host) {
            self.local.push_back(Local::ToHost(host, message));
        } else if let Some(&owner) = self.remote_seeds.get(&host) {
            self.send(owner, &Message::ToSeed(host, message));
        } else {
            self.send(host, &Message::ToHost(message));
        }
    }

    pub fn tell_controller(&mut self, host: NodeId, controller: NodeId, message: ToController) {
        if controller == self.me {
            self.local.push_back(Local::ToController(host, message));
        } else if host == self.me {
            self.send(controller, &Message::ToController(message));
        } else {
            self.send(controller, &Message::FromSeed(host, message));
        }
    }

    pub fn send(&mut self, peer: NodeId, message: &Message) {
        self.links.send(peer, codec::encode(Kind::Message, message));
    }

    pub fn can_reach(&self, node: NodeId) -> bool {
        node == self.me
            || self.local_hosts.contains(&node)
            || self.links.is_connected(*self.remote_seeds.get(&node).unwrap_or(&node))
    }

    pub fn reply(&mut self, id: CallId, reply: Result<Reply, Error>) {
        self.effects.push_back(Effect::Reply { id, reply });
    }

    pub fn answer(&mut self, caller: Caller, reply: Result<Reply, Error>) {
        self.answers.push((caller, reply));
    }

    pub fn emit(&mut self, event: Event) {
        self.relayed.iter_mut().for_each(|relayed| relayed.push(event.clone()));
        self.effects.push_back(Effect::Event(event));
    }

    pub fn refuse(&mut self, peer: NodeId, why: &str) {
        tracing::debug!(%peer, why, "refused a message");
        self.refused_messages += 1;
    }
}
