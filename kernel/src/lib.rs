//! Every decision that Moorline makes, as synchronous state machines.
//!
//! An [`Input`](port::Input) enters a [`Kernel`] with the current time. [`Effect`](port::Effect)s leave
//! as data, with one next deadline. The kernel does no I/O, reads no clock and draws no ambient
//! randomness, so the tokio driver and the simulator run the very same code.
//!
//! Applications use the `moorline` crate. Nothing here is a stable interface unless `moorline`
//! re-exports it.

#![forbid(unsafe_code)]

pub mod access;
pub mod api;
pub mod backup;
pub mod base;
pub mod format;
pub mod ledger;
pub mod limits;
pub mod model;

pub mod port;
pub mod protocol;
pub mod wire;

mod candidacy;
mod cluster;
mod controller;
mod features;
mod host;
mod io;
mod local;
mod node;
mod scheduler;

pub use controller::{ControllerConfig, Founder};
pub use features::formation::MemberConfig;
pub use host::{Admission, AdmissionHook, HostConfig};
pub use node::{Config, Kernel, LogStart};
pub use scheduler::placement;
