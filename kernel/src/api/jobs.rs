use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::NodeId;
use crate::base::words::words;
use crate::format::numbered;
use crate::model::{Fence, JobId, Submission};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum JobRequest {
    /// All of them, or none.
    Submit(#[serde(with = "numbered::in_json")] Vec<Submission>),
    Cancel(JobId),
    Show(JobId),
    /// Answered once the job has finished, or after a while with how it stands.
    Await(JobId),
    /// The newest below `before`, newest first.
    List {
        state: Option<JobState>,
        before: Option<JobId>,
        limit: usize,
        /// Words that must each be in its number, name, command, key or failure.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        matching: Option<String>,
    },
    /// Of each kind that waits for a host, the job that is next.
    Waiting,
    Logs {
        job: JobId,
        fence: Fence,
        offset: u64,
    },
    Queue,
    /// A limit that is absent stays as it is.
    SetLimits {
        capacity: Option<u32>,
        keep: Option<u32>,
        keep_for: Option<Duration>,
    },
}

/// Something that runs to completion.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobInfo {
    /// Its number.
    pub id: JobId,
    /// Its name, which other jobs may have too.
    pub name: String,
    /// Where it stands.
    pub state: JobState,
    /// The attempts that it has been charged.
    pub attempts: u32,
    /// The attempts that it may have.
    pub max_attempts: u32,
    /// The host that has it, or that had it when it finished.
    pub node: Option<NodeId>,
    /// That host's name.
    pub node_name: Option<String>,
    /// The code that its last attempt exited with.
    pub exit_code: Option<i32>,
    /// The signal that ended its last attempt.
    pub signal: Option<i32>,
    /// Why it waits, or failed.
    pub reason: Option<String>,
    /// `process`, `job:TYPE`, `task:NAME`, or the name of an application's own runtime.
    pub runtime: String,
    /// The command, or the arguments of anything else.
    pub command: Vec<String>,
    /// The id of its package.
    pub package: Option<String>,
    /// Its priority.
    pub priority: i32,
    /// Its idempotency key.
    pub key: Option<String>,
    /// Who submitted it.
    pub actor: String,
    /// The leader's clock, in milliseconds since 1970.
    pub submitted_ms: u64,
    /// The same, when it finished.
    pub finished_ms: Option<u64>,
    /// The size of its output, if it succeeded.
    pub output_bytes: Option<u64>,
    /// The phases of its last attempt, once that has ended.
    pub phases: Vec<JobPhase>,
    /// Its last five claims, oldest first, without those that a host refused.
    pub claims: Vec<ClaimInfo>,
    /// The jobs that it waits for, or waited for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<JobId>,
    /// The job that submitted it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<JobId>,
    /// The time of its slot, in milliseconds since 1970, if a schedule made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduled_ms: Option<u64>,
    /// What its handler last reported, while it runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<serde_json::Value>,
}

/// How long one part of an attempt took.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobPhase {
    /// `download`, `secret`, `execute`, `upload`, `submit`, or `execute/` and the name of a handler's own span.
    pub name: String,
    /// Its length.
    pub seconds: f64,
}

/// One host's turn at a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClaimInfo {
    /// Its token.
    pub fence: Fence,
    /// The host's key.
    pub node: NodeId,
    /// The host's name.
    pub node_name: String,
    /// The leader's clock, in milliseconds since 1970.
    pub claimed_ms: u64,
    /// How it ended, for people. Absent while it is the current one.
    pub ending: Option<String>,
}

words! {
    /// Where a job stands.
    JobState {
        /// It waits for a host, for its delay, or for its next attempt.
        Queued = "queued",
        /// A host has claimed it.
        Running = "running",
        /// Its result was accepted.
        Succeeded = "succeeded",
        /// It will not be tried again.
        Failed = "failed",
        /// It was cancelled before it finished.
        Cancelled = "cancelled",
    }
}

impl JobState {
    /// Whether it will never change again.
    pub fn is_finished(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

/// The jobs that the ledger holds, and its limits on them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QueueInfo {
    /// Jobs that wait.
    pub queued: u64,
    /// Jobs that hosts have claimed.
    pub running: u64,
    /// Jobs that succeeded, and are still kept.
    pub succeeded: u64,
    /// Jobs that failed, and are still kept.
    pub failed: u64,
    /// Jobs that were cancelled, and are still kept.
    pub cancelled: u64,
    /// Jobs that have ever finished, pruned or not.
    pub finished: u64,
    /// How many can be queued or running.
    pub capacity: u32,
    /// How many finished ones are kept.
    pub keep: u32,
    /// For how long, in seconds.
    pub keep_for_seconds: u64,
    /// Packages, inputs and outputs that each controller stores beside the ledger.
    pub blobs: u64,
    /// Their size.
    pub blob_bytes: u64,
    /// The names of the unfinished jobs whose `isolation` is `none`, as it is for those that release 1 stored.
    #[serde(default)]
    pub unconfined: std::collections::BTreeSet<String>,
}
