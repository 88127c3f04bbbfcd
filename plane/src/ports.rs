//! The driver's side of the kernel's ports. Shared with the simulator and the tests; not a stable API.

use moorline_kernel::base::Error;

pub use crate::kernel_io::{Clock, Inbox, Inputs, PickPort, Port, Simulator, inbox};
pub use crate::mesh::{Carrier, Pipe};
pub use crate::network::{Discovery, Network};
pub use crate::node::environment::{Environment, Found, Simulation, Uplinks};
pub use crate::raft::Log;
pub use crate::runtime::{Embedded, ProcessOptions, Processes};
pub use crate::store::Store;
pub use crate::sys::blocking_pool::set_inline;
pub use crate::sys::machine::{Sampler, now};

/// A text file, read as peer and workload files are.
pub fn read_text(path: &std::path::Path, largest: u64) -> Result<String, Error> {
    crate::files::text::Text::read_valid(path, largest).map(|text| text.body)
}
