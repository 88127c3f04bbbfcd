//! The leader's side of the protocol: greetings, descriptions, heartbeats, and the health they show.

use std::collections::BTreeMap;
use std::time::Duration;

use super::delivery::Delivery;
use super::fleet::{Live, Seen};
use super::leader::Leader;
use super::sites;
use crate::api::{Event, Health};
use crate::base::{Addr, Error, ErrorCode, NodeId, Signed};
use crate::io::Io;
use crate::ledger::{Hold, Ledger, NodeKind};
use crate::limits;
use crate::model::{JobResult, MoveAfter, Presence, Tier};
use crate::wire::{Ack, Activity, Description, Heartbeat, Report, ToController, ToHost};

/// When a node is offline in a cluster whose `move_after` is `never`.
const OFFLINE_AFTER: Duration = Duration::from_secs(60);

impl Leader {
    pub fn on_message(&mut self, io: &mut Io, ledger: &Ledger, from: NodeId, message: ToController) {
        match message {
            ToController::Knock(membership) => {
                self.fleet.contact(io.now, ledger, from).membership = membership;
                self.greet(io, ledger, from);
            }
            ToController::Accept(signed) => self.on_accept(io, ledger, from, signed),
            ToController::Inventory { session, held, assignments } => {
                self.on_inventory(io, ledger, from, session, held, &assignments)
            }
            ToController::Superseded { epoch } => self.on_superseded(io, ledger, from, epoch),
            // A controller without a host says so too.
            ToController::NotEnrolled
                if ledger.cluster.membership.seats.contains_key(&from)
                    && self.seating.alive_until(from).is_some() => {}
            ToController::NotEnrolled => {
                let recovered = ". If it saw this controller removed before the recovery, run `moorline id --reset` there first";
                let hint = if ledger.cluster.version.epoch > 0 { recovered } else { "" };
                let message = format!(
                    "{from} has not been told to obey this cluster; on that machine, run `moorline host --controller {}`{hint}",
                    io.me
                );
                self.on_problem(io, ledger, from, ErrorCode::NotEnrolled.with(message));
            }
            ToController::Description(signed) => self.on_description(io, ledger, from, &signed),
            ToController::Heartbeat(heartbeat) => self.on_heartbeat(io, ledger, from, heartbeat),
            ToController::Join { session, pass, proof } => {
                self.on_join(io, ledger, from, session, &pass, &proof)
            }
            ToController::NeedSecrets { session, fences } => self.on_need_secrets(io, from, session, fences),
            ToController::Evidence(signed)
                if self.fleet.live(from).is_some() && ledger.nodes.contains_key(&from) =>
            {
                self.on_evidence(io, ledger, from, signed)
            }
            ToController::Evidence(_) => io.refuse(from, "evidence outside a session"),
            ToController::Logs { id, chunk } => self.log_reads.answer(io, from, id, chunk),
        }
    }

    pub fn greet(&mut self, io: &mut Io, ledger: &Ledger, node: NodeId) {
        self.fleet.contact(io.now, ledger, node);
        if ledger.is_revoked(node) {
            return io.tell_host(node, ToHost::Revoked(node));
        }
        if self.holds_off(io, ledger, node) {
            return;
        }
        let contact = self.fleet.contact(io.now, ledger, node);
        let (nonce, chain) = (
            *contact.offer.get_or_insert_with(|| io.entropy.u64()),
            ledger.chain_after(std::mem::take(&mut contact.membership)),
        );
        let (leadership, recovery) = (ledger.cluster.leadership.began, ledger.cluster.membership.recovery);
        io.tell_host(node, ToHost::Hello { leadership, recovery, nonce, chain });
        self.assess(io, ledger, node);
    }

    /// A host that does not know this controller yet never knocks, and a greeting on the next connection would be
    /// as unreadable as the last.
    pub fn on_misread(&mut self, io: &mut Io, ledger: &Ledger, node: NodeId) {
        if self.fleet.contacts.get(&node).is_some_and(|contact| !contact.is_heard()) {
            self.greet(io, ledger, node);
        }
    }

