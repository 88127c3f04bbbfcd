//! What the ledger holds of jobs and claims, and the commands that change it.

use std::sync::Arc;
use std::time::Duration;

use minicbor::bytes::ByteArray;
use minicbor::{Decode, Encode};

use crate::api::JobState;
use crate::base::NodeId;
use crate::format::numbered;
use crate::limits;
use crate::model::{
    Assignment, AttemptPhase, Exit, Fence, JobId, JobResult, KindId, Order, Outcome, Payload, Priority,
    Refusal, Slice, Submission, Version,
};

#[derive(Clone, Debug, Encode, Decode)]
pub struct JobRow {
    #[n(0)]
    pub kind: KindId,
    /// Its input goes when it finishes.
    #[n(1)]
    pub order: Order,
    /// Of the kind and the whole order, if it has a key.
    #[n(2)]
    pub(super) fingerprint: Option<Fingerprint>,
    #[cbor(n(3), with = "numbered::shared_text")]
    pub actor: Arc<str>,
    #[n(4)]
    pub submitted_ms: u64,
    #[n(5)]
    pub stage: JobStage,
    /// Absent until its first claim, as it is for most of a long queue.
    #[n(6)]
    pub past: Option<Box<Past>>,
    /// The same as `fingerprint`, of what a typed input means rather than of its bytes.
    #[n(7)]
    pub(super) meaning: Option<Fingerprint>,
}

