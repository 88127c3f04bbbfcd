//! Whom a host asks for a package or a layer, so that the controllers need send it only once.
//!
//! The hosts that want a blob stand in the order in which they asked, and each is sent to some that stand before it. So
//! none waits for another in a circle, and only the first needs a controller. Those are chosen half way up the line, so
//! a piece reaches everyone in a logarithmic number of steps, and no host serves more than a few others.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::base::{Instant, NodeId};
use crate::limits;
use crate::model::Blob;

/// Hosts that one is sent to.
const PEERS: usize = 3;

#[derive(Default)]
pub(crate) struct Swarms(BTreeMap<Blob, VecDeque<(NodeId, Instant)>>);

impl Swarms {
    /// Puts the host in line, unless it is there already. Returns those before it to ask, of which each `can_serve`.
    pub fn join(
        &mut self,
        now: Instant,
        blob: Blob,
        host: NodeId,
        can_serve: impl Fn(NodeId) -> bool,
    ) -> Vec<NodeId> {
        self.forget_older_than(now, limits::SHARING);
        let line = self.0.entry(blob).or_default();
        let rank = line.iter().position(|(other, _)| *other == host).unwrap_or_else(|| {
            line.push_back((host, now));
            line.len() - 1
        });
        let middle = rank.min(rank / 2 + PEERS / 2);
        let before = (0..middle).rev().chain(middle..rank);
        before.map(|at| line[at].0).filter(|other| can_serve(*other)).take(PEERS).collect()
    }

    fn forget_older_than(&mut self, now: Instant, age: Duration) {
        self.0.retain(|_, line| {
            while line.pop_front_if(|(_, since)| *since + age <= now).is_some() {}
            !line.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Identity;

    fn hosts(count: u8) -> Vec<NodeId> {
        (0..count).map(|number| Identity::from_secret(&[number; 32]).id()).collect()
    }

    #[test]
    fn only_the_first_needs_a_controller_and_no_host_is_far_from_it_or_serves_many() {
        let (hosts, blob, mut swarms) = (hosts(255), Blob::of(b"layer"), Swarms::default());
        let mut depths = BTreeMap::new();
        let mut served = BTreeMap::<NodeId, usize>::new();
        for (rank, host) in hosts.iter().enumerate() {
            let peers = swarms.join(Instant::default(), blob, *host, |_| true);
            assert_eq!(peers.len(), rank.min(PEERS));
            assert_eq!(swarms.join(Instant::default(), blob, *host, |_| true), peers);
            depths.insert(*host, peers.iter().map(|peer| depths[peer] + 1).max().unwrap_or(0));
            for peer in peers {
                *served.entry(peer).or_default() += 1;
            }
        }
        assert_eq!((depths.values().max(), served.values().max()), (Some(&9), Some(&7)));
    }

    #[test]
    fn a_host_is_sent_to_none_that_cannot_serve_or_that_has_stopped_sharing() {
        let (hosts, blob, mut swarms) = (hosts(12), Blob::of(b"layer"), Swarms::default());
        for host in &hosts[..10] {
            swarms.join(Instant::default(), blob, *host, |_| true);
        }
        assert_eq!(swarms.join(Instant::default(), blob, hosts[10], |other| other == hosts[9]), [hosts[9]]);
        assert_eq!(swarms.join(Instant::default() + limits::SHARING, blob, hosts[11], |_| true), []);
    }
}
