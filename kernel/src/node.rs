//! One node: its controller, its hosts, and what they share.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use crate::api::{BlobRequest, Departure, ImageRequest, LocalInfo, Principal, Reply, Request};
use crate::base::ClusterId;
use crate::base::codec::Kind;
use crate::base::{Addr, Error, ErrorCode, Identity, Instant, NodeId, Now, Site};
use crate::candidacy::{Candidacy, Remains};
use crate::cluster::MemberChange;
use crate::controller::{Controller, ControllerConfig};
use crate::features::formation::{Belonging, Charter, Member, MemberConfig, Whereabouts};
use crate::format::{TableId, numbered};
use crate::host::{Host, HostConfig, Hosts};
use crate::io::{Io, LinkEvent, Local, Ticket, VerifiedMembership};
use crate::ledger::Ledger;
use crate::limits;
use crate::model::{Tier, Version};
use crate::port::{CallId, Effect, Input, LogCommand, LogEvent, NetEvent, PeerPolicy, Records};
use crate::protocol::Protocol;
use crate::wire::{Message, ToController, ToHost};

/// Being called this long after a deadline means that the whole process stood still.
const STALL: Duration = Duration::from_millis(500);

/// All of one node's decisions.
///
/// Give it any number of inputs with [`handle`](Self::handle), then call [`flush`](Self::flush), take
/// its effects, and flush again by its [`deadline`](Self::deadline) at the latest.
pub struct Kernel {
    io: Io,
    candidacy: Candidacy,
    controller: Option<Controller>,
    /// What is left to do about its time as a controller.
    remains: Option<Remains>,
    hosts: Hosts,
    member: Option<Member>,
    /// It has just become a founder, and may vote once this write is durable.
    founding: Option<Ticket>,
    /// The calls that wait for a shutdown.
    farewells: Vec<CallId>,
    /// The calls that wait for the host to be let in.
    joins: Vec<CallId>,
    deadline: Option<Instant>,
    /// Where the state directory is, once that has been measured.
    disk_free: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub identity: Identity,
    pub site: Site,
    /// [`Protocol::CURRENT`], unless the simulator stands it in for another release.
    pub protocol: Protocol,
    /// Fresh randomness for this start.
    pub entropy: [u8; 32],
    /// For when it is a controller, from the start or from later on.
    pub controller: ControllerConfig,
    pub host: Option<HostConfig>,
    /// It needs a host.
    pub member: Option<MemberConfig>,
    /// Each is named by its facts. They are of use while the node is a controller.
    pub seeds: Vec<(Tier, HostConfig)>,
}

/// How a controller's log is to be opened when the node starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogStart {
    /// The last entry that the store's ledger includes. A log of an earlier epoch is to be emptied.
    pub applied: Version,
    /// If the log is empty, it begins with these voters. A controller that is the only one is always named here.
    pub founders: BTreeSet<NodeId>,
    /// It has never voted, so a log that is missing can be made afresh.
    pub joining: bool,
}

