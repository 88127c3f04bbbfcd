//! Whose state a fence opens.

use crate::base::{Name, NodeId};
use crate::cluster::Nodes;
use crate::features::workloads::{Instances, Workloads};
use crate::model::{Fence, Tier};

#[derive(Clone, Copy)]
pub(crate) struct Owners<'a> {
    pub nodes: &'a Nodes,
    pub workloads: &'a Workloads,
    pub instances: &'a Instances,
}

pub(super) struct Owner<'a> {
    pub workload: &'a Name,
    pub replica: u32,
    pub shards: Option<u32>,
}

impl<'a> Owners<'a> {
    /// An instance that is stopping in order still has its state, until it ends or has a successor.
    pub(super) fn of(&self, machine: NodeId, fence: Fence) -> Option<Owner<'a>> {
        let row = self.instances.get(&fence).filter(|row| !row.is_ended())?;
        let is_trusted = self.nodes[&row.node].tier > Tier::Discovered && !self.nodes.is_revoked(row.node);
        let has_successor = self
            .instances
            .replica(&row.workload, row.replica)
            .any(|(other, row)| other > fence && !row.is_ended());
        (self.nodes.machine_of(row.node) == machine && is_trusted && !has_successor).then(|| Owner {
            workload: &row.workload,
            replica: row.replica,
            shards: self.workloads.template_of(row).shards,
        })
    }
}
