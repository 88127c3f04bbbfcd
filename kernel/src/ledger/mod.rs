//! The cluster's durable state: a deterministic state machine over the log.
//!
//! Applying a command reads nothing but the command and the ledger. It checks again whatever the
//! leader checked, and a refusal changes nothing but the audit chain.

mod audit;
mod blobs;
mod claims;
mod command;
mod cutover;
mod cutover_steps;
mod door;
mod handoff;
mod ingress;
mod instances;
mod invitations;
mod jobs;
mod keys;
mod moves;
mod nodes;
mod packages;
mod receipts;
mod recovery;
mod retirement;
mod rotation;
mod seats;
mod secrets;
mod snapshot;
mod table;
mod trust;
mod vault;
mod volumes;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use audit::{AuditRow, Checkpoint};
pub use blobs::BlobRow;
pub use claims::{ClaimRow, Past, Turn};
pub use command::{
    AdmissionCommand, Adoptee, Asker, AuditCommand, BlobCommand, Body, CallKey, Caller, Command,
    CutoverCommand, Entry, Founding, InstanceCommand, JobCommand, MemberCommand, NodeCommand,
    RecoveryCommand, RetireCommand, SecretCommand, TrustCommand, VolumeCommand, WorkloadCommand,
};
pub use cutover::{CutoverRow, Destination, Edits, Subject};
pub use door::{Federation, JoinSettings};
pub use ingress::{Designate, Ingress};
pub use instances::{Cause, InstanceRow, Phase};
pub use invitations::InvitationRow;
pub use jobs::{End, JobRow, JobStage, Queue};
pub(crate) use keys::revoked;
pub use nodes::{Hold, NodeKind, NodeRow};
pub use retirement::Retirement;
pub use rotation::{RotationCommand, Slot, Vault};
pub use seats::MemberChange;
pub use secrets::{SecretRow, SecretWrite};
pub use snapshot::Row;
pub(crate) use snapshot::Snapshot;
pub use table::Table;
pub(crate) use vault::damaged;
pub use vault::{FirstKeys, HeldKey};
pub use volumes::{Grant, Stage, VolumeRow};
pub use workloads::{Goal, WorkloadRow};

use crate::api::{Event, Reply};
use crate::base::{Addr, ClusterId, Error, Name, NodeId};
use crate::journal::Space;
use crate::model::{
    Blob, Endorsed, Fence, JobId, JobKind, KindId, Membership, PeerEntry, Revocation, SecretName, Selector,
    Templates, Timing, TokenId, Version,
};

/// The highest feature level whose entries this build can apply.
const FEATURE_LEVEL: u32 = 1;

