use std::fmt;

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
    /// A host joined with a token, or a node's health or status changed.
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
    /// Events were dropped, because the reader was too slow or its controller lost touch with the leader. Read the state afresh.
    #[non_exhaustive]
    Missed {
        /// How many. It is 0 if that is not known, as after a change of leader.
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

/// For people. Parts of it are other machines' text.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tier(change) => write!(f, "node {}: {} -> {}", change.name, change.from, change.to),
            Self::Node { name, status, health, .. } => write!(f, "node {name}: {status}, {health}"),
            Self::Workload { workload, action, detail } => {
                f.write_str(format!("workload {workload}: {action} {detail}").trim_end())
            }
            Self::Instance(InstanceInfo { workload, replica, state, node_name, reason, .. }) => {
                write!(
                    f,
                    "instance {workload}/{replica}: {state} on {}",
                    node_name.as_deref().unwrap_or("-")
                )?;
                reason.iter().try_for_each(|reason| write!(f, ": {reason}"))
            }
            Self::Job { id, state } => write!(f, "job {id}: {state}"),
            Self::Problem { subject, error } => write!(f, "problem with {subject}: {error}"),
            Self::Missed { count: 0 } => f.write_str("events may have been missed"),
            Self::Missed { count } => write!(f, "{count} events were missed"),
        }
    }
}
