//! The reference model that the features' checkers share: what the operator has asked for, and what has
//! been done to the machines.
//!
//! It is written from the manual, scans where the kernel has indexes, and calls none of the kernel's logic.

pub(crate) mod calm;
pub(crate) mod damage;
pub(crate) mod members;
pub(crate) mod placements;
pub(crate) mod sequence;
pub(crate) mod trust;
pub(crate) mod workloads;

use std::collections::BTreeSet;

use moorline::NodeId;
use moorline_kernel::base::Name;

use crate::model::calm::Calm;
use crate::model::damage::Damage;
use crate::model::members::Membership;
use crate::model::placements::Placements;
use crate::model::sequence::Sequence;
use crate::model::trust::Trust;
use crate::model::workloads::Workloads;

#[derive(Default)]
pub(crate) struct Model {
    pub sequence: Sequence,
    pub trust: Trust,
    pub members: Membership,
    pub workloads: Workloads,
    pub placements: Placements,
    pub calm: Calm,
    pub damage: Damage,
}

impl Model {
    /// The workloads that had an instance on the host before this entry of the log, which is planned against that.
    pub fn neighbours(&self, node: NodeId, entry: u64) -> BTreeSet<Name> {
        // Only `together_with` needs them, and a large cluster could not afford the scan.
        if !self.workloads.has_followers() {
            return BTreeSet::new();
        }
        let beside = self
            .placements
            .all()
            .values()
            .filter(|other| other.node == node && other.ended_in.is_none_or(|at| at == entry));
        beside.map(|other| other.replica.0.clone()).collect()
    }

    /// The cluster has been recovered from the copy of one controller, which is now the only one.
    pub fn recover(&mut self, survivor: NodeId) {
        for (other, addr) in self.members.keep_only(survivor) {
            self.trust.unprotect(other, addr);
        }
        self.placements.recover();
    }
}