#[derive(Debug)]
pub struct Ledger {
    pub cluster: ClusterRow,
    // Large rows are boxed where keys mostly rise, which leaves the nodes of a map half empty.
    pub nodes: Table<NodeId, NodeRow>,
    pub peers: Table<Selector, PeerEntry>,
    pub bindings: Table<Addr, NodeId>,
    pub workloads: Table<Name, Box<WorkloadRow>>,
    pub instances: Table<Fence, Box<InstanceRow>>,
    pub audit: Table<u64, Box<AuditRow>>,
    checkpoints: Table<u64, Checkpoint>,
    pub(crate) memberships: Table<Version, Endorsed>,
    /// By the `boot` of a [`CallKey`].
    receipts: Table<u64, receipts::Receipts>,
    pub invitations: Table<TokenId, InvitationRow>,
    /// The keys that each invitation has let in.
    redemptions: Table<(TokenId, NodeId), ()>,
    pub federations: Table<Name, Federation>,
    pub secrets: Table<SecretName, SecretRow>,
    /// The secrets that each host may have been given.
    pub exposures: Table<(NodeId, SecretName), ()>,
    pub volumes: Table<Name, VolumeRow>,
    pub retirements: Table<NodeId, Retirement>,
    pub cutovers: Table<Name, CutoverRow>,
    pub job_kinds: Table<KindId, JobKind>,
    pub jobs: Table<JobId, Box<JobRow>>,
    pub claims: Table<Fence, Box<ClaimRow>>,
    pub blobs: Table<Blob, BlobRow>,
    revocations: Table<Revocation, ()>,
    // The rest is derived from the rows.
    pub(crate) retiring: BTreeSet<NodeId>,
    names: BTreeMap<Name, NodeId>,
    /// The entries that resolve to each key.
    resolved: BTreeMap<NodeId, BTreeSet<Selector>>,
    index: instances::Index,
    templates: Templates,
    /// The workloads whose present revision names any secret or volume.
    with_needs: BTreeSet<Name>,
    volumes_by_host: BTreeMap<NodeId, BTreeSet<Name>>,
    queue: jobs::Index,
    claims_by_host: BTreeSet<(NodeId, Fence)>,
    /// The blobs that a quorum has yet to store.
    pub(crate) staging: BTreeSet<Blob>,
    blob_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterRow {
    pub id: ClusterId,
    /// 0 until the cluster is founded.
    pub feature_level: u32,
    /// The last entry applied.
    pub version: Version,
    pub leadership: Leadership,
    pub timing: Timing,
    /// The addresses that the last sync was told to leave alone.
    pub keep: BTreeSet<Addr>,
    pub last_fence: Fence,
    pub next_ordinal: u32,
    next_serial: u64,
    volumes_made: u64,
    pub audit: audit::Head,
    pub membership: Membership,
    pub changing: Option<MemberChange>,
    /// Every node that has been a controller, and so may have signed a checkpoint.
    signers: BTreeSet<NodeId>,
    /// A digest of the list that was last applied from each controller's watched file.
    peer_files: BTreeMap<NodeId, [u8; 32]>,
    /// Leases from before a recovery may still be running. This is the longest that is known of.
    pub recovering: Option<Duration>,
    pub vault: Vault,
    pub door: JoinSettings,
    pub ingress: Ingress,
    pub queue: Queue,
}

/// One leader's unbroken time in charge, from its `Begin` entry to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leadership {
    pub number: u64,
    pub began: Version,
    /// The `seq` of its last entry, so that a repeated entry is applied once.
    pub seq: u64,
}

/// What applying an entry did.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    /// One for each command, unless the entry was void.
    pub replies: Vec<Result<Reply, Error>>,
    pub changes: Vec<Change>,
    pub events: Vec<Event>,
}

#[derive(Debug)]
pub(crate) enum Change {
    /// The peer list or a binding was replaced.
    Peers,
    Node(NodeId),
    Timing,
    Workload(Name),
    /// The workload has become the ingress, or ceased to be.
    Ingress(Name),
    /// The host's duties to volumes may have changed, or it is to retire.
    Volumes(NodeId),
    Job(JobId, KindId),
    Claim {
        fence: Fence,
        node: NodeId,
    },
    Blob(Blob),
    Instance {
        fence: Fence,
        node: NodeId,
        workload: Name,
        replica: u32,
    },
}

/// One command in progress.
struct Step<'a> {
    actor: &'a str,
    time_ms: u64,
    outcome: &'a mut Outcome,
}

impl Ledger {
    pub(crate) fn empty() -> Self {
        Self {
            cluster: ClusterRow::unfounded(),
            nodes: Table::new(Space::Nodes),
            peers: Table::new(Space::Peers),
            bindings: Table::new(Space::Bindings),
            workloads: Table::new(Space::Workloads),
            instances: Table::new(Space::Instances),
            audit: Table::new(Space::Audit),
            checkpoints: Table::new(Space::Checkpoints),
            memberships: Table::new(Space::Memberships),
            receipts: Table::new(Space::Receipts),
            invitations: Table::new(Space::Invitations),
            redemptions: Table::new(Space::Redemptions),
            federations: Table::new(Space::Federations),
            secrets: Table::new(Space::Secrets),
            exposures: Table::new(Space::Exposures),
            volumes: Table::new(Space::Volumes),
            retirements: Table::new(Space::Retirements),
            cutovers: Table::new(Space::Cutovers),
            job_kinds: Table::new(Space::JobKinds),
            jobs: Table::new(Space::Jobs),
            claims: Table::new(Space::Claims),
            blobs: Table::new(Space::Blobs),
            revocations: Table::new(Space::Revocations),
            queue: jobs::Index::default(),
            claims_by_host: BTreeSet::new(),
            staging: BTreeSet::new(),
            blob_bytes: 0,
            retiring: BTreeSet::new(),
            with_needs: BTreeSet::new(),
            volumes_by_host: BTreeMap::new(),
            names: BTreeMap::new(),
            resolved: BTreeMap::new(),
            index: instances::Index::default(),
            templates: Templates::default(),
        }
    }

