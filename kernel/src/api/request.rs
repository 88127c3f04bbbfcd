use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    AdmissionRequest, Applied, AppliedSchedule, AuditCheck, AuditRecord, BackupPage, BlobRequest,
    ControllerInfo, CutoverInfo, CutoverRequest, DataKeyInfo, Endpoint, ExecOrder, Explanation,
    FederationInfo, FoundImage, ImageInfo, ImageRequest, IngressInfo, InstanceInfo, InvitationInfo, JobInfo,
    JobRequest, JoinInfo, JoinToken, LocalInfo, Move, Needs, NodeInfo, OperatorInfo, OperatorRequest,
    PackageInfo, PackageRequest, PeerInfo, Permission, QueueInfo, RevisionInfo, Revocations, ScheduleInfo,
    ScheduleRequest, SecretInfo, SecretRequest, SnapshotInfo, SnapshotRequest, StateInfo, StateRequest,
    SyncReport, TrustBundle, VolumeInfo, VolumeRequest, WorkloadInfo,
};
use crate::base::{Addr, Name, NodeId, Plain};
use crate::format::numbered;
use crate::model::{
    ApplyTerms, Blob, Contacts, Fence, Found, Hold, JobId, Labels, Layer, LogChunk, Payload, PeerEntry,
    Replicas, Revision, Selector, Spec, Tier, Timing, Version, VolumeId, Written,
};

/// Where a `node` is a string, it is a name, an id, or an unambiguous part of an id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Request {
    ApplyPeers {
        entries: Vec<PeerEntry>,
        keep: Vec<Addr>,
        prune_invited: bool,
        dry_run: bool,
    },
    /// The list in this controller's watched file. Unless it was `edited` on request, a list that the
    /// ledger has already had from that file changes nothing.
    ApplyPeerFile {
        entries: Vec<PeerEntry>,
        edited: bool,
    },
    AddPeer(PeerEntry),
    RemovePeer(Selector),
    /// Takes an invited host off the list.
    Dismiss(NodeId),
    ForgetPeer(Addr),
    Peers,
    SetTier {
        node: NodeId,
        tier: Tier,
    },
    Nodes,
    Node {
        node: String,
    },
    SetHold {
        node: String,
        hold: Option<Hold>,
    },
    /// A drain that takes the volumes along.
    Evacuate {
        node: String,
        deadline: Duration,
    },
    /// Where a node may be dialled.
    Addresses(NodeId),
    Label {
        node: String,
        set: Labels,
        remove: Vec<String>,
    },
    RevokeNode {
        node: String,
    },
    Admission(AdmissionRequest),
    Operator(OperatorRequest),
    Secret(SecretRequest),
    Volume(VolumeRequest),
    Snapshot(SnapshotRequest),
    Cutover(CutoverRequest),
    Job(JobRequest),
    Schedule(ScheduleRequest),
    State(StateRequest),
    Blob(BlobRequest),
    Package(PackageRequest),
    Image(ImageRequest),
    Retire {
        node: String,
        lost: bool,
        if_generation: Option<u64>,
        deadline: Duration,
    },
    ForgetRetired {
        node: String,
    },
    Resolve {
        workload: Name,
    },
    Ingress,
    /// A workload with its revision, or none.
    SetIngress {
        workload: Option<(Name, u32)>,
        designation: u64,
    },
    SetTiming(Timing),
    Timing,
    Apply {
        #[serde(with = "numbered::in_json")]
        specs: Vec<Spec>,
        force: bool,
        dry_run: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        terms: Option<ApplyTerms>,
    },
    /// A workload as it now stands, in the form in which it is applied.
    Definition(Name),
    Scale {
        workload: Name,
        replicas: Replicas,
    },
    Stop {
        workload: Name,
    },
    Start {
        workload: Name,
    },
    Unload {
        workload: Name,
    },
    Rollback {
        workload: Name,
    },
    Restart {
        workload: Name,
        replica: Option<u32>,
    },
    Promote {
        workload: Name,
    },
    History(Name),
    /// Records the command, which the controller that was asked then passes to the instance's host.
    Exec(ExecOrder),
    /// Whether the caller may open a stream to the workload, or call its actors.
    MayReach(Name),
    /// Whether it may have a snapshot of the volume as a tar file.
    MayExport(Name),
    /// Whether it may send the tar file for this copy.
    MayImport(VolumeId),
    /// Without a replica, the first that waits, or else the first.
    Explain {
        workload: Name,
        replica: Option<u32>,
    },
    Rebalance {
        only: Option<Name>,
        dry_run: bool,
    },
    Workloads {
        only: Option<Name>,
    },
    Instances {
        workload: Option<Name>,
        ended: bool,
    },
    Logs {
        fence: Fence,
        offset: u64,
    },
    Audit {
        after: u64,
        limit: usize,
    },
    VerifyAudit,
    Controllers,
    AddController {
        node: String,
    },
    RemoveController {
        node: String,
    },
    Backup,
    /// The next page of a backup that this controller has begun.
    MoreBackup(u64),
    /// This controller is to delete no blob for a while, since a backup is still reading them.
    KeepBlobs,
    /// A read that needs no quorum.
    Stale(Box<Request>),
    /// Answered once this node's host has been let in with its token, or at once if it has none.
    Joined,
    ThisNode,
    /// These two, `ThisNode` and `Joined` are all that a node without a controller takes.
    Shutdown(Departure),
    /// Has the node's work moved for at most `patience`, and then shuts down for a restart.
    HandOver {
        patience: Duration,
        grace: Duration,
    },
}

