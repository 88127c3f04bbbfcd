//! What a node is started with, whether it is real or simulated.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use moorline_kernel::base::{Identity, Site};
use moorline_kernel::model::{Blob, Facts, Holdings};
use moorline_kernel::port::{
    Batch, BlobCommand, Cached, LogCommand, NetCommand, Records, RuntimeCommand, Survivor,
};

use crate::kernel_io::{Clock, PickPort, Port, Simulator};
use crate::mesh::Carrier;
use crate::sys::machine::Sampler;

/// All that a node gets from the world around it.
pub struct Environment {
    pub identity: Identity,
    pub site: Site,
    pub entropy: [u8; 32],
    pub clock: Clock,
    /// The machine's name, system and capacity, before the builder's settings.
    pub machine: Facts,
    pub sampler: Sampler,
    pub pick_port: PickPort,
    pub records: Records,
    pub store: Box<dyn Port<Batch>>,
    pub processes: Box<dyn Port<RuntimeCommand>>,
    pub survivors: Vec<Survivor>,
    /// Set while the machine, or the process's cgroup, has little memory left.
    pub memory_is_short: Arc<AtomicBool>,
    pub simulation: Option<Simulation>,
}

/// What a simulated node has in place of its state directory's files, and what was found there.
pub struct Simulation {
    pub simulator: Arc<dyn Simulator>,
    pub blobs: Box<dyn Port<BlobCommand>>,
    pub found: Found,
}

/// What a node has on its disk beside its records, as it starts.
#[derive(Clone, Debug, Default)]
pub struct Found {
    pub packages: Vec<Cached>,
    pub blobs: Vec<Blob>,
    pub holdings: Holdings,
}

/// The ports that are opened once the kernel has read its records.
pub struct Uplinks {
    pub network: Box<dyn Port<NetCommand>>,
    pub listening: Vec<String>,
    pub carrier: Arc<dyn Carrier>,
    pub log: Box<dyn Port<LogCommand>>,
}

impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Environment").field("identity", &self.identity).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Uplinks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Uplinks").field("listening", &self.listening).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Simulation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Simulation").field("found", &self.found).finish_non_exhaustive()
    }
}
