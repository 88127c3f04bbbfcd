//! Opening listeners.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use futures::StreamExt;
use libp2p::multiaddr::Protocol;
use libp2p::swarm::SwarmEvent;
use libp2p::{Multiaddr, Swarm};

use crate::swarm::{Behaviour, cause};
use crate::{Endpoint, dial};

/// A wildcard listener reports each interface by itself; it is done after this much quiet.
const QUIET: Duration = Duration::from_millis(20);

/// Returns the multiaddrs that the endpoint turned into.
pub(crate) async fn open(swarm: &mut Swarm<Behaviour>, endpoint: &Endpoint) -> io::Result<Vec<String>> {
    let opened = open_both(swarm, endpoint).await.map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot listen on port {} of {}: {error}", endpoint.port, endpoint.host),
        )
    })?;
    Ok(opened.iter().map(Multiaddr::to_string).collect())
}

async fn open_both(swarm: &mut Swarm<Behaviour>, endpoint: &Endpoint) -> io::Result<Vec<Multiaddr>> {
    let sockets = dial::resolve(endpoint).await?;
    let mut socket = *sockets.iter().min_by_key(|socket| socket.is_ipv6()).ok_or(io::ErrorKind::NotFound)?;
    if endpoint.quic {
        return open_one(swarm, socket, true).await;
    }
    // libp2p sets SO_REUSEPORT, so by itself it would share a port that is in use without a word.
    drop(TcpListener::bind(socket)?);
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
        swarm.listen_on(dial::multiaddr(socket, quic)).map_err(|error| io::Error::other(cause(&error)))?;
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
