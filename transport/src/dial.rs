//! One dial: resolves a name, and races the addresses that it stands for.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use libp2p::{Multiaddr, PeerId, Stream, StreamProtocol};
use tokio::sync::{Semaphore, oneshot};

use crate::address::{Endpoint, multiaddr};
use crate::behaviour::Open;
use crate::failure::Failure;
use crate::orders::{Order, Orders};
use crate::pool::Handle;

/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(250);
const ADDRESSES: usize = 8;
/// Names that this process resolves at once. Each holds a thread until the resolver answers, even after its dial has
/// been given up.
const NAMES: usize = 128;
static RESOLVER: Semaphore = Semaphore::const_new(NAMES);

/// A connection to whoever is there.
pub(crate) async fn connect(endpoint: &Endpoint, orders: &Orders) -> Result<Handle, Failure> {
    race(addresses(endpoint).await.map_err(|error| Failure::Other(error.to_string()))?, None, orders).await
}

pub(crate) async fn addresses(endpoint: &Endpoint) -> io::Result<Vec<Multiaddr>> {
    let sockets = resolve(endpoint).await?;
    // QUIC's certificates are invalid on a machine whose clock reads 1970, so TCP always follows.
    let quic = sockets
        .iter()
        .filter(|_| endpoint.quic && cfg!(feature = "quic"))
        .map(|socket| multiaddr(*socket, true));
    Ok(quic.chain(sockets.iter().map(|socket| multiaddr(*socket, false))).collect())
}

/// The first connection that is made, to `peer` if that is given. Later ones are left to close as idle.
pub(crate) async fn race(
    addresses: Vec<Multiaddr>,
    peer: Option<PeerId>,
    orders: &Orders,
) -> Result<Handle, Failure> {
    let mut addresses = addresses.into_iter().peekable();
    let mut attempts = FuturesUnordered::new();
    let mut failure = Failure::Other("it has no address".into());
    loop {
        if let Some(address) = addresses.next() {
            attempts.push(orders.ask(|answer| Order::Attempt { address, peer, answer }));
        }
        tokio::select! {
            finished = attempts.next() => match finished.map(Result::flatten) {
                Some(Ok(connection)) => return Ok(connection),
                Some(Err(Failure::Myself)) if peer.is_none() => return Err(Failure::Myself),
                Some(Err(other)) => failure = other,
                None => return Err(failure),
            },
            () = tokio::time::sleep(STAGGER), if addresses.peek().is_some() => {}
        }
    }
}

pub(crate) async fn open(
    connection: &Handle,
    protocol: StreamProtocol,
    orders: &Orders,
) -> Result<Stream, Failure> {
    orders
        .ask(|answer| Order::Open(connection.id, Open { protocol, answer }))
        .await?
        .map_err(|why| Failure::Other(why.to_string()))
}

/// The system's resolver honours the hosts file, and works without a `resolv.conf`.
pub(crate) async fn resolve(endpoint: &Endpoint) -> io::Result<Vec<SocketAddr>> {
    if let Ok(ip) = endpoint.host.parse() {
        return Ok(vec![SocketAddr::new(ip, endpoint.port)]);
    }
    let name = (endpoint.host.clone(), endpoint.port);
    let place = RESOLVER.acquire().await;
    let resolve = move || {
        let _place = place;
        Ok(name.to_socket_addrs()?.take(ADDRESSES).collect())
    };
    // The lookup avoids tokio's blocking pool, which panics when the system has no thread to give.
    let (answer, answered) = oneshot::channel();
    std::thread::Builder::new().name("moorline-resolver".into()).spawn(move || answer.send(resolve()))?;
    answered.await.map_err(io::Error::other)?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_resolver_that_hangs_holds_up_further_names_and_no_ip_address() {
        let at = async |host: &str| {
            let endpoint = Endpoint { host: host.into(), port: 7420, quic: false };
            tokio::time::timeout(Duration::from_secs(5), resolve(&endpoint)).await.ok().map(Result::unwrap)
        };
        let hung = RESOLVER.acquire_many(NAMES as u32).await;
        assert_eq!(at("localhost").await, None);
        assert_eq!(at("::1").await, Some(vec!["[::1]:7420".parse().unwrap()]));
        drop(hung);
        tokio::time::resume();
        assert!(at("localhost").await.unwrap()[0].ip().is_loopback());
    }
}
