//! Invariants about volumes: one writer, one writable copy, and no write ever lost.

use std::collections::{BTreeMap, BTreeSet};

use moorline::CutoverState;
use moorline_kernel::base::Name;
use moorline_kernel::ledger::{CutoverCommand, Ledger, Stage as VolumeStage, VolumeCommand};
use moorline_kernel::model::{Fence, Part, Template, VolumeAssignment, VolumeId};

use crate::coverage::Sign;
use crate::world::{Machine, Node, Stage, World};

#[derive(Default)]
pub(crate) struct Volumes {
    /// What the last run left in each.
    latest: BTreeMap<VolumeId, u64>,
    /// The operator has asked for these to be deleted.
    forfeited: BTreeSet<Name>,
    /// The grants for each one's present move.
    grants: BTreeMap<Name, u32>,
}

impl World {
    pub(super) fn check_volume_command(&mut self, command: VolumeCommand) {
        let volumes = &mut self.checkers.model.volumes;
        match command {
            VolumeCommand::Delete(name) => drop(volumes.forfeited.insert(name)),
            VolumeCommand::Move { names, .. } => {
                names.iter().for_each(|name| _ = volumes.grants.remove(name))
            }
            VolumeCommand::Grant { name, .. } => *volumes.grants.entry(name).or_default() += 1,
            VolumeCommand::Consume { name, .. } => {
                let again = volumes.grants.remove(&name) > Some(1);
                self.coverage.hit(if again { Sign::VolumeMovedAtLast } else { Sign::VolumeMoved });
            }
            VolumeCommand::Reclaim { .. } => self.coverage.hit(Sign::VolumeReclaimed),
            VolumeCommand::Create { .. } | VolumeCommand::Done { .. } => {}
        }
    }

    /// Evidence is signed by the hosts that it is said to be from, for the challenge that it is said to answer.
    pub(super) fn check_cutover(&mut self, command: CutoverCommand) {
        let CutoverCommand::Advance { from, challenge, evidence } = command else { return };
        let cluster = self.checkers.model.admission.cluster;
        if evidence
            .iter()
            .any(|(node, signed)| signed.open(*node, cluster).is_none_or(|said| said.challenge != challenge))
        {
            self.violate(
                "cutovers-rest-on-evidence",
                None,
                "a step rests on evidence for another challenge".into(),
            );
        }
        if from == CutoverState::Draining {
            self.coverage.hit(Sign::CutoverDone);
        }
    }

    /// A revoked machine is beyond the cluster's reach, and a copied disk has its own copy of everything.
    fn answers_for_volumes(&self, machine: &Machine) -> bool {
        !self.checkers.model.is_revoked(machine.id) && !self.checkers.cloned.contains(&machine.id)
    }

    pub fn holds_latest(&self, machine: &Machine, id: VolumeId) -> bool {
        let latest = self.checkers.model.volumes.latest.get(&id).copied().unwrap_or(0);
        machine.runtime.shelf.copies.get(&id) == Some(&latest) && self.answers_for_volumes(machine)
    }

    pub fn check_duty(&mut self, node: Node, duty: &VolumeAssignment) {
        let is_writable = |(other, machine): &(Node, &Machine)| {
            let last = machine.runtime.shelf.duties.get(&duty.id).map(|(last, ..)| &last.part);
            *other != node
                && last == Some(&Part::Write)
                && machine.runtime.shelf.copies.contains_key(&duty.id)
                && self.answers_for_volumes(machine)
        };
        let written = self.machines[node].runtime.instances.values().any(|instance| {
            !matches!(instance.stage, Stage::Ended(_)) && instance.volumes.contains(&duty.id)
        });
        let why = match duty.part {
            Part::Write if let Some((_, other)) = self.machines.iter().enumerate().find(is_writable) => {
                format!("is writable here and on {}", other.name)
            }
            Part::Lend(_) | Part::Receive { .. } | Part::Delete if written => {
                "is copied or deleted under its writer".into()
            }
            _ => return,
        };
        if self.answers_for_volumes(&self.machines[node]) {
            self.violate("one-writer-per-volume", Some(node), format!("`{}` {why}", duty.name));
        }
    }

