//! A host's side of the protocol: the session with the leader, and heartbeats.

use std::collections::VecDeque;
use std::time::Duration;

use super::Host;
use crate::api::Departure;
use crate::base::{ClusterId, Instant, NodeId};
use crate::io::Io;
use crate::model::{Chain, Fence, Membership, Presence, Version, Vitals};
use crate::port::{LogChunk, RuntimeCommand};
use crate::wire::{Ack, Description, Heartbeat, Report, Session, ToController, ToHost};
use crate::{ledger, limits};

/// Heartbeats whose sending time is remembered, for the leases that answer them.
const REMEMBERED: usize = 64;
/// The gap between heartbeats while the host waits for the leader to hear that it is leaving.
const HURRIED: Duration = Duration::from_millis(20);

pub(super) struct Uplink {
    boot: u64,
    /// The latest leadership that has greeted this host.
    leadership: Version,
    leader: Option<Leader>,
    /// A greeting that is answered once the cluster's pin is durable.
    describe: bool,
    seq: u64,
    sent: VecDeque<(u64, Instant)>,
    next_beat: Instant,
    interval: Duration,
    hurried: bool,
    /// It has been told that it is a duplicate, and has had no session since.
    pub rebuffed: bool,
    report: Report,
    /// Something may have changed since `report` was made.
    touched: bool,
    vitals: Option<Box<Vitals>>,
}

struct Leader {
    id: NodeId,
    session: Session,
    ack: Option<Ack>,
}

impl Uplink {
    pub fn new(io: &mut Io) -> Self {
        Self {
            boot: io.entropy.u64(),
            leadership: Version::default(),
            leader: None,
            describe: false,
            seq: 0,
            sent: VecDeque::new(),
            next_beat: io.now,
            interval: limits::HEARTBEAT,
            hurried: false,
            rebuffed: false,
            report: Report { number: 1, ..Report::default() },
            touched: true,
            vitals: None,
        }
    }

    pub fn touch(&mut self) {
        self.touched = true;
    }

    pub fn hurry(&mut self, now: Instant) {
        (self.hurried, self.next_beat) = (true, now);
    }

    /// The session, if `peer` is the leader that this host follows.
    pub fn session_with(&self, peer: NodeId) -> Option<Session> {
        self.leader.as_ref().filter(|leader| leader.id == peer).map(|leader| leader.session)
    }

    /// Whether there is nothing more that the leader could be told.
    pub fn leader_knows(&self, io: &Io, presence: Presence) -> bool {
        let Some(leader) = self.leader.as_ref().filter(|leader| io.can_reach(leader.id)) else { return true };
        let current =
            |ack: &Ack| ack.report == self.report.number && ack.presence.is_none_or(|p| p == presence);
        !self.touched && leader.ack.as_ref().is_some_and(current)
    }

    pub fn deadline(&self) -> Instant {
        self.next_beat
    }
}

impl Host {
    pub fn on_opened(&mut self, io: &mut Io, peer: NodeId) {
        if self.obeys(io.me, &io.allegiance, peer) {
            io.tell_controller(self.id, peer, ToController::Knock(io.allegiance.version()));
        }
    }

    /// The leader, if that is in reach and has answered a heartbeat.
    pub fn leader(&self, io: &Io) -> Option<NodeId> {
        self.uplink
            .leader
            .as_ref()
            .filter(|leader| leader.ack.is_some() && io.can_reach(leader.id))
            .map(|leader| leader.id)
    }

    /// Ends the session, so that the next begins with a new description.
    pub fn start_over(&mut self, io: &Io) {
        (self.uplink.leader, self.uplink.next_beat) = (None, io.now);
    }

    /// What it runs was copied with the key, or has been replaced meanwhile.
    fn on_duplicate(&mut self, io: &mut Io) {
        if !std::mem::replace(&mut self.uplink.rebuffed, true) {
            tracing::error!(
                code = "duplicate-identity",
                "another live node has this one's key, so this one runs nothing. Stop it, run `moorline id --reset`, and join again"
            );
            self.uplink.leader = None;
            self.forget_all(io);
            self.forget_routes();
            // Its reservations at their relays end only with the connections.
            self.controllers(io).into_iter().for_each(|controller| io.links.disconnect(controller));
        }
    }

    /// Whether it serves another cluster than this one, by its owner's standing wish.
    fn serves_another(&self, me: NodeId, cluster: ClusterId) -> bool {
        self.enrolment
            .cluster
            .is_some_and(|(pinned, sponsor)| pinned != cluster && self.is_named(me, sponsor))
    }

    pub fn follow(&self, io: &mut Io, chain: &Chain) {
        if !self.serves_another(io.me, chain.cluster) {
            io.allegiance.follow(&mut io.journal, chain, |signer| self.is_named(io.me, signer));
        }
    }

