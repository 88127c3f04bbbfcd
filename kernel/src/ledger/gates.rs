//! A workload passes what holds it back: the workloads that it comes after, and the job before its update.

use super::execution::submit;
use super::state::Ledger;
use crate::base::{Error, Name};
use crate::cluster::Step;
use crate::features::jobs::End;
use crate::features::workloads::{GateCommand, JobEnd};

pub(super) fn run(
    ledger: &mut Ledger,
    step: &mut Step,
    name: &Name,
    command: GateCommand,
) -> Result<(), Error> {
    match command {
        GateCommand::Proceed => ledger.workloads.proceed(step, &mut ledger.instances, name)?,
        GateCommand::Run(job) if ledger.workloads.awaits_its_job(name) => {
            step.actor = format!("workload {name}");
            match submit(ledger, step, vec![*job]) {
                Ok(ids) => ledger.workloads.on_job_made(step, &mut ledger.instances, name, ids[0]),
                Err(error) => {
                    let why = format!("the job of `update.before` was refused: {}", error.code());
                    ledger.workloads.fail_gate(step, &mut ledger.instances, name, why)?
                }
            }
        }
        GateCommand::Run(_) => {}
        GateCommand::Conclude => {
            let Some(id) = ledger.workloads.before_jobs().get(name) else { return Ok(()) };
            let end = match ledger.jobs.get(id).map(|row| row.end()) {
                Some(None) => return Ok(()),
                Some(Some(End::Succeeded(_))) => JobEnd::Succeeded,
                Some(Some(End::Failed(why))) => JobEnd::Failed(why.clone()),
                Some(Some(End::Cancelled)) => JobEnd::Cancelled,
                None => JobEnd::Failed("its result was pruned".into()),
            };
            ledger.workloads.on_job_ended(step, &mut ledger.instances, name, end)?
        }
    }
    Ok(())
}