    /// A runtime has been told to start something, which at once writes to these.
    pub fn check_writer(&mut self, node: Node, fence: Fence, duties: &[VolumeAssignment]) {
        let machine = &self.machines[node];
        if machine.runtime.instances[&fence].assignment.template.volumes.len() != duties.len() {
            return self.violate(
                "volumes-keep-their-data",
                Some(node),
                format!("instance {fence} was started without its volumes"),
            );
        }
        for duty in duties.iter().filter(|_| !self.checkers.model.is_revoked(machine.id)).collect::<Vec<_>>()
        {
            let rival =
                self.machines.iter().filter(|machine| self.answers_for_volumes(machine)).find(|machine| {
                    let mut others =
                        machine.runtime.instances.values().filter(|other| other.run.fence != fence);
                    others.any(|other| {
                        !matches!(other.stage, Stage::Ended(_)) && other.volumes.contains(&duty.id)
                    })
                });
            if let Some(rival) = rival {
                let message = format!(
                    "instance {fence} was given `{}`, which another on {} has",
                    duty.name, rival.name
                );
                return self.violate("one-writer-per-volume", Some(node), message);
            }
            let cloned = self.checkers.cloned.contains(&self.machines[node].id);
            let latest = self.checkers.model.volumes.latest.entry(duty.id).or_default();
            match self.machines[node].runtime.shelf.copies.get_mut(&duty.id) {
                Some(content) if content == latest => (*content, *latest) = (*latest + 1, *latest + 1),
                _ if cloned => {}
                found => {
                    let message = format!(
                        "instance {fence} was given `{}` with {found:?} of its {latest} writes",
                        duty.name
                    );
                    return self.violate("volumes-keep-their-data", Some(node), message);
                }
            }
        }
    }

    /// A whole copy has been deleted, or is being overwritten.
    pub fn check_loss(&mut self, node: Node, duty: &VolumeAssignment, content: u64) {
        let volumes = &self.checkers.model.volumes;
        let is_latest = volumes.latest.get(&duty.id) == Some(&content);
        let elsewhere =
            self.machines.iter().any(|machine| machine.runtime.shelf.copies.get(&duty.id) == Some(&content));
        // A disk may have been lost with the other copy on it.
        let excused =
            volumes.forfeited.contains(&duty.name) || self.checkers.machines.iter().any(|notes| notes.wiped);
        if is_latest && !elsewhere && !excused {
            self.violate(
                "volumes-keep-their-data",
                Some(node),
                format!("the last copy of `{}` was destroyed", duty.name),
            );
        }
    }

    /// Whether the workload's volumes let it run there.
    pub(super) fn volumes_allow(&self, machine: &Machine, name: &Name, template: &Template) -> bool {
        let Some(ledger) = self.log.leader.and_then(|leader| self.machines[leader].kernel()?.ledger()) else {
            return false;
        };
        template.volumes.iter().filter_map(|volume| ledger.volumes.get(volume)).all(|row| {
            let mut instances = machine.runtime.instances.values();
            (row.home, &row.stage) == (machine.id, &VolumeStage::Ready)
                && !instances
                    .any(|other| other.volumes.contains(&row.id) && other.assignment.workload != *name)
        })
    }

    /// Whether one of the volumes may have been made on a clone, which is gone.
    pub(super) fn lacks_volume(&self, ledger: &Ledger, template: &Template) -> bool {
        template
            .volumes
            .iter()
            .filter_map(|volume| ledger.volumes.get(volume))
            .any(|row| self.checkers.cloned.contains(&row.home))
    }

    /// Once all of a volume's hosts are mended, whatever was asked for it is done.
    pub(super) fn unsettled_volumes(&self, ledger: &Ledger, core: &[&Machine]) -> Result<(), String> {
        for (name, row) in ledger.volumes.iter() {
            let sound =
                |host| core.iter().any(|machine| machine.id == host && self.answers_for_volumes(machine));
            let at_rest = matches!(row.stage, VolumeStage::Ready | VolumeStage::Quarantined(_))
                && row.leftovers.is_empty();
            let has_it = core
                .iter()
                .any(|machine| machine.id == row.home && machine.runtime.shelf.copies.contains_key(&row.id));
            // A host that is not trusted gets no relay.
            let stranded = row.target().is_some()
                && (!has_it || self.checkers.model.tier(row.home) == moorline::Tier::Discovered);
            if !at_rest && !stranded && row.hosts().all(sound) {
                return Err(format!(
                    "the volume `{name}` is still {:?}, with old copies on {:?}",
                    row.stage, row.leftovers
                ));
            }
        }
        Ok(())
    }
}
