use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Forecast;
use crate::base::NodeId;
use crate::base::words::words;
use crate::model::{Fence, Isolation};

/// What applying one workload did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Applied {
    /// The workload's name.
    pub workload: String,
    /// What changed.
    pub change: WorkloadChange,
    /// Its revision now.
    pub revision: u32,
    /// What is valid, and probably not meant.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The volumes that it names and that do not exist, so that they are made empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub new_volumes: Vec<String>,
    /// The volumes that it named before, and that no workload names now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unused_volumes: Vec<String>,
    /// In a dry run, where its replicas would go.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Forecast>,
}

words! {
    /// What applying a workload changed.
    WorkloadChange {
        /// It is new.
        Created = "created",
        /// It differs from the last one applied.
        Updated = "updated",
        /// Nothing.
        Unchanged = "unchanged",
/// Its set no longer has it, so it was unloaded.
Removed = "removed",
    }
}

/// A workload, and how near it is to what was asked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkloadInfo {
    /// Its name.
    pub name: String,
    /// Where it stands.
    pub state: WorkloadState,
    /// The revision that its instances should have.
    pub revision: u32,
    /// The replicas wanted.
    pub replicas: u32,
    /// The replicas that are ready, at any revision.
    pub ready: u32,
    /// Those of them that are ready at `revision`.
    #[serde(default)]
    pub updated: u32,
    /// Why it is not ready, for the first few replicas; or why it failed or was rolled back.
    pub reasons: Vec<String>,
    /// The level that a process names. It is `none` for one that release 1 stored.
    #[serde(default)]
    pub isolation: Option<Isolation>,
}

words! {
    /// Where a workload stands.
    WorkloadState {
        /// Replicas are starting, moving, updating or waiting for a host.
        Converging = "converging",
        /// Every replica on a host that is not offline is ready, and no rollout is under way.
        Ready = "ready",
        /// Its last update failed, and the revision before it is ready again.
        RolledBack = "rolled-back",
        /// A replica has failed, and its restart policy lets it rest.
        Failed = "failed",
        /// It was stopped or unloaded, and instances are still ending.
        Stopping = "stopping",
        /// It was stopped, and nothing of it runs on a host that is in reach.
        Stopped = "stopped",
/// Its canaries are ready, and the other replicas wait for `promote` or `rollback`.
Held = "held",
    }
}

/// One of a workload's latest revisions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RevisionInfo {
    /// Its number.
    pub revision: u32,
    /// When it was made, by the leader's clock, in milliseconds since 1970. Release 1 did not note that, nor what follows.
    pub time_ms: Option<u64>,
    /// Who made it.
    pub actor: Option<String>,
    /// `apply`, `restart` or `secret`.
    pub cause: Option<String>,
    /// The keys in which it differs from the revision that it replaced.
    pub changed: Vec<String>,
    /// Whether the workload is at this revision.
    pub current: bool,
    /// Whether `rollback` would go to it.
    pub rollback_target: bool,
    /// Why it was rolled back by itself.
    pub failure: Option<String>,
}

/// One replica on one host, or a replica that waits for a host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InstanceInfo {
    /// The workload's name.
    pub workload: String,
    /// The replica's number, from 0.
    pub replica: u32,
    /// The host's key.
    pub node: Option<NodeId>,
    /// The host's name.
    pub node_name: Option<String>,
    /// Where it stands.
    pub state: InstanceState,
    /// Whether it runs and passes its readiness check.
    pub ready: bool,
    /// Its fence, once it has a host.
    pub fence: Option<Fence>,
    /// The revision of the workload that it was made from.
    pub revision: u32,
    /// How often it has been restarted, with the restarts of those that it replaced because they kept failing.
    pub restarts: u32,
    /// How the last of those runs ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_exit: Option<String>,
    /// The cores that a running process has lately used, with its descendants.
    #[serde(default)]
    pub cpu: Option<f64>,
    /// The processor time of its present run.
    #[serde(default)]
    pub cpu_seconds: Option<f64>,
    /// Its bytes of memory, without the files that it has mapped.
    #[serde(default)]
    pub memory: Option<u64>,
    /// Its ports, by name.
    pub ports: BTreeMap<String, u16>,
    /// The ids of the devices that it holds, whole or in part.
    pub gpus: Vec<String>,
    /// Why it waits, restarts, stops or ended, or has had to be restarted.
    pub reason: Option<String>,
}

words! {
    /// Where an instance stands.
    InstanceState {
        /// No host can take it yet.
        Pending = "pending",
        /// It has a host, and has not started.
        Starting = "starting",
        /// It runs.
        Running = "running",
        /// It ended, and its host will start it again.
        Restarting = "restarting",
        /// It has been told to stop.
        Stopping = "stopping",
        /// Its host is offline. It may well be running.
        Lost = "lost",
        /// It was stopped.
        Stopped = "stopped",
        /// It ended well, for good.
        Succeeded = "succeeded",
        /// It ended badly, for good.
        Failed = "failed",
        /// Its host would not run it.
        Refused = "refused",
    }
}
