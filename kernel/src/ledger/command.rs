use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Cause, Checkpoint, Designate, Edits, Federation, FirstKeys, Grant, HeldKey, Hold, RotationCommand,
    SecretWrite,
};
use crate::api::CutoverState;
use crate::base::{Addr, ClusterId, Name, NodeId, Signed, Site, Wrap};
use crate::model::{
    Blob, Endorsed, Entitlement, Evidence, Facts, Fence, JobId, JobResult, JoinPolicy, Labels, Membership,
    Outcome, Parting, PeerEntry, PeerList, Presence, Replicas, Revocation, Selector, Slice, Spec, Stub,
    Submission, Tier, Timing, Version, VolumeReceipt,
};

/// What one position in the log holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The random number of the leadership that proposed it. Once another leadership has begun, the entry is
    /// void, however late the log commits it: it was decided on knowledge that has lapsed.
    pub leadership: u64,
    pub time_ms: u64,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// Starts a leadership, if the one that began at `after` still stands. So a repeat that is committed
    /// late cannot bring an old leadership back. The very first also founds the cluster.
    Begin { after: Version, founding: Option<Founding> },
    /// `seq` counts the leadership's entries. Each command comes with who asked, unless the leader did.
    Commands { seq: u64, commands: Vec<(Option<Asker>, Command)> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Asker {
    /// For the audit log.
    pub actor: String,
    pub call: Option<CallKey>,
}

/// A call, and the controller that it was made on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub node: NodeId,
    pub call: CallKey,
}

