//! Ports on loopback, in both families: a program that is told `localhost` may use either.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use tokio::net::TcpStream;

/// Ports that the system is asked for before giving up on one that is free in both families.
const TRIES: usize = 16;

pub(crate) struct Bound {
    pub port: u16,
    /// One listener for IPv4 and one for IPv6, or only one on a machine that lacks the other family.
    pub listeners: Vec<TcpListener>,
}

fn addresses(port: u16) -> [SocketAddr; 2] {
    [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
}

/// Port 0 has the system choose.
pub(crate) fn bind(port: u16) -> io::Result<Bound> {
    let mut bound = bind_once(port);
    for _ in 1..if port == 0 { TRIES } else { 1 } {
        bound = bound.or_else(|_| bind_once(port));
    }
    bound
}

fn bind_once(port: u16) -> io::Result<Bound> {
    let mut bound = Bound { port, listeners: Vec::new() };
    let mut lacking = None;
    for mut address in addresses(port) {
        address.set_port(bound.port);
        match TcpListener::bind(address) {
            Ok(listener) => {
                bound.port = listener.local_addr()?.port();
                bound.listeners.push(listener);
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(error),
            Err(error) => lacking = lacking.or(Some(error)),
        }
    }
    lacking.filter(|_| bound.listeners.is_empty()).map_or(Ok(bound), Err)
}

/// Checks and streams both come this way, so that what is ready can be reached.
pub(crate) async fn connect(port: u16) -> io::Result<TcpStream> {
    let [v4, v6] = addresses(port);
    match TcpStream::connect(v4).await {
        Ok(stream) => Ok(stream),
        Err(error) => TcpStream::connect(v6).await.map_err(|_| error),
    }
}
