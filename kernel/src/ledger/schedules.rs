//! Schedules are declared, and their slots become jobs.

use super::execution::{may_run, submit};
use super::state::Ledger;
use crate::api::{AppliedSchedule, Reply};
use crate::base::{Error, ErrorCode, Name};
use crate::cluster::{Detail, Step};
use crate::features::schedules::ScheduleCommand;
use crate::limits;
use crate::model::{AppVersion, JobId, Overlap, ScheduleSpec};

pub(super) fn run(ledger: &mut Ledger, step: &mut Step, command: ScheduleCommand) -> Result<Reply, Error> {
    match command {
        ScheduleCommand::Apply { specs, app_version } => {
            return apply(ledger, step, specs, app_version).map(Reply::AppliedSchedules);
        }
        ScheduleCommand::SetPaused { name, paused } => ledger.schedules.set_paused(step, &name, paused)?,
        ScheduleCommand::Remove(name) => ledger.schedules.remove(step, &name)?,
        ScheduleCommand::Run(name) => {
            let job = make_job(ledger, step, &name, step.time_ms)?;
            step.record("run", &name, Detail::Nothing);
            return Ok(Reply::Submitted(vec![job]));
        }
        ScheduleCommand::Fire { name, since_ms, slot_ms } => fire(ledger, step, &name, (since_ms, slot_ms))?,
    }
    Ok(Reply::Done)
}

fn apply(
    ledger: &mut Ledger,
    step: &mut Step,
    specs: Vec<ScheduleSpec>,
    version: Option<AppVersion>,
) -> Result<Vec<AppliedSchedule>, Error> {
    let new = specs.iter().filter(|spec| !ledger.schedules.contains_key(spec.name())).count();
    if ledger.schedules.len() + new > limits::SCHEDULES {
        return Err(ErrorCode::Limit.with(format!("a cluster holds at most {} schedules", limits::SCHEDULES)));
    }
    for spec in &specs {
        may_run(&ledger.packages, &ledger.blobs, &spec.submission())?;
    }
    let apply = |spec: ScheduleSpec| {
        let lacking = ledger.nodes.lacking(&spec.kind.template);
        let mut applied = ledger.schedules.apply(step, spec, version.as_ref());
        applied.warnings.extend(lacking);
        applied
    };
    Ok(specs.into_iter().map(apply).collect())
}

/// A slot whose job the queue refuses stays due.
fn fire(
    ledger: &mut Ledger,
    step: &mut Step,
    name: &Name,
    span @ (_, slot_ms): (u64, u64),
) -> Result<(), Error> {
    let row = ledger.schedules.find(name)?;
    if row.paused || row.has_dealt_with(slot_ms) {
        return Ok(());
    }
    let skipped = row.spec.overlap == Overlap::Skip && row.unfinished(&ledger.jobs).next().is_some();
    step.actor = format!("schedule {name}");
    if !skipped && let Err(error) = make_job(ledger, step, name, slot_ms) {
        ledger.schedules.on_refusal(step, name, &error);
        return Ok(());
    }
    ledger.schedules.on_slot(step, name, span, skipped);
    Ok(())
}

fn make_job(ledger: &mut Ledger, step: &mut Step, name: &Name, slot_ms: u64) -> Result<JobId, Error> {
    let row = ledger.schedules.find(name)?;
    let overlap = row.spec.overlap;
    let mut earlier = Vec::from_iter(row.unfinished(&ledger.jobs));
    let mut submission = row.spec.submission();
    submission.orders[0].ties.get_or_insert_default().slot = Some((name.clone(), slot_ms));

    let job = submit(ledger, step, vec![submission])?[0];
    match overlap {
        Overlap::Skip => {}
        Overlap::Allow => earlier.clear(),
        Overlap::Replace => earlier.drain(..).try_for_each(|earlier| ledger.jobs.cancel(step, earlier))?,
    }
    ledger.schedules.on_job(step, name, (job, slot_ms), earlier);
    Ok(job)
}
