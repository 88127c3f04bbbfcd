//! The types that openraft is instantiated with.

use std::fmt;
use std::io::Cursor;

use moorline_kernel::base::NodeId;
use openraft::EmptyNode;
use serde::{Deserialize, Serialize};

use super::runtime::Quiet;

openraft::declare_raft_types!(pub(super) Types: D = Vec<u8>, R = (), NodeId = Voter, Node = EmptyNode, AsyncRuntime = Quiet);

/// A controller's public key. The log stores and sends it, so it is a part of the format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Voter(pub [u8; 32]);

impl Voter {
    pub fn id(self) -> Option<NodeId> {
        NodeId::from_bytes(self.0).ok()
    }
}

impl From<NodeId> for Voter {
    fn from(id: NodeId) -> Self {
        Self(*id.as_bytes())
    }
}

impl fmt::Display for Voter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(&self.0[..8]))
    }
}
