//! The glossary as data: what the ledger, the wire and the hosts all speak of.
//!
//! These types are stored and sent, so their encoding is frozen; see [`codec`](crate::base::codec).

mod blob;
mod constraint;
mod evidence;
mod facts;
mod gpu;
mod instance;
mod job;
mod manifest;
mod notice;
mod package;
mod peer_list;
mod placement;
mod resources;
mod roster;
mod secret;
mod templates;
mod tier;
mod token;
mod validation;
mod vitals;
mod volume;
mod workload;

pub use blob::{Blob, Payload};
pub use constraint::{Comparison, Constraint, Test};
pub use evidence::{Evidence, Parting};
pub use facts::{Fact, Facts, Labels, Presence, Profile, Value};
pub use gpu::{Gpu, GpuAsk, Slice};
pub use instance::{Assignment, Exit, Fence, Outcome, Ports, Refusal, Version};
pub(crate) use job::SLOT;
pub use job::{Attempt, Harvest, JobId, JobKind, KindId, Lap, Order, Retry, Submission};
pub use manifest::{Content, Header, Manifest, ManifestEntry, ManifestPage, PageReader};
pub use notice::{Notice, Notices, Target, Topic};
pub use package::{Barred, CodePolicy, PackageHead, PackageManifest, PackageRef, Packed, Revocation};
pub use peer_list::{PeerEntry, PeerList, Selector};
pub use placement::{Placement, Priority, Strategy, Unsuited};
pub use resources::{Reservation, Resources, Shortfall, Usage};
pub use roster::{Chain, Endorsed, Roster, Seat};
pub use secret::{SealedSecrets, SecretName, SecretUse, Secrets};
pub(crate) use templates::Templates;
pub use tier::Tier;
pub use token::{Applicant, Entitlement, JoinPolicy, Offer, Pass, Stub, Terms, Token, TokenId};
pub use vitals::Vitals;
pub use volume::{Duty, Part, Standing, VolumeId, VolumeReceipt};
pub use workload::{
    Check, MoveAfter, Probe, Replicas, Restart, RestartPolicy, RuntimeKind, Spec, Template, Timing, Update,
};
