//! The outside world as the controller and the hosts of one node share it.

use std::collections::{BTreeSet, VecDeque};

use crate::api::{Event, Reply};
use crate::base::codec::{self, Kind};
use crate::base::{Entropy, Error, Instant, NodeId};
use crate::journal::Journal;
use crate::links::Links;
use crate::port::{CallId, Effect};
use crate::wire::{Message, ToController, ToHost};

pub(crate) struct Io {
    pub now: Instant,
    pub wall_ms: u64,
    pub me: NodeId,
    pub links: Links,
    pub journal: Journal,
    pub entropy: Entropy,
    pub effects: VecDeque<Effect>,
    /// The node's own host and its Seeds.
    pub local_hosts: BTreeSet<NodeId>,
    /// Messages between this node's controller and its local hosts, which need no socket.
    pub local: VecDeque<Local>,
    pub refused_messages: u64,
}

pub(crate) struct Local {
    pub host: NodeId,
    pub message: Message,
}

impl Io {
    pub fn tell_host(&mut self, host: NodeId, message: ToHost) {
        let message = Message::ToHost(message);
        if self.local_hosts.contains(&host) {
            self.local.push_back(Local { host, message });
        } else {
            self.links.send(host, codec::encode(Kind::Message, &message));
        }
    }

    pub fn tell_controller(&mut self, host: NodeId, controller: NodeId, message: ToController) {
        let message = Message::ToController(message);
        if controller == self.me {
            self.local.push_back(Local { host, message });
        } else {
            self.links.send(controller, codec::encode(Kind::Message, &message));
        }
    }

    pub fn can_reach(&self, node: NodeId) -> bool {
        node == self.me || self.local_hosts.contains(&node) || self.links.is_connected(node)
    }

    pub fn reply(&mut self, id: CallId, reply: Result<Reply, Error>) {
        self.effects.push_back(Effect::Reply { id, reply });
    }

    pub fn emit(&mut self, event: Event) {
        self.effects.push_back(Effect::Event(event));
    }

    pub fn refuse(&mut self, peer: NodeId, why: &str) {
        tracing::debug!(%peer, why, "refused a message");
        self.refused_messages += 1;
    }
}
