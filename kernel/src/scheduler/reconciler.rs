//! What should exist: compares each replica with what the ledger and the hosts show, and plans.
//!
//! Work is proportional to change. An event marks the replicas that it concerns, a survey of each
//! says what it needs, and running totals hold a rollout to its limits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::candidates::{Candidates, Wish};
use super::census::Census;
use super::dispatch::{Dispatch, Lines};
use super::leases::Leases;
use super::plan::{Effort, Planner};
use super::progress::{Progress, Rank};
use super::survey::Surveyor;
use crate::base::{Instant, Name, NodeId, Timers};
use crate::cluster::Fleet;
use crate::features::workloads::{Goal, InstanceRow, Phase, WorkloadRow};
use crate::ledger::{Command, Ledger};
use crate::limits;
use crate::model::{Fence, Outcome, Replicas};
use crate::scheduler::placement::Spread;

/// Before a plan that was cut short goes on.
const PAUSE: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub(crate) struct Reconciler {
    pub(super) workloads: BTreeMap<Name, Box<Progress>>,
    pub(super) groups: BTreeMap<Name, Spread>,
    pub(super) dirty: BTreeSet<(Rank, Name)>,
    /// The workloads in the entry in flight, whose totals are ahead of the ledger.
    planned: BTreeSet<Name>,
    /// Workloads with a replica that no host can take.
    pub(super) starved: BTreeSet<(Rank, Name)>,
    /// The last of them to be woken, if the openings have yet to be put to the rest.
    pub(super) woken: Option<(Rank, Name)>,
    /// Hosts that may be able to take more than before.
    pub(super) openings: BTreeSet<NodeId>,
    /// Each workload that is named in a `together_with`, and the workloads that name it.
    followers: BTreeMap<Name, BTreeSet<Name>>,
    /// Those of them that have gained or lost an instance.
    pub(super) wandered: BTreeSet<Name>,
    pub(super) census: Census,
    pub(super) lines: Lines,
    every_host: BTreeSet<Name>,
    /// The host of each `every-host` replica.
    pub(super) ordinals: BTreeMap<u32, NodeId>,
    /// By replica, or for the whole workload when time alone may let it fit.
    pub(super) timers: Timers<(Name, Option<u32>)>,
    resume_at: Option<Instant>,
    pub(super) leases: Leases,
}

impl Reconciler {
    pub fn touch(&mut self, workload: &Name, replica: u32) {
        if let Some(progress) = self.workloads.get_mut(workload) {
            progress.dirty.insert(replica);
            self.dirty.insert((progress.rank, workload.clone()));
        }
    }

    pub fn on_workload(&mut self, ledger: &Ledger, candidates: &mut Candidates, name: &Name) {
        let old = self.workloads.remove(name).map(|progress| self.withdraw(candidates, name, progress));
        let Some(row) = ledger.workloads.get(name) else { return };
        let mut progress = old.unwrap_or_default();
        let reranked = std::mem::replace(&mut progress.priority, row.spec.priority) != row.spec.priority;
        progress.restart(row);
        for (_, instance) in ledger.instances.of(name) {
            progress.dirty.insert(instance.replica);
            // Others may now be able to make room there.
            if reranked || instance.phase != Phase::Active {
                self.on_opening(instance.node);
            }
        }
        match row.replicas {
            _ if row.goal != Goal::Running => {}
            Replicas::Count(count) => progress.dirty.extend(0..count),
            Replicas::EveryHost => {
                progress.dirty.extend(self.ordinals.keys());
                self.every_host.insert(name.clone());
            }
        }
        self.census.count_workload(progress.priority.level, progress.finite, true);
        if let Some(group) = &progress.group {
            self.groups.entry(group.clone()).or_default().merge(&progress.spread, 1);
        }
        progress.follows = row.template().placement.together_with.clone();
        for other in &progress.follows {
            self.followers.entry(other.clone()).or_default().insert(name.clone());
        }
        self.dirty.insert((progress.rank, name.clone()));
        self.workloads.insert(name.clone(), progress);
    }

