//! A snapshot that the operator was told of is deleted only when that was asked for, or newer ones replace it. One that was
//! asked for is taken, and the ledger lists what the disks have.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline_kernel::base::Name;
use moorline_kernel::ledger::{Ledger, SnapshotCommand, SnapshotStage};
use moorline_kernel::limits;
use moorline_kernel::model::{SnapshotId, VolumeId};

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::features::volumes::mended::Mended;
use crate::ports::scene::Scene;

/// By how much a scheduled snapshot may be late, in a cluster at rest.
const LATE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct SnapshotsModel {
    /// Every one that has been whole on a disk.
    stored: BTreeSet<SnapshotId>,
    /// Those that a ledger has shown as ready.
    promised: BTreeSet<SnapshotId>,
    /// When the operator has let each of these be deleted.
    forfeited: BTreeMap<SnapshotId, Duration>,
    /// The fewest that each volume was ever to keep.
    fewest: BTreeMap<Name, u32>,
    /// The last schedule of each volume that the operator has surely given one.
    schedules: BTreeMap<(Name, VolumeId), Schedule>,
}

struct Schedule {
    every: Option<Duration>,
    keep: u32,
    /// When a snapshot was last stored under it.
    stored_at: Option<Duration>,
}

impl SnapshotsModel {
    pub fn check_command(&mut self, scene: &Scene, findings: &mut Findings, command: SnapshotCommand) {
        match command {
            SnapshotCommand::Remove(id) => _ = self.forfeited.insert(id, Duration::ZERO),
            SnapshotCommand::Schedule { name, keep, every } => {
                self.schedules.retain(|(other, _), _| *other != name);
                if let Some(row) = scene.whole_ledger().and_then(|ledger| ledger.volumes.get(&name)) {
                    self.schedules.insert((name.clone(), row.id), Schedule { every, keep, stored_at: None });
                }
                let fewest = self.fewest.entry(name).or_insert(limits::SNAPSHOTS_KEPT);
                *fewest = keep.min(*fewest);
            }
            SnapshotCommand::Stored { id, .. } => {
                findings.hit(Sign::SnapshotTaken);
                if let Some(schedule) = self.schedules.get_mut(&(id.name, id.lineage)) {
                    schedule.stored_at = Some(scene.now);
                }
            }
            SnapshotCommand::Abandon { .. } => findings.hit(Sign::SnapshotAbandoned),
            SnapshotCommand::Take { .. } | SnapshotCommand::Route(..) | SnapshotCommand::Discarded(_) => {}
        }
    }

    /// All that has this name may be deleted from this time on.
    pub fn forfeit(&mut self, name: &Name, at: Duration) {
        for id in self.stored.iter().filter(|id| id.name == *name) {
            self.forfeited.entry(id.clone()).and_modify(|sooner| *sooner = at.min(*sooner)).or_insert(at);
        }
    }

    pub fn note_stored(&mut self, id: SnapshotId) {
        self.stored.insert(id);
    }

    pub fn note_ledger(&mut self, ledger: &Ledger) {
        for (id, _) in ledger.volumes.snapshots().iter().filter(|(_, row)| row.counts()) {
            if !self.promised.contains(id) {
                self.promised.insert(id.clone());
            }
        }
    }

    pub fn unsettled(&self, now: Duration, mended: &Mended) -> Result<(), String> {
        let ledger = mended.ledger;
        let rows = ledger.volumes.snapshots();
        for (id, row) in rows.iter() {
            let Some(host) = mended.trusted(row.host) else { continue };
            let state = match &row.stage {
                SnapshotStage::Taking { .. } if mended.at_hand(&id.name).is_some() => "still being taken",
                SnapshotStage::Deleting => "still being deleted",
                SnapshotStage::Kept | SnapshotStage::Found
                    if !host.volumes.holdings().snapshots.contains_key(id) =>
                {
                    "listed, and not there"
                }
                _ => continue,
            };
            return Err(format!("snapshot {} of `{}` on {} is {state}", id.number, id.name, host.name()));
        }
        for host in mended.core.iter().filter_map(|machine| mended.trusted(machine.id())) {
            if let Some(id) = host.volumes.holdings().snapshots.keys().find(|id| !rows.contains_key(*id)) {
                return Err(format!("{} has a snapshot of `{}` that is not listed", host.name(), id.name));
            }
        }
        for ((name, id), schedule) in &self.schedules {
            // A recovery may have lost the schedule.
            if ledger.volumes.get(name).is_none_or(|row| row.id != *id) || ledger.cluster.version.epoch > 0 {
                continue;
            }
            let kept = rows.kept(name, *id).count();
            let is_late = |every| schedule.stored_at.is_none_or(|at| at + every + LATE < now) || kept == 0;
            if schedule.stored_at.is_some() && kept > schedule.keep as usize {
                return Err(format!("`{name}` has {kept} snapshots, and is to keep {}", schedule.keep));
            } else if schedule.every.is_some_and(is_late)
                && ledger.volumes[name].lineage() == *id
                && let Some(host) = mended.other_keeper(name)
            {
                return Err(format!("a snapshot of `{name}` is overdue, and {} could keep it", host.name()));
            }
        }
        Ok(())
    }

    pub fn check_discard(&self, findings: &mut Findings, node: Node, id: &SnapshotId) {
        if !self.promised.contains(id) || self.forfeited.get(id).is_some_and(|at| *at <= findings.now()) {
            return;
        }
        let is_newer = |other: &&SnapshotId| other.lineage == id.lineage && other.number > id.number;
        let newer = self.stored.iter().filter(is_newer).count();
        if newer >= *self.fewest.get(&id.name).unwrap_or(&limits::SNAPSHOTS_KEPT) as usize {
            return findings.hit(Sign::SnapshotReplaced);
        }
        let message = format!("snapshot {} of `{}` was deleted, with {newer} newer ones", id.number, id.name);
        findings.violate("snapshots-are-kept", Some(node), message);
    }
}
