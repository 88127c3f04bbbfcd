//! One leadership, as its parts and the wiring between them. All of it is rebuilt from the ledger and from the hosts
//! when the next begins.

use std::collections::BTreeSet;
use std::time::Duration;

use super::balance::Balancer;
use super::config::ControllerConfig;
use super::departures::{self, Returns};
use super::intake::{Intake, Readiness};
use super::jobs::JobWork;
use super::log_reads::LogReads;
use super::proposals::{Proposals, Waiter};
use super::reader::{self, Reader};
use super::refusals::Refusals;
use super::requests::Action;
use super::seats;
use super::trust::TrustWork;
use super::volumes::VolumeWork;
use super::{assignments, gates, grants, joins, recovery, roles};
use crate::api::{BlobRequest, Event, Principal, Reply, Request};
use crate::base::{Entropy, Error, ErrorCode, Identity, Instant, Name, NodeId, clip};
use crate::cluster::{
    AuditCommand, Change, Fleet, MemberChanges, News, Owned, PING, Quorum, Requested, Ticker, unregistered,
};
use crate::features::admission::check_proof;
use crate::features::cutovers::Inquiries;
use crate::features::formation::{Member, Seating};
use crate::features::retirement::RetirementClock;
use crate::features::secrets::Keyholder;
use crate::features::services::Directory;
use crate::features::volumes::{ChooseHome, stock_of, unconfirmed_grants};
use crate::features::workloads::InstanceRow;
use crate::format::Level;
use crate::io::{Io, LinkEvent};
use crate::ledger::{Command, EntryOutcome, Ledger};
use crate::limits;
use crate::model::Presence;
use crate::model::{Blob, Caller, Fence, Tier, Version};
use crate::port::Members;
use crate::scheduler::Scheduler;
use crate::wire::{Activity, Heartbeat, Ping, Report, ToController, ToHost};

/// The leader wakes at least this often, so that it notices having been paused.
const TICK: Duration = Duration::from_millis(250);

pub(crate) struct Leader {
    term: u64,
    leadership: u64,
    identity: Identity,
    /// Of this build.
    level: Level,
    tick_at: Instant,
    /// Why the log can commit nothing.
    stalled: Option<Error>,
    /// The blobs that this controller has yet to fetch.
    lacking: u64,
    /// Until then, no exclusive instance is started while a trusted node has yet to be heard.
    looking_until: Instant,
    intake: Intake,
    proposals: Proposals,
    quorum: Quorum,
    refusals: Refusals,
    log_reads: LogReads,
    fleet: Fleet,
    member_changes: MemberChanges,
    seating: Seating,
    returns: Returns,
    balancer: Balancer,
    scheduler: Scheduler,

    trust: TrustWork,
    directory: Directory,
    keyholder: Keyholder,
    jobs: JobWork,
    volumes: VolumeWork,
    ticker: Ticker,
    inquiries: Inquiries,
    retirement_clock: RetirementClock,
}

impl Leader {
    pub fn new(
        io: &mut Io,
        ledger: &Ledger,
        term: u64,
        identity: Identity,
        seeds: &[(NodeId, Name, Tier)],
        config: &ControllerConfig,
    ) -> Self {
        let fleet = Fleet::new(io.now);
        let mut leader = Self {
            term,
            leadership: ledger.cluster.leadership.number,
            level: config.level,
            tick_at: io.now,
            stalled: None,
            lacking: 0,
            looking_until: Instant::default(),
            intake: Intake::default(),
            proposals: Proposals::default(),
            quorum: Quorum::default(),
            refusals: Refusals::default(),
            log_reads: LogReads::default(),
            scheduler: Scheduler::new(io.now, ledger, &fleet, config.hooks.clone()),
            fleet,
            member_changes: MemberChanges::default(),
            seating: Seating::default(),
            returns: Returns::default(),
            balancer: Balancer::default(),
            trust: TrustWork::default(),
            directory: Directory::default(),
            keyholder: Keyholder::new(identity.clone()),
            identity,
            jobs: JobWork::new(io, ledger),
            volumes: VolumeWork::default(),
            ticker: Ticker::default(),
            inquiries: Inquiries::default(),
            retirement_clock: RetirementClock::default(),
        };
        for command in unregistered(&ledger.nodes, io.me, seeds) {
            leader.proposals.push(Some("application".into()), Command::Node(command), Waiter::Nobody);
        }
        for &node in ledger.nodes.keys() {
            leader.on_node_row(io, ledger, node);
            leader.fleet.set_demands(node, assignments::demands_of(ledger, node));
        }
        leader.trust.probe_listed(io, ledger.trust_view());
        leader.spread_news(io, ledger);
        leader.directory.flush(io, ledger.service_view(), &mut leader.fleet, &leader.identity);
        leader
    }

