//! What the log holds.

use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::base::codec::{DecodeError, Kind};
use crate::base::{ClusterId, Digest, Name, NodeId};
use crate::cluster::{AuditCommand, FirstKeys, Hashing, MemberCommand, NodeCommand};
use crate::features::admission::AdmissionCommand;
use crate::features::blobs::BlobCommand;
use crate::features::cutovers::CutoverCommand;
use crate::features::jobs::JobCommand;
use crate::features::operators::OperatorCommand;
use crate::features::retirement::RetireCommand;
use crate::features::schedules::ScheduleCommand;
use crate::features::secrets::SecretCommand;
use crate::features::services::Designate;
use crate::features::state::StateCommand;
use crate::features::trust::TrustCommand;
use crate::features::volumes::{SnapshotCommand, VolumeCommand};
use crate::features::workloads::{GateCommand, InstanceCommand, WorkloadCommand};
use crate::format::{Level, numbered, release_1};
use crate::model::{CallKey, Fence, Revocation, Slice, Spec, Version};

/// What one position in the log holds.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Entry {
    /// The random number of the leadership that proposed it. Once another leadership has begun, the entry is
    /// void, however late the log commits it: it was decided on knowledge that has lapsed.
    #[n(0)]
    pub leadership: u64,
    #[n(1)]
    pub time_ms: u64,
    #[n(2)]
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Body {
    /// Starts a leadership, if the one that began at `after` still stands. So a repeat that is committed
    /// late cannot bring an old leadership back. The very first also founds the cluster.
    #[n(0)]
    Begin {
        #[n(0)]
        after: Version,
        #[n(1)]
        founding: Option<Founding>,
    },
    /// `seq` counts the leadership's entries. Each command comes with who asked, unless the leader did.
    #[n(1)]
    Commands {
        #[n(0)]
        seq: u64,
        #[n(1)]
        commands: Vec<(Option<Asker>, Command)>,
    },
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Asker {
    /// For the audit log.
    #[n(0)]
    pub actor: String,
    #[n(1)]
    pub call: Option<CallKey>,
    /// The key of a remote operator, whose access may have ended since the leader looked.
    #[n(2)]
    pub operator: Option<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Founding {
    #[n(0)]
    pub cluster: ClusterId,
    #[n(1)]
    pub controllers: Vec<(NodeId, Name)>,
    #[n(2)]
    pub audit_span: u32,
    #[n(3)]
    pub keys: Box<FirstKeys>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Command {
    #[n(0)]
    Trust(#[n(0)] TrustCommand),
    #[n(1)]
    Node(#[n(0)] NodeCommand),
    #[n(2)]
    Workload(#[n(0)] WorkloadCommand),
    #[n(3)]
    Instance(#[n(0)] InstanceCommand),
    #[n(4)]
    Audit(#[n(0)] AuditCommand),
    #[n(5)]
    Member(#[n(0)] MemberCommand),
    #[n(6)]
    Recovery(#[n(0)] RecoveryCommand),
    #[n(7)]
    Admission(#[n(0)] AdmissionCommand),
    #[n(8)]
    Ingress(#[n(0)] Designate),
    #[n(9)]
    Secret(#[n(0)] SecretCommand),
    #[n(10)]
    Volume(#[n(0)] VolumeCommand),
    #[n(11)]
    Retire(#[n(0)] RetireCommand),
    #[n(12)]
    Cutover(#[n(0)] Name, #[n(1)] CutoverCommand),
    #[n(13)]
    Job(#[n(0)] JobCommand),
    #[n(14)]
    Blob(#[n(0)] BlobCommand),
    #[n(15)]
    RevokeCode(#[n(0)] Revocation),
    /// Every controller has this level.
    #[n(16)]
    RaiseLevel(#[n(0)] Level),
    /// So much time has `passed` by the leader's monotonic clock, and so many jobs had finished by the end of it.
    #[n(17)]
    Tick {
        #[n(0)]
        passed: Duration,
        #[n(1)]
        finished_jobs: u64,
    },
    /// Revokes a package, and its files under any other name.
    #[n(18)]
    RevokeFiles {
        #[n(0)]
        package: Digest,
        #[n(1)]
        files: Digest,
    },
    #[n(19)]
    Snapshot(#[n(0)] SnapshotCommand),
    #[n(20)]
    Schedule(#[n(0)] ScheduleCommand),
    /// The node has shown the leader that it has the cluster secret.
    #[n(21)]
    Admit(#[n(0)] NodeId),
    #[n(22)]
    State(#[n(0)] StateCommand),
    #[n(23)]
    Operator(#[n(0)] OperatorCommand),
    #[n(24)]
    Gate(#[n(0)] Name, #[n(1)] GateCommand),
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum RecoveryCommand {
    /// What a host still has from before a recovery, and those of them that the ledger can take on.
    #[n(0)]
    Adopt {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        held: Vec<Fence>,
        #[n(2)]
        unknown: Vec<Adoptee>,
    },
    /// Every lease from before the recovery has run out.
    #[n(1)]
    Finish,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Adoptee {
    #[n(0)]
    pub fence: Fence,
    #[n(1)]
    pub workload: Name,
    #[n(2)]
    pub replica: u32,
    #[n(3)]
    pub revision: u32,
    #[n(4)]
    pub gpus: Vec<Slice>,
}

impl Command {
    /// The level that every controller must have to apply it.
    pub(crate) fn level(&self) -> Level {
        let highest = match self {
            Self::Workload(WorkloadCommand::Apply { specs, .. }) => specs.iter().map(Spec::level).max(),
            Self::Schedule(ScheduleCommand::Apply { specs, .. }) => {
                specs.iter().map(|spec| spec.kind.template.level()).max()
            }
            Self::Job(JobCommand::Submit(batch) | JobCommand::SubmitChildren { batch, .. }) => {
                batch.iter().map(|one| one.kind.template.level()).max()
            }
            Self::Trust(_)
            | Self::Node(_)
            | Self::Workload(_)
            | Self::Instance(_)
            | Self::Audit(_)
            | Self::Member(_)
            | Self::Recovery(_)
            | Self::Admission(_)
            | Self::Ingress(_)
            | Self::Secret(_)
            | Self::Volume(_)
            | Self::Retire(_)
            | Self::Cutover(..)
            | Self::Job(_)
            | Self::Blob(_)
            | Self::RevokeCode(_)
            | Self::RevokeFiles { .. }
            | Self::Snapshot(_)
            | Self::Schedule(_)
            | Self::Admit(_)
            | Self::State(_)
            | Self::Operator(_)
            | Self::Gate(..)
            | Self::Tick { .. }
            | Self::RaiseLevel(_) => None,
        };
        highest.unwrap_or(Level::FIRST)
    }
}

impl Entry {
    /// Reads an entry of this release, or of release 1.
    pub(crate) fn read(bytes: &[u8]) -> Result<(Self, Hashing), DecodeError> {
        if bytes.first() == Some(&release_1::VERSION) {
            return Ok((
                numbered::decode(Kind::Entry, &release_1::convert_entry(bytes)?)?,
                Hashing::Release1Words,
            ));
        }
        Ok((numbered::decode(Kind::Entry, bytes)?, Hashing::Values))
    }
}
