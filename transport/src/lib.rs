//! Moves bytes between Ed25519 keys over libp2p, and reports who answered at an address and who was
//! discovered. It does not know what the bytes mean, and decides nothing about trust.
//!
//! A connection that the kernel asked for carries one long-lived stream of length-prefixed frames. Any
//! connection carries streams for workloads. Applications use the `moorline` crate;
//! nothing here is a stable interface.

#![forbid(unsafe_code)]

mod address;
mod behaviour;
mod config;
mod connection;
mod connection_gate;
mod dial;
mod discovery;
mod driver;
mod event;
mod failure;
mod key;
mod listen;
mod orders;
mod policy;
mod pool;
mod relay;
mod routing;
mod streams;
mod swarm;
mod transport;

pub use crate::address::Endpoint;
pub use crate::config::Config;
pub use crate::event::Event;
pub use crate::key::Key;
pub use crate::policy::PeerPolicy;
pub use crate::streams::{Stream, Streams};
pub use crate::transport::Transport;
