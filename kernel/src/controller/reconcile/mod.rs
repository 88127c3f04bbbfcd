//! What should exist: compares each replica with what the ledger and the hosts show, and plans.
//!
//! Work is proportional to change. An event marks the replicas that it concerns, a [`survey`] of each
//! says what it needs, and running totals in [`progress`] hold a rollout to its limits.

mod plan;
mod progress;
mod survey;

use std::collections::{BTreeMap, BTreeSet};

use self::plan::Planner;
pub(super) use self::progress::{Need, Progress};
use super::fleet::Fleet;
use super::placement::{self, Candidates};
use crate::base::{Instant, Name, NodeId, Timers};
use crate::ledger::{Command, Goal, InstanceRow, Ledger, Phase};
use crate::limits;
use crate::model::{Outcome, Replicas};

#[derive(Debug, Default)]
pub(super) struct Reconciler {
    pub workloads: BTreeMap<Name, Progress>,
    dirty: BTreeSet<Name>,
    /// The workloads in the entry in flight, whose totals are ahead of the ledger.
    planned: BTreeSet<Name>,
    /// Workloads with a replica that no host can take.
    starved: BTreeSet<Name>,
    /// Hosts that may be able to take more than before.
    openings: BTreeSet<NodeId>,
    every_host: BTreeSet<Name>,
    /// The host of each `every-host` replica.
    pub ordinals: BTreeMap<u32, NodeId>,
    /// By replica, or for the whole workload when a host that it shuns may be asked again.
    timers: Timers<(Name, Option<u32>)>,
}

impl Reconciler {
    pub fn touch(&mut self, workload: &Name, replica: u32) {
        if let Some(progress) = self.workloads.get_mut(workload) {
            progress.dirty.insert(replica);
            self.dirty.insert(workload.clone());
        }
    }

    pub fn on_workload(&mut self, ledger: &Ledger, name: &Name) {
        self.every_host.remove(name);
        let Some(row) = ledger.workloads.get(name) else {
            self.workloads.remove(name);
            self.starved.remove(name);
            return;
        };
        let progress = self.workloads.entry(name.clone()).or_default();
        progress.restart(row);
        progress.dirty.extend(ledger.instances_of(name).map(|(_, instance)| instance.replica));
        match row.replicas {
            _ if row.goal != Goal::Running => {}
            Replicas::Count(count) => progress.dirty.extend(0..count),
            Replicas::EveryHost => {
                progress.dirty.extend(self.ordinals.keys());
                self.every_host.insert(name.clone());
            }
        }
        self.dirty.insert(name.clone());
    }

    pub fn on_instance(&mut self, now: Instant, row: &InstanceRow) {
        if let (Phase::Ended { outcome: Outcome::Refused(refusal), .. }, Some(progress)) =
            (&row.phase, self.workloads.get_mut(&row.workload))
        {
            progress.refused_by(now, row.node, row.revision, refusal);
        }
    }

    pub fn on_node(&mut self, ledger: &Ledger, node: NodeId) {
        for (_, row) in ledger.instances_on(node).filter(|(_, row)| !row.is_ended()) {
            self.touch(&row.workload, row.replica);
        }
        if let Some(ordinal) = ledger.nodes.get(&node).and_then(|row| row.ordinal) {
            self.ordinals.insert(ordinal, node);
            for name in self.every_host.clone() {
                self.touch(&name, ordinal);
            }
        }
        self.on_opening(node);
    }

    pub fn on_opening(&mut self, node: NodeId) {
        if !self.starved.is_empty() {
            self.openings.insert(node);
        }
    }

    /// Whether the workload's totals say all that the leader knows.
    pub fn is_current(&self, name: &Name) -> bool {
        !self.dirty.contains(name) && !self.planned.contains(name)
    }

    pub fn plan(
        &mut self,
        now: Instant,
        ledger: &Ledger,
        fleet: &mut Fleet,
        candidates: &mut Candidates,
    ) -> Vec<Command> {
        candidates.begin_plan(ledger, fleet);
        self.planned.clear();
        while let Some((name, replica)) = self.timers.pop(now) {
            match replica {
                Some(replica) => self.touch(&name, replica),
                None => self.retry(&name),
            }
        }
        let openings: Vec<_> =
            std::mem::take(&mut self.openings).into_iter().filter(|n| candidates.contains(*n)).collect();
        if !openings.is_empty() {
            let suits = |name: &&Name| {
                openings.iter().map(|node| &ledger.nodes[node]).any(|row| {
                    let template = ledger.workloads[*name].template();
                    row.facts
                        .as_ref()
                        .is_some_and(|facts| placement::unsuited(row, facts, template).is_none())
                })
            };
            for name in self.starved.iter().filter(suits).cloned().collect::<Vec<_>>() {
                self.retry(&name);
            }
        }

        let mut commands = Vec::new();
        let mut last_fence = ledger.cluster.last_fence;
        while commands.len() < limits::COMMANDS_PER_ENTRY
            && let Some(name) = self.dirty.pop_first()
        {
            let (Some(progress), Some(row)) = (self.workloads.get_mut(&name), ledger.workloads.get(&name))
            else {
                continue;
            };
            let before = commands.len();
            let (ordinals, timers) = (&self.ordinals, &mut self.timers);
            Planner {
                now,
                ledger,
                fleet,
                candidates,
                ordinals,
                timers,
                name: &name,
                row,
                progress,
                commands: &mut commands,
                last_fence: &mut last_fence,
            }
            .run();
            if progress.is_starved() {
                self.starved.insert(name.clone());
            } else {
                self.starved.remove(&name);
            }
            if commands.len() > before {
                self.planned.insert(name);
            }
        }
        // Each is looked at again once its commands have been applied, in case the entry was full.
        self.dirty.extend(self.planned.iter().cloned());
        commands
    }

    fn retry(&mut self, name: &Name) {
        if let Some(progress) = self.workloads.get_mut(name) {
            progress.retry();
            self.dirty.insert(name.clone());
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn footprint(&self) -> usize {
        self.workloads.values().map(|progress| 1 + progress.replicas.len()).sum::<usize>()
            + self.ordinals.len()
    }
}