impl Request {
    /// Whether it brings new work or data, and so is refused on a full disk.
    pub(crate) fn adds_records(&self) -> bool {
        if let Self::State(StateRequest::Write { batches, .. }) = self {
            let mut changes = batches.iter().flat_map(|batch| &batch.writes).flat_map(|write| &write.changes);
            return changes.any(|(_, value)| value.is_some());
        }
        matches!(
            self,
            Self::Apply { .. }
                | Self::Job(JobRequest::Submit(_))
                | Self::Schedule(ScheduleRequest::Apply { .. } | ScheduleRequest::Run(_))
                | Self::Blob(BlobRequest::Stock(_))
                | Self::Secret(SecretRequest::Set(_))
                | Self::Volume(VolumeRequest::Create { .. } | VolumeRequest::Import { .. })
        )
    }
    /// Whether its answer depends on what the hosts have reported.
    pub(crate) fn tries_placements(&self) -> bool {
        match self {
            Self::Stale(request) => request.tries_placements(),
            request => matches!(
                request,
                Self::Rebalance { .. } | Self::Explain { .. } | Self::Apply { dry_run: true, .. }
            ),
        }
    }

    pub fn changes_controllers(&self) -> bool {
        matches!(
            self,
            Self::AddController { .. }
                | Self::RemoveController { .. }
                | Self::Admission(AdmissionRequest::RegisterController(_))
        )
    }

    /// Whether it changes nothing.
    pub fn is_read(&self) -> bool {
        !self.needs().writes
    }

