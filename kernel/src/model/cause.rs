use std::fmt;

use minicbor::{Decode, Encode};

/// Why the leader stops an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Cause {
    #[n(0)]
    Stopped,
    #[n(1)]
    Unloaded,
    #[n(2)]
    Unwanted,
    #[n(3)]
    Surplus,
    #[n(4)]
    Outdated,
    #[n(5)]
    Drained,
    #[n(6)]
    Lost,
    #[n(7)]
    Failing,
    #[n(8)]
    Preempted,
    #[n(9)]
    Rebalanced,
    #[n(10)]
    Separated,
    #[n(11)]
    Revoked,
    #[n(12)]
    Displaced,
    #[n(13)]
    Handoff,
    #[n(14)]
    Recalled,
    #[n(15)]
    Restarted,
}

impl Cause {
    /// Nothing is wrong with the instance or its host, and nothing more urgent needs its room.
    pub(crate) fn is_planned(self) -> bool {
        match self {
            Self::Stopped
            | Self::Unloaded
            | Self::Unwanted
            | Self::Surplus
            | Self::Outdated
            | Self::Drained
            | Self::Rebalanced
            | Self::Separated
            | Self::Restarted
            | Self::Handoff => true,
            Self::Lost
            | Self::Failing
            | Self::Preempted
            | Self::Revoked
            | Self::Displaced
            | Self::Recalled => false,
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stopped => "the workload was stopped",
            Self::Unloaded => "the workload was unloaded",
            Self::Unwanted => "the replica is no longer wanted",
            Self::Surplus => "another instance serves the replica",
            Self::Outdated => "replaced by an update",
            Self::Drained => "its host is draining",
            Self::Restarted => "replaced by a restart",
            Self::Lost => "its host fell silent",
            Self::Failing => "it kept failing on its host",
            Self::Preempted => "preempted by work of a higher priority",
            Self::Rebalanced => "moved by a rebalance",
            Self::Revoked => "its host's key was revoked",
            Self::Displaced => "its host came back after a reboot, or as a copy",
            Self::Recalled => "its package or its image, or a signer of it, was revoked",
            Self::Handoff => "its volume is moving, or is quarantined",
            Self::Separated => "a workload that it must be together with has moved",
        })
    }
}
