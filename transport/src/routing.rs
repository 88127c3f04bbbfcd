//! Kademlia, for its routing table alone. It stores no records, and speaks to no other network.

#[cfg(feature = "kad")]
pub(crate) use self::built_in::*;
#[cfg(not(feature = "kad"))]
pub(crate) use self::left_out::*;

#[cfg(feature = "kad")]
mod built_in {
    use std::time::Duration;

    use libp2p::kad::store::MemoryStore;
    use libp2p::kad::{self, BucketInserts, Mode, StoreInserts};
    use libp2p::{Multiaddr, PeerId, StreamProtocol};

    const PROTOCOL: StreamProtocol = StreamProtocol::new("/moorline/kad/1");
    /// Lookups and walks in progress. Further ones wait for their next turn.
    const QUERIES: usize = 32;

    pub type Kademlia = kad::Behaviour<MemoryStore>;

    pub fn new(me: PeerId, listens: bool) -> Kademlia {
        let mut config = kad::Config::new(PROTOCOL);
        config
            .set_kbucket_inserts(BucketInserts::Manual)
            .set_record_filtering(StoreInserts::FilterBoth)
            .set_periodic_bootstrap_interval(None)
            .set_query_timeout(Duration::from_secs(20));
        let mut kademlia = Kademlia::with_config(me, MemoryStore::new(me), config);
        kademlia.set_mode(Some(if listens { Mode::Server } else { Mode::Client }));
        kademlia
    }

    /// Replaces the node's address. In a full bucket, one that does not matter makes way for one that does.
    pub fn add(kademlia: &mut Kademlia, peer: PeerId, address: Multiaddr, matters: impl Fn(&PeerId) -> bool) {
        remove(kademlia, &peer);
        let full = kademlia
            .kbucket(peer)
            .filter(|bucket| bucket.num_entries() >= kad::K_VALUE.get() && matters(&peer));
        let stranger = full.and_then(|bucket| {
            bucket.iter().map(|entry| *entry.node.key.preimage()).find(|other| !matters(other))
        });
        stranger.inspect(|stranger| remove(kademlia, stranger));
        // A node that waited for a place would push out any that is not connected, which most members are not.
        if kademlia.kbucket(peer).is_some_and(|bucket| bucket.num_entries() < kad::K_VALUE.get()) {
            kademlia.add_address(&peer, address);
        }
    }

    pub fn remove(kademlia: &mut Kademlia, peer: &PeerId) {
        kademlia.remove_peer(peer);
    }

    /// Ends in a connection to the node, if any other knows where it is.
    pub fn look_up(kademlia: &mut Kademlia, peer: PeerId) {
        if kademlia.iter_queries().count() < QUERIES {
            // A lookup tries each node once, and would spend that on the address that is known to be dead.
            remove(kademlia, &peer);
            kademlia.get_closest_peers(peer);
        }
    }

    /// Meets nodes in every part of the key space.
    pub fn walk(kademlia: &mut Kademlia) {
        if kademlia.iter_queries().count() < QUERIES {
            let _ = kademlia.bootstrap();
        }
    }
}

#[cfg(not(feature = "kad"))]
mod left_out {
    use libp2p::{Multiaddr, PeerId};

    pub type Kademlia = libp2p::swarm::dummy::Behaviour;

    pub fn new(_: PeerId, _: bool) -> Kademlia {
        libp2p::swarm::dummy::Behaviour
    }

    pub fn add(_: &mut Kademlia, _: PeerId, _: Multiaddr, _: impl Fn(&PeerId) -> bool) {}
    pub fn remove(_: &mut Kademlia, _: &PeerId) {}
    pub fn look_up(_: &mut Kademlia, _: PeerId) {}
    pub fn walk(_: &mut Kademlia) {}
}
