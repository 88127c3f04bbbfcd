//! One leadership. Everything here is rebuilt from the ledger and from the hosts when the next begins.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::candidates::Candidates;
use super::claims::Claims;
use super::cutovers::Inquiry;
use super::directory::Directory;
use super::fleet::Fleet;
use super::peer_files::PeerFiles;
use super::probes::Probes;
use super::proposals::{Origin, Proposals};
use super::queue::Desk;
use super::quorum::Quorum;
use super::reconcile::Reconciler;
use super::refusals::Refusals;
use super::requests::LogReads;
use super::seating::{self, Seating};
use super::staging::Staging;
use super::syncs::Syncs;
use crate::api::{Event, Reply};
use crate::base::{Error, Identity, Instant, Name, NodeId};
use crate::io::Io;
use crate::ledger::{AuditCommand, Change, Command, Ledger, Outcome};
use crate::model::Tier;
use crate::placement::Hooks;
use crate::wire::ToHost;

/// The leader wakes at least this often, so that it notices having been paused.
const PULSE: Duration = Duration::from_millis(250);

pub(super) struct Leader {
    /// 0 if it does not lead, and is only there to answer a stale read.
    pub term: u64,
    pub leadership: u64,
    pub identity: Identity,
    pub proposals: Proposals,
    pub fleet: Fleet,
    pub directory: Directory,
    pub refusals: Refusals,
    pub probes: Probes,
    pub syncs: Syncs,
    pub peer_files: PeerFiles,
    pub quorum: Quorum,
    pub seating: Seating,
    pub claims: Claims,
    pub desk: Desk,
    pub staging: Staging,
    /// The blobs that this controller has yet to fetch.
    pub lacking: u64,
    /// The calls that it has taken and not answered, so that one which is sent again is not taken twice.
    pub serving: BTreeSet<(u64, u64)>,
    /// Why the log can commit nothing.
    pub stalled: Option<Error>,
    /// Something under the data key would not open.
    pub cannot_rotate: bool,
    /// Hosts with a volume that may be ready for its next step.
    pub volume_hosts: BTreeSet<NodeId>,
    pub inquiries: BTreeMap<Name, Inquiry>,
    /// When retirements are next looked at.
    pub retire_at: Instant,
    pub began: Instant,
    pub candidates: Candidates,
    pub reconciler: Reconciler,
    /// The hosts that the view in hand has looked at, to say why replicas wait.
    pub looks: Cell<usize>,
    pub log_reads: LogReads,
    pulse: Instant,
}

impl Leader {
    pub fn new(
        io: &mut Io,
        ledger: &Ledger,
        term: u64,
        identity: Identity,
        seeds: &[(NodeId, Name, Tier)],
        hooks: Hooks,
    ) -> Self {
        let fleet = Fleet::new(io.now);
        let mut leader = Self {
            term,
            leadership: ledger.cluster.leadership.number,
            identity,
            proposals: Proposals::default(),
            candidates: Candidates::new(ledger, &fleet, hooks),
            fleet,
            directory: Directory::default(),
            refusals: Refusals::default(),
            probes: Probes::default(),
            syncs: Syncs::default(),
            peer_files: PeerFiles::default(),
            quorum: Quorum::default(),
            seating: Seating::default(),
            claims: Claims::default(),
            desk: Desk::new(io, ledger),
            staging: Staging::default(),
            lacking: 0,
            serving: BTreeSet::new(),
            stalled: None,
            cannot_rotate: false,
            inquiries: BTreeMap::new(),
            retire_at: io.now,
            volume_hosts: BTreeSet::new(),
            began: io.now,
            looks: Cell::new(0),
            reconciler: Reconciler::default(),
            log_reads: LogReads::default(),
            pulse: io.now,
        };
        for command in seating::unregistered(ledger, io.me, seeds) {
            leader.proposals.push(Some("application".into()), command, Origin::Nobody);
        }
        for &node in ledger.nodes.keys() {
            leader.on_node_row(io, ledger, node);
        }
        for name in ledger.workloads.keys() {
            leader.reconciler.on_workload(ledger, &mut leader.candidates, name);
        }
        ledger
            .claims
            .iter()
            .for_each(|(fence, claim)| leader.claims.on_claim(io.now, ledger, *fence, claim.node));
        ledger.live_kinds().for_each(|(kind, _)| leader.reconciler.lines.touch(kind));
        leader.probe_listed(io, ledger);
        leader.flush_directory(io, ledger);
        leader
    }

