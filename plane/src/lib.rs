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

mod actors;
mod blobs;
mod client;
mod files;
#[doc(hidden)]
mod kernel_io;
mod logs;
mod mesh;
mod mistakes;
#[doc(hidden)]
mod network;
mod node;
mod package;
#[doc(hidden)]
pub mod ports;
mod raft;
mod runtime;
mod schema;
mod store;
mod sys;

pub use actors::CallError;
pub use client::job::{Job, JobFile, JobType, read_jobs};
pub use client::peer::{Peer, read_peers};
pub use client::schedule::{Schedule, read_schedules};
pub use client::timing::Timing;
pub use client::workload::{
    BeforeUpdate, Check, ConfigFile, Network, Update, Workload, read_workload_dir, read_workloads,
};
pub use client::{
    ActorRef, ActorType, ApplyAll, ApplyPeers, CutoverBatch, Deployment, Events, Exec, ExecEvent, ExecInput,
    ExecOutput, Invitation, Invite, InviteOperator, JobHandle, JobLogChunk, JobLogs, Jobs, KeyChange,
    LogLine, Login, Logins, Logs, OperatorInvitation, Plane, Progress, PullProgress, Queue, Rebalance,
    Retire, Secret, WorkloadDiff,
};
pub use files::{parse_duration, parse_lifetime, parse_size, read_bundle};
pub use mesh::{Endpoints, Incoming, Stream};
pub use moorline_kernel::Admission;
pub use moorline_kernel::api::{
    Applied, AppliedSchedule, AuditCheck, AuditRecord, BackupInfo, Capacity, ClaimInfo, ControllerInfo,
    ControllerLink, ControllerState, CutoverInfo, CutoverItem, CutoverState, DataKeyInfo, Disposition,
    Endpoint, Event, Explanation, FactInfo, FactValue, FederationInfo, Forecast, GpuInfo, Health, ImageInfo,
    IngressInfo, InstanceInfo, InstanceState, InvitationInfo, InvitationState, JobInfo, JobPhase, JobState,
    JoinInfo, JoinToken, Lack, LocalInfo, Miss, Move, NodeInfo, NodeVitals, OperatorInfo, OperatorState,
    Origin, PackageInfo, PeerFailure, PeerInfo, QueueInfo, Recovered, Removal, RetirementInfo,
    RetirementState, RevisionInfo, Revocations, Role, ScheduleInfo, ScorePart, Scored, SecretInfo,
    SecretReceipt, SigningKeyInfo, SnapshotInfo, SnapshotState, StateInfo, Status, SyncReport, TierChange,
    TrustBundle, VolumeInfo, VolumeState, WorkloadChange, WorkloadInfo, WorkloadState,
};
pub use moorline_kernel::base::{Error, ErrorCode, NodeId};
pub use moorline_kernel::model::{
    CatchUp, Fence, Isolation, IsolationInfo, JobId, JoinPolicy, OperatorRole, Overlap, RestartPolicy,
    Revision, Signal, Strategy, Tier,
};
pub use moorline_kernel::placement::Candidate;
pub use node::{Node, NodeBuilder, Protection, RecoveryKey, Restore, Seed, verify_backup};
pub use package::{Pack, Package, SigningKey};
pub use runtime::{
    Actor, ActorContext, BoxError, Changes, Context, JobError, JobSpan, Keeper, Runtime, State, TaskOutput,
};
pub use schema::FileKind;

/// The result of a call into Moorline.
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
