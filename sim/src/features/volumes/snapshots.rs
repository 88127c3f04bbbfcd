//! A snapshot that the operator was told of is deleted only when that was asked for, or newer ones replace it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline_kernel::base::Name;
use moorline_kernel::ledger::{Ledger, SnapshotCommand};
use moorline_kernel::limits;
use moorline_kernel::model::SnapshotId;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;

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
}

impl SnapshotsModel {
    pub fn check_command(&mut self, findings: &mut Findings, command: SnapshotCommand) {
        match command {
            SnapshotCommand::Remove(id) => _ = self.forfeited.insert(id, Duration::ZERO),
            SnapshotCommand::Schedule { name, keep, .. } => {
                let fewest = self.fewest.entry(name).or_insert(limits::SNAPSHOTS_KEPT);
                *fewest = keep.min(*fewest);
            }
            SnapshotCommand::Stored { .. } => findings.hit(Sign::SnapshotTaken),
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
