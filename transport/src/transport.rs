//! The handle on a running libp2p node.

use std::io;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::address::{Endpoint, multiaddr};
use crate::config::Config;
use crate::connection::Connections;
use crate::driver::Driver;
use crate::event::{Event, Sink};
use crate::key::{Key, peer_id};
use crate::orders::{Order, Orders};
use crate::policy::PeerPolicy;
use crate::streams::{Stream, Streams};
use crate::{listen, swarm};

/// Streams that have arrived and have not been taken.
const ARRIVALS: usize = 256;

/// A running libp2p node. Dropping it closes every connection and listener.
#[derive(Debug)]
pub struct Transport {
    orders: Orders,
    connections: Arc<Connections>,
    listening: Vec<String>,
    task: JoinHandle<()>,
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
            swarm.add_external_address(multiaddr(std::net::SocketAddr::new(ip, *port), *quic));
        }
        let listening = listen::open(&mut swarm, &config.listen).await?;
        let (orders, inbox) = mpsc::unbounded_channel();
        let (arrivals, arrived) = mpsc::channel(ARRIVALS);
        let orders = Orders(orders);
        let driver = Driver::new(
            swarm,
            config,
            connections.clone(),
            orders.clone(),
            Sink::new(events, wrap),
            arrivals,
        );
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

    pub fn set_policy(&self, peer: Key, policy: PeerPolicy) {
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
