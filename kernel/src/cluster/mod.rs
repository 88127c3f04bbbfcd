//! What every feature builds on: the nodes and controllers in the ledger, the audit chain and the data key; calls that
//! take effect once; and the leader's sessions with its hosts and its quorum.

mod audit;
mod audit_detail;
mod calls;
mod chunks;
mod contact;
mod controllers;
mod delivery;
mod event_relay;
mod fleet;
mod handling;
mod header;
mod member_changes;
mod nodes;
mod peers;
mod quorum;
mod receipts;
mod reservations;
mod sessions;
mod step;
mod ticker;
mod vault;
mod view;

pub(crate) use self::audit::Hashing;
pub use self::audit::{Audit, AuditCommand, Checkpoint};
pub use self::audit_detail::{Detail, Doubt, Quarantine, VolumeStep};
pub(crate) use self::calls::{Calls, Due, Route};
pub(crate) use self::contact::{Contact, Demands};
pub use self::controllers::{Controllers, MemberChange, MemberCommand};
pub(crate) use self::fleet::{Fleet, News, REDIAL};
pub(crate) use self::handling::{Handling, busy, deposed, refused};
pub use self::header::{ClusterRow, Leadership};
pub(crate) use self::member_changes::{MemberChanges, Requested, unregistered};
pub(crate) use self::nodes::revoked;
pub use self::nodes::{NodeCommand, NodeKind, NodeRow, Nodes};
pub(crate) use self::peers::{Era, PING, PeerControllers};
pub(crate) use self::quorum::{Quorum, Round, outwait};
pub(crate) use self::receipts::Receipts;
pub(crate) use self::reservations::Reservations;
pub(crate) use self::sessions::Owned;
pub(crate) use self::step::{Change, Step};
pub(crate) use self::ticker::{LONGEST_TICK, Ticker};
pub use self::vault::{FirstKeys, HeldKey, Vault};
pub(crate) use self::vault::{damaged, rotated};
pub(crate) use self::view::ClusterView;
