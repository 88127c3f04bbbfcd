//! Shards even out by themselves, through the moves that a `rebalance` would make.

use std::time::Duration;

use crate::base::{Instant, Name};
use crate::cluster::Fleet;
use crate::features::workloads::{InstanceCommand, Phase};
use crate::ledger::{Command, Ledger};
use crate::scheduler::Schedule;

/// Between two looks. It doubles with each that finds nothing to do, this many times.
const PAUSE: Duration = Duration::from_secs(1);
const DOUBLINGS: u32 = 5;

#[derive(Default)]
pub(super) struct Balancer {
    looked_at: Instant,
    /// Rounds over every sharded workload that found nothing to do, since a host last changed.
    quiet_rounds: u32,
    /// The last workload of the round that is under way. A plan takes one, so that it stays short.
    passed: Option<Name>,
}

impl Balancer {
    pub fn on_host_changed(&mut self) {
        self.quiet_rounds = 0;
    }

    pub fn plan(
        &mut self,
        now: Instant,
        ledger: &Ledger,
        fleet: &Fleet,
        schedule: &Schedule,
    ) -> Option<Command> {
        if self.passed.is_none() && now < self.looked_at + PAUSE * (1 << self.quiet_rounds) {
            return None;
        }
        self.looked_at = now;
        self.passed = ledger.workloads.sharded_after(self.passed.as_ref()).cloned();
        let Some(name) = &self.passed else {
            self.quiet_rounds = DOUBLINGS.min(self.quiet_rounds + 1);
            return None;
        };
        // A shard on its way counts for the wrong host.
        let is_moving = ledger.instances.of(name).any(|(_, row)| match row.phase {
            Phase::Active => row.move_to.is_some(),
            Phase::Stopping { .. } => fleet[&row.node].is_heard(),
            Phase::Ended { .. } => false,
        });
        if is_moving || fleet.awaits_hosts(now, &ledger.nodes) || ledger.workloads[name].is_rolling() {
            self.quiet_rounds = 0;
            return None;
        }
        let moves = schedule.plan_moves(ledger, Some(name.clone())).ok().filter(|moves| !moves.is_empty())?;
        self.quiet_rounds = 0;
        Some(Command::Instance(InstanceCommand::Move(moves)))
    }
}
