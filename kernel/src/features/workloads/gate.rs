//! What holds a revision back, in the order in which it is passed: other workloads, a job, and the operator's word on
//! its canaries.
//!
//! A replica that is held keeps the instance that it has. If it loses that, it gets one of the last revision that worked.

use std::collections::BTreeSet;

use minicbor::{Decode, Encode};

use crate::model::{JobId, Submission};

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Gate {
    /// The workloads in `after` have yet to be ready.
    #[n(0)]
    pub after: bool,
    /// Meanwhile no revision at all starts, since the workload is new or was stopped.
    #[n(1)]
    pub starting: bool,
    #[n(2)]
    pub before: Option<BeforeJob>,
    /// The only replicas that get the revision until it is promoted.
    #[n(3)]
    pub canaries: Option<BTreeSet<u32>>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum BeforeJob {
    #[n(0)]
    Due,
    #[n(1)]
    Made(#[n(0)] JobId),
    /// There was no revision to go back to.
    #[n(2)]
    Failed(#[n(0)] String),
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum GateCommand {
    /// The workloads in `after` are ready.
    #[n(0)]
    Proceed,
    #[n(1)]
    Run(#[n(0)] Box<Submission>),
    /// The job has finished.
    #[n(2)]
    Conclude,
}

pub(crate) enum JobEnd {
    Succeeded,
    Failed(String),
    Cancelled,
}

impl Gate {
    pub(super) fn holds(&self, replica: u32) -> bool {
        self.holds_all() || self.canaries.as_ref().is_some_and(|canaries| !canaries.contains(&replica))
    }

    /// Whether not even a canary has the revision yet.
    pub fn holds_all(&self) -> bool {
        self.after || self.before.is_some()
    }

    pub(super) fn is_open(&self) -> bool {
        !self.holds_all() && self.canaries.is_none()
    }

    /// Gives a job that has failed another try.
    pub(super) fn retry(&mut self) {
        if let Some(BeforeJob::Failed(_)) = self.before {
            self.before = Some(BeforeJob::Due);
        }
    }
}
