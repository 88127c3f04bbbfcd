//! A rollout keeps its limits. It is watched if it begins on a calm cluster with every replica serving,
//! and for as long as nothing else happens.

use moorline_kernel::base::Name;
use moorline_kernel::ledger::{Command, InstanceCommand, WorkloadCommand};
use moorline_kernel::model::{Replicas, Spec, Template};

use crate::Behaviour;
use crate::coverage::Sign;
use crate::world::{Instance, World, behaviour};

pub(super) struct Limits {
    most_running: usize,
    fewest_serving: usize,
}

impl World {
    fn instances_of(&self, workload: &Name) -> impl Iterator<Item = &Instance> {
        self.machines
            .iter()
            .flat_map(|machine| machine.runtime.instances.values())
            .filter(move |i| i.assignment.workload == *workload)
    }

    fn count(&self, workload: &Name) -> (usize, usize) {
        let good = |instance: &&Instance| {
            instance.is_serving(self.now) && behaviour(&instance.assignment.template) == Behaviour::Good
        };
        let serving: std::collections::BTreeSet<u32> =
            self.instances_of(workload).filter(good).map(|i| i.assignment.replica).collect();
        (self.instances_of(workload).filter(|instance| instance.is_live()).count(), serving.len())
    }

    /// An operator's command is about to take effect.
    pub(super) fn operator_spoke(&mut self, command: &Command) {
        self.checkers.rollouts.clear();
        let model = &self.checkers.model;
        let specs: Vec<&Spec> = match command {
            Command::Workload(WorkloadCommand::Apply { specs, .. }) if specs.len() == 1 => vec![&specs[0]],
            // A rebalance keeps the same limits.
            Command::Instance(InstanceCommand::Move(moves)) => {
                let spec = |(fence, _): &(_, _)| {
                    Some(&model.workloads.get(&model.placements.get(fence)?.replica.0)?.spec)
                };
                let current = |spec: &&Spec| {
                    self.instances_of(&spec.name).all(|i| i.assignment.template == spec.template)
                };
                moves.iter().filter_map(spec).filter(current).collect()
            }
            _ => Vec::new(),
        };
        self.checkers.rollouts =
            specs.into_iter().filter_map(|spec| Some((spec.name.clone(), self.limits(spec)?))).collect();
        if !self.checkers.rollouts.is_empty() {
            self.coverage.hit(Sign::RolloutWatched);
        }
    }

    fn limits(&self, spec: &Spec) -> Option<Limits> {
        let model = &self.checkers.model;
        let old =
            model.workloads.get(&spec.name).filter(|old| old.running && old.replicas == spec.replicas)?;
        let Replicas::Count(replicas) = spec.replicas else { return None };
        let replicas = replicas as usize;
        let quiet = self.now >= model.changed_at + std::time::Duration::from_secs(3)
            && model.nodes.values().all(|n| n.hold.is_none());
        if !quiet || !self.is_all_calm() || self.count(&spec.name) != (replicas, replicas) {
            return None;
        }
        let (update, new) = (spec.update, &spec.template);
        let exclusive = new.exclusive
            || self.instances_of(&spec.name).any(|instance| instance.assignment.lease.is_some());
        let needs_room = |t: &Template| {
            t.resources.cpu_millis > 0
                || !t.ports.is_empty()
                || t.gpu.is_some()
                || !t.volumes.is_empty()
                || !t.placement.apart_from.is_empty()
        };
        let old = &old.spec.template;
        let two_packages =
            old.package.as_ref().zip(new.package.as_ref()).is_some_and(|(old, new)| old.head != new.head);
        let stops_first = exclusive || needs_room(new) || needs_room(old) || two_packages;
        let unavailable =
            update.max_unavailable.max((stops_first || update.max_surge == Some(0)).into()) as usize;
        let surge = if new.exclusive {
            0
        } else {
            update.max_surge.map_or(replicas.div_ceil(4), |surge| surge as usize)
        };
        // A rollback returns to the old revision under the new limits, and that one may overlap.
        let surge = if behaviour(new) == Behaviour::Good {
            surge
        } else {
            update.max_surge.map_or(replicas.div_ceil(4), |s| s as usize)
        };
        Some(Limits { most_running: replicas + surge, fewest_serving: replicas.saturating_sub(unavailable) })
    }

    /// An instance has begun, been told to stop, or ended.
    pub fn check_rollouts(&mut self) {
        let broken = self.checkers.rollouts.iter().find_map(|(name, limits)| {
            let (running, serving) = self.count(name);
            let Limits { most_running, fewest_serving } = limits;
            (running > *most_running || serving < *fewest_serving).then(|| {
                format!("`{name}` has {running} running and {serving} serving; the limits are {most_running} and {fewest_serving}")
            })
        });
        if let Some(message) = broken {
            self.violate("rollout-keeps-its-limits", None, message);
        }
    }
}
