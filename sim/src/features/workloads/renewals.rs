//! A restart, or a secret that rolls, replaces the instances that were there. An update that fails is rolled back.

use std::collections::BTreeMap;

use moorline_kernel::base::Name;
use moorline_kernel::ledger::{Ledger, WorkloadCommand, WorkloadRow};
use moorline_kernel::model::{Assignment, Fence, SecretName};

use crate::features::jobs::queue::Queue;
use crate::features::placement::rules::has_company;
use crate::machine::Machine;
use crate::machine::runtime::{Instance, behaviour};
use crate::model::Model;
use crate::ports::scene::Scene;
use crate::scenario::Behaviour;

/// For a workload, or one replica of it, the last fence that had started before it was to be replaced.
#[derive(Default)]
pub(crate) struct Renewals(BTreeMap<(Name, Option<u32>), Fence>);

impl Renewals {
    pub fn note_command(&mut self, scene: &Scene, model: &Model, command: &WorkloadCommand) {
        match command {
            WorkloadCommand::Restart { workload, replica } => {
                let row = scene.whole_ledger().and_then(|ledger| ledger.workloads.get(workload));
                if replica.is_some() || row.is_some_and(|row| row.gate.is_none()) {
                    self.renew(model, workload, *replica);
                }
            }
            // Each may return to the revision that the old instances have.
            WorkloadCommand::Rollback { workload } | WorkloadCommand::Abandon { workload, .. } => {
                self.0.remove(&(workload.clone(), None));
            }
            WorkloadCommand::Apply { specs, .. } => {
                for spec in specs {
                    self.0.remove(&(spec.name.clone(), None));
                }
            }
            _ => {}
        }
    }

    pub fn note_roll(&mut self, scene: &Scene, model: &Model, secret: &SecretName) {
        for (name, row) in scene.whole_ledger().into_iter().flat_map(|ledger| ledger.workloads.iter()) {
            if row.templates.values().all(|template| template.secret_names().any(|one| one == secret)) {
                self.renew(model, name, None);
            }
        }
    }

    fn renew(&mut self, model: &Model, name: &Name, replica: Option<u32>) {
        if let Some((last, _)) = model.placements.all().iter().rfind(|(_, one)| one.launched)
            && model.workloads.get(name).is_some_and(|workload| workload.running)
        {
            self.0.insert((name.clone(), replica), *last);
        }
    }

    pub fn replaces(&self, Assignment { fence, workload, replica, .. }: &Assignment) -> bool {
        let mut asked =
            [None, Some(*replica)].into_iter().filter_map(|one| self.0.get(&(workload.clone(), one)));
        asked.any(|last| fence <= last)
    }
}

/// A version that never gets ready is still being tried, although there is one to go back to.
pub(crate) fn unsettled_update(queue: &Queue, row: &WorkloadRow, core: &[&Machine]) -> Result<(), String> {
    let template = row.template();
    let Some(settled) = row.settled.and_then(|revision| row.templates.get(&revision)) else { return Ok(()) };
    let mut instances = core.iter().flat_map(|machine| machine.runtime.instances().values());
    if row.spec.update.auto_rollback
        && matches!(behaviour(template), Behaviour::Crash | Behaviour::Hang)
        && settled != template
        && !queue.is_revoked(settled)
        && instances
            .any(|one| one.assignment.workload == row.spec.name && one.assignment.template == *template)
    {
        return Err(format!(
            "revision {} of `{}` fails, and is not rolled back",
            row.revision, row.spec.name
        ));
    }
    Ok(())
}

/// Whether an instance is to be replaced although it may serve: it was restarted, or its company has left it.
pub(crate) fn awaits_replacement(ledger: &Ledger, machine: &Machine, instance: &Instance) -> bool {
    ledger.instances.get(&instance.run.fence).is_some_and(|row| row.restart.is_some())
        || !has_company(machine, &instance.assignment.template)
}
