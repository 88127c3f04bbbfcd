//! One dial: resolves a name, and races the addresses that it stands for.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use libp2p::Multiaddr;
use libp2p::multiaddr::Protocol;
use tokio::sync::{mpsc, oneshot};

use crate::Endpoint;
use crate::connection::Link;
use crate::swarm::Order;

/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(250);
const ADDRESSES: usize = 8;

#[derive(Debug)]
pub(crate) enum Failure {
    Myself,
    Other(String),
}

pub(crate) async fn connect(
    endpoint: &Endpoint,
    orders: &mpsc::UnboundedSender<Order>,
) -> Result<Link, Failure> {
    let sockets = resolve(endpoint).await.map_err(|error| Failure::Other(error.to_string()))?;
    // QUIC's certificates are invalid on a machine whose clock reads 1970, so TCP always follows.
    let quic = sockets
        .iter()
        .filter(|_| endpoint.quic && cfg!(feature = "quic"))
        .map(|socket| multiaddr(*socket, true));
    let addresses: Vec<_> = quic.chain(sockets.iter().map(|socket| multiaddr(*socket, false))).collect();
    let mut addresses = addresses.into_iter().peekable();
    let mut attempts = FuturesUnordered::new();
    let mut failure = Failure::Other("the name has no address".into());
    loop {
        if let Some(address) = addresses.next() {
            let (answer, answered) = oneshot::channel();
            let _ = orders.send(Order::Attempt { address, answer });
            attempts.push(answered);
        }
        tokio::select! {
            finished = attempts.next() => match finished {
                Some(Ok(Ok(link))) => return Ok(link),
                Some(Ok(Err(Failure::Myself))) => return Err(Failure::Myself),
                Some(Ok(Err(other))) => failure = other,
                Some(Err(_)) | None => return Err(failure),
            },
            () = tokio::time::sleep(STAGGER), if addresses.peek().is_some() => {}
        }
    }
}

/// The system's resolver honours the hosts file, and works without a `resolv.conf`.
pub(crate) async fn resolve(endpoint: &Endpoint) -> io::Result<Vec<SocketAddr>> {
    Ok(tokio::net::lookup_host((endpoint.host.as_str(), endpoint.port)).await?.take(ADDRESSES).collect())
}

pub(crate) fn multiaddr(socket: SocketAddr, quic: bool) -> Multiaddr {
    let ip = Multiaddr::from(socket.ip());
    if quic {
        ip.with(Protocol::Udp(socket.port())).with(Protocol::QuicV1)
    } else {
        ip.with(Protocol::Tcp(socket.port()))
    }
}