impl Kernel {
    /// Starts from what the store holds.
    pub fn new(now: Now, config: Config, records: &Records) -> Result<Self, Error> {
        let Config { identity, site, protocol, entropy, controller, host, member, seeds } = config;
        let me = identity.id();
        let mut io = Io::new(now, (me, site), &entropy, protocol, VerifiedMembership::load(records)?);
        let founder = !controller.founders.is_empty();
        let seeds: Vec<_> =
            seeds.into_iter().map(|(tier, seed)| (identity.seed(&seed.facts.name), tier, seed)).collect();
        let registered =
            seeds.iter().map(|(key, tier, seed)| (key.id(), seed.facts.name.clone(), *tier)).collect();
        let mut candidacy =
            Candidacy { identity: identity.clone(), config: controller, seeds: registered, founder };
        if let Some(charter) =
            Charter::stored(records)?.filter(|charter| io.membership.cluster() == Some(charter.id()))
        {
            candidacy.config.found_by(&charter);
        }
        let member = member
            .zip(host.as_ref())
            .map(|(config, host)| {
                Member::new(&mut io, config, (host.facts.name.clone(), identity.opener().id()), records)
            })
            .transpose()?;
        let mut ledger = Ledger::load(records)?;
        ledger.check_level(candidacy.config.level)?;
        let superseded = io.membership.membership().and_then(|known| ledger.superseded_by(known));
        let (controller, remains) = match (io.membership.is_member(me, founder), superseded) {
            (true, None) => (Some(candidacy.take(&mut io, ledger)), None),
            (is_member, Some(epoch)) => {
                (None, Some(Remains::after_recovery(&mut io, &mut ledger, is_member, epoch)))
            }
            (false, None) => (None, Some(Remains::Erasing(Ticket::default()))),
        };

        if matches!(remains, Some(Remains::SettingAside)) {
            candidacy.config.blobs.clear();
        }

        let mut hosts = Hosts::new(me);
        let own = host.map(|host| (identity, host));
        for (key, config) in own.into_iter().chain(seeds.into_iter().map(|(key, _, seed)| (key, seed))) {
            config.facts.validate()?;
            io.add_local_host(key.id());
            hosts.add(key.id(), Host::new(&mut io, key, config, founder, records)?);
        }
        Ok(Self {
            io,
            candidacy,
            remains,
            controller,
            hosts,
            member,
            founding: None,
            farewells: Vec::new(),
            joins: Vec::new(),
            deadline: Some(now.mono),
            disk_free: None,
        })
    }

    /// Whether the node with these records has served a cluster as a host.
    pub fn has_hosted(records: &Records, node: NodeId) -> bool {
        records.contains_key(&TableId::Enrolments.key(&node))
    }

    pub fn handle(&mut self, now: Now, input: Input) {
        self.set_time(now);
        let io = &mut self.io;
        match input {
            Input::Net(NetEvent::Listening(addrs)) => {
                if io.addresses.set_listening(addrs)
                    && let Some(host) = self.hosts.own_mut()
                {
                    host.start_over(io);
                }
            }
            Input::Net(event) => io.links.handle(io.now, event),
            Input::Log(LogEvent::SetAside) if matches!(self.remains, Some(Remains::SettingAside)) => {
                self.remains = Some(Remains::erase(io));
            }
            Input::Log(event) => {
                if let Some(controller) =
                    self.controller.as_mut().filter(|controller| controller.log_is_open())
                {
                    controller.on_log(io, event);
                }
            }
            Input::Blob(event) => {
                if let Some(controller) = &mut self.controller {
                    controller.on_blob(io, event);
                }
            }
            Input::Advertise(addr) => io.addresses.advertise(addr),
            Input::Store(event) => match io.journal.handle(io.now, event) {
                Ok(true) => self.hosts.on_stored(io),
                Ok(false) => {}
                Err(error) => io.push(Effect::Halt(Err(error))),
            },
            Input::Runtime { host, event } => {
                if let Some(host) = self.hosts.get_mut(host) {
                    host.on_runtime(io, event);
                }
            }
            Input::Vitals(vitals) => {
                self.disk_free = Some(vitals.disk_free);
                if let Some(host) = self.hosts.own_mut() {
                    host.on_vitals(io, vitals);
                }
            }
            Input::Call { id, principal, request } => self.on_call(id, principal, *request),
        }
        self.dispatch();
    }

    fn set_time(&mut self, now: Now) {
        self.io.now = now.mono.max(self.io.now);
        self.io.wall_ms = now.wall_ms;
        if self.deadline.take_if(|deadline| *deadline + STALL < now.mono).is_some() {
            self.io.journal.on_pause(self.io.now);
            if let Some(controller) = &mut self.controller {
                controller.on_pause(self.io.now);
            }
        }
    }

