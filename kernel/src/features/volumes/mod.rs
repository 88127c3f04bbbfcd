//! Directories with one writer, and their moves between hosts.

mod host;
mod leader;
mod requests;
mod rows;
mod rules;
mod state;

pub(crate) use self::host::HostVolumes;
pub(crate) use self::leader::{Handoffs, unconfirmed_grants};
pub(crate) use self::requests::normal_path;
pub use self::rows::{Grant, Stage, VolumeCommand};
pub(crate) use self::rules::VolumeView;
pub use self::state::Volumes;