    /// Takes a workload out of everything that is kept across workloads.
    fn withdraw(
        &mut self,
        candidates: &mut Candidates,
        name: &Name,
        mut progress: Box<Progress>,
    ) -> Box<Progress> {
        self.every_host.remove(name);
        self.dirty.remove(&(progress.rank, name.clone()));
        self.starved.remove(&(progress.rank, name.clone()));
        self.census.count_workload(progress.priority.level, progress.finite, false);
        self.census.count_holds(progress.priority, progress.holds.len(), 0);
        for node in std::mem::take(&mut progress.holds) {
            candidates.engine.release(node, name, None);
            self.on_opening(node);
        }
        if let Some(group) = &progress.group {
            let mut spread = self.groups.remove(group).unwrap_or_default();
            spread.merge(&progress.spread, -1);
            self.groups.extend((!spread.is_empty()).then(|| (group.clone(), spread)));
        }
        for other in &progress.follows {
            if self.followers.get_mut(other).is_some_and(|all| all.remove(name) && all.is_empty()) {
                self.followers.remove(other);
            }
        }
        progress
    }

    pub fn followers(&self, name: &Name) -> impl Iterator<Item = &Name> {
        self.followers.get(name).into_iter().flatten()
    }

    pub fn wish<'a>(
        &'a self,
        ledger: &Ledger,
        name: &'a Name,
        row: &'a WorkloadRow,
        revision: u32,
    ) -> Wish<'a> {
        wish(ledger, &self.workloads, name, row, revision)
    }

    /// `row` is absent if the instance has been dropped.
    pub fn on_instance(&mut self, now: Instant, node: NodeId, workload: &Name, row: Option<&InstanceRow>) {
        // A new instance opens nothing, but may have taken room that was held.
        if row.is_none_or(InstanceRow::is_ended) || self.census.has_holds() {
            self.on_opening(node);
        }
        if self.followers.contains_key(workload) {
            self.wandered.insert(workload.clone());
        }
        let Some(row) = row else { return };
        if let (Phase::Ended { outcome: Outcome::Refused(refusal), .. }, Some(progress)) =
            (&row.phase, self.workloads.get_mut(&row.workload))
        {
            progress.refused_by(now, row.node, row.revision, refusal);
        }
    }

    pub fn on_claim(&mut self, node: NodeId, current: bool) {
        if !current || self.census.has_holds() {
            self.on_opening(node);
        }
    }

    pub fn on_node(&mut self, ledger: &Ledger, node: NodeId) {
        for (_, row) in ledger.instances.on(node).filter(|(_, row)| !row.is_ended()) {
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

    /// Whether the workload's totals say all that the leader knows.
    pub fn is_current(&self, name: &Name) -> bool {
        !self.dirty.contains(&(self.workloads[name].rank, name.clone())) && !self.planned.contains(name)
    }

    pub fn has_unsurveyed(&self) -> bool {
        !self.dirty.is_empty()
    }

    /// `gone` are the claims that end earlier in the same entry, so that their room is used again without a pause.
    pub fn plan(
        &mut self,
        now: Instant,
        ledger: &Ledger,
        fleet: &mut Fleet,
        candidates: &mut Candidates,
        gone: &BTreeSet<Fence>,
    ) -> Vec<Command> {
        candidates.begin_plan(ledger, fleet);
        for (fence, claim) in gone.iter().map(|fence| (*fence, &ledger.jobs.claims()[fence])) {
            candidates.engine.vacate(claim.node, fence, claim.assignment.reservation());
            self.on_opening(claim.node);
        }
        self.planned.clear();
        self.lines.begin_plan(now, ledger, &mut candidates.engine, &mut self.census, &mut self.openings);
        self.wake(now, ledger, &candidates.engine);

        let mut commands = Vec::new();
        let mut last_fence = ledger.cluster.last_fence;
        let mut effort = Effort::new(&candidates.engine);
        loop {
            // Jobs and workloads take their turns in one order of priority. Among equals, workloads go first.
            let next = self.dirty.first().map(|(_, name)| self.workloads[name].priority.level);
            let Self { lines, workloads, census, openings, .. } = self;
            Dispatch {
                now,
                ledger,
                fleet,
                candidates,
                lines,
                workloads,
                census,
                openings,
                gone,
                commands: &mut commands,
                last_fence: &mut last_fence,
                effort: &mut effort,
            }
            .run(next);
            if next.is_none()
                || commands.len() >= limits::COMMANDS_PER_ENTRY
                || effort.is_spent(&candidates.engine)
            {
                break;
            }
            let (_, name) = self.dirty.pop_first().expect("it was just seen");
            // One that has planned something is ahead of the ledger, and cannot be surveyed against it.
            let Some(row) = ledger.workloads.get(&name).filter(|_| !self.planned.contains(&name)) else {
                continue;
            };
            let mut progress = self.workloads.remove(&name).expect("it is dirty");
            let before = commands.len();
            let present = wish(ledger, &self.workloads, &name, row, row.revision);
            let held =
                row.held_revision().map(|revision| wish(ledger, &self.workloads, &name, row, revision));
            let mut planner = Planner {
                now,
                ledger,
                fleet,
                leases: &mut self.leases,
                candidates,
                ordinals: &self.ordinals,
                timers: &mut self.timers,
                census: &mut self.census,
                openings: &mut self.openings,
                name: &name,
                row,
                wishes: (&present, held.as_ref()),
                wish: &present,
                group: progress.group.clone().map(|group| self.groups.entry(group).or_default()),
                progress: &mut progress,
                commands: &mut commands,
                last_fence: &mut last_fence,
                effort: &mut effort,
                gone,
                arrived: false,
                gated: false,
                unfinished: false,
            };
            planner.run();
            let Planner { arrived, unfinished, .. } = planner;
            let key = (progress.rank, name.clone());
            effort.items += 1;
            self.dirty.extend(unfinished.then(|| key.clone()));
            if progress.is_starved() {
                self.starved.insert(key);
            } else {
                self.starved.remove(&key);
            }
            self.workloads.insert(name.clone(), progress);
            if arrived {
                for follower in self.followers(&name).cloned().collect::<Vec<_>>() {
                    self.retry_everywhere(&follower);
                }
            }
            if commands.len() > before {
                self.planned.insert(name);
            }
        }
        self.resume_at = (!self.dirty.is_empty() || !self.openings.is_empty() || self.lines.is_busy())
            .then(|| now + PAUSE);
        // Each is looked at again once its commands have been applied, in case the entry was full.
        self.dirty.extend(self.planned.iter().map(|name| (self.workloads[name].rank, name.clone())));
        commands
    }

    /// Finds out how each replica stands, for a view alone. Nothing is placed.
    pub fn survey_all(&mut self, now: Instant, ledger: &Ledger, fleet: &mut Fleet) {
        for (_, name) in std::mem::take(&mut self.dirty) {
            let progress = self.workloads.get_mut(&name).expect("it is dirty");
            let mut surveyor = Surveyor {
                now,
                ledger,
                fleet,
                leases: &mut self.leases,
                ordinals: &self.ordinals,
                name: &name,
                row: &ledger.workloads[&name],
                company: &[],
            };
            for replica in std::mem::take(&mut progress.dirty) {
                progress.set(replica, surveyor.survey(replica).summary);
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        [self.timers.next(), self.resume_at, self.lines.deadline()].into_iter().flatten().min()
    }

    pub fn footprint(&self) -> usize {
        self.workloads.values().map(|progress| 1 + progress.replicas.len()).sum::<usize>()
            + self.ordinals.len()
            + self.lines.len()
            + self.leases.len()
    }
}

fn wish<'a>(
    ledger: &Ledger,
    all: &'a BTreeMap<Name, Box<Progress>>,
    name: &'a Name,
    row: &'a WorkloadRow,
    revision: u32,
) -> Wish<'a> {
    Wish::new(ledger, (name, &row.templates[&revision], row.spec.priority.level), |other| {
        Some(&all.get(other)?.spread)
    })
}
