use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{AdmissionRequest, ControllerInfo, Endpoint, Explanation, FederationInfo, IngressInfo};
use super::{Applied, AuditCheck, AuditRecord, InstanceInfo, NodeInfo, PeerInfo, SyncReport, WorkloadInfo};
use super::{
    BlobRequest, CutoverInfo, CutoverRequest, JobInfo, JobRequest, PackageInfo, PackageRequest, QueueInfo,
    Revocations,
};
use super::{DataKeyInfo, SecretInfo, SecretRequest, VolumeInfo, VolumeRequest};
use super::{InvitationInfo, JoinInfo, JoinToken, LocalInfo, Move, TrustBundle};
use crate::base::{Addr, Name, NodeId, codec};
use crate::ledger::Hold;
use crate::model::{
    Blob, Fence, JobId, Labels, Payload, PeerEntry, Replicas, Selector, Spec, Tier, Timing, Version,
};
use crate::port::LogChunk;

/// Where a `node` is a string, it is a name, an id, or an unambiguous part of an id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    Label {
        node: String,
        set: Labels,
        remove: Vec<String>,
    },
    RevokeNode {
        node: String,
    },
    Admission(AdmissionRequest),
    Secret(SecretRequest),
    Volume(VolumeRequest),
    Cutover(CutoverRequest),
    Job(JobRequest),
    Blob(BlobRequest),
    Package(PackageRequest),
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
        specs: Vec<Spec>,
        force: bool,
        dry_run: bool,
    },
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
    Backup {
        recovery_key: NodeId,
    },
    /// The next part of a backup that this controller has begun.
    MoreBackup(u64),
    /// A read that needs no quorum.
    Stale(Box<Request>),
    /// Answered once this node's host has been let in with its token, or at once if it has none.
    Joined,
    ThisNode,
    /// This, `ThisNode` and `Joined` are all that a node without a controller takes.
    Shutdown(Departure),
}

impl Request {
    /// Whether it brings new work or data, and so is refused on a full disk.
    pub(crate) fn adds_records(&self) -> bool {
        matches!(
            self,
            Self::Apply { .. }
                | Self::Job(JobRequest::Submit(_))
                | Self::Blob(BlobRequest::Stock(_))
                | Self::Secret(SecretRequest::Set(_))
                | Self::Volume(VolumeRequest::Create { .. })
        )
    }
    /// Whether it changes nothing.
    pub fn is_read(&self) -> bool {
        match self {
            Self::ApplyPeers { dry_run, .. }
            | Self::Apply { dry_run, .. }
            | Self::Rebalance { dry_run, .. } => *dry_run,
            Self::Stale(request) => request.is_read(),
            Self::Admission(request) => request.is_read(),
            Self::Cutover(request) => matches!(request, CutoverRequest::List { .. }),
            Self::Secret(request) => request.is_read(),
            Self::Job(request) => request.is_read(),
            Self::Blob(request) => matches!(request, BlobRequest::MayRead { .. }),
            Self::Package(request) => !matches!(request, PackageRequest::Revoke(_)),
            Self::Volume(request) => matches!(request, VolumeRequest::List { .. }),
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
            | Self::Backup { .. } => true,
            Self::ApplyPeerFile { .. }
            | Self::AddPeer(_)
            | Self::RemovePeer(_)
            | Self::Dismiss(_)
            | Self::RevokeNode { .. }
            | Self::Retire { .. }
            | Self::ForgetRetired { .. }
            | Self::SetIngress { .. }
            | Self::ForgetPeer(_)
            | Self::SetTier { .. }
            | Self::SetHold { .. }
            | Self::Label { .. }
            | Self::SetTiming(_)
            | Self::Scale { .. }
            | Self::Stop { .. }
            | Self::Start { .. }
            | Self::Unload { .. }
            | Self::Rollback { .. }
            | Self::AddController { .. }
            | Self::RemoveController { .. }
            | Self::MoreBackup(_)
            | Self::Shutdown(_) => false,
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
    Cutovers(Vec<CutoverInfo>),
    Submitted(Vec<JobId>),
    /// With its output, if it has succeeded.
    Job(Box<(JobInfo, Option<Payload>)>),
    Jobs(Vec<JobInfo>),
    Queue(QueueInfo),
    Lacking(Vec<Blob>),
    Packages(Vec<PackageInfo>),
    Revocations(Revocations),
    ThisNode(Box<LocalInfo>),
    /// The leader's answer to `Backup`: how far the caller's ledger must be before it is copied.
    Reached(Version),
    /// The next bytes of the file, and how to ask for the rest.
    Backup {
        #[serde(with = "codec::bytes")]
        bytes: Vec<u8>,
        more: Option<u64>,
    },
}
