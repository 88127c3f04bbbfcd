//! Instances: which replica is on which host, and the room that it holds there.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Change, Goal, InstanceCommand, Ledger, Step};
use crate::api::Reply;
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::limits;
use crate::model::{Assignment, Fence, Outcome, Reservation, Slice, Template, Usage, Version};

const FIRST: Fence = Fence::new(0);
const LAST: Fence = Fence::new(u64::MAX);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InstanceRow {
    pub workload: Name,
    pub replica: u32,
    pub revision: u32,
    pub node: NodeId,
    /// Present if it is exclusive. Fixed here, so that a later setting cannot shorten the leader's wait.
    pub lease: Option<Duration>,
    pub phase: Phase,
    pub gpus: Vec<Slice>,
    /// Where `rebalance` wants its successor.
    pub move_to: Option<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Active,
    /// No longer wanted, as of `since`. It holds its room until its host says that it is gone.
    Stopping {
        since: Version,
        cause: Cause,
    },
    Ended {
        outcome: Outcome,
        cause: Option<Cause>,
    },
}

/// Why the leader stops an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Stopped,
    Unloaded,
    Unwanted,
    Surplus,
    Outdated,
    Drained,
    Lost,
    Failing,
    Preempted,
    Rebalanced,
    Separated,
    Revoked,
    Displaced,
    Handoff,
    Recalled,
}

impl InstanceRow {
    pub(super) fn new(workload: Name, replica: u32, revision: u32, node: NodeId, gpus: Vec<Slice>) -> Self {
        Self { workload, replica, revision, node, lease: None, phase: Phase::Active, gpus, move_to: None }
    }

    fn reservation<'a>(&'a self, template: &'a Template) -> Reservation<'a> {
        Reservation { workload: &self.workload, template, gpus: &self.gpus }
    }

    pub(crate) fn was_refused(&self) -> bool {
        matches!(self.phase, Phase::Ended { outcome: Outcome::Refused(_), .. })
    }

    pub fn is_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended { .. })
    }
}

#[derive(Debug, Default)]
pub(super) struct Index {
    by_replica: BTreeSet<(Name, u32, Fence)>,
    by_node: BTreeSet<(NodeId, Fence)>,
    /// Of claims too.
    pub usage: BTreeMap<NodeId, Usage>,
    /// The instances that have not ended, by workload and revision.
    by_revision: BTreeSet<(Name, u32, Fence)>,
}

impl Index {
    pub fn uses(&self, workload: &Name, revision: u32) -> bool {
        self.by_revision
            .range((workload.clone(), revision, FIRST)..=(workload.clone(), revision, LAST))
            .next()
            .is_some()
    }

    fn add(&mut self, fence: Fence, row: &InstanceRow, template: Option<&Template>) {
        self.by_replica.insert((row.workload.clone(), row.replica, fence));
        self.by_node.insert((row.node, fence));
        if let Some(template) = template {
            self.usage.entry(row.node).or_default().add(row.reservation(template));
            self.by_revision.insert((row.workload.clone(), row.revision, fence));
        }
    }
}

impl Ledger {
    pub(super) fn run_instance(&mut self, command: InstanceCommand, step: &mut Step) -> Result<Reply, Error> {
        match command {
            InstanceCommand::Place { fence, workload, replica, revision, node, gpus } => {
                self.place(step, fence, InstanceRow::new(workload, replica, revision, node, gpus))?
            }
            InstanceCommand::Stop { fence, cause } => self.retract(step, fence, cause, cause),
            InstanceCommand::End { fence, outcome } => self.end_instance(step, fence, outcome),
            InstanceCommand::Preempt { fence, by } => {
                self.preempt(step, fence, &by, self.loaded(&by)?.spec.priority)?
            }
            InstanceCommand::Move(moves) => return Ok(Reply::Moves(self.mark_moves(step, &moves))),
            InstanceCommand::Stay(fence) => self.cancel_move(step, fence),
        }
        Ok(Reply::Done)
    }

