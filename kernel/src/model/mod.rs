//! The glossary as data: what the ledger, the wire and the hosts all speak of.
//!
//! These types are stored and sent; see [`format`](crate::format) for how they may change.

mod app_version;
mod barred;
mod blob;
mod call;
mod cause;
mod children;
mod cluster_secret;
mod constraint;
mod cutover;
mod evidence;
mod facts;
mod fence;
mod gpu;
mod instance;
mod isolation;
mod job;
mod log_chunk;
mod manifest;
mod membership;
mod notice;
mod origin;
mod package;
mod peer_list;
mod placeholder;
mod placement;
mod process;
mod resources;
mod row;
mod runtime_kind;
mod schedule;
mod secret;
mod session;
mod state;
mod submittable;
mod template;
mod templates;
mod tier;
mod token;
mod usage;
mod validation;
mod vitals;
mod volume;
mod volume_id;
mod workload;

pub use app_version::AppVersion;
pub use barred::Barred;
pub use blob::{Blob, Payload};
pub use call::{CallKey, Caller};
pub use cause::Cause;
pub(crate) use children::Parent;
pub use cluster_secret::ClusterSecret;
pub use constraint::{Comparison, Constraint, Test};
pub use cutover::Subject;
pub use evidence::{Evidence, Parting};
pub use facts::{Fact, Facts, Hold, Labels, Presence, Profile, Value};
pub use fence::{Fence, Version};
pub use gpu::{Gpu, GpuAsk, Slice};
pub use instance::{Assignment, Exit, Outcome, Refusal};
pub use isolation::{Confinement, Isolation, IsolationInfo};
pub use job::{
    Attempt, AttemptPhase, JobId, JobKind, JobResult, KindId, Order, Retry, Submission, Submitter, Ties,
};
pub use log_chunk::LogChunk;
pub use manifest::{Content, Header, Manifest, ManifestEntry, ManifestPage, PageReader, Segment};
pub use membership::{Chain, Endorsed, Member, Membership};
pub use notice::{Notice, Notices, Ports, Target, Topic};
pub use origin::Origin;
pub use package::{CodePolicy, PackageHead, PackageManifest, PackageRef, Packed, Revocation};
pub use peer_list::{PeerEntry, PeerList, Selector};
pub use placeholder::Placeholder;
pub use placement::{Placement, Priority, Strategy, Unsuited};
pub use process::{Backends, ConfigFile, Consumption, Limits, ProcessSettings, Signal};
pub(crate) use resources::SLOT;
pub use resources::{Resources, Shortfall};
pub use row::Row;
pub use runtime_kind::RuntimeKind;
pub(crate) use schedule::Calendar;
pub use schedule::{CatchUp, Overlap, ScheduleSpec, When};
pub use secret::{SealedSecrets, SecretName, SecretUse, Secrets};
pub use session::Session;
pub use state::{
    Bytes, EntryName, EntryPath, Found, Full, KeyWrite, StateBatch, Wanted, Written, check_key, shard_of,
};
pub use submittable::Submittable;
pub use template::{Check, Probe, Restart, RestartPolicy, Template};
pub(crate) use templates::Templates;
pub use tier::Tier;
pub use token::{Applicant, Entitlement, JoinPolicy, Offer, Pass, Stub, Terms, Token, TokenId};
pub use usage::{Reservation, Usage};
pub use vitals::Vitals;
pub use volume::{Feed, Holdings, Part, SnapshotId, Taken, VolumeAssignment, VolumeProgress, VolumeReceipt};
pub use volume_id::VolumeId;
pub use workload::{ApplyTerms, MoveAfter, Replicas, Revision, Spec, Timing, Update};
