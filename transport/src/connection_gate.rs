//! A libp2p behaviour that bounds handshakes, and keeps the other behaviours from dialling unasked.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::task::{Context, Poll};

use libp2p::PeerId;
use libp2p::core::transport::PortUse;
use libp2p::core::{Endpoint, Multiaddr};
use libp2p::swarm::{ConnectionDenied, ConnectionId, FromSwarm, NetworkBehaviour, ToSwarm, dummy};

use crate::address::ip_of;

/// Inbound handshakes in progress, past which only an address with few of its own is let in. So one machine
/// that stalls its handshakes does not keep the others out.
const CROWD: usize = 256;
const FEW: usize = 4;
const MOST: usize = 1024;

pub(crate) struct ConnectionGate {
    handshakes: HashMap<ConnectionId, Option<IpAddr>>,
    /// Whether dials go out. Kademlia would dial whatever a stranger had announced.
    pub dialling: bool,
    /// The peer of each relayed connection. It may be dialled at the addresses that it gives, to punch a hole.
    circuits: HashMap<ConnectionId, PeerId>,
}

impl ConnectionGate {
    pub fn new(dialling: bool) -> Self {
        Self { handshakes: HashMap::new(), dialling, circuits: HashMap::new() }
    }
}

impl NetworkBehaviour for ConnectionGate {
    type ConnectionHandler = dummy::ConnectionHandler;
    type ToSwarm = Infallible;

    fn handle_pending_inbound_connection(
        &mut self,
        connection: ConnectionId,
        _: &Multiaddr,
        remote: &Multiaddr,
    ) -> Result<(), ConnectionDenied> {
        let ip = ip_of(remote);
        let all = self.handshakes.len();
        if all >= MOST
            || (all >= CROWD && self.handshakes.values().filter(|other| **other == ip).count() >= FEW)
        {
            return Err(ConnectionDenied::new("too many handshakes are in progress"));
        }
        self.handshakes.insert(connection, ip);
        Ok(())
    }

    fn handle_established_inbound_connection(
        &mut self,
        connection: ConnectionId,
        _: PeerId,
        _: &Multiaddr,
        _: &Multiaddr,
    ) -> Result<Self::ConnectionHandler, ConnectionDenied> {
        self.handshakes.remove(&connection);
        Ok(dummy::ConnectionHandler)
    }

    fn handle_pending_outbound_connection(
        &mut self,
        _: ConnectionId,
        peer: Option<PeerId>,
        addresses: &[Multiaddr],
        _: Endpoint,
    ) -> Result<Vec<Multiaddr>, ConnectionDenied> {
        let punches = || !addresses.is_empty() && self.circuits.values().any(|other| Some(*other) == peer);
        (self.dialling || punches())
            .then(Vec::new)
            .ok_or_else(|| ConnectionDenied::new("this node was not told to discover"))
    }

    fn handle_established_outbound_connection(
        &mut self,
        _: ConnectionId,
        _: PeerId,
        _: &Multiaddr,
        _: Endpoint,
        _: PortUse,
    ) -> Result<Self::ConnectionHandler, ConnectionDenied> {
        Ok(dummy::ConnectionHandler)
    }

    fn on_swarm_event(&mut self, event: FromSwarm) {
        match event {
            FromSwarm::ListenFailure(failure) => _ = self.handshakes.remove(&failure.connection_id),
            FromSwarm::ConnectionEstablished(new) if new.endpoint.is_relayed() => {
                self.circuits.insert(new.connection_id, new.peer_id);
            }
            FromSwarm::ConnectionClosed(old) => _ = self.circuits.remove(&old.connection_id),
            _ => {}
        }
    }

    fn on_connection_handler_event(&mut self, _: PeerId, _: ConnectionId, never: Infallible) {
        match never {}
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ToSwarm<Infallible, Infallible>> {
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_cannot_take_every_handshake() {
        let mut connection_gate = ConnectionGate::new(false);
        let mut next = 0..;
        let mut knock = |last: u8| {
            let remote = Multiaddr::from(IpAddr::from([127, 0, 0, last]));
            connection_gate
                .handle_pending_inbound_connection(
                    ConnectionId::new_unchecked(next.next().unwrap()),
                    &remote,
                    &remote,
                )
                .is_ok()
        };
        assert_eq!((0..2000).filter(|_| knock(1)).count(), CROWD);
        assert_eq!((0..2000).filter(|_| knock(2)).count(), FEW);
    }
}
