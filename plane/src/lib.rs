//! Run work on a fleet of machines from inside your application, with no server beside it.
//!
//! One machine runs [`Node::controller`], the others [`Node::host`]. The controller's [`Plane`] takes
//! a list of [`Peer`]s and some [`Workload`]s, and the work runs on the hosts that the list trusts.
//!
//! ```
//! use moorline::{Node, Workload};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let state = tempfile::tempdir()?;
//! let node = Node::controller(&state).task("idle", |ctx| async move { ctx.stopped().await }).start().await?;
//! let workload = node.plane().apply(Workload::task("idle").replicas(2)).await?.ready().await?;
//! assert_eq!(workload.ready, 2);
//! # Ok(node.stop_all().await?) }
//! ```
//!
//! The library runs on the caller's tokio runtime. It installs no signal handler or subscriber, prints
//! nothing, and listens or multicasts only when told to.

#![warn(missing_docs)]

mod admin;
mod backup;
mod blobs;
mod db;
mod disk;
mod driver;
mod files;
mod handle;
mod job;
mod key_file;
mod lane;
mod log;
mod loopback;
mod machine;
mod mesh;
mod node;
mod nvidia;
mod os;
mod package;
mod peer;
#[doc(hidden)]
pub mod ports;
mod runtime;
mod state_dir;
mod timing;
mod watch;
mod workload;

pub use backup::{RecoveryKey, Restore, verify_backup};
pub use files::{
    JobFile, parse_duration, parse_lifetime, parse_size, read_bundle, read_jobs, read_peers, read_workloads,
};
pub use handle::{
    ApplyAll, ApplyPeers, CutoverBatch, Deployment, Endpoints, Events, Invitation, Invite, JobHandle,
    JobLogChunk, JobLogs, Jobs, LogLine, Logs, Plane, Queue, Rebalance, Retire, Secret,
};
pub use job::{Job, JobError, JobType};
pub use mesh::{Incoming, Stream};
pub use moorline_kernel::Admission;
pub use moorline_kernel::api::{
    Applied, AuditCheck, AuditRecord, BackupInfo, Capacity, ClaimInfo, ControllerInfo, ControllerLink,
    ControllerState, CutoverInfo, CutoverItem, CutoverState, DataKeyInfo, Disposition, Endpoint, Event,
    Explanation, FactInfo, FactValue, FederationInfo, Forecast, GpuInfo, Health, IngressInfo, InstanceInfo,
    InstanceState, InvitationInfo, InvitationState, JobInfo, JobPhase, JobState, JoinInfo, JoinToken, Lack,
    LocalInfo, Miss, Move, NodeInfo, NodeVitals, Origin, PackageInfo, PeerFailure, PeerInfo, QueueInfo,
    Recovered, Removal, RetirementInfo, RetirementState, Revocations, Role, ScorePart, Scored, SecretInfo,
    SecretReceipt, SigningKeyInfo, Status, SyncReport, TierChange, TrustBundle, VolumeInfo, VolumeState,
    WorkloadChange, WorkloadInfo, WorkloadState,
};
pub use moorline_kernel::base::{Error, ErrorCode, NodeId};
pub use moorline_kernel::model::{Fence, JobId, JoinPolicy, RestartPolicy, Strategy, Tier};
pub use moorline_kernel::placement::Candidate;
pub use node::{Node, NodeBuilder, Protection, Seed};
pub use package::{Pack, Package, SigningKey};
pub use peer::Peer;
pub use runtime::{BoxError, Context, JobSpan, Keeper, Runtime, TaskOutput};
pub use timing::Timing;
pub use workload::{Check, Update, Workload};

/// The result of a call into Moorline.
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
