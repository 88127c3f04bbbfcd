//! The task that owns the swarm.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use libp2p::swarm::dial_opts::{DialOpts, PeerCondition};
use libp2p::swarm::{ConnectionId, DialError, SwarmEvent};
use libp2p::{Multiaddr, PeerId, Swarm, identify, ping};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tracing::instrument::{WithDispatch, WithSubscriber};
use tracing::{Dispatch, Level};

use crate::address::{Endpoint, is_tcp};
use crate::behaviour::{Accepted, CONTROL, NOTHING, Open, Unopened};
use crate::config::Config;
use crate::connection::{Closer, Connections};
use crate::discovery::Discovery;
use crate::event::{Event, Sink};
use crate::failure::{Failure, cause};
use crate::key::{Key, key_of};
use crate::orders::{Order, Orders};
use crate::policy::PeerPolicies;
use crate::pool::{Handle, Pool};
use crate::relay::{self, Relaying};
use crate::streams::Stream;
use crate::swarm::{Behaviour, BehaviourEvent};
use crate::{dial, listen, routing};

const TICK: Duration = Duration::from_secs(1);
/// In ticks: sounding the connections that carry streams, looking for sought keys, closing idle strangers, and
/// repeating announcements.
const PROBE: u64 = 3;
const LOOK: u64 = 3;
const SWEEP: u64 = 10;
const REPEAT: u64 = 60;
/// Between calls on a bootstrap point. The pause begins at a tick, and doubles up to this.
const CALL: Duration = Duration::from_secs(30);

/// libp2p warns of what is normal here, such as a routing table that is empty. A subscriber that enables it at the
/// debug level gets all its lines. None of our own events may be reached from inside: `tracing` could switch them off.
fn quietly<F: Future>(future: F) -> WithDispatch<F> {
    match tracing::enabled!(target: "libp2p", Level::DEBUG) {
        true => future.with_current_subscriber(),
        false => future.with_subscriber(Dispatch::none()),
    }
}

pub(crate) struct Driver<T> {
    swarm: Swarm<Behaviour>,
    connections: Arc<Connections>,
    policies: PeerPolicies,
    orders: Orders,
    sink: Sink<T>,
    arrivals: mpsc::Sender<(Key, Stream)>,
    config: Config,
    attempts: HashMap<ConnectionId, oneshot::Sender<Result<Handle, Failure>>>,
    pool: Pool,
    discovery: Discovery,
    relaying: Relaying,
    /// The listeners have changed since that was last reported.
    moved: bool,
    /// Dials and open connections, which end with the driver.
    tasks: JoinSet<()>,
    /// The dials in progress, one for each bootstrap address.
    calls: JoinSet<()>,
}

