//! The glossary as data: what the ledger, the wire and the hosts all speak of.
//!
//! These types are stored and sent, so their encoding is frozen; see [`codec`](crate::base::codec).

mod constraint;
mod facts;
mod instance;
mod peer_list;
mod resources;
mod roster;
mod tier;
mod vitals;
mod workload;

pub use constraint::Constraint;
pub use facts::{Facts, Presence};
pub use instance::{Assignment, Exit, Fence, Outcome, Ports, Refusal, Version};
pub use peer_list::{PeerEntry, PeerList, Selector};
pub use resources::{Resources, Shortfall, Usage};
pub use roster::{Chain, Endorsed, Roster, Seat};
pub use tier::Tier;
pub use vitals::Vitals;
pub use workload::{
    Check, MoveAfter, Placement, Probe, Replicas, Restart, RestartPolicy, RuntimeKind, Spec, Template,
    Timing, Update,
};
