//! Opening listeners.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use futures::StreamExt;
use libp2p::multiaddr::Protocol;
use libp2p::swarm::SwarmEvent;
use libp2p::{Multiaddr, Swarm};
use socket2::{Domain, Socket, Type};

use crate::address::{Endpoint, ip_of, multiaddr};
use crate::dial;
use crate::failure::cause;
use crate::swarm::Behaviour;

/// A wildcard listener reports each interface by itself; it is done after this much quiet.
const QUIET: Duration = Duration::from_millis(20);

/// The starts of the names of interfaces that lead only to containers and virtual machines on this one.
const LOCAL_BRIDGES: [&str; 9] = ["docker", "br-", "veth", "virbr", "cni", "podman", "lxc", "lxd", "flannel"];

/// Returns the multiaddrs that the endpoints turned into.
pub(crate) async fn open(swarm: &mut Swarm<Behaviour>, endpoints: &[Endpoint]) -> io::Result<Vec<String>> {
    let mut opened = Vec::new();
    for endpoint in endpoints {
        opened.extend(open_both(swarm, endpoint).await.map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot listen on port {} of {}: {error}", endpoint.port, endpoint.host),
            )
        })?);
    }
    Ok(ranked(opened, endpoints))
}

/// A wildcard stands for every interface, and others are told only the first few addresses. So those that another
/// machine is most likely to reach come first. Addresses that were asked for by name keep their order.
pub(crate) fn ranked(mut addresses: Vec<Multiaddr>, asked: &[Endpoint]) -> Vec<String> {
    let ips: Vec<IpAddr> = asked.iter().filter_map(|endpoint| endpoint.host.parse().ok()).collect();
    if ips.iter().any(IpAddr::is_unspecified) {
        let outward = outward();
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let is_bridge = |ip| {
            let mut names = interfaces.iter().filter(|one| one.ip() == ip).map(|one| &one.name);
            names.any(|name| LOCAL_BRIDGES.iter().any(|start| name.starts_with(start)))
        };
        addresses.sort_by_cached_key(|address| {
            ip_of(address).map(|ip| {
                (!ips.contains(&ip), !outward.contains(&ip), ip.is_loopback(), is_bridge(ip), ip.is_ipv6())
            })
        });
    }
    addresses.iter().map(Multiaddr::to_string).collect()
}

/// The source addresses of the default routes. Connecting a UDP socket only looks up the route, and sends nothing.
fn outward() -> Vec<IpAddr> {
    let source = |(any, far): (&str, &str)| {
        let socket = UdpSocket::bind(any).ok()?;
        socket.connect(far).and_then(|()| socket.local_addr()).ok().map(|local| local.ip())
    };
    [("0.0.0.0:0", "203.0.113.1:9"), ("[::]:0", "[3fff::1]:9")].into_iter().filter_map(source).collect()
}

/// libp2p sets SO_REUSEPORT, so by itself it would share a port that is in use without a word. Like its listeners,
/// this keeps to one family.
fn check_free(address: SocketAddr) -> io::Result<()> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(cfg!(unix))?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into()).and_then(|()| socket.listen(1))
}

async fn open_both(swarm: &mut Swarm<Behaviour>, endpoint: &Endpoint) -> io::Result<Vec<Multiaddr>> {
    let sockets = dial::resolve(endpoint).await?;
    let mut socket = *sockets.iter().min_by_key(|socket| socket.is_ipv6()).ok_or(io::ErrorKind::NotFound)?;
    if endpoint.quic {
        return open_one(swarm, socket, true).await;
    }
    check_free(socket)?;
    let mut opened = open_one(swarm, socket, false).await?;
    if cfg!(feature = "quic") {
        if let Some(Protocol::Tcp(port)) = opened.first().and_then(|address| address.iter().nth(1)) {
            socket.set_port(port);
        }
        match open_one(swarm, socket, true).await {
            Ok(quic) => opened.extend(quic),
            Err(error) => tracing::warn!(%socket, %error, "cannot listen on QUIC; listening on TCP alone"),
        }
    }
    Ok(opened)
}

async fn open_one(
    swarm: &mut Swarm<Behaviour>,
    socket: SocketAddr,
    quic: bool,
) -> io::Result<Vec<Multiaddr>> {
    let listener =
        swarm.listen_on(multiaddr(socket, quic)).map_err(|error| io::Error::other(cause(&error)))?;
    let mut opened = Vec::new();
    while opened.is_empty() || socket.ip().is_unspecified() {
        let patience = if opened.is_empty() { Duration::from_secs(1) } else { QUIET };
        match tokio::time::timeout(patience, swarm.select_next_some()).await {
            Ok(SwarmEvent::NewListenAddr { listener_id, address }) if listener_id == listener => {
                opened.push(address)
            }
            Ok(SwarmEvent::ListenerClosed { listener_id, reason: Err(error), .. })
                if listener_id == listener =>
            {
                return Err(error);
            }
            Ok(_) => {}
            Err(_) => break,
        }
    }
    Ok(opened)
}
