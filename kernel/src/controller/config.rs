//! How a controller is set up.

use crate::base::{ClusterId, Entropy, Identity, Name, NodeId};
use crate::cluster::FirstKeys;
use crate::features::formation::Charter;
use crate::format::Level;
use crate::ledger::Founding;
use crate::model::Blob;
use crate::scheduler::placement::Hooks;

#[derive(Clone, Debug)]
pub struct ControllerConfig {
    /// The controllers of a cluster that is founded at this start. Empty if the node was started as a host.
    pub founders: Vec<Founder>,
    /// Audit records between checkpoints, in such a cluster.
    pub audit_span: u32,
    /// A longer message to another controller goes in chunks of this size.
    pub chunk_bytes: usize,
    /// A log entry holds commands up to this size, or else a single one.
    pub entry_bytes: usize,
    /// A snapshot or a backup is made in pages of this size.
    pub page_bytes: usize,
    /// [`Level::CURRENT`], unless the simulator stands it in for another release.
    pub level: Level,
    pub hooks: Hooks,
    /// Those that the store has at this start.
    pub blobs: Vec<Blob>,
}

#[derive(Clone, Debug)]
pub struct Founder {
    id: NodeId,
    opener: NodeId,
    name: Name,
}

impl Founder {
    pub fn new(identity: &Identity, name: Name) -> Self {
        Self { id: identity.id(), opener: identity.opener().id(), name }
    }
}

impl ControllerConfig {
    pub(crate) fn found_by(&mut self, charter: &Charter) {
        self.founders = charter
            .0
            .iter()
            .map(|one| Founder { id: one.id, opener: one.opener, name: one.name.clone() })
            .collect();
    }

    /// Members have `agreed` on the id of their cluster.
    pub(super) fn founding(&self, agreed: Option<ClusterId>, entropy: &mut Entropy) -> Founding {
        Founding {
            cluster: agreed.unwrap_or_else(|| ClusterId(entropy.bytes())),
            controllers: self.founders.iter().map(|founder| (founder.id, founder.name.clone())).collect(),
            audit_span: self.audit_span,
            keys: Box::new(FirstKeys::new(
                self.founders.iter().map(|founder| (founder.id, founder.opener)),
                entropy,
            )),
        }
    }
}
