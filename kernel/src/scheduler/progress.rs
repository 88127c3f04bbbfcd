//! One workload's running totals, and its replicas that wait for something.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::base::{Few, Instant, Name, NodeId};
use crate::features::workloads::WorkloadRow;
use crate::ledger::Ledger;
use crate::limits;
use crate::model::{Fence, Priority, Refusal};
use crate::scheduler::placement::Spread;

/// A host that refuses is asked again after this long, doubling each time.
const ASK_AGAIN: Duration = Duration::from_secs(2);
/// The longest that a host is avoided.
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub(crate) struct Progress {
    pub replicas: Few<u32, Summary>,
    pub totals: Totals,
    pub(crate) dirty: BTreeSet<u32>,
    pub rank: Rank,
    pub(crate) priority: Priority,
    pub(crate) finite: bool,
    pub spread: Spread,
    /// The group whose spread counts these replicas too.
    pub group: Option<Name>,
    /// Its `together_with`.
    pub(crate) follows: Vec<Name>,
    /// Replicas with no instance, which all ask the same: when one does not fit, none does.
    pub(crate) vacant: BTreeSet<u32>,
    pub(crate) try_vacant: bool,
    /// Replicas that were stopped to make way for their own successors.
    pub(crate) displaced: BTreeSet<u32>,
    /// Since when no host has been able to take any replica of a new revision.
    pub(crate) hopeless_since: Option<Instant>,
    /// Replicas that need an instance and each have their own particulars.
    pub(crate) needy: BTreeSet<u32>,
    /// Replicas that serve, and wait for the update limits to let them be replaced.
    pub(crate) queued: BTreeSet<u32>,
    /// Taken from `needy` or `queued` because no host would do.
    pub stuck: BTreeSet<u32>,
    pub avoided: BTreeMap<NodeId, Backoff>,
    /// The revision and start that `avoided` is about.
    about: (u32, Fence),
    /// The revision that held replicas get.
    held: Option<u32>,
    /// Times in a row that the application's gate has been all that was in the way.
    pub(crate) gated: u32,
    pub(crate) waiting_since: Option<Instant>,
    /// The host of each hold.
    pub(crate) holds: Vec<NodeId>,
    pub(crate) searched: Option<Search>,
    /// Hosts that have changed since that search.
    pub(crate) leads: BTreeSet<NodeId>,
    /// It would hold more room, but for the limit on holds.
    pub(crate) crowded_out: bool,
}

/// The order in which workloads are planned. An update goes before its equals, so that it gets back the
/// room that it gave up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    level: Reverse<i32>,
    rolling: Reverse<bool>,
    serial: u64,
}

/// What the last search of every host for room was for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Search {
    pub overtaken: bool,
    pub wanted: usize,
}

/// What the last survey of one replica found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Summary {
    pub wanted: bool,
    /// It is ready at the current revision on a host where it can stay, or has finished well.
    pub ready: bool,
    /// It has a ready instance of any revision, or has finished well.
    pub serving: bool,
    /// The same, of the current revision.
    pub updated: bool,
    pub failed: bool,
    /// It is not as it should be, and its host is not offline.
    pub unsettled: bool,
    /// Nothing serves it, and that counts against the update limits.
    pub unavailable: bool,
    /// It has two instances at once.
    pub surging: bool,
    pub home: Option<NodeId>,
    pub need: Need,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Need {
    #[default]
    Nothing,
    /// Its last instance has to be gone first.
    Predecessor,
    /// It needs an instance, and no revision may start yet.
    Gate,
    /// Nothing serves it: place it as soon as a host will do.
    Instance,
    /// Something serves it that has to go: replace that within the update limits.
    Replacement,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub wanted: u32,
    pub ready: u32,
    pub serving: u32,
    pub updated: u32,
    pub failed: u32,
    pub unsettled: u32,
    pub unavailable: u32,
    pub surging: u32,
}

