use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::words::words;
use crate::base::{ClusterId, Error, NodeId};
use crate::model::{Blob, Row, Version};

/// One of the cluster's controllers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ControllerInfo {
    /// Its key.
    pub id: NodeId,
    /// Its name.
    pub name: String,
    /// Whether it leads.
    pub leader: bool,
    /// Whether it votes.
    pub state: ControllerState,
    /// Where hosts and other controllers dial it.
    pub addr: Option<String>,
    /// Whether the controller that answered has just heard from it.
    pub reachable: bool,
    /// What needs the operator, if anything.
    pub problem: Option<Error>,
}

words! {
    /// Whether a controller votes.
    ControllerState {
        /// It is catching up with the ledger.
        Joining = "joining",
        /// It counts towards the quorum.
        Voting = "voting",
        /// It is being removed.
        Leaving = "leaving",
    }
}

/// What a backup holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BackupInfo {
    /// The cluster's id, in hex.
    pub cluster: String,
    /// The controller that signed it, whose key a restored node has.
    pub controller: NodeId,
    /// The public half of the key that restoring takes.
    pub recovery_key: NodeId,
    /// When it was made, in milliseconds since 1970.
    pub time_ms: u64,
    /// How often the cluster had been recovered.
    pub epoch: u32,
    /// The last entry of the log that it includes.
    pub entry: u64,
    /// The number of nodes in it.
    pub nodes: usize,
    /// The number of workloads in it.
    pub workloads: usize,
    /// The number of packages, large inputs and large results in it.
    pub blobs: u64,
    /// The number of those that its ledger names, and that it lacks.
    pub missing: u64,
}

/// The ledger that a backup is made of. It is stored in the backup, and so is frozen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupSummary {
    pub cluster: ClusterId,
    pub time_ms: u64,
    pub version: Version,
    pub nodes: usize,
    pub workloads: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupPage {
    /// On the first page: the ledger, and the blobs that it needs.
    pub opening: Option<(BackupSummary, Vec<Blob>)>,
    pub rows: Vec<Row>,
    /// How to ask for the rest.
    pub more: Option<u64>,
}

/// A state directory that is ready to start as its cluster's only controller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Recovered {
    /// The controller's key.
    pub id: NodeId,
    /// The new recovery epoch.
    pub epoch: u32,
    /// What has been lost, for the operator to read.
    pub warning: String,
    /// The packages, inputs and results that the ledger names, and that this node does not have. The list is cut short after 100.
    pub missing: Vec<String>,
}
