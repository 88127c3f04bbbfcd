use serde::{Deserialize, Serialize};

use crate::base::{Name, NodeId};
use crate::format::numbered;
use crate::model::{Bytes, Fence, StateBatch, Wanted};

/// A `machine` asks for all its instances at once, each under its own fence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum StateRequest {
    /// Only the first reads are answered, if those fill a page.
    Read {
        machine: NodeId,
        #[serde(with = "numbered::in_json")]
        reads: Vec<(Fence, Wanted)>,
    },
    Write {
        machine: NodeId,
        #[serde(with = "numbered::in_json")]
        batches: Vec<StateBatch<Bytes>>,
    },
    List,
    /// Deletes a page of a workload's state, and says whether that was the last.
    Remove(Name),
}

/// The state that one workload keeps. It outlasts the workload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StateInfo {
    /// The workload's name.
    pub workload: String,
    /// How many shards it is stored in, if it is that of actors.
    pub shards: Option<u32>,
    /// The actors, or the replicas, that have any.
    pub keys: u64,
    /// What it counts for against the cluster's limit.
    pub bytes: u64,
}
