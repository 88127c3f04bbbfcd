//! What a workload connects to, and what hosts are told of each other's instances so that it can.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};

use super::Fence;
use crate::base::{Addr, Error, Name, NodeId};

/// A workload, and which of its ports if it has several: `web`, or `web:http`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Target {
    #[n(0)]
    pub workload: Name,
    #[n(1)]
    pub port: Option<Name>,
}

/// Why an instance concerns other hosts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(flat)]
pub enum Topic {
    /// It is the ingress, and may connect to any workload.
    #[n(0)]
    Ingress,
    /// It may connect to this workload.
    #[n(1)]
    Callers(#[n(0)] Name),
    /// It is an instance of this workload, on a trusted host. Streams to it last as long as that.
    #[n(2)]
    Instances(#[n(0)] Name),
}

/// An instance's ports, by name.
pub type Ports = BTreeMap<Name, u16>;

pub type Notices = BTreeMap<(Topic, Fence), Notice>;

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Notice {
    #[n(0)]
    pub workload: Name,
    #[n(1)]
    pub replica: u32,
    #[n(2)]
    pub host: NodeId,
    /// The key that has the connections: the host's own or, for a Seed, its controller's.
    #[n(3)]
    pub machine: NodeId,
    /// These two are empty for a caller, and for an instance that is not ready.
    #[n(4)]
    pub addrs: Vec<Addr>,
    #[n(5)]
    pub ports: Ports,
    /// Of its workload, if it is a shard.
    #[n(6)]
    pub shards: Option<u32>,
}

impl Target {
    /// The prefix of the ports on which a process finds its targets.
    pub const PROXY_PREFIX: &str = "to.";

    /// The name of the loopback port that leads here.
    pub fn proxy(&self) -> String {
        format!("{}{}", Self::PROXY_PREFIX, self.to_string().replace(':', "."))
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (workload, port) = text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)));
        Ok(Self { workload: workload.parse()?, port: port.map(str::parse).transpose()? })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.workload.fmt(f)?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}

impl Notice {
    /// What a node's own application is listed under, as a caller.
    pub(crate) fn fence_of_node(ordinal: u32) -> Fence {
        Fence::new(u64::MAX - u64::from(ordinal))
    }

    /// Whether that is what it is listed under.
    pub fn is_fence_of_node(fence: Fence) -> bool {
        fence >= Self::fence_of_node(u32::MAX)
    }

    /// An upper bound on its encoded size, with its key.
    pub(crate) fn weight(&self) -> usize {
        let addrs: usize = self.addrs.iter().map(|addr| addr.host().len() + 32).sum();
        96 + Name::MAX
            + self.workload.len()
            + addrs
            + self.ports.keys().map(|name| name.len() + 4).sum::<usize>()
    }
}