    fn on_call(&mut self, id: CallId, principal: Principal, request: Request) {
        if let Err(error) =
            principal.check(request.needs()).and_then(|()| self.check_operator(&principal, &request))
        {
            return self.io.reply(id, Err(error));
        }
        if matches!(request, Request::Blob(BlobRequest::MayRead { peer, .. }) if self.is_controller(peer)) {
            return self.io.reply(id, Ok(Reply::Done));
        }
        if let (Request::Resolve { workload }, None, Some(host)) =
            (&request, principal.origin, self.hosts.own_mut())
        {
            host.follow(workload);
        }
        let forming =
            self.member.as_ref().filter(|_| self.cluster().is_none()).map(|member| member.obstacle(&self.io));
        match (request, &mut self.controller) {
            // The leader judges remote callers, and these do not go to it.
            (
                Request::Joined
                | Request::ThisNode
                | Request::Stale(_)
                | Request::MoreBackup(_)
                | Request::KeepBlobs
                | Request::Blob(BlobRequest::MayRead { .. }),
                _,
            ) if principal.origin.is_some() => {
                self.io.reply(id, Err(ErrorCode::Forbidden.with("only the node itself can ask that")))
            }
            (Request::HandOver { patience, grace }, _) => {
                self.farewells.push(id);
                for host in self.hosts.all_mut() {
                    host.hand_over(&self.io, patience, grace);
                }
            }
            (Request::Shutdown(mut how), _) => {
                if let Departure::Restart { grace } = &mut how {
                    *grace = limits::RESTART_GRACE.min(*grace);
                }
                self.farewells.push(id);
                for host in self.hosts.all_mut() {
                    host.leave(&mut self.io, how);
                }
            }
            (Request::Joined, _) => self.joins.push(id),
            (Request::ThisNode, controller) => {
                let info =
                    crate::local::describe(&self.io, self.disk_free, controller.as_ref(), self.hosts.own());
                self.io.reply(id, Ok(Reply::ThisNode(Box::new(LocalInfo { forming, ..info }))));
            }
            (request, Some(controller)) => controller.on_call(&mut self.io, id, principal, request),
            (_, None) if let Some(why) = forming => self.io.reply(id, Err(ErrorCode::NoQuorum.with(why))),
            (_, None) => {
                let message = "this node is only a host; ask one of its controllers";
                self.io.reply(id, Err(ErrorCode::NotController.with(message)));
            }
        }
    }

    /// The leader judges a remote operator's calls, but for those that never reach it.
    fn check_operator(&self, principal: &Principal, request: &Request) -> Result<(), Error> {
        match (request, &self.controller) {
            _ if principal.operator.is_none() => Ok(()),
            (_, None) => Err(ErrorCode::NotController.with("that node is no longer a controller")),
            (
                Request::Joined
                | Request::Shutdown(_)
                | Request::HandOver { .. }
                | Request::Image(ImageRequest::Login { .. })
                | Request::Blob(BlobRequest::MayRead { .. }),
                _,
            ) => Err(ErrorCode::Forbidden.with("that can be asked only on the node's own machine")),
            (Request::ThisNode | Request::MoreBackup(_) | Request::KeepBlobs, Some(controller)) => {
                controller.check_operator(&self.io, principal.operator, request)
            }
            _ => Ok(()),
        }
    }

    /// Hands out what the links and the local hosts have produced, until there is no more.
    fn dispatch(&mut self) {
        loop {
            if let Some(event) = self.io.links.poll_event() {
                self.on_link(event);
            } else if let Some(peer) = self.io.links.poll_review() {
                self.review(peer);
            } else if let Some(local) = self.io.poll_local() {
                match local {
                    Local::ToHost(host, message) => self.deliver_to_host(host, self.io.me, message),
                    Local::Desired(desired) => {
                        if let Some(host) = self.hosts.get_mut(desired.host) {
                            host.on_local_desired(&mut self.io, *desired);
                        }
                    }
                    Local::ToController(host, message) => self.deliver_to_controller(host, message),
                }
            } else {
                return self.follow_membership();
            }
        }
    }

