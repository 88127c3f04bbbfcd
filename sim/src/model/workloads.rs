//! The workloads, as the operator last set them.

use std::collections::BTreeMap;

use moorline_kernel::base::Name;
use moorline_kernel::ledger::WorkloadCommand;
use moorline_kernel::model::{AppVersion, Replicas, Spec};

#[derive(Default)]
pub(crate) struct Workloads {
    workloads: BTreeMap<Name, Workload>,
    has_followers: bool,
    /// The version of the last application to apply each.
    appliers: BTreeMap<Name, AppVersion>,
}

#[derive(Clone)]
pub(crate) struct Workload {
    pub spec: Spec,
    pub replicas: Replicas,
    pub running: bool,
}

impl Workloads {
    pub fn all(&self) -> &BTreeMap<Name, Workload> {
        &self.workloads
    }

    pub fn get(&self, name: &Name) -> Option<&Workload> {
        self.workloads.get(name)
    }

    /// Whether any workload has ever had a `together_with`.
    pub fn has_followers(&self) -> bool {
        self.has_followers
    }

    fn would_wait_for_itself(&self, specs: &[Spec]) -> bool {
        let spec_of = |name: &Name| {
            specs.iter().find(|spec| spec.name == *name).or(self.get(name).map(|old| &old.spec))
        };
        specs.iter().any(|start| {
            let mut reached = Vec::from_iter(start.after.iter().flatten());
            let mut next = 0;
            while let Some(name) = reached.get(next).copied() {
                next += 1;
                for other in spec_of(name).into_iter().flat_map(|spec| spec.after.iter().flatten()) {
                    if !reached.contains(&other) {
                        reached.push(other);
                    }
                }
            }
            reached.contains(&&start.name)
        })
    }

    pub fn apply(&mut self, command: &WorkloadCommand) {
        let is_circular =
            matches!(command, WorkloadCommand::Apply { specs, .. } if self.would_wait_for_itself(specs));
        let mut edit = |name: &Name, edit: &dyn Fn(&mut Workload)| {
            if let Some(workload) = self.workloads.get_mut(name) {
                edit(workload);
            }
        };
        match command {
            WorkloadCommand::Apply { .. } if is_circular => {}
            WorkloadCommand::Apply { specs, force, terms } => {
                let version = terms.as_ref().and_then(|terms| terms.app_version.as_ref());
                for spec in specs {
                    let applier = self.appliers.get(&spec.name).filter(|_| !force);
                    if applier.zip(version).is_some_and(|(theirs, own)| theirs.outranks(own).is_some()) {
                        continue;
                    }
                    self.appliers.extend(version.map(|version| (spec.name.clone(), version.clone())));
                    self.has_followers |= !spec.template.placement.together_with.is_empty();
                    if *force || self.workloads.get(&spec.name).is_none_or(|old| old.spec != *spec) {
                        self.workloads.insert(
                            spec.name.clone(),
                            Workload { spec: spec.clone(), replicas: spec.replicas, running: true },
                        );
                    }
                }
            }
            WorkloadCommand::Scale { workload, replicas } => edit(workload, &|w| {
                if w.spec.template.volumes.is_empty() || matches!(replicas, Replicas::Count(0 | 1)) {
                    w.replicas = *replicas
                }
            }),
            WorkloadCommand::Stop { workload } => edit(workload, &|w| w.running = false),
            WorkloadCommand::Start { workload } => edit(workload, &|w| w.running = true),
            WorkloadCommand::Unload { workload } => {
                self.workloads.remove(workload);
                self.appliers.remove(workload);
            }
            WorkloadCommand::Rollback { .. }
            | WorkloadCommand::Abandon { .. }
            | WorkloadCommand::Settle { .. }
            | WorkloadCommand::Restart { .. }
            | WorkloadCommand::Promote { .. } => {}
        }
    }
}