    pub fn term(&self) -> u64 {
        self.term
    }

    pub fn leadership(&self) -> u64 {
        self.leadership
    }

    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    /// Whether an entry in flight has waited for so long that only a new leadership can settle it.
    pub fn is_overdue(&self, now: Instant) -> bool {
        self.stalled.is_none() && self.proposals.is_overdue(now)
    }

    /// The cluster may have been recovered without this ledger, which only its hosts can say.
    pub fn look_around(&mut self, until: Instant) {
        self.looking_until = until;
    }

    pub fn on_members(&mut self, members: Option<Members>) {
        self.member_changes.on_members(members);
    }

    pub fn on_log_stalled(&mut self, why: Option<Error>) {
        self.stalled = why;
    }

    pub fn on_pause(&mut self, now: Instant) {
        self.fleet.on_pause(now);
    }

    pub fn on_ping(&mut self, io: &mut Io, ledger: &Ledger, from: NodeId, at: Instant, ping: &Ping) {
        self.member_changes.hear(from, at, ping);
        self.fleet.on_ping(io, ledger.cluster_view(), from, at + PING * 4);
    }

    pub fn on_holding(&mut self, ledger: &Ledger, from: NodeId, held: &[(Blob, Version)]) {
        self.jobs.on_holding(ledger, from, held);
    }

    pub fn set_lacking(&mut self, blobs: u64) {
        self.lacking = blobs;
    }

    pub fn on_fetch_failed(&mut self, ledger: &Ledger, blob: Blob, why: String) {
        self.jobs.on_fetch_failed(ledger, &self.fleet, blob, why);
    }

    pub fn on_link(&mut self, io: &mut Io, ledger: &Ledger, event: LinkEvent) {
        let view = ledger.cluster_view();
        match event {
            LinkEvent::Lost(node) => {
                self.fleet.assess(io, view, node);
                self.trust.on_lost(io, ledger.trust_view(), &self.fleet, node);
            }
            LinkEvent::Answered { addr, result } => self.trust.on_answered(
                io,
                ledger.trust_view(),
                &mut self.fleet,
                &mut self.proposals,
                (addr, result),
            ),
            LinkEvent::Discovered { peer, addr } if peer != io.me && !ledger.nodes.is_revoked(peer) => {
                self.fleet.on_discovered(io, view, peer, addr);
                self.trust.probe(io, ledger.trust_view(), &self.fleet, peer);
            }
            LinkEvent::Twins(node) => self.fleet.on_twins(io, view, node),
            LinkEvent::Misread(node) => self.fleet.on_misread(io, view, node),
            LinkEvent::Incompatible(node, problem) => self.fleet.on_problem(io, view, node, problem),
            LinkEvent::Opened(_)
            | LinkEvent::FromRival(_)
            | LinkEvent::Received { .. }
            | LinkEvent::Discovered { .. } => {}
        }
    }

    fn change_members(&mut self, Requested { caller, actor, command }: Requested) {
        self.proposals.push(
            Some(actor),
            Command::Member(command),
            caller.map_or(Waiter::Nobody, Waiter::Call),
        );
    }

    fn on_node_row(&mut self, io: &mut Io, ledger: &Ledger, node: NodeId) {
        self.fleet.on_node_row(io, ledger.cluster_view(), node);
        self.volumes.on_node_row(ledger, node);
        self.seating.on_node_row(ledger.cluster_view(), node);
        self.returns.on_node_row(ledger, node);
        if ledger.nodes.contains_key(&node) {
            self.trust.probe(io, ledger.trust_view(), &self.fleet, node);
        }
    }

