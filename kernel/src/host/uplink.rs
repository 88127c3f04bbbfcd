//! A host's side of the protocol: the session with the leader, and heartbeats.

use std::collections::VecDeque;
use std::time::Duration;

use super::enrolment::Enrolment;
use crate::base::{Instant, NodeId};
use crate::io::Io;
use crate::limits;
use crate::model::{Presence, Session, Version, Vitals};
use crate::wire::{Ack, Heartbeat, Report, ToController};

/// Heartbeats whose sending time is remembered, for the leases that answer them.
const REMEMBERED: usize = 64;

/// The gap between heartbeats while the host waits for the leader to hear that it is leaving.
const HURRIED: Duration = Duration::from_millis(20);

pub(crate) struct Uplink {
    host: NodeId,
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
    rebuffed: bool,
    report: Report,

    vitals: Option<Box<Vitals>>,
}

struct Leader {
    id: NodeId,
    session: Session,
    ack: Option<Ack>,
}

impl Uplink {
    pub fn new(io: &mut Io, host: NodeId) -> Self {
        Self {
            host,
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

            vitals: None,
        }
    }

    pub fn hurry(&mut self, now: Instant) {
        self.hurried = true;
        self.next_beat = now;
    }

    /// The session, if `peer` is the leader that this host follows.
    pub fn session_with(&self, peer: NodeId) -> Option<Session> {
        self.leader.as_ref().filter(|leader| leader.id == peer).map(|leader| leader.session)
    }

    /// The leader that it has a session with, and that session.
    pub fn session(&self) -> Option<(NodeId, Session)> {
        self.leader.as_ref().map(|leader| (leader.id, leader.session))
    }

    /// The leader, if that is in reach and has answered a heartbeat.
    pub fn leader(&self, io: &Io) -> Option<NodeId> {
        self.leader
            .as_ref()
            .filter(|leader| leader.ack.is_some() && io.can_reach(leader.id))
            .map(|leader| leader.id)
    }

    /// Ends the session, so that the next begins with a new description.
    pub fn start_over(&mut self, io: &Io) {
        self.leader = None;
        self.next_beat = io.now;
    }

    pub fn end_session(&mut self) {
        self.leader = None;
    }

    /// Whether the leader has the latest report, or cannot be told.
    pub fn leader_knows(&self, io: &Io, presence: Presence) -> bool {
        let Some(leader) = self.leader.as_ref().filter(|leader| io.can_reach(leader.id)) else { return true };
        let current =
            |ack: &Ack| ack.report == self.report.number && ack.presence.is_none_or(|p| p == presence);
        leader.ack.as_ref().is_some_and(current)
    }

    pub fn deadline(&self) -> Instant {
        self.next_beat
    }

    pub fn is_rebuffed(&self) -> bool {
        self.rebuffed
    }

    /// The leader works with another process that has this key.
    pub fn on_rebuffed(&mut self) {
        self.rebuffed = true;
        self.leader = None;
    }

    pub fn on_new_cluster(&mut self) {
        self.leadership = Version::default();
    }

    /// Takes up a greeting, unless a later leadership has sent one. Returns the session.
    pub fn on_hello(&mut self, from: NodeId, leadership: Version, nonce: u64) -> Option<Session> {
        if leadership < self.leadership {
            return None;
        }
        let session = Session { nonce, boot: self.boot };
        self.leadership = leadership;
        self.leader = Some(Leader { id: from, session, ack: None });
        self.rebuffed = false;
        self.describe = true;
        Some(session)
    }

    /// Says whether the host has just learned that it is not trusted.
    pub fn on_ack(&mut self, now: Instant, ack: Ack) -> bool {
        self.interval = ack.interval.clamp(limits::HEARTBEAT / 10, limits::HEARTBEAT);
        self.next_beat = self.next_beat.min(now + self.interval);
        let trusted = ack.trusted;
        let before = self.leader.as_mut().expect("there is a session").ack.replace(ack);
        !trusted && before.is_none_or(|ack| ack.trusted)
    }

    /// When that heartbeat was sent, if it is still remembered.
    pub fn sent_at(&self, seq: u64) -> Option<Instant> {
        self.sent.iter().find(|(number, _)| *number == seq).map(|(_, at)| *at)
    }

    pub fn set_vitals(&mut self, vitals: Box<Vitals>) {
        self.vitals = Some(vitals);
    }

    /// Gives the report its number. Says whether it differs from the last.
    pub fn set_report(&mut self, mut report: Report) -> bool {
        report.number = self.report.number;
        let changed = report != self.report;
        report.number += u64::from(changed);
        self.report = report;
        changed
    }

    /// Whether a greeting has yet to be answered. The caller answers it.
    pub fn take_greeting(&mut self) -> bool {
        std::mem::take(&mut self.describe)
    }

    /// If a heartbeat is due, knocks at each controller that it has no session with. Says whether one is.
    pub fn tick(&mut self, io: &mut Io, enrolment: &Enrolment) -> bool {
        if io.now < self.next_beat {
            return false;
        }
        self.next_beat = io.now + if self.hurried { HURRIED } else { self.interval };
        for controller in enrolment.controllers(io) {
            io.links.seek(controller, !io.can_reach(controller));
            if self.session_with(controller).is_none() && io.can_reach(controller) {
                io.tell_controller(self.host, controller, ToController::Knock(io.membership.version()));
            }
        }
        true
    }

    /// Sends a heartbeat if it can, with the versions that it has `received` of its desired set and of its `routes`.
    pub fn beat(
        &mut self,
        io: &mut Io,
        presence: Presence,
        received: Version,
        routes: u64,
    ) -> Option<(NodeId, Session)> {
        let leader = self.leader.as_ref().filter(|leader| !self.describe && io.can_reach(leader.id))?;
        self.seq += 1;
        if self.sent.len() == REMEMBERED {
            self.sent.pop_front();
        }
        self.sent.push_back((self.seq, io.now));
        let known = leader.ack.as_ref().is_some_and(|ack| ack.report == self.report.number);
        let heartbeat = Heartbeat {
            session: leader.session,
            seq: self.seq,
            received,
            routes,
            membership: io.membership.version(),
            presence,
            report: (!known).then(|| self.report.clone()),
            vitals: if leader.ack.is_some() { self.vitals.take() } else { self.vitals.clone() },
        };
        io.tell_controller(self.host, leader.id, ToController::Heartbeat(heartbeat));
        Some((leader.id, leader.session))
    }
}
