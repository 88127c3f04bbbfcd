//! One reign. Everything here is rebuilt from the ledger and from the hosts when the next begins.

use std::time::Duration;

use super::calls::LogReads;
use super::fleet::Fleet;
use super::leases::Leases;
use super::placement::Candidates;
use super::probes::Probes;
use super::proposals::{Origin, Proposals};
use super::reconcile::Reconciler;
use super::syncs::Syncs;
use crate::api::{Event, Reply};
use crate::base::{Identity, Instant, Name, NodeId};
use crate::io::Io;
use crate::ledger::{AuditCommand, Change, Command, Ledger, NodeCommand, NodeKind, Outcome};
use crate::model::Tier;

/// The leader wakes at least this often, so that it notices having been paused.
const PULSE: Duration = Duration::from_millis(250);

pub(super) struct Leader {
    pub term: u64,
    pub reign: u64,
    pub identity: Identity,
    pub proposals: Proposals,
    pub fleet: Fleet,
    pub probes: Probes,
    pub syncs: Syncs,
    pub leases: Leases,
    pub candidates: Candidates,
    pub reconciler: Reconciler,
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
    ) -> Self {
        let mut leader = Self {
            term,
            reign: ledger.cluster.reign.number,
            identity,
            proposals: Proposals::default(),
            fleet: Fleet::new(io.now),
            probes: Probes::default(),
            syncs: Syncs::default(),
            leases: Leases::default(),
            candidates: Candidates::default(),
            reconciler: Reconciler::default(),
            log_reads: LogReads::default(),
            pulse: io.now,
        };
        for (node, name, tier) in seeds.iter().cloned() {
            if ledger.nodes.get(&node).is_none_or(|row| row.kind != NodeKind::Seed { registered: tier }) {
                let command = Command::Node(NodeCommand::RegisterSeed { node, name, tier });
                leader.proposals.push(Some("application".into()), command, Origin::Nobody);
            }
        }
        for &node in ledger.nodes.keys() {
            leader.on_node_row(io, ledger, node);
        }
        for name in ledger.workloads.keys() {
            leader.reconciler.on_workload(ledger, name);
        }
        leader.probe_listed(io, ledger);
        leader
    }

    pub fn on_applied(&mut self, io: &mut Io, ledger: &Ledger, outcome: Outcome) {
        if outcome.replies.is_empty() {
            return;
        }
        outcome.events.into_iter().for_each(|event| io.emit(event));
        for change in outcome.changes {
            match change {
                Change::Peers => self.probe_listed(io, ledger),
                Change::Node(node) => self.fleet.changed_rows.extend([node]),
                Change::Workload(name) => {
                    self.fleet.reconsider(ledger.instances_of(&name).map(|(_, row)| row.node));
                    self.reconciler.on_workload(ledger, &name);
                }
                Change::Timing => {
                    self.fleet.changed_rows.extend(ledger.nodes.keys());
                    self.fleet.reconsider(ledger.nodes.keys().copied());
                }
                Change::Instance { fence, node, workload, replica } => {
                    self.fleet.on_instance(io.now, ledger, fence, node);
                    self.reconciler.touch(&workload, replica);
                    self.candidates.touch(node);
                    if ledger.instances.get(&fence).is_none_or(|row| row.is_ended()) {
                        self.reconciler.on_opening(node);
                    }
                    if let Some(row) = ledger.instances.get(&fence) {
                        self.reconciler.on_instance(io.now, row);
                        io.emit(Event::Instance(self.instance_info(ledger, fence, row)));
                    }
                }
            }
        }
        for node in std::mem::take(&mut self.fleet.changed_rows) {
            self.on_node_row(io, ledger, node);
        }
        self.fleet.restock(ledger);
        for (origin, reply) in self.proposals.landed().into_iter().zip(outcome.replies) {
            match (origin, reply) {
                (Origin::Sync(id, scope), Ok(Reply::Synced(report))) => {
                    self.begin_sync(io, ledger, id, scope, report)
                }
                (Origin::Call(id) | Origin::Sync(id, _), reply) => io.reply(id, reply),
                (Origin::Answer(addr), reply) => self.on_answer_applied(io, ledger, addr, reply),
                (Origin::Nobody, _) => {}
            }
        }
    }

    pub fn flush(&mut self, io: &mut Io, ledger: &Ledger) {
        self.pulse = io.now + PULSE;
        while let Some(node) = self.fleet.timers.pop(io.now) {
            self.assess(io, ledger, node);
        }
        self.expire_strangers(io);
        self.flush_probes(io, ledger);
        self.flush_syncs(io, ledger);
        self.log_reads.expire(io);
        self.leases.flush(io, self.term);
        self.deliver(io, ledger);
        if self.proposals.is_idle() {
            let mut plan = self.fleet.unrecorded(ledger);
            // Placements are judged against the rows as they are now, so they precede changes to them.
            plan.splice(0..0, self.reconciler.plan(io.now, ledger, &mut self.fleet, &mut self.candidates));
            plan.extend(
                ledger.due_checkpoint(&self.identity).map(|c| Command::Audit(AuditCommand::Checkpoint(c))),
            );
            self.proposals.propose(io, self.reign, ledger.cluster.reign.seq + 1, plan);
        }
    }

    pub fn resign(mut self, io: &mut Io) {
        self.syncs.abandon(io);
        self.log_reads.abandon(io);
        self.proposals.abandon(io);
    }

    pub fn deadline(&self) -> Option<Instant> {
        let planning = self.reconciler.deadline().filter(|_| self.proposals.is_idle());
        // Syncs, log reads and leases are timed by the pulse.
        [Some(self.pulse), self.fleet.timers.next(), self.probes.deadline(), planning]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn footprint(&self) -> usize {
        self.proposals.len() + self.fleet.footprint() + self.probes.len() + self.reconciler.footprint()
    }
}
