//! `ps`, `top` and `logs`: the commands that look at instances.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use clap::{Subcommand, ValueEnum};
use moorline::{
    Error, ErrorCode, InstanceInfo, InstanceState, LogLine, Logs, Plane, Result, ScheduleInfo, parse_lifetime,
};

use crate::exec;
use crate::output::{Output, note, or_dash, size, table};

const TOP_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug, Subcommand)]
pub enum InstanceVerb {
    /// List instances, waiting ones too
    Ps {
        workload: Option<String>,
        /// Add those that have ended
        #[arg(long, short)]
        all: bool,
    },
    /// Show what each running instance uses, the busiest first
    Top {
        workload: Option<String>,
        /// What decides the order
        #[arg(long, default_value = "cpu")]
        sort: Use,
        /// Show it again every two seconds
        #[arg(long, short)]
        watch: bool,
    },
    /// Print a workload's output from all its hosts, merged by time
    Logs(LogFlags),
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Use {
    Cpu,
    Memory,
}

#[derive(Debug, clap::Args)]
pub struct LogFlags {
    #[arg(value_name = "WORKLOAD[/REPLICA]")]
    workload: String,
    /// Go on with new output and new instances
    #[arg(long, short)]
    follow: bool,
    /// Only this replica
    #[arg(long, value_name = "N")]
    replica: Option<u32>,
    /// Of what has been written so far, only the last lines
    #[arg(long, short = 'n', value_name = "LINES")]
    tail: Option<usize>,
    /// Only what was written since then: an age such as 10m, or a time in UTC such as 2030-01-31T12:00:00Z
    #[arg(long, value_name = "AGE|TIME", value_parser = moment)]
    since: Option<SystemTime>,
    /// Show when each line was written
    #[arg(long, short)]
    timestamps: bool,
}

fn moment(text: &str) -> Result<SystemTime, &'static str> {
    let ago = parse_lifetime(text).map(|age| SystemTime::now() - age);
    ago.or_else(|_| humantime::parse_rfc3339_weak(text))
        .map_err(|_| "write an age such as 10m, or a time in UTC such as 2030-01-31T12:00:00Z")
}

pub async fn run(verb: InstanceVerb, plane: &Plane, out: Output) -> Result<()> {
    match verb {
        InstanceVerb::Ps { workload, all } => {
            let workload = workload.as_deref();
            let instances =
                if all { plane.all_instances(workload).await } else { plane.instances(workload).await }?;
            out.show(&instances, || describe(&instances));
            Ok(())
        }
        InstanceVerb::Top { workload, sort, watch } => {
            top(workload.as_deref(), sort, watch, plane, out).await
        }
        InstanceVerb::Logs(flags) => logs(flags, plane, out).await,
    }
}

pub fn describe(instances: &[InstanceInfo]) -> String {
    let row = |one: &InstanceInfo| {
        let ports: Vec<_> = one.ports.iter().map(|(name, port)| format!("{name}={port}")).collect();
        [
            one.workload.clone(),
            one.replica.to_string(),
            or_dash(one.node_name.as_ref()),
            one.state.to_string(),
            or_dash(one.fence),
            one.revision.to_string(),
            one.restarts.to_string(),
            or_dash(one.cpu.map(|cores| format!("{cores:.2}"))),
            or_dash(one.memory.map(size)),
            or_dash((!ports.is_empty()).then(|| ports.join(","))),
            or_dash(one.reason.as_ref()),
        ]
    };
    let header = [
        "WORKLOAD", "REPLICA", "NODE", "STATE", "FENCE", "REVISION", "RESTARTS", "CPU", "MEMORY", "PORTS",
        "REASON",
    ];
    table(header, instances.iter().map(row))
}

async fn top(workload: Option<&str>, sort: Use, watch: bool, plane: &Plane, out: Output) -> Result<()> {
    let row = |one: &InstanceInfo| {
        let spent =
            one.cpu_seconds.map(|seconds| humantime::format_duration(Duration::from_secs(seconds as u64)));
        [
            format!("{}/{}", one.workload, one.replica),
            or_dash(one.node_name.as_ref()),
            or_dash(one.cpu.map(|cores| format!("{cores:.2}"))),
            or_dash(one.memory.map(size)),
            or_dash(spent),
            one.restarts.to_string(),
        ]
    };
    let amount = |one: &InstanceInfo| match sort {
        Use::Cpu => one.cpu.unwrap_or(0.0),
        Use::Memory => one.memory.unwrap_or(0) as f64,
    };
    loop {
        let mut running = plane.instances(workload).await?;
        running.retain(|one| matches!(one.state, InstanceState::Running | InstanceState::Stopping));
        running.sort_by(|a, b| amount(b).total_cmp(&amount(a)));
        if watch && !out.json && io::stdout().is_terminal() {
            let _ = io::stdout().write_all(b"\x1b[H\x1b[2J");
        }
        let header = ["INSTANCE", "NODE", "CPU", "MEMORY", "CPU TIME", "RESTARTS"];
        out.stream(&running, || table(header, running.iter().map(row)));
        if !watch {
            return Ok(());
        }
        tokio::time::sleep(TOP_EVERY).await;
    }
}

pub fn describe_line(line: &LogLine) -> String {
    format!("{}/{} | {}", line.workload, line.replica, line.line)
}

fn written(line: &LogLine) -> String {
    // A host chooses the times of its lines, and humantime cannot show a year past 9999.
    let time = line.time_ms.map(|ms| UNIX_EPOCH + Duration::from_millis(ms.min(253_402_300_799_000)));
    or_dash(time.map(humantime::format_rfc3339_millis))
}

/// A host that is out of reach is a warning, unless that leaves nothing to show.
async fn logs(flags: LogFlags, plane: &Plane, out: Output) -> Result<()> {
    let (workload, replica) = exec::instance(&flags.workload)?;
    if replica.is_some() && flags.replica.is_some() {
        return Err(Error::new(
            ErrorCode::Invalid,
            "name the replica once, after the slash or with --replica",
        ));
    }
    let mut logs = plane.logs(workload).follow(flags.follow);
    logs = flags.replica.or(replica).into_iter().fold(logs, Logs::replica);
    logs = flags.tail.into_iter().fold(logs, Logs::tail);
    logs = flags.since.into_iter().fold(logs, Logs::since);
    let mut printed = false;
    let mut missed: Option<Error> = None;
    while let Some(line) = logs.next().await {
        match line {
            Ok(line) => {
                out.stream(&line, || match flags.timestamps {
                    true => format!("{} {}", written(&line), describe_line(&line)),
                    false => describe_line(&line),
                });
                printed = true;
            }
            Err(error) if error.code() == ErrorCode::Unreachable => {
                // Each past instance of a replica on one host gives the same one.
                if missed.as_ref().is_none_or(|last| last.message() != error.message()) {
                    note(format_args!("warning: {error}"));
                }
                missed = Some(error);
            }
            Err(error) if error.code() == ErrorCode::NotFound => {
                let Ok(ScheduleInfo { last_job: Some(job), .. }) = plane.schedule_info(workload).await else {
                    return Err(error);
                };
                let why =
                    format!("`{workload}` is a schedule; for its last job, run `moorline job logs {job}`");
                return Err(Error::new(ErrorCode::NotFound, why));
            }
            Err(error) => return Err(error),
        }
    }
    missed.filter(|_| !printed && !flags.follow).map_or(Ok(()), Err)
}
