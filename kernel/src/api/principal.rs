//! Who asks, and what a request needs of them.

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::{Error, ErrorCode, NodeId, clip};
use crate::model::Fence;

/// Who makes a request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Principal {
    /// As the audit log will have it.
    #[n(0)]
    pub name: String,
    #[n(1)]
    pub permission: Permission,
    /// Absent for an operator.
    #[n(2)]
    pub origin: Option<Remote>,
    /// The key of a remote operator. The ledger has its name and its role, in place of those above.
    #[n(3)]
    pub operator: Option<NodeId>,
}

/// A caller on another machine than the controller's, or one that is running work. The leader looks up what it may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Remote {
    /// The key at the far end of its connection.
    #[n(0)]
    pub machine: NodeId,
    /// That of the instance or the claim. Without one, it is the node's own application.
    #[n(1)]
    pub fence: Option<Fence>,
}

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Permission {
    /// To see the cluster's state, and no credential.
    #[n(0)]
    View,
    /// To run, change and stop work.
    #[n(1)]
    Operate,
    /// To decide whom the cluster trusts, and to hold its credentials.
    #[n(2)]
    Administer,
}

/// What a request takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Needs {
    pub permission: Permission,
    /// It changes something, and so needs a quorum and a receipt.
    pub writes: bool,
}

impl Principal {
    /// The application that links Moorline, and whoever may open the admin socket.
    pub fn administrator(name: impl Into<String>) -> Self {
        Self { name: name.into(), permission: Permission::Administer, origin: None, operator: None }
    }

    pub fn operator(key: NodeId) -> Self {
        Self { operator: Some(key), ..Self::administrator(key.to_string()) }
    }

    pub fn remote(origin: Remote) -> Self {
        let name = match origin.fence {
            Some(fence) => format!("instance {fence}"),
            None => format!("application on {}", origin.machine),
        };
        Self { name, permission: Permission::Operate, origin: Some(origin), operator: None }
    }

    pub fn check(&self, needs: Needs) -> Result<(), Error> {
        if self.permission < needs.permission {
            let is_a_member = self.origin.is_some_and(|origin| origin.fence.is_none());
            let hint = if is_a_member { "; do it on one of the listed members" } else { "" };
            return Err(ErrorCode::Forbidden
                .with(format!("`{}` is not allowed to do that{hint}", clip(&self.name, 80))));
        }
        Ok(())
    }
}
