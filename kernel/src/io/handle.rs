//! What every part of the kernel is handed: the time, the ports, and the way to each other node.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::addresses::OwnAddresses;
use super::journal::Journal;
use super::links::Links;
use super::membership::VerifiedMembership;
use crate::api::{Event, Reply};
use crate::base::codec::Kind;
use crate::base::{ClusterId, Entropy, Error, Identity, Instant, NodeId, Now, Site};
use crate::format::numbered;
use crate::model::{Caller, Templates};
use crate::port::{CallId, Effect};
use crate::protocol::Protocol;
use crate::wire::{Desired, Message, ToController, ToHost};

/// For local messages, of which thousands of Seeds send a burst as they start.
const KEPT_ROOM: usize = 256;

/// Each public part guards its own state.
pub(crate) struct Io {
    pub now: Instant,
    pub wall_ms: u64,
    pub me: NodeId,
    pub site: Site,
    pub links: Links,
    pub journal: Journal,
    pub entropy: Entropy,
    pub membership: VerifiedMembership,
    pub addresses: OwnAddresses,
    /// Those of all the local hosts.
    pub templates: Templates,
    effects: VecDeque<Effect>,
    /// The node's own host and its Seeds.
    local_hosts: BTreeSet<NodeId>,
    /// Messages between this node's controller and its local hosts, which need no socket.
    local: VecDeque<Local>,
    /// The Seeds of other controllers, each with the controller that runs it. Only a leader has any.
    remote_seeds: BTreeMap<NodeId, NodeId>,
    /// The leader's answers, on their way to the controller that each call was made on.
    answers: Vec<(Caller, Result<Reply, Error>)>,
    /// The leader's events, on their way to the other controllers. Absent if there are none to tell.
    relayed: Option<Vec<Event>>,
    refused_messages: u64,
}

/// Each names the local host that it is for, or from.
pub(crate) enum Local {
    ToHost(NodeId, ToHost),
    /// It never leaves the process, so it needs no signature.
    Desired(Box<Desired>),
    ToController(NodeId, ToController),
}

impl Io {
    pub fn new(
        now: Now,
        (me, site): (NodeId, Site),
        entropy: &[u8; 32],
        protocol: Protocol,
        membership: VerifiedMembership,
    ) -> Self {
        Self {
            now: now.mono,
            wall_ms: now.wall_ms,
            me,
            site,
            links: Links::new(me, protocol),
            journal: Journal::new(now.mono),
            entropy: Entropy::new(entropy),
            membership,
            addresses: OwnAddresses::default(),
            templates: Templates::default(),
            effects: VecDeque::new(),
            local_hosts: BTreeSet::new(),
            local: VecDeque::new(),
            remote_seeds: BTreeMap::new(),
            answers: Vec::new(),
            relayed: None,
            refused_messages: 0,
        }
    }

    pub fn push(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.links.poll_command().map(Effect::Net).or_else(|| self.effects.pop_front())
    }

    pub fn add_local_host(&mut self, host: NodeId) {
        self.local_hosts.insert(host);
    }

    /// Whether it is this node's own host, or one of its Seeds.
    pub fn is_local(&self, host: NodeId) -> bool {
        self.local_hosts.contains(&host)
    }

    pub fn poll_local(&mut self) -> Option<Local> {
        if self.local.is_empty() {
            self.local.shrink_to(KEPT_ROOM);
        }
        self.local.pop_front()
    }

    /// Whether a message or a connection's news has yet to be handed out.
    pub fn has_mail(&self) -> bool {
        !self.local.is_empty() || self.links.has_events()
    }

    pub fn add_remote_seed(&mut self, seed: NodeId, owner: NodeId) {
        self.remote_seeds.insert(seed, owner);
    }

    pub fn owner_of_seed(&self, seed: NodeId) -> Option<NodeId> {
        self.remote_seeds.get(&seed).copied()
    }

    pub fn forget_remote_seeds(&mut self) {
        self.remote_seeds.clear();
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

    pub fn assign(&mut self, signer: &Identity, cluster: ClusterId, desired: Desired) {
        if self.is_local(desired.host) {
            self.local.push_back(Local::Desired(Box::new(desired)));
        } else {
            self.tell_host(desired.host, ToHost::Desired(signer.sign(cluster, &desired)));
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
        self.links.send(peer, numbered::encode(Kind::Message, message));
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

    pub fn take_answers(&mut self) -> Vec<(Caller, Result<Reply, Error>)> {
        std::mem::take(&mut self.answers)
    }

    pub fn emit(&mut self, event: Event) {
        if let Some(relayed) = &mut self.relayed {
            relayed.push(event.clone());
        }
        self.effects.push_back(Effect::Event(event));
    }

    pub fn has_events_to_relay(&self) -> bool {
        self.relayed.as_ref().is_some_and(|events| !events.is_empty())
    }

    /// Takes the events that have gathered for the other controllers. More gather only if it is to `go_on`.
    pub fn take_events_to_relay(&mut self, go_on: bool) -> Vec<Event> {
        std::mem::replace(&mut self.relayed, go_on.then(Vec::new)).unwrap_or_default()
    }

    pub fn refuse(&mut self, peer: NodeId, why: &str) {
        tracing::debug!(%peer, why, "refused a message");
        self.refused_messages += 1;
    }

    pub fn refused_messages(&self) -> u64 {
        self.refused_messages
    }
}
