//! Taking a host out of the cluster for good. Nothing that a node or a peer list says reaches these records.
//!
//! A `withdrawn` host is drained, and its key is revoked on its signed word that it has nothing left. A `lost`
//! one's is revoked at once. Either is then `retiring` until the leader finds that its fence has run out.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Change, Hold, Ledger, NodeKind, RetireCommand, Step};
use crate::api::{Disposition, RetirementInfo, RetirementState};
use crate::base::{ClusterId, Error, ErrorCode, Name, NodeId, Signed};
use crate::model::{Fence, Parting, SecretName};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Retirement {
    cluster: ClusterId,
    /// The name that it had.
    pub name: Name,
    /// Who gave it its present disposition, and when.
    actor: String,
    pub time_ms: u64,
    pub lost: bool,
    generation: u64,
    /// The instances that it had when this began.
    pub owed: Vec<Fence>,
    receipt: Option<Signed<Parting>>,
    abandoned: Vec<Fence>,
    /// The hosts that were lending it a volume.
    pub lenders: BTreeSet<NodeId>,
    quarantined: Vec<Name>,
    retired_ms: Option<u64>,
}

impl Ledger {
    pub(super) fn run_retire(&mut self, command: RetireCommand, step: &mut Step) -> Result<(), Error> {
        match command {
            RetireCommand::Begin { node, lost, if_generation, deadline } => {
                self.may_retire(node, lost, if_generation)?;
                self.begin_retirement(step, node, lost, deadline)
            }
            RetireCommand::Release { node, receipt } if self.may_release(node, &receipt) => {
                self.retirements.get_mut(&node).expect("it is retiring").receipt = Some(receipt);
                self.revoke(step, node)
            }
            RetireCommand::Finish(node)
                if self.retiring.contains(&node)
                    && self.is_revoked(node)
                    && self.usage(node).instances == 0 =>
            {
                self.retiring.remove(&node);
                let record = self.retirements.get_mut(&node).expect("it is retiring");
                (record.retired_ms, record.generation) = (Some(step.time_ms), record.generation + 1);
                self.node_mut(step, node).retirement = Some(RetirementState::Retired);
                self.record(step, "retire", &node.to_string(), "retired".into());
                Ok(())
            }
            RetireCommand::Release { .. } | RetireCommand::Finish(_) => Ok(()),
            RetireCommand::Forget(node) => self.forget_retirement(step, node),
        }
    }

    pub(crate) fn may_retire(
        &self,
        node: NodeId,
        lost: bool,
        if_generation: Option<u64>,
    ) -> Result<(), Error> {
        let (row, record) = (self.known(node)?, self.retirements.get(&node));
        let (name, generation) =
            (record.map_or(&row.name, |record| &record.name), record.map_or(0, |record| record.generation));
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

    /// For anything that would put the host back to use.
    pub(super) fn check_not_retiring(&self, node: NodeId) -> Result<(), Error> {
        let Some((row, state)) = self.nodes.get(&node).and_then(|row| Some((row, row.retirement?))) else {
            return Ok(());
        };
        Err(ErrorCode::NodeAlreadyRetired.with(format!("{} is {state}, which cannot be undone", row.name)))
    }

    fn begin_retirement(
        &mut self,
        step: &mut Step,
        node: NodeId,
        lost: bool,
        deadline: Duration,
    ) -> Result<(), Error> {
        let before = self.retirements.remove(&node).unwrap_or_else(|| Retirement {
            cluster: self.cluster.id,
            name: self.name_of(node),
            actor: String::new(),
            time_ms: 0,
            lost,
            generation: 0,
            owed: self.unended_on(node).into_iter().map(|(fence, _)| fence).collect(),
            receipt: None,
            abandoned: Vec::new(),
            lenders: self
                .volumes_on(node)
                .filter(|(_, row)| row.target() == Some(node))
                .map(|(_, row)| row.home)
                .collect(),
            quarantined: Vec::new(),
            retired_ms: None,
        });
        let (actor, time_ms, generation) = (step.actor.to_owned(), step.time_ms, before.generation + 1);
        self.retirements.insert(node, Retirement { actor, time_ms, lost, generation, ..before });
        self.retiring.insert(node);
        self.node_mut(step, node).retirement = Some(RetirementState::Retiring);
        self.record(
            step,
            "retire",
            &node.to_string(),
            format!("retiring, as {}", if lost { "lost" } else { "withdrawn" }),
        );
        if lost {
            return self.revoke(step, node);
        }
        self.node_mut(step, node).hold = Some(Hold::Draining { deadline });
        self.call_off_moves_to(step, node);
        step.outcome.changes.push(Change::Volumes(node));
        Ok(())
    }

    pub(crate) fn may_release(&self, node: NodeId, receipt: &Signed<Parting>) -> bool {
        let cleared = !self.is_revoked(node)
            && self.usage(node).instances == 0
            && self.volumes_on(node).next().is_none();
        let covers = |record: &Retirement| {
            receipt.open(node, self.cluster.id).is_some_and(|parting| parting.removed == record.owed)
        };
        cleared && self.retirements.get(&node).is_some_and(covers)
    }

    /// The key stays revoked in the node's row.
    fn forget_retirement(&mut self, step: &mut Step, node: NodeId) -> Result<(), Error> {
        let row = self.known(node)?;
        if row.retirement != Some(RetirementState::Retired) {
            return Err(ErrorCode::Conflict.with(format!("{} is not retired", row.name)));
        }
        if self.retirements.remove(&node).is_some() {
            for name in self.secrets_seen(node).cloned().collect::<Vec<_>>() {
                self.exposures.remove(&(node, name));
            }
            self.record(step, "retire", &node.to_string(), "its record is deleted".into());
            step.outcome.changes.push(Change::Node(node));
        }
        Ok(())
    }

    /// Its key is about to be revoked. Without its receipt it is lost, even if that comes of a plain `Revoke`.
    pub(super) fn note_revocation(&mut self, step: &Step, node: NodeId) {
        let abandoned = self.unended_on(node).into_iter().map(|(fence, _)| fence).collect();
        let Some(record) = self.retirements.get_mut(&node).filter(|record| record.receipt.is_none()) else {
            return;
        };
        record.abandoned = abandoned;
        if !std::mem::replace(&mut record.lost, true) {
            (record.actor, record.time_ms) = (step.actor.to_owned(), step.time_ms);
            record.generation += 1;
        }
    }

    pub(super) fn note_quarantine(&mut self, node: NodeId, volume: &Name) {
        self.retirements
            .get_mut(&node)
            .into_iter()
            .for_each(|record| record.quarantined.push(volume.clone()));
    }

    /// A former controller could open all that there were.
    fn secrets_seen(&self, node: NodeId) -> impl Iterator<Item = &SecretName> {
        let all = self.cluster.signers.contains(&node);
        self.secrets.keys().filter(move |name| all || self.exposures.contains_key(&(node, (*name).clone())))
    }

    /// Whether other hosts may ever have been told to let it in.
    pub(crate) fn may_have_had_access(&self, node: NodeId) -> bool {
        self.nodes[&node].has_called
            || self.cluster.ingress.designation > 0
            || self.cluster.signers.contains(&node)
    }

    /// The secrets only if `full`, since that takes a look at each.
    pub(crate) fn retirement_info(&self, node: NodeId, full: bool) -> Option<RetirementInfo> {
        let record = self.retirements.get(&node)?;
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
            secrets: full.then(|| self.secrets_seen(node).map(SecretName::to_string).collect()),
        })
    }
}

impl Retirement {
    pub(super) fn is_over(&self) -> bool {
        self.retired_ms.is_some()
    }
}
