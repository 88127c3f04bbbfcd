//! Builds the libp2p swarm, and the task that drives it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use libp2p::connection_limits::{self, ConnectionLimits};
use libp2p::core::muxing::StreamMuxerBox;
use libp2p::core::upgrade::Version;
use libp2p::identity::{Keypair, PublicKey};
use libp2p::multiaddr::Protocol;
use libp2p::swarm::behaviour::toggle::Toggle;
use libp2p::swarm::dial_opts::DialOpts;
use libp2p::swarm::{ConnectionId, DialError, NetworkBehaviour, SwarmEvent};
use libp2p::{Multiaddr, PeerId, Swarm, Transport, noise, tcp, yamux};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use crate::behaviour::{Control, Opened};
use crate::connection::{Closer, Connections, Link};
use crate::dial::{self, Failure};
use crate::{Config, Endpoint, Event, Key, Sink};

/// Inbound handshakes in progress. Further callers are turned away, and try again.
const HANDSHAKES: u32 = 256;
/// Announcements that are remembered, and repeated every `REPEAT` while they stand.
#[cfg(feature = "mdns")]
const ANNOUNCEMENTS: usize = 1024;
const REPEAT: Duration = Duration::from_secs(60);

#[cfg(feature = "mdns")]
type Mdns = libp2p::mdns::tokio::Behaviour;
#[cfg(not(feature = "mdns"))]
type Mdns = libp2p::swarm::dummy::Behaviour;

#[derive(NetworkBehaviour)]
pub(crate) struct Behaviour {
    limits: connection_limits::Behaviour,
    control: Control,
    mdns: Toggle<Mdns>,
}

#[derive(Debug)]
pub(crate) enum Order {
    Dial { dial: u64, endpoint: Endpoint },
    Attempt { address: Multiaddr, answer: oneshot::Sender<Result<Link, Failure>> },
    Close(ConnectionId),
}

pub(crate) fn build(config: &Config) -> io::Result<Swarm<Behaviour>> {
    let keypair = Keypair::ed25519_from_bytes(config.secret).map_err(io::Error::other)?;
    let me = keypair.public().to_peer_id();
    let transport = tcp::tokio::Transport::new(tcp::Config::new())
        .upgrade(Version::V1Lazy)
        .authenticate(noise::Config::new(&keypair).map_err(io::Error::other)?)
        .multiplex(yamux::Config::default())
        .timeout(config.dial_deadline)
        .map(|(peer, muxer), _| (peer, StreamMuxerBox::new(muxer)));
    #[cfg(feature = "quic")]
    let transport = libp2p::quic::tokio::Transport::new(libp2p::quic::Config::new(&keypair))
        .map(|(peer, muxer), _| (peer, StreamMuxerBox::new(muxer)))
        .or_transport(transport)
        .map(|either, _| either.into_inner());
    let limits = ConnectionLimits::default().with_max_pending_incoming(Some(HANDSHAKES));
    let behaviour = Behaviour {
        limits: connection_limits::Behaviour::new(limits),
        control: Control::default(),
        mdns: config.mdns.then(|| mdns(me)).transpose()?.into(),
    };
    let settings = libp2p::swarm::Config::with_tokio_executor()
        .with_idle_connection_timeout(config.dial_deadline)
        .with_max_negotiating_inbound_streams(8);
    Ok(Swarm::new(transport.boxed(), behaviour, me, settings))
}

#[cfg(feature = "mdns")]
fn mdns(me: PeerId) -> io::Result<Mdns> {
    // libp2p's default is to ask every five minutes.
    Mdns::new(libp2p::mdns::Config { query_interval: Duration::from_secs(15), ..Default::default() }, me)
}

#[cfg(not(feature = "mdns"))]
fn mdns(_: PeerId) -> io::Result<Mdns> {
    Err(io::Error::other("mDNS needs the `mdns` cargo feature"))
}

/// The innermost cause, which is where libp2p keeps the part that a person can use.
pub(crate) fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).filter(|text| !text.is_empty()).last().unwrap_or_default()
}

pub(crate) struct Driver<T> {
    swarm: Swarm<Behaviour>,
    connections: Arc<Connections>,
    orders: mpsc::UnboundedSender<Order>,
    sink: Sink<T>,
    dial_deadline: Duration,
    usable_key: fn(&Key) -> bool,
    attempts: HashMap<ConnectionId, oneshot::Sender<Result<Link, Failure>>>,
    announced: HashMap<PeerId, Multiaddr>,
    /// Dials and open connections, which end with the driver.
    tasks: JoinSet<()>,
}

