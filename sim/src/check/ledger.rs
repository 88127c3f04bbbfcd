//! Invariants about the log and the controllers' ledgers.

use std::time::Duration;

use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::ledger::{
    AuditCommand, Body, Cause, Command, Entry, Goal, InstanceCommand, Ledger, NodeCommand, TrustCommand,
    WorkloadCommand,
};
use moorline_kernel::limits;
use moorline_kernel::model::{Outcome, Refusal, Replicas, Tier, Version};

use super::model::{Model, Placement};
use super::retirement::Retiring;
use crate::coverage::Sign;
use crate::world::{Node, World};

/// In a larger cluster, ledgers are compared with the model only at the end.
const SMALL: usize = 64;

impl World {
    /// An entry that was proposed at `made_at` is being committed.
    pub fn check_entry(&mut self, bytes: &[u8], made_at: Duration) {
        // The ports' contract suite commits bytes that are no entry.
        let Ok(Entry { leadership, time_ms, body }) = codec::decode(Kind::Entry, bytes) else { return };
        let model = &mut self.checkers.model;
        match body {
            Body::Begin { after, founding } if leadership != model.leadership.0 && after == model.began => {
                model.began = Version { epoch: self.log.epoch, index: self.log.len() + 1 };
                if let Some(founding) = founding.filter(|_| model.leadership.0 == 0) {
                    model.admission.found(&founding);
                    for (key, _) in founding.controllers {
                        model.protect(key, Tier::Pinned);
                        model.seats.now.insert(key, None);
                        model.seats.ever.insert(key);
                    }
                }
                model.leadership = (leadership, 0);
            }
            Body::Commands { seq, commands } if (leadership, seq - 1) == model.leadership => {
                (model.leadership.1, model.time_ms) = (seq, time_ms);
                for (asker, command) in commands {
                    if let Some(asker) = &asker {
                        if !self.counts(asker, &command) {
                            continue;
                        }
                        self.operator_spoke(&command);
                    }
                    let about_hosts = !matches!(command, Command::Job(_) | Command::Instance(_));
                    self.check_command(command, asker.as_ref().map_or("", |asker| &asker.actor), made_at);
                    if about_hosts {
                        self.recall_from_the_refused();
                    }
                }
                self.note_trusted();
                self.checkers.model.note_entitlements();
                self.timeline.tiers(
                    self.now,
                    self.machines.iter().map(|machine| self.checkers.model.tier(machine.id)),
                );
            }
            Body::Commands { .. } => self.coverage.hit(Sign::VoidEntry),
            Body::Begin { .. } => {}
        }
    }

    fn note_trusted(&mut self) {
        let model = &mut self.checkers.model;
        if std::mem::take(&mut model.declared.stale) {
            model.declared.trusted.extend(
                model.nodes.iter().filter(|(_, node)| node.tier > Tier::Discovered).map(|(key, _)| *key),
            );
        }
    }