    pub fn on_message(&mut self, io: &mut Io, from: NodeId, message: ToHost) {
        if !self.obeys(io.me, &io.allegiance, from) {
            if matches!(message, ToHost::Hello { .. }) {
                io.tell_controller(self.id, from, ToController::NotEnrolled);
            }
            return io.refuse(from, "not a controller of this host");
        }
        self.dialling.on_heard(from);
        let current = self.uplink.session_with(from);
        match message {
            ToHost::Hello { leadership, recovery, nonce, chain } => {
                let mine = io
                    .allegiance
                    .membership()
                    .map(|membership| (membership.version.epoch, membership.recovery));
                match mine.filter(|mine| {
                    mine.0 > leadership.epoch || (mine.0 == leadership.epoch && mine.1 != recovery)
                }) {
                    Some((epoch, _)) => io.tell_controller(self.id, from, ToController::Superseded { epoch }),
                    None => self.on_hello(io, from, chain.cluster, leadership, nonce),
                }
            }
            // The node has followed it already.
            ToHost::Chain(_) => {}
            ToHost::Revoked(node) if node == self.id && io.failure.is_none() => {
                io.failure = Some(ledger::revoked(node));
                self.uplink.leader = None;
                self.leave(io, Departure::StopAll);
            }
            ToHost::Duplicate(site) if site == io.site => self.on_duplicate(io),
            ToHost::Verdict { session, result } if current == Some(session) => self.on_verdict(io, result),
            ToHost::Routes(routes) if current == Some(routes.session) => self.on_routes(routes),
            ToHost::Secrets { session, grants } if current == Some(session) => self.on_secrets(io, grants),
            ToHost::GrantsStand { session, grants } if current == Some(session) => {
                self.sign_for_volumes(session, &grants)
            }
            ToHost::Challenge(challenge) if current.is_some() => self.on_challenge(io, from, challenge),
            ToHost::Invite(membership) if current.is_some() => self.on_invite(io, from, &membership),
            ToHost::Survey if let Some(session) = current => {
                let (held, assignments) = self.inventory();
                io.tell_controller(self.id, from, ToController::Inventory { session, held, assignments });
            }
            ToHost::Standby => drop(self.uplink.leader.take_if(|leader| leader.id == from)),
            ToHost::Desired(signed) => self.on_desired(io, from, &signed),
            ToHost::Ack(ack) if current == Some(ack.session) => {
                self.uplink.interval = ack.interval.clamp(limits::HEARTBEAT / 10, limits::HEARTBEAT);
                self.uplink.next_beat = self.uplink.next_beat.min(io.now + self.uplink.interval);
                let trusted = ack.trusted;
                let before = self.uplink.leader.as_mut().expect("there is a session").ack.replace(ack);
                if !trusted
                    && before.is_none_or(|ack| ack.trusted)
                    && self.enrolment.joined.is_some()
                    && self.enrolment.joining.is_none()
                {
                    tracing::warn!(
                        "this host is no longer a member, and gets no new work; it needs a new invitation"
                    );
                }
            }
            ToHost::Lease { session, seq, fences } if current == Some(session) => {
                if let Some(&(_, sent)) = self.uplink.sent.iter().find(|(number, _)| *number == seq) {
                    fences.into_iter().for_each(|fence| self.on_lease(io, fence, sent));
                }
            }
            ToHost::ReadLogs { id, fence, offset } if current.is_some() => {
                self.read_logs(io, id, fence, offset)
            }
            ToHost::Ack(_)
            | ToHost::Lease { .. }
            | ToHost::ReadLogs { .. }
            | ToHost::Invite(_)
            | ToHost::Verdict { .. }
            | ToHost::Routes(_)
            | ToHost::Secrets { .. }
            | ToHost::GrantsStand { .. }
            | ToHost::Challenge(_)
            | ToHost::Revoked(_)
            | ToHost::Duplicate(_)
            | ToHost::Survey => io.refuse(from, "another session"),
        }
    }

    fn on_hello(&mut self, io: &mut Io, from: NodeId, cluster: ClusterId, leadership: Version, nonce: u64) {
        match self.enrolment.cluster {
            Some((pinned, _)) if pinned == cluster => {}
            _ if self.serves_another(io.me, cluster)
                || io.allegiance.cluster().is_some_and(|known| known != cluster) =>
            {
                io.refuse(from, "another cluster");
                return io.tell_controller(self.id, from, ToController::NotEnrolled);
            }
            // The owner has named another cluster's controller in place of the old one. Fences
            // mean nothing across clusters, so the old work must be gone first.
            _ if self.enrolment.cluster.is_some() && !self.instances.is_empty() => {
                return self.forget_all(io);
            }
            _ => {
                let sponsor =
                    self.named_ids(io.me).find(|named| *named == from).or(self.named_ids(io.me).next());
                self.enrolment.cluster = Some((cluster, sponsor.unwrap_or(from)));
                (self.enrolment.version, self.stored, self.uplink.leadership) = Default::default();
                self.storing.clear();
                self.trim_archive(io, 0);
                self.save_enrolment(io);
                self.uplink.touch();
            }
        }
        if leadership < self.uplink.leadership {
            return io.refuse(from, "an older reign");
        }
        self.uplink.leadership = leadership;
        let session = Session { nonce, boot: self.uplink.boot };
        if self.uplink.session_with(from) != Some(session) {
            self.neighbours.number = 0;
        }
        (self.uplink.leader, self.uplink.rebuffed) = (Some(Leader { id: from, session, ack: None }), false);
        self.uplink.touch();
        self.uplink.describe = true;
    }

