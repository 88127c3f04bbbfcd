//! Invariants about volumes: one writer, one writable copy, and no write ever lost.

use std::collections::{BTreeMap, BTreeSet};

use moorline::CutoverState;
use moorline_kernel::base::{ClusterId, Name};
use moorline_kernel::ledger::{CutoverCommand, Ledger, Stage as VolumeStage, VolumeCommand};
use moorline_kernel::model::{Fence, Part, Template, VolumeAssignment, VolumeId};

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::machine::Machine;
use crate::machine::runtime::Stage;
use crate::model::Model;
use crate::ports::scene::Scene;

#[derive(Default)]
pub(crate) struct VolumesModel {
    /// The content that the last run left in each volume.
    latest: BTreeMap<VolumeId, u64>,
    /// The operator has asked for these to be deleted.
    forfeited: BTreeSet<Name>,
    /// How many grants each volume's present move has had.
    grants: BTreeMap<Name, u32>,
}

impl VolumesModel {
    pub fn check_volume_command(&mut self, findings: &mut Findings, command: VolumeCommand) {
        match command {
            VolumeCommand::Delete(name) => {
                self.forfeited.insert(name);
            }
            VolumeCommand::Move { names, .. } => {
                for name in &names {
                    self.grants.remove(name);
                }
            }
            VolumeCommand::Grant { name, .. } => *self.grants.entry(name).or_default() += 1,
            VolumeCommand::Consume { name, .. } => {
                let again = self.grants.remove(&name) > Some(1);
                findings.hit(if again { Sign::VolumeMovedAtLast } else { Sign::VolumeMoved });
            }
            VolumeCommand::Reclaim { .. } => findings.hit(Sign::VolumeReclaimed),
            VolumeCommand::Create { .. } | VolumeCommand::Done { .. } => {}
        }
    }

    pub fn holds_latest(&self, model: &Model, machine: &Machine, id: VolumeId) -> bool {
        let latest = self.latest.get(&id).copied().unwrap_or(0);
        machine.volumes.copies().get(&id) == Some(&latest) && answers_for_volumes(model, machine)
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
            let latest = self.latest.entry(assignment.id).or_default();
            match scene.machines[node].volumes.copies().get(&assignment.id) {
                Some(content) if content == latest => {
                    *latest += 1;
                    written.push(assignment.id);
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
    pub fn check_loss(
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
        let excused = self.forfeited.contains(&assignment.name) || model.damage.any_wiped();
        if is_latest && !elsewhere && !excused {
            findings.violate(
                "volumes-keep-their-data",
                Some(node),
                format!("the last copy of `{}` was destroyed", assignment.name),
            );
        }
    }
}

/// Evidence is signed by the hosts that it is said to be from, for the challenge that it is said to answer.
pub(crate) fn check_cutover(findings: &mut Findings, cluster: ClusterId, command: CutoverCommand) {
    let CutoverCommand::Advance { from, challenge, evidence } = command else { return };

    if evidence
        .iter()
        .any(|(node, signed)| signed.open(*node, cluster).is_none_or(|said| said.challenge != challenge))
    {
        findings.violate(
            "cutovers-rest-on-evidence",
            None,
            "a step rests on evidence for another challenge".into(),
        );
    }
    if from == CutoverState::Draining {
        findings.hit(Sign::CutoverDone);
    }
}

/// A revoked machine is beyond the cluster's reach, and a copied disk has its own copy of everything.
fn answers_for_volumes(model: &Model, machine: &Machine) -> bool {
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
    let why = match assignment.part {
        Part::Write if let Some((_, other)) = scene.machines.iter().enumerate().find(is_writable) => {
            format!("is writable here and on {}", other.name())
        }
        Part::Lend(_) | Part::Receive { .. } | Part::Delete if written => {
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
    template.volumes.iter().filter_map(|volume| ledger.volumes.get(volume)).all(|row| {
        let mut instances = machine.runtime.instances().values();
        (row.home, &row.stage) == (machine.id(), &VolumeStage::Ready)
            && !instances.any(|other| other.volumes.contains(&row.id) && other.assignment.workload != *name)
    })
}

/// Whether one of the volumes may have been made on a clone, which is gone.
pub(crate) fn lacks_volume(model: &Model, ledger: &Ledger, template: &Template) -> bool {
    template
        .volumes
        .iter()
        .filter_map(|volume| ledger.volumes.get(volume))
        .any(|row| model.damage.was_cloned(row.home))
}

/// Once all of a volume's hosts are mended, whatever was asked for it is done.
pub(crate) fn unsettled_volumes(model: &Model, ledger: &Ledger, core: &[&Machine]) -> Result<(), String> {
    for (name, row) in ledger.volumes.iter() {
        let sound =
            |host| core.iter().any(|machine| machine.id() == host && answers_for_volumes(model, machine));
        let at_rest =
            matches!(row.stage, VolumeStage::Ready | VolumeStage::Quarantined(_)) && row.leftovers.is_empty();
        let has_it = core
            .iter()
            .any(|machine| machine.id() == row.home && machine.volumes.copies().contains_key(&row.id));
        // A host that is not trusted gets no relay.
        let stranded =
            row.target().is_some() && (!has_it || model.trust.tier(row.home) == moorline::Tier::Discovered);
        if !at_rest && !stranded && row.hosts().all(sound) {
            return Err(format!(
                "the volume `{name}` is still {:?}, with old copies on {:?}",
                row.stage, row.leftovers
            ));
        }
    }
    Ok(())
}
