//! Where the replicas of a workload, or of a group, are.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::rating::VolumeProgress;
use super::room::Order;
use super::{Ask, Engine, Host};
use crate::base::{Few, NodeId};

#[derive(Clone, Debug, Default)]
pub struct Spread {
    pub(super) hosts: Few<NodeId, u32>,
    domains: Option<Box<Domains>>,
    /// No host stands better than this. Placing only worsens standings, so a search can stop at the first
    /// host that equals the last winner's.
    pub(super) floor: VolumeProgress,
    /// No host with room has fewer replicas, as a search that had to look at all of them found.
    pub(super) least_on_host: u32,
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
        floor: VolumeProgress { unmet_preferences: 0, in_domain: 0, on_host: 0 },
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
        self.floor = VolumeProgress::default();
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

    fn add(&mut self, node: NodeId, change: i64) {
        match i64::from(self.hosts.get(&node).copied().unwrap_or(0)) + change {
            0 => self.hosts.remove(&node),
            count => self.hosts.insert(node, count.try_into().expect("it was counted there")),
        };
        if change < 0 {
            self.floor = VolumeProgress::default();
            self.least_on_host = self.least_on_host.min(self.hosts.get(&node).copied().unwrap_or(0));
        }
        for domains in self.domains.iter_mut() {
            domains.behind.push((node, change));
        }
    }
}

impl Host {
    /// The hosts without the fact make one more domain, so that one labelled host does not draw everything.
    pub(super) fn domain(&self, key: &str) -> Cow<'_, str> {
        self.listing.profile().fact(key).map(|fact| fact.value.text()).unwrap_or_default()
    }
}

impl Engine {
    pub(super) fn count_domains(&self, ask: &Ask, spread: &mut Spread) {
        let Some(key) = &ask.template.placement.spread else { return };
        let all = || spread.hosts.iter().map(|(node, count)| (*node, i64::from(*count))).collect();
        let domains =
            spread.domains.get_or_insert_with(|| Box::new(Domains { behind: all(), ..Domains::default() }));
        for (node, change) in domains.behind.drain(..) {
            let domain = self.host(node).map(|host| host.domain(key)).unwrap_or_default();
            *domains.counts.entry(domain.into_owned()).or_default() += change;
        }
    }

    /// The other replicas in one domain.
    pub(super) fn in_domain(&self, ask: &Ask, spread: &Spread, key: &str, domain: &str) -> u32 {
        let own = ask.home.and_then(|home| self.host(home)).is_some_and(|home| home.domain(key) == domain);
        let count = spread.domains.as_ref().and_then(|domains| domains.counts.get(domain));
        count.map_or(0, |count| count - i64::from(own)).max(0) as u32
    }

    pub(super) fn standing(
        &self,
        ask: &Ask,
        spread: &Spread,
        host: &Host,
        unmet_preferences: u32,
    ) -> VolumeProgress {
        let in_domain = |key: &String| self.in_domain(ask, spread, key, &host.domain(key));
        let on_host = (Order::of(ask.template) != Order::Pack).then(|| spread.hosts.get(&host.id)).flatten();
        VolumeProgress {
            unmet_preferences,
            in_domain: ask.template.placement.spread.as_ref().map_or(0, in_domain),
            on_host: on_host.map_or(0, |count| count - u32::from(ask.home == Some(host.id))),
        }
    }
}
