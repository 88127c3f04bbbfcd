//! The cluster's durable state: a deterministic state machine over the log.
//!
//! Applying a command reads nothing but the command and the ledger. It checks again whatever the
//! leader checked, and a refusal changes nothing but the audit chain.

mod audit;
mod command;
mod instances;
mod nodes;
mod receipts;
mod recovery;
mod seats;
mod table;
mod trust;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use audit::{AuditRow, Checkpoint};
pub use command::{
    Adoptee, Asker, AuditCommand, Body, CallKey, Caller, Command, Entry, Founding, InstanceCommand,
    NodeCommand, RecoveryCommand, SeatCommand, TrustCommand, WorkloadCommand,
};
pub use instances::{Cause, InstanceRow, Phase};
pub use nodes::{Hold, NodeKind, NodeRow};
pub use seats::SeatChange;
pub use table::Table;
pub use workloads::{Goal, WorkloadRow};

use crate::api::{Event, Reply};
use crate::base::codec::{self, Kind};
use crate::base::{Addr, ClusterId, Error, ErrorCode, Name, NodeId};
use crate::journal::{self, Journal, Space};
use crate::model::{Endorsed, Fence, PeerEntry, Roster, Selector, Timing, Version};
use crate::port::Records;

/// The highest feature level whose entries this build can apply.
const FEATURE_LEVEL: u32 = 1;

#[derive(Debug)]
pub struct Ledger {
    pub cluster: ClusterRow,
    pub nodes: Table<NodeId, NodeRow>,
    pub peers: Table<Selector, PeerEntry>,
    pub bindings: Table<Addr, NodeId>,
    pub workloads: Table<Name, WorkloadRow>,
    pub instances: Table<Fence, InstanceRow>,
    pub audit: Table<u64, AuditRow>,
    checkpoints: Table<u64, Checkpoint>,
    pub(crate) rosters: Table<Version, Endorsed>,
    /// By the `boot` of a [`CallKey`].
    receipts: Table<u64, receipts::Receipts>,
    // The rest is derived from the rows.
    names: BTreeMap<Name, NodeId>,
    /// The entries that resolve to each key.
    resolved: BTreeMap<NodeId, BTreeSet<Selector>>,
    index: instances::Index,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterRow {
    pub id: ClusterId,
    /// 0 until the cluster is founded.
    pub feature_level: u32,
    /// The last entry applied.
    pub version: Version,
    pub reign: Reign,
    pub timing: Timing,
    /// The addresses that the last sync was told to leave alone.
    pub keep: BTreeSet<Addr>,
    pub last_fence: Fence,
    pub next_ordinal: u32,
    pub audit: audit::Head,
    pub roster: Roster,
    pub changing: Option<SeatChange>,
    /// Every node that has been a controller, and so may have signed a checkpoint.
    signers: BTreeSet<NodeId>,
    /// A digest of the list that was last applied from each controller's watched file.
    peer_files: BTreeMap<NodeId, [u8; 32]>,
    /// Leases from before a recovery may still be running. This is the longest that is known of.
    pub recovering: Option<Duration>,
}

/// One leader's unbroken time in charge, from its `Begin` entry to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reign {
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
    pub fn load(records: &Records) -> Result<Self, Error> {
        let stored = journal::read::<(), ClusterRow>(records, Space::Cluster).next().transpose()?;
        let mut ledger = Self {
            cluster: stored.map_or_else(ClusterRow::unfounded, |((), row)| row),
            nodes: Table::load(records, Space::Nodes)?,
            peers: Table::load(records, Space::Peers)?,
            bindings: Table::load(records, Space::Bindings)?,
            workloads: Table::load(records, Space::Workloads)?,
            instances: Table::load(records, Space::Instances)?,
            audit: Table::load(records, Space::Audit)?,
            checkpoints: Table::load(records, Space::Checkpoints)?,
            rosters: Table::load(records, Space::Rosters)?,
            receipts: Table::load(records, Space::Receipts)?,
            names: BTreeMap::new(),
            resolved: BTreeMap::new(),
            index: instances::Index::default(),
        };
        if ledger.cluster.feature_level > FEATURE_LEVEL {
            return Err(ErrorCode::Incompatible.with("the ledger uses features of a newer Moorline"));
        }
        ledger.names = ledger.nodes.iter().map(|(id, node)| (node.name.clone(), *id)).collect();
        ledger.index_peers();
        ledger.index_instances()?;
        Ok(ledger)
    }

    /// Writes the changed rows, together with the version that they are true at.
    pub(crate) fn flush(&mut self, journal: &mut Journal) {
        journal.write(Space::Cluster, &(), Some(&self.cluster));
        self.nodes.flush(journal);
        self.peers.flush(journal);
        self.bindings.flush(journal);
        self.workloads.flush(journal);
        self.instances.flush(journal);
        self.audit.flush(journal);
        self.checkpoints.flush(journal);
        self.rosters.flush(journal);
        self.receipts.flush(journal);
    }

    /// Every row, as the store holds it. This is the snapshot, and what a backup carries.
    pub fn export(&self) -> Records {
        let mut records =
            Records::from([(Space::Cluster.key(&()), codec::encode(Kind::Record, &self.cluster))]);
        self.nodes.export(&mut records);
        self.peers.export(&mut records);
        self.bindings.export(&mut records);
        self.workloads.export(&mut records);
        self.instances.export(&mut records);
        self.audit.export(&mut records);
        self.checkpoints.export(&mut records);
        self.rosters.export(&mut records);
        self.receipts.export(&mut records);
        records
    }

    /// Deletes every row from the store.
    pub(crate) fn erase(mut self, journal: &mut Journal) {
        self.flush(journal);
        for key in self.export().into_keys() {
            journal.write_encoded(key, None);
        }
    }

    pub fn is_founded(&self) -> bool {
        self.cluster.feature_level > 0
    }

    pub(crate) fn apply(&mut self, index: u64, entry: Entry) -> Outcome {
        let mut outcome = Outcome::default();
        self.cluster.version.index = index;
        let current = entry.reign == self.cluster.reign.number;
        match entry.body {
            Body::Begin { after, founding } if after == self.cluster.reign.began && !current => {
                self.cluster.reign = Reign { number: entry.reign, began: self.cluster.version, seq: 0 };
                if !self.is_founded() {
                    self.found(
                        founding,
                        &mut Step { actor: "leader", time_ms: entry.time_ms, outcome: &mut outcome },
                    );
                }
            }
            Body::Commands { seq, commands } if current && seq == self.cluster.reign.seq + 1 => {
                self.cluster.reign.seq = seq;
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
            Command::Instance(command) => {
                ("instance", self.run_instance(command, step).map(|()| Reply::Done))
            }
            Command::Seat(command) => ("controllers", self.run_seat(command, step).map(|()| Reply::Done)),
            Command::Recovery(command) => {
                ("recovery", self.run_recovery(command, step).map(|()| Reply::Done))
            }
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
            reign: Reign::default(),
            timing: Timing::DEFAULT,
            keep: BTreeSet::new(),
            last_fence: Fence::default(),
            next_ordinal: 0,
            audit: audit::Head::default(),
            roster: Roster::default(),
            changing: None,
            signers: BTreeSet::new(),
            peer_files: BTreeMap::new(),
            recovering: None,
        }
    }
}
