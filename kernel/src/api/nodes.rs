use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{FactInfo, GpuInfo, RetirementInfo};
use crate::base::words::words;
use crate::base::{Error, NodeId};
use crate::model::{IsolationInfo, Resources, SLOT, Tier, Vitals};

/// A node that the cluster knows of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeInfo {
    /// Its key.
    pub id: NodeId,
    /// Its name, unique in the cluster.
    pub name: String,
    /// What it is.
    pub role: Role,
    /// How far it is trusted.
    pub tier: Tier,
    /// It is `discovered` because the operator took its trust away.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub demoted: bool,
    /// What was decided about it.
    pub status: Status,
    /// What its heartbeats show.
    pub health: Health,
    /// What needs the operator, if anything.
    pub problem: Option<Error>,
    /// Where it last answered a dial, or was announced.
    pub addr: Option<String>,
    /// Its labels, the operator's over its own, with `os` and `arch`.
    pub labels: BTreeMap<String, String>,
    /// Everything that rules can ask about it.
    pub facts: BTreeMap<String, FactInfo>,
    /// The runtimes that it offers: `process`, `task:NAME`, `job:TYPE`, or the name of an application's own.
    pub runtimes: Vec<String>,
    /// What it offers to instances.
    pub capacity: Capacity,
    /// What it has beyond that, and keeps for itself.
    pub host_reserve: Capacity,
    /// Its GPUs.
    pub gpus: Vec<GpuInfo>,
    /// What its instances and jobs reserve. Each counts until it has exited.
    pub reserved: Capacity,
    /// How many instances it holds.
    pub instances: u32,
    /// How many claims on jobs it holds.
    pub jobs: u32,
    /// How many it takes at once.
    pub concurrency: u32,
    /// Unless this is empty, it runs only the packages that one of these keys has signed.
    pub trusted_signers: Vec<NodeId>,
    /// Whether it refuses bare commands.
    pub packages_only: bool,
    /// How it confines processes, if it runs any.
    #[serde(default)]
    pub isolation: Option<IsolationInfo>,
    /// The record of its retirement.
    pub retirement: Option<RetirementInfo>,
    /// While it drains or retires: what it waits for. Filled in for a single node only.
    pub blockers: Vec<String>,
    /// What its drain leaves down or behind, or is going to. Only a call about this one node says.
    #[serde(default)]
    pub stranded: Vec<String>,
    /// Its latest readings.
    pub vitals: Option<NodeVitals>,
}

words! {
    /// What a node is.
    Role {
        /// It holds a copy of the ledger.
        Controller = "controller",
        /// It only runs instances.
        Host = "host",
        /// An adapter inside a controller's process.
        Seed = "seed",
    }
}

words! {
    /// What was decided about a node. It is stored.
    Status {
        /// It takes work.
        Online = "online",
        /// The operator is moving its work away.
        Draining = "draining",
        /// It said that it was shutting down.
        Offline = "offline",
        /// The operator said that it gets no new work.
        Disabled = "disabled",
        /// The operator revoked its key, for good.
        Revoked = "revoked",
        /// The operator is taking it out of the cluster, for good.
        Retiring = "retiring",
        /// That is done.
        Retired = "retired",
    }
}

words! {
    /// What a node's heartbeats show. It is derived.
    Health {
        /// It is connected and on time.
        Healthy = "healthy",
        /// It is late, and gets no new work.
        Stale = "stale",
        /// It has been silent for the cluster's `move_after`, or has never been heard.
        Offline = "offline",
    }
}

/// An amount of each resource.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capacity {
    /// Cores.
    pub cpu: f64,
    /// Bytes.
    pub memory: u64,
    /// Counted resources, by name.
    pub custom: BTreeMap<String, u64>,
}

#[doc(hidden)]
impl From<&Resources> for Capacity {
    fn from(resources: &Resources) -> Self {
        Self {
            cpu: resources.cpu_millis as f64 / 1000.0,
            memory: resources.memory,
            custom: resources
                .custom
                .iter()
                .filter(|(name, _)| **name != *SLOT)
                .map(|(name, count)| (name.to_string(), *count))
                .collect(),
        }
    }
}

/// A host's latest readings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeVitals {
    /// Use of all the machine's cores, from 0 to 100.
    pub cpu_percent: f32,
    /// Bytes of memory in use.
    pub memory_used: u64,
    /// Bytes free where the state directory is.
    pub disk_free: u64,
    /// Seconds since the node started.
    pub uptime_seconds: u64,
    /// The version of Moorline.
    pub version: String,
    /// Instance slots in use.
    pub instances: u32,
    /// Local restarts since the node started.
    pub restarts: u64,
    /// Messages refused as malformed, forged or stale.
    pub refused_messages: u64,
    /// Readings dropped as invalid.
    pub dropped: u64,
    /// The application's own numbers.
    pub extra: BTreeMap<String, f64>,
}

#[doc(hidden)]
impl From<&Vitals> for NodeVitals {
    fn from(vitals: &Vitals) -> Self {
        Self {
            cpu_percent: vitals.cpu_percent,
            memory_used: vitals.memory_used,
            disk_free: vitals.disk_free,
            uptime_seconds: vitals.uptime_seconds,
            version: vitals.version.clone(),
            instances: vitals.instances,
            restarts: vitals.restarts,
            refused_messages: vitals.refused_messages,
            dropped: vitals.dropped,
            extra: vitals.extra.clone(),
        }
    }
}
