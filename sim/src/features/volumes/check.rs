//! Invariants about volumes: one writer, one writable copy, and no write ever lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline::Tier;
use moorline_kernel::base::{ClusterId, Name, NodeId};
use moorline_kernel::ledger::{Fate, Ledger, SnapshotStage, VolumeCommand};
use moorline_kernel::model::{
    Fence, Header, Part, SnapshotId, Template, VolumeAssignment, VolumeId, VolumeReceipt,
};

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::features::volumes::mended::Mended;
use crate::features::volumes::snapshots::SnapshotsModel;
use crate::machine::Machine;
use crate::machine::runtime::Stage;
use crate::machine::volumes::Deed;
use crate::model::Model;
use crate::ports::scene::Scene;

/// As the fastest clock that the generator sets counts it.
const A_DAY: Duration = Duration::from_secs(24 * 3600 * 96 / 100);

#[derive(Default)]
pub(crate) struct VolumesModel {
    /// The content that the last run left in each volume.
    latest: BTreeMap<VolumeId, u64>,
    /// The content that each volume began with, unless it was made empty.
    first: BTreeMap<VolumeId, u64>,
    /// When the operator has let each of these be deleted.
    forfeited: BTreeMap<VolumeId, Duration>,

    /// The operator has asked for these back, which has happened once they have a writer.
    reclaimed: BTreeSet<VolumeId>,
    /// The grants that each volume's present move has had: the files, and the fence that each one has raised.
    grants: BTreeMap<Name, Vec<(Header, u64)>>,
    snapshots: SnapshotsModel,
}

impl VolumesModel {
    pub fn check_volume_command(
        &mut self,
        scene: &Scene,
        (model, cluster): (&Model, ClusterId),
        findings: &mut Findings,
        command: VolumeCommand,
    ) {
        match command {
            VolumeCommand::Delete(name) | VolumeCommand::Remove { name, now: true, .. } => {
                self.forfeit(scene, &name, Duration::ZERO)
            }
            VolumeCommand::Remove { name, .. }
            | VolumeCommand::Import { name, .. }
            | VolumeCommand::Restore { snapshot: SnapshotId { name, .. }, .. } => {
                self.forfeit(scene, &name, A_DAY)
            }
            VolumeCommand::TakeOn { name, copy, .. } => {
                self.forfeit(scene, &name, A_DAY);
                self.reclaimed.insert(copy);
                findings.hit(Sign::CopyTakenOn);
            }
            VolumeCommand::Move { names, .. } => {
                for name in &names {
                    self.grants.remove(name);
                }
            }
            VolumeCommand::Grant { name, fence, grant } => {
                self.grants.entry(name).or_default().push((grant.header, fence))
            }
            VolumeCommand::Consume { name, receipt } => {
                let grants = self.grants.remove(&name).unwrap_or_default();
                findings.hit(if grants.len() > 1 { Sign::VolumeMovedAtLast } else { Sign::VolumeMoved });
                // A move that is asked for again, to the same host, goes on under the grant that it had.
                let is_current = |said: VolumeReceipt| {
                    grants
                        .last()
                        .is_none_or(|(header, before)| said.header == *header && said.fence > *before)
                };
                let has_signed =
                    |machine: &Machine| receipt.open(machine.id(), cluster).is_some_and(is_current);
                if !scene.machines.iter().any(has_signed) && !model.damage.any_wiped() {
                    let message =
                        format!("`{name}` has moved on a receipt that no host has signed for its last grant");
                    findings.violate("moves-rest-on-receipts", None, message);
                }
            }
            VolumeCommand::Reclaim { .. } => findings.hit(Sign::VolumeReclaimed),
            VolumeCommand::Refuse { .. } => findings.hit(Sign::MoveRefused),
            VolumeCommand::Thaw(_) => findings.hit(Sign::MoveThawed),
            VolumeCommand::Stock { found, .. } if !found.copies.is_empty() => findings.hit(Sign::CopyFound),
            VolumeCommand::Create { .. }
            | VolumeCommand::Done { .. }
            | VolumeCommand::Route { .. }
            | VolumeCommand::Freeze(_)
            | VolumeCommand::Stock { .. } => {}
        }
    }

    /// The operator has removed what has this name, or put something in its place. It may be deleted `after` that long.
    fn forfeit(&mut self, scene: &Scene, name: &Name, after: Duration) {
        let at = scene.now + after;
        for id in scene.machines.iter().flat_map(|machine| machine.volumes.named(name)) {
            self.reclaimed.remove(&id);
            self.forfeited.entry(id).and_modify(|sooner| *sooner = at.min(*sooner)).or_insert(at);
        }
        self.snapshots.forfeit(name, at);
    }

    pub fn unsettled_snapshots(&self, now: Duration, mended: &Mended) -> Result<(), String> {
        self.snapshots.unsettled(now, mended)
    }

