//! `schedule`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;
use moorline::{Plane, Result, ScheduleInfo, read_schedules};

use crate::output::{Output, date, note, or_dash, table};
use crate::progress::Progress;

#[derive(Debug, Subcommand)]
pub enum ScheduleVerb {
    /// Create or update the schedules in a file. It never removes one
    Apply {
        /// A job file, with `cron` and `timezone`, or with `every`
        file: PathBuf,
    },
    /// List the schedules, with their next slots
    Ls,
    /// Show one
    Show { name: String },
    /// Have it make no jobs for now
    Pause { name: String },
    /// Have it go on with its next slot
    Resume { name: String },
    /// Make one of its jobs now
    Run { name: String },
    /// Remove it. The jobs that it has made go on
    #[command(alias = "remove")]
    Rm { name: String },
}

pub async fn run(verb: ScheduleVerb, plane: impl AsyncFn() -> Result<Plane>, out: Output) -> Result<()> {
    match verb {
        ScheduleVerb::Apply { file } => {
            let schedules = read_schedules(file)?;
            let applied = Progress::during("applying", plane().await?.schedule_all(schedules)).await?;
            for one in &applied {
                for warning in &one.warnings {
                    note(format_args!("warning: {}: {warning}", one.schedule));
                }
            }
            let lines = applied.iter().map(|one| format!("{}: {}", one.schedule, one.change));
            out.show(&applied, || Vec::from_iter(lines).join("\n"));
        }
        ScheduleVerb::Ls => {
            let all = plane().await?.schedules().await?;
            let row = |one: &ScheduleInfo| {
                [
                    one.name.clone(),
                    when(one),
                    next(one),
                    or_dash(one.last_job),
                    or_dash(one.last_success_ms.map(date)),
                    or_dash(one.problem.as_ref()),
                ]
            };
            out.show(&all, || {
                table(["NAME", "WHEN", "NEXT", "LAST JOB", "LAST SUCCESS", "PROBLEM"], all.iter().map(row))
            });
        }
        ScheduleVerb::Show { name } => {
            let info = plane().await?.schedule_info(&name).await?;
            out.show(&info, || describe(&info));
        }
        ScheduleVerb::Pause { name } => {
            plane().await?.pause_schedule(&name).await?;
            out.done(format_args!("{name}: paused"));
        }
        ScheduleVerb::Resume { name } => {
            plane().await?.resume_schedule(&name).await?;
            out.done(format_args!("{name}: resumed"));
        }
        ScheduleVerb::Run { name } => {
            let job = plane().await?.run_schedule(&name).await?.info().await?;
            out.show(&job, || format!("job {}: {}", job.id, job.state));
        }
        ScheduleVerb::Rm { name } => {
            plane().await?.remove_schedule(&name).await?;
            out.done(format_args!("{name}: removed"));
        }
    }
    Ok(())
}

pub fn when(info: &ScheduleInfo) -> String {
    match info.every_ms {
        Some(period) => format!("every {}", humantime::format_duration(Duration::from_millis(period))),
        None => format!("{} ({})", or_dash(info.cron.as_ref()), or_dash(info.timezone.as_ref())),
    }
}

pub fn next(info: &ScheduleInfo) -> String {
    if info.paused { "paused".into() } else { or_dash(info.next_ms.map(date)) }
}

fn describe(info: &ScheduleInfo) -> String {
    let runtime = Some(&info.runtime).filter(|runtime| *runtime != "process");
    let slot = info.last_slot_ms.map(|slot| format!(", for {}", date(slot))).unwrap_or_default();
    let facts = [
        (
            "runs",
            Some(Vec::from_iter(runtime.into_iter().chain(&info.command).map(String::as_str)).join(" ")),
        ),
        ("next", Some(next(info))),
        ("overlap", Some(format!("{}; {} slots were skipped", info.overlap, info.skipped))),
        ("catch up", Some(info.catch_up.to_string())),
        ("last job", info.last_job.map(|job| format!("{job}{slot}"))),
        ("succeeded", info.last_success_ms.map(date)),
        ("problem", info.problem.clone()),
    ];
    let lines = facts
        .into_iter()
        .filter_map(|(key, value)| Some(format!("\n{key:10} {}", value?.replace('\n', "\\n"))));
    format!("{}: {}{}", info.name, when(info), lines.collect::<String>())
}
