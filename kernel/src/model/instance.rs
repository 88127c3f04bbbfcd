use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Attempt, Barred, Blob, Reservation, RuntimeKind, Shortfall, Slice, Template};
use crate::base::{Name, clip};
use crate::limits;

/// A number that rises with each new owner of a replica or a job.
///
/// No two instances or claims in a cluster share one, so it also identifies them. An outside system
/// that remembers the highest fence it has seen can refuse a former owner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Fence(u64);

impl Fence {
    /// The fence with this number.
    pub const fn new(number: u64) -> Self {
        Self(number)
    }

    /// The number.
    pub const fn get(self) -> u64 {
        self.0
    }

    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl fmt::Display for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A point in the ledger's history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version {
    /// The recovery epoch, which outranks any index of an earlier one.
    pub epoch: u32,
    pub index: u64,
}

/// An instance's ports, by name.
pub type Ports = BTreeMap<Name, u16>;

/// One instance, or one claim, that the leader wants a host to run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub fence: Fence,
    pub workload: Name,
    pub replica: u32,
    pub template: Arc<Template>,
    /// Present if the instance is exclusive.
    pub lease: Option<Duration>,
    pub gpus: Vec<Slice>,
    /// Present if it is a claim. `workload` is then the name of the job.
    pub attempt: Option<Arc<Attempt>>,
}

impl Assignment {
    /// What its host has to fetch.
    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        let package = self.template.package.as_ref().map(|package| package.blob);
        package.into_iter().chain(self.attempt.as_ref().and_then(|attempt| attempt.input.blob()))
    }

    pub fn reservation(&self) -> Reservation<'_> {
        Reservation { workload: &self.workload, template: &self.template, gpus: &self.gpus }
    }
}

/// How one run of an instance ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// It could not start, returned an error, panicked, failed a check or passed a limit.
    Failed(String),
    LeaseExpired,
    /// It vanished without a status, as in a reboot.
    Lost,
}

impl Exit {
    pub fn failed(why: &str) -> Self {
        Self::Failed(clip(why, limits::TEXT_BYTES))
    }

    pub fn is_success(&self) -> bool {
        *self == Self::Code(0)
    }

    pub(crate) fn sanitize(&mut self) {
        if let Self::Failed(why) = self {
            *why = clip(why, limits::TEXT_BYTES);
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => write!(f, "killed by signal {signal}"),
            Self::Failed(why) => f.write_str(why),
            Self::LeaseExpired => f.write_str("its lease ran out"),
            Self::Lost => f.write_str("ended without a status"),
        }
    }
}

/// Why an instance is over for good.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// The leader asked.
    Stopped,
    /// It ended, and its restart policy lets it rest.
    Finished(Exit),
    Refused(Refusal),
    LeaseExpired,
    /// The host's owner ended it.
    Withdrawn,
}

impl Outcome {
    pub(crate) fn sanitize(&mut self) {
        match self {
            Self::Finished(exit) => exit.sanitize(),
            Self::Refused(Refusal::Rule(text) | Refusal::Owner(text) | Refusal::Withheld(text)) => {
                *text = clip(text, limits::TEXT_BYTES)
            }
            _ => {}
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stopped => f.write_str("stopped"),
            Self::Finished(exit) => exit.fmt(f),
            Self::Refused(refusal) => write!(f, "refused: {refusal}"),
            Self::LeaseExpired => Exit::LeaseExpired.fmt(f),
            Self::Withdrawn => f.write_str("its host shut down"),
        }
    }
}

/// Why a host will not run an assignment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    Runtime(RuntimeKind),
    /// A `require` rule, such as one on the OS, does not hold there.
    Rule(String),
    Room(Shortfall),
    /// The admission hook of the host's owner said no.
    Owner(String),
    /// The leader would not give it a secret that the instance names.
    Withheld(String),
    Barred(Barred),
    /// It could not record the claim, and so never began it.
    Disk,
}

impl Refusal {
    /// Whether the host would most likely refuse again, whoever were stopped there. The leader sees for itself when
    /// any other cause has passed.
    pub(crate) fn is_beyond_preemption(&self) -> bool {
        matches!(self, Self::Owner(_))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Runtime(runtime) => write!(f, "needs the runtime `{runtime}`"),
            Self::Rule(rule) => write!(f, "needs `{rule}`"),
            Self::Room(shortfall) => write!(f, "the host is {shortfall}"),
            Self::Owner(why) => write!(f, "its owner's admission hook said: {why}"),
            Self::Withheld(why) => f.write_str(why),
            Self::Barred(why) => write!(f, "the host is {why}"),
            Self::Disk => f.write_str("the host cannot write to its disk"),
        }
    }
}