    /// Makes this node a controller, or only a host again, as the membership says.
    fn follow_membership(&mut self) {
        let io = &mut self.io;
        let is_member = io.membership.is_member(io.me, self.candidacy.founder);
        let superseded = self.controller.as_ref().and_then(|controller| controller.superseded_by(io));
        if let Some(controller) = self.controller.take_if(|_| !is_member || superseded.is_some()) {
            let (mut ledger, blobs) = controller.stand_down(io);
            self.remains = Some(match superseded {
                Some(epoch) => Remains::after_recovery(io, &mut ledger, is_member, epoch),
                None => {
                    blobs.clear(io);
                    Remains::erase(io)
                }
            });
        }
        if self
            .remains
            .take_if(|remains| matches!(remains, Remains::Erasing(ticket) if io.journal.is_durable(*ticket)))
            .is_some()
        {
            io.push(Effect::Log(LogCommand::Erase));
        }
        let has_founded = self.founding.take_if(|ticket| io.journal.is_durable(*ticket)).is_some();
        if is_member && self.controller.is_none() && self.remains.is_none() && self.founding.is_none() {
            tracing::info!("becoming a controller");
            self.controller = Some(self.candidacy.take(io, Ledger::empty()));
            if has_founded && let Some(LogStart { applied, founders, .. }) = self.log_start() {
                self.io.push(Effect::Log(LogCommand::Open { applied, founders }));
            }
        }
    }

    /// The cluster that this node is in.
    pub fn cluster(&self) -> Option<ClusterId> {
        let own = self.ledger().filter(|ledger| ledger.is_founded()).map(|ledger| ledger.cluster.id);
        self.io.membership.cluster().or(own).or_else(|| self.hosts.own()?.enrolment().cluster())
    }

    fn flush_member(&mut self) {
        let cluster = self.cluster();
        let io = &mut self.io;
        let (Some(member), Some(host)) = (&mut self.member, self.hosts.own_mut()) else { return };
        if cluster.is_none()
            && self.controller.is_none()
            && let Some(belonging) = member.poll_belonging(io)
        {
            let (cluster, controllers) = match belonging {
                Belonging::Joins(cluster, controllers) => (cluster, controllers),
                Belonging::Founds(charter) => {
                    tracing::info!("founding a cluster");
                    self.candidacy.config.found_by(&charter);
                    io.membership.found(&mut io.journal, charter.id(), charter.membership());
                    self.founding = Some(io.journal.latest());
                    (charter.id(), charter.membership().addresses())
                }
            };
            host.introduce(io, cluster, controllers);
            return self.flush_member();
        }
        // Until its disk says the same, a crash could take back what it would tell the others.
        if self.founding.is_some() {
            return member.put_off(io.now);
        }
        let controller = self.controller.as_ref();
        let controllers =
            controller.map(|controller| controller.membership(io).addresses()).unwrap_or_default();
        let nodes = controller.map(|controller| &controller.ledger().nodes);
        let leader = host.leader(io);
        member.flush(io, Whereabouts { cluster, nodes, controllers: &controllers, leader });
    }

    fn is_controller(&self, peer: NodeId) -> bool {
        let io = &self.io;
        self.hosts.own().is_some_and(|host| host.enrolment().obeys(io, peer))
            || io.membership.membership().is_some_and(|membership| membership.members.contains_key(&peer))
    }

    /// Tells the links what a key is to this node now.
    fn review(&mut self, peer: NodeId) {
        let relay = self.is_controller(peer);
        let io = &mut self.io;
        let row = self.controller.as_ref().and_then(|controller| controller.ledger().nodes.get(&peer));
        let policy = PeerPolicy {
            member: relay || row.is_some_and(|row| !row.revoked),
            relayed: self.controller.is_some()
                && (relay || row.is_some_and(|row| row.tier > Tier::Discovered)),
            relay,
            site: io.links.site(peer).filter(|_| io.links.heir(peer).is_some()),
            reserve: relay && self.hosts.all().any(|host| host.serves()),
        };
        io.links.set_policy(peer, policy);
    }