    /// The node was reached, and cannot be worked with.
    pub fn on_problem(&mut self, io: &mut Io, ledger: &Ledger, node: NodeId, problem: Error) {
        let Some(contact) = self.fleet.contacts.get_mut(&node) else {
            return io.refuse(node, "it was not greeted");
        };
        if contact.problem.replace(problem.clone()).is_none_or(|old| old.code() != problem.code())
            && ledger.nodes.contains_key(&node)
        {
            self.raise(io, node.to_string(), problem);
        }
        // A controller's connection serves its own host, which this node may obey.
        if ledger.nodes.get(&node).is_none_or(|row| row.kind != NodeKind::Controller) {
            io.links.disconnect(node);
        }
        self.syncs.touch_node(ledger, node);
    }

    fn on_description(&mut self, io: &mut Io, ledger: &Ledger, from: NodeId, signed: &Signed<Description>) {
        let Some(contact) = self.fleet.contacts.get_mut(&from).filter(|contact| contact.offer.is_some())
        else {
            return io.refuse(from, "a description that was not asked for");
        };
        let fresh = |description: &Description| Some(description.session.nonce) == contact.offer;
        let Some(Description { session, facts, addr, mut listening, opener }) =
            signed.open(from, ledger.cluster.id).filter(fresh)
        else {
            return io.refuse(from, "a description that is stale, or signed by another key");
        };
        contact.offer = None;
        if let Err(error) = facts.validate().and(NodeId::from_bytes(*opener.as_bytes())) {
            return self.on_problem(io, ledger, from, error);
        }
        if !self.may_begin(io, ledger, from) {
            return;
        }
        let contact = self.fleet.contact(io.now, ledger, from);
        let (delivery, routes) = (Delivery::new(), Delivery::new());
        contact.live = Some(Live { session, seq: 0, report: 0, delivery, routes, opener, next_join: io.now });
        listening.truncate(limits::ADDRESSES);
        contact.listening = listening;
        (contact.facts, contact.advertised, contact.problem) = (Some(facts), addr, None);
        self.fleet.spoke.insert(from);
        self.fleet.undelivered.insert(from);
        self.directory.untold.insert(from);
        self.directory.dirty.insert(from);
        self.probes.on_session(ledger, from);
        self.syncs.touch_node(ledger, from);
    }

    fn on_heartbeat(&mut self, io: &mut Io, ledger: &Ledger, from: NodeId, mut beat: Heartbeat) {
        let contact = self.fleet.contact(io.now, ledger, from);
        // A copy of a whole machine's memory would know the session too.
        let here = io.links.site(from).is_none_or(|site| contact.site == Some(site));
        let Some(live) = contact.live.as_mut().filter(|live| here && live.session == beat.session) else {
            return self.greet(io, ledger, from);
        };
        if beat.seq <= live.seq {
            return io.refuse(from, "a stale heartbeat");
        }
        let report = beat.report.take().filter(|report| report.number > live.report);
        live.seq = beat.seq;
        live.report = report.as_ref().map_or(live.report, |report| report.number);
        let resend = live.delivery.needs_resend(io.now, beat.received);
        self.directory.untold.extend(live.routes.needs_resend(io.now, beat.routes).then_some(from));
        let ack = Ack {
            session: beat.session,
            report: live.report,
            presence: ledger.nodes.get(&from).map(|row| row.presence),
            trusted: ledger.nodes.get(&from).is_some_and(|row| row.tier > Tier::Discovered),
            interval: contact.duties.interval,
        };
        if let Presence::Restarting { grace } = &mut beat.presence {
            *grace = limits::RESTART_GRACE.min(*grace);
        }
        let spoke = contact.presence.replace(beat.presence) != Some(beat.presence);
        let reassess = contact.health != Health::Healthy || contact.interval != ack.interval;
        (contact.heard, contact.interval) = (Some(io.now), ack.interval);
        if let Some(vitals) = beat.vitals {
            contact.vitals = Some(Box::new(vitals.sanitized()));
        }
        if contact.duties.leases && contact.site == sites::recorded(ledger, from) {
            self.quorum.request_lease(from, beat.session, beat.seq);
        }
        self.fleet.spoke.extend(spoke.then_some(from));
        self.fleet.undelivered.extend(resend.then_some(from));
        io.tell_host(from, ToHost::Ack(ack));
        if beat.membership < ledger.cluster.membership.version {
            io.tell_host(from, ToHost::Chain(ledger.chain_after(beat.membership)));
        }
        if ledger.nodes.get(&from).is_some_and(|row| row.unsurveyed) {
            io.tell_host(from, ToHost::Survey);
        }
        if reassess {
            self.assess(io, ledger, from);
        }
        if let Some(report) = report {
            self.on_report(io, ledger, from, report);
        }
        self.check_grants(ledger, from, beat.session);
    }

