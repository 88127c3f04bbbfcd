//! The invariants. They watch what the simulated ports really do, and share no decision with the kernel.
//!
//! The world calls them at four points: an entry is committed, a controller has applied one, a runtime
//! is told to start something, and something begins or ceases to run. [`liveness`] ends a run.

mod access;
mod admission;
mod calls;
mod calm;
mod jobs;
mod ledger;
mod liveness;
mod model;
mod placement;
mod queue;
mod retirement;
mod rollout;
mod running;
mod seats;
mod secrets;
mod versions;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use moorline_kernel::base::{Name, NodeId};
use moorline_kernel::model::Fence;
use serde::Serialize;

use self::model::Model;
pub(crate) use self::secrets::secret_value;

/// An invariant that broke.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Violation {
    /// Its name, such as `one-exclusive-owner`.
    pub invariant: String,
    /// When, in virtual time.
    #[serde(skip)]
    pub at: Duration,
    /// The node concerned, if there is one.
    pub node: Option<String>,
    /// What was seen.
    pub message: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node = self.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        write!(f, "`{}` broke at {:.3}s{node}: {}", self.invariant, self.at.as_secs_f64(), self.message)
    }
}

impl std::error::Error for Violation {}

#[derive(Default)]
pub(crate) struct Checkers {
    pub calls: calls::Calls,
    pub model: Model,
    pub machines: Vec<MachineNotes>,
    /// The keys that have been on two machines.
    pub cloned: BTreeSet<NodeId>,
    /// When the network, the log or the set of leaders was last disturbed.
    network_troubled_at: Duration,
    leader_troubled_at: Duration,
    /// The newest owner that each exclusive replica has had, and its machine.
    owners: BTreeMap<(Name, u32), (Fence, usize)>,
    rollouts: BTreeMap<Name, rollout::Limits>,
}

#[derive(Default)]
pub(crate) struct MachineNotes {
    /// It has lost its records, and cannot be expected to remember what it was told.
    pub wiped: bool,
    troubled_at: Duration,
}

impl Checkers {
    pub fn add_machine(&mut self) {
        self.machines.push(MachineNotes::default());
    }
}

#[cfg(test)]
mod tests;