    pub fn is_founded(&self) -> bool {
        self.cluster.feature_level > 0
    }

    pub(crate) fn apply(&mut self, index: u64, entry: Entry) -> Outcome {
        let mut outcome = Outcome::default();
        self.cluster.version.index = index;
        let current = entry.leadership == self.cluster.leadership.number;
        match entry.body {
            Body::Begin { after, founding } if after == self.cluster.leadership.began && !current => {
                self.cluster.leadership =
                    Leadership { number: entry.leadership, began: self.cluster.version, seq: 0 };
                if let Some(founding) = founding.filter(|_| !self.is_founded()) {
                    self.found(
                        founding,
                        &mut Step { actor: "leader", time_ms: entry.time_ms, outcome: &mut outcome },
                    );
                }
            }
            Body::Commands { seq, commands } if current && seq == self.cluster.leadership.seq + 1 => {
                self.cluster.leadership.seq = seq;
                for (asker, command) in commands {
                    let actor = asker.as_ref().map_or("leader", |asker| &asker.actor);
                    let step = &mut Step { actor, time_ms: entry.time_ms, outcome: &mut outcome };
                    let reply = match asker.as_ref().and_then(|asker| asker.call) {
                        Some(call) => self.once(call, |ledger| ledger.run(command, step)),
                        None => self.run(command, step),
                    };
                    outcome.replies.push(reply);
                }
            }
            Body::Begin { .. } | Body::Commands { .. } => {}
        }
        outcome
    }

    fn found(&mut self, founding: Founding, step: &mut Step) {
        self.cluster.id = founding.cluster;
        self.cluster.feature_level = FEATURE_LEVEL;
        self.cluster.audit.span = founding.audit_span;
        self.take_first_keys(*founding.keys);
        self.record(step, "found", &hex::encode(founding.cluster.0), String::new());
        for (node, name) in founding.controllers {
            self.add_founder(step, node, &name);
        }
    }

    fn run(&mut self, command: Command, step: &mut Step) -> Result<Reply, Error> {
        let (subject, result) = match command {
            Command::Trust(command) => ("peers", self.run_trust(command, step)),
            Command::Node(command) => ("node", self.run_node(command, step).map(|()| Reply::Done)),
            Command::Workload(command) => ("workload", self.run_workload(command, step)),
            Command::Instance(command) => ("instance", self.run_instance(command, step)),
            Command::Seat(command) => ("controllers", self.run_seat(command, step).map(|()| Reply::Done)),
            Command::Recovery(command) => {
                ("recovery", self.run_recovery(command, step).map(|()| Reply::Done))
            }
            Command::Admission(command) => ("admission", self.run_admission(command, step)),
            Command::Ingress(command) => ("ingress", self.designate(step, command).map(Reply::Ingress)),
            Command::Secret(command) => ("secret", self.run_secret(command, step)),
            Command::Volume(command) => ("volume", self.run_volume(command, step).map(|()| Reply::Done)),
            Command::Retire(command) => ("retire", self.run_retire(command, step).map(|()| Reply::Done)),
            Command::Cutover(name, command) => {
                ("cutover", self.run_cutover(&name, command, step).map(|()| Reply::Done))
            }
            Command::Job(command) => return self.run_job(command, step),
            Command::Blob(command) => return self.run_blob(command, step),
            Command::RevokeCode(what) => ("package", self.revoke_code(step, what).map(|()| Reply::Done)),
            Command::Audit(command) => ("audit", self.run_audit(command, step).map(|()| Reply::Done)),
        };
        result.inspect_err(|error| self.record(step, "refuse", subject, format!("{}: {error}", error.code())))
    }
}

impl ClusterRow {
    fn unfounded() -> Self {
        Self {
            id: ClusterId::default(),
            feature_level: 0,
            version: Version::default(),
            leadership: Leadership::default(),
            timing: Timing::DEFAULT,
            keep: BTreeSet::new(),
            last_fence: Fence::default(),
            next_ordinal: 0,
            next_serial: 0,
            volumes_made: 0,
            audit: audit::Head::default(),
            membership: Membership::default(),
            changing: None,
            signers: BTreeSet::new(),
            peer_files: BTreeMap::new(),
            recovering: None,
            vault: Vault::EMPTY,
            door: JoinSettings::default(),
            ingress: Ingress::default(),
            queue: Queue::NEW,
        }
    }
}