#[derive(Debug)]
pub(crate) struct Backoff {
    pub until: Instant,
    /// Without one, the workload kept failing there: better than nowhere, but only just.
    pub refusal: Option<Refusal>,
    strikes: u32,
}

impl Progress {
    /// The workload's row has changed.
    pub(crate) fn restart(&mut self, row: &WorkloadRow) {
        if std::mem::replace(&mut self.about, (row.revision, row.started_after)) != self.about {
            self.avoided.clear();
            self.hopeless_since = None;
        }
        self.held = row.held_revision();
        self.dirty.extend(self.replicas.keys());
        self.rank = Rank {
            level: Reverse(row.spec.priority.level),
            rolling: Reverse(row.is_rolling()),
            serial: row.serial,
        };
        self.searched = None;
        self.finite = row.template().is_finite();
        self.group = row.template().placement.spread_group.clone();
    }

    /// Returns the replica's home before.
    pub(crate) fn set(&mut self, replica: u32, new: Summary) -> Option<NodeId> {
        let old = match new == Summary::default() {
            true => self.replicas.remove(&replica),
            false => self.replicas.insert(replica, new),
        };
        let old = old.unwrap_or_default();
        let totals = &mut self.totals;
        for (total, was, is) in [
            (&mut totals.wanted, old.wanted, new.wanted),
            (&mut totals.ready, old.ready, new.ready),
            (&mut totals.serving, old.serving, new.serving),
            (&mut totals.updated, old.updated, new.updated),
            (&mut totals.failed, old.failed, new.failed),
            (&mut totals.unsettled, old.unsettled, new.unsettled),
            (&mut totals.unavailable, old.unavailable, new.unavailable),
            (&mut totals.surging, old.surging, new.surging),
        ] {
            *total = *total + u32::from(is) - u32::from(was);
        }
        if old.home != new.home {
            self.spread.moved(old.home, new.home);
        }
        for set in [&mut self.displaced, &mut self.vacant, &mut self.needy, &mut self.queued, &mut self.stuck]
        {
            // An empty set keeps its node, and there are several for each workload.
            if set.remove(&replica) && set.is_empty() {
                *set = BTreeSet::new();
            }
        }
        old.home
    }

    /// Something has changed that might let a waiting replica fit.
    pub(crate) fn retry(&mut self) {
        self.try_vacant = true;
        self.dirty.append(&mut self.stuck);
    }

    pub(crate) fn is_starved(&self) -> bool {
        !self.vacant.is_empty() || !self.stuck.is_empty()
    }

    pub(crate) fn is_overtaken(&self, now: Instant) -> bool {
        self.waiting_since.is_some_and(|since| since + limits::OVERTAKEN <= now)
    }

    pub fn held_room(&self, ledger: &Ledger) -> Option<String> {
        let hosts: BTreeSet<_> = self.holds.iter().map(|node| ledger.nodes.name_of(*node)).collect();
        let named: Vec<&str> = hosts.iter().take(5).map(|name| &**name).collect();
        let more = if hosts.len() > named.len() { " and others" } else { "" };
        (!named.is_empty())
            .then(|| format!("room is held for it on {}{more}, as instances there end", named.join(", ")))
    }

    pub(crate) fn refused_by(&mut self, now: Instant, node: NodeId, revision: u32, refusal: &Refusal) {
        if revision == self.about.0 || Some(revision) == self.held {
            let strikes = self.avoided.get(&node).map_or(0, |backoff| backoff.strikes + 1);
            let until = now + (ASK_AGAIN * (1 << strikes.min(16))).min(LONGEST_BACKOFF);
            self.avoided.insert(node, Backoff { until, refusal: Some(refusal.clone()), strikes });
        }
    }

    pub(crate) fn failing_on(&mut self, now: Instant, node: NodeId) {
        self.avoided.insert(node, Backoff { until: now + LONGEST_BACKOFF, refusal: None, strikes: 0 });
    }
}
