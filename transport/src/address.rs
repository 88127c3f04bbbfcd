//! Endpoints, and the multiaddrs that libp2p writes them as.

use std::net::{IpAddr, SocketAddr};

use libp2p::Multiaddr;
use libp2p::multiaddr::Protocol;

#[derive(Clone, Debug)]
pub struct Endpoint {
    /// An IP address, or a name for the system's resolver.
    pub host: String,
    pub port: u16,
    pub quic: bool,
}

pub(crate) fn multiaddr(socket: SocketAddr, quic: bool) -> Multiaddr {
    let ip = Multiaddr::from(socket.ip());
    if quic {
        ip.with(Protocol::Udp(socket.port())).with(Protocol::QuicV1)
    } else {
        ip.with(Protocol::Tcp(socket.port()))
    }
}

pub(crate) fn ip_of(address: &Multiaddr) -> Option<IpAddr> {
    match address.iter().next()? {
        Protocol::Ip4(ip) => Some(ip.into()),
        Protocol::Ip6(ip) => Some(ip.to_canonical()),
        _ => None,
    }
}

pub(crate) fn is_tcp(address: &Multiaddr) -> bool {
    address.iter().any(|part| matches!(part, Protocol::Tcp(_)))
}