    fn on_link(&mut self, event: LinkEvent) {
        // Every connection is heard each second, which catches the changes that nothing announces.
        if let LinkEvent::Opened(peer) | LinkEvent::Twins(peer) | LinkEvent::Received { peer, .. } = event {
            self.review(peer);
        }
        match &event {
            LinkEvent::Received { peer, bytes } => return self.on_frame(*peer, bytes),
            // A restored controller has the key of the one that it replaces, so either of them may be the one that is listened to.
            LinkEvent::FromRival(bytes) if let Ok(Message::ToHost(message)) = self.io.links.read(bytes) => {
                self.follow_chain(&message)
            }
            LinkEvent::Twins(peer) if self.io.membership.version().epoch > 0 && self.is_controller(*peer) => {
                if let Some(chain) = self.io.membership.chain_after(Version::default()) {
                    let message = Message::ToHost(ToHost::Chain(chain));
                    self.io.links.send_to_all(*peer, &numbered::encode(Kind::Message, &message));
                }
            }
            _ => {}
        }
        if let Some(member) = &mut self.member {
            member.on_link(&mut self.io, &event);
        }
        if let Some(host) = self.hosts.own_mut() {
            host.on_link(&mut self.io, &event);
        }
        if let Some(controller) = &mut self.controller {
            controller.on_link(&mut self.io, event);
        }
    }

    fn on_frame(&mut self, peer: NodeId, frame: &[u8]) {
        let io = &mut self.io;
        match (io.links.read(frame), &mut self.controller) {
            (Ok(Message::ToHost(message)), _) => self.deliver_to_host(self.io.me, peer, message),
            (Ok(Message::ToController(message)), _) => self.deliver_to_controller(peer, message),
            (Ok(Message::ToSeed(seed, message)), _) if io.is_local(seed) => {
                self.deliver_to_host(seed, peer, message)
            }
            (Ok(Message::FromSeed(seed, message)), Some(controller)) => {
                controller.on_seed(io, peer, seed, message)
            }
            (Ok(Message::ToPeerController { cluster, epoch, message }), Some(controller)) => {
                controller.on_peer_controller(io, peer, (cluster, epoch), message)
            }
            (Ok(Message::Inquiry(cluster)), controller) => {
                let host = self.hosts.own();
                let standing = crate::local::standing(io, cluster, controller.as_ref(), host);
                io.send(peer, &Message::Standing(standing));
            }
            (Ok(Message::Greeting(body, proof)), _) if let Some(member) = &mut self.member => {
                member.on_greeting(io, peer, &body, proof)
            }
            (Ok(Message::Probe(nonce)), _) => io.send(peer, &Message::Echo(nonce)),
            (Ok(Message::Echo(nonce)), _) => io.links.on_echo(peer, nonce),
            (Ok(_), _) => io.refuse(peer, "this node has no such Seed, or is not a controller"),
            (Err(error), _) => {
                io.refuse(peer, &error.to_string());
                if let Some(problem) = io.links.version_mismatch(peer) {
                    self.on_link(LinkEvent::Incompatible(peer, problem));
                }
            }
        }
    }

    /// A chain counts by its signatures, whoever sends it.
    fn follow_chain(&mut self, message: &ToHost) {
        let (ToHost::Chain(chain) | ToHost::Hello { chain, .. }) = message else { return };
        if let Some(controller) = &self.controller {
            controller.follow(&mut self.io, chain);
        }
        if let Some(host) = self.hosts.own() {
            host.enrolment().follow(&mut self.io, chain);
        }
    }

    fn deliver_to_host(&mut self, host: NodeId, from: NodeId, message: ToHost) {
        tracing::trace!(%from, ?message, "received");
        self.follow_chain(&message);
        match self.hosts.get_mut(host) {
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
            None if let ToController::Knock(known) = message
                && let Some(chain) = self.io.membership.chain_after(known) =>
            {
                self.io.tell_host(from, ToHost::Chain(chain));
            }
            None => self.io.refuse(from, "this node is not a controller"),
        }
    }

