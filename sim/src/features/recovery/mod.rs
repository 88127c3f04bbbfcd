//! Backups, restores and recoveries.

pub(crate) mod check;
pub(crate) mod generate;

use std::collections::BTreeSet;

use moorline_kernel::base::NodeId;
use moorline_kernel::model::Blob;
use moorline_kernel::port::Records;

use crate::base::Node;

/// What one controller held, a while ago.
pub(crate) struct Backup {
    pub node: Node,
    pub key: NodeId,
    pub records: Records,
    pub blobs: BTreeSet<Blob>,
}
