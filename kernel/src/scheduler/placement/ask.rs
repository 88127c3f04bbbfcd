use std::collections::BTreeSet;
use std::sync::Arc;

use super::spread::Spread;
use crate::base::{Name, NodeId};
use crate::model::{Fence, KindId, Reservation, Template};

/// One replica's request.
#[derive(Clone, Copy)]
pub struct Ask<'a> {
    pub workload: &'a Name,
    /// Present for a job, whose name does not tell it from others.
    pub kind: Option<KindId>,
    pub template: &'a Arc<Template>,
    pub priority: i32,
    /// No other host is considered.
    pub only: Option<NodeId>,
    /// The only hosts that its secrets and its volumes allow.
    pub entitled: Option<&'a BTreeSet<NodeId>>,
    /// Where the workloads in `together_with` are, in that order.
    pub company: &'a [&'a Spread],
    /// Hosts to leave out.
    pub avoided: Option<&'a dyn Fn(NodeId) -> bool>,
    /// Where the replica is counted now, so that it is not spread away from itself.
    pub home: Option<NodeId>,
    /// Hosts that already hold the replica's files, best first.
    pub cached: &'a [NodeId],
    /// An instance to treat as gone, and its host.
    pub frees: Option<(NodeId, Fence, Reservation<'a>)>,
}

impl<'a> Ask<'a> {
    /// For a replica with no past, at the default priority.
    pub fn new(workload: &'a Name, template: &'a Arc<Template>) -> Self {
        Self {
            workload,
            kind: None,
            template,
            priority: 0,
            only: None,
            entitled: None,
            company: &[],
            avoided: None,
            home: None,
            cached: &[],
            frees: None,
        }
    }
}

impl std::fmt::Debug for Ask<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ask").field("workload", self.workload).finish_non_exhaustive()
    }
}
