//! The network port, on libp2p.

use std::sync::Arc;

use futures::future::BoxFuture;
use moorline_kernel::base::{Addr, Error, ErrorCode, Identity, NodeId, Site};
use moorline_kernel::limits;
use moorline_kernel::port::{ConnId, DialId, Input, NetCommand, NetEvent, PeerPolicy};
use moorline_transport::{Config, Endpoint, Event, Key, Stream, Streams, Transport};
use tokio::sync::{Mutex, mpsc};

use crate::kernel_io::{Inbox, Port};
use crate::mesh::{Carrier, Pipe};

#[derive(Debug)]
pub struct Network(Transport, Arc<Pipes>);

/// How a node finds others, and is found.
#[derive(Debug, Default)]
pub struct Discovery {
    pub mdns: bool,
    pub bootstrap: Vec<Addr>,
    pub advertise: Option<Addr>,
}

#[derive(Debug)]
struct Pipes {
    streams: Streams,
    arrivals: Mutex<mpsc::Receiver<(Key, Stream)>>,
}

impl Network {
    pub async fn start(
        identity: &Identity,
        site: Site,
        listen: &[Addr],
        discovery: &Discovery,
        inbox: &Inbox,
    ) -> Result<Self, Error> {
        let config = Config {
            secret: identity.secret(),
            listen: listen.iter().map(endpoint).collect(),
            site: site.0,
            mdns: discovery.mdns,
            bootstrap: discovery.bootstrap.iter().map(endpoint).collect(),
            advertise: discovery.advertise.as_ref().map(endpoint),
            max_stranger_frame: limits::STRANGER_FRAME_BYTES,
            max_frame: limits::FRAME_BYTES,
            // The kernel's own deadline comes first, and gives the better message.
            dial_deadline: limits::DIAL_DEADLINE * 11 / 10,
            usable_key: |key| NodeId::from_bytes(*key).is_ok(),
        };
        let transport = Transport::start(config, inbox.network.clone(), input).await;
        let (transport, arrivals) = transport.map_err(|error| ErrorCode::Io.with(error.to_string()))?;
        let pipes = Pipes { streams: transport.streams(), arrivals: Mutex::new(arrivals) };
        Ok(Self(transport, Arc::new(pipes)))
    }

    pub fn carrier(&self) -> Arc<dyn Carrier> {
        self.1.clone()
    }

    pub fn listening(&self) -> Vec<String> {
        self.0.listening().to_vec()
    }
}

impl Carrier for Pipes {
    fn open(&self, peer: NodeId, addrs: Vec<Addr>) -> BoxFuture<'_, Result<Pipe, String>> {
        let endpoints: Vec<_> = addrs.iter().map(endpoint).collect();
        Box::pin(async move { Ok(Box::new(self.streams.open(*peer.as_bytes(), &endpoints).await?) as Pipe) })
    }

    fn accept(&self) -> BoxFuture<'_, Option<(NodeId, Pipe)>> {
        Box::pin(async {
            let (key, stream) = self.arrivals.lock().await.recv().await?;
            Some((
                NodeId::from_bytes(key).expect("the transport reports only usable keys"),
                Box::new(stream) as Pipe,
            ))
        })
    }
}

fn endpoint(addr: &Addr) -> Endpoint {
    Endpoint { host: addr.host().to_owned(), port: addr.port(), quic: addr.is_quic() }
}

fn input(event: Event) -> Option<Input> {
    Some(Input::Net(match event {
        Event::Listening(all) => {
            NetEvent::Listening(all.iter().filter_map(|multiaddr| multiaddr.parse().ok()).collect())
        }
        Event::Connected { conn, peer, site, dial } => NetEvent::Connected {
            site: Site(site),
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
            NetCommand::PeerPolicy { peer, policy: PeerPolicy { member, relayed, relay, reserve, site } } => {
                self.0.set_policy(
                    *peer.as_bytes(),
                    moorline_transport::PeerPolicy {
                        member,
                        relayed,
                        relay,
                        reserve,
                        site: site.map(|site| site.0),
                    },
                )
            }
            NetCommand::Seek { peer, wanted } => self.0.seek(*peer.as_bytes(), wanted),
        }
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(self.0.shutdown())
    }
}