    /// Tells the other parts what the sessions have found. It comes before anything that reads those parts.
    fn spread_news(&mut self, io: &mut Io, ledger: &Ledger) {
        while let Some(news) = self.fleet.poll_news() {
            self.trust.on_news(io, ledger.trust_view(), &news);
            match news {
                News::SessionBegan(node) => {
                    self.directory.resend(node);
                    self.directory.touch(node);
                }
                News::Changed(node) => {
                    self.volumes.touch(ledger, &self.fleet, node);
                    self.directory.touch(node);
                    self.scheduler.on_node(ledger, node);
                    self.balancer.on_host_changed();
                }
                News::Problem(_) | News::Impersonated(_) => {}
                News::Refusal { subject, error } => {
                    self.refusals.raise(io, &mut self.proposals, subject, error)
                }
            }
        }
    }

    fn reader<'a>(&'a self, io: &'a Io, ledger: &'a Ledger) -> Reader<'a> {
        Reader {
            io,
            ledger,
            identity: &self.identity,
            leads: true,
            fleet: &self.fleet,
            schedule: self.scheduler.view(&self.fleet, true),
            member_changes: &self.member_changes,
            probes: self.trust.probes(),
            peer_files: self.trust.peer_files(),
            directory: &self.directory,
            keyholder: &self.keyholder,
            inquiries: &self.inquiries,
        }
    }

    fn emit_instance(&self, io: &mut Io, ledger: &Ledger, fence: Fence, row: &InstanceRow) {
        io.emit(Event::Instance(self.scheduler.view(&self.fleet, true).instance_info(ledger, fence, row)));
    }

    pub fn on_message(&mut self, io: &mut Io, ledger: &Ledger, from: NodeId, message: ToController) {
        let view = ledger.cluster_view();
        let current = self.fleet.session(from);
        match message {
            ToController::Knock(membership) => self.fleet.on_knock(io, view, from, membership),
            ToController::NotEnrolled => self.fleet.on_not_enrolled(io, view, from),
            ToController::Superseded { epoch } => self.fleet.on_superseded(io, view, from, epoch),
            ToController::Description(signed) => self.fleet.on_description(io, view, from, &signed),
            ToController::Heartbeat(heartbeat) => self.on_heartbeat(io, ledger, from, heartbeat),
            ToController::Logs { id, chunk } => self.log_reads.answer(io, from, id, chunk),
            // Its wrap would lack the generation that is about to begin. It is invited again in a moment.
            ToController::Accept(_) if self.keyholder.is_about_to_rotate(&ledger.vault) => {}
            ToController::Accept(signed) => {
                if let Some(addition) =
                    self.member_changes.on_accept(io, view, &self.fleet, &self.identity, from, signed)
                {
                    self.change_members(addition);
                }
            }
            ToController::Join { session, pass, proof } => {
                match check_proof(io, ledger.cluster.id, &mut self.fleet, from, session, &pass, &proof) {
                    Some(Ok(entitlement)) => {
                        let parts = (&mut self.proposals, &mut self.refusals);
                        if let Some(result) =
                            joins::consider(io, ledger, &self.fleet, parts, (from, session), entitlement)
                        {
                            // A host takes the answer as final, and a deposed leader may not know of the invitation.
                            self.quorum.tell(from, ToHost::Verdict { session, result });
                        }
                    }
                    Some(Err(error)) => io.tell_host(from, ToHost::Verdict { session, result: Err(error) }),
                    None => {}
                }
            }
            ToController::Inventory { session, held, assignments } if current == Some(session) => {
                match recovery::adoption(ledger, from, held, &assignments) {
                    // It is asked again. What it has must be in the ledger by the time that it counts as surveyed.
                    Some(_)
                        if self.fleet[&from].seen.is_none()
                            || !self.proposals.has_room_for(from)
                            || stock_of(ledger.volume_view(), &self.fleet, from).is_some() => {}
                    Some(command) => self.proposals.push(None, command, Waiter::Inventory(from)),
                    None => io.refuse(from, "an inventory that was not asked for, or is too long"),
                }
            }
            ToController::NeedSecrets { session, mut fences } if current == Some(session) => {
                fences.truncate(limits::INSTANCES_PER_HOST as usize);
                self.quorum.request_secrets(from, session, fences);
            }
            ToController::Evidence(signed) if current.is_some() && ledger.nodes.contains_key(&from) => {
                self.inquiries.on_evidence(io, ledger.cluster.id, from, signed)
            }
            ToController::Inventory { .. } | ToController::NeedSecrets { .. } | ToController::Evidence(_) => {
                io.refuse(from, "a message outside its session")
            }
        }
    }

    fn on_heartbeat(&mut self, io: &mut Io, ledger: &Ledger, from: NodeId, heartbeat: Heartbeat) {
        let Heartbeat { session, seq, presence, .. } = heartbeat;
        let Some(beat) = self.fleet.on_heartbeat(io, ledger.cluster_view(), from, heartbeat) else { return };
        if beat.wants_lease {
            self.quorum.request_lease(from, session, seq);
        }
        if presence == Presence::Leaving && departures::has_handed_over(ledger, &self.fleet, from) {
            io.tell_host(from, ToHost::HandedOver(session));
        }
        if beat.missed_routes {
            self.directory.resend(from);
        }
        if let Some(report) = beat.report {
            self.on_report(io, ledger, from, report);
        }
        if !unconfirmed_grants(ledger.volume_view(), &self.fleet, from, session).is_empty() {
            self.quorum.confirm_grants(from, session);
        }
    }

    fn on_report(&mut self, io: &mut Io, ledger: &Ledger, from: NodeId, report: Report) {
        let owns = |fence| match ledger.jobs.claims().get(&fence) {
            Some(claim) => (claim.node == from).then_some(Owned::Claim),
            None => (ledger.instances.get(&fence)?.node == from).then_some(Owned::Instance),
        };
        let before = self.fleet.on_report(io.now, &ledger.nodes, from, report, owns);
        let contact = &self.fleet[&from];
        self.directory.touch(from);
        self.jobs.on_report(io.now, ledger, from, contact);
        for (fence, row) in ledger.instances.on(from).filter(|(_, row)| !row.is_ended()) {
            let old = before.as_ref().and_then(|seen| seen.instance(fence));
            let new = contact.observed(fence);
            // Absence means more as the host's stored version rises.
            if old != new || new.is_none() {
                self.scheduler.on_observed(row);
            }
            let [was, is] =
                [old, new].map(|seen| seen.map(|(observed, _)| (&observed.activity, observed.restarts)));
            if was != is
                && matches!(is, Some((Activity::Ready | Activity::Unready(_) | Activity::Backoff, _)))
            {
                self.emit_instance(io, ledger, fence, row);
            }
        }
        self.volumes.touch(ledger, &self.fleet, from);
    }

    pub fn on_confirmed(&mut self, io: &mut Io, ledger: &Ledger, id: u64, leading: bool) {
        if let Some(round) = self.quorum.on_confirmed(io, id, leading) {
            let parts = (&mut self.keyholder, &mut self.scheduler);
            grants::give(io, ledger, &self.fleet, parts, self.looking_until, round);
        }
    }

    pub fn on_call(
        &mut self,
        io: &mut Io,
        ledger: &Ledger,
        caller: Caller,
        principal: Principal,
        request: Request,
    ) {
        if !self.intake.take(caller) {
            return;
        }
        self.spread_news(io, ledger);
        if let Request::Blob(BlobRequest::Stock(blobs)) = &request {
            self.jobs.spare(blobs);
        }
        let actor = match caller.operator {
            Some(key) => roles::authorize(ledger, io.wall_ms, key, &request),
            None => Ok(clip(&principal.name, limits::TEXT_BYTES)),
        };
        let actor = match (actor, ledger.receipts.get(caller.call)) {
            (Ok(actor), _) => actor,
            // The call itself may be what has ended the caller's access.
            (Err(_), Some(result)) => return io.answer(caller, result.clone()),
            (Err(error), None) => return self.quorum.answer(caller, Err(error)),
        };
        let stale = matches!(request, Request::Stale(_));
        let readiness = Readiness {
            stalled: self.stalled.as_ref(),
            taking_stock: match request {
                Request::Workloads { .. } | Request::Instances { .. } => {
                    self.fleet.expects_reports(io.now, &ledger.nodes)
                }
                _ => request.tries_placements() && self.is_taking_stock(io, ledger),
            },
            lacking_blobs: self.lacking,
            state_backlog: self.proposals.state_backlog(),
            has_a_list: self.seating.has_a_list(),
        };
        let mut entropy = Entropy::new(&io.entropy.bytes());
        let action = self.intake.consider(
            &self.reader(io, ledger),
            readiness,
            (caller, &principal),
            request,
            &mut entropy,
        );
        let action = action.map(|(action, room)| {
            io.journal.spend(room);
            action
        });
        match (action, ledger.receipts.get(caller.call)) {
            // It has taken effect on an earlier try. A sync still has its dials to wait for.
            (action, Some(result)) if !matches!(action, Ok(Action::Sync(..))) => {
                io.answer(caller, result.clone())
            }
            (Err(error), _) if error.code() == ErrorCode::NotLeader => io.answer(caller, Err(error)),
            (Err(error), _) => self.quorum.answer(caller, Err(error)),
            (Ok(Action::Answer(reply)), _) if !stale => self.quorum.answer(caller, Ok(reply)),
            (Ok(Action::Answer(reply) | Action::Final(reply)), _) => io.answer(caller, Ok(reply)),
            (Ok(Action::Await(job)), _) => self.jobs.park(
                io.now,
                ledger,
                job,
                (caller, principal.origin.and_then(|origin| origin.fence)),
            ),
            (Ok(Action::Propose(command)), _) => {
                self.proposals.push(Some(actor), command, Waiter::Call(caller))
            }
            (Ok(Action::PeerFile(list)), _) => {
                self.trust.offer_file(io, ledger.trust_view(), &mut self.proposals, (caller, actor), list)
            }
            (Ok(Action::Sync(command, scope)), _) => {
                self.trust.on_command(io, &command);
                self.proposals.push(Some(actor), Command::Trust(command), Waiter::Sync(caller, scope))
            }
            (Ok(Action::Invite(node, membership)), _) => {
                self.member_changes.invite(io, Some(caller), actor, node, membership)
            }
            (Ok(Action::RemoveController(node)), _) => {
                self.member_changes.begin_removal(io, Some(caller), actor, node)
            }
            (Ok(Action::Share(host, blob)), _) => {
                let sharers = self.jobs.sharers(io, ledger, &self.fleet, host, blob);
                io.answer(caller, Ok(Reply::Sharers(sharers)))
            }
            (Ok(Action::AskHost { host, fence, offset }), _) => {
                self.log_reads.ask(io, caller, host, fence, offset)
            }
        }
    }

    /// Whether this leader is new, and has yet to hear what the hosts run or to take that in.
    fn is_taking_stock(&self, io: &Io, ledger: &Ledger) -> bool {
        self.fleet.awaits_hosts(io.now, &ledger.nodes)
            || (self.fleet.is_calling_roll(io.now) && self.scheduler.has_unsurveyed())
    }

    pub fn on_answered(&mut self, caller: Caller) {
        self.intake.on_answered(caller);
    }

    pub fn on_applied(&mut self, io: &mut Io, ledger: &Ledger, outcome: EntryOutcome) {
        if outcome.replies.is_empty() {
            return;
        }
        for mut event in outcome.events {
            if let Event::Tier(change) = &mut event {
                change.name = ledger.nodes.name_of(change.node).to_string();
            }
            io.emit(event);
        }
        self.on_changes(io, ledger, outcome.changes);
        for (waiter, reply) in self.proposals.landed(io.now).into_iter().zip(outcome.replies) {
            match (waiter, reply) {
                (Waiter::Sync(caller, scope), Ok(Reply::Synced(report))) => {
                    self.trust.begin_sync(io, ledger.trust_view(), &mut self.fleet, (caller, scope), report)
                }
                (Waiter::Call(caller) | Waiter::Sync(caller, _), reply) => io.answer(caller, reply),
                (Waiter::Answer(addr), reply) => {
                    self.trust.on_answer_applied(io, ledger.trust_view(), &mut self.fleet, addr, reply)
                }
                (Waiter::Join(node, session), reply) => {
                    joins::conclude(io, ledger, &self.fleet, (node, session), reply.map(drop))
                }
                (Waiter::Inventory(_) | Waiter::Nobody, _) => {}
            }
        }
    }

    fn on_changes(&mut self, io: &mut Io, ledger: &Ledger, changes: Vec<Change>) {
        let mut rows = BTreeSet::new();
        // The hosts whose work may ask something else of the leader now.
        let mut hosts = BTreeSet::new();
        for change in changes {
            match change {
                Change::Peers => self.trust.probe_listed(io, ledger.trust_view()),
                Change::Node(node) => _ = rows.insert(node),
                Change::Timing => {
                    rows.extend(ledger.nodes.keys());
                    hosts.extend(ledger.nodes.keys());
                }
                Change::Workload(name) => {
                    hosts.extend(ledger.instances.of(&name).map(|(_, row)| row.node));
                    self.scheduler.on_workload(ledger, &name);
                }
                Change::Instance { fence, node, workload, replica } => {
                    hosts.insert(node);
                    self.fleet.on_assignment(fence, node);
                    self.scheduler.on_instance(io.now, ledger, fence, node, (&workload, replica));
                    self.directory.touch(node);
                    if let Some(row) = ledger.instances.get(&fence) {
                        self.emit_instance(io, ledger, fence, row);
                    }
                }
                Change::Reload(name) => {
                    for (fence, row) in ledger.instances.of(&name) {
                        self.fleet.on_assignment(fence, row.node);
                    }
                }
                Change::Ingress(name) => {
                    for (_, row) in ledger.instances.of(&name) {
                        self.directory.touch(row.node);
                    }
                }
                Change::Volumes(node) => {
                    self.fleet.redeliver(node);
                    self.volumes.touch(ledger, &self.fleet, node);
                    self.scheduler.on_opening(node);
                }
                Change::Entitlements(host) => assignments::recall_secrets(ledger, &mut self.fleet, host),
                Change::Revocations => {
                    for node in ledger.nodes.keys() {
                        self.fleet.redeliver(*node);
                    }
                }
                Change::Volume(name) => {
                    for user in ledger.workloads.users_of(&name) {
                        self.scheduler.on_workload(ledger, user);
                    }
                }
                Change::Job(id, kind) => {
                    self.scheduler.on_job(kind);
                    for caller in self.jobs.on_job(io.now, ledger, id) {
                        let reply = self.reader(io, ledger).with_jobs(|jobs| jobs.reply(id));
                        io.answer(caller, reply);
                    }
                }
                Change::Schedule(name) => self.jobs.on_schedule(io, ledger, &name),
                Change::Claim { fence, node } => {
                    hosts.insert(node);
                    self.jobs.on_claim(io.now, ledger, fence, node);
                    self.fleet.on_assignment(fence, node);
                    self.directory.touch(node);
                    self.scheduler.on_claim(
                        node,
                        ledger.jobs.current_claim(fence).is_some_and(|claim| claim.has_slot()),
                    );
                }
                Change::Blob(blob) => self.jobs.on_blob(ledger, blob),
                Change::Operators => {}
            }
        }
        if !rows.is_empty() && ledger.cluster.version.epoch > 0 {
            // The last host that might have had a volume may have been heard from, or given up.
            for workload in ledger.workloads.lacking_volumes(|volume| ledger.volumes.contains_key(volume)) {
                self.scheduler.on_workload(ledger, workload);
            }
        }
        for node in rows {
            self.on_node_row(io, ledger, node);
        }
        for node in hosts {
            self.fleet.set_demands(node, assignments::demands_of(ledger, node));
        }
    }

    pub fn flush(&mut self, io: &mut Io, ledger: &Ledger, member: Option<&Member>, entry_bytes: usize) {
        let view = ledger.cluster_view();
        self.tick_at = io.now + TICK;
        self.fleet.flush(io, view);
        self.spread_news(io, ledger);
        self.trust.flush(io, ledger.trust_view(), &self.fleet);
        self.log_reads.expire(io, ledger);
        while let Some((id, callers)) = self.jobs.poll_impatient(io.now) {
            let reply = self.reader(io, ledger).with_jobs(|jobs| jobs.reply(id));
            for caller in callers {
                self.quorum.answer(caller, reply.clone());
            }
        }
        self.quorum.flush(io, self.term);
        let changes = self.seating.poll(io, view, &self.fleet, member);
        seats::begin_one(io, view, &self.fleet, &mut self.member_changes, self.lacking, changes);
        for removal in self.member_changes.flush_removals(io, view) {
            self.change_members(removal);
        }
        self.member_changes.flush(io, view, self.term);
        // Routes go first, so that an instance can reach its targets as soon as it starts.
        self.directory.flush(io, ledger.service_view(), &mut self.fleet, &self.identity);
        assignments::deliver(io, ledger, &mut self.fleet, &self.identity);

        let due = self.proposals.is_due(io.now);
        if let Some(why) = &self.stalled {
            self.proposals.stall(io, why);
        } else if due {
            if self.proposals.wants_plan() {
                let plan = self.plan(io, ledger, member);
                self.proposals.on_plan(io.now, plan);
            }
            self.proposals.propose(io, self.leadership, ledger.cluster.leadership.seq, entry_bytes);
        }
    }

    fn plan(&mut self, io: &mut Io, ledger: &Ledger, member: Option<&Member>) -> Vec<Command> {
        let view = ledger.cluster_view();
        let age = io.now - self.fleet.began();
        let mut plan = self.volumes.take_stock(ledger, &self.fleet);
        if !recovery::awaits_surveys(&ledger.cluster, age) {
            plan.extend(self.jobs.plan_claims(io, ledger, &mut self.fleet, &mut self.scheduler));
            let schedule = self.scheduler.view(&self.fleet, true);
            plan.extend(self.returns.plan(io.now, ledger, &self.fleet, &schedule));
            plan.extend(self.balancer.plan(io.now, ledger, &self.fleet, &schedule));
            plan.extend(gates::plan(ledger, &schedule));
        }
        // Placements are judged against the rows as they are now, so they precede changes to them.
        plan.extend(self.fleet.unrecorded(&ledger.nodes, io.me).into_iter().map(Command::Node));
        plan.extend(
            member.into_iter().flat_map(|member| Seating::applicants(io, view, member)).map(Command::Admit),
        );
        self.jobs.plan_upkeep(io, ledger, self.fleet.began(), &mut plan);
        let period = ledger.jobs.tick_period().into_iter().chain(ledger.volumes.tick_period()).min();
        plan.extend(
            self.ticker
                .poll(io.now, period)
                .map(|passed| Command::Tick { passed, finished_jobs: ledger.jobs.finished() }),
        );
        let choose: ChooseHome =
            &mut |user, takes| self.scheduler.choose_home(ledger, &self.fleet, user, takes);
        plan.extend(self.volumes.plan(io, ledger, &self.fleet, &mut self.inquiries, choose));
        if self.retirement_clock.is_due(io.now, &ledger.cluster, &ledger.retirements) {
            let steps =
                reader::with_retirements(ledger, &self.fleet, &self.directory, |retiring| retiring.plan());
            plan.extend(steps.into_iter().map(Command::Retire));
        }
        // A rotation's wraps are for the controllers as they are now, so it precedes a change of those.
        plan.extend(self.keyholder.plan_rotation(io, &ledger.vault, ledger.unrotated()).map(Command::Secret));
        let level = self.member_changes.common_level(io, view, self.level);
        plan.extend((level > ledger.cluster.level).then_some(Command::RaiseLevel(level)));
        plan.extend(
            self.member_changes
                .plan(io, view, &self.identity, self.proposals.len() == 0)
                .into_iter()
                .map(Command::Member),
        );
        plan.extend(self.member_changes.plan_seeds(view).into_iter().map(Command::Node));
        plan.extend(recovery::plan(&ledger.cluster, age));
        let checkpoint = ledger.audit.due_checkpoint(ledger.cluster.id, &self.identity);
        plan.extend(checkpoint.map(|checkpoint| Command::Audit(AuditCommand::Checkpoint(checkpoint))));
        plan
    }

    pub fn resign(mut self, io: &mut Io) {
        self.trust.abandon(io);
        self.jobs.abandon(io);
        self.log_reads.abandon(io);
        self.member_changes.abandon(io);
        self.quorum.abandon(io);
        self.proposals.abandon(io);
        io.forget_remote_seeds();
    }

    pub fn deadline(&self, now: Instant, ledger: &Ledger) -> Option<Instant> {
        let planning = [self.scheduler.deadline(), self.jobs.deadline()];
        let planning = planning.into_iter().flatten().min().filter(|_| {
            self.proposals.is_idle() && self.stalled.is_none() && ledger.cluster.recovering.is_none()
        });
        // Everything else, and planning during a recovery, is timed by the tick.
        [
            Some(self.tick_at),
            self.fleet.deadline(),
            self.trust.deadline(),
            self.proposals.due_at(now),
            planning,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn footprint(&self) -> usize {
        self.proposals.len()
            + self.fleet.footprint()
            + self.directory.len()
            + self.trust.probes().len()
            + self.jobs.len()
            + self.scheduler.footprint()
    }
}