    pub fn snapshots(&mut self) -> &mut SnapshotsModel {
        &mut self.snapshots
    }

    fn latest(&self, id: VolumeId) -> u64 {
        self.latest.get(&id).or(self.first.get(&id)).copied().unwrap_or(0)
    }

    pub fn holds_latest(&self, model: &Model, machine: &Machine, id: VolumeId) -> bool {
        machine.volumes.copies().get(&id) == Some(&self.latest(id)) && answers_for_volumes(model, machine)
    }

    /// The volumes that something on the node writes to just now.
    pub fn note_writes(&mut self, scene: &Scene, model: &Model, node: Node) -> Vec<VolumeId> {
        let machine = &scene.machines[node];
        let now = machine.clock().mono(scene.now);
        let writers = machine
            .runtime
            .instances()
            .values()
            .filter(|instance| instance.is_live() && !instance.is_paused(now));
        let written: Vec<_> = writers
            .flat_map(|writer| writer.volumes.iter().copied())
            .filter(|id| self.holds_latest(model, machine, *id))
            .collect();
        for id in &written {
            self.latest.insert(*id, self.latest(*id) + 1);
        }
        written
    }

    /// The node's disk has done something under this assignment. `trusted` says whether the ledger knows and trusts a key.
    pub fn check_deed(
        &mut self,
        scene: &Scene,
        model: &Model,
        findings: &mut Findings,
        (node, assignment): (Node, &VolumeAssignment),
        deed: Deed,
        trusted: impl Fn(NodeId) -> bool,
    ) {
        match deed {
            Deed::Made => {
                let has_data = |machine: &&Machine| {
                    let is_wanted = |id| {
                        self.latest.contains_key(&id)
                            && !self.forfeited.contains_key(&id)
                            && self.holds_latest(model, machine, id)
                    };
                    trusted(machine.id()) && machine.volumes.named(&assignment.name).any(is_wanted)
                };
                if let Some(holder) = scene.machines.iter().find(has_data) {
                    let message =
                        format!("`{}` was made empty, and {} has its data", assignment.name, holder.name());
                    findings.violate("no-empty-volume", Some(node), message);
                }
            }
            Deed::Destroyed(content) => self.check_loss(scene, model, findings, node, assignment, content),
            Deed::Filled(content) => {
                self.first.insert(assignment.id, content);
                findings.hit(Sign::VolumeFilled);
            }
            Deed::Captured { volume, from, to } => {
                if (from, to) != (self.latest(volume), self.latest(volume))
                    && answers_for_volumes(model, &scene.machines[node])
                {
                    let message = format!(
                        "`{}` was captured from write {from} to {to}, of {}",
                        assignment.name,
                        self.latest(volume)
                    );
                    findings.violate("snapshots-are-of-one-moment", Some(node), message);
                }
            }
            Deed::Stored(id) => self.snapshots.note_stored(id),
            Deed::Discarded(id) => self.snapshots.check_discard(findings, node, &id),
            Deed::CaughtUp(_) => {}
        }
    }

    /// A runtime has been told to start something, which at once writes to these volumes.
    /// Returns those whose write counts: a stale copy on a cloned disk is left as it is.
    pub fn check_writer(
        &mut self,
        scene: &Scene,
        model: &Model,
        findings: &mut Findings,
        node: Node,
        fence: Fence,
        assignments: &[VolumeAssignment],
    ) -> Vec<VolumeId> {
        let mut written = Vec::new();
        let machine = &scene.machines[node];
        if machine.runtime.instances()[&fence].assignment.template.volumes.len() != assignments.len() {
            findings.violate(
                "volumes-keep-their-data",
                Some(node),
                format!("instance {fence} was started without its volumes"),
            );
            return written;
        }
        if model.trust.is_revoked(machine.id()) {
            return written;
        }
        for assignment in assignments {
            let rival =
                scene.machines.iter().filter(|machine| answers_for_volumes(model, machine)).find(|machine| {
                    let mut others =
                        machine.runtime.instances().values().filter(|other| other.run.fence != fence);
                    others.any(|other| {
                        !matches!(other.stage, Stage::Ended(_)) && other.volumes.contains(&assignment.id)
                    })
                });
            if let Some(rival) = rival {
                let message = format!(
                    "instance {fence} was given `{}`, which another on {} has",
                    assignment.name,
                    rival.name()
                );
                findings.violate("one-writer-per-volume", Some(node), message);
                break;
            }
            let cloned = model.damage.was_cloned(scene.machines[node].id());
            let latest = self.latest(assignment.id);
            match scene.machines[node].volumes.copies().get(&assignment.id) {
                Some(content) if *content == latest => {
                    self.latest.insert(assignment.id, latest + 1);
                    written.push(assignment.id);
                    if self.reclaimed.remove(&assignment.id) {
                        self.forfeited.remove(&assignment.id);
                    }
                }
                _ if cloned => {}
                found => {
                    let message = format!(
                        "instance {fence} was given `{}` with {found:?} of its {latest} writes",
                        assignment.name
                    );
                    findings.violate("volumes-keep-their-data", Some(node), message);
                    break;
                }
            }
        }
        written
    }

