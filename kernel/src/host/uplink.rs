//! A host's side of the protocol: dialling, the session with the leader, and heartbeats.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Host;
use crate::base::{Addr, ClusterId, Instant, NodeId, Timers};
use crate::io::Io;
use crate::limits;
use crate::model::{Fence, Presence, Version, Vitals};
use crate::port::{LogChunk, RuntimeCommand};
use crate::wire::{Ack, Description, Heartbeat, Report, Session, ToController, ToHost};

/// Heartbeats whose sending time is remembered, for the leases that answer them.
const REMEMBERED: usize = 64;
/// The gap between heartbeats while the host waits for the leader to hear that it is leaving.
const HURRIED: Duration = Duration::from_millis(20);

pub(super) struct Uplink {
    boot: u64,
    /// The latest reign that has greeted this host.
    reign: Version,
    leader: Option<Leader>,
    /// A greeting that is answered once the cluster's pin is durable.
    describe: bool,
    seq: u64,
    sent: VecDeque<(u64, Instant)>,
    next_beat: Instant,
    interval: Duration,
    hurried: bool,
    report: Report,
    /// Something may have changed since `report` was made.
    touched: bool,
    vitals: Option<Box<Vitals>>,
    /// When each controller's address was last seen to be down.
    down_since: BTreeMap<Addr, Instant>,
    dials: Timers<Addr>,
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
            reign: Version::default(),
            leader: None,
            describe: false,
            seq: 0,
            sent: VecDeque::new(),
            next_beat: io.now,
            interval: limits::HEARTBEAT,
            hurried: false,
            report: Report { number: 1, ..Report::default() },
            touched: true,
            vitals: None,
            down_since: BTreeMap::new(),
            dials: Timers::default(),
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
        self.dials.next().map_or(self.next_beat, |dial| dial.min(self.next_beat))
    }
}

impl Host {
    pub(super) fn start_dialling(&mut self, io: &Io) {
        for addr in self.enrolment.controllers.iter().filter_map(|(_, addr)| addr.as_ref()) {
            self.uplink.dials.set(addr.clone(), io.now);
        }
    }

    pub fn on_opened(&mut self, io: &mut Io, peer: NodeId) {
        if self.obeys(io.me, peer) {
            io.tell_controller(self.id, peer, ToController::Knock);
        }
    }

    pub fn on_lost(&mut self, io: &mut Io, peer: NodeId) {
        for (_, addr) in self.enrolment.controllers.iter().filter(|(id, _)| *id == peer) {
            if let Some(addr) = addr {
                let since = *self.uplink.down_since.entry(addr.clone()).or_insert(io.now);
                // A controller that comes back waits only so long for its hosts, so the pause stays short.
                let outage = (io.now - since).min(limits::HEARTBEAT * 4);
                self.uplink.dials.set(addr.clone(), io.now + io.entropy.backoff(outage));
            }
        }
    }

    pub fn on_answered(&mut self, io: &mut Io, addr: &Addr, answered: Option<NodeId>) {
        let Some(&(wanted, _)) = self.enrolment.controllers.iter().find(|(_, at)| at.as_ref() == Some(addr))
        else {
            return;
        };
        if answered != Some(wanted) {
            if !self.uplink.down_since.contains_key(addr) {
                tracing::warn!(%addr, controller = %wanted, ?answered, "the controller does not answer; retrying");
            }
            self.on_lost(io, wanted);
        }
    }