impl<T: Send + 'static> Driver<T> {
    pub fn new(
        swarm: Swarm<Behaviour>,
        config: &Config,
        connections: Arc<Connections>,
        orders: mpsc::UnboundedSender<Order>,
        sink: Sink<T>,
    ) -> Self {
        let Config { dial_deadline, usable_key, .. } = *config;
        let (attempts, announced, tasks) = Default::default();
        Self { swarm, connections, orders, sink, dial_deadline, usable_key, attempts, announced, tasks }
    }

    pub async fn run(mut self, mut orders: mpsc::UnboundedReceiver<Order>) {
        let mut repeat = tokio::time::interval(REPEAT);
        loop {
            tokio::select! {
                event = self.swarm.select_next_some() => self.on_event(event),
                Some(order) = orders.recv() => self.on_order(order),
                Some(_) = self.tasks.join_next() => {}
                _ = repeat.tick() => self.announced.iter().for_each(|(peer, address)| self.announce(peer, address)),
            }
        }
    }

    fn on_order(&mut self, order: Order) {
        match order {
            Order::Dial { dial, endpoint } => {
                let (connections, orders, sink) =
                    (self.connections.clone(), self.orders.clone(), self.sink.clone());
                let deadline = self.dial_deadline;
                self.tasks.spawn(async move {
                    match tokio::time::timeout(deadline, dial::connect(&endpoint, &orders)).await {
                        Ok(Ok(link)) => connections.serve(link, Some(dial), &sink).await,
                        Ok(Err(Failure::Myself)) => sink.send(Event::DialedSelf { dial }).await,
                        Ok(Err(Failure::Other(reason))) => {
                            sink.send(Event::DialFailed { dial, reason }).await
                        }
                        Err(_) => sink.send(Event::DialFailed { dial, reason: "no answer".into() }).await,
                    }
                });
            }
            Order::Attempt { address, answer } => {
                let tcp = address.iter().any(|part| matches!(part, Protocol::Tcp(_)));
                let options = DialOpts::unknown_peer_id().address(address);
                // Two nodes that dial each other from their listening ports both fail.
                let options = if tcp { options.allocate_new_port() } else { options }.build();
                let connection = options.connection_id();
                self.attempts.insert(connection, answer);
                if let Err(error) = self.swarm.dial(options) {
                    self.fail(connection, &error);
                }
            }
            Order::Close(connection) => drop(self.swarm.close_connection(connection)),
        }
    }

    fn on_event(&mut self, event: SwarmEvent<BehaviourEvent>) {
        match event {
            SwarmEvent::Behaviour(BehaviourEvent::Control(opened)) => self.on_opened(opened),
            SwarmEvent::OutgoingConnectionError { connection_id, error, .. } => {
                self.fail(connection_id, &error)
            }
            SwarmEvent::ConnectionClosed { connection_id, .. } => {
                self.fail(connection_id, &DialError::Aborted)
            }
            #[cfg(feature = "mdns")]
            SwarmEvent::Behaviour(BehaviourEvent::Mdns(event)) => match event {
                libp2p::mdns::Event::Discovered(found) => {
                    for (peer, address) in found {
                        let tcp = address.iter().any(|part| matches!(part, Protocol::Tcp(_)));
                        if tcp && (self.announced.len() < ANNOUNCEMENTS || self.announced.contains_key(&peer))
                        {
                            self.announce(&peer, &address);
                            self.announced.insert(peer, address);
                        }
                    }
                }
                libp2p::mdns::Event::Expired(gone) => {
                    self.announced
                        .retain(|peer, address| !gone.iter().any(|(p, a)| p == peer && a == address));
                }
            },
            _ => {}
        }
    }

    fn on_opened(&mut self, Opened { peer, connection, stream }: Opened) {
        let closer = Closer(connection, self.orders.clone());
        let key =
            self.key_of(&peer).ok_or_else(|| format!("{peer} answered, whose key is weak or not Ed25519"));
        let link = key.and_then(|peer| Ok(Link { peer, stream: stream?, closer }));
        match (self.attempts.remove(&connection), link) {
            (Some(answer), link) => drop(answer.send(link.map_err(Failure::Other))),
            (None, Ok(link)) => {
                let (connections, sink) = (self.connections.clone(), self.sink.clone());
                self.tasks.spawn(async move { connections.serve(link, None, &sink).await });
            }
            (None, Err(_)) => {}
        }
    }

    fn fail(&mut self, connection: ConnectionId, error: &DialError) {
        let Some(answer) = self.attempts.remove(&connection) else { return };
        let _ = answer.send(Err(match error {
            // Every dial has an address, and the swarm leaves out those that it listens on itself.
            DialError::LocalPeerId { .. } | DialError::NoAddresses => Failure::Myself,
            DialError::Aborted => Failure::Other("the connection was closed".into()),
            DialError::Transport(errors) if !errors.is_empty() => Failure::Other(cause(&errors[0].1)),
            other => Failure::Other(cause(other)),
        }));
    }

    /// An Ed25519 peer id holds the key itself.
    fn key_of(&self, peer: &PeerId) -> Option<Key> {
        let key = PublicKey::try_decode_protobuf(peer.as_ref().digest()).ok()?;
        Some(key.try_into_ed25519().ok()?.to_bytes()).filter(self.usable_key)
    }

    /// Announcements repeat, so one that finds the queue full is dropped.
    fn announce(&self, peer: &PeerId, address: &Multiaddr) {
        let event = self.key_of(peer).map(|peer| Event::Discovered { peer, multiaddr: address.to_string() });
        if let Some(event) = event.and_then(self.sink.wrap) {
            let _ = self.sink.events.try_send(event);
        }
    }
}
