//! Where the replicas of a workload, or of a group, are.

use std::collections::BTreeMap;

use crate::base::{Few, NodeId};

#[derive(Clone, Debug, Default)]
pub struct Spread {
    pub(super) hosts: Few<NodeId, u32>,
    domains: Option<Box<Domains>>,
    /// No host stands better than this. Placing only worsens standings, so a search can stop at the first
    /// host that equals the last winner's.
    pub(super) floor: Standing,
    /// No host with room has fewer replicas, as a search that had to look at all of them found.
    pub(super) least_on_host: u32,
}

/// How well a host meets the workload's own wishes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Standing {
    pub(super) unmet_preferences: u32,
    pub(super) in_domain: u32,
    pub(super) on_host: u32,
}

/// The same counts, by the value of the `spread` fact.
#[derive(Clone, Debug, Default)]
struct Domains {
    counts: BTreeMap<String, i64>,
    /// Changes that are not in the counts yet.
    behind: Vec<(NodeId, i64)>,
}

impl Spread {
    pub const NONE: Self = Self {
        hosts: Few::NONE,
        domains: None,
        least_on_host: 0,
        floor: Standing { unmet_preferences: 0, in_domain: 0, on_host: 0 },
    };

    pub fn is_on(&self, node: NodeId) -> bool {
        self.hosts.get(&node).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.hosts.len() == 0
    }

    /// Call it before asking for another workload, and once hosts have changed in any way but by `place`.
    pub fn refresh(&mut self) {
        self.domains = None;
        self.floor = Standing::default();
        self.least_on_host = 0;
    }

    pub fn moved(&mut self, from: Option<NodeId>, to: Option<NodeId>) {
        if let Some(from) = from {
            self.add(from, -1);
        }
        if let Some(to) = to {
            self.add(to, 1);
        }
    }

    /// Counts all of `other`'s replicas here too, or no longer.
    pub fn merge(&mut self, other: &Self, sign: i64) {
        for (node, count) in other.hosts.iter() {
            self.add(*node, sign * i64::from(*count));
        }
    }

    /// Brings the counts by domain up to date.
    pub(super) fn count_domains(&mut self, domain_of: impl Fn(NodeId) -> String) {
        let all = || self.hosts.iter().map(|(node, count)| (*node, i64::from(*count))).collect();
        let domains =
            self.domains.get_or_insert_with(|| Box::new(Domains { behind: all(), ..Domains::default() }));
        for (node, change) in domains.behind.drain(..) {
            *domains.counts.entry(domain_of(node)).or_default() += change;
        }
    }

    pub(super) fn in_domain(&self, domain: &str) -> i64 {
        self.domains.as_ref().and_then(|domains| domains.counts.get(domain)).copied().unwrap_or(0)
    }

    fn add(&mut self, node: NodeId, change: i64) {
        match i64::from(self.hosts.get(&node).copied().unwrap_or(0)) + change {
            0 => self.hosts.remove(&node),
            count => self.hosts.insert(node, count.try_into().expect("it was counted there")),
        };
        if change < 0 {
            self.floor = Standing::default();
            self.least_on_host = self.least_on_host.min(self.hosts.get(&node).copied().unwrap_or(0));
        }
        if let Some(domains) = &mut self.domains {
            domains.behind.push((node, change));
        }
    }
}
