//! Every placement of an instance, or claim of a job, that the log has held.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline_kernel::base::{Name, NodeId};
use moorline_kernel::model::Fence;

use crate::model::trust::KnownNode;

#[derive(Default)]
pub(crate) struct Placements {
    placements: BTreeMap<Fence, Placement>,
    hosted: BTreeSet<(NodeId, Name)>,
    changed_at: Duration,
    /// Each volume that a restore or an import has replaced, with the last fence that had been given by then.
    replaced: BTreeMap<Name, Fence>,
}

/// How things stood when an instance was placed, and what has become of it.
pub(crate) struct Placement {
    pub node: NodeId,
    pub host: Option<KnownNode>,
    pub replica: (Name, u32),
    pub wanted: bool,
    /// The workloads that had an instance on the host.
    pub neighbours: BTreeSet<Name>,
    pub launched: bool,
    pub retracted: bool,
    pub ended: bool,
    /// It ended because its lease had run out.
    pub lapsed: bool,
    /// It ended by finishing well.
    pub succeeded: bool,
    /// The length of the log when it ended.
    pub ended_in: Option<u64>,
    /// It is from before a recovery, which ends instances without a command.
    pub recovered: bool,
}

impl Placements {
    pub fn all(&self) -> &BTreeMap<Fence, Placement> {
        &self.placements
    }

    pub fn get(&self, fence: &Fence) -> Option<&Placement> {
        self.placements.get(fence)
    }

    /// The workloads that each key has ever been given.
    pub fn hosted(&self) -> &BTreeSet<(NodeId, Name)> {
        &self.hosted
    }

    /// When a replica was last placed or told to stop.
    pub fn changed_at(&self) -> Duration {
        self.changed_at
    }

    pub fn note_change(&mut self, now: Duration) {
        self.changed_at = now;
    }

    pub fn note_hosted(&mut self, node: NodeId, workload: Name) {
        self.hosted.insert((node, workload));
    }

    /// Returns the placement that had this fence before, if any did.
    pub fn insert(&mut self, fence: Fence, placement: Placement) -> Option<Placement> {
        self.placements.insert(fence, placement)
    }

    /// Says whether it had been launched before.
    pub fn launch(&mut self, fence: Fence) -> bool {
        let placement = self.placements.get_mut(&fence).expect("only what was placed is launched");
        std::mem::replace(&mut placement.launched, true)
    }

    /// The host has been told to stop it.
    pub fn retract(&mut self, fence: Fence) -> Option<&Placement> {
        let placement = self.placements.get_mut(&fence)?;
        placement.retracted = true;
        Some(placement)
    }

    pub fn end(&mut self, fence: Fence, log_len: u64) {
        if let Some(placement) = self.placements.get_mut(&fence) {
            placement.ended = true;
            placement.ended_in = Some(log_len);
        }
    }

    pub fn note_replacement(&mut self, volume: &Name) {
        self.replaced.extend(self.placements.keys().next_back().map(|last| (volume.clone(), *last)));
    }

    pub fn was_replaced_under(&self, volume: &Name, fence: Fence) -> bool {
        self.replaced.get(volume).is_some_and(|last| fence <= *last)
    }

    pub fn succeed(&mut self, fence: Fence) {
        if let Some(placement) = self.placements.get_mut(&fence) {
            placement.succeeded = true;
        }
    }

    pub fn lapse(&mut self, fence: Fence) {
        if let Some(placement) = self.placements.get_mut(&fence) {
            placement.lapsed = true;
        }
    }

    /// Gives up the placements on a revoked host, which the ledger ends without a command. Returns how many.
    pub fn revoke(&mut self, node: NodeId) -> usize {
        let mut count = 0;
        for placement in self.placements.values_mut().filter(|p| p.node == node && !p.ended) {
            placement.retracted = true;
            placement.recovered = true;
            count += 1;
        }
        count
    }

    pub fn recover(&mut self) {
        for placement in self.placements.values_mut() {
            placement.recovered = true;
        }
    }
}