    fn check_command(&mut self, command: Command, actor: &str, made_at: Duration) {
        let model = &mut self.checkers.model;
        model.declared.stale |=
            matches!(command, Command::Trust(_) | Command::Admission(_) | Command::Seat(_));
        match command {
            Command::Trust(command) => {
                if let TrustCommand::Dismiss(key) = &command
                    && model.nodes.get(key).is_some_and(|node| node.invited)
                {
                    self.coverage.hit(Sign::Dismissed);
                }
                let bound = model.bindings.len();
                match model.trust(&command) {
                    Err(why) => self.violate("tiers-are-the-operators", None, why),
                    Ok(()) if model.bindings.len() > bound => self.coverage.hit(Sign::FirstUse),
                    Ok(()) => {}
                }
            }
            Command::Node(command) => self.check_node_command(command),
            Command::Retire(command) => self.check_retirement(command),
            Command::Cutover(_, command) => self.check_cutover(command),
            Command::Admission(command) => self.check_admission(command),
            Command::Ingress(command) => {
                model.declared.ingresses.extend(command.holder.map(|(name, ..)| name))
            }
            Command::Secret(command) => self.check_secret_command(command, actor),
            Command::Volume(command) => self.check_volume_command(command),
            Command::Seat(command) => self.check_seat(command),
            Command::Recovery(_) => {}
            Command::Job(command) => self.check_job_command(command, made_at),
            Command::Blob(command) => self.check_blob_command(command),
            Command::RevokeCode(what) => self.model_revocation(what),
            Command::Workload(WorkloadCommand::Apply { specs, .. })
                if specs.iter().any(|spec| {
                    model.queue.is_revoked(&spec.template)
                        || spec
                            .template
                            .package
                            .iter()
                            .any(|package| !model.queue.stored.contains(&package.blob))
                }) => {}
            Command::Workload(WorkloadCommand::Abandon { .. }) => self.coverage.hit(Sign::AutoRollback),
            Command::Workload(command) => model.workload(&command),
            Command::Instance(command) => self.check_instance(command, made_at),
            Command::Audit(AuditCommand::Checkpoint(_)) => self.coverage.hit(Sign::Checkpoint),
            Command::Audit(AuditCommand::Refused { detail, .. }) if detail.starts_with("key-mismatch") => {
                self.coverage.hit(Sign::KeyMismatch)
            }
            Command::Audit(AuditCommand::Refused { subject, detail })
                if detail.starts_with("duplicate-identity") =>
            {
                self.coverage.hit(Sign::Duplicate);
                if !subject.parse().is_ok_and(|key| self.checkers.cloned.contains(&key)) {
                    self.violate(
                        "duplicates-are-real",
                        None,
                        format!("{subject} is said to be on two machines, and never was"),
                    );
                }
            }
            Command::Audit(AuditCommand::Refused { .. }) => {}
        }
    }

    pub(super) fn check_node_command(&mut self, command: NodeCommand) {
        let model = &mut self.checkers.model;
        model.node(&command);
        match command {
            NodeCommand::Revoke(key) if model.is_revoked(key) => {
                model
                    .retirements
                    .get_mut(&key)
                    .filter(|state| **state == Retiring::Withdrawn)
                    .into_iter()
                    .for_each(|state| *state = Retiring::Lost);
                for placement in model.placements.values_mut().filter(|p| p.node == key && !p.ended) {
                    // The ledger ends these without a command.
                    (placement.retracted, placement.recovered) = (true, true);
                    self.coverage.hit(Sign::RevokedWithWork);
                }
                self.trouble_network();
            }
            NodeCommand::Arrive { node, vouched: false, .. } => {
                let exclusive = |p: &Placement| {
                    model.workloads.get(&p.replica.0).is_some_and(|w| w.spec.template.exclusive)
                };
                if model.placements.values().any(|p| p.node == node && !p.ended && exclusive(p)) {
                    self.coverage.hit(Sign::Displaced);
                }
            }
            _ => {}
        }
    }

