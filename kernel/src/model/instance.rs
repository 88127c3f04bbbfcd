use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{Attempt, Barred, Blob, Fence, Reservation, RuntimeKind, Shortfall, Slice, Template};
use crate::base::{Name, clip};
use crate::format::numbered;
use crate::limits;

/// One instance, or one claim, that the leader wants a host to run.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Assignment {
    #[n(0)]
    pub fence: Fence,
    #[n(1)]
    pub workload: Name,
    #[n(2)]
    pub replica: u32,
    #[cbor(n(3), with = "numbered::shared")]
    pub template: Arc<Template>,
    /// Present if the instance is exclusive.
    #[n(4)]
    pub lease: Option<Duration>,
    #[n(5)]
    pub gpus: Vec<Slice>,
    /// Present if it is a claim. `workload` is then the name of the job.
    #[cbor(n(6), with = "numbered::shared_option", has_nil)]
    pub attempt: Option<Arc<Attempt>>,
}

impl Assignment {
    /// What its host has to fetch.
    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.template.code_blobs().chain(self.attempt.as_ref().and_then(|attempt| attempt.input.blob()))
    }

    pub fn reservation(&self) -> Reservation<'_> {
        Reservation { workload: &self.workload, template: &self.template, gpus: &self.gpus }
    }
}

/// How one run of an instance ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Exit {
    #[n(0)]
    Code(#[n(0)] i32),
    #[n(1)]
    Signal(#[n(0)] i32),
    /// It could not start, returned an error, panicked, failed a check or passed a limit.
    #[n(2)]
    Failed(#[n(0)] String),
    #[n(3)]
    LeaseExpired,
    /// It vanished without a status, as in a reboot.
    #[n(4)]
    Lost,
    /// A confined process exited with this code, and its last output speaks of a path or a permission.
    #[n(5)]
    Denied(#[n(0)] i32),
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
            Self::Denied(code) => write!(
                f,
                "exited with code {code}, and its log speaks of a path or a permission. It is confined: see `writable` \
                 and `user`, `capabilities` for a port below 1024, or its `isolation`"
            ),
            Self::Signal(signal) => write!(f, "killed by signal {signal}"),
            Self::Failed(why) => f.write_str(why),
            Self::LeaseExpired => f.write_str("its lease ran out"),
            Self::Lost => f.write_str("ended without a status"),
        }
    }
}

/// Why an instance is over for good.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Outcome {
    /// The leader asked.
    #[n(0)]
    Stopped,
    /// It ended, and its restart policy lets it rest.
    #[n(1)]
    Finished(#[n(0)] Exit),
    #[n(2)]
    Refused(#[n(0)] Refusal),
    #[n(3)]
    LeaseExpired,
    /// The host's owner ended it.
    #[n(4)]
    Withdrawn,
}

impl Outcome {
    pub(crate) fn sanitize(&mut self) {
        match self {
            Self::Finished(exit) => exit.sanitize(),
            Self::Refused(
                Refusal::Rule(text)
                | Refusal::Owner(text)
                | Refusal::Withheld(text)
                | Refusal::CannotStart(text),
            ) => *text = clip(text, limits::TEXT_BYTES),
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
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Refusal {
    #[n(0)]
    Runtime(#[n(0)] RuntimeKind),
    /// A `require` rule, such as one on the OS, does not hold there.
    #[n(1)]
    Rule(#[n(0)] String),
    #[n(2)]
    Room(#[n(0)] Shortfall),
    /// The admission hook of the host's owner said no.
    #[n(3)]
    Owner(#[n(0)] String),
    /// The leader would not give it a secret that the instance names.
    #[n(4)]
    Withheld(#[n(0)] String),
    #[n(5)]
    Barred(#[n(0)] Barred),
    /// It could not record the claim, and so never began it.
    #[n(6)]
    Disk,
    /// It could not be started there, so none of it ran.
    #[n(7)]
    CannotStart(#[n(0)] String),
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
            Self::Withheld(why) | Self::CannotStart(why) => f.write_str(why),
            Self::Barred(why) => write!(f, "the host is {why}"),
            Self::Disk => f.write_str("the host cannot write to its disk"),
        }
    }
}
