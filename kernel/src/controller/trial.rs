//! Placements that are only tried out, on a copy of the engine: for `explain`, a dry run and `rebalance`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::candidates::Wish;
use super::leader::Leader;
use crate::base::{Name, NodeId};
use crate::ledger::{InstanceRow, Ledger, Phase};
use crate::limits;
use crate::model::{Fence, Template};
use crate::placement::{Ask, Choice, Engine, Spread};

pub(super) struct Trial<'a> {
    leader: &'a Leader,
    ledger: &'a Ledger,
    engine: Engine,
    /// The workloads and groups that have been tried, and so may differ from the leader's.
    spreads: BTreeMap<Name, Spread>,
    groups: BTreeMap<Name, Spread>,
    gone: BTreeSet<Fence>,
    left: usize,
}

/// One workload's turn in a trial.
pub(super) struct Turn<'a> {
    pub leader: &'a Leader,
    pub ledger: &'a Ledger,
    pub engine: &'a mut Engine,
    pub wish: &'a Wish<'a>,
    /// Instances that the engine no longer has, although the ledger does.
    pub gone: &'a mut BTreeSet<Fence>,
    /// Its own, and then its group's if it has one.
    spreads: Vec<Spread>,
    left: &'a mut usize,
}

impl<'a> Trial<'a> {
    pub fn new(leader: &'a Leader, ledger: &'a Ledger) -> Self {
        let (engine, (spreads, groups, gone)) =
            (leader.candidates.fork(ledger, &leader.fleet), Default::default());
        Self { leader, ledger, engine, spreads, groups, gone, left: limits::TRIALS }
    }

    pub fn turn<T>(&mut self, who: (&Name, &Arc<Template>, i32), play: impl FnOnce(&mut Turn) -> T) -> T {
        let Self { leader, ledger, engine, gone, left, .. } = self;
        let (name, group, real) = (who.0, &who.1.placement.spread_group, &leader.reconciler);
        let progress = real.workloads.get(name);
        let mut spreads = vec![progress.map(|progress| progress.spread.clone()).unwrap_or_default()];
        if let Some(group) = group {
            let mut spread =
                self.groups.remove(group).or_else(|| real.groups.get(group).cloned()).unwrap_or_default();
            if progress.is_none_or(|progress| progress.group.as_ref() != Some(group)) {
                spread.merge(&spreads[0], 1);
            }
            spreads.push(spread);
        }
        spreads.iter_mut().for_each(Spread::refresh);
        let whereabouts =
            |other: &Name| self.spreads.get(other).or_else(|| Some(&real.workloads.get(other)?.spread));
        let wish = Wish::new(ledger, who, whereabouts);
        let mut turn = Turn { leader, ledger, engine, wish: &wish, gone, spreads, left };
        let (result, mut spreads) = (play(&mut turn), turn.spreads);
        self.groups.extend(group.clone().and_then(|group| Some((group, spreads.pop()?))));
        self.spreads.insert(name.clone(), spreads.swap_remove(0));
        result
    }
}

impl<'a> Turn<'a> {
    /// Whether one more replica may be tried.
    pub fn may_go_on(&mut self) -> bool {
        *self.left = if self.engine.looks() < limits::LOOKS { *self.left } else { 0 };
        self.left.checked_sub(1).map(|left| *self.left = left).is_some()
    }

    pub fn instance(&self, replica: u32) -> Option<(Fence, &'a InstanceRow)> {
        self.ledger
            .replica(self.wish.ask(None).workload, replica)
            .rfind(|(_, row)| row.phase == Phase::Active)
    }

    /// As if the replica's present instance were gone.
    pub fn ask(&self, replica: u32, only: Option<NodeId>) -> Ask<'a> {
        let ask = self.wish.ask(only);
        let summary =
            self.leader.reconciler.workloads.get(ask.workload).and_then(|p| p.replicas.get(&replica));
        let frees =
            self.instance(replica).map(|(fence, row)| (row.node, fence, self.ledger.reservation_of(row)));
        Ask { home: summary.and_then(|summary| summary.home), frees, ..ask }
    }

    pub fn choose(&mut self, ask: &Ask) -> Option<Choice> {
        self.engine.choose(ask, self.spreads.last_mut().expect("it has its own")).ok()
    }

    pub fn rate(&mut self, ask: &Ask, node: NodeId) -> Option<Choice> {
        self.engine.rate(ask, self.spreads.last_mut().expect("it has its own"), node).ok()
    }

    pub fn place(&mut self, ask: &Ask, choice: &Choice) {
        if let Some((node, fence, reservation)) = ask.frees {
            self.engine.vacate(node, fence, reservation);
            self.gone.insert(fence);
        }
        self.engine.occupy(choice.node, choice.reservation(ask));
        self.spreads.iter_mut().for_each(|spread| spread.moved(ask.home, Some(choice.node)));
    }
}