    fn check_instance(&mut self, command: InstanceCommand, made_at: Duration) {
        let (model, entry) = (&mut self.checkers.model, self.log.len());
        match command {
            InstanceCommand::Place { fence, workload, replica, node, .. } => {
                let counted = |replicas| !matches!(replicas, Replicas::Count(count) if replica >= count);
                let wanted = model.workloads.get(&workload).is_some_and(|w| w.running && counted(w.replicas));
                model.hosted.insert((node, workload.clone()));
                let (host, replica) = (model.nodes.get(&node).cloned(), (workload, replica));
                // A placement that the ledger refused leaves its number free.
                let higher = model
                    .placements
                    .range(fence..)
                    .find(|(_, other)| other.launched)
                    .map(|(fence, _)| *fence);
                // An entry is planned against the ledger as it was before it.
                let beside = model
                    .placements
                    .values()
                    .filter(|other| other.node == node && other.ended_in.is_none_or(|at| at == entry));
                // Only a rule about company needs them, and a large cluster could not afford the scan.
                let followed = model.has_followers;
                let placement = Placement {
                    neighbours: if followed {
                        beside.map(|other| other.replica.0.clone()).collect()
                    } else {
                        Default::default()
                    },
                    node,
                    host,
                    replica,
                    wanted,
                    launched: false,
                    retracted: false,
                    ended: false,
                    ended_in: None,
                    recovered: false,
                };
                model.placements.insert(fence, placement);
                model.note_placed(fence);
                model.changed_at = self.now;
                if let Some(higher) = higher {
                    self.violate("fences-rise", None, format!("fence {fence} was given out after {higher}"));
                }
            }
            InstanceCommand::Stop { fence, cause } => {
                model.changed_at = self.now;
                let Some(placement) = model.placements.get_mut(&fence) else { return };
                placement.retracted = true;
                let (node, replica) = (placement.node, placement.replica.clone());
                let older = || {
                    model
                        .placements
                        .range(..fence)
                        .any(|(_, p)| p.replica == replica && !p.retracted && !p.ended)
                };
                match cause {
                    Cause::Lost => self.check_move(node, fence, made_at),
                    Cause::Surplus if older() => self.coverage.hit(Sign::OriginalKept),
                    Cause::Failing => self.coverage.hit(Sign::MovedForFailing),
                    Cause::Drained => self.coverage.hit(Sign::Drained),
                    Cause::Separated => self.coverage.hit(Sign::Followed),
                    Cause::Rebalanced => self.coverage.hit(Sign::Rebalanced),
                    _ => {}
                }
            }
            InstanceCommand::Preempt { fence, by } => {
                let urgent = model.workloads.get(&by).map(|workload| workload.spec.priority);
                self.check_preemption(fence, &by, urgent);
            }
            InstanceCommand::Move(_) => {}
            InstanceCommand::Stay(_) => self.coverage.hit(Sign::MoveCalledOff),
            InstanceCommand::End { fence, outcome } => {
                model
                    .placements
                    .get_mut(&fence)
                    .into_iter()
                    .for_each(|p| (p.ended, p.ended_in) = (true, Some(entry)));
                match outcome {
                    Outcome::Refused(Refusal::Withheld(_)) => self.coverage.hit(Sign::SecretWithheld),
                    Outcome::Refused(_) => self.coverage.hit(Sign::Refused),
                    Outcome::LeaseExpired => self.coverage.hit(Sign::LeaseExpired),
                    _ => {}
                }
            }
        }
    }

    /// Compares a controller that has applied the whole log with the model.
    pub fn check_ledger(&mut self, node: Node, thorough: bool) {
        let Some(ledger) = self.machines[node].kernel().and_then(|kernel| kernel.ledger()) else { return };
        let applied = &mut self.checkers.model.queue.applied;
        *applied = ledger.cluster.version.max(*applied);
        if (ledger.cluster.version.epoch, ledger.cluster.version.index) != (self.log.epoch, self.log.len())
            || !(thorough || self.machines.len() <= SMALL)
        {
            return;
        }
        let model = &self.checkers.model;
        let found = (differing_trust(ledger, model).map(|why| ("tiers-are-the-operators", why)))
            .or_else(|| {
                missing_change(ledger, model, thorough).map(|why| ("acknowledged-changes-survive", why))
            })
            .or_else(|| model.admission.differs(ledger).map(|why| ("admitted-by-token", why)))
            .or_else(|| {
                thorough
                    .then(|| self.locked_out(node, ledger))?
                    .map(|why| ("controllers-hold-the-data-key", why))
            })
            .or_else(|| self.unreadable_secret(node, ledger).map(|why| ("secrets-stay-readable", why)))
            .or_else(|| self.returned_from_retirement(ledger).map(|why| ("retired-never-returns", why)))
            .or_else(|| self.differing_jobs(ledger))
            .or_else(|| self.repeated_effect(ledger).map(|why| ("calls-take-effect-once", why)))
            .or_else(|| self.excess(node, ledger, thorough).map(|why| ("state-is-bounded", why)));
        if thorough && ledger.audit.keys().next() > Some(&1) {
            self.coverage.hit(Sign::AuditPruned);
        }
        if let Some((invariant, why)) = found {
            self.violate(invariant, Some(node), why);
        }
    }

