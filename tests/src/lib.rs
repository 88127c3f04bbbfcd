//! What the multi-process tests and the benchmarks share.
//!
//! A [`Fleet`] is a scratch directory in which [`Member`]s run the real command. Everything here
//! panics when it cannot do what was asked, and cleans up when it is dropped. It needs Linux's `/proc`.

mod browser;
mod faulty_disk;
mod fleet;
mod guide;
mod member;
mod mounts;
mod network;
mod outcome;
mod process;
mod registry;
mod release_1;
mod wait;

pub use browser::Browser;
pub use faulty_disk::{Fault, FaultyDisk};
pub use fleet::Fleet;
pub use guide::Reader;
pub use member::{Member, leader};
pub use mounts::Mounts;
pub use network::{ClosedPort, Network, Place, private_network};
pub use outcome::{Lines, Outcome, column};
pub use process::Process;
pub use registry::Registry;
pub use release_1::release_1;
pub use wait::{PATIENCE, eventually, throughout, until, until_eq};
