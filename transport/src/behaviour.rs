//! A libp2p behaviour that opens one stream on each connection, and hands it out.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::task::{Context, Poll};

use libp2p::core::transport::PortUse;
use libp2p::core::upgrade::ReadyUpgrade;
use libp2p::core::{Endpoint, Multiaddr};
use libp2p::swarm::handler::ConnectionEvent;
use libp2p::swarm::{
    ConnectionDenied, ConnectionHandler, ConnectionHandlerEvent, ConnectionId, FromSwarm, NetworkBehaviour,
    SubstreamProtocol, ToSwarm,
};
use libp2p::{PeerId, Stream, StreamProtocol};

const PROTOCOL: StreamProtocol = StreamProtocol::new("/moorline/control/1");

#[derive(Default)]
pub(crate) struct Control {
    opened: VecDeque<Opened>,
}

#[derive(Debug)]
pub(crate) struct Opened {
    pub peer: PeerId,
    pub connection: ConnectionId,
    pub stream: Result<Stream, String>,
}

impl NetworkBehaviour for Control {
    type ConnectionHandler = Handler;
    type ToSwarm = Opened;

    fn handle_established_inbound_connection(
        &mut self,
        _: ConnectionId,
        _: PeerId,
        _: &Multiaddr,
        _: &Multiaddr,
    ) -> Result<Handler, ConnectionDenied> {
        Ok(Handler { to_open: false, to_accept: true, opened: None })
    }

    fn handle_established_outbound_connection(
        &mut self,
        _: ConnectionId,
        _: PeerId,
        _: &Multiaddr,
        _: Endpoint,
        _: PortUse,
    ) -> Result<Handler, ConnectionDenied> {
        Ok(Handler { to_open: true, to_accept: false, opened: None })
    }

    fn on_swarm_event(&mut self, _: FromSwarm) {}

    fn on_connection_handler_event(
        &mut self,
        peer: PeerId,
        connection: ConnectionId,
        stream: Result<Stream, String>,
    ) {
        self.opened.push_back(Opened { peer, connection, stream });
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ToSwarm<Opened, Infallible>> {
        self.opened.pop_front().map_or(Poll::Pending, |opened| Poll::Ready(ToSwarm::GenerateEvent(opened)))
    }
}

/// The dialler opens the stream. While it is open it keeps the connection alive; a connection that
/// never gets one is closed as idle.
pub(crate) struct Handler {
    to_open: bool,
    to_accept: bool,
    opened: Option<Result<Stream, String>>,
}

type Upgrade = ReadyUpgrade<StreamProtocol>;

impl ConnectionHandler for Handler {
    type FromBehaviour = Infallible;
    type ToBehaviour = Result<Stream, String>;
    type InboundProtocol = Upgrade;
    type OutboundProtocol = Upgrade;
    type InboundOpenInfo = ();
    type OutboundOpenInfo = ();

    fn listen_protocol(&self) -> SubstreamProtocol<Upgrade> {
        SubstreamProtocol::new(ReadyUpgrade::new(PROTOCOL), ())
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ConnectionHandlerEvent<Upgrade, (), Self::ToBehaviour>> {
        if std::mem::take(&mut self.to_open) {
            return Poll::Ready(ConnectionHandlerEvent::OutboundSubstreamRequest {
                protocol: self.listen_protocol(),
            });
        }
        self.opened
            .take()
            .map_or(Poll::Pending, |stream| Poll::Ready(ConnectionHandlerEvent::NotifyBehaviour(stream)))
    }

    fn on_behaviour_event(&mut self, never: Infallible) {
        match never {}
    }

    fn on_connection_event(&mut self, event: ConnectionEvent<Upgrade, Upgrade>) {
        match event {
            ConnectionEvent::FullyNegotiatedInbound(inbound) if self.to_accept => {
                (self.to_accept, self.opened) = (false, Some(Ok(inbound.protocol)));
            }
            ConnectionEvent::FullyNegotiatedOutbound(outbound) => self.opened = Some(Ok(outbound.protocol)),
            ConnectionEvent::DialUpgradeError(_) => {
                self.opened = Some(Err(format!("the libp2p node there does not speak {PROTOCOL}")));
            }
            _ => {}
        }
    }
}
