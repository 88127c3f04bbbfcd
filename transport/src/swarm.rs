//! Builds the libp2p swarm.

use std::io;
use std::time::Duration;

use libp2p::core::muxing::StreamMuxerBox;
use libp2p::core::upgrade::Version;
use libp2p::identity::Keypair;
use libp2p::swarm::NetworkBehaviour;
use libp2p::swarm::behaviour::toggle::Toggle;
use libp2p::{Swarm, Transport, identify, noise, ping, tcp, yamux};

use crate::behaviour::Opener;
use crate::config::Config;
use crate::connection_gate::ConnectionGate;
use crate::discovery::{self, Mdns};
use crate::policy::PeerPolicies;
use crate::pool::MUXED;
use crate::relay;
use crate::routing::{self, Kademlia};

/// What one stream may have unread. A connection carries up to 1,024 of its own, and as many relayed circuits.
#[cfg(feature = "quic")]
const QUIC_STREAM_WINDOW: u32 = 512 << 10;

#[derive(NetworkBehaviour)]
pub(crate) struct Behaviour {
    pub connection_gate: ConnectionGate,
    pub opener: Opener,
    identify: identify::Behaviour,
    ping: ping::Behaviour,
    mdns: Toggle<Mdns>,
    mdns_v6: Toggle<Mdns>,
    pub kademlia: Kademlia,
    relay_server: relay::Server,
    relay_client: relay::Client,
    pub hole_puncher: relay::HolePuncher,
}

#[cfg_attr(not(feature = "relay"), expect(unused_variables))]
pub(crate) fn build(config: &Config, policies: &PeerPolicies) -> io::Result<Swarm<Behaviour>> {
    let findable = !config.bootstrap.is_empty();
    if findable && !cfg!(feature = "kad") {
        return Err(io::Error::other("bootstrap addresses need the `kad` cargo feature"));
    }
    let keypair = Keypair::ed25519_from_bytes(config.secret).map_err(io::Error::other)?;
    let me = keypair.public().to_peer_id();

    let transport = tcp::tokio::Transport::new(tcp::Config::new());
    #[cfg(feature = "relay")]
    let ((circuits, relay_client), relay_server) =
        (libp2p::relay::client::new(me), relay::server(me, policies));
    #[cfg(feature = "relay")]
    let transport = circuits.or_transport(transport);
    #[cfg(not(feature = "relay"))]
    let (relay_client, relay_server) = (libp2p::swarm::dummy::Behaviour, libp2p::swarm::dummy::Behaviour);
    let mut muxer = yamux::Config::default();
    muxer.set_max_num_streams(MUXED as usize);
    let transport = transport
        .upgrade(Version::V1Lazy)
        .authenticate(noise::Config::new(&keypair).map_err(io::Error::other)?)
        .multiplex(muxer)
        .timeout(config.dial_deadline)
        .map(|(peer, muxer), _| (peer, StreamMuxerBox::new(muxer)));
    #[cfg(feature = "quic")]
    let transport = {
        let mut quic = libp2p::quic::Config::new(&keypair);
        quic.max_concurrent_stream_limit = MUXED;
        // Streams that nobody reads must not use up the connection's window, which the heartbeats need too.
        quic.max_stream_data = QUIC_STREAM_WINDOW;
        quic.max_connection_data = QUIC_STREAM_WINDOW * (crate::pool::STREAMS as u32 * 2 + 64);
        let quic = libp2p::quic::tokio::Transport::new(quic)
            .map(|(peer, muxer), _| (peer, StreamMuxerBox::new(muxer)));
        quic.or_transport(transport).map(|either, _| either.into_inner())
    };

    let behaviour = Behaviour {
        connection_gate: ConnectionGate::new(findable),
        opener: Opener::default(),
        identify: discovery::identify(keypair.public(), findable),
        ping: ping::Behaviour::new(ping::Config::new().with_timeout(Duration::from_secs(10))),
        mdns: config.mdns.then(|| discovery::mdns(me, false)).transpose()?.into(),
        mdns_v6: config.mdns.then(|| discovery::mdns(me, true)).transpose()?.into(),
        kademlia: routing::new(me, !config.listen.is_empty()),
        relay_server,
        relay_client,
        #[cfg(feature = "relay")]
        hole_puncher: relay::HolePuncher::new(me),
        #[cfg(not(feature = "relay"))]
        hole_puncher: libp2p::swarm::dummy::Behaviour,
    };
    let settings = libp2p::swarm::Config::with_tokio_executor()
        .with_idle_connection_timeout(config.dial_deadline * 2)
        .with_max_negotiating_inbound_streams(32);
    Ok(Swarm::new(transport.boxed(), behaviour, me, settings))
}
