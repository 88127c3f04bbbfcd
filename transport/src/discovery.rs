//! Finding nodes, by mDNS and by Kademlia. What is found is only reported.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::ops::Bound;
use std::time::Duration;

use libp2p::identity::PublicKey;
use libp2p::{Multiaddr, PeerId, identify};
use tokio::time::Instant;

use crate::address::{ip_of, is_tcp};
use crate::policy::PeerPolicies;
use crate::pool::Pooled;
use crate::routing::{self, Kademlia};

/// Strangers whose announcements are remembered. Further ones are reported once.
const ANNOUNCEMENTS: usize = 1024;
/// How long Kademlia's table keeps a node that has not been met.
const MEMORY: Duration = Duration::from_secs(600);
/// Keys that are looked up at each turn.
const LOOKUPS: usize = 8;
/// Ends the agent string of a node that wants to be found.
const FINDABLE: &str = " findable";

#[cfg(feature = "mdns")]
pub(crate) type Mdns = libp2p::mdns::tokio::Behaviour;
#[cfg(not(feature = "mdns"))]
pub(crate) type Mdns = libp2p::swarm::dummy::Behaviour;

#[cfg(feature = "mdns")]
pub(crate) fn mdns(me: PeerId, enable_ipv6: bool) -> io::Result<Mdns> {
    // libp2p's default is to ask every five minutes.
    Mdns::new(
        libp2p::mdns::Config { query_interval: Duration::from_secs(15), enable_ipv6, ..Default::default() },
        me,
    )
}

#[cfg(not(feature = "mdns"))]
pub(crate) fn mdns(_: PeerId, _: bool) -> io::Result<Mdns> {
    Err(io::Error::other("mDNS needs the `mdns` cargo feature"))
}

/// Only a node that wants to be found tells where it listens.
pub(crate) fn identify(key: PublicKey, findable: bool) -> identify::Behaviour {
    let agent = format!("moorline/{}{}", env!("CARGO_PKG_VERSION"), if findable { FINDABLE } else { "" });
    let config =
        identify::Config::new("/moorline/1".into(), key).with_agent_version(agent).with_cache_size(0);
    identify::Behaviour::new(config.with_hide_listen_addrs(!findable).with_push_listen_addr_updates(findable))
}

#[derive(Default)]
pub(crate) struct Discovery {
    /// Each with when it was last met, unless mDNS says when it is gone.
    announced: HashMap<PeerId, (Multiaddr, Option<Instant>)>,
    /// They take turns in the order of their keys. A whole peer list may be here.
    sought: BTreeSet<PeerId>,
    last_looked_for: Option<PeerId>,
    /// What has yet to be reported.
    pub news: Vec<(PeerId, Multiaddr)>,
}

impl Discovery {
    /// Says whether it is remembered.
    pub fn note(
        &mut self,
        peer: PeerId,
        address: Multiaddr,
        met: Option<Instant>,
        policies: &PeerPolicies,
    ) -> bool {
        self.news.push((peer, address.clone()));
        let room = self.announced.len() < ANNOUNCEMENTS
            || self.announced.contains_key(&peer)
            || self.matters(&peer, policies);
        room.then(|| self.announced.insert(peer, (address, met))).is_some()
    }

    fn matters(&self, peer: &PeerId, policies: &PeerPolicies) -> bool {
        policies.of(peer).member || self.sought.contains(peer)
    }

