use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

use minicbor::{Decode, Encode};

use crate::base::Name;

/// A host has as many of this resource as it runs jobs at once, and each job takes one. So placement, the ledger
/// and the host keep to a concurrency by the very checks that keep them to any other capacity.
pub(crate) static SLOT: LazyLock<Name> = LazyLock::new(|| Name::lossy("moorline.jobs"));

/// What a host has, or what an instance reserves.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Resources {
    #[n(0)]
    pub cpu_millis: u64,
    #[n(1)]
    pub memory: u64,
    #[n(2)]
    pub custom: BTreeMap<Name, u64>,
}

impl Resources {
    /// The jobs at once that it stands for.
    pub fn slots(&self) -> u32 {
        self.custom.get(&*SLOT).map_or(0, |count| *count as u32)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(flat)]
pub enum Shortfall {
    #[n(0)]
    Cpu,
    #[n(1)]
    Memory,
    #[n(2)]
    Custom(#[n(0)] Name),
    #[n(3)]
    Port(#[n(0)] u16),
    #[n(4)]
    Instances,
    #[n(5)]
    Gpu,
    /// The host runs this workload, which the template must be apart from.
    #[n(6)]
    Apart(#[n(0)] Name),
    /// The host runs a workload that must be apart from this one.
    #[n(7)]
    Repelled,
    /// The packages that it has in use leave too little of its cache.
    #[n(8)]
    Cache,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("short of cpu"),
            Self::Memory => f.write_str("short of memory"),
            Self::Custom(name) if *name == *SLOT => f.write_str("running as many jobs as it takes"),
            Self::Cache => f.write_str("short of room for packages, which its --package-cache sets"),
            Self::Custom(name) => write!(f, "short of `{name}`"),
            Self::Port(port) => write!(f, "already using port {port}"),
            Self::Instances => f.write_str("at the limit of instances"),
            Self::Gpu => f.write_str("short of GPUs"),
            Self::Apart(other) => write!(f, "running `{other}`, which it must be apart from"),
            Self::Repelled => f.write_str("running work that must be apart from it"),
        }
    }
}
