//! Instances: which replica is on which host, and the room that it holds there.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::api::Move;
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::cluster::{Change, Detail, Nodes, Step};
use crate::format::TableId;
use crate::io::{Rows, Table};
use crate::model::{Cause, Exit, Fence, Outcome, Reservation, Slice, Template, Version};

const FIRST: Fence = Fence::new(0);

const LAST: Fence = Fence::new(u64::MAX);

#[derive(Debug)]
pub struct Instances {
    rows: Table<Fence, Box<InstanceRow>>,
    by_replica: BTreeSet<(Name, u32, Fence)>,
    by_node: BTreeSet<(NodeId, Fence)>,
    /// Those that have not ended, by workload and revision.
    by_revision: BTreeSet<(Name, u32, Fence)>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct InstanceRow {
    #[n(0)]
    pub workload: Name,
    #[n(1)]
    pub replica: u32,
    #[n(2)]
    pub revision: u32,
    #[n(3)]
    pub node: NodeId,
    /// Present if it is exclusive. Fixed here, so that a later setting cannot shorten the leader's wait.
    #[n(4)]
    pub lease: Option<Duration>,
    #[n(5)]
    pub phase: Phase,
    #[n(6)]
    pub gpus: Vec<Slice>,
    /// Where `rebalance` wants its successor.
    #[n(7)]
    pub move_to: Option<NodeId>,
    /// The operator wants it replaced.
    #[n(8)]
    pub restart: Option<bool>,
    /// Those of the instances that it replaces because they kept failing. Once it is stopped for that too, with its own.
    #[n(9)]
    pub failures: Option<Box<Failures>>,
}

/// What a replica's failures leave when it moves, since its last host then forgets them.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Failures {
    #[n(0)]
    pub runs: u32,
    #[n(1)]
    pub last_exit: Exit,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Phase {
    #[n(0)]
    Active,
    /// No longer wanted, as of `since`. It holds its room until its host says that it is gone.
    #[n(1)]
    Stopping {
        #[n(0)]
        since: Version,
        #[n(1)]
        cause: Cause,
    },
    #[n(2)]
    Ended {
        #[n(0)]
        outcome: Outcome,
        #[n(1)]
        cause: Option<Cause>,
    },
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum InstanceCommand {
    #[n(0)]
    Place {
        #[n(0)]
        fence: Fence,
        #[n(1)]
        workload: Name,
        #[n(2)]
        replica: u32,
        #[n(3)]
        revision: u32,
        #[n(4)]
        node: NodeId,
        #[n(5)]
        gpus: Vec<Slice>,
    },
    #[n(1)]
    Stop {
        #[n(0)]
        fence: Fence,
        #[n(1)]
        cause: Cause,
    },
    /// The host has reported it gone, or its lease has certainly run out.
    #[n(2)]
    End {
        #[n(0)]
        fence: Fence,
        #[n(1)]
        outcome: Outcome,
    },
    /// Stops it to make room for a workload of a higher priority.
    #[n(3)]
    Preempt {
        #[n(0)]
        fence: Fence,
        #[n(1)]
        by: Name,
    },
    /// Each of these instances is to be replaced by one on that host.
    #[n(4)]
    Move(#[n(0)] Vec<(Fence, NodeId)>),
    /// Its move is called off.
    #[n(5)]
    Stay(#[n(0)] Fence),
    /// It is about to be stopped, since it keeps failing.
    #[n(6)]
    NoteFailures(#[n(0)] Fence, #[n(1)] Failures),
}

impl InstanceRow {
    pub(crate) fn new(
        workload: Name,
        replica: u32,
        revision: u32,
        node: NodeId,
        mut gpus: Vec<Slice>,
    ) -> Self {
        gpus.shrink_to_fit();
        Self {
            workload,
            replica,
            revision,
            node,
            lease: None,
            phase: Phase::Active,
            gpus,
            move_to: None,
            restart: None,
            failures: None,
        }
    }

    pub(super) fn reservation<'a>(&'a self, template: &'a Template) -> Reservation<'a> {
        Reservation { workload: &self.workload, template, gpus: &self.gpus }
    }

    pub(crate) fn was_refused(&self) -> bool {
        matches!(self.phase, Phase::Ended { outcome: Outcome::Refused(_), .. })
    }

    pub fn is_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended { .. })
    }
}

impl Instances {
    pub(crate) fn new() -> Self {
        Self {
            rows: Table::new(TableId::Instances),
            by_replica: BTreeSet::new(),
            by_node: BTreeSet::new(),
            by_revision: BTreeSet::new(),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 1] {
        [&mut self.rows]
    }

    /// Its row has been loaded, or added.
    pub(crate) fn index(&mut self, fence: Fence) {
        let row = &self.rows[&fence];
        self.by_replica.insert((row.workload.clone(), row.replica, fence));
        self.by_node.insert((row.node, fence));
        if !row.is_ended() {
            self.by_revision.insert((row.workload.clone(), row.revision, fence));
        }
    }

    pub(crate) fn add(
        &mut self,
        step: &mut Step,
        fence: Fence,
        row: InstanceRow,
        action: &'static str,
        detail: Detail,
    ) {
        self.rows.insert(fence, Box::new(row));
        self.index(fence);
        self.changed_instance(step, fence, action, detail);
    }

    pub(crate) fn retract(&mut self, step: &mut Step, fence: Fence, cause: Cause) {
        self.retract_for(step, fence, cause, Detail::Retracted(fence, cause));
    }

    /// Does nothing unless it is active.
    pub(crate) fn retract_for(&mut self, step: &mut Step, fence: Fence, cause: Cause, detail: Detail) {
        if self.rows.get(&fence).is_some_and(|row| row.phase == Phase::Active) {
            self.set_stopping(step, fence, cause, detail);
        }
    }

    /// Even if it is stopping already, its host's word on it no longer counts.
    pub(crate) fn displace(&mut self, step: &mut Step, fence: Fence) {
        self.set_stopping(step, fence, Cause::Displaced, Detail::Retracted(fence, Cause::Displaced));
    }

    fn set_stopping(&mut self, step: &mut Step, fence: Fence, cause: Cause, detail: Detail) {
        self.rows.get_mut(&fence).expect("the caller found it").phase =
            Phase::Stopping { since: step.cluster.version, cause };
        self.changed_instance(step, fence, "retract", detail);
    }

    pub(crate) fn stop_all(&mut self, step: &mut Step, workload: &Name, cause: Cause) {
        for fence in self.of(workload).map(|(fence, _)| fence).collect::<Vec<_>>() {
            self.retract(step, fence, cause);
        }
    }

    /// Ends one that has not ended, and keeps the latest `history` of its replica's that have.
    pub(crate) fn end(&mut self, step: &mut Step, fence: Fence, outcome: Outcome, history: usize) {
        let row = self.rows.get_mut(&fence).expect("the caller found it");
        let action = if matches!(outcome, Outcome::Refused(_)) { "refuse" } else { "end" };
        let detail = Detail::Ended(fence, outcome.clone());
        let cause = if let Phase::Stopping { cause, .. } = row.phase { Some(cause) } else { None };
        row.phase = Phase::Ended { outcome, cause };
        let name = row.workload.clone();
        let replica = row.replica;
        self.by_revision.remove(&(name.clone(), row.revision, fence));
        self.changed_instance(step, fence, action, detail);

        // Only the latest refusal is kept, so that asking again and again cannot push out what ran.
        let ended = self.replica(&name, replica).rev().filter(|(_, row)| row.is_ended()).enumerate();
        let (repeats, ran): (Vec<_>, Vec<_>) =
            ended.partition(|(age, (_, row))| *age > 0 && row.was_refused());
        let old = repeats.iter().chain(ran.iter().skip(history)).map(|(_, (fence, _))| *fence);
        for fence in old.collect::<Vec<_>>() {
            self.drop_instance(step, fence);
        }
    }

    pub(crate) fn drop_history(&mut self, step: &mut Step, workload: &Name) {
        let ended = self.of(workload).filter(|(_, row)| row.is_ended());
        for fence in ended.map(|(fence, _)| fence).collect::<Vec<_>>() {
            self.drop_instance(step, fence);
        }
    }

    fn drop_instance(&mut self, step: &mut Step, fence: Fence) {
        let InstanceRow { workload, replica, node, .. } = *self.rows.remove(&fence).expect("it is indexed");
        self.by_replica.remove(&(workload.clone(), replica, fence));
        self.by_node.remove(&(node, fence));
        step.changes.push(Change::Instance { fence, node, workload, replica });
    }

    fn changed_instance(&mut self, step: &mut Step, fence: Fence, action: &'static str, detail: Detail) {
        let row = &self.rows[&fence];
        let InstanceRow { replica, node, .. } = **row;
        let workload = row.workload.clone();
        step.record(action, &format!("{workload}/{replica}"), detail);
        step.changes.push(Change::Instance { fence, node, workload, replica });
    }

    /// Whether an instance that has not ended is of that revision.
    pub(super) fn uses(&self, workload: &Name, revision: u32) -> bool {
        self.by_revision
            .range((workload.clone(), revision, FIRST)..=(workload.clone(), revision, LAST))
            .next()
            .is_some()
    }

    /// One replica's instances, oldest first.
    pub(crate) fn replica(
        &self,
        workload: &Name,
        replica: u32,
    ) -> impl DoubleEndedIterator<Item = (Fence, &InstanceRow)> {
        let range = (workload.clone(), replica, FIRST)..=(workload.clone(), replica, LAST);
        self.by_replica.range(range).map(|(_, _, fence)| (*fence, &*self.rows[fence]))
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
    pub(crate) fn of(&self, workload: &Name) -> impl Iterator<Item = (Fence, &InstanceRow)> {
        let range = (workload.clone(), 0, FIRST)..=(workload.clone(), u32::MAX, LAST);
        self.by_replica.range(range).map(|(_, _, fence)| (*fence, &*self.rows[fence]))
    }

    pub(crate) fn on(&self, node: NodeId) -> impl Iterator<Item = (Fence, &InstanceRow)> {
        self.by_node.range((node, FIRST)..=(node, LAST)).map(|(_, fence)| (*fence, &*self.rows[fence]))
    }

    /// Each with whether it is exclusive.
    pub(crate) fn unended_on(&self, node: NodeId) -> Vec<(Fence, bool)> {
        self.on(node)
            .filter(|(_, row)| !row.is_ended())
            .map(|(fence, row)| (fence, row.lease.is_some()))
            .collect()
    }

    /// Those of the moves that still make sense.
    pub(crate) fn preview_moves(&self, nodes: &Nodes, moves: &[(Fence, NodeId)]) -> Vec<Move> {
        let describe = |&(fence, to): &(Fence, NodeId)| {
            let row = self.rows.get(&fence).filter(|row| row.phase == Phase::Active)?;
            Some(Move {
                workload: row.workload.to_string(),
                replica: row.replica,
                fence,
                from: row.node,
                from_name: nodes.name_of(row.node).to_string(),
                to,
                to_name: nodes.get(&to)?.name.to_string(),
            })
        };
        moves.iter().filter_map(describe).collect()
    }

    pub(crate) fn mark_moves(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        moves: &[(Fence, NodeId)],
    ) -> Vec<Move> {
        let moves = self.preview_moves(nodes, moves);
        for Move { fence, to, .. } in &moves {
            self.rows.get_mut(fence).expect("it was just read").move_to = Some(*to);
            self.changed_instance(step, *fence, "move", Detail::Moved(*fence, nodes.name_of(*to)));
        }
        moves
    }

    pub(super) fn restart(&mut self, step: &mut Step, workload: &Name, replica: u32) -> Result<(), Error> {
        let active = Vec::from_iter(
            self.replica(workload, replica)
                .filter(|(_, row)| row.phase == Phase::Active)
                .map(|(fence, _)| fence),
        );
        if active.is_empty() {
            return Err(ErrorCode::NotFound
                .with(format!("`{workload}` has no instance of replica {replica} to restart")));
        }
        for fence in active {
            self.rows.get_mut(&fence).expect("it was just read").restart = Some(true);
            self.changed_instance(step, fence, "restart", Detail::Instance(fence));
        }
        Ok(())
    }

    pub(crate) fn note_failures(&mut self, fence: Fence, failures: Failures) {
        if let Some(row) = self.rows.get_mut(&fence) {
            let earlier = row.failures.as_ref().map_or(0, |earlier| earlier.runs);
            row.failures =
                Some(Box::new(Failures { runs: failures.runs.saturating_add(earlier), ..failures }));
        }
    }

    /// What a new instance takes over from the one that it replaces.
    pub(crate) fn failures_before(&self, new: &InstanceRow) -> Option<Box<Failures>> {
        let (_, last) = self.replica(&new.workload, new.replica).rfind(|(_, row)| !row.was_refused())?;
        let kept_failing = matches!(
            last.phase,
            Phase::Stopping { cause: Cause::Failing, .. } | Phase::Ended { cause: Some(Cause::Failing), .. }
        );
        last.failures.clone().filter(|_| kept_failing && last.revision == new.revision)
    }

    pub(crate) fn cancel_move(&mut self, step: &mut Step, fence: Fence) {
        if self.rows.get_mut(&fence).and_then(|row| row.move_to.take()).is_some() {
            self.changed_instance(step, fence, "stay", Detail::Stays(fence));
        }
    }
}

impl Deref for Instances {
    type Target = BTreeMap<Fence, Box<InstanceRow>>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}
