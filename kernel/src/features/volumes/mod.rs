//! Directories with one writer, their moves between hosts, and their snapshots.

mod choice;
mod evacuation;
mod host;
mod leader;
mod loose;
mod moves;
mod progress;
mod refusers;
mod requests;
mod rows;
mod rules;
mod snapshots;
mod snapshotter;
mod state;
mod stock;
mod views;

pub(crate) use self::evacuation::{ChooseHome, Leaving, leaving};
pub(crate) use self::host::{HostVolumes, Writing};
pub(crate) use self::leader::{Handoffs, lost_writers, unconfirmed_grants};
pub use self::loose::Fate;
pub(crate) use self::moves::MoveStep;
pub(crate) use self::requests::{handle, handle_snapshots, normal_path};
pub use self::rows::{Grant, Stage, VolumeCommand};
pub(crate) use self::rules::VolumeView;
pub use self::snapshots::{SnapshotCommand, SnapshotStage};
pub(crate) use self::snapshotter::Snapshotter;
pub use self::state::Volumes;
pub(crate) use self::stock::stock_of;
pub(crate) use self::views::volume_info;
