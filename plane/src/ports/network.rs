//! The network port, on libp2p.

use futures::future::BoxFuture;
use moorline_kernel::base::{Addr, Error, ErrorCode, Identity, NodeId};
use moorline_kernel::limits;
use moorline_kernel::port::{ConnId, DialId, Input, NetCommand, NetEvent};
use moorline_transport::{Config, Endpoint, Event, Transport};

use super::{Inbox, Port};

#[derive(Debug)]
pub struct Network(Transport);

impl Network {
    pub async fn start(
        identity: &Identity,
        listen: &[Addr],
        mdns: bool,
        inbox: &Inbox,
    ) -> Result<Self, Error> {
        let config = Config {
            secret: identity.secret(),
            listen: listen.iter().map(endpoint).collect(),
            mdns,
            max_frame: limits::FRAME_BYTES,
            // The kernel's own deadline comes first, and gives the better message.
            dial_deadline: limits::DIAL_DEADLINE * 11 / 10,
            usable_key: |key| NodeId::from_bytes(*key).is_ok(),
        };
        let transport = Transport::start(config, inbox.network.clone(), input).await;
        transport.map(Self).map_err(|error| ErrorCode::Io.with(error.to_string()))
    }

    pub fn listening(&self) -> Vec<String> {
        self.0.listening().to_vec()
    }
}

fn endpoint(addr: &Addr) -> Endpoint {
    Endpoint { host: addr.host().to_owned(), port: addr.port(), quic: addr.is_quic() }
}

fn input(event: Event) -> Option<Input> {
    Some(Input::Net(match event {
        Event::Connected { conn, peer, dial } => NetEvent::Connected {
            conn: ConnId(conn),
            peer: NodeId::from_bytes(peer).ok()?,
            dial: dial.map(DialId),
        },
        Event::DialFailed { dial, reason } => NetEvent::DialFailed { dial: DialId(dial), reason },
        Event::DialedSelf { dial } => NetEvent::DialedSelf { dial: DialId(dial) },
        Event::Received { conn, bytes } => NetEvent::Received { conn: ConnId(conn), bytes },
        Event::Closed { conn } => NetEvent::Closed { conn: ConnId(conn) },
        Event::Discovered { peer, multiaddr } => {
            NetEvent::Discovered { peer: NodeId::from_bytes(peer).ok()?, addr: multiaddr.parse().ok()? }
        }
    }))
}

impl Port<NetCommand> for Network {
    fn submit(&mut self, command: NetCommand) {
        match command {
            NetCommand::Dial { dial, addr } => self.0.dial(dial.0, endpoint(&addr)),
            NetCommand::Send { conn, bytes } => self.0.send(conn.0, bytes),
            NetCommand::Close { conn } => self.0.close(conn.0),
        }
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(self.0.shutdown())
    }
}