    /// Runs the timers that are due, and the work that inputs share: plans, deltas, reports, writes.
    pub fn flush(&mut self, now: Now) {
        self.set_time(now);
        self.io.links.tick(self.io.now);
        if self.io.journal.notice_hang(self.io.now) {
            self.hosts.on_stored(&mut self.io);
        }
        loop {
            self.dispatch();
            self.flush_member();
            let departure = match self.remains {
                Some(Remains::Superseded(_)) => Some(Departure::StopAll),
                _ => self.failure().map(|_| Departure::Restart { grace: Duration::ZERO }),
            };
            if let Some(departure) = departure {
                for host in
                    self.hosts.all_mut().filter(|host| departure == Departure::StopAll || !host.is_leaving())
                {
                    host.leave(&mut self.io, departure);
                }
            }
            self.hosts.flush(&mut self.io);
            self.dispatch();
            if let Some(controller) = &mut self.controller {
                controller.flush(&mut self.io, self.member.as_ref());
            }
            if !self.io.has_mail() {
                break;
            }
        }
        let failure = self.failure().cloned();
        let io = &mut self.io;
        if failure.is_none()
            && self.member.as_ref().is_none_or(Member::is_admitted)
            && self.hosts.own().is_none_or(|host| host.enrolment().has_joined(io))
        {
            for id in self.joins.drain(..) {
                io.reply(id, Ok(Reply::Done));
            }
        }
        let mut halts = !self.farewells.is_empty() || failure.is_some();
        // Once it hands over, its hosts have left, and owe the next leader nothing.
        if halts && !self.controller.as_ref().is_some_and(Controller::is_handing_over) {
            for host in self.hosts.all_mut() {
                halts &= host.has_left(io);
            }
        }
        if halts && let Some(controller) = &mut self.controller {
            halts = controller.has_handed_over(io);
        }
        if halts {
            if let Some(controller) = &mut self.controller {
                controller.store_ledger(io);
            }
            for id in self.farewells.drain(..) {
                io.reply(id, Ok(Reply::Done));
            }
        }
        if let Some(batch) = io.journal.poll_batch(io.now) {
            io.push(Effect::Store(batch));
        }
        if halts {
            io.push(Effect::Halt(failure.map_or(Ok(()), Err)));
        }
        let controller = self.controller.as_ref().and_then(|controller| controller.deadline(io));
        self.deadline = [
            self.hosts.deadline(io.now),
            controller,
            self.member.as_ref().map(Member::deadline),
            io.links.deadline(),
            io.journal.deadline(),
        ]
        .into_iter()
        .flatten()
        .min();
    }

    /// Why the node must stop, once its hosts have left.
    fn failure(&self) -> Option<&Error> {
        match &self.remains {
            Some(Remains::Superseded(error)) => Some(error),
            _ => self.hosts.failure(),
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.io.poll_effect()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// This node's copy of the ledger, if it is a controller.
    pub fn ledger(&self) -> Option<&Ledger> {
        self.controller.as_ref().map(Controller::ledger)
    }

    /// Nothing, if the node is to start without a log. Any that it has is then left alone, until the kernel says what becomes of it.
    pub fn log_start(&self) -> Option<LogStart> {
        let controller = self.controller.as_ref().filter(|controller| controller.log_is_open())?;
        let ledger = controller.ledger();
        let members = &controller.membership(&self.io).members;
        // Members found a cluster before any of them has a log, and a crash can come between.
        let is_founding = !ledger.is_founded() && !members.is_empty();
        Some(LogStart {
            applied: ledger.cluster.version,
            founders: match members.len() {
                0 | 1 => [self.io.me].into(),
                _ if is_founding => members.keys().copied().collect(),
                _ => BTreeSet::new(),
            },
            joining: is_founding || ledger.controllers.changing == Some(MemberChange::Joining(self.io.me)),
        })
    }

    /// The controllers that this node's own host was told to obey, now or at an earlier start.
    pub fn named_controllers(&self) -> &[(NodeId, Option<Addr>)] {
        self.hosts.own().map_or(&[], |host| host.enrolment().named())
    }

    /// How many items the node holds in memory outside the ledger, for checks that state stays bounded.
    pub fn footprint(&self) -> usize {
        let hosts: usize = self.hosts.all().map(|host| host.footprint()).sum();
        hosts + self.io.links.peers().count() + self.controller.as_ref().map_or(0, Controller::footprint)
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").field("id", &self.io.me).finish_non_exhaustive()
    }
}
