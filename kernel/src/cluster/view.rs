//! The part of the ledger that every feature may read.

use super::controllers::Controllers;
use super::header::ClusterRow;
use super::nodes::Nodes;
use super::vault::Vault;
use crate::base::NodeId;
use crate::io::Io;
use crate::model::{Chain, Version};
use crate::wire::ToHost;

#[derive(Clone, Copy)]
pub(crate) struct ClusterView<'a> {
    pub cluster: &'a ClusterRow,
    pub nodes: &'a Nodes,
    pub controllers: &'a Controllers,
    pub vault: &'a Vault,
}

impl ClusterView<'_> {
    /// The memberships that a node which knows `known` has missed.
    pub fn chain_after(self, known: Version) -> Chain {
        Chain::after(self.cluster.id, self.controllers.chain(), known)
    }

    /// Tells a node that knows the membership `known` of those that it has missed.
    pub fn send_chain(self, io: &mut Io, to: NodeId, known: Version) {
        if known < self.controllers.membership.version {
            io.tell_host(to, ToHost::Chain(self.chain_after(known)));
        }
    }
}
