//! What the leader's dials read.

use super::state::Trust;
use crate::cluster::{ClusterView, Nodes};
use crate::features::retirement::Retirements;
use crate::features::workloads::Instances;

#[derive(Clone, Copy)]
pub(crate) struct TrustView<'a> {
    pub core: ClusterView<'a>,
    pub nodes: &'a Nodes,
    pub trust: &'a Trust,
    pub instances: &'a Instances,
    pub retirements: &'a Retirements,
}
