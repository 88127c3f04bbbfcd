//! What the leader has heard from one node. None of it is stored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::delivery::Delivery;
use super::nodes::NodeRow;
use crate::api::{Health, Status};
use crate::base::{Addr, Digest, Error, Instant, Name, NodeId, Signed, Site};
use crate::limits;
use crate::model::{
    Facts, Fence, Holdings, Parting, Presence, Session, Topic, Version, Vitals, VolumeId, VolumeProgress,
};
use crate::wire::Observed;

/// How long a host that was heard in an older protocol is taken to be alive. It has to restart to be upgraded, and
/// cannot announce that.
const UPGRADE_GRACE: Duration = Duration::from_secs(60);

pub(crate) struct Contact {
    /// The nonce of a greeting that has not been answered.
    pub(super) offer: Option<u64>,
    pub live: Option<Live>,
    pub facts: Option<Arc<Facts>>,
    pub(super) presence: Option<Presence>,
    pub heard: Option<Instant>,
    pub health: Health,
    /// The last pair that an event told of.
    pub(super) announced: Option<(Status, Health)>,
    pub seen: Option<Seen>,
    pub vitals: Option<Box<Vitals>>,
    pub problem: Option<Error>,
    pub found_at: Option<Addr>,
    /// Where it says that it can be dialled.
    pub advertised: Option<Addr>,
    pub listening: Vec<Addr>,
    /// That of its session, or the one that is being recorded before it gets one. A Seed has none.
    pub(super) site: Option<Site>,
    /// The other live process with its key that was last turned away, and when.
    pub(super) twin: Option<(Site, Instant)>,
    /// The membership that it knocked with, until it is greeted.
    pub(super) membership: Version,
    pub demands: Demands,
    /// The heartbeat interval that the host was last told.
    pub(super) interval: Duration,
    /// A drain's deadline, and when this leader first knew of it.
    pub drain: Option<(Duration, Instant)>,
    /// When it last sent something that showed it to speak another protocol.
    pub(super) incompatible_at: Option<Instant>,
    /// A controller without a host sends no heartbeats, and counts as alive until then for its pings.
    pub(super) pinged_until: Option<Instant>,
    pub(super) stranger: bool,
    pub(super) given_up: bool,
}

pub(crate) struct Live {
    pub session: Session,
    pub seq: u64,
    pub report: u64,
    pub delivery: Delivery<Version, Fence>,
    pub routes: Delivery<u64, (Topic, Fence)>,
    /// The key to seal to.
    pub opener: NodeId,
    pub next_join: Instant,
}

/// A host's latest report.
pub(crate) struct Seen {
    pub stored: Version,
    pub store_failing: bool,
    /// In the order of their fences, each with the time since which it has been in that state.
    pub(super) instances: Vec<(Fence, (Observed, Instant))>,
    /// Each with the fence of its assignment.
    pub volumes: BTreeMap<VolumeId, (u64, VolumeProgress)>,
    pub parting: Option<Signed<Parting>>,
    pub packages: Vec<Digest>,
    pub holdings: Holdings,
    /// The workloads that its own application connects to.
    pub follows: Vec<Name>,
}

/// What a host's active instances ask of the leader.
#[derive(Clone, Copy)]
pub(crate) struct Demands {
    pub any: bool,
    pub leases: bool,
    pub interval: Duration,
}

impl Seen {
    pub fn instance(&self, fence: Fence) -> Option<&(Observed, Instant)> {
        let at = self.instances.binary_search_by_key(&fence, |(fence, _)| *fence).ok()?;
        Some(&self.instances[at].1)
    }
}

impl Contact {
    /// Keeps one copy of its facts, once the ledger has the same.
    pub(super) fn share_facts(&mut self, row: Option<&NodeRow>) {
        if let Some(row) = row.filter(|row| row.facts == self.facts) {
            self.facts = row.facts.clone();
        }
    }

    pub(super) fn new() -> Self {
        Self {
            offer: None,
            live: None,
            facts: None,
            presence: None,
            heard: None,
            health: Health::Offline,
            announced: None,
            seen: None,
            vitals: None,
            problem: None,
            found_at: None,
            advertised: None,
            listening: Vec::new(),
            site: None,
            twin: None,
            membership: Version::default(),
            demands: Demands::NONE,
            interval: limits::HEARTBEAT,
            drain: None,
            incompatible_at: None,
            pinged_until: None,
            stranger: false,
            given_up: false,
        }
    }

    /// Whether it is on time and has said what it runs.
    pub fn is_heard(&self) -> bool {
        self.health == Health::Healthy && self.seen.is_some()
    }

    /// Until when its work must be left where it is, because it is alive and only waits to be upgraded.
    pub fn awaits_upgrade_until(&self) -> Option<Instant> {
        self.incompatible_at.map(|at| at + UPGRADE_GRACE)
    }

    pub fn is_working(&self) -> bool {
        self.is_heard() && self.seen.as_ref().is_some_and(|seen| !seen.store_failing)
    }

    pub fn observed(&self, fence: Fence) -> Option<&(Observed, Instant)> {
        self.seen.as_ref()?.instance(fence)
    }
}

impl Demands {
    pub const NONE: Self = Self { any: false, leases: false, interval: limits::HEARTBEAT };
}