    #[cfg(feature = "mdns")]
    pub fn on_mdns(&mut self, event: libp2p::mdns::Event, policies: &PeerPolicies) {
        match event {
            libp2p::mdns::Event::Discovered(found) => {
                for (peer, address) in found.into_iter().filter(|(_, address)| is_tcp(address)) {
                    let has_v4 = self
                        .announced
                        .get(&peer)
                        .and_then(|(known, _)| ip_of(known))
                        .is_some_and(|ip| ip.is_ipv4());
                    let wanted = match ip_of(&address) {
                        // A link-local address means nothing without its interface.
                        Some(std::net::IpAddr::V6(ip)) => {
                            !has_v4 && !ip.is_loopback() && !ip.is_unicast_link_local()
                        }
                        other => other.is_some_and(|ip| !ip.is_loopback()),
                    };
                    if wanted {
                        self.note(peer, address, None, policies);
                    }
                }
            }
            libp2p::mdns::Event::Expired(gone) => {
                self.announced
                    .retain(|peer, (address, _)| !gone.iter().any(|(p, a)| p == peer && a == address));
            }
        }
    }

    /// A node is believed only about the IP address that it called from, so it cannot have others dial a third.
    pub fn on_identified(
        &mut self,
        kademlia: &mut Kademlia,
        via: &Pooled,
        info: identify::Info,
        policies: &PeerPolicies,
    ) {
        if via.relayed || !info.agent_version.ends_with(FINDABLE) {
            return;
        }
        let own = info.listen_addrs.into_iter().filter(|address| ip_of(address) == ip_of(&via.remote));
        let address =
            via.dialled.then(|| via.remote.clone()).or_else(|| own.min_by_key(|address| !is_tcp(address)));
        if let Some(address) = address {
            self.meet(kademlia, via.handle.peer, address, policies);
        }
    }

    /// The node has proved its key, at this address or from its IP address.
    pub fn meet(
        &mut self,
        kademlia: &mut Kademlia,
        peer: PeerId,
        address: Multiaddr,
        policies: &PeerPolicies,
    ) {
        if self.note(peer, address.clone(), Some(Instant::now()), policies) {
            routing::add(kademlia, peer, address, |other| self.matters(other, policies));
        }
    }

    pub fn seek(&mut self, peer: PeerId, wanted: bool) {
        if wanted {
            self.sought.insert(peer);
        } else {
            self.sought.remove(&peer);
        }
    }

    fn next_sought(&mut self) -> Option<PeerId> {
        let after = self.last_looked_for.map_or(Bound::Unbounded, Bound::Excluded);
        let next = self.sought.range((after, Bound::Unbounded)).next().or(self.sought.first());
        self.last_looked_for = next.copied();
        self.last_looked_for
    }

    /// Reports again where the next few sought keys were announced and, if `ask`, looks them up.
    pub fn look(&mut self, kademlia: &mut Kademlia, ask: bool) {
        for _ in 0..self.sought.len().min(LOOKUPS) {
            let Some(peer) = self.next_sought() else { break };
            self.news.extend(self.announced.get(&peer).map(|(address, _)| (peer, address.clone())));
            if ask {
                routing::look_up(kademlia, peer);
            }
        }
    }

    /// Drops those that have not been met for long, and reports the rest again, for a leader that is new.
    pub fn repeat(&mut self, kademlia: &mut Kademlia) {
        let old = |met: &Option<Instant>| met.is_some_and(|met| met.elapsed() >= MEMORY);
        for (peer, _) in self.announced.extract_if(|_, (_, met)| old(met)) {
            routing::remove(kademlia, &peer);
        }
        self.news.extend(self.announced.iter().map(|(peer, (address, _))| (*peer, address.clone())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_sought_key_gets_its_turn_as_others_come_and_go() {
        let mut peers = [(); 4].map(|()| PeerId::random());
        peers.sort();
        let [a, b, c, d] = peers;
        let mut discovery = Discovery::default();
        assert_eq!(discovery.next_sought(), None);
        for peer in [d, b, c, b] {
            discovery.seek(peer, true);
        }
        assert_eq!([(); 2].map(|()| discovery.next_sought()), [b, c].map(Some));
        discovery.seek(c, false);
        discovery.seek(a, true);
        assert_eq!([(); 4].map(|()| discovery.next_sought()), [d, a, b, d].map(Some));
    }
}
