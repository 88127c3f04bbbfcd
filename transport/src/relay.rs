//! libp2p's circuit relay. A circuit carries a connection of its own, so the relay can read none of it.
//!
//! Once two nodes have a circuit, both try at once to dial each other from their listening ports (DCUtR). If that passes
//! their NATs, later streams take the direct connection.

use std::collections::{HashMap, HashSet};

use libp2p::core::transport::ListenerId;
use libp2p::multiaddr::Protocol;
use libp2p::swarm::{FromSwarm, NetworkBehaviour, NewExternalAddrCandidate};
use libp2p::{Multiaddr, PeerId};

use crate::address::ip_of;

#[cfg(feature = "relay")]
pub(crate) type Server = libp2p::relay::Behaviour;
#[cfg(feature = "relay")]
pub(crate) type Client = libp2p::relay::client::Behaviour;
#[cfg(feature = "relay")]
pub(crate) type HolePuncher = libp2p::dcutr::Behaviour;
#[cfg(not(feature = "relay"))]
pub(crate) type HolePuncher = libp2p::swarm::dummy::Behaviour;
#[cfg(not(feature = "relay"))]
pub(crate) type Server = libp2p::swarm::dummy::Behaviour;
#[cfg(not(feature = "relay"))]
pub(crate) type Client = libp2p::swarm::dummy::Behaviour;

#[derive(Default)]
pub(crate) struct Relaying {
    /// The connected peers that may relay for this node.
    pub relays: HashSet<PeerId>,
    /// Reservations, made or asked for. One is never given up, since libp2p panics if its grant then arrives.
    pub reservations: HashMap<PeerId, ListenerId>,
    /// The connected peers that this node has relayed for.
    pub served: HashSet<PeerId>,
}

/// libp2p insists on an address for a relay. Ours are only ever used over a connection that is open.
fn nowhere() -> Multiaddr {
    Protocol::Memory(0).into()
}

pub(crate) fn circuit(relay: PeerId) -> Multiaddr {
    nowhere().with(Protocol::P2p(relay)).with(Protocol::P2pCircuit)
}

pub(crate) fn is_circuit(address: &Multiaddr) -> bool {
    address.iter().any(|part| part == Protocol::P2pCircuit)
}

/// A relay has seen this node at `observed`. Most NATs keep the number of a port, so each listener is likely to be there.
pub(crate) fn offer_outer_addresses(
    puncher: &mut HolePuncher,
    observed: &Multiaddr,
    listeners: &[Multiaddr],
) {
    let Some(outer) = ip_of(observed) else { return };
    for listener in
        listeners.iter().filter(|one| ip_of(one).is_some_and(|ip| ip.is_ipv4() == outer.is_ipv4()))
    {
        if let Some(addr) = &listener.replace(0, |_| Some(outer.into())) {
            puncher.on_swarm_event(FromSwarm::NewExternalAddrCandidate(NewExternalAddrCandidate { addr }));
        }
    }
}

/// A relay that serves only the peers that `policies` allows, with no limit on time or bytes.
#[cfg(feature = "relay")]
pub(crate) fn server(me: PeerId, policies: &crate::policy::PeerPolicies) -> Server {
    use std::time::Duration;

    use libp2p::relay::{Config, RateLimiter};
    use libp2p::swarm::behaviour::ExternalAddrConfirmed;

    let members_only = || -> Vec<Box<dyn RateLimiter>> {
        let policies = policies.clone();
        vec![Box::new(move |peer, _: &Multiaddr, _| policies.of(&peer).relayed)]
    };
    // A client renews by comparing wall clocks, so a reservation outlasts any error in them.
    let for_ever = Duration::from_secs(u32::MAX.into());
    let config = Config {
        max_reservations: usize::MAX,
        max_reservations_per_peer: 8,
        reservation_duration: for_ever,
        reservation_rate_limiters: members_only(),
        max_circuits: 16_384,
        // libp2p applies this limit only to the peer that opens the circuit.
        max_circuits_per_peer: 1024,
        max_circuit_duration: for_ever,
        max_circuit_bytes: 0,
        circuit_src_rate_limiters: members_only(),
    };
    let mut server = Server::new(me, config);
    server.on_swarm_event(FromSwarm::ExternalAddrConfirmed(ExternalAddrConfirmed { addr: &nowhere() }));
    server
}
