//! The orders that others give to the task that owns the swarm.

use libp2p::swarm::ConnectionId;
use libp2p::{Multiaddr, PeerId};
use tokio::sync::{mpsc, oneshot};

use crate::address::Endpoint;
use crate::behaviour::Open;
use crate::failure::Failure;
use crate::policy::PeerPolicy;
use crate::pool::Handle;

#[derive(Debug)]
pub(crate) enum Order {
    Dial {
        dial: u64,
        endpoint: Endpoint,
    },
    Attempt {
        address: Multiaddr,
        peer: Option<PeerId>,
        answer: oneshot::Sender<Result<Handle, Failure>>,
    },
    Open(ConnectionId, Open),
    /// Answered by a connection with room for a stream, or else by the relays to try.
    Pick {
        peer: PeerId,
        answer: oneshot::Sender<Result<Handle, Vec<PeerId>>>,
    },
    Suspect(ConnectionId),
    /// The far end has answered a liveness probe.
    ProbeAnswered(ConnectionId),
    SiteKnown(ConnectionId, u64),
    Close(ConnectionId),
    /// This connection leads to a bootstrap address.
    Bootstrapped(ConnectionId),
    PeerPolicy(PeerId, PeerPolicy),
    Seek(PeerId, bool),
}

#[derive(Clone, Debug)]
pub(crate) struct Orders(pub mpsc::UnboundedSender<Order>);

impl Orders {
    /// Does nothing once the transport has stopped.
    pub fn send(&self, order: Order) {
        let _ = self.0.send(order);
    }

    /// The order is given at once.
    pub fn ask<T, F: FnOnce(oneshot::Sender<T>) -> Order>(
        &self,
        order: F,
    ) -> impl Future<Output = Result<T, Failure>> + use<T, F> {
        let (answer, answered) = oneshot::channel();
        self.send(order(answer));
        async { answered.await.map_err(|_| Failure::Other("the connection was closed".into())) }
    }
}