/// One call, the same on each try.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallKey {
    /// Random for each start of a controller.
    pub boot: u64,
    pub seq: u64,
    /// Nobody waits any longer for that start's calls below this.
    pub floor: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Founding {
    pub cluster: ClusterId,
    pub controllers: Vec<(NodeId, Name)>,
    pub audit_span: u32,
    pub keys: Box<FirstKeys>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Trust(TrustCommand),
    Node(NodeCommand),
    Workload(WorkloadCommand),
    Instance(InstanceCommand),
    Audit(AuditCommand),
    Seat(MemberCommand),
    Recovery(RecoveryCommand),
    Admission(AdmissionCommand),
    Ingress(Designate),
    Secret(SecretCommand),
    Volume(VolumeCommand),
    Retire(RetireCommand),
    Cutover(Name, CutoverCommand),
    Job(JobCommand),
    Blob(BlobCommand),
    RevokeCode(Revocation),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobCommand {
    Submit(Vec<Submission>),
    Cancel(JobId),
    SetLimits {
        capacity: Option<u32>,
        keep: Option<u32>,
        keep_for: Option<Duration>,
    },
    /// Its delay is over.
    Wake(JobId),
    Claim {
        job: JobId,
        fence: Fence,
        node: NodeId,
        gpus: Vec<Slice>,
    },
    End {
        fence: Fence,
        outcome: Outcome,
        harvest: JobResult,
    },
    /// Stops an instance or a claim, to make room for a job of a higher priority.
    Preempt {
        fence: Fence,
        by: JobId,
    },
    /// Its package has been revoked.
    Condemn(JobId),
    /// Drops finished jobs that are too old, or too many.
    Prune,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BlobCommand {
    /// A controller has these, or is about to.
    Announce(Vec<Blob>),
    /// The host of this claim has it, as its output.
    Offer {
        blob: Blob,
        fence: Fence,
    },
    Stored {
        blob: Blob,
        holders: BTreeSet<NodeId>,
    },
    Drop(Vec<Blob>),
    /// The only controller has lost its copy.
    Lost(Blob),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RetireCommand {
    /// For a `lost` one, the leader has found that its reports have ceased.
    Begin {
        node: NodeId,
        lost: bool,
        if_generation: Option<u64>,
        deadline: Duration,
    },
    Release {
        node: NodeId,
        receipt: Signed<Parting>,
    },
    /// Its leases have run out, and the other hosts have withdrawn its access.
    Finish(NodeId),
    Forget(NodeId),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CutoverCommand {
    /// At revision 0, it makes the plan.
    Edit {
        mutation: Name,
        /// Of the edits as they were asked for, since a host's name may have changed hands by the time of a repeat.
        digest: [u8; 32],
        revision: u64,
        edits: Edits,
    },
    Start {
        revision: u64,
    },
    /// The leader vouches that the challenge is recent.
    Advance {
        from: CutoverState,
        challenge: u64,
        evidence: Vec<(NodeId, Signed<Evidence>)>,
    },
    Delete,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum VolumeCommand {
    /// With a path, it adopts that directory.
    Create {
        name: Name,
        node: NodeId,
        path: Option<String>,
    },
    Move {
        names: Vec<Name>,
        to: NodeId,
    },
    Delete(Name),
    /// The operator says which copy of a quarantined volume is the true one.
    Reclaim {
        name: Name,
        node: NodeId,
    },
    /// The host has created, found or deleted its copy.
    Done {
        name: Name,
        node: NodeId,
        fence: u64,
    },
    Grant {
        name: Name,
        fence: u64,
        grant: Box<Grant>,
    },
    Consume {
        name: Name,
        receipt: Signed<VolumeReceipt>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SecretCommand {
    /// All of them, or none.
    Write(Vec<SecretWrite>),
    Rotation(RotationCommand),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AdmissionCommand {
    Invite(Stub),
    Revoke(Stub),
    /// The leader has checked the signatures. Whether their keys count is checked here.
    Redeem {
        node: NodeId,
        entitlement: Entitlement,
    },
    Rotate {
        key: HeldKey,
        grace: Duration,
    },
    SetPolicy(JoinPolicy),
    SetSecret {
        key: HeldKey,
        tier: Tier,
    },
    WipeSecret,
    Import {
        name: Name,
        federation: Federation,
    },
    Unfederate(Name),
}

/// One seat changes at a time: `Add` until `Seated`, or `Remove` until the `Amend` that leaves it out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MemberCommand {
    Add { node: NodeId, membership: Membership, link: Endorsed, wrap: Wrap },
    Seated(NodeId),
    Remove(NodeId),
    Amend { membership: Membership, link: Endorsed },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RecoveryCommand {
    /// What a host still has from before a recovery, and those of them that the ledger can take on.
    Adopt { node: NodeId, held: Vec<Fence>, unknown: Vec<Adoptee> },
    /// Every lease from before the recovery has run out.
    Finish,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adoptee {
    pub fence: Fence,
    pub workload: Name,
    pub replica: u32,
    pub revision: u32,
    pub gpus: Vec<Slice>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TrustCommand {
    SetPeers {
        list: PeerList,
        keep: Vec<Addr>,
        prune_invited: bool,
    },
    /// The list in a controller's watched file.
    SetPeersFromFile {
        list: PeerList,
        watcher: NodeId,
    },
    AddPeer(PeerEntry),
    RemovePeer(Selector),
    Dismiss(NodeId),
    Forget(Addr),
    /// `key` answered the leader's own dial at `addr`.
    Answered {
        addr: Addr,
        key: NodeId,
    },
    /// `seen` says that the leader knows the node, although the ledger may not.
    SetTier {
        node: NodeId,
        tier: Tier,
        seen: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeCommand {
    RegisterSeed {
        node: NodeId,
        owner: NodeId,
        name: Name,
        tier: Tier,
    },
    Describe {
        node: NodeId,
        facts: Box<Facts>,
    },
    SetPresence {
        node: NodeId,
        presence: Presence,
    },
    SetHold {
        node: NodeId,
        hold: Option<Hold>,
    },
    SetTiming(Timing),
    Label {
        node: NodeId,
        set: Labels,
        remove: Vec<String>,
    },
    Revoke(NodeId),
    /// `vouched` says that the node is the leader itself, and so no copy.
    Arrive {
        node: NodeId,
        site: Site,
        vouched: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum WorkloadCommand {
    Apply {
        specs: Vec<Spec>,
        force: bool,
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
    /// The operator's rollback, to the revision before this one.
    Rollback {
        workload: Name,
    },
    /// The leader's rollback, from `revision` to the last that settled.
    Abandon {
        workload: Name,
        revision: u32,
        reason: String,
    },
    Settle {
        workload: Name,
        revision: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum InstanceCommand {
    Place {
        fence: Fence,
        workload: Name,
        replica: u32,
        revision: u32,
        node: NodeId,
        gpus: Vec<Slice>,
    },
    Stop {
        fence: Fence,
        cause: Cause,
    },
    /// The host has reported it gone, or its lease has certainly run out.
    End {
        fence: Fence,
        outcome: Outcome,
    },
    /// Stops it to make room for a workload of a higher priority.
    Preempt {
        fence: Fence,
        by: Name,
    },
    /// Each of these instances is to be replaced by one on that host.
    Move(Vec<(Fence, NodeId)>),
    /// Its move is called off.
    Stay(Fence),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AuditCommand {
    /// A refusal that the leader made on its own, such as of an impostor.
    Refused {
        subject: String,
        detail: String,
    },
    Checkpoint(Checkpoint),
}
