//! A host hands its work over before it stops, and gets its share back when it returns.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::base::{Instant, NodeId};
use crate::cluster::{Fleet, NodeCommand};
use crate::features::workloads::{InstanceCommand, InstanceRow, Phase};
use crate::ledger::{Command, Ledger};
use crate::model::Presence;
use crate::scheduler::Schedule;

const PAUSE: Duration = Duration::from_millis(250);
/// Workloads that are spread back in one plan.
const AT_ONCE: usize = 16;

/// Whether the host has no job left, and no instance that another host might take.
pub(super) fn has_handed_over(ledger: &Ledger, fleet: &Fleet, host: NodeId) -> bool {
    let may_leave = |instance: &InstanceRow| {
        let row = &ledger.workloads[&instance.workload];
        let template = row.template();
        let mut others = ledger
            .nodes
            .iter()
            .filter(|(id, other)| other.admits(template.min_tier()) && fleet[id].is_heard());
        row.can_move()
            && others.any(|(id, other)| {
                other.profile().is_some_and(|profile| template.unsuited(*id, profile).is_none())
            })
    };
    let holds_up = |instance: &InstanceRow| match instance.phase {
        Phase::Active => may_leave(instance),
        Phase::Stopping { .. } => true,
        Phase::Ended { .. } => false,
    };
    ledger.nodes.get(&host).is_none_or(|row| row.presence == Presence::Leaving)
        && ledger.jobs.claims_on(host).next().is_none()
        && !ledger.instances.on(host).any(|(_, instance)| holds_up(instance))
}

#[derive(Default)]
pub(super) struct Returns {
    /// The hosts that are back, and are owed work.
    hosts: BTreeSet<NodeId>,
    look_at: Instant,
}

impl Returns {
    pub fn on_node_row(&mut self, ledger: &Ledger, node: NodeId) {
        match ledger
            .nodes
            .get(&node)
            .is_some_and(|row| row.handed_over.is_some() && row.presence == Presence::Online)
        {
            true => self.hosts.insert(node),
            false => self.hosts.remove(&node),
        };
    }

    /// Those moves of a rebalance that lead back to the host. A workload waits for its rollout to end.
    pub fn plan(
        &mut self,
        now: Instant,
        ledger: &Ledger,
        fleet: &Fleet,
        schedule: &Schedule,
    ) -> Vec<Command> {
        if self.hosts.is_empty() || now < self.look_at || fleet.awaits_hosts(now, &ledger.nodes) {
            return Vec::new();
        }
        self.look_at = now + PAUSE;
        let mut commands = Vec::new();
        for &node in self.hosts.iter().filter(|node| fleet[node].is_heard()) {
            let mut workloads = ledger.nodes[&node].handed_over.clone().unwrap_or_default();
            // Shards even out by themselves.
            workloads.retain(|name| {
                !ledger.workloads.loaded(name).is_ok_and(|row| row.template().shards.is_some())
            });
            let is_due = |name: &_| !ledger.workloads.loaded(name).is_ok_and(|row| row.is_rolling());
            let due: Vec<_> = workloads.extract_if(.., is_due).take(AT_ONCE).collect();
            if due.is_empty() && !workloads.is_empty() {
                continue;
            }
            let moves =
                due.into_iter().flat_map(|name| schedule.plan_moves(ledger, Some(name)).unwrap_or_default());
            let moves: Vec<_> = moves.filter(|(_, to)| *to == node).collect();
            commands.extend((!moves.is_empty()).then_some(Command::Instance(InstanceCommand::Move(moves))));
            commands.push(Command::Node(NodeCommand::SetHandedOver { node, workloads }));
        }
        commands
    }
}
