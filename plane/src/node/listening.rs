//! Where a node listens when it has been given no address.

use moorline_kernel::base::{Addr, DEFAULT_PORT, Error};

use super::Settings;
use crate::network::Network;

pub(super) struct DefaultPort {
    port: u16,
    /// Without it, the node would be a controller that the others cannot reach.
    is_needed: bool,
}

impl DefaultPort {
    /// `wanted` says that it would listen if it could.
    pub fn of(settings: &Settings, wanted: bool) -> Option<Self> {
        let mut ports = settings.members.iter().map(Addr::port);
        match ports.next() {
            _ if !settings.listen.is_empty() => None,
            Some(port) if ports.all(|other| other == port) => Some(Self { port, is_needed: false }),
            Some(_) => {
                tracing::warn!(
                    "the members have different ports, so this one only dials out. If it is listed, give it --listen"
                );
                None
            }
            None => (wanted || settings.has_a_seat)
                .then_some(Self { port: DEFAULT_PORT, is_needed: settings.has_a_seat }),
        }
    }

    /// Listens where the node last did, if it kept to particular addresses, and otherwise in each family that the machine
    /// has. Failing that, it only dials out.
    pub async fn listen<F: Future<Output = Result<Network, Error>>>(
        self,
        remembered: Vec<Addr>,
        listen: impl Fn(Vec<Addr>) -> F,
    ) -> Result<Network, Error> {
        let everywhere = |ip: &str| Addr::parse_listen(&format!("{ip}:{}", self.port));
        let addrs = match remembered.is_empty() {
            true if std::net::UdpSocket::bind("[::]:0").is_ok() => {
                vec![everywhere("0.0.0.0")?, everywhere("[::]")?]
            }
            true => vec![everywhere("0.0.0.0")?],
            false => remembered,
        };
        match listen(addrs).await {
            Ok(network) => Ok(network),
            Err(error) if self.is_needed => Err(error
                .code()
                .with(format!("{error}; a controller has to listen, so choose an address with --listen"))),
            Err(error) => {
                tracing::warn!("{error}; only dialling out. Choose an address with --listen");
                listen(Vec::new()).await
            }
        }
    }
}
