use serde::{Deserialize, Serialize};

use super::Role;
use crate::base::{Error, NodeId};
use crate::model::IsolationInfo;

/// What a node knows of itself, with no leader's help.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LocalInfo {
    /// Its key.
    pub id: NodeId,
    /// What it is now.
    pub role: Role,
    /// Its version of Moorline.
    pub version: String,
    /// Where it listens, without loopback unless that is all.
    pub listening: Vec<String>,
    /// The controllers that it obeys or sits with.
    pub controllers: Vec<ControllerLink>,
    /// The leader, if it is that or its host has a session with it.
    pub leader: Option<NodeId>,
    /// How many instances it holds.
    pub instances: u32,
    /// How many claims on jobs it holds.
    pub jobs: u32,
    /// Bytes free where its state directory is, once that has been measured.
    pub disk_free: Option<u64>,
    /// Whether its disk is full, refuses writes, or hangs.
    pub disk_failing: bool,
    /// Messages that it has refused as malformed, forged or stale, since it started.
    pub refused_messages: u64,
    /// How it confines processes, if it runs any.
    #[serde(default)]
    pub isolation: Option<IsolationInfo>,
    /// What a member waits for, until it is in a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forming: Option<String>,
}

/// How one node stands with one of its controllers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ControllerLink {
    /// The controller's key.
    pub id: NodeId,
    /// Where it is dialled.
    pub addr: Option<String>,
    /// Whether they are connected, or are the same node.
    pub connected: bool,
    /// Why they cannot work together, if they cannot.
    pub problem: Option<Error>,
}