impl<T: Send + 'static> Driver<T> {
    pub fn new(
        swarm: Swarm<Behaviour>,
        config: Config,
        connections: Arc<Connections>,
        orders: Orders,
        sink: Sink<T>,
        arrivals: mpsc::Sender<(Key, Stream)>,
    ) -> Self {
        let policies = connections.policies.clone();
        Self {
            swarm,
            connections,
            policies,
            orders,
            sink,
            arrivals,
            config,
            attempts: Default::default(),
            pool: Default::default(),
            discovery: Default::default(),
            relaying: Default::default(),
            moved: false,
            tasks: Default::default(),
            calls: Default::default(),
        }
    }

    pub async fn run(mut self, mut orders: mpsc::UnboundedReceiver<Order>) {
        let mut clock = tokio::time::interval(TICK);
        let mut ticks = 0;
        clock.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        self.call_bootstrap_points();
        loop {
            tokio::select! {
                event = quietly(self.swarm.select_next_some()) => self.on_event(event),
                Some(order) = orders.recv() => self.on_order(order),
                Some(_) = self.tasks.join_next() => {}
                _ = clock.tick() => {
                    ticks += 1;
                    self.on_tick(ticks);
                }
            }
            // Announcements repeat, so one that finds the queue full is dropped.
            for (peer, address) in std::mem::take(&mut self.discovery.news) {
                self.key_of(&peer)
                    .map(|peer| self.sink.offer(Event::Discovered { peer, multiaddr: address.to_string() }));
            }
        }
    }

    /// Starts over, since a node that has moved must be met again soon.
    fn call_bootstrap_points(&mut self) {
        self.calls = JoinSet::new();
        for endpoint in self.config.bootstrap.clone() {
            let orders = self.orders.clone();
            self.calls.spawn(async move {
                let mut pause = TICK;
                loop {
                    match dial::connect(&endpoint, &orders).await {
                        Ok(connection) => orders.send(Order::Bootstrapped(connection.id)),
                        Err(Failure::Myself) => return,
                        Err(why) if pause == TICK => tracing::warn!(endpoint.host, endpoint.port, %why, "a bootstrap point does not answer; retrying"),
                        Err(_) => {}
                    }
                    tokio::time::sleep(pause).await;
                    pause = CALL.min(pause * 2);
                }
            });
        }
    }

    fn on_tick(&mut self, ticks: u64) {
        if self.moved {
            let direct = self.swarm.listeners().filter(|address| !relay::is_circuit(address));
            let mut addresses: Vec<_> = direct.cloned().collect();
            addresses.sort();
            let addresses = listen::ranked(addresses, &self.config.listen);
            self.moved = !self.sink.offer(Event::Listening(addresses));
            self.call_bootstrap_points();
        }
        for relay in self.relaying.relays.clone() {
            self.reserve(relay);
        }
        if ticks.is_multiple_of(PROBE) {
            for connection in self.pool.take_due_for_probe() {
                self.probe(connection);
            }
        }
        let kademlia = &mut self.swarm.behaviour_mut().kademlia;
        if ticks.is_multiple_of(LOOK) {
            self.discovery.look(kademlia, !self.config.bootstrap.is_empty());
        }
        if ticks.is_multiple_of(REPEAT) {
            self.discovery.repeat(kademlia);
        }
        if ticks.is_multiple_of(SWEEP) {
            for id in self.pool.expired(&self.policies) {
                self.swarm.close_connection(id);
            }
        }
    }

    /// Closes the connection unless its far end answers. libp2p's own ping takes most of a minute to give up, which is
    /// too long for the streams that wait on it.
    fn probe(&mut self, id: ConnectionId) {
        let orders = self.orders.clone();
        let answered = orders.ask(move |answer| Order::Open(id, Open { protocol: NOTHING, answer }));
        self.tasks.spawn(async move {
            orders.send(match answered.await {
                Ok(Ok(_) | Err(Unopened::Refused(_))) => Order::ProbeAnswered(id),
                _ => Order::Close(id),
            });
        });
    }

    /// Ends the connection's streams at once, since the connection itself may take long to send its last bytes.
    fn close(&mut self, id: ConnectionId) {
        if let Some(pooled) = self.pool.get_mut(id) {
            pooled.handle.closed.cancel();
        }
        self.swarm.close_connection(id);
    }

    fn reserve(&mut self, relay: PeerId) {
        let wanted = self.policies.of(&relay).reserve && cfg!(feature = "relay");
        if wanted
            && !self.relaying.reservations.contains_key(&relay)
            && let Ok(listener) = self.swarm.listen_on(relay::circuit(relay))
        {
            self.relaying.reservations.insert(relay, listener);
        }
    }

    fn on_order(&mut self, order: Order) {
        match order {
            Order::Dial { dial, endpoint } => self.dial(dial, endpoint),
            Order::Attempt { address, peer, answer } => self.attempt(address, peer, answer),
            Order::Open(id, open) => {
                let Some(pooled) = self.pool.get_mut(id) else { return };
                pooled.control |= open.protocol == CONTROL;
                self.swarm.behaviour_mut().opener.open(pooled.handle.peer, id, open);
            }
            Order::Pick { peer, answer } => {
                let _ = answer.send(
                    self.pool
                        .pick(&peer, self.policies.of(&peer).site)
                        .ok_or_else(|| self.relaying.relays.iter().copied().collect()),
                );
            }
            Order::Suspect(id) => {
                if let Some(pooled) = self.pool.get_mut(id) {
                    pooled.suspect = true;
                }
            }
            Order::ProbeAnswered(id) => {
                if let Some(pooled) = self.pool.get_mut(id) {
                    pooled.probing = false;
                    pooled.suspect = false;
                }
            }
            Order::SiteKnown(id, site) => {
                if let Some(pooled) = self.pool.get_mut(id) {
                    pooled.site = Some(site);
                }
            }
            Order::Close(id) => self.close(id),
            Order::Bootstrapped(id) => {
                let Some(pooled) = self.pool.get_mut(id) else { return };
                let kademlia = &mut self.swarm.behaviour_mut().kademlia;
                self.discovery.meet(kademlia, pooled.handle.peer, pooled.remote.clone(), &self.policies);
                routing::walk(kademlia);
            }
            Order::PeerPolicy(peer, policy) => {
                if policy.relay {
                    self.relaying.relays.insert(peer)
                } else {
                    self.relaying.relays.remove(&peer)
                };
                // libp2p cannot end a circuit or a reservation other than with its connection.
                if !policy.relayed && self.relaying.served.remove(&peer) {
                    let _ = self.swarm.disconnect_peer_id(peer);
                }
                self.reserve(peer);
            }
            Order::Seek(peer, wanted) => self.discovery.seek(peer, wanted),
        }
    }

    fn dial(&mut self, dial: u64, endpoint: Endpoint) {
        let connections = self.connections.clone();
        let orders = self.orders.clone();
        let sink = self.sink.clone();
        let Config { dial_deadline, usable_key, .. } = self.config;
        self.tasks.spawn(async move {
            let greeted = async {
                let closer = Closer(dial::connect(&endpoint, &orders).await?, orders.clone());
                let unusable = || {
                    Failure::Other(format!("{} answered, whose key is weak or not Ed25519", closer.0.peer))
                };
                let key = key_of(&closer.0.peer).filter(usable_key).ok_or_else(unusable)?;
                let stream = dial::open(&closer.0, CONTROL, &orders).await?;
                connections
                    .greet(key, stream, closer)
                    .await
                    .map_err(|error| Failure::Other(error.to_string()))
            };
            match tokio::time::timeout(dial_deadline, greeted).await {
                Ok(Ok(link)) => connections.serve(link, Some(dial), &sink).await,
                Ok(Err(Failure::Myself)) => sink.send(Event::DialedSelf { dial }).await,
                Ok(Err(Failure::Other(reason))) => sink.send(Event::DialFailed { dial, reason }).await,
                Err(_) => sink.send(Event::DialFailed { dial, reason: "no answer".into() }).await,
            }
        });
    }

    fn attempt(
        &mut self,
        address: Multiaddr,
        peer: Option<PeerId>,
        answer: oneshot::Sender<Result<Handle, Failure>>,
    ) {
        // Two nodes that dial each other from their listening ports both fail.
        let options = match (peer, is_tcp(&address)) {
            (Some(peer), _) => DialOpts::peer_id(peer)
                .condition(PeerCondition::Always)
                .addresses(vec![address])
                .allocate_new_port()
                .build(),
            (None, true) => DialOpts::unknown_peer_id().address(address).allocate_new_port().build(),
            (None, false) => DialOpts::unknown_peer_id().address(address).build(),
        };
        let connection = options.connection_id();
        self.attempts.insert(connection, answer);
        let before = std::mem::replace(&mut self.swarm.behaviour_mut().connection_gate.dialling, true);
        let dialled = self.swarm.dial(options);
        self.swarm.behaviour_mut().connection_gate.dialling = before;
        if let Err(error) = dialled {
            self.fail(connection, &error);
        }
    }

    fn on_event(&mut self, event: SwarmEvent<BehaviourEvent>) {
        match event {
            SwarmEvent::Behaviour(event) => self.on_behaviour(event),
            SwarmEvent::ConnectionEstablished { peer_id, connection_id, endpoint, .. } => {
                let remote = endpoint.get_remote_address().clone();
                let handle = self.pool.add(
                    connection_id,
                    peer_id,
                    remote,
                    endpoint.is_dialer(),
                    endpoint.is_relayed(),
                );
                self.attempts.remove(&connection_id).map(|answer| answer.send(Ok(handle)));
                self.pool.displaced(&self.policies).map(|old| self.swarm.close_connection(old));
            }
            SwarmEvent::OutgoingConnectionError { connection_id, error, .. } => {
                self.fail(connection_id, &error)
            }
            SwarmEvent::ConnectionClosed { peer_id, connection_id, num_established, .. } => {
                self.pool.remove(connection_id, peer_id);
                if num_established == 0 {
                    self.relaying.served.remove(&peer_id);
                }
            }
            SwarmEvent::NewListenAddr { address, .. } | SwarmEvent::ExpiredListenAddr { address, .. } => {
                self.moved |= !relay::is_circuit(&address);
            }
            SwarmEvent::ListenerClosed { listener_id, .. } => {
                self.relaying.reservations.retain(|_, listener| *listener != listener_id)
            }
            _ => {}
        }
    }

    fn on_behaviour(&mut self, event: BehaviourEvent) {
        match event {
            BehaviourEvent::Opener(accepted) => self.on_accepted(accepted),
            BehaviourEvent::Identify(identify::Event::Received { connection_id, info, .. }) => {
                let Some(via) = self.pool.get_mut(connection_id) else { return };
                if self.policies.of(&via.handle.peer).member && !via.relayed {
                    let listeners = Vec::from_iter(self.swarm.listeners().cloned());
                    let puncher = &mut self.swarm.behaviour_mut().hole_puncher;
                    relay::offer_outer_addresses(puncher, &info.observed_addr, &listeners);
                }
                let kademlia = &mut self.swarm.behaviour_mut().kademlia;
                self.discovery.on_identified(kademlia, via, info, &self.policies);
            }
            // The kernel judges those that carry its frames.
            BehaviourEvent::Ping(ping::Event { connection, result: Err(failure), .. })
                if !matches!(failure, ping::Failure::Unsupported)
                    && self.pool.get_mut(connection).is_some_and(|pooled| !pooled.control) =>
            {
                self.close(connection);
            }
            #[cfg(feature = "mdns")]
            BehaviourEvent::Mdns(event) | BehaviourEvent::MdnsV6(event) => {
                self.discovery.on_mdns(event, &self.policies)
            }
            #[cfg(feature = "relay")]
            BehaviourEvent::RelayServer(
                libp2p::relay::Event::ReservationReqAccepted { src_peer_id: peer, .. }
                | libp2p::relay::Event::CircuitReqAccepted { src_peer_id: peer, .. },
            ) => {
                self.relaying.served.insert(peer);
                // Apply the policy again: the peer may have lost its right to be relayed while this was being granted.
                self.on_order(Order::PeerPolicy(peer, self.policies.of(&peer)));
            }
            _ => {}
        }
    }

    fn on_accepted(&mut self, Accepted { connection, protocol, stream }: Accepted) {
        let Some(pooled) = self.pool.get_mut(connection) else { return };
        pooled.control |= protocol == CONTROL;
        let handle = pooled.handle.clone();
        let Some(key) = self.key_of(&handle.peer) else { return };
        if protocol != CONTROL {
            // If the queue is full the stream is reset, and its opener tries again.
            return drop(self.arrivals.try_send((key, Stream::new(stream, handle))));
        }
        let connections = self.connections.clone();
        let sink = self.sink.clone();
        let deadline = self.config.dial_deadline;
        let closer = Closer(handle, self.orders.clone());
        self.tasks.spawn(async move {
            if let Ok(Ok(link)) = tokio::time::timeout(deadline, connections.greet(key, stream, closer)).await
            {
                connections.serve(link, None, &sink).await;
            }
        });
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

    fn key_of(&self, peer: &PeerId) -> Option<Key> {
        key_of(peer).filter(self.config.usable_key)
    }
}
