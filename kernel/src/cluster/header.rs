//! Which cluster a ledger is, and how far it has come.

use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::base::ClusterId;
use crate::format::Level;
use crate::model::{Fence, Timing, Version};

/// A fence holds its epoch above this many bits.
const FENCE_BITS: u32 = 40;

#[derive(Clone, Copy, Debug, Encode, Decode)]
pub struct ClusterRow {
    #[n(0)]
    pub id: ClusterId,
    /// 0 until the cluster is founded.
    #[n(1)]
    pub level: Level,
    /// The last entry applied.
    #[n(2)]
    pub version: Version,
    #[n(3)]
    pub leadership: Leadership,
    #[n(4)]
    pub timing: Timing,
    #[n(5)]
    pub last_fence: Fence,
    /// Leases from before a recovery may still be running. This is the longest that is known of.
    #[n(6)]
    pub recovering: Option<Duration>,
    /// Time that leaders have seen pass, while anything waited for it. It never runs ahead, whatever a wall clock does.
    #[n(7)]
    pub(crate) uptime: Option<Duration>,
}

/// One leader's unbroken time in charge, from its `Begin` entry to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Leadership {
    #[n(0)]
    pub number: u64,
    #[n(1)]
    pub began: Version,
    /// The `seq` of its last entry, so that a repeated entry is applied once.
    #[n(2)]
    pub seq: u64,
}

impl ClusterRow {
    pub(crate) fn unfounded() -> Self {
        Self {
            id: ClusterId::default(),
            level: Level::default(),
            version: Version::default(),
            leadership: Leadership::default(),
            timing: Timing::DEFAULT,
            last_fence: Fence::default(),
            recovering: None,
            uptime: None,
        }
    }

    pub fn uptime(&self) -> Duration {
        self.uptime.unwrap_or_default()
    }

    pub fn is_founded(&self) -> bool {
        self.level >= Level::FIRST
    }

    /// Every fence of an earlier epoch is below this.
    pub(crate) fn epoch_fence(&self) -> Fence {
        Fence::new(u64::from(self.version.epoch) << FENCE_BITS)
    }
}
