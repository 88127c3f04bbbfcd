//! Which instances would be better off on another host.
//!
//! The moves are all chosen at the request, and each is made once, by the planner and within the update
//! limits. Nothing moves for a better score unless it is asked to, so nothing can keep moving.

use super::trial::{Trial, Turn};
use super::views::Schedule;
use crate::base::{Error, Name, NodeId};
use crate::features::workloads::{Goal, WorkloadRow};
use crate::ledger::Ledger;
use crate::limits;
use crate::model::{Fence, Replicas};
use crate::scheduler::placement::Ask;

impl Schedule<'_> {
    pub fn plan_moves(&self, ledger: &Ledger, only: Option<Name>) -> Result<Vec<(Fence, NodeId)>, Error> {
        let mut rows: Vec<_> = match &only {
            Some(name) => vec![(name, ledger.workloads.loaded(name)?)],
            None => ledger.workloads.iter().map(|(name, row)| (name, &**row)).collect(),
        };
        // Work that ends by itself would lose what it has done, and others might have no room to follow work
        // that they are together with.
        rows.retain(|(name, row)| {
            let settled =
                row.goal == Goal::Running && !row.is_rolling() && row.replicas != Replicas::EveryHost;
            settled
                && row.gate.is_none()
                && !row.template().is_finite()
                && self.reconciler.followers(name).next().is_none()
        });
        rows.sort_by_key(|(name, _)| self.reconciler.workloads[*name].rank);
        let mut trial = Trial::new(self, ledger);
        let mut moves = Vec::new();
        for (name, row) in rows {
            if !trial.turn((name, row.template(), row.spec.priority.level), |turn| {
                turn.even_out(name, row, &mut moves)
            }) {
                break;
            }
        }
        Ok(moves)
    }
}

impl Turn<'_> {
    /// Says whether the limits leave room for another workload.
    fn even_out(&mut self, name: &Name, row: &WorkloadRow, moves: &mut Vec<(Fence, NodeId)>) -> bool {
        let progress = &self.schedule.reconciler.workloads[name];
        let avoided = |node| progress.avoided.contains_key(&node);
        for (&replica, summary) in
            progress.replicas.iter().rev().filter(|(_, summary)| summary.ready && !summary.unsettled)
        {
            let instance = self.instance(replica).filter(|(_, instance)| summary.home == Some(instance.node));
            let Some((fence, instance)) = instance.filter(|(_, instance)| instance.move_to.is_none()) else {
                continue;
            };
            // `disable` and demotion promise to leave what is there.
            if !self.ledger.nodes[&instance.node].admits(row.template().min_tier()) {
                continue;
            } else if moves.len() >= limits::MOVES || !self.may_go_on() {
                return false;
            }
            let ask = self.ask(replica, None);
            let stay = self.rate(&ask, instance.node);
            let Some(best) = self.choose(&Ask { avoided: Some(&avoided), ..ask }) else { continue };
            if best.node != instance.node
                && stay.is_none_or(|stay| best.score.clearly_beats(&stay.score, ask.template))
            {
                self.place(&ask, &best);
                moves.push((fence, best.node));
            }
        }
        true
    }
}