    /// A whole copy has been deleted, or is being overwritten.
    fn check_loss(
        &self,
        scene: &Scene,
        model: &Model,
        findings: &mut Findings,
        node: Node,
        assignment: &VolumeAssignment,
        content: u64,
    ) {
        let is_latest = self.latest.get(&assignment.id) == Some(&content);
        let elsewhere = scene
            .machines
            .iter()
            .any(|machine| machine.volumes.copies().get(&assignment.id) == Some(&content));
        // A disk may have been lost with the other copy on it.
        let excused =
            self.forfeited.get(&assignment.id).is_some_and(|at| *at <= scene.now) || model.damage.any_wiped();
        if is_latest && !elsewhere && !excused {
            findings.violate(
                "volumes-keep-their-data",
                Some(node),
                format!("the last copy of `{}` was destroyed", assignment.name),
            );
        }
    }
}

/// A revoked machine is beyond the cluster's reach, and a copied disk has its own copy of everything.
pub(super) fn answers_for_volumes(model: &Model, machine: &Machine) -> bool {
    !model.trust.is_revoked(machine.id()) && !model.damage.was_cloned(machine.id())
}

pub(crate) fn check_volume_assignment(
    scene: &Scene,
    model: &Model,
    findings: &mut Findings,
    node: Node,
    assignment: &VolumeAssignment,
) {
    let is_writable = |(other, machine): &(Node, &Machine)| {
        let last = machine.volumes.assignment(assignment.id).map(|last| &last.part);
        *other != node
            && last == Some(&Part::Write)
            && machine.volumes.copies().contains_key(&assignment.id)
            && answers_for_volumes(model, machine)
    };
    let written = scene.machines[node].runtime.instances().values().any(|instance| {
        !matches!(instance.stage, Stage::Ended(_)) && instance.volumes.contains(&assignment.id)
    });
    // A host that is told to write, after its disk or a part of the ledger was lost, may find that it cannot.
    let has_lost_it = (model.damage.was_wiped(node) || scene.log.epoch() > 0)
        && !scene.machines[node].volumes.copies().contains_key(&assignment.id);
    let why = match assignment.part {
        Part::Write if has_lost_it => return,
        Part::Write if let Some((_, other)) = scene.machines.iter().enumerate().find(is_writable) => {
            format!("is writable here and on {}", other.name())
        }
        Part::Lend(_) | Part::Mirror(_) | Part::Receive { .. } | Part::Delete | Part::Release if written => {
            "is copied or deleted under its writer".into()
        }
        _ => return,
    };
    if answers_for_volumes(model, &scene.machines[node]) {
        findings.violate("one-writer-per-volume", Some(node), format!("`{}` {why}", assignment.name));
    }
}

/// Whether the workload's volumes let it run there.
pub(crate) fn volumes_allow(scene: &Scene, machine: &Machine, name: &Name, template: &Template) -> bool {
    let Some(ledger) = scene.leader_ledger() else {
        return false;
    };
    template.volumes.iter().all(|volume| {
        let Some(row) = ledger.volumes.get(volume) else { return !may_exist(ledger, volume) };
        let mut instances = machine.runtime.instances().values();
        row.home == machine.id()
            && row.is_writable()
            && row
                .former_writer
                .is_none_or(|fence| ledger.instances.get(&fence).is_none_or(|writer| writer.is_ended()))
            && !instances.any(|other| other.volumes.contains(&row.id) && other.assignment.workload != *name)
    })
}

/// Whether a host has, or has yet to say whether it has, something of a volume that the ledger lacks.
fn may_exist(ledger: &Ledger, volume: &Name) -> bool {
    ledger.volumes.loose().named(volume).any(|(_, copy)| copy.fate == Fate::Unknown)
        || ledger
            .volumes
            .snapshots()
            .named(volume)
            .any(|(_, row)| row.stage == SnapshotStage::Found && row.expires.is_none())
        || ledger.nodes.values().any(|row| row.unsurveyed && row.tier >= Tier::Paired)
}

/// Whether one of the volumes may have been made on a clone, which is gone.
pub(crate) fn lacks_volume(model: &Model, ledger: &Ledger, template: &Template) -> bool {
    template
        .volumes
        .iter()
        .filter_map(|volume| ledger.volumes.get(volume))
        .any(|row| model.damage.was_cloned(row.home))
}
