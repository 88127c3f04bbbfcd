//! A host: obeys the controllers that its owner named, and keeps its assignments running with or
//! without them. A Seed is the same state machine, without a socket.

mod config;
mod dialling;
mod enrolment;
mod hand_over;
mod hosts;
mod state;
pub(crate) mod supervisor;
mod uplink;

pub(crate) use self::hosts::Hosts;
pub(crate) use self::state::Host;

pub use self::config::{Admission, AdmissionHook, HostConfig};