    fn on_report(&mut self, io: &mut Io, ledger: &Ledger, from: NodeId, report: Report) {
        let contact = self.fleet.contacts.get_mut(&from).expect("it has a session");
        let before = contact.seen.take();
        let mut instances = BTreeMap::new();
        // A host is believed about its own instances and claims only.
        for (fence, mut observed) in report.instances {
            let claim = ledger.claims.get(&fence).filter(|claim| claim.node == from);
            let own = claim.is_some() || ledger.instances.get(&fence).is_some_and(|row| row.node == from);
            if own
                && observed.ports.len() <= limits::ITEMS
                && observed.harvest.as_deref_mut().is_none_or(JobResult::sanitize)
            {
                observed.harvest.take_if(|_| claim.is_none());
                claim
                    .zip(observed.harvest.as_ref())
                    .into_iter()
                    .for_each(|(claim, harvest)| self.claims.on_result(io.now, claim, harvest));
                observed.last_exit.iter_mut().for_each(|exit| exit.sanitize());
                match &mut observed.activity {
                    Activity::Over(outcome) => outcome.sanitize(),
                    Activity::Unready(why) => *why = crate::base::clip(why, crate::limits::TEXT_BYTES),
                    _ => {}
                }
                let same = before.as_ref().and_then(|seen| seen.instances.get(&fence));
                let same = same.filter(|(old, _)| {
                    old.activity == observed.activity && old.restarts == observed.restarts
                });
                instances.insert(fence, (observed, same.map_or(io.now, |(_, since)| *since)));
            }
        }
        self.directory.dirty.insert(from);
        let volumes = report
            .volumes
            .into_iter()
            .take(limits::VOLUMES_PER_HOST)
            .map(|(id, fence, standing)| (id, (fence, standing)))
            .collect();
        self.volume_hosts.extend(ledger.volumes_on(from).next().map(|_| from));
        self.claims.due.extend(ledger.claims_on(from).next().map(|_| from));
        let mut packages = report.packages;
        packages.truncate(if ledger.nodes.contains_key(&from) { limits::PACKAGE_ITEMS } else { 0 });
        contact.seen = Some(Seen {
            packages: packages.clone(),
            stored: report.stored,
            store_failing: report.store_failing,
            instances,
            volumes,
            parting: report.parting,
        });
        self.fleet.set_warm(from, before.as_ref().map_or(&[], |seen| &seen.packages), &packages);
        if before.as_ref().is_none_or(|seen| seen.store_failing != report.store_failing) {
            self.on_standing(ledger, from);
        }
        let contact = &self.fleet.contacts[&from];
        for (fence, row) in ledger.instances_on(from).filter(|(_, row)| !row.is_ended()) {
            let (old, new) =
                (before.as_ref().and_then(|seen| seen.instances.get(&fence)), contact.observed(fence));
            // Absence means more as the host's stored version rises.
            if old != new || new.is_none() {
                self.reconciler.touch(&row.workload, row.replica);
            }
            let shown = |(observed, _): &(crate::wire::Observed, _)| {
                matches!(observed.activity, Activity::Ready | Activity::Unready(_) | Activity::Backoff)
            };
            let [was, is] =
                [old, new].map(|seen| seen.map(|(observed, _)| (&observed.activity, observed.restarts)));
            if was != is && new.is_some_and(shown) {
                io.emit(Event::Instance(self.instance_info(ledger, fence, row)));
            }
        }
    }

    pub fn on_lost(&mut self, io: &mut Io, ledger: &Ledger, node: NodeId) {
        self.assess(io, ledger, node);
        self.probe_node(io, ledger, node);
        self.syncs.touch_node(ledger, node);
    }

