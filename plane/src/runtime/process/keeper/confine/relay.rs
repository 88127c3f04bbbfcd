//! Carries connections from the host's network to the declared ports of a private one.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::time::Duration;

use tokio::net::TcpStream;

use crate::runtime::process::keeper::launch_spec::Published;
use crate::sys::{loopback, step};

/// Reaches a program only if it listens on every address. So one that keeps to `127.0.0.1` stays as private as it meant.
const FROM_OUTSIDE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

/// In the host's network, with the port inside that it leads to.
pub(super) type Listener = (TcpListener, u16);

pub(super) fn listen(ports: &[Published]) -> io::Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for &Published { outer, inner, is_public } in ports {
        let bound = if is_public {
            bind_everywhere(outer)
        } else {
            loopback::bind(outer).map(|bound| bound.listeners)
        };
        let bound = bound.map_err(step(format_args!("opening the port {outer}")))?;
        listeners.extend(bound.into_iter().map(|listener| (listener, inner)));
    }
    Ok(listeners)
}

/// As a rule the first takes both families, and the second is then refused.
fn bind_everywhere(port: u16) -> io::Result<Vec<TcpListener>> {
    match [TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)), TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))]
    {
        [Err(_), Err(error)] => Err(error),
        bound => Ok(bound.into_iter().flatten().collect()),
    }
}

/// Called in the private network. It runs on a thread of its own, since the one that forked may be inside the
/// application's runtime.
pub(super) fn start(listeners: Vec<Listener>) -> io::Result<()> {
    if listeners.is_empty() {
        return Ok(());
    }
    let serve = move || -> io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
        runtime.block_on(futures::future::try_join_all(listeners.into_iter().map(accept_each))).map(drop)
    };
    std::thread::Builder::new().spawn(serve).map(drop)
}

async fn accept_each((listener, port): Listener) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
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