    /// Every kind of request is named here, so that none can be added without a decision.
    pub fn needs(&self) -> Needs {
        use AdmissionRequest as Join;
        use CutoverRequest as Cutover;
        use JobRequest as Job;
        use OperatorRequest as Operator;
        use PackageRequest as Package;
        use Permission::{Administer, Operate, View};
        use ScheduleRequest as Schedule;
        use SecretRequest as Secret;
        use SnapshotRequest as Snapshot;
        use VolumeRequest as Volume;
        let reads = |permission| Needs { permission, writes: false };
        let writes = |permission| Needs { permission, writes: true };
        match self {
            Self::Stale(request) => request.needs(),
            Self::Peers
            | Self::Resolve { .. }
            | Self::Ingress
            | Self::Joined
            | Self::ThisNode
            | Self::Nodes
            | Self::Node { .. }
            | Self::Timing
            | Self::Explain { .. }
            | Self::Workloads { .. }
            | Self::Instances { .. }
            | Self::Logs { .. }
            | Self::Audit { .. }
            | Self::VerifyAudit
            | Self::Controllers
            | Self::History(_)
            | Self::Operator(Operator::List | Operator::Whoami | Operator::Contacts)
            | Self::Admission(Join::Invitations | Join::Policy | Join::Export { .. } | Join::Federations)
            | Self::Secret(Secret::List | Secret::Show(_) | Secret::DataKey)
            | Self::Addresses(_)
            | Self::Volume(Volume::List { .. } | Volume::Removed)
            | Self::Snapshot(Snapshot::List { .. })
            | Self::Cutover(Cutover::List { .. })
            | Self::Job(
                Job::Show(_)
                | Job::Await(_)
                | Job::List { .. }
                | Job::Logs { .. }
                | Job::Queue
                | Job::Waiting,
            )
            | Self::Schedule(Schedule::List { .. })
            | Self::State(StateRequest::List)
            | Self::Blob(
                BlobRequest::MayRead { .. } | BlobRequest::MayShare { .. } | BlobRequest::Sharers { .. },
            )
            | Self::Image(ImageRequest::List)
            | Self::Package(Package::List | Package::Revocations) => reads(View),
            // It changes nothing but the caller's own key.
            Self::Operator(Operator::Login(_)) => writes(View),
            Self::Apply { dry_run, .. } | Self::Rebalance { dry_run, .. } => {
                Needs { permission: Operate, writes: !dry_run }
            }
            Self::Scale { .. }
            | Self::Stop { .. }
            | Self::Start { .. }
            | Self::Unload { .. }
            | Self::Rollback { .. }
            | Self::Restart { .. }
            | Self::Promote { .. }
            | Self::Exec(_)
            | Self::Secret(Secret::Set(_) | Secret::Remove { .. })
            | Self::Volume(
                Volume::Create { .. }
                | Volume::Move { .. }
                | Volume::Remove { .. }
                | Volume::Reclaim { .. }
                | Volume::Import { .. }
                | Volume::Restore { .. },
            )
            | Self::Snapshot(Snapshot::Take { .. } | Snapshot::Schedule { .. } | Snapshot::Remove { .. })
            | Self::Cutover(Cutover::Edit { .. } | Cutover::Start { .. } | Cutover::Delete(_))
            | Self::Job(Job::Submit(_) | Job::Cancel(_))
            | Self::Schedule(
                Schedule::Apply { .. } | Schedule::SetPaused { .. } | Schedule::Run(_) | Schedule::Remove(_),
            )
            | Self::State(StateRequest::Write { .. } | StateRequest::Remove(_))
            | Self::Blob(BlobRequest::Stock(_)) => writes(Operate),
            // These show variables and values, or lead to them.
            Self::Definition(_)
            | Self::State(StateRequest::Read { .. })
            | Self::MayReach(_)
            | Self::MayExport(_)
            | Self::MayImport(_)
            | Self::Image(
                ImageRequest::Find(_)
                | ImageRequest::Layers(_)
                | ImageRequest::Architectures
                | ImageRequest::MayPull { .. },
            ) => reads(Operate),
            // These change nothing, but what they return lets its holder in.
            Self::Backup
            | Self::Image(ImageRequest::Login { .. })
            | Self::Admission(Join::Secret | Join::Draft { .. }) => reads(Administer),
            Self::ApplyPeers { dry_run, .. } => Needs { permission: Administer, writes: !dry_run },
            Self::ApplyPeerFile { .. }
            | Self::AddPeer(_)
            | Self::RemovePeer(_)
            | Self::Dismiss(_)
            | Self::ForgetPeer(_)
            | Self::SetTier { .. }
            | Self::SetHold { .. }
            | Self::Evacuate { .. }
            | Self::Label { .. }
            | Self::RevokeNode { .. }
            | Self::Retire { .. }
            | Self::ForgetRetired { .. }
            | Self::SetIngress { .. }
            | Self::SetTiming(_)
            | Self::AddController { .. }
            | Self::RemoveController { .. }
            | Self::MoreBackup(_)
            | Self::KeepBlobs
            | Self::Shutdown(_)
            | Self::HandOver { .. }
            | Self::Admission(
                Join::Register(_)
                | Join::RegisterController(_)
                | Join::Revoke(_)
                | Join::RevokeToken(_)
                | Join::Rotate { .. }
                | Join::SetPolicy(_),
            )
            | Self::Admission(
                Join::NewSecret { .. } | Join::WipeSecret | Join::Import { .. } | Join::Unfederate(_),
            )
            | Self::Secret(Secret::Rotate)
            | Self::Operator(Operator::Invite { .. } | Operator::Revoke(_))
            | Self::Job(Job::SetLimits { .. })
            | Self::Package(Package::Revoke(_) | Package::RevokeFiles { .. }) => writes(Administer),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    /// Stops tasks, leaves everything else for the next start, and asks that nothing be moved.
    Restart { grace: Duration },
    /// Stops everything, and has it placed elsewhere at once.
    StopAll,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Known(bool),
    Synced(SyncReport),
    Peers(Vec<PeerInfo>),
    Nodes(Vec<NodeInfo>),
    Timing(Timing),
    Applied(Vec<Applied>),
    Workloads(Vec<WorkloadInfo>),
    Instances(Vec<InstanceInfo>),
    Explained(Box<Explanation>),
    Moves(Vec<Move>),
    Logs(LogChunk),
    Audit(Vec<AuditRecord>),
    AuditChecked(AuditCheck),
    Controllers(Vec<ControllerInfo>),
    Token(JoinToken),
    /// That of the instance in which a command is to run.
    Host(NodeId),
    Operators(Vec<OperatorInfo>),
    Contacts(Contacts),
    History(Vec<RevisionInfo>),
    Architectures(BTreeSet<Name>),
    Invitation(InvitationInfo),
    Invitations(Vec<InvitationInfo>),
    Join(JoinInfo),
    Bundle(TrustBundle),
    Federations(Vec<FederationInfo>),
    Endpoints(Vec<Endpoint>),
    Ingress(IngressInfo),
    Secrets(Vec<SecretInfo>),
    Vault(DataKeyInfo),
    Volumes(Vec<VolumeInfo>),
    Snapshots(Vec<SnapshotInfo>),
    /// The number of a snapshot that has been begun.
    Taking(u64),
    Addresses(Vec<Addr>),
    Cutovers(Vec<CutoverInfo>),
    Submitted(Vec<JobId>),
    /// With its output, if it has succeeded.
    Job(Box<(JobInfo, Option<Payload>)>),
    Jobs(Vec<JobInfo>),
    Queue(QueueInfo),
    Schedules(Vec<ScheduleInfo>),
    AppliedSchedules(Vec<AppliedSchedule>),
    /// With its revision.
    Definition(#[serde(with = "numbered::in_json")] Box<(Spec, Revision)>),
    Found(#[serde(with = "numbered::in_json")] Vec<Found>),
    Written(Vec<Written>),
    States(Vec<StateInfo>),
    Lacking(Vec<Blob>),
    Packages(Vec<PackageInfo>),
    Images(Vec<ImageInfo>),
    Image(Box<FoundImage>),
    Layers(Vec<Layer>),
    #[serde(skip)]
    Login(Plain),
    /// Each with its addresses.
    Sharers(Vec<(NodeId, Vec<Addr>)>),
    Revocations(Revocations),
    ThisNode(Box<LocalInfo>),
    /// The leader's answer to `Backup`: how far the caller's ledger must be before it is copied.
    Reached(Version),
    Backup(Box<BackupPage>),
}
