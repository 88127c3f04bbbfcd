//! One host, as its parts and the wiring between them.

use std::time::Duration;

use super::config::HostConfig;
use super::dialling::Dialling;
use super::enrolment::Enrolment;
use super::hand_over::HandOver;
use super::uplink::Uplink;
use crate::api::Departure;
use crate::base::{Addr, ClusterId, Error, Identity, Instant, Name, NodeId, Signed};
use crate::cluster::revoked;
use crate::features::services::Neighbours;
use crate::host::supervisor::Supervisor;
use crate::io::{Io, LinkEvent};
use crate::model::{Evidence, Facts, Membership, Parting, Presence, Version, Vitals};
use crate::port::{Effect, Records, RuntimeCommand, RuntimeEvent};
use crate::wire::{Activity, Description, Desired, Report, ToController, ToHost};

/// How long a departing host waits for the leader and the store.
const FAREWELL: Duration = Duration::from_secs(1);

/// How long it waits instead if it has jobs' results, which the controllers may have to fetch from it.
const DELIVERY: Duration = Duration::from_secs(30);

pub(crate) struct Host {
    id: NodeId,
    identity: Identity,
    enrolment: Enrolment,
    dialling: Dialling,
    uplink: Uplink,
    supervisor: Supervisor,
    neighbours: Neighbours,
    /// Something outside the supervisor may have changed what the host reports.
    touched: bool,
    hand_over: Option<HandOver>,
    leaving: Option<Leaving>,
    /// Why the node must stop, once its hosts have left.
    failure: Option<Error>,
}

#[derive(Clone, Copy, Debug)]
struct Leaving {
    how: Departure,
    /// When to stop waiting for instances to exit or, once they have, for the leader to hear of it.
    deadline: Instant,
    quiet: bool,
}

impl Host {
    pub fn new(
        io: &mut Io,
        identity: Identity,
        mut config: HostConfig,
        beside_controller: bool,
        records: &Records,
    ) -> Result<Self, Error> {
        let id = identity.id();
        let mut enrolment = Enrolment::load(id, beside_controller, records)?;
        let uplink = Uplink::new(io, id);
        let owner_named = !config.controllers.is_empty();
        if owner_named {
            enrolment.set_named(io, std::mem::take(&mut config.controllers));
        }
        let named = enrolment.named_ids(io.me).collect();
        let mut supervisor = Supervisor::recover(io, identity.clone(), &mut config, named, records)?;
        if let Some(token) = config.token {
            enrolment.take_token(io, token, owner_named, supervisor.is_idle())?;
            supervisor.set_named(enrolment.named_ids(io.me).collect());
        }
        if let Some(name) = enrolment.name().filter(|_| !config.named) {
            supervisor.rename(name.clone());
        }
        let dialling = Dialling::new(io, &enrolment, config.discovers);
        Ok(Self {
            id,
            identity,
            enrolment,
            dialling,
            uplink,
            supervisor,
            neighbours: Neighbours::default(),
            touched: true,
            hand_over: None,
            leaving: None,
            failure: None,
        })
    }

    pub fn enrolment(&self) -> &Enrolment {
        &self.enrolment
    }

