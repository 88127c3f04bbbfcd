//! Streams for workloads: over a connection that is open, a new one, or one through a relay.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::join_all;
use libp2p::PeerId;
use libp2p::multiaddr::Protocol;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt};
use tokio_util::sync::WaitForCancellationFutureOwned;

use crate::address::Endpoint;
use crate::behaviour::DATA;
use crate::failure::Failure;
use crate::key::{Key, peer_id};
use crate::orders::{Order, Orders};
use crate::pool::Handle;
use crate::{dial, relay};

/// A name that takes longer is left out, so that it does not hold up the relays.
const RESOLVE: Duration = Duration::from_secs(1);

/// A stream that takes longer to open is tried a second way too, in case its connection is dead.
const UNANSWERED: Duration = Duration::from_secs(2);

const READ: usize = 0;
const WRITE: usize = 1;

/// Opens streams. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Streams {
    orders: Orders,
    /// Callers that want one peer at once share one dial.
    turns: Arc<Mutex<HashMap<PeerId, Weak<tokio::sync::Mutex<()>>>>>,
}

/// Bytes to and from an authenticated key. The end of its input may be a broken connection.
#[derive(Debug)]
pub struct Stream {
    inner: Compat<libp2p::Stream>,
    /// One for each direction, which may be polled by a task of its own.
    closed: [Pin<Box<WaitForCancellationFutureOwned>>; 2],
    _connection: Handle,
}

impl Streams {
    pub(crate) fn new(orders: Orders) -> Self {
        Self { orders, turns: Arc::default() }
    }

    /// `endpoints` are where the peer may be. They have a head start over the relays. It has no deadline.
    pub async fn open(&self, peer: Key, endpoints: &[Endpoint]) -> Result<Stream, String> {
        let peer = peer_id(&peer).ok_or("that is no key")?;
        let mut first = std::pin::pin!(self.open_once(peer, endpoints));
        if let Ok(opened) = tokio::time::timeout(UNANSWERED, &mut first).await {
            return opened;
        }
        // The first attempt's connection is suspect by now, so the second dials afresh, or goes through a relay.
        let second = std::pin::pin!(self.open_once(peer, endpoints));
        futures::future::select_ok([first, second]).await.map(|(stream, _)| stream)
    }

    async fn open_once(&self, peer: PeerId, endpoints: &[Endpoint]) -> Result<Stream, String> {
        let connection = self.connection(peer, endpoints).await;
        let connection = connection.map_err(|failure| failure.to_string())?;
        let mut doubt = SuspectOnDrop(Some(&connection), &self.orders);
        let mut opening = std::pin::pin!(dial::open(&connection, DATA, &self.orders));
        let opened = match tokio::time::timeout(UNANSWERED / 2, &mut opening).await {
            Ok(opened) => opened,
            Err(_) => {
                self.orders.send(Order::Suspect(connection.id));
                opening.await
            }
        };
        let stream = opened.map_err(|failure| failure.to_string())?;
        doubt.0 = None;
        Ok(Stream::new(stream, connection.clone()))
    }

    async fn connection(&self, peer: PeerId, endpoints: &[Endpoint]) -> Result<Handle, Failure> {
        let turn = {
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(&peer).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(peer, Arc::downgrade(&turn));
            turn
        };
        let _turn = turn.lock().await;
        let relays = match self.orders.ask(|answer| Order::Pick { peer, answer }).await? {
            Ok(connection) => return Ok(connection),
            Err(relays) => relays,
        };
        let resolved = join_all(
            endpoints.iter().map(|endpoint| tokio::time::timeout(RESOLVE, dial::addresses(endpoint))),
        )
        .await;
        let mut addresses: Vec<_> = resolved.into_iter().flatten().flatten().flatten().collect();
        addresses.extend(
            relays.into_iter().filter(|relay| *relay != peer && cfg!(feature = "relay")).map(relay::circuit),
        );
        dial::race(
            addresses.into_iter().map(|address| address.with(Protocol::P2p(peer))).collect(),
            Some(peer),
            &self.orders,
        )
        .await
    }
}

/// Marks the connection as suspect when dropped, unless it was cleared. That covers a caller that times out.
struct SuspectOnDrop<'a>(Option<&'a Handle>, &'a Orders);

impl Drop for SuspectOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.0 {
            self.1.send(Order::Suspect(connection.id));
        }
    }
}

impl Stream {
    pub(crate) fn new(stream: libp2p::Stream, connection: Handle) -> Self {
        let closed = [(); 2].map(|()| Box::pin(connection.closed.clone().cancelled_owned()));
        Self { inner: stream.compat(), closed, _connection: connection }
    }

    /// What has arrived can still be read from a closed connection, but nothing waits for one.
    fn unless_closed<T>(
        &mut self,
        direction: usize,
        cx: &mut Context<'_>,
        poll: Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        match poll {
            Poll::Pending => self.closed[direction]
                .as_mut()
                .poll(cx)
                .map(|()| Err(io::ErrorKind::ConnectionAborted.into())),
            ready => ready,
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.inner).poll_read(cx, buffer);
        self.unless_closed(READ, cx, poll)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.inner).poll_write(cx, bytes);
        self.unless_closed(WRITE, cx, poll)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.inner).poll_flush(cx);
        self.unless_closed(WRITE, cx, poll)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.inner).poll_shutdown(cx);
        self.unless_closed(WRITE, cx, poll)
    }
}