    fn on_invite(&mut self, io: &mut Io, from: NodeId, membership: &Membership) {
        let offered = membership.seats.get(&io.me).is_some_and(|seat| seat.since == membership.version);
        let free = membership.version > io.allegiance.version()
            && !io.allegiance.is_seated(io.me, self.beside_controller);
        let Some((cluster, _)) = self.enrolment.cluster.filter(|_| offered && free && self.id == io.me)
        else {
            return io.refuse(from, "an invitation that does not fit");
        };
        io.allegiance.accept(&mut io.journal, membership.version);
        io.tell_controller(self.id, from, ToController::Accept(self.identity.sign(cluster, membership)));
    }

    fn read_logs(&mut self, io: &mut Io, id: u64, fence: Fence, offset: u64) {
        self.command(io, RuntimeCommand::ReadLogs { id, fence, offset });
    }

    pub(super) fn send_logs(&mut self, io: &mut Io, id: u64, chunk: LogChunk) {
        if let Some(leader) = &self.uplink.leader {
            io.tell_controller(self.id, leader.id, ToController::Logs { id, chunk });
        }
    }

    pub fn on_vitals(&mut self, io: &Io, mut vitals: Box<Vitals>) {
        vitals.instances = self.usage.instances;
        vitals.restarts = self.restarts;
        vitals.refused_messages = io.refused_messages;
        self.uplink.vitals = Some(vitals);
    }

    pub(super) fn flush_uplink(&mut self, io: &mut Io) {
        self.flush_dials(io);
        let removed = |leader: &Leader| !self.obeys(io.me, &io.allegiance, leader.id);
        if self.uplink.leader.as_ref().is_some_and(removed) {
            self.uplink.leader = None;
        }
        let mut news = false;
        if std::mem::take(&mut self.uplink.touched) {
            self.publish_access(io);
            news = self.refresh_report(io);
        }
        // A host whose disk is failing still has to be heard, to say so.
        if self.uplink.describe && io.journal.was_tried(self.enrolment_ticket) {
            self.uplink.describe = false;
            if let (Some(leader), Some((cluster, _))) = (&self.uplink.leader, self.enrolment.cluster) {
                let description = Description {
                    session: leader.session,
                    facts: self.facts.clone(),
                    addr: io.addr.clone(),
                    listening: io.listening.clone(),
                    opener: self.identity.opener().id(),
                };
                let signed = self.identity.sign(cluster, &description);
                io.tell_controller(self.id, leader.id, ToController::Description(signed));
                news = true;
            }
        }
        let due = io.now >= self.uplink.next_beat;
        if due {
            self.uplink.next_beat = io.now + if self.uplink.hurried { HURRIED } else { self.uplink.interval };
            for controller in self.controllers(io) {
                io.links.seek(controller, !io.can_reach(controller));
                if self.uplink.session_with(controller).is_none() && io.can_reach(controller) {
                    io.tell_controller(self.id, controller, ToController::Knock(io.allegiance.version()));
                }
            }
        }
        if due || news || self.asking.is_due(io.now) {
            self.beat(io);
        }
    }

    /// Says whether the report has changed.
    fn refresh_report(&mut self, io: &Io) -> bool {
        let observed =
            self.instances.iter().filter_map(|(fence, instance)| Some((*fence, instance.observe(io)?)));
        let mut report = Report {
            number: self.uplink.report.number,
            stored: self.stored,
            store_failing: io.journal.is_failing(),
            instances: observed.collect(),
            volumes: self.volumes.report(),
            parting: self.parting(io),
            packages: self.cache.report(),
        };
        let changed = report != self.uplink.report;
        report.number += u64::from(changed);
        self.uplink.report = report;
        changed
    }

    fn beat(&mut self, io: &mut Io) {
        let presence = self.presence();
        let uplink = &mut self.uplink;
        let Some(leader) =
            uplink.leader.as_ref().filter(|leader| !uplink.describe && io.can_reach(leader.id))
        else {
            return;
        };
        uplink.seq += 1;
        if uplink.sent.len() == REMEMBERED {
            uplink.sent.pop_front();
        }
        uplink.sent.push_back((uplink.seq, io.now));
        let known = leader.ack.as_ref().is_some_and(|ack| ack.report == uplink.report.number);
        let heartbeat = Heartbeat {
            session: leader.session,
            seq: uplink.seq,
            received: self.enrolment.version,
            routes: self.neighbours.number,
            membership: io.allegiance.version(),
            presence,
            report: (!known).then(|| uplink.report.clone()),
            vitals: if leader.ack.is_some() { uplink.vitals.take() } else { uplink.vitals.clone() },
        };
        let (leader, session) = (leader.id, leader.session);
        io.tell_controller(self.id, leader, ToController::Heartbeat(heartbeat));
        for request in [self.application(session), self.secrets_needed(io, session)].into_iter().flatten() {
            io.tell_controller(self.id, leader, request);
        }
    }
}
