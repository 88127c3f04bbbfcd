//! Placements that are only tried out, on a copy of the engine: for `explain`, a dry run and `rebalance`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::candidates::Wish;
use super::views::Schedule;
use crate::base::{Name, NodeId};
use crate::features::workloads::{InstanceRow, Phase};
use crate::ledger::Ledger;
use crate::limits;
use crate::model::{Fence, Template};
use crate::scheduler::placement::{Ask, Choice, Engine, Spread};

pub(crate) struct Trial<'a> {
    schedule: &'a Schedule<'a>,
    ledger: &'a Ledger,
    engine: Engine,
    /// The workloads and groups that have been tried, and so may differ from the leader's.
    spreads: BTreeMap<Name, Spread>,
    groups: BTreeMap<Name, Spread>,
    gone: BTreeSet<Fence>,
    left: usize,
}

/// One workload's turn in a trial.
pub(crate) struct Turn<'a> {
    pub schedule: &'a Schedule<'a>,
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
    pub fn new(schedule: &'a Schedule<'a>, ledger: &'a Ledger) -> Self {
        let engine = schedule.candidates.fork(ledger, schedule.fleet);
        Self {
            schedule,
            ledger,
            engine,
            spreads: BTreeMap::new(),
            groups: BTreeMap::new(),
            gone: BTreeSet::new(),
            left: limits::TRIALS,
        }
    }

    pub fn turn<T>(&mut self, who: (&Name, &Arc<Template>, i32), play: impl FnOnce(&mut Turn) -> T) -> T {
        let Self { schedule, ledger, engine, gone, left, .. } = self;
        let name = who.0;
        let group = &who.1.placement.spread_group;
        let real = &schedule.reconciler;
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
        for spread in spreads.iter_mut() {
            spread.refresh();
        }
        let whereabouts =
            |other: &Name| self.spreads.get(other).or_else(|| Some(&real.workloads.get(other)?.spread));
        let wish = Wish::new(ledger, who, whereabouts);
        let mut turn = Turn { schedule, ledger, engine, wish: &wish, gone, spreads, left };
        let result = play(&mut turn);
        let mut spreads = turn.spreads;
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
            .instances
            .replica(self.wish.ask(None).workload, replica)
            .rfind(|(_, row)| row.phase == Phase::Active)
    }

    /// As if the replica's present instance were gone.
    pub fn ask(&self, replica: u32, only: Option<NodeId>) -> Ask<'a> {
        let ask = self.wish.ask(only);
        let summary =
            self.schedule.reconciler.workloads.get(ask.workload).and_then(|p| p.replicas.get(&replica));
        let frees = self
            .instance(replica)
            .map(|(fence, row)| (row.node, fence, self.ledger.workloads.reservation_of(row)));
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
        for spread in &mut self.spreads {
            spread.moved(ask.home, Some(choice.node));
        }
    }
}
