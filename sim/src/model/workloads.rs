//! The workloads, as the operator last set them.

use std::collections::BTreeMap;

use moorline_kernel::base::Name;
use moorline_kernel::ledger::WorkloadCommand;
use moorline_kernel::model::{Replicas, Spec};

#[derive(Default)]
pub(crate) struct Workloads {
    workloads: BTreeMap<Name, Workload>,
    has_followers: bool,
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

    pub fn apply(&mut self, command: &WorkloadCommand) {
        let mut edit = |name: &Name, edit: &dyn Fn(&mut Workload)| {
            if let Some(workload) = self.workloads.get_mut(name) {
                edit(workload);
            }
        };
        match command {
            WorkloadCommand::Apply { specs, force } => {
                for spec in specs {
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
            }
            WorkloadCommand::Rollback { .. }
            | WorkloadCommand::Abandon { .. }
            | WorkloadCommand::Settle { .. } => {}
        }
    }
}
