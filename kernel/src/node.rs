//! One node: its controller, its hosts, and what they share.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::time::Duration;

use crate::api::{Departure, Reply, Request};
use crate::base::codec::{self, DecodeError, Kind};
use crate::base::{Addr, Entropy, Error, ErrorCode, Identity, Instant, NodeId, Now};
use crate::controller::{Controller, ControllerConfig};
use crate::host::{Host, HostConfig};
use crate::io::{Io, Local};
use crate::journal::Journal;
use crate::ledger::Ledger;
use crate::limits;
use crate::links::{LinkEvent, Links};
use crate::model::Tier;
use crate::port::{CallId, Effect, Input, Records};
use crate::wire::{Message, ToController, ToHost};

/// Being called this long after a deadline means that the whole process stood still.
const STALL: Duration = Duration::from_millis(500);

/// All of one node's decisions.
///
/// Give it any number of inputs with [`handle`](Self::handle), then call [`flush`](Self::flush), take
/// its effects, and flush again by its [`deadline`](Self::deadline) at the latest.
pub struct Kernel {
    io: Io,
    controller: Option<Controller>,
    hosts: BTreeMap<NodeId, Host>,
    /// The calls that wait for a shutdown.
    farewells: Vec<CallId>,
    deadline: Option<Instant>,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub identity: Identity,
    /// Fresh randomness for this start.
    pub entropy: [u8; 32],
    pub controller: Option<ControllerConfig>,
    pub host: Option<HostConfig>,
    /// Each is named by its facts. Only a controller has any.
    pub seeds: Vec<(Tier, HostConfig)>,
}

impl Kernel {
    /// Starts from what the store holds.
    pub fn new(now: Now, config: Config, records: &Records) -> Result<Self, Error> {
        let Config { identity, entropy, controller, host, seeds } = config;
        let me = identity.id();
        let mut io = Io {
            now: now.mono,
            wall_ms: now.wall_ms,
            me,
            links: Links::new(me),
            journal: Journal::default(),
            entropy: Entropy::new(&entropy),
            effects: VecDeque::new(),
            local_hosts: Default::default(),
            local: VecDeque::new(),
            refused_messages: 0,
        };
        let seeds: Vec<_> =
            seeds.into_iter().map(|(tier, seed)| (identity.seed(&seed.facts.name), tier, seed)).collect();
        let registered =
            seeds.iter().map(|(key, tier, seed)| (key.id(), seed.facts.name.clone(), *tier)).collect();
        let controller =
            controller.map(|config| Controller::new(identity.clone(), config, registered, records));
        let controller = controller.transpose()?;

        let mut hosts = BTreeMap::new();
        let own = host.map(|host| (identity, host));
        for (key, config) in own.into_iter().chain(seeds.into_iter().map(|(key, _, seed)| (key, seed))) {
            config.facts.validate()?;
            io.local_hosts.insert(key.id());
            hosts.insert(key.id(), Host::new(&mut io, key, config, controller.is_some(), records)?);
        }
        Ok(Self { io, controller, hosts, farewells: Vec::new(), deadline: Some(now.mono) })
    }

    pub fn handle(&mut self, now: Now, input: Input) {
        self.set_time(now);
        let io = &mut self.io;
        match input {
            Input::Net(event) => {
                let (me, host, controller) = (io.me, self.hosts.get(&io.me), &self.controller);
                io.links.handle(io.now, event, |peer| {
                    host.is_some_and(|host| host.obeys(me, peer))
                        || controller.as_ref().is_some_and(|c| c.ledger().nodes.contains_key(&peer))
                });
            }
            Input::Log(event) => self.controller.iter_mut().for_each(|c| c.on_log(io, event.clone())),
            Input::Store(event) => {
                io.journal.handle(io.now, event);
                self.hosts.values_mut().for_each(|host| host.on_stored(io));
            }
            Input::Runtime { host, event } => {
                if let Some(host) = self.hosts.get_mut(&host) {
                    host.on_runtime(io, event);
                }
            }
            Input::Vitals(vitals) => {
                if let Some(host) = self.hosts.get_mut(&io.me) {
                    host.on_vitals(io, vitals);
                }
            }
            Input::Call { id, actor, request } => self.on_call(id, actor, *request),
        }
        self.dispatch();
    }

    fn set_time(&mut self, now: Now) {
        (self.io.now, self.io.wall_ms) = (now.mono.max(self.io.now), now.wall_ms);
        if self.deadline.take_if(|deadline| *deadline + STALL < now.mono).is_some()
            && let Some(controller) = &mut self.controller
        {
            controller.on_stall(&self.io);
        }
    }

    fn on_call(&mut self, id: CallId, actor: String, request: Request) {
        match (request, &mut self.controller) {
            (Request::Shutdown(mut how), _) => {
                if let Departure::Restart { grace } = &mut how {
                    *grace = limits::RESTART_GRACE.min(*grace);
                }
                self.farewells.push(id);
                self.hosts.values_mut().for_each(|host| host.leave(&mut self.io, how));
            }
            (request, Some(controller)) => controller.on_call(&mut self.io, id, actor, request),
            (_, None) => {
                let message = "this node is only a host; ask one of its controllers";
                self.io.reply(id, Err(ErrorCode::NotController.with(message)));
            }
        }
    }

