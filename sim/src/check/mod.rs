//! Hands what happens in the world to the features' checkers, in a fixed order.
//!
//! The checkers watch what the simulated ports really do, and share no decision with the kernel. They are
//! called when an entry is committed, a controller has applied one, a node has an effect, or something
//! begins or ceases to run. [`liveness`] and [`rest`] end a run.

mod ledger;
mod liveness;
mod pace;
mod repeats;
pub(crate) mod rest;
pub(crate) mod views;

use std::collections::BTreeSet;
use std::time::Duration;

use moorline_kernel::api::Request;
use moorline_kernel::base::NodeId;
use moorline_kernel::base::codec::Kind;
use moorline_kernel::format::numbered;
use moorline_kernel::ledger::{
    AdmissionCommand, AuditCommand, Body, Command, Entry, InstanceCommand, JobCommand, Ledger, MemberCommand,
    NodeCommand, RetireCommand, RotationCommand, SecretCommand, VolumeCommand, WorkloadCommand,
};
use moorline_kernel::model::{Fence, Revocation, Secrets, SnapshotId, Tier, VolumeAssignment, VolumeId};
use moorline_kernel::port::{CallId, Effect, Members, NetCommand, RuntimeCommand};

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::check::ledger::{drift, excess, missing_change};
use crate::check::liveness::Liveness;
use crate::check::pace::{Pace, Step};
use crate::check::repeats::Repeats;
use crate::check::rest::Rest;
use crate::features::admission::check::{Admission, locked_out};
use crate::features::calls::check::Calls;
use crate::features::calls::effects::Effects;
use crate::features::formation::check::Formation;
use crate::features::isolation::check as isolation;
use crate::features::jobs::check::check_artifacts;
use crate::features::jobs::queue::Queue;
use crate::features::operators::check::Operators;
use crate::features::placement::check::{check_instance, check_launch, check_release};
use crate::features::placement::owners::{Owners, check_renewal};
use crate::features::placement::supervision::{self, Supervision};
use crate::features::placement::verdicts::Verdicts;
use crate::features::recovery::check::Recoveries;
use crate::features::retirement::check::{check_retirement, returned_from_retirement};
use crate::features::schedules::check::Schedules;
use crate::features::secrets::check::SecretsModel;
use crate::features::services::check::{Declared, check_routes};
use crate::features::state::check::StateModel;
use crate::features::trust::check::{check_node_command, check_trust_command, differing_trust};
use crate::features::trust::usurpers::{self, UsurpersCalls};
use crate::features::upgrades::check::{check_level, check_version};
use crate::features::volumes::check::{VolumesModel, check_volume_assignment};
use crate::features::volumes::cutovers::Cutovers;
use crate::features::workloads::gates::Gates;
use crate::features::workloads::hand_over::{self, Leavers};
use crate::features::workloads::renewals::Renewals;
use crate::features::workloads::rollout::Rollouts;
use crate::machine::volumes::Deed;
use crate::model::Model;
use crate::ports::scene::Scene;

/// In a larger cluster, ledgers are compared with the model only at the end.
const SMALL: usize = 64;
/// In rows. A larger store is compared with its ledger only at the end.
const SMALL_STORE: usize = 1000;

/// Every checker. Each keeps its state to itself.
#[derive(Default)]
pub(crate) struct Checkers {
    pub model: Model,
    pub admission: Admission,
    pub calls: Calls,
    pub effects: Effects,
    declared: Declared,
    pub queue: Queue,
    pub formation: Formation,
    pub schedules: Schedules,
    pub secrets: SecretsModel,
    pub state: StateModel,
    pub volumes: VolumesModel,
    cutovers: Cutovers,
    renewals: Renewals,
    leavers: Leavers,
    owners: Owners,
    supervision: Supervision,
    pace: Pace,
    repeats: Repeats,
    verdicts: Verdicts,
    rollouts: Rollouts,
    gates: Gates,
    pub operators: Operators,
    pub usurpers_calls: UsurpersCalls,
    pub recoveries: Recoveries,
    pub rest: Rest,
    leaders_writes: u64,
    /// The keys that a restored backup trusts. The model still describes the history that was lost with it, so only the
    /// checks that need no model of the ledger go on.
    restored: Option<BTreeSet<NodeId>>,
}

impl Checkers {
    pub fn note_restore(&mut self, ledger: &Ledger) {
        let trusted = ledger.nodes.iter().filter(|(_, row)| row.tier >= Tier::Paired);
        self.restored = Some(trusted.map(|(key, _)| *key).collect());
    }