    pub fn on_message(&mut self, io: &mut Io, from: NodeId, message: ToHost) {
        if !self.obeys(io.me, from) {
            if matches!(message, ToHost::Hello { .. }) {
                io.tell_controller(self.id, from, ToController::NotEnrolled);
            }
            return io.refuse(from, "not a controller that the owner named");
        }
        if !self.uplink.down_since.is_empty() {
            let controllers = &self.enrolment.controllers;
            self.uplink.down_since.retain(|addr, _| !controllers.contains(&(from, Some(addr.clone()))));
        }
        let current = self.uplink.session_with(from);
        match message {
            ToHost::Hello { cluster, reign, nonce } => self.on_hello(io, from, cluster, reign, nonce),
            ToHost::Standby => drop(self.uplink.leader.take_if(|leader| leader.id == from)),
            ToHost::Desired(signed) => self.on_desired(io, from, &signed),
            ToHost::Ack(ack) if current == Some(ack.session) => {
                self.uplink.interval = ack.interval.clamp(limits::HEARTBEAT / 10, limits::HEARTBEAT);
                self.uplink.next_beat = self.uplink.next_beat.min(io.now + self.uplink.interval);
                self.uplink.leader.as_mut().expect("there is a session").ack = Some(ack);
            }
            ToHost::Lease { session, seq, fences } if current == Some(session) => {
                if let Some(&(_, sent)) = self.uplink.sent.iter().find(|(number, _)| *number == seq) {
                    fences.into_iter().for_each(|fence| self.on_lease(io, fence, sent));
                }
            }
            ToHost::ReadLogs { id, fence, offset } if current.is_some() => {
                self.read_logs(io, id, fence, offset)
            }
            ToHost::Ack(_) | ToHost::Lease { .. } | ToHost::ReadLogs { .. } => {
                io.refuse(from, "another session")
            }
        }
    }

    fn on_hello(&mut self, io: &mut Io, from: NodeId, cluster: ClusterId, reign: Version, nonce: u64) {
        match self.enrolment.cluster {
            Some((pinned, _)) if pinned == cluster => {}
            Some((_, sponsor)) if self.obeys(io.me, sponsor) => {
                io.refuse(from, "another cluster");
                return io.tell_controller(self.id, from, ToController::NotEnrolled);
            }
            // The owner has named another cluster's controller in place of the old one. Fences
            // mean nothing across clusters, so the old work must be gone first.
            _ if self.enrolment.cluster.is_some() && !self.instances.is_empty() => {
                return self.forget_all(io);
            }
            _ => {
                self.enrolment.cluster = Some((cluster, from));
                (self.enrolment.version, self.stored, self.uplink.reign) = Default::default();
                self.storing.clear();
                self.save_enrolment(io);
                self.uplink.touch();
            }
        }
        if reign < self.uplink.reign {
            return io.refuse(from, "an older reign");
        }
        self.uplink.reign = reign;
        self.uplink.leader =
            Some(Leader { id: from, session: Session { nonce, boot: self.uplink.boot }, ack: None });
        self.uplink.describe = true;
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
        while let Some(addr) = self.uplink.dials.pop(io.now) {
            let mut there = self.enrolment.controllers.iter().filter(|(_, at)| at.as_ref() == Some(&addr));
            if there.any(|(id, _)| !io.can_reach(*id)) {
                io.links.dial(io.now, addr);
            }
        }
        let mut news = std::mem::take(&mut self.uplink.touched) && self.refresh_report(io);
        // A host whose disk is failing still has to be heard, to say so.
        if self.uplink.describe && io.journal.was_tried(self.enrolment_ticket) {
            self.uplink.describe = false;
            if let (Some(leader), Some((cluster, _))) = (&self.uplink.leader, self.enrolment.cluster) {
                let description = Description { session: leader.session, facts: self.facts.clone() };
                let signed = self.identity.sign(cluster, &description);
                io.tell_controller(self.id, leader.id, ToController::Description(signed));
                news = true;
            }
        }
        let due = io.now >= self.uplink.next_beat;
        if due {
            self.uplink.next_beat = io.now + if self.uplink.hurried { HURRIED } else { self.uplink.interval };
            for controller in self.controllers().chain(self.beside_controller.then_some(io.me)) {
                if self.uplink.session_with(controller).is_none() && io.can_reach(controller) {
                    io.tell_controller(self.id, controller, ToController::Knock);
                }
            }
        }
        if due || news {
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
            presence,
            report: (!known).then(|| uplink.report.clone()),
            vitals: if leader.ack.is_some() { uplink.vitals.take() } else { uplink.vitals.clone() },
        };
        io.tell_controller(self.id, leader.id, ToController::Heartbeat(heartbeat));
    }
}