    fn place(&mut self, step: &mut Step, fence: Fence, mut row: InstanceRow) -> Result<(), Error> {
        let (workload, node) = (self.loaded(&row.workload)?, self.known(row.node)?);
        let template = workload.template().clone();
        let refuse = |why: &str| {
            Err(ErrorCode::Conflict
                .with(format!("cannot place {}/{} on {}: {why}", row.workload, row.replica, node.name)))
        };
        if workload.goal != Goal::Running
            || workload.revision != row.revision
            || fence <= self.cluster.last_fence
        {
            return refuse("the decision is out of date");
        }
        let Some(facts) = node.facts.as_ref().filter(|_| node.admits(template.min_tier())) else {
            return refuse("its tier or status does not allow it");
        };
        self.check_package(&template)?;
        let withheld = self.secret_withheld(&row.workload, &template, row.node);
        if let Some(why) = withheld.or_else(|| self.volume_refusal(&row.workload, &template, row.node)) {
            return refuse(&why);
        }
        if let Some(shortfall) = self.usage(row.node).shortfall_of(facts, row.reservation(&template)) {
            return refuse(&format!("it is {shortfall}"));
        }
        if self
            .replica(&row.workload, row.replica)
            .any(|(_, other)| other.lease.is_some() && !other.is_ended())
        {
            return refuse("an exclusive instance may still be running");
        }
        let detail = format!("fence {fence}, revision {}, on {} ({})", row.revision, node.name, row.node);
        row.lease = template.exclusive.then(|| template.lease.unwrap_or(self.cluster.timing.lease));
        (row.workload, self.cluster.last_fence) = (workload.spec.name.clone(), fence);
        for volume in &template.volumes {
            if !self.volumes.contains_key(volume) {
                self.create_volume(step, volume, row.node, None);
            }
        }
        self.add_instance(step, fence, row, "place", detail);
        Ok(())
    }

    pub(super) fn add_instance(
        &mut self,
        step: &mut Step,
        fence: Fence,
        row: InstanceRow,
        action: &str,
        detail: String,
    ) {
        let template = self.template_of(&row).clone();
        self.index.add(fence, &row, Some(&template));
        self.expose(row.node, &template);
        self.instances.insert(fence, Box::new(row));
        self.changed_instance(step, fence, action, detail);
    }

    pub(super) fn retract(&mut self, step: &mut Step, fence: Fence, cause: Cause, why: impl fmt::Display) {
        let since = self.cluster.version;
        if let Some(row) = self.instances.get_mut(&fence).filter(|row| row.phase == Phase::Active) {
            row.phase = Phase::Stopping { since, cause };
            self.changed_instance(step, fence, "retract", format!("fence {fence}: {why}"));
        }
    }

    pub(super) fn stop_instances(&mut self, step: &mut Step, workload: &Name, cause: Cause) {
        for fence in self.instances_of(workload).map(|(fence, _)| fence).collect::<Vec<_>>() {
            self.retract(step, fence, cause, cause);
        }
    }

    pub(super) fn end_instance(&mut self, step: &mut Step, fence: Fence, outcome: Outcome) {
        let Some(row) = self.instances.get_mut(&fence).filter(|row| !row.is_ended()) else { return };
        let action = if matches!(outcome, Outcome::Refused(_)) { "refuse" } else { "end" };
        let detail = format!("fence {fence}: {outcome}");
        let cause = if let Phase::Stopping { cause, .. } = row.phase { Some(cause) } else { None };
        row.phase = Phase::Ended { outcome, cause };
        let (name, replica, revision, node) = (row.workload.clone(), row.replica, row.revision, row.node);
        let workload = &self.workloads[&name];
        self.index
            .usage
            .get_mut(&node)
            .expect("it held room")
            .remove(row.reservation(&workload.templates[&revision]));
        self.index.by_revision.remove(&(name.clone(), revision, fence));

        let kept = if workload.goal == Goal::Unloaded { 0 } else { limits::HISTORY_PER_REPLICA };
        let volumes = workload.templates[&revision].volumes.clone();
        self.changed_instance(step, fence, action, detail);
        for volume in &volumes {
            step.outcome.changes.push(Change::Volumes(node));
            self.wake_users(step, volume);
        }

        // Only the latest refusal is kept, so that asking again and again cannot push out what ran.
        let ended = self.replica(&name, replica).rev().filter(|(_, row)| row.is_ended()).enumerate();
        let (repeats, history): (Vec<_>, Vec<_>) =
            ended.partition(|(age, (_, row))| *age > 0 && row.was_refused());
        let old = repeats.iter().chain(history.iter().skip(kept)).map(|(_, (fence, _))| *fence);
        for fence in old.collect::<Vec<_>>() {
            self.drop_instance(step, fence);
        }
        self.tidy_workload(step, &name);
    }

    pub(super) fn drop_history(&mut self, step: &mut Step, workload: &Name) {
        let ended = self.instances_of(workload).filter(|(_, row)| row.is_ended());
        for fence in ended.map(|(fence, _)| fence).collect::<Vec<_>>() {
            self.drop_instance(step, fence);
        }
    }

