//! Calls into the kernel, and what they return. They are not stored, and controllers exchange them as JSON. So
//! unlike the [`model`](crate::model) they can gain fields, each with a `#[serde(default)]`.

mod admission;
mod audit;
mod controllers;
mod cutover;
mod event;
mod images;
mod jobs;
mod local;
mod nodes;
mod operators;
mod packages;
mod peers;
mod placement;
mod principal;
mod request;
mod retirement;
mod schedules;
mod secrets;
mod services;
mod state;
mod volumes;

mod workloads;

pub use crate::model::Origin;
pub use admission::{
    AdmissionRequest, FederationInfo, InvitationInfo, InvitationState, JoinInfo, JoinToken, SigningKeyInfo,
    TrustBundle,
};
pub use audit::{AuditCheck, AuditRecord};
pub use controllers::{BackupInfo, BackupPage, BackupSummary, ControllerInfo, ControllerState, Recovered};
pub use cutover::{CutoverInfo, CutoverItem, CutoverRequest, CutoverState, Heading};
pub use event::Event;
pub use images::{FoundImage, ImageInfo, ImageRequest};
pub use jobs::{ClaimInfo, JobInfo, JobPhase, JobRequest, JobState, QueueInfo};
pub use local::{ControllerLink, LocalInfo};
pub use nodes::{Capacity, Health, NodeInfo, NodeVitals, Role, Status};
pub use operators::{ExecOrder, OperatorInfo, OperatorRequest, OperatorState, Terminal};
pub use packages::{BlobRequest, PackageInfo, PackageRequest, Revocations};
pub use peers::{PeerFailure, PeerInfo, SyncReport, TierChange};
pub use placement::{
    Explanation, FactInfo, FactValue, Forecast, GpuInfo, Lack, Miss, Move, Removal, ScorePart, Scored,
};
pub use principal::{Needs, Permission, Principal, Remote};
pub use request::{Departure, Reply, Request};
pub use retirement::{Disposition, RetirementInfo, RetirementState};
pub use schedules::{AppliedSchedule, ScheduleInfo, ScheduleRequest};
pub use secrets::{DataKeyInfo, NewSecret, SecretInfo, SecretReceipt, SecretRequest};
pub use services::{Endpoint, IngressInfo};
pub use state::{StateInfo, StateRequest};
pub use volumes::{SnapshotInfo, SnapshotRequest, SnapshotState, VolumeInfo, VolumeRequest, VolumeState};
pub use workloads::{
    Applied, InstanceInfo, InstanceState, RevisionInfo, WorkloadChange, WorkloadInfo, WorkloadState,
};
