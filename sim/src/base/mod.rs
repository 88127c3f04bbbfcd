//! What every part of the simulator stands on: time, chance, the event queue, and what a run finds.

pub(crate) mod clock;
pub(crate) mod context;
pub(crate) mod coverage;
pub(crate) mod dice;
pub(crate) mod event;
pub(crate) mod findings;
mod queue;
pub(crate) mod timeline;

use moorline_kernel::base::Addr;

/// A machine's position among the machines.
pub(crate) type Node = usize;

/// Where a machine is to be found, until addresses are swapped.
pub(crate) fn address(name: &str) -> Addr {
    name.parse().unwrap_or_else(|error| panic!("a node's name must be a host name too: {error}"))
}