    /// Present if the controller last spoke no protocol that this node does.
    pub fn mismatch(&self, controller: NodeId) -> Option<&Error> {
        self.dialling.mismatch(controller)
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub fn facts(&self) -> &Facts {
        self.supervisor.facts()
    }

    /// How many instances it holds, and how many claims.
    pub fn holdings(&self) -> (u32, u32) {
        let usage = self.supervisor.usage();
        (usage.instances - usage.jobs, usage.jobs)
    }

    /// The leader, if that is in reach and has answered a heartbeat.
    pub fn leader(&self, io: &Io) -> Option<NodeId> {
        self.uplink.leader(io)
    }

    /// Whether others may want to reach it.
    pub fn serves(&self) -> bool {
        !self.uplink.is_rebuffed() && (self.supervisor.volumes().lends() || self.neighbours.serves())
    }

    pub fn introduce(&mut self, io: &mut Io, cluster: ClusterId, controllers: Vec<(NodeId, Option<Addr>)>) {
        self.enrolment.introduce(io, cluster, controllers);
        self.supervisor.set_named(self.enrolment.named_ids(io.me).collect());
        self.dialling.restart(io, &self.enrolment);
        self.uplink.start_over(io);
    }

    /// The node's own application wants to be told of this workload's instances.
    pub fn follow(&mut self, workload: &Name) {
        self.touched |= self.neighbours.follow(workload);
    }

    /// Asks the leader to move its work, and leaves once that is done, or after `patience`.
    pub fn hand_over(&mut self, io: &Io, patience: Duration, grace: Duration) {
        self.hand_over.get_or_insert(HandOver::new(io.now, patience, grace));
        self.uplink.hurry(io.now);
    }

    /// Ends the session, so that the next begins with a new description.
    pub fn start_over(&mut self, io: &Io) {
        self.uplink.start_over(io);
    }

    pub fn on_link(&mut self, io: &mut Io, event: &LinkEvent) {
        match event {
            // A knock would end the session, which a further connection leaves as it is.
            LinkEvent::Opened(peer)
                if self.uplink.session_with(*peer).is_some() && io.links.has_several(*peer) => {}
            LinkEvent::Opened(peer) if self.enrolment.obeys(io, *peer) => {
                io.tell_controller(self.id, *peer, ToController::Knock(io.membership.version()))
            }
            LinkEvent::Incompatible(peer, problem) if self.enrolment.obeys(io, *peer) => {
                self.dialling.on_mismatch(*peer, problem)
            }
            LinkEvent::Lost(peer) => self.dialling.on_lost(io, *peer),
            LinkEvent::Answered { addr, result } => {
                self.dialling.on_answered(io, addr, result.as_ref().ok().copied())
            }
            LinkEvent::Discovered { peer, addr } => {
                self.dialling.on_discovered(io, &self.enrolment, *peer, addr)
            }
            _ => {}
        }
    }

    pub fn on_runtime(&mut self, io: &mut Io, event: RuntimeEvent) {
        match (event, self.uplink.session()) {
            (RuntimeEvent::Logs { id, chunk }, Some((leader, _))) => {
                io.tell_controller(self.id, leader, ToController::Logs { id, chunk })
            }
            (event, _) => self.supervisor.on_runtime(io, event),
        }
    }

    pub fn on_vitals(&mut self, io: &Io, mut vitals: Box<Vitals>) {
        vitals.instances = self.supervisor.usage().instances;
        vitals.restarts = self.supervisor.restarts();
        vitals.consumption = self.supervisor.consumption();
        vitals.refused_messages = io.refused_messages();
        self.uplink.set_vitals(vitals);
    }

    /// There is news of the disk: a batch is durable or has stalled, or its room has changed.
    pub fn on_stored(&mut self, io: &mut Io) {
        self.enrolment.on_stored(io);
        self.supervisor.on_stored(io);
        self.touched = true;
    }

    /// Whether it has a write that it has yet to hear of.
    pub fn awaits_disk(&self, io: &Io) -> bool {
        !io.journal.is_durable(self.enrolment.ticket())
            || self.enrolment.stored() != self.enrolment.version()
            || self.supervisor.awaits_disk()
    }

    pub fn on_message(&mut self, io: &mut Io, from: NodeId, message: ToHost) {
        if !self.enrolment.obeys(io, from) {
            if matches!(message, ToHost::Hello { .. }) {
                io.tell_controller(self.id, from, ToController::NotEnrolled);
            }
            return io.refuse(from, "not a controller of this host");
        }
        self.dialling.on_heard(from);
        let current = self.uplink.session_with(from);
        match message {
            ToHost::Hello { leadership, recovery, nonce, chain } => {
                let mine = io.membership.membership().map(|known| (known.version.epoch, known.recovery));
                match mine.filter(|mine| {
                    mine.0 > leadership.epoch || (mine.0 == leadership.epoch && mine.1 != recovery)
                }) {
                    Some((epoch, _)) => {
                        if let Some(chain) = io
                            .membership
                            .chain_after(Version { index: 0, ..leadership })
                            .filter(|_| from != io.me)
                        {
                            io.tell_host(from, ToHost::Chain(chain));
                        }
                        io.tell_controller(self.id, from, ToController::Superseded { epoch })
                    }
                    None => self.on_hello(io, from, chain.cluster, leadership, nonce),
                }
            }
            // The node has followed it already.
            ToHost::Chain(_) => {}
            ToHost::Standby if current.is_some() => self.uplink.end_session(),
            ToHost::Standby => {}
            ToHost::Desired(signed) => {
                match self.enrolment.cluster().and_then(|cluster| signed.open(from, cluster)) {
                    Some(desired) => self.on_desired(io, from, desired),
                    None => io.refuse(
                        from,
                        "assignments with a bad signature, for another cluster, or of a newer Moorline",
                    ),
                }
            }
            ToHost::Revoked(node) if node == self.id && self.failure.is_none() => {
                self.failure = Some(revoked(node));
                self.uplink.end_session();
                self.leave(io, Departure::StopAll);
            }
            ToHost::Duplicate(site) if site == io.site => self.on_duplicate(io),
            ToHost::Ack(ack) if current == Some(ack.session) => {
                if self.uplink.on_ack(io.now, ack) && self.enrolment.was_invited() {
                    tracing::warn!(
                        "this host is no longer a member, and gets no new work; it needs a new invitation"
                    );
                }
            }
            ToHost::Lease { session, seq, fences } if current == Some(session) => {
                if let Some(sent) = self.uplink.sent_at(seq) {
                    for fence in fences {
                        self.supervisor.on_lease(io, fence, sent);
                    }
                }
            }
            ToHost::Verdict { session, result } if current == Some(session) => {
                if let Err(error) = self.enrolment.on_verdict(io, result, self.supervisor.is_idle()) {
                    self.failure = Some(error);
                    self.leave(io, Departure::Restart { grace: Duration::ZERO });
                }
            }
            ToHost::Routes(routes) if current == Some(routes.session) => {
                self.touched |= self.neighbours.on_routes(&self.identity, routes);
                self.supervisor.on_notices(io, self.neighbours.told());
            }
            ToHost::Secrets { session, grants } if current == Some(session) => {
                self.supervisor.on_secrets(io, grants)
            }
            ToHost::GrantsStand { session, grants }
                if current == Some(session)
                    && let Some(cluster) = self.enrolment.cluster() =>
            {
                self.supervisor.sign_for_volumes(cluster, session, &grants)
            }
            ToHost::HandedOver(session) if current == Some(session) => {
                if let Some(hand_over) = &mut self.hand_over {
                    hand_over.on_done(io.now);
                }
            }
            ToHost::Challenge(challenge) if current.is_some() => self.on_challenge(io, from, challenge),
            ToHost::Invite(membership) if current.is_some() => self.on_invite(io, from, &membership),
            ToHost::Survey if let Some(session) = current => {
                let (held, assignments) = self.supervisor.inventory();
                io.tell_controller(self.id, from, ToController::Inventory { session, held, assignments });
            }
            ToHost::ReadLogs { id, fence, offset } if current.is_some() => io.push(Effect::Runtime {
                host: self.id,
                command: RuntimeCommand::ReadLogs { id, fence, offset },
            }),
            ToHost::Ack(_)
            | ToHost::Lease { .. }
            | ToHost::ReadLogs { .. }
            | ToHost::Invite(_)
            | ToHost::Verdict { .. }
            | ToHost::Routes(_)
            | ToHost::Secrets { .. }
            | ToHost::GrantsStand { .. }
            | ToHost::Challenge(_)
            | ToHost::HandedOver(_)
            | ToHost::Revoked(_)
            | ToHost::Duplicate(_)
            | ToHost::Survey => io.refuse(from, "another session"),
        }
    }

    fn on_hello(&mut self, io: &mut Io, from: NodeId, cluster: ClusterId, leadership: Version, nonce: u64) {
        match self.enrolment.cluster() {
            Some(pinned) if pinned == cluster => {}
            _ if self.enrolment.serves_another(io.me, cluster)
                || io.membership.cluster().is_some_and(|known| known != cluster) =>
            {
                io.refuse(from, "another cluster");
                return io.tell_controller(self.id, from, ToController::NotEnrolled);
            }
            // The owner has named another cluster's controller in place of the old one. Fences
            // mean nothing across clusters, so the old work must be gone first.
            Some(_) if !self.supervisor.is_idle() => return self.forget_all(io),
            _ => {
                self.supervisor.forget_job_logs(io);
                self.enrolment.pin(io, cluster, from);
                self.uplink.on_new_cluster();
            }
        }
        let before = self.uplink.session_with(from);
        match self.uplink.on_hello(from, leadership, nonce) {
            None => return io.refuse(from, "an older leadership"),
            session if session != before => self.neighbours.on_new_session(),
            _ => {}
        }
        self.touched = true;
    }

    /// From the controller in this very process.
    pub fn on_local_desired(&mut self, io: &mut Io, desired: Desired) {
        let from = io.me;
        if !self.enrolment.obeys(io, from) {
            return io.refuse(from, "not a controller of this host");
        }
        self.dialling.on_heard(from);
        self.on_desired(io, from, desired);
    }

    /// `from` is known to have made it.
    fn on_desired(&mut self, io: &mut Io, from: NodeId, mut desired: Desired) {
        let Some(session) = self.uplink.session_with(from) else {
            return io.refuse(from, "assignments from a controller that does not lead");
        };
        if desired.host != self.id || desired.session != session {
            return io.refuse(from, "assignments for another host or session");
        }
        // After a gap, the next heartbeat shows the leader that it must send everything.
        let have = self.enrolment.version();
        if desired.version <= have || desired.base.is_some_and(|base| base != have) {
            return io.refuse(from, "stale assignments");
        }

        let version = desired.version;
        let owed = desired.owed.take();
        self.supervisor.on_desired(io, desired);
        self.enrolment.on_desired(io, version, owed);
    }

    fn forget_all(&mut self, io: &mut Io) {
        self.enrolment.forget_desired(io);
        self.supervisor.forget_all(io);
    }

    /// What it runs was copied with the key, or has been replaced meanwhile.
    fn on_duplicate(&mut self, io: &mut Io) {
        if self.uplink.is_rebuffed() {
            return;
        }
        tracing::error!(
            code = "duplicate-identity",
            "another live node has this one's key, so this one runs nothing. Stop it, run `moorline id --reset`, and join again"
        );
        self.uplink.on_rebuffed();
        self.forget_all(io);
        self.neighbours.forget();
        self.touched = true;
        // Disconnect, since the controllers would otherwise keep relaying to this copy.
        for controller in self.enrolment.controllers(io) {
            io.links.disconnect(controller);
        }
    }

    fn on_invite(&mut self, io: &mut Io, from: NodeId, membership: &Membership) {
        let offered = membership.members.get(&io.me).is_some_and(|member| member.since == membership.version);
        let free = membership.version > io.membership.version() && !self.enrolment.is_controller(io);
        let Some(cluster) = self.enrolment.cluster().filter(|_| offered && free && self.id == io.me) else {
            return io.refuse(from, "an invitation that does not fit");
        };
        io.membership.accept(&mut io.journal, membership.version);
        io.tell_controller(self.id, from, ToController::Accept(self.identity.sign(cluster, membership)));
    }

    /// A host that cannot write to its disk vouches for nothing.
    fn on_challenge(&self, io: &mut Io, leader: NodeId, challenge: u64) {
        let Some(cluster) = self.enrolment.cluster().filter(|_| !io.journal.is_stalled()) else { return };
        let evidence = Evidence {
            challenge,
            writable: self
                .supervisor
                .volumes()
                .writable()
                .map(|assignment| (assignment.id, assignment.fence))
                .collect(),
            ready: self
                .supervisor
                .observe(io)
                .filter(|(_, observed)| observed.activity == Activity::Ready)
                .map(|(fence, _)| fence)
                .collect(),
        };
        io.tell_controller(self.id, leader, ToController::Evidence(self.identity.sign(cluster, &evidence)));
    }

    /// A retiring host's word that it runs nothing.
    fn parting(&self, io: &Io) -> Option<Signed<Parting>> {
        let removed = self.enrolment.owed()?.to_vec();
        let cluster = self.enrolment.cluster()?;
        let cleared =
            io.journal.is_durable(self.enrolment.ticket()) && self.supervisor.has_durably_ended_all(io);
        cleared.then(|| self.identity.sign(cluster, &Parting { removed }))
    }

    pub fn leave(&mut self, io: &mut Io, how: Departure) {
        if self.leaving.is_some_and(|leaving| leaving.how == Departure::StopAll) {
            return;
        }
        let deadline = io.now + self.supervisor.longest_grace() + FAREWELL * 2;
        self.leaving = Some(Leaving { how, deadline, quiet: false });
        self.supervisor.leave(io, how);
        self.uplink.hurry(io.now);
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.is_some()
    }

    fn presence(&self) -> Presence {
        match self.leaving.map(|leaving| leaving.how) {
            None if self.hand_over.is_some() => Presence::Leaving,
            None => Presence::Online,
            Some(Departure::Restart { grace }) => Presence::Restarting { grace },
            Some(Departure::StopAll) => Presence::Offline,
        }
    }

    /// Whether a departure is complete: instances have stopped, and the leader and the store know it.
    pub fn has_left(&mut self, io: &Io) -> bool {
        let presence = self.presence();
        let delivering = self.leader(io).is_some() && self.supervisor.has_undelivered_result();
        let unreported = (self.touched || self.supervisor.has_changed())
            && self.uplink.session().is_some_and(|(leader, _)| io.can_reach(leader));
        let Some(leaving) = &mut self.leaving else { return false };
        if !leaving.quiet && !self.supervisor.is_stopping_any() {
            let patience = if delivering { DELIVERY } else { FAREWELL };
            *leaving = Leaving { how: leaving.how, deadline: io.now + patience, quiet: true };
        }
        let told = !delivering
            && io.journal.was_tried(io.journal.latest())
            && self.uplink.leader_knows(io, presence)
            && !unreported;
        io.now >= leaving.deadline || (leaving.quiet && told)
    }

    pub fn flush(&mut self, io: &mut Io) {
        let has_leader = self.leader(io).is_some();
        if self.leaving.is_none()
            && let Some(how) =
                self.hand_over.as_mut().and_then(|hand_over| hand_over.poll(io.now, has_leader))
        {
            self.leave(io, how);
        }
        self.supervisor.flush(io);
        self.touched |= self.dialling.flush(io, &self.enrolment);
        if self.uplink.session().is_some_and(|(leader, _)| !self.enrolment.obeys(io, leader)) {
            self.uplink.end_session();
        }
        let touched = std::mem::take(&mut self.touched) | self.supervisor.take_changed();
        let mut news = touched && self.refresh(io);
        // A host whose disk is failing still has to be heard, to say so.
        if io.journal.was_tried(self.enrolment.ticket()) && self.uplink.take_greeting() {
            news |= self.describe(io);
        }
        if self.uplink.tick(io, &self.enrolment) || news || self.supervisor.wants_secrets(io.now) {
            self.beat(io);
        }
    }

    /// Brings what it publishes and reports up to date. Says whether the report has changed.
    fn refresh(&mut self, io: &mut Io) -> bool {
        let served = self.serves();
        self.neighbours.publish(io, self.id, |io| self.enrolment.controllers(io), self.supervisor.assigned());
        if served != self.serves() {
            io.links.review(self.enrolment.controllers(io));
        }
        let report = Report {
            number: 0,
            stored: self.enrolment.stored(),
            store_failing: io.journal.is_failing(),
            instances: self.supervisor.observe(io).collect(),
            volumes: self.supervisor.volumes().report(),
            parting: self.parting(io),
            packages: self.supervisor.cached_packages(),
            holdings: self.supervisor.volumes().holdings(),
            follows: self.neighbours.follows(),
        };
        self.uplink.set_report(report)
    }

    /// Says whether there was a leader to tell.
    fn describe(&self, io: &mut Io) -> bool {
        let (Some((leader, session)), Some(cluster)) = (self.uplink.session(), self.enrolment.cluster())
        else {
            return false;
        };
        let description = Description {
            session,
            facts: self.supervisor.facts().clone(),
            addr: io.addresses.advertised().cloned(),
            listening: io.addresses.listening().to_vec(),
            opener: self.identity.opener().id(),
        };
        io.tell_controller(
            self.id,
            leader,
            ToController::Description(self.identity.sign(cluster, &description)),
        );
        true
    }

    fn beat(&mut self, io: &mut Io) {
        let Some((leader, session)) =
            self.uplink.beat(io, self.presence(), self.enrolment.version(), self.neighbours.number())
        else {
            return;
        };
        for request in [self.enrolment.application(session), self.supervisor.secrets_needed(io.now, session)]
            .into_iter()
            .flatten()
        {
            io.tell_controller(self.id, leader, request);
        }
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let leaving = self.leaving.map(|leaving| leaving.deadline).filter(|deadline| *deadline > now);
        [self.supervisor.deadline(), Some(self.uplink.deadline()), self.dialling.deadline(), leaving]
            .into_iter()
            .flatten()
            .min()
    }

    /// Instances and timers held, for checks that state stays bounded.
    pub fn footprint(&self) -> usize {
        self.supervisor.len() + self.enrolment.len()
    }
}