/// Boxed, since most jobs of a long queue have no key.
pub(super) type Fingerprint = Box<ByteArray<16>>;

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum JobStage {
    /// The leader says when that is over, by its monotonic clock as far as it can.
    #[n(0)]
    Delayed {
        #[n(0)]
        since_ms: u64,
        #[n(1)]
        wait: Duration,
    },
    #[n(1)]
    Ready,
    #[n(2)]
    Claimed(#[n(0)] Fence),
    /// `serial` rises with each job that finishes.
    #[n(3)]
    Finished {
        #[n(0)]
        serial: u64,
        #[n(1)]
        at_ms: u64,
        #[n(2)]
        end: Box<End>,
    },
    /// So many of the jobs that it waits for have yet to succeed.
    #[n(4)]
    Blocked(#[n(0)] u32),
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum End {
    #[n(0)]
    Succeeded(#[n(0)] Payload),
    #[n(1)]
    Failed(#[n(0)] String),
    #[n(2)]
    Cancelled,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Queue {
    #[n(0)]
    pub(crate) last_job: JobId,
    #[n(1)]
    pub(super) finished: u64,
    #[n(2)]
    pub capacity: u32,
    #[n(3)]
    pub keep: u32,
    #[n(4)]
    pub keep_for: Duration,
    /// Oldest first. Each says that so many jobs had finished by that uptime of the cluster.
    #[n(5)]
    pub(super) marks: Option<Vec<(u64, Duration)>>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct ClaimRow {
    #[n(0)]
    pub job: JobId,
    #[n(1)]
    pub kind: KindId,
    #[n(2)]
    pub priority: Priority,
    #[n(3)]
    pub node: NodeId,
    #[n(4)]
    pub assignment: Assignment,
    #[n(5)]
    pub lease: Duration,
    /// Its token has been stale since this version.
    #[n(6)]
    pub stopping: Option<Version>,
}

#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Past {
    #[n(0)]
    pub attempts: u32,
    #[n(1)]
    pub(super) deferrals: u32,
    /// The last few, oldest first.
    #[n(2)]
    pub turns: Vec<Turn>,
    /// Those whose owners have refused it since its last turn, and what the last of them said.
    #[n(3)]
    pub refusers: Vec<NodeId>,
    #[n(4)]
    pub refusal: Option<Refusal>,
    /// Of the last turn.
    #[n(5)]
    pub exit: Option<Exit>,
    #[n(6)]
    pub phases: Vec<(AttemptPhase, Duration)>,
    /// The hosts that could not start it since its last turn.
    #[n(7)]
    unable: Option<Vec<NodeId>>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Turn {
    #[n(0)]
    pub fence: Fence,
    #[n(1)]
    pub node: NodeId,
    #[n(2)]
    pub claimed_ms: u64,
    #[n(3)]
    pub ending: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum JobCommand {
    #[n(0)]
    Submit(#[n(0)] Vec<Submission>),
    #[n(1)]
    Cancel(#[n(0)] JobId),
    #[n(2)]
    SetLimits {
        #[n(0)]
        capacity: Option<u32>,
        #[n(1)]
        keep: Option<u32>,
        #[n(2)]
        keep_for: Option<Duration>,
    },
    /// Its delay is over.
    #[n(3)]
    Wake(#[n(0)] JobId),
    #[n(4)]
    Claim {
        #[n(0)]
        job: JobId,
        #[n(1)]
        fence: Fence,
        #[n(2)]
        node: NodeId,
        #[n(3)]
        gpus: Vec<Slice>,
    },
    #[n(5)]
    End {
        #[n(0)]
        fence: Fence,
        #[n(1)]
        outcome: Outcome,
        #[n(2)]
        result: JobResult,
    },
    /// Stops an instance or a claim, to make room for a job of a higher priority.
    #[n(6)]
    Preempt {
        #[n(0)]
        fence: Fence,
        #[n(1)]
        by: JobId,
    },
    /// Its package has been revoked.
    #[n(7)]
    Condemn(#[n(0)] JobId),
    /// Only release 1 made this.
    #[n(8)]
    PruneByWallClock,
    /// Drops finished jobs that are too old, or too many.
    #[n(9)]
    Prune,
    /// No host is left that might start it.
    #[n(10)]
    GiveUp(#[n(0)] JobId),
    /// By the instance or the claim with this fence, on that machine.
    #[n(11)]
    SubmitChildren {
        #[n(0)]
        machine: NodeId,
        #[n(1)]
        fence: Fence,
        #[n(2)]
        batch: Vec<Submission>,
    },
    /// The claim awaits a child, and gives up its slot.
    #[n(12)]
    Yield(#[n(0)] Fence),
    /// By the instance or the claim with this fence, on that machine.
    #[n(13)]
    CancelChild {
        #[n(0)]
        machine: NodeId,
        #[n(1)]
        fence: Fence,
        #[n(2)]
        job: JobId,
    },
}

impl Queue {
    pub(crate) const NEW: Self = Self {
        last_job: JobId::new(0),
        finished: 0,
        capacity: limits::JOBS_QUEUED,
        keep: limits::JOBS_KEPT,
        keep_for: limits::JOBS_KEPT_FOR,
        marks: None,
    };
}

impl JobRow {
    pub fn state(&self) -> JobState {
        match (&self.stage, self.end()) {
            (_, Some(End::Succeeded(_))) => JobState::Succeeded,
            (_, Some(End::Failed(_))) => JobState::Failed,
            (_, Some(End::Cancelled)) => JobState::Cancelled,
            (JobStage::Claimed(_), None) => JobState::Running,
            (_, None) => JobState::Queued,
        }
    }

    /// The serial of a finished job.
    pub(super) fn serial(&self) -> Option<u64> {
        if let JobStage::Finished { serial, .. } = self.stage { Some(serial) } else { None }
    }

    pub fn end(&self) -> Option<&End> {
        if let JobStage::Finished { end, .. } = &self.stage { Some(end) } else { None }
    }

    pub fn output(&self) -> Option<&Payload> {
        if let End::Succeeded(output) = self.end()? { Some(output) } else { None }
    }
}

impl ClaimRow {
    /// It has given that up if it awaits a child.
    pub fn has_slot(&self) -> bool {
        self.assignment.template.resources.slots() > 0
    }
}

impl Past {
    pub(super) fn end_turn(&mut self, why: &str) {
        self.turns.last_mut().expect("a claim is a turn").ending = Some(why.to_owned());
        self.turns.drain(..self.turns.len().saturating_sub(limits::JOB_HISTORY));
        self.refusers = Vec::new();
        self.refusal = None;
        self.unable = None;
    }

    pub fn unable(&self) -> &[NodeId] {
        self.unable.as_deref().unwrap_or_default()
    }

    /// Says whether that is news.
    pub(super) fn note_unable(&mut self, node: NodeId) -> bool {
        let is_new = !self.unable().contains(&node);
        if is_new {
            self.unable.get_or_insert_default().push(node);
        }
        is_new
    }
}