    pub fn watch_the_pace(&mut self) {
        self.pace.watch();
    }

    pub fn is_restored(&self) -> bool {
        self.restored.is_some()
    }

    pub fn check_members(&self, scene: &Scene, findings: &mut Findings, old: &Members) {
        if !self.is_restored() {
            self.model.members.check_members(scene, findings, old);
        }
    }

    /// A disk has done something about a volume.
    pub fn check_deed(
        &mut self,
        scene: &Scene,
        findings: &mut Findings,
        node: Node,
        assignment: &VolumeAssignment,
        deed: Deed,
    ) {
        let trusted = |key| self.restored.as_ref().is_none_or(|trusted| trusted.contains(&key));
        self.volumes.check_deed(scene, &self.model, findings, (node, assignment), deed, trusted);
    }
    /// An entry that was proposed at `made_at` is being committed. Says whether it has commands that count.
    pub fn check_entry(
        &mut self,
        scene: &Scene,
        findings: &mut Findings,
        bytes: &[u8],
        made_at: Duration,
    ) -> bool {
        // The ports' contract suite commits bytes that are no entry.
        let Ok(Entry { leadership, time_ms, body }) = numbered::decode(Kind::Entry, bytes) else {
            return false;
        };
        match body {
            Body::Commands { commands, .. } if self.is_restored() => {
                for (_, command) in commands {
                    match command {
                        Command::Volume(command) => self.volumes.check_volume_command(
                            scene,
                            (&self.model, self.admission.cluster()),
                            findings,
                            command,
                        ),
                        Command::Retire(RetireCommand::Release { node, .. }) => {
                            self.model.trust.apply_node(&NodeCommand::Revoke(node))
                        }
                        _ => {}
                    }
                }
                false
            }
            Body::Begin { .. } if self.is_restored() => false,
            Body::Begin { after, founding } => {
                self.rest.note_leadership(leadership);
                let first = self.model.sequence.leadership() == 0;
                if self.model.sequence.begin(leadership, after, scene.next_entry())
                    && first
                    && let Some(founding) = founding
                {
                    self.admission.found(&founding);
                    for (key, _) in founding.controllers {
                        self.model.trust.protect(key, Tier::Pinned);
                        self.model.members.add_founder(key);
                    }
                }
                false
            }
            Body::Commands { seq, commands } => {
                if !self.model.sequence.accept(leadership, seq, time_ms) {
                    findings.hit(Sign::VoidEntry);
                    return false;
                }
                for (asker, command) in commands {
                    if let Some(asker) = &asker {
                        if !self.calls.counts(findings, asker, &command)
                            || asker
                                .operator
                                .is_some_and(|key| !self.operators.admits(findings, key, time_ms, &command))
                        {
                            continue;
                        }
                        self.gates.note_operator_command(scene);
                        self.rollouts.before_operator_command(scene, &self.model, findings, &command);
                    } else {
                        self.repeats.check_command(findings, scene.next_entry(), &command);
                    }
                    let about_hosts =
                        !matches!(command, Command::Job(_) | Command::Instance(_) | Command::State(_));
                    let actor = asker.as_ref().map_or("", |asker| &asker.actor);
                    self.check_command(scene, findings, command, actor, made_at);
                    if about_hosts {
                        self.queue.recall_from_the_refused(scene, &mut self.model, findings);
                    }
                }
                self.declared.note_trusted(&self.model.trust);
                self.secrets.note_entitlements(scene.now, &self.model);
                true
            }
        }
    }

