//! Moves bytes between Ed25519 keys over libp2p, and reports who answered at an address and who was
//! discovered. It does not know what the bytes mean, and decides nothing about trust.
//!
//! Each connection carries one long-lived stream of length-prefixed frames. Applications use the
//! `moorline` crate; nothing here is a stable interface.

#![forbid(unsafe_code)]

mod behaviour;
mod connection;
mod dial;
mod listen;
mod swarm;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::connection::Connections;
use crate::swarm::Order;

/// An Ed25519 public key.
pub type Key = [u8; 32];

/// A running libp2p node. Dropping it closes every connection and listener.
#[derive(Debug)]
pub struct Transport {
    orders: mpsc::UnboundedSender<Order>,
    connections: Arc<Connections>,
    listening: Vec<String>,
    task: JoinHandle<()>,
}

pub struct Config {
    pub secret: [u8; 32],
    /// A TCP endpoint also listens on QUIC, where that is built in.
    pub listen: Vec<Endpoint>,
    pub mdns: bool,
    /// A longer frame closes its connection, before any of it is read.
    pub max_frame: usize,
    pub dial_deadline: Duration,
    /// Peers whose keys fail this test never appear in an event.
    pub usable_key: fn(&Key) -> bool,
}

impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Config").field("listen", &self.listen).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    /// An IP address, or a name for the system's resolver.
    pub host: String,
    pub port: u16,
    pub quic: bool,
}

#[derive(Debug)]
pub enum Event {
    Connected { conn: u64, peer: Key, dial: Option<u64> },
    DialFailed { dial: u64, reason: String },
    DialedSelf { dial: u64 },
    Received { conn: u64, bytes: Vec<u8> },
    Closed { conn: u64 },
    Discovered { peer: Key, multiaddr: String },
}

/// Where events go. When it is full, connections stop reading.
pub(crate) struct Sink<T> {
    events: mpsc::Sender<T>,
    wrap: fn(Event) -> Option<T>,
}

impl<T> Clone for Sink<T> {
    fn clone(&self) -> Self {
        Self { events: self.events.clone(), wrap: self.wrap }
    }
}

impl<T> Sink<T> {
    async fn send(&self, event: Event) {
        if let Some(event) = (self.wrap)(event) {
            // The receiver goes first when a node stops.
            let _ = self.events.send(event).await;
        }
    }
}

impl Transport {
    /// Returns once every listener is open. Each event is passed through `wrap` into `events`.
    pub async fn start<T: Send + 'static>(
        config: Config,
        events: mpsc::Sender<T>,
        wrap: fn(Event) -> Option<T>,
    ) -> io::Result<Self> {
        let mut swarm = swarm::build(&config)?;
        let mut listening = Vec::new();
        for endpoint in &config.listen {
            listening.extend(listen::open(&mut swarm, endpoint).await?);
        }
        let (orders, inbox) = mpsc::unbounded_channel();
        let connections = Arc::new(Connections::new(config.max_frame));
        let driver =
            swarm::Driver::new(swarm, &config, connections.clone(), orders.clone(), Sink { events, wrap });
        Ok(Self { orders, connections, listening, task: tokio::spawn(driver.run(inbox)) })
    }

    /// The multiaddrs that it listens on.
    pub fn listening(&self) -> &[String] {
        &self.listening
    }

    /// Answered by `Connected`, `DialFailed` or `DialedSelf` within the dial deadline.
    pub fn dial(&self, dial: u64, endpoint: Endpoint) {
        let _ = self.orders.send(Order::Dial { dial, endpoint });
    }

    /// Queues a frame. A peer that lets its queue overflow is disconnected.
    pub fn send(&self, conn: u64, bytes: Vec<u8>) {
        self.connections.send(conn, bytes);
    }

    pub fn close(&self, conn: u64) {
        self.connections.close(conn);
    }

    /// Returns once the listening ports are free.
    pub async fn shutdown(mut self) {
        self.task.abort();
        let _ = (&mut self.task).await;
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        self.task.abort();
    }
}