    pub fn on_discovered(&mut self, io: &mut Io, ledger: &Ledger, node: NodeId, addr: Addr) {
        if node != io.me && !ledger.is_revoked(node) {
            self.fleet.contact(io.now, ledger, node).found_at = Some(addr);
            self.assess(io, ledger, node);
            self.probe_node(io, ledger, node);
        }
    }

    /// The node's row was added, changed or removed.
    pub fn on_node_row(&mut self, io: &mut Io, ledger: &Ledger, node: NodeId) {
        let Some(row) = ledger.nodes.get(&node) else {
            io.links.seek(node, false);
            return self.fleet.remove(node);
        };
        if let NodeKind::Seed { owner, .. } = row.kind
            && owner != io.me
        {
            io.remote_seeds.insert(node, owner);
        }
        let contact = self.fleet.contact(io.now, ledger, node);
        if row.revoked {
            (contact.live, contact.offer) = (None, None);
        }
        contact.drain = match row.hold {
            Some(Hold::Draining { deadline }) => {
                contact.drain.filter(|(old, _)| *old == deadline).or(Some((deadline, io.now)))
            }
            _ => None,
        };
        if contact.live.is_none() && io.can_reach(node) && (node != io.me || io.local_hosts.contains(&node)) {
            self.greet(io, ledger, node);
        }
        self.fleet.spoke.insert(node);
        self.fleet.undelivered.insert(node);
        self.assess(io, ledger, node);
        self.on_standing(ledger, node);
        self.probe_node(io, ledger, node);
    }

    /// Something has changed that bears on what the node may be given, or may keep.
    fn on_standing(&mut self, ledger: &Ledger, node: NodeId) {
        self.directory.dirty.insert(node);
        self.candidates.touch(node);
        self.reconciler.on_node(ledger, node);
        self.syncs.touch_node(ledger, node);
    }

    /// Works out the node's health, and when it is next in question.
    pub fn assess(&mut self, io: &mut Io, ledger: &Ledger, node: NodeId) {
        let Some(contact) = self.fleet.contacts.get_mut(&node) else { return };
        let row = ledger.nodes.get(&node);
        let stale_at =
            contact.heard.filter(|_| io.can_reach(node)).map(|heard| heard + contact.interval * 5 / 2);
        let stale_at = stale_at
            .or(self.seating.alive_until(node).filter(|_| row.is_some_and(|row| row.facts.is_none())));
        let silence = match ledger.cluster.timing.move_after {
            MoveAfter::Silence(silence) => silence,
            MoveAfter::Never => OFFLINE_AFTER,
        };
        let expected = contact.heard.is_some() || row.is_some_and(|row| row.facts.is_some());
        let offline_at = contact.heard.unwrap_or_default().max(self.fleet.listening_since) + silence;
        let (health, until) = match stale_at {
            _ if ledger.is_revoked(node) => (Health::Offline, None),
            _ if node == io.me && !io.local_hosts.contains(&node) => (Health::Healthy, None),
            Some(at) if io.now < at => (Health::Healthy, Some(at)),
            _ if expected && io.now < offline_at => (Health::Stale, Some(offline_at)),
            _ => (Health::Offline, None),
        };
        let changed = health != contact.health;
        let now = row.map(|row| (row.status(), health));
        if let (Some(row), Some(old)) = (row, std::mem::replace(&mut contact.announced, now))
            && Some(old) != now
        {
            tracing::info!(node = %row.name, status = %row.status(), %health, "node");
            io.emit(Event::Node { node, name: row.name.to_string(), status: row.status(), health });
        }
        match until {
            Some(at) => self.fleet.timers.set(node, at),
            None => self.fleet.timers.cancel(&node),
        }
        if changed {
            self.fleet.set_health(node, health);
            self.on_standing(ledger, node);
        }
    }

    pub fn expire_strangers(&mut self, io: &Io) {
        while let Some(node) = self
            .fleet
            .strangers
            .next()
            .filter(|at| *at + limits::STRANGER_LIFE <= io.now)
            .and_then(|at| self.fleet.strangers.pop(at))
        {
            self.fleet.remove(node);
        }
    }
}
