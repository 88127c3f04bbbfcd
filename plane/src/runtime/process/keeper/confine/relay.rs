//! Carries connections from the host's network to the declared ports of a private one.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::time::Duration;

use tokio::net::TcpStream;

use crate::sys::{loopback, step};

/// Reaches a program only if it listens on every address. So one that keeps to `127.0.0.1` stays as private as it meant.
const FROM_OUTSIDE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

pub(super) fn listen(ports: &[u16]) -> io::Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for &port in ports {
        // As a rule the first takes both families, and the second is then refused.
        match [
            TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)),
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)),
        ] {
            [Err(_), Err(error)] => return Err(step(format_args!("opening the port {port}"))(error)),
            bound => listeners.extend(bound.into_iter().flatten()),
        }
    }
    Ok(listeners)
}

/// Called in the private network. It runs on a thread of its own, since the one that forked may be inside the
/// application's runtime.
pub(super) fn start(listeners: Vec<TcpListener>) -> io::Result<()> {
    if listeners.is_empty() {
        return Ok(());
    }
    let serve = move || -> io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
        runtime.block_on(futures::future::try_join_all(listeners.into_iter().map(accept_each))).map(drop)
    };
    std::thread::Builder::new().spawn(serve).map(drop)
}

async fn accept_each(listener: TcpListener) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let port = listener.local_addr()?.port();
    loop {
        match listener.accept().await {
            Ok((outer, peer)) => {
                drop(tokio::spawn(carry(outer, port, peer.ip().to_canonical().is_loopback())))
            }
            // Most likely out of descriptors, which passes.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn carry(mut outer: TcpStream, port: u16, is_local: bool) -> io::Result<()> {
    // Whatever goes wrong reaches the caller as a reset, never as a clean end.
    crate::sys::os::reset_on_close(&outer, true);
    let mut inner = if is_local {
        loopback::connect(port).await
    } else {
        TcpStream::connect((FROM_OUTSIDE, port)).await
    }?;
    outer.set_nodelay(true)?;
    inner.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut outer, &mut inner).await?;
    crate::sys::os::reset_on_close(&outer, false);
    Ok(())
}