    fn check_command(
        &mut self,
        scene: &Scene,
        findings: &mut Findings,
        command: Command,
        actor: &str,
        made_at: Duration,
    ) {
        if let Command::Job(JobCommand::GiveUp(id)) = command {
            self.liveness(scene).check_given_up(findings, id, made_at);
        }
        let model = &mut self.model;
        self.pace.check_command(scene, model, findings, &command);
        self.rest.note_command(scene, &self.queue, &command);
        let is_job = matches!(command, Command::Job(_));
        if matches!(
            command,
            Command::Trust(_) | Command::Admission(_) | Command::Member(_) | Command::Admit(_)
        ) {
            model.trust.note_trusted(scene.next_entry());
            self.declared.note_tiers_may_change();
        }
        let placed = match &command {
            Command::Instance(InstanceCommand::Place { fence, .. })
            | Command::Job(JobCommand::Claim { fence, .. }) => Some(*fence),
            _ => None,
        };
        match command {
            Command::Trust(command) => check_trust_command(&mut model.trust, findings, &command),
            Command::Node(command) => check_node_command(scene, model, findings, command),
            Command::Retire(command) => check_retirement(scene, model, findings, command),
            Command::Cutover(name, command) => {
                self.cutovers.check_command(scene, findings, self.admission.cluster(), (name, command))
            }
            Command::Admission(
                AdmissionCommand::Rotate { key, .. } | AdmissionCommand::SetSecret { key, .. },
            ) if self.secrets.is_rotated_out(key.secret.generation) => {}
            Command::Admission(command) => self.admission.check_admission(scene, model, findings, command),
            Command::Ingress(command) => {
                if let Some((workload, ..)) = command.holder {
                    self.declared.note_ingress(workload);
                }
            }
            Command::Secret(command) => {
                if command == SecretCommand::Rotation(RotationCommand::Ask) {
                    self.rest.note_spent_key(scene);
                }
                for secret in self.secrets.check_secret_command(model, findings, command, actor) {
                    self.renewals.note_roll(scene, model, &secret);
                }
            }
            Command::Volume(command) => {
                if let VolumeCommand::Import { name, .. }
                | VolumeCommand::Restore { snapshot: SnapshotId { name, .. }, .. } = &command
                {
                    model.placements.note_replacement(name);
                }
                self.volumes.check_volume_command(scene, (model, self.admission.cluster()), findings, command)
            }
            Command::Snapshot(command) => self.volumes.snapshots().check_command(scene, findings, command),
            Command::Tick { passed, finished_jobs } => self.queue.tick(passed, finished_jobs),
            Command::RevokeFiles { package, files } => {
                for what in [Revocation::Package(package), Revocation::Files(files)] {
                    self.queue.revoke(scene, model, findings, what);
                }
            }
            Command::Member(MemberCommand::Add { wrap, .. })
                if self.secrets.is_superseded(wrap.generation) => {}
            Command::Member(command) => {
                if let MemberCommand::Remove(node) = command {
                    model.members.check_removal(scene, (&model.calm, &model.damage), findings, node, made_at);
                }
                let before = model.members.count();
                model.members.apply(scene, &mut model.trust, findings, command);
                if model.members.count() < before {
                    self.rest.note_spent_key(scene);
                }
            }
            Command::Operator(command) => self.operators.apply(findings, model.sequence.time_ms(), command),
            Command::Gate(name, command) => {
                self.gates.check_command(scene, model, &mut self.queue, findings, (name, command))
            }
            Command::Recovery(_) => {}
            Command::State(command) => self.state.check_command(model, command),
            Command::Admit(key) => self.formation.check_admission(scene, model, findings, key),
            Command::Schedule(command) => {
                self.schedules.check_command(scene, model, &mut self.queue, findings, command)
            }
            Command::RaiseLevel(level) => check_level(scene, &model.members, findings, level),
            Command::Job(command) => self.queue.check_job_command(scene, model, findings, command, made_at),
            Command::Blob(command) => self.queue.blobs.check_command(scene, model, findings, command),
            Command::RevokeCode(what) => self.queue.revoke(scene, model, findings, what),
            Command::Workload(WorkloadCommand::Apply { specs, .. })
                if specs.iter().any(|spec| {
                    self.queue.is_revoked(&spec.template)
                        || spec.template.code_blobs().any(|blob| !self.queue.stored().contains(&blob))
                }) => {}
            Command::Workload(command) => {
                if matches!(command, WorkloadCommand::Abandon { .. }) {
                    findings.hit(Sign::AutoRollback);
                }
                self.renewals.note_command(scene, model, &command);
                if let WorkloadCommand::Apply { specs, .. } = &command {
                    self.declared.note_calls(specs);
                }
                self.gates.apply(scene, model, findings, &command);
            }
            Command::Instance(InstanceCommand::Preempt { fence, by }) => {
                let urgent = model.workloads.get(&by).map(|workload| workload.spec.priority);
                self.queue.preempt(scene, model, findings, fence, &by, urgent);
            }
            Command::Instance(command) => check_instance(scene, model, findings, command, made_at),
            Command::Audit(AuditCommand::Checkpoint(_)) => findings.hit(Sign::Checkpoint),
            Command::Audit(AuditCommand::Refused { detail, .. }) if detail.starts_with("key-mismatch") => {
                findings.hit(Sign::KeyMismatch)
            }
            Command::Audit(AuditCommand::Refused { subject, detail })
                if detail.starts_with("duplicate-identity") =>
            {
                findings.hit(Sign::Duplicate);
                if !subject.parse().is_ok_and(|key| model.damage.was_cloned(key)) {
                    findings.violate(
                        "duplicates-are-real",
                        None,
                        format!("{subject} is said to be on two machines, and never was"),
                    );
                }
            }
            Command::Audit(AuditCommand::Refused { .. } | AuditCommand::Exec { .. }) => {}
        }
        if let Some(fence) = placed
            && model.placements.get(&fence).is_some()
        {
            // The job before an update has its workload's secrets.
            let claimed = self.queue.claims.get(&fence).and_then(|claim| self.queue.jobs().get(&claim.job));
            let precedes_update = claimed.is_some_and(|job| job.kind.template.precedes_update.is_some());
            self.secrets.note_placed(fence, is_job && !precedes_update);
            if !is_job {
                self.gates.note_placed(model, &self.queue, fence);
            }
        }
    }