    /// Hands out what the links and the local hosts have produced, until there is no more.
    fn dispatch(&mut self) {
        loop {
            if let Some(event) = self.io.links.poll_event() {
                self.on_link(event);
            } else if let Some(Local { host, message }) = self.io.local.pop_front() {
                match message {
                    Message::ToHost(message) => self.deliver_to_host(host, self.io.me, message),
                    Message::ToController(message) => self.deliver_to_controller(host, message),
                }
            } else {
                return;
            }
        }
    }

    fn on_link(&mut self, event: LinkEvent) {
        let io = &mut self.io;
        let (host, leader) = (self.hosts.get_mut(&io.me), self.controller.as_mut());
        match event {
            LinkEvent::Opened(peer) => host.into_iter().for_each(|host| host.on_opened(io, peer)),
            LinkEvent::Lost(peer) => {
                host.into_iter().for_each(|host| host.on_lost(io, peer));
                leader.into_iter().for_each(|leader| leader.on_lost(io, peer));
            }
            LinkEvent::Answered { addr, result } => {
                host.into_iter().for_each(|host| host.on_answered(io, &addr, result.as_ref().ok().copied()));
                if let Some(leader) = leader {
                    leader.on_answered(io, addr, result);
                }
            }
            LinkEvent::Discovered { peer, addr } => {
                if let Some(leader) = leader {
                    leader.on_discovered(io, peer, addr);
                }
            }
            LinkEvent::Received { peer, bytes } => match codec::decode(Kind::Message, &bytes) {
                Ok(Message::ToHost(message)) => self.deliver_to_host(self.io.me, peer, message),
                Ok(Message::ToController(message)) => self.deliver_to_controller(peer, message),
                Err(error) => {
                    io.refuse(peer, &error.to_string());
                    if let (DecodeError::Version(_), Some(leader)) = (&error, leader) {
                        let message = format!("a message from {peer} cannot be read: {error}");
                        leader.on_problem(io, peer, ErrorCode::Incompatible.with(message));
                    }
                }
            },
        }
    }

    fn deliver_to_host(&mut self, host: NodeId, from: NodeId, message: ToHost) {
        tracing::trace!(%from, ?message, "received");
        match self.hosts.get_mut(&host) {
            Some(host) => host.on_message(&mut self.io, from, message),
            None if matches!(message, ToHost::Hello { .. }) => {
                self.io.tell_controller(host, from, ToController::NotEnrolled)
            }
            None => self.io.refuse(from, "this node has no host"),
        }
    }

    fn deliver_to_controller(&mut self, from: NodeId, message: ToController) {
        tracing::trace!(%from, ?message, "received");
        match &mut self.controller {
            Some(controller) => controller.on_message(&mut self.io, from, message),
            None => self.io.refuse(from, "this node is not a controller"),
        }
    }

    /// Runs the timers that are due, and the work that inputs share: plans, deltas, reports, writes.
    pub fn flush(&mut self, now: Now) {
        self.set_time(now);
        self.io.links.tick(self.io.now);
        loop {
            self.dispatch();
            self.hosts.values_mut().for_each(|host| host.flush(&mut self.io));
            self.dispatch();
            self.controller.iter_mut().for_each(|controller| controller.flush(&mut self.io));
            if self.io.local.is_empty() && !self.io.links.has_events() {
                break;
            }
        }
        let io = &mut self.io;
        if !self.farewells.is_empty()
            && self.hosts.values_mut().filter_map(|h| (!h.has_left(io)).then_some(())).count() == 0
        {
            self.controller.iter_mut().for_each(|controller| controller.store_ledger(io));
            std::mem::take(&mut self.farewells).into_iter().for_each(|id| io.reply(id, Ok(Reply::Done)));
            io.effects.extend(io.journal.poll_batch(io.now).map(Effect::Store));
            io.effects.push_back(Effect::Halt(Ok(())));
        } else {
            io.effects.extend(io.journal.poll_batch(io.now).map(Effect::Store));
        }
        let hosts = self.hosts.values().map(|host| host.deadline(io.now));
        let controller = self.controller.as_ref().and_then(Controller::deadline);
        self.deadline = hosts.chain([controller, io.links.deadline(), io.journal.deadline()]).flatten().min();
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.io.links.poll_command().map(Effect::Net).or_else(|| self.io.effects.pop_front())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// This node's copy of the ledger, if it is a controller.
    pub fn ledger(&self) -> Option<&Ledger> {
        self.controller.as_ref().map(Controller::ledger)
    }

    /// The controllers that this node's own host was told to obey, now or at an earlier start.
    pub fn named_controllers(&self) -> &[(NodeId, Option<Addr>)] {
        self.hosts.get(&self.io.me).map_or(&[], Host::named)
    }

    /// How many items the node holds in memory outside the ledger, for checks that state stays bounded.
    pub fn footprint(&self) -> usize {
        let hosts: usize = self.hosts.values().map(Host::footprint).sum();
        hosts + self.io.links.peers().count() + self.controller.as_ref().map_or(0, Controller::footprint)
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").field("id", &self.io.me).finish_non_exhaustive()
    }
}
