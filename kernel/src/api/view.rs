use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{FactInfo, Forecast, GpuInfo, RetirementInfo};
use crate::base::{Error, ErrorCode, NodeId};
use crate::model::{Fence, Resources, SLOT, Tier, Vitals};

/// Declares a public enum whose `Display` is the word that JSON has.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$each])* #[serde(rename = $word)] $variant,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $word,)* })
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::base::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)*
                    _ => Err($crate::base::ErrorCode::Invalid.with(format!("write one of {}", [$($word),*].join(", ")))),
                }
            }
        }
    };
}

pub(super) use words;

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
    /// The record of its retirement.
    pub retirement: Option<RetirementInfo>,
    /// While it drains or retires: what it waits for. Filled in for a single node only.
    pub blockers: Vec<String>,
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

/// An entry of the peer list, and what it resolves to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerInfo {
    /// The address, in normal form.
    pub addr: Option<String>,
    /// The listed tier.
    pub tier: Tier,
    /// The pinned key. It serializes as hex.
    #[serde(serialize_with = "as_hex")]
    pub key: Option<NodeId>,
    /// The key that the entry resolves to: its pin, or its address's binding.
    pub node: Option<NodeId>,
    /// It is not in the operator's list, and came with a token.
    pub invited: bool,
    /// Why it could not be learned.
    pub problem: Option<Error>,
}

fn as_hex<S: serde::Serializer>(key: &Option<NodeId>, serializer: S) -> Result<S::Ok, S::Error> {
    key.map(|key| key.to_hex()).serialize(serializer)
}

/// What a sync of the peer list did.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SyncReport {
    /// The tiers that changed.
    pub changes: Vec<TierChange>,
    /// One for each peer that could not be learned. Those are retried.
    pub failed: Vec<PeerFailure>,
    /// Advice about the list.
    pub warnings: Vec<String>,
}

/// A node's move between tiers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TierChange {
    /// Its key.
    pub node: NodeId,
    /// Its name.
    pub name: String,
    /// The tier that it had; `discovered` if it was unknown.
    pub from: Tier,
    /// The tier that it has.
    pub to: Tier,
}

/// A peer that could not be learned.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerFailure {
    /// The entry's address, if it has one.
    pub addr: Option<String>,
    /// The key that the entry resolves to, if it does.
    pub node: Option<NodeId>,
    /// The kind of failure.
    pub code: ErrorCode,
    /// What happened, and what to do.
    pub message: String,
}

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
    /// The replicas that are ready at that revision.
    pub ready: u32,
    /// Why it is not ready, for the first few replicas; or why it failed or was rolled back.
    pub reasons: Vec<String>,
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
    }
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
    /// How often its host has restarted it.
    pub restarts: u32,
    /// Its ports, by name.
    pub ports: BTreeMap<String, u16>,
    /// The ids of the devices that it holds, whole or in part.
    pub gpus: Vec<String>,
    /// Why it waits, restarts, stops or ended.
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

/// One link of the audit chain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AuditRecord {
    /// Its position, from 1.
    pub seq: u64,
    /// The leader's clock, in milliseconds since 1970.
    pub time_ms: u64,
    /// Who asked.
    pub actor: String,
    /// What was done, such as `tier`, `bind`, `place` or `refuse`.
    pub action: String,
    /// To what.
    pub subject: String,
    /// The particulars, for people.
    pub detail: String,
    /// The BLAKE3 hash of this record and the hash before it, in hex.
    pub hash: String,
}

/// The extent of an audit chain that is whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AuditCheck {
    /// The position of the oldest record kept.
    pub first: u64,
    /// The position of the newest.
    pub last: u64,
    /// How many signed checkpoints were checked.
    pub checkpoints: usize,
    /// The newest record's hash, in hex.
    pub head: String,
}