    /// A node has an effect, which its port has yet to perform.
    pub fn check_effect(&mut self, scene: &Scene, findings: &mut Findings, node: Node, effect: &Effect) {
        let model = &self.model;
        self.recoveries.check_effect(scene, model, findings, node, effect);
        self.verdicts.check_effect(scene, findings, node, effect);
        if let Effect::Runtime { command: RuntimeCommand::Volume(assignment), .. } = effect {
            check_volume_assignment(scene, model, findings, node, assignment);
        }
        if self.is_restored() {
            return;
        }
        self.rest.note_effect(scene, node, effect);
        self.secrets.check_for_leaks(scene, model, &self.queue, findings, node, effect);
        match effect {
            Effect::Net(NetCommand::Send { conn, bytes }) => {
                if let Some(peer) = scene.network.peer_of(*conn) {
                    check_version(scene, findings, node, peer, bytes);
                    hand_over::check_message(scene, model, findings, node, peer, bytes);
                    usurpers::check_message(scene, model, findings, (node, peer), bytes);
                    self.leavers.check_sender(scene, model, findings, node);
                }
            }
            Effect::Net(NetCommand::PeerPolicy { peer, policy }) => {
                // A wrong admission shows here first, before the ledger is compared with the model.
                let is_due = |key, tier| tier == Tier::Discovered || self.declared.was_ever_trusted(key);
                let ledger = scene.machines[node].ledger();
                if let Some(why) = ledger.and_then(|ledger| self.admission.wrongly_admitted(ledger, is_due)) {
                    findings.violate("admitted-by-token", Some(node), why);
                }
                self.declared.check_peer_policy(findings, node, *peer, *policy)
            }
            Effect::Reply { id, .. } => {
                self.pace.check(scene, model, findings, Step::Answer(*id));
            }
            Effect::Access { host, access } => {
                self.declared.check_access(model, findings, node, *host, access);
                check_routes(scene, findings, node, access);
            }
            Effect::Runtime { command, .. } => match command {
                RuntimeCommand::Start(launch) => isolation::check_start(scene, findings, node, launch),
                RuntimeCommand::Reconfigure(launch) => {
                    isolation::check_reconfigure(scene, findings, node, launch)
                }
                RuntimeCommand::Renew { fence, lease } => {
                    check_renewal(scene, model, findings, node, *fence, *lease)
                }
                RuntimeCommand::Release { fence } | RuntimeCommand::Forget { fence, .. } => {
                    check_release(scene, findings, node, *fence)
                }
                RuntimeCommand::Stop { run, grace } => {
                    self.supervision.check_stop(scene, model, findings, node, (run.fence, *grace));
                    self.pace.check(scene, model, findings, Step::Stop(run.fence));
                }
                _ => {}
            },
            _ => {}
        }
    }

    /// The operator is about to make a call.
    pub fn note_call(&mut self, scene: &Scene, id: CallId, request: &Request) {
        self.effects.note_call(scene, id, request);
        self.pace.note_call(scene, &self.model, id, request);
        self.queue.claims.note_call(id, request);
        if *request == Request::Timing {
            self.calls.begin_read(id);
        } else if let Request::Resolve { workload } = request {
            self.declared.note_resolve(workload.clone());
        }
    }

    /// A runtime has been told to start something that is not running. Returns the volumes that it writes to.
    pub fn check_start(
        &mut self,
        scene: &Scene,
        findings: &mut Findings,
        node: Node,
        fence: Fence,
        secrets: &Secrets,
        volumes: &[VolumeAssignment],
    ) -> Vec<VolumeId> {
        if !self.is_restored() {
            self.queue.claims.note_start(fence, scene.machines[node].life());
            self.secrets.check_secrets(scene, &self.model, findings, node, fence, secrets);
            check_artifacts(scene, &self.model, &self.queue, findings, node, fence);
            self.gates.check_start(scene, findings, node, fence);
            check_launch(scene, &mut self.model, findings, node, fence);
            self.supervision.check_start(scene, &self.model, findings, node, fence);
            self.pace.check_start(scene, &self.model, findings, node, fence);
        }
        self.volumes.check_writer(scene, &self.model, findings, node, fence, volumes)
    }

