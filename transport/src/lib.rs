//! Moves bytes between Ed25519 keys over libp2p, and reports who answered at an address and who was
//! discovered. It does not know what the bytes mean, and decides nothing about trust.
//!
//! A connection that the kernel asked for carries one long-lived stream of length-prefixed frames. Any
//! connection carries streams for workloads. Applications use the `moorline` crate;
//! nothing here is a stable interface.

#![forbid(unsafe_code)]

mod behaviour;
mod connection;
mod connection_gate;
mod dial;
mod discovery;
mod driver;
mod listen;
mod pool;
mod relay;
mod routing;
mod streams;
mod swarm;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use libp2p::PeerId;
use libp2p::identity::{PublicKey, ed25519};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::connection::Connections;
use crate::driver::{Driver, Order, Orders};
pub use crate::streams::{Stream, Streams};

/// Streams that have arrived and have not been taken.
const ARRIVALS: usize = 256;

/// An Ed25519 public key.
pub type Key = [u8; 32];

/// A running libp2p node. Dropping it closes every connection and listener.
#[derive(Debug)]
pub struct Transport {
    orders: Orders,
    connections: Arc<Connections>,
    listening: Vec<String>,
    task: JoinHandle<()>,
}

pub struct Config {
    pub secret: [u8; 32],
    /// Told to the far end of each connection.
    pub site: u64,
    /// A TCP endpoint also listens on QUIC, where that is built in.
    pub listen: Vec<Endpoint>,
    pub mdns: bool,
    /// With any of these, the node walks Kademlia from them, and lets itself be found there.
    pub bootstrap: Vec<Endpoint>,
    /// Where it can be dialled besides, as through a forwarded port.
    pub advertise: Option<Endpoint>,
    /// A longer frame closes its connection, before any of it is read.
    pub max_frame: usize,
    /// The largest frame that is taken from a peer that is no member.
    pub max_stranger_frame: usize,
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
    Connected {
        conn: u64,
        peer: Key,
        site: u64,
        dial: Option<u64>,
    },
    DialFailed {
        dial: u64,
        reason: String,
    },
    DialedSelf {
        dial: u64,
    },
    Received {
        conn: u64,
        bytes: Vec<u8>,
    },
    Closed {
        conn: u64,
    },
    Discovered {
        peer: Key,
        multiaddr: String,
    },
    /// The multiaddrs that it listens on have changed to these.
    Listening(Vec<String>),
}

/// What a peer is allowed, and is used for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerPolicy {
    /// The limits on strangers do not apply to it.
    pub member: bool,
    /// This node relays for the peer.
    pub relayed: bool,
    /// The peer is tried as a relay.
    pub relay: bool,
    /// A reservation is kept there.
    pub reserve: bool,
    /// The peer's connections from any other site get no streams.
    pub site: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct PeerPolicies(Arc<Mutex<HashMap<PeerId, PeerPolicy>>>);

impl PeerPolicies {
    fn of(&self, peer: &PeerId) -> PeerPolicy {
        self.0.lock().get(peer).copied().unwrap_or_default()
    }

    fn set(&self, peer: PeerId, policy: PeerPolicy) {
        if policy == PeerPolicy::default() {
            self.0.lock().remove(&peer)
        } else {
            self.0.lock().insert(peer, policy)
        };
    }
}

fn peer_id(key: &Key) -> Option<PeerId> {
    Some(PublicKey::from(ed25519::PublicKey::try_from_bytes(key).ok()?).to_peer_id())
}

/// An Ed25519 peer id holds the key itself.
fn key_of(peer: &PeerId) -> Option<Key> {
    Some(PublicKey::try_decode_protobuf(peer.as_ref().digest()).ok()?.try_into_ed25519().ok()?.to_bytes())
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
    /// Says whether there was room.
    fn offer(&self, event: Event) -> bool {
        (self.wrap)(event).is_none_or(|event| self.events.try_send(event).is_ok())
    }

    async fn send(&self, event: Event) {
        if let Some(event) = (self.wrap)(event) {
            // A failed send is harmless: a node that stops drops the receiver first.
            let _ = self.events.send(event).await;
        }
    }
}

impl Transport {
    /// Returns once every listener is open, with the streams that others will open. Each event is passed
    /// through `wrap` into `events`.
    pub async fn start<T: Send + 'static>(
        config: Config,
        events: mpsc::Sender<T>,
        wrap: fn(Event) -> Option<T>,
    ) -> io::Result<(Self, mpsc::Receiver<(Key, Stream)>)> {
        let connections = Arc::new(Connections::new(&config));
        let mut swarm = swarm::build(&config, &connections.policies)?;
        if let Some(Endpoint { host, port, quic }) = &config.advertise
            && let Ok(ip) = host.parse()
        {
            swarm.add_external_address(dial::multiaddr(std::net::SocketAddr::new(ip, *port), *quic));
        }
        let listening = listen::open(&mut swarm, &config.listen).await?;
        let (orders, inbox) = mpsc::unbounded_channel();
        let (arrivals, arrived) = mpsc::channel(ARRIVALS);
        let orders = Orders(orders);
        let driver =
            Driver::new(swarm, config, connections.clone(), orders.clone(), Sink { events, wrap }, arrivals);
        Ok((Self { orders, connections, listening, task: tokio::spawn(driver.run(inbox)) }, arrived))
    }

    /// The multiaddrs that it listens on.
    pub fn listening(&self) -> &[String] {
        &self.listening
    }

    /// Answered by `Connected`, `DialFailed` or `DialedSelf` within the dial deadline.
    pub fn dial(&self, dial: u64, endpoint: Endpoint) {
        self.orders.send(Order::Dial { dial, endpoint });
    }

    pub fn streams(&self) -> Streams {
        Streams::new(self.orders.clone())
    }

    pub fn regard(&self, peer: Key, policy: PeerPolicy) {
        let Some(peer) = peer_id(&peer) else { return };
        self.connections.policies.set(peer, policy);
        self.orders.send(Order::PeerPolicy(peer, policy));
    }

    /// While a key is wanted, it is looked up and reported as `Discovered` again and again.
    pub fn seek(&self, peer: Key, wanted: bool) {
        if let Some(peer) = peer_id(&peer) {
            self.orders.send(Order::Seek(peer, wanted));
        }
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
