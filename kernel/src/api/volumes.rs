use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::words::words;
use crate::base::{Name, NodeId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum VolumeRequest {
    List { only: Option<Name> },
    Create { name: Name, node: String, path: Option<String> },
    Move { names: Vec<Name>, to: String },
    Delete(Name),
    Reclaim { name: Name, node: String },
}

/// A named directory with one writer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VolumeInfo {
    /// Its name.
    pub name: String,
    /// Where it stands.
    pub state: VolumeState,
    /// The host whose copy counts.
    pub node: NodeId,
    /// That host's name.
    pub node_name: String,
    /// Its directory: an absolute path if it was adopted, and otherwise one inside the host's state directory.
    pub path: String,
    /// Rises with each step of its life.
    pub fence: u64,
    /// The workload whose instance has it.
    pub writer: Option<String>,
    /// The host that it is moving to.
    pub moving_to: Option<NodeId>,
    /// While it is copied: the bytes that the target has.
    pub bytes_copied: Option<u64>,
    /// While it is copied: the bytes in all its files.
    pub bytes: Option<u64>,
    /// Hosts that have yet to delete an old copy.
    pub leftovers: Vec<NodeId>,
    /// What it waits for.
    pub reason: Option<String>,
    /// Why a host's last try failed. It goes on trying.
    pub problem: Option<String>,
}

words! {
    /// Where a volume stands.
    VolumeState {
        /// Its host has yet to make, or to find, its directory.
        Creating = "creating",
        /// One instance may write to it.
        Ready = "ready",
        /// It is to move. Its writer is being stopped, and its files listed.
        Freezing = "freezing",
        /// Its files are on their way.
        Copying = "copying",
        /// It is neither used nor deleted until the operator decides.
        Quarantined = "quarantined",
        /// Its hosts have yet to delete it.
        Deleting = "deleting",
    }
}