    /// An instance has begun to execute.
    pub fn check_running(&mut self, scene: &Scene, findings: &mut Findings, node: Node, fence: Fence) {
        self.check_rollouts(scene, findings);
        self.owners.check_running(scene, &self.model, findings, node, fence);
    }

    /// A run has ended, or its keeper has begun to end it.
    pub fn check_stopped(&mut self, scene: &Scene, findings: &mut Findings, node: Node, fence: Fence) {
        self.check_rollouts(scene, findings);
        supervision::check_end(scene, &self.model, findings, node, fence);
        self.pace.note_run(scene, &self.model, node, fence);
    }

    /// An instance has begun, been told to stop, or ended.
    pub fn check_rollouts(&self, scene: &Scene, findings: &mut Findings) {
        if !self.is_restored() {
            self.rollouts.check_rollouts(scene, &self.model, findings);
        }
    }

    pub fn liveness<'a>(&'a self, scene: &'a Scene<'a>) -> Liveness<'a> {
        let Self { model, queue, secrets, volumes, renewals, .. } = self;
        Liveness { scene, model, queue, secrets, volumes, renewals }
    }

    /// A write to the node's store has become durable. Loading a ledger is slow, so only some are looked at.
    pub fn check_store(&mut self, scene: &Scene, findings: &mut Findings, node: Node) {
        let machine = &scene.machines[node];
        if scene.log.leader() != Some(node) || machine.disk.records().len() > SMALL_STORE {
            return;
        }
        self.leaders_writes += 1;
        if self.leaders_writes.is_multiple_of(8)
            && let Some(why) = scene.leader_ledger().and_then(|ledger| drift(scene, node, ledger))
        {
            findings.violate("ledgers-are-their-rows", Some(node), why);
        }
    }

    /// Compares a controller that has applied the whole log with the model. `waiting` is the number of
    /// calls that have yet to be answered, and `thorough` adds the checks that are too slow for every entry.
    pub fn check_ledger(
        &mut self,
        scene: &Scene,
        findings: &mut Findings,
        node: Node,
        waiting: usize,
        thorough: bool,
    ) {
        let Some(ledger) = scene.machines[node].ledger() else { return };
        self.queue.claims.note_applied(ledger.cluster.version);
        self.volumes.snapshots().note_ledger(ledger);
        if self.is_restored() || !scene.is_whole(ledger) || !(thorough || scene.machines.len() <= SMALL) {
            return;
        }
        self.state.check_ledger(scene, findings, node, ledger, thorough);
        let model = &self.model;
        let admitted = self.admission.wrongly_admitted(ledger, |key, tier| tier <= model.trust.tier(key));
        let found = (admitted
            .or_else(|| self.admission.differs(ledger))
            .map(|why| ("admitted-by-token", why)))
        .or_else(|| self.operators.void_effect(ledger).map(|why| ("access-ends", why)))
        .or_else(|| differing_trust(ledger, model).map(|why| ("tiers-are-the-operators", why)))
        .or_else(|| missing_change(ledger, model, thorough).map(|why| ("acknowledged-changes-survive", why)))
        .or_else(|| {
            thorough
                .then(|| locked_out(scene, node, ledger))?
                .map(|why| ("controllers-hold-the-data-key", why))
        })
        .or_else(|| {
            self.secrets.unreadable_secret(scene, node, ledger).map(|why| ("secrets-stay-readable", why))
        })
        .or_else(|| returned_from_retirement(model, ledger).map(|why| ("retired-never-returns", why)))
        .or_else(|| self.queue.differing_jobs(ledger))
        .or_else(|| self.cutovers.left_behind(model, ledger).map(|why| ("cutovers-arrive", why)))
        .or_else(|| self.calls.repeated_effect(ledger).map(|why| ("calls-take-effect-once", why)))
        .or_else(|| thorough.then(|| drift(scene, node, ledger))?.map(|why| ("ledgers-are-their-rows", why)))
        .or_else(|| excess(scene, node, ledger, waiting, thorough).map(|why| ("state-is-bounded", why)));
        if thorough && ledger.audit.keys().next() > Some(&1) {
            findings.hit(Sign::AuditPruned);
        }
        if let Some((invariant, why)) = found {
            findings.violate(invariant, Some(node), why);
        }
    }
}
