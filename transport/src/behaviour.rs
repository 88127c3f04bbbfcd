//! A libp2p behaviour that opens and accepts Moorline's two kinds of stream, and hands them out.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::{Ready, ready};
use std::task::{Context, Poll};

use libp2p::core::transport::PortUse;
use libp2p::core::upgrade::{InboundUpgrade, ReadyUpgrade, UpgradeInfo};
use libp2p::core::{Endpoint, Multiaddr};
use libp2p::swarm::handler::ConnectionEvent;
use libp2p::swarm::{
    ConnectionDenied, ConnectionHandler, ConnectionHandlerEvent, ConnectionId, FromSwarm, NetworkBehaviour,
    NotifyHandler, StreamUpgradeError, SubstreamProtocol, ToSwarm,
};
use libp2p::{PeerId, Stream, StreamProtocol};
use tokio::sync::oneshot;

use crate::failure::cause;
use crate::relay::is_circuit;

/// Frames for the kernel. The dialler opens one on each connection that the kernel asked for.
pub(crate) const CONTROL: StreamProtocol = StreamProtocol::new("/moorline/control/1");
/// Bytes for a workload. Either end opens any number, on any connection.
pub(crate) const DATA: StreamProtocol = StreamProtocol::new("/moorline/stream/1");

/// No node speaks this, and its refusal shows that it is alive.
pub(crate) const NOTHING: StreamProtocol = StreamProtocol::new("/moorline/nothing");

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unopened {
    #[error("the libp2p node there does not speak {0}")]
    Refused(StreamProtocol),
    #[error("{0}")]
    Broken(String),
}

#[derive(Default)]
pub(crate) struct Opener {
    queue: VecDeque<ToSwarm<Accepted, Open>>,
}

#[derive(Debug)]
pub(crate) struct Open {
    pub protocol: StreamProtocol,
    /// Dropped if the connection closes first.
    pub answer: oneshot::Sender<Result<Stream, Unopened>>,
}

#[derive(Debug)]
pub(crate) struct Accepted {
    pub connection: ConnectionId,
    pub protocol: StreamProtocol,
    pub stream: Stream,
}

impl Opener {
    pub fn open(&mut self, peer_id: PeerId, connection: ConnectionId, event: Open) {
        self.queue.push_back(ToSwarm::NotifyHandler {
            peer_id,
            handler: NotifyHandler::One(connection),
            event,
        });
    }
}

impl NetworkBehaviour for Opener {
    type ConnectionHandler = Handler;
    type ToSwarm = Accepted;

    fn handle_established_inbound_connection(
        &mut self,
        _: ConnectionId,
        _: PeerId,
        local: &Multiaddr,
        _: &Multiaddr,
    ) -> Result<Handler, ConnectionDenied> {
        Ok(Handler { takes_control: !is_circuit(local), ..Handler::default() })
    }

    fn handle_established_outbound_connection(
        &mut self,
        _: ConnectionId,
        _: PeerId,
        _: &Multiaddr,
        _: Endpoint,
        _: PortUse,
    ) -> Result<Handler, ConnectionDenied> {
        Ok(Handler::default())
    }

    fn on_swarm_event(&mut self, _: FromSwarm) {}

    fn on_connection_handler_event(
        &mut self,
        _: PeerId,
        connection: ConnectionId,
        (protocol, stream): (StreamProtocol, Stream),
    ) {
        self.queue.push_back(ToSwarm::GenerateEvent(Accepted { connection, protocol, stream }));
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ToSwarm<Accepted, Open>> {
        self.queue.pop_front().map_or(Poll::Pending, Poll::Ready)
    }
}

/// An open stream keeps its connection alive. One that has none is closed as idle.
#[derive(Default)]
pub(crate) struct Handler {
    takes_control: bool,
    to_open: VecDeque<Open>,
    accepted: VecDeque<(StreamProtocol, Stream)>,
}

/// Takes any of these protocols, and says which it was.
pub(crate) struct AnyOf(Vec<StreamProtocol>);

impl UpgradeInfo for AnyOf {
    type Info = StreamProtocol;
    type InfoIter = Vec<StreamProtocol>;

    fn protocol_info(&self) -> Vec<StreamProtocol> {
        self.0.clone()
    }
}

impl InboundUpgrade<Stream> for AnyOf {
    type Output = (StreamProtocol, Stream);
    type Error = Infallible;
    type Future = Ready<Result<Self::Output, Infallible>>;

    fn upgrade_inbound(self, stream: Stream, protocol: StreamProtocol) -> Self::Future {
        ready(Ok((protocol, stream)))
    }
}

type One = ReadyUpgrade<StreamProtocol>;

impl ConnectionHandler for Handler {
    type FromBehaviour = Open;
    type ToBehaviour = (StreamProtocol, Stream);
    type InboundProtocol = AnyOf;
    type OutboundProtocol = One;
    type InboundOpenInfo = ();
    type OutboundOpenInfo = Open;

    fn listen_protocol(&self) -> SubstreamProtocol<AnyOf> {
        SubstreamProtocol::new(AnyOf(vec![CONTROL, DATA]), ())
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ConnectionHandlerEvent<One, Open, Self::ToBehaviour>> {
        if let Some(open) = self.to_open.pop_front() {
            let protocol = SubstreamProtocol::new(ReadyUpgrade::new(open.protocol.clone()), open);
            return Poll::Ready(ConnectionHandlerEvent::OutboundSubstreamRequest { protocol });
        }
        self.accepted
            .pop_front()
            .map_or(Poll::Pending, |stream| Poll::Ready(ConnectionHandlerEvent::NotifyBehaviour(stream)))
    }

    fn on_behaviour_event(&mut self, open: Open) {
        self.to_open.push_back(open);
    }

    fn on_connection_event(&mut self, event: ConnectionEvent<AnyOf, One, (), Open>) {
        match event {
            ConnectionEvent::FullyNegotiatedInbound(inbound) => {
                let wanted = inbound.protocol.0 == DATA || std::mem::take(&mut self.takes_control);
                self.accepted.extend(wanted.then_some(inbound.protocol));
            }
            ConnectionEvent::FullyNegotiatedOutbound(outbound) => {
                drop(outbound.info.answer.send(Ok(outbound.protocol)))
            }
            ConnectionEvent::DialUpgradeError(failed) => {
                let why = match failed.error {
                    StreamUpgradeError::NegotiationFailed => Unopened::Refused(failed.info.protocol),
                    other => Unopened::Broken(cause(&other)),
                };
                let _ = failed.info.answer.send(Err(why));
            }
            _ => {}
        }
    }
}
