//! The leader's steps for workloads that are held back. Each follows from the ledger and from what is ready, so any
//! leader carries on.

use crate::api::JobState;
use crate::features::jobs::JobCommand;
use crate::features::workloads::{GateCommand, Goal};
use crate::ledger::{Command, Ledger};
use crate::scheduler::Schedule;

pub(super) fn plan(ledger: &Ledger, schedule: &Schedule) -> Vec<Command> {
    let workloads = &ledger.workloads;
    let mut plan = Vec::new();
    for (name, job) in workloads.before_jobs() {
        let is_wanted = || {
            workloads
                .get(name)
                .is_some_and(|row| row.goal == Goal::Running && row.awaited_job() == Some(*job))
        };
        match ledger.jobs.get(job).map(|row| row.state()) {
            // One that has begun is left to finish, since half a migration is worse than a needless one.
            Some(JobState::Running) => {}
            Some(JobState::Queued) if is_wanted() => {}
            Some(JobState::Queued) => plan.push(Command::Job(JobCommand::Cancel(*job))),
            _ => plan.push(Command::Gate(name.clone(), GateCommand::Conclude)),
        }
    }
    for (name, row) in workloads.gated().filter(|(_, row)| row.goal == Goal::Running) {
        if row.awaits_others() {
            if schedule.unready_predecessor(ledger, row).is_none() {
                plan.push(Command::Gate(name.clone(), GateCommand::Proceed));
            }
        } else if let Some(before) = row.spec.before.as_ref().filter(|_| workloads.awaits_its_job(name)) {
            plan.push(Command::Gate(name.clone(), GateCommand::Run(Box::new(before.trusted_job(&row.spec)))));
        }
    }
    plan
}
