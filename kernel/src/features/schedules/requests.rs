//! Calls about schedules, and what the leader shows of them.

use std::collections::BTreeSet;

use super::leader::next_slot;
use super::state::{ScheduleCommand, ScheduleRow, Schedules};
use crate::api::{Reply, ScheduleInfo, ScheduleRequest};
use crate::base::{Error, ErrorCode};
use crate::cluster::Handling;
use crate::model::{AppVersion, ScheduleSpec, When};

pub(crate) fn handle(
    schedules: &Schedules,
    now_ms: u64,
    request: ScheduleRequest,
) -> Result<Handling<ScheduleCommand>, Error> {
    Ok(Handling::Propose(match request {
        ScheduleRequest::Apply { specs, app_version } => {
            app_version.iter().try_for_each(AppVersion::validate)?;
            let mut names = BTreeSet::new();
            for spec in &specs {
                spec.validate()?;
                if !names.insert(spec.name()) {
                    return Err(
                        ErrorCode::Invalid.with(format!("there are two schedules called `{}`", spec.name()))
                    );
                }
            }
            ScheduleCommand::Apply { specs, app_version }
        }
        ScheduleRequest::List { only } => {
            let infos = match only {
                Some(name) => vec![info(schedules.find(&name)?, now_ms)],
                None => schedules.values().map(|row| info(row, now_ms)).collect(),
            };
            return Ok(Handling::Answer(Reply::Schedules(infos)));
        }
        ScheduleRequest::SetPaused { name, paused } => ScheduleCommand::SetPaused { name, paused },
        ScheduleRequest::Run(name) => ScheduleCommand::Run(name),
        ScheduleRequest::Remove(name) => ScheduleCommand::Remove(name),
    }))
}

fn info(row: &ScheduleRow, now_ms: u64) -> ScheduleInfo {
    let ScheduleSpec { kind, order, when, overlap, catch_up } = &row.spec;
    let (cron, timezone, every_ms) = match when {
        When::Cron { expression, timezone } => (Some(expression.clone()), Some(timezone.clone()), None),
        When::Every(period) => (None, None, Some(period.as_millis() as u64)),
    };
    ScheduleInfo {
        name: kind.name.to_string(),
        cron,
        timezone,
        every_ms,
        overlap: *overlap,
        catch_up: *catch_up,
        paused: row.paused,
        runtime: kind.template.runtime.to_string(),
        command: order.args.clone(),
        next_ms: next_slot(row, now_ms).map(|(_, slot)| slot),
        last_job: row.last_job.map(|(job, _)| job),
        last_slot_ms: row.last_job.map(|(_, slot)| slot),
        last_success_ms: row.last_success_ms,
        skipped: row.skipped,
        problem: row.problem.clone(),
    }
}
