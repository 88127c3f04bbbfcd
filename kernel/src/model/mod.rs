//! The glossary as data: what the ledger, the wire and the hosts all speak of.
//!
//! These types are stored and sent; see [`format`](crate::format) for how they may change.

mod blob;
mod call;
mod cause;
mod constraint;
mod cutover;
mod evidence;
mod facts;
mod gpu;
mod instance;
mod job;
mod log_chunk;
mod manifest;
mod membership;
mod notice;
mod origin;
mod package;
mod peer_list;
mod placement;
mod resources;
mod row;
mod secret;
mod session;
mod templates;
mod tier;
mod token;
mod validation;
mod vitals;
mod volume;
mod workload;

pub use blob::{Blob, Payload};
pub use call::{CallKey, Caller};
pub use cause::Cause;
pub use constraint::{Comparison, Constraint, Test};
pub use cutover::Subject;
pub use evidence::{Evidence, Parting};
pub use facts::{Fact, Facts, Hold, Labels, Presence, Profile, Value};
pub use gpu::{Gpu, GpuAsk, Slice};
pub use instance::{Assignment, Exit, Fence, Outcome, Ports, Refusal, Version};
pub(crate) use job::SLOT;
pub use job::{Attempt, AttemptPhase, JobId, JobKind, JobResult, KindId, Order, Retry, Submission};
pub use log_chunk::LogChunk;
pub use manifest::{Content, Header, Manifest, ManifestEntry, ManifestPage, PageReader};
pub use membership::{Chain, Endorsed, Member, Membership};
pub use notice::{Notice, Notices, Target, Topic};
pub use origin::Origin;
pub use package::{Barred, CodePolicy, PackageHead, PackageManifest, PackageRef, Packed, Revocation};
pub use peer_list::{PeerEntry, PeerList, Selector};
pub use placement::{Placement, Priority, Strategy, Unsuited};
pub use resources::{Reservation, Resources, Shortfall, Usage};
pub use row::Row;
pub use secret::{SealedSecrets, SecretName, SecretUse, Secrets};
pub use session::Session;
pub(crate) use templates::Templates;
pub use tier::Tier;
pub use token::{Applicant, Entitlement, JoinPolicy, Offer, Pass, Stub, Terms, Token, TokenId};
pub use vitals::Vitals;
pub use volume::{Part, VolumeAssignment, VolumeId, VolumeProgress, VolumeReceipt};
pub use workload::{
    Check, MoveAfter, Probe, Replicas, Restart, RestartPolicy, RuntimeKind, Spec, Template, Timing, Update,
};
