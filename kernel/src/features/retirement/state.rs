//! Taking a host out of the cluster for good. Nothing that a node or a peer list says reaches these records.
//!
//! A `withdrawn` host is drained, and its key is revoked on its signed word that it has nothing left. A `lost`
//! one's is revoked at once. Either is then `retiring` until the leader finds that its fence has run out.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::api::{Disposition, RetirementInfo, RetirementState};
use crate::base::{ClusterId, Error, ErrorCode, Name, NodeId, Signed};
use crate::cluster::{Change, Detail, NodeKind, Nodes, Reservations, Step};
use crate::features::volumes::VolumeView;
use crate::features::workloads::Instances;
use crate::format::TableId;
use crate::io::{Rows, Table};
use crate::model::{Fence, Parting};

#[derive(Debug)]
pub struct Retirements {
    rows: Table<NodeId, Retirement>,
    /// Those that are not over.
    retiring: BTreeSet<NodeId>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Retirement {
    #[n(0)]
    cluster: ClusterId,
    /// The name that it had.
    #[n(1)]
    pub name: Name,
    /// Who gave it its present disposition, and when.
    #[n(2)]
    actor: String,
    #[n(3)]
    pub time_ms: u64,
    #[n(4)]
    pub lost: bool,
    #[n(5)]
    generation: u64,
    /// The instances that it had when this began.
    #[n(6)]
    pub owed: Vec<Fence>,
    #[n(7)]
    receipt: Option<Signed<Parting>>,
    #[n(8)]
    abandoned: Vec<Fence>,
    /// The hosts that were lending it a volume.
    #[n(9)]
    pub lenders: BTreeSet<NodeId>,
    #[n(10)]
    quarantined: Vec<Name>,
    #[n(11)]
    retired_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum RetireCommand {
    /// For a `lost` one, the leader has found that its reports have ceased.
    #[n(0)]
    Begin {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        lost: bool,
        #[n(2)]
        if_generation: Option<u64>,
        #[n(3)]
        deadline: Duration,
    },
    #[n(1)]
    Release {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        receipt: Signed<Parting>,
    },
    /// Its leases have run out, and the other hosts have withdrawn its access.
    #[n(2)]
    Finish(#[n(0)] NodeId),
    #[n(3)]
    Forget(#[n(0)] NodeId),
}

impl Retirements {
    pub(crate) fn new() -> Self {
        Self { rows: Table::new(TableId::Retirements), retiring: BTreeSet::new() }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 1] {
        [&mut self.rows]
    }

    /// Its row has been loaded.
    pub(crate) fn index(&mut self, node: NodeId) {
        if !self.rows[&node].is_over() {
            self.retiring.insert(node);
        }
    }

    /// Those that are not over.
    pub(crate) fn retiring(&self) -> &BTreeSet<NodeId> {
        &self.retiring
    }

    pub(crate) fn may_retire(
        &self,
        nodes: &Nodes,
        node: NodeId,
        lost: bool,
        if_generation: Option<u64>,
    ) -> Result<(), Error> {
        let row = nodes.known(node)?;
        let record = self.rows.get(&node);
        let name = record.map_or(&row.name, |record| &record.name);
        let generation = record.map_or(0, |record| record.generation);
        let escalates = lost && record.is_some_and(|record| !record.lost && !record.is_over());
        let why = match (row.kind, row.retirement) {
            _ if let Some(seen) = if_generation.filter(|seen| *seen != generation) => {
                format!("the retirement of {name} is at generation {generation}, not {seen}")
            }
            (_, Some(state)) if !escalates => {
                return Err(ErrorCode::NodeAlreadyRetired.with(format!("{name} is {state} already")));
            }
            (NodeKind::Controller, _) => {
                format!("{name} is a controller; run `moorline controllers remove {name}` first")
            }
            (NodeKind::Seed { .. }, _) => {
                format!("{name} is a Seed, whose key is its controller's; demote it instead")
            }
            _ if row.revoked && !lost => {
                format!("{name} is revoked, and so cannot take part; retire it with --lost")
            }
            _ => return Ok(()),
        };
        Err(ErrorCode::Conflict.with(why))
    }

    /// Begins one, or escalates it to `lost`.
    pub(crate) fn begin(&mut self, step: &mut Step, view: VolumeView, node: NodeId, lost: bool) {
        let before = self.rows.remove(&node).unwrap_or_else(|| Retirement {
            cluster: view.cluster.id,
            name: view.nodes.name_of(node),
            actor: String::new(),
            time_ms: 0,
            lost,
            generation: 0,
            owed: view.instances.unended_on(node).into_iter().map(|(fence, _)| fence).collect(),
            receipt: None,
            abandoned: Vec::new(),
            lenders: view
                .volumes
                .on(node)
                .filter(|(_, row)| row.target() == Some(node))
                .map(|(_, row)| row.home)
                .collect(),
            quarantined: Vec::new(),
            retired_ms: None,
        });
        let generation = before.generation + 1;
        self.rows.insert(
            node,
            Retirement { actor: step.actor.clone(), time_ms: step.time_ms, lost, generation, ..before },
        );
        self.retiring.insert(node);
        step.record("retire", &node.to_string(), Detail::Retiring { lost });
    }

    pub(crate) fn may_release(
        &self,
        view: VolumeView,
        reservations: &Reservations,
        node: NodeId,
        receipt: &Signed<Parting>,
    ) -> bool {
        let cleared = !view.nodes.is_revoked(node)
            && reservations.of(node).instances == 0
            && view.volumes.on(node).next().is_none();
        let covers = |record: &Retirement| {
            receipt.open(node, view.cluster.id).is_some_and(|parting| parting.removed == record.owed)
        };
        cleared && self.rows.get(&node).is_some_and(covers)
    }

    pub(crate) fn release(&mut self, node: NodeId, receipt: Signed<Parting>) {
        self.rows.get_mut(&node).expect("it is retiring").receipt = Some(receipt);
    }

    pub(crate) fn finish(&mut self, step: &mut Step, node: NodeId) {
        self.retiring.remove(&node);
        let record = self.rows.get_mut(&node).expect("it is retiring");
        record.retired_ms = Some(step.time_ms);
        record.generation += 1;
        step.record("retire", &node.to_string(), Detail::Retired);
    }

    /// Says whether there was a record. The key stays revoked in the node's row.
    pub(crate) fn forget(&mut self, step: &mut Step, nodes: &Nodes, node: NodeId) -> Result<bool, Error> {
        let row = nodes.known(node)?;
        if row.retirement != Some(RetirementState::Retired) {
            return Err(ErrorCode::Conflict.with(format!("{} is not retired", row.name)));
        }
        let found = self.rows.remove(&node).is_some();
        if found {
            step.record("retire", &node.to_string(), Detail::RetirementForgotten);
            step.changes.push(Change::Node(node));
        }
        Ok(found)
    }

    /// Its key is about to be revoked. Without its receipt it is lost, even if that comes of a plain `Revoke`.
    pub(crate) fn note_revocation(&mut self, step: &Step, instances: &Instances, node: NodeId) {
        let abandoned = instances.unended_on(node).into_iter().map(|(fence, _)| fence).collect();
        let Some(record) = self.rows.get_mut(&node).filter(|record| record.receipt.is_none()) else {
            return;
        };
        record.abandoned = abandoned;
        if !std::mem::replace(&mut record.lost, true) {
            record.actor = step.actor.clone();
            record.time_ms = step.time_ms;
            record.generation += 1;
        }
    }

    pub(crate) fn note_quarantine(&mut self, node: NodeId, volume: &Name) {
        if let Some(record) = self.rows.get_mut(&node) {
            record.quarantined.push(volume.clone());
        }
    }

    /// Without the secrets that the host may have seen.
    pub(crate) fn info(&self, node: NodeId) -> Option<RetirementInfo> {
        let record = self.rows.get(&node)?;
        Some(RetirementInfo {
            cluster: hex::encode(record.cluster.0),
            name: record.name.to_string(),
            actor: record.actor.clone(),
            time_ms: record.time_ms,
            disposition: if record.lost { Disposition::Lost } else { Disposition::Withdrawn },
            state: if record.is_over() { RetirementState::Retired } else { RetirementState::Retiring },
            generation: record.generation,
            retired_ms: record.retired_ms,
            confirmed: record.owed.iter().copied().filter(|_| record.receipt.is_some()).collect(),
            abandoned: record.abandoned.clone(),
            quarantined: record.quarantined.iter().map(Name::to_string).collect(),
            secrets: None,
        })
    }
}

impl Deref for Retirements {
    type Target = BTreeMap<NodeId, Retirement>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

impl Retirement {
    pub(crate) fn is_over(&self) -> bool {
        self.retired_ms.is_some()
    }
}