    fn excess(&self, node: Node, ledger: &Ledger, settled: bool) -> Option<String> {
        let ended = ledger.instances.values().filter(|row| row.is_ended()).count();
        let replicas = ledger
            .instances
            .values()
            .map(|row| (&row.workload, row.replica))
            .collect::<std::collections::BTreeSet<_>>()
            .len();
        let wanted = |replicas| {
            if let Replicas::Count(count) = replicas { count as usize } else { ledger.nodes.len() }
        };
        let asked: usize = ledger
            .workloads
            .values()
            .map(|row| 1 + wanted(row.replicas).max(wanted(row.spec.replicas)))
            .sum();
        let held = self.machines[node].kernel()?.footprint();
        let allowed = 64
            + 8 * (ledger.nodes.len() + self.machines.len() + ledger.peers.len())
            + 4 * (asked + ledger.instances.len() + ledger.claims.len() + ledger.blobs.len())
            + ledger.jobs.len()
            + self.machines[node].depot.blobs.len();
        let span = crate::world::AUDIT_SPAN as usize;
        if ended > replicas * limits::HISTORY_PER_REPLICA {
            Some(format!("{ended} ended instances are kept for {replicas} replicas"))
        } else if held > allowed + self.operator.waiting.len() {
            Some(format!("it holds {held} items in memory, where {allowed} would do"))
        } else if settled && ledger.audit.len() > span * (limits::AUDIT_CHECKPOINTS + 2) {
            Some(format!("{} audit records are kept", ledger.audit.len()))
        } else {
            None
        }
    }
}

fn differing_trust(ledger: &Ledger, model: &Model) -> Option<String> {
    let held = |key| ledger.nodes.get(key).map_or(Tier::Discovered, |row| row.tier);
    match ledger.nodes.keys().chain(model.nodes.keys()).find(|key| held(key) != model.tier(**key)) {
        Some(key) => Some(format!("{key} is {}, and the operator made it {}", held(key), model.tier(*key))),
        None => (*ledger.bindings != model.bindings)
            .then(|| format!("the bindings are {:?}, not {:?}", *ledger.bindings, model.bindings)),
    }
}

fn missing_change(ledger: &Ledger, model: &Model, thorough: bool) -> Option<String> {
    for (name, wanted) in &model.workloads {
        let same = |row: &moorline_kernel::ledger::WorkloadRow| {
            row.spec == wanted.spec
                && row.replicas == wanted.replicas
                && row.goal == if wanted.running { Goal::Running } else { Goal::Stopped }
        };
        if !ledger.workloads.get(name).is_some_and(|row| same(row)) {
            return Some(format!("`{name}` is not as it was last set"));
        }
    }
    if let Some((name, _)) = ledger
        .workloads
        .iter()
        .find(|(name, row)| row.goal != Goal::Unloaded && !model.workloads.contains_key(*name))
    {
        return Some(format!("`{name}` was unloaded, and is back"));
    }
    if let Some((fence, _)) = model
        .placements
        .iter()
        .find(|(fence, p)| p.launched && !p.ended && !p.recovered && !ledger.instances.contains_key(fence))
    {
        return Some(format!("instance {fence} has been forgotten"));
    }
    if ledger.peers.len() != model.list.len() {
        return Some("the peer list is not as it was last set".into());
    }
    thorough.then(|| ledger.verify_audit().err().map(|error| error.to_string()))?
}
