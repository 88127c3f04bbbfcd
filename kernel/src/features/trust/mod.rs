//! The peer list: how it becomes tiers, and the leader's dials that learn who is at each address.

mod peer_files;
mod probes;
mod state;
mod syncs;
mod view;

pub(crate) use self::peer_files::{Approved, PeerFiles};
pub(crate) use self::probes::Probes;
pub use self::state::{Trust, TrustCommand};
pub(crate) use self::syncs::{Scope, Syncs};
pub(crate) use self::view::TrustView;