    pub fn on_applied(&mut self, io: &mut Io, ledger: &Ledger, outcome: Outcome) {
        if outcome.replies.is_empty() {
            return;
        }
        for mut event in outcome.events {
            if let Event::Tier(change) = &mut event {
                change.name = ledger.name_of(change.node).to_string();
            }
            io.emit(event);
        }
        for change in outcome.changes {
            match change {
                Change::Peers => self.probe_listed(io, ledger),
                Change::Node(node) => self.fleet.changed_rows.extend([node]),
                Change::Workload(name) => {
                    self.fleet.reconsider(ledger.instances_of(&name).map(|(_, row)| row.node));
                    self.reconciler.on_workload(ledger, &mut self.candidates, &name);
                }
                Change::Ingress(name) => {
                    self.directory.dirty.extend(ledger.instances_of(&name).map(|(_, row)| row.node))
                }
                Change::Volumes(node) => {
                    self.fleet.live(node).into_iter().for_each(|live| live.delivery.touch());
                    self.fleet.undelivered.insert(node);
                    self.volume_hosts.insert(node);
                    self.reconciler.on_opening(node);
                }
                Change::Job(id, kind) => {
                    self.reconciler.lines.touch(kind);
                    self.on_job(io, ledger, id);
                }
                Change::Claim { fence, node } => {
                    self.claims.on_claim(io.now, ledger, fence, node);
                    self.fleet.on_assignment(fence, node);
                    self.candidates.touch(node);
                    self.directory.dirty.insert(node);
                    self.reconciler.on_claim(node, ledger.current_claim(fence).is_some());
                }
                Change::Blob(blob) => self.on_blob(ledger, blob),
                Change::Timing => {
                    self.fleet.changed_rows.extend(ledger.nodes.keys());
                    self.fleet.reconsider(ledger.nodes.keys().copied());
                }
                Change::Instance { fence, node, workload, replica } => {
                    self.fleet.on_instance(io.now, ledger, fence, node);
                    self.reconciler.touch(&workload, replica);
                    self.candidates.touch(node);
                    self.directory.dirty.insert(node);
                    self.reconciler.on_instance(io.now, node, ledger.instances.get(&fence).map(Box::as_ref));
                    if let Some(row) = ledger.instances.get(&fence) {
                        io.emit(Event::Instance(self.instance_info(ledger, fence, row)));
                    }
                }
            }
        }
        for node in std::mem::take(&mut self.fleet.changed_rows) {
            self.on_node_row(io, ledger, node);
        }
        self.fleet.restock(ledger);
        for (origin, reply) in self.proposals.landed(io.now).into_iter().zip(outcome.replies) {
            match (origin, reply) {
                (Origin::Sync(id, scope), Ok(Reply::Synced(report))) => {
                    self.begin_sync(io, ledger, id, scope, report)
                }
                (Origin::Call(id) | Origin::Sync(id, _), reply) => io.answer(id, reply),
                (Origin::Answer(addr), reply) => self.on_answer_applied(io, ledger, addr, reply),
                (Origin::Join(host, session), reply) => {
                    if let Some(row) = ledger.nodes.get(&host).filter(|_| reply.is_ok()) {
                        let health = self.fleet.contacts[&host].health;
                        io.emit(Event::Node {
                            node: host,
                            name: row.name.to_string(),
                            status: row.status(),
                            health,
                        });
                    }
                    io.tell_host(host, ToHost::Verdict { session, result: reply.map(drop) })
                }
                (Origin::Nobody, _) => {}
            }
        }
    }

    pub fn flush(&mut self, io: &mut Io, ledger: &Ledger, entry_bytes: usize) {
        self.pulse = io.now + PULSE;
        while let Some(node) = self.fleet.timers.pop(io.now) {
            self.assess(io, ledger, node);
        }
        self.expire_strangers(io);
        self.flush_probes(io, ledger);
        self.flush_syncs(io, ledger);
        self.peer_files.flush(io);
        self.log_reads.expire(io, ledger);
        self.flush_waiters(io, ledger);
        self.quorum.flush(io, self.term);
        self.flush_seating(io, ledger);
        // Routes go first, so that an instance can reach its targets as soon as it starts.
        self.flush_directory(io, ledger);
        self.deliver(io, ledger);
        let due = self.proposals.is_due(io.now);
        if let Some(why) = &self.stalled {
            self.proposals.stall(io, why);
        } else if due {
            let plan = if self.proposals.wants_plan() { self.plan(io, ledger) } else { Vec::new() };
            self.proposals.propose(io, self.leadership, ledger.cluster.leadership.seq + 1, plan, entry_bytes);
        }
    }

    pub fn plan(&mut self, io: &mut Io, ledger: &Ledger) -> Vec<Command> {
        let mut plan = Vec::new();
        if !self.awaits_surveys(io, ledger) {
            let gone = self.plan_claims(io, ledger, &mut plan);
            plan.extend(self.reconciler.plan(io.now, ledger, &mut self.fleet, &mut self.candidates, &gone));
        }
        // Placements are judged against the rows as they are now, so they precede changes to them.
        plan.extend(self.fleet.unrecorded(ledger, io.me));
        self.plan_blobs(io, ledger, &mut plan);
        self.plan_queue(io, ledger, &mut plan);
        plan.extend(self.plan_volumes(io, ledger));
        plan.extend(self.plan_cutovers(io, ledger));
        plan.extend(self.plan_retirements(io, ledger));
        // Its wraps are for the controllers as they are now.
        plan.extend(self.plan_rotation(io, ledger));
        plan.extend(self.plan_seats(io, ledger));
        plan.extend(self.plan_recovery(io, ledger));
        plan.extend(
            ledger.due_checkpoint(&self.identity).map(|c| Command::Audit(AuditCommand::Checkpoint(c))),
        );
        plan
    }

    pub fn resign(mut self, io: &mut Io) {
        self.syncs.abandon(io);
        self.peer_files.abandon(io);
        self.desk.abandon(io);
        self.log_reads.abandon(io);
        self.seating.abandon(io);
        self.quorum.abandon(io);
        self.proposals.abandon(io);
        io.remote_seeds.clear();
    }

    pub fn deadline(&self, ledger: &Ledger) -> Option<Instant> {
        let planning = [self.reconciler.deadline(), self.claims.deadline(), self.desk.deadline()];
        let planning = planning.into_iter().flatten().min().filter(|_| {
            self.proposals.is_idle() && self.stalled.is_none() && ledger.cluster.recovering.is_none()
        });
        // Everything else, and planning during a recovery, is timed by the pulse.
        [
            Some(self.pulse),
            self.fleet.timers.next(),
            self.probes.deadline(),
            self.proposals.gathers_until(),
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
            + self.probes.len()
            + self.claims.len()
            + self.desk.len()
            + self.staging.len()
            + self.reconciler.footprint()
    }
}