    fn drop_instance(&mut self, step: &mut Step, fence: Fence) {
        let InstanceRow { workload, replica, node, .. } =
            *self.instances.remove(&fence).expect("it is indexed");
        self.index.by_replica.remove(&(workload.clone(), replica, fence));
        self.index.by_node.remove(&(node, fence));
        step.outcome.changes.push(Change::Instance { fence, node, workload, replica });
    }

    pub(super) fn changed_instance(&mut self, step: &mut Step, fence: Fence, action: &str, detail: String) {
        let row = &self.instances[&fence];
        let (workload, replica, node) = (row.workload.clone(), row.replica, row.node);
        self.record(step, action, &format!("{workload}/{replica}"), detail);
        step.outcome.changes.push(Change::Instance { fence, node, workload, replica });
    }

    pub(super) fn index_instance(&mut self, fence: Fence) -> Result<(), Error> {
        let row = &self.instances[&fence];
        let template =
            self.workloads.get(&row.workload).map(|workload| workload.templates.get(&row.revision));
        if !self.nodes.contains_key(&row.node) || template.is_none_or(|t| t.is_none() && !row.is_ended()) {
            return Err(
                ErrorCode::Damaged.with(format!("instance {fence} has lost its workload or its node"))
            );
        }
        self.index.add(fence, row, template.flatten().filter(|_| !row.is_ended()).map(Arc::as_ref));
        Ok(())
    }

    /// One replica's instances, oldest first.
    pub(crate) fn replica(
        &self,
        workload: &Name,
        replica: u32,
    ) -> impl DoubleEndedIterator<Item = (Fence, &InstanceRow)> {
        let range = (workload.clone(), replica, FIRST)..=(workload.clone(), replica, LAST);
        self.index.by_replica.range(range).map(|(_, _, fence)| (*fence, &*self.instances[fence]))
    }

    /// The hosts that the replica has run on, latest first. Each still has the workload's cache.
    pub(crate) fn caches(&self, workload: &Name, replica: u32) -> Vec<NodeId> {
        self.replica(workload, replica)
            .rev()
            .filter(|(_, row)| !row.was_refused())
            .map(|(_, row)| row.node)
            .collect()
    }

    /// A workload's instances, by replica.
    pub(crate) fn instances_of(&self, workload: &Name) -> impl Iterator<Item = (Fence, &InstanceRow)> {
        let range = (workload.clone(), 0, FIRST)..=(workload.clone(), u32::MAX, LAST);
        self.index.by_replica.range(range).map(|(_, _, fence)| (*fence, &*self.instances[fence]))
    }

    pub(crate) fn instances_on(&self, node: NodeId) -> impl Iterator<Item = (Fence, &InstanceRow)> {
        self.index
            .by_node
            .range((node, FIRST)..=(node, LAST))
            .map(|(_, fence)| (*fence, &*self.instances[fence]))
    }

    pub(crate) fn usage(&self, node: NodeId) -> &Usage {
        static NONE: Usage = Usage::NONE;
        self.index.usage.get(&node).unwrap_or(&NONE)
    }

    /// The template of an instance that has not ended.
    pub(crate) fn template_of(&self, row: &InstanceRow) -> &Arc<Template> {
        &self.workloads[&row.workload].templates[&row.revision]
    }

    /// What an instance that has not ended holds.
    pub(crate) fn reservation_of<'a>(&'a self, row: &'a InstanceRow) -> Reservation<'a> {
        row.reservation(self.template_of(row))
    }

    pub(crate) fn assignment(&self, fence: Fence, row: &InstanceRow) -> Assignment {
        let template = self.template_of(row).clone();
        Assignment {
            fence,
            workload: row.workload.clone(),
            replica: row.replica,
            template,
            lease: row.lease,
            gpus: row.gpus.clone(),
            attempt: None,
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stopped => "the workload was stopped",
            Self::Unloaded => "the workload was unloaded",
            Self::Unwanted => "the replica is no longer wanted",
            Self::Surplus => "another instance serves the replica",
            Self::Outdated => "replaced by an update",
            Self::Drained => "its host is draining",
            Self::Lost => "its host fell silent",
            Self::Failing => "it kept failing on its host",
            Self::Preempted => "preempted by work of a higher priority",
            Self::Rebalanced => "moved by a rebalance",
            Self::Revoked => "its host's key was revoked",
            Self::Displaced => "its host came back after a reboot, or as a copy",
            Self::Recalled => "its package, or a signer of it, was revoked",
            Self::Handoff => "its volume is moving, or is quarantined",
            Self::Separated => "a workload that it must be together with has moved",
        })
    }
}
