//! A rollout keeps its limits. It is watched if it begins on a calm cluster with every replica serving,
//! and for as long as nothing else happens.

use std::collections::BTreeMap;

use moorline_kernel::base::Name;
use moorline_kernel::ledger::{Command, InstanceCommand, WorkloadCommand};
use moorline_kernel::model::{Replicas, Spec, Template};

use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::machine::runtime::{Instance, behaviour};
use crate::model::Model;
use crate::ports::scene::Scene;
use crate::scenario::Behaviour;

#[derive(Default)]
pub(crate) struct Rollouts {
    watched: BTreeMap<Name, Limits>,
    /// The count of disturbances when the watch began. One more ends it.
    disturbances: u64,
}

struct Limits {
    most_running: usize,
    fewest_serving: usize,
}

impl Rollouts {
    /// An operator's command is about to take effect.
    pub fn before_operator_command(
        &mut self,
        scene: &Scene,
        model: &Model,
        findings: &mut Findings,
        command: &Command,
    ) {
        self.disturbances = model.calm.disturbances();
        let specs: Vec<&Spec> = match command {
            Command::Workload(WorkloadCommand::Apply { specs, .. }) if specs.len() == 1 => vec![&specs[0]],
            // A rebalance keeps the same limits.
            Command::Instance(InstanceCommand::Move(moves)) => {
                let spec = |(fence, _): &(_, _)| {
                    Some(&model.workloads.get(&model.placements.get(fence)?.replica.0)?.spec)
                };
                let current = |spec: &&Spec| {
                    instances_of(scene, &spec.name).all(|i| i.assignment.template == spec.template)
                };
                moves.iter().filter_map(spec).filter(current).collect()
            }
            _ => Vec::new(),
        };
        self.watched = specs
            .into_iter()
            .filter_map(|spec| Some((spec.name.clone(), limits(scene, model, spec)?)))
            .collect();
        if !self.watched.is_empty() {
            findings.hit(Sign::RolloutWatched);
        }
    }

    /// An instance has begun, been told to stop, or ended.
    pub fn check_rollouts(&self, scene: &Scene, model: &Model, findings: &mut Findings) {
        if self.disturbances != model.calm.disturbances() {
            return;
        }
        let broken = self.watched.iter().find_map(|(name, limits)| {
            let (running, serving) = count(scene, name);
            let Limits { most_running, fewest_serving } = limits;
            (running > *most_running || serving < *fewest_serving).then(|| {
                format!("`{name}` has {running} running and {serving} serving; the limits are {most_running} and {fewest_serving}")
            })
        });
        if let Some(message) = broken {
            findings.violate("rollout-keeps-its-limits", None, message);
        }
    }
}

fn instances_of<'a>(scene: &Scene<'a>, workload: &Name) -> impl Iterator<Item = &'a Instance> {
    scene
        .machines
        .iter()
        .flat_map(|machine| machine.runtime.instances().values())
        .filter(move |i| i.assignment.workload == *workload && i.assignment.attempt.is_none())
}

fn count(scene: &Scene, workload: &Name) -> (usize, usize) {
    let good = |instance: &&Instance| {
        instance.is_serving(scene.now) && behaviour(&instance.assignment.template) == Behaviour::Good
    };
    let serving: std::collections::BTreeSet<u32> =
        instances_of(scene, workload).filter(good).map(|i| i.assignment.replica).collect();
    (instances_of(scene, workload).filter(|instance| instance.is_live()).count(), serving.len())
}

fn limits(scene: &Scene, model: &Model, spec: &Spec) -> Option<Limits> {
    let old = model.workloads.get(&spec.name).filter(|old| old.running && old.replicas == spec.replicas)?;
    let Replicas::Count(replicas) = spec.replicas else { return None };
    let replicas = replicas as usize;
    let quiet = scene.now >= model.placements.changed_at() + std::time::Duration::from_secs(3)
        && model.trust.nodes().values().all(|n| n.hold.is_none());
    // Such an instance has been ready for long enough by the time that it ends.
    let ends_late = matches!(behaviour(&spec.template), Behaviour::CrashLate | Behaviour::Finish);
    if !quiet
        || ends_late
        || !model.calm.is_all_calm(scene)
        || count(scene, &spec.name) != (replicas, replicas)
    {
        return None;
    }
    let update = spec.update;
    let new = &spec.template;
    let exclusive =
        new.exclusive || instances_of(scene, &spec.name).any(|instance| instance.assignment.lease.is_some());
    let needs_room = |t: &Template| {
        t.resources.cpu_millis > 0
            || !t.ports.is_empty()
            || t.gpu.is_some()
            || !t.volumes.is_empty()
            || !t.placement.apart_from.is_empty()
    };
    let old = &old.spec.template;
    let two_packages = [old, new].iter().all(|one| one.code_blobs().next().is_some())
        && !old.code_blobs().eq(new.code_blobs());
    let stops_first = exclusive || needs_room(new) || needs_room(old) || two_packages;
    let unavailable =
        update.max_unavailable.max((stops_first || update.max_surge == Some(0)).into()) as usize;
    let surge =
        if new.exclusive { 0 } else { update.max_surge.map_or(replicas.div_ceil(4), |surge| surge as usize) };
    // A rollback returns to the old revision under the new limits, and that one may overlap.
    let surge = if behaviour(new) == Behaviour::Good {
        surge
    } else {
        update.max_surge.map_or(replicas.div_ceil(4), |s| s as usize)
    };
    Some(Limits { most_running: replicas + surge, fewest_serving: replicas.saturating_sub(unavailable) })
}
