//! Instances that give way: to work of a higher priority, or to a more even cluster.

use super::{Cause, Ledger, Phase, Step};
use crate::api::Move;
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::model::{Fence, Priority};

impl Ledger {
    /// `fence` is an instance's, or a claim's.
    pub(super) fn preempt(
        &mut self,
        step: &mut Step,
        fence: Fence,
        by: &Name,
        urgent: Priority,
    ) -> Result<(), Error> {
        let instance = self.instances.get(&fence).map(|row| self.workloads[&row.workload].spec.priority);
        let Some(victim) = instance.or(self.claims.get(&fence).map(|claim| claim.priority)) else {
            return Ok(());
        };
        if !(urgent.preempt && victim.preemptible && victim.level < urgent.level) {
            return Err(ErrorCode::Conflict.with(format!("`{by}` may not preempt fence {fence}")));
        }
        let why = format!("preempted by `{by}`");
        self.recall(step, fence, &why);
        self.retract(step, fence, Cause::Preempted, why);
        Ok(())
    }

    /// Those of the moves that still make sense.
    pub(crate) fn preview_moves(&self, moves: &[(Fence, NodeId)]) -> Vec<Move> {
        let describe = |&(fence, to): &(Fence, NodeId)| {
            let row = self.instances.get(&fence).filter(|row| row.phase == Phase::Active)?;
            Some(Move {
                workload: row.workload.to_string(),
                replica: row.replica,
                fence,
                from: row.node,
                from_name: self.name_of(row.node).to_string(),
                to,
                to_name: self.nodes.get(&to)?.name.to_string(),
            })
        };
        moves.iter().filter_map(describe).collect()
    }

    pub(super) fn mark_moves(&mut self, step: &mut Step, moves: &[(Fence, NodeId)]) -> Vec<Move> {
        let moves = self.preview_moves(moves);
        for Move { fence, to, to_name, .. } in &moves {
            self.instances.get_mut(fence).expect("it was just read").move_to = Some(*to);
            self.changed_instance(step, *fence, "move", format!("fence {fence}: to {to_name}"));
        }
        moves
    }

    pub(super) fn cancel_move(&mut self, step: &mut Step, fence: Fence) {
        if self.instances.get_mut(&fence).and_then(|row| row.move_to.take()).is_some() {
            self.changed_instance(
                step,
                fence,
                "stay",
                format!("fence {fence}: the other host can no longer take it"),
            );
        }
    }
}
