use serde::{Deserialize, Serialize};

use super::{Health, InstanceInfo, JobState, Status, TierChange};
use crate::base::{Error, NodeId};
use crate::model::JobId;

/// Something that happened in the cluster. In JSON, the `event` field names the variant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Event {
    /// A node's tier changed.
    Tier(TierChange),
    /// A node's health or status changed.
    #[non_exhaustive]
    Node {
        /// The node's key.
        node: NodeId,
        /// Its name.
        name: String,
        /// Its status now.
        status: Status,
        /// Its health now.
        health: Health,
    },
    /// A workload was applied, scaled, stopped, started, settled, rolled back or unloaded.
    #[non_exhaustive]
    Workload {
        /// The workload's name.
        workload: String,
        /// The same word as in the audit log, such as `scale`.
        action: String,
        /// What changed, for people.
        detail: String,
    },
    /// An instance changed state.
    Instance(InstanceInfo),
    /// A job was claimed, has finished, or waits for another attempt.
    #[non_exhaustive]
    Job {
        /// Its number.
        id: JobId,
        /// Where it stands now.
        state: JobState,
    },
    /// Something needs the operator: a peer cannot be learned, or the peer file cannot be used.
    #[non_exhaustive]
    Problem {
        /// The address or file concerned.
        subject: String,
        /// What is wrong.
        error: Error,
    },
    /// The reader was too slow, and this many events were dropped. Read the state afresh.
    #[non_exhaustive]
    Missed {
        /// How many.
        count: u64,
    },
}

impl Event {
    #[doc(hidden)]
    pub fn problem(subject: String, error: Error) -> Self {
        Self::Problem { subject, error }
    }

    #[doc(hidden)]
    pub fn missed(count: u64) -> Self {
        Self::Missed { count }
    }
}
