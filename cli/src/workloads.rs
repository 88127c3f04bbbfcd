//! The commands about workloads and their instances.

use std::path::PathBuf;

use clap::Subcommand;
use moorline::{
    Error, ErrorCode, InstanceInfo, LogLine, Logs, Plane, Result, Revision, Workload, WorkloadInfo,
    read_workloads,
};

use crate::output::{Output, note, or_dash, size, table};
use crate::placement::describe_forecast;
use crate::progress::Progress;
use crate::wait::{Wait, settle};

#[derive(Debug, Subcommand)]
pub enum WorkloadVerb {
    /// Read a workload file, with no node running
    Check {
        /// The workload file: TOML or JSON
        file: PathBuf,
    },
    /// Create or update the workloads in a file. It never removes one
    Apply {
        /// Workload files: TOML or JSON
        #[arg(required = true)]
        files: Vec<PathBuf>,
        /// Apply even what equals the last one applied, undoing scale, stop and rollback
        #[arg(long)]
        force: bool,
        /// Only show what would change, and where the replicas would go
        #[arg(long)]
        dry_run: bool,
        /// Apply only if the workload is at this revision; with 0, only if it does not exist
        #[arg(long, value_name = "N")]
        if_revision: Option<Revision>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Print a workload as it now stands, as a JSON file to change and apply
    Definition { workload: String },
    /// List workloads, and how near each is to what was asked
    Workloads,
    /// List instances, waiting ones too
    Ps {
        workload: Option<String>,
        /// Add those that have ended
        #[arg(long, short)]
        all: bool,
    },
    /// Print a workload's output, from all its hosts
    Logs {
        workload: String,
        /// Go on with new output and new instances
        #[arg(long, short)]
        follow: bool,
        /// Only this replica
        #[arg(long, value_name = "N")]
        replica: Option<u32>,
    },
    /// Set a workload's number of replicas
    Scale {
        workload: String,
        /// How many
        replicas: u32,
        #[command(flatten)]
        wait: Wait,
    },
    /// Stop a workload, and keep it and its logs
    Stop(Target),
    /// Start a stopped workload
    Start(Target),
    /// Stop a workload and remove it
    Unload(Target),
    /// Return a workload to the revision before this one
    Rollback(Target),
}

#[derive(Debug, clap::Args)]
pub struct Target {
    workload: String,
    #[command(flatten)]
    wait: Wait,
}

pub async fn run(verb: WorkloadVerb, plane: impl AsyncFn() -> Result<Plane>, out: Output) -> Result<()> {
    match verb {
        WorkloadVerb::Check { file } => {
            let workloads = read_workloads(file)?;
            out.show(&workloads, || {
                workloads.iter().map(|w| format!("{}: valid", w.name())).collect::<Vec<_>>().join("\n")
            });
        }
        WorkloadVerb::Apply { files, force, dry_run, if_revision, wait } => {
            let mut workloads = read_all(&files)?;
            if let Some(revision) = if_revision {
                let several = |_| {
                    Error::new(
                        ErrorCode::Invalid,
                        "--if-revision quotes the revision of one workload; apply them one at a time",
                    )
                };
                let [only] = <[Workload; 1]>::try_from(workloads).map_err(several)?;
                workloads = vec![only.if_revision(revision)];
            }
            let plane = plane().await?;
            let applied =
                Progress::during("applying", plane.apply_all(workloads).force(force).dry_run(dry_run))
                    .await?;
            for one in &applied {
                for warning in &one.warnings {
                    note(format_args!("warning: {}: {warning}", one.workload));
                }
                for volume in &one.new_volumes {
                    note(format_args!("{}: the volume `{volume}` is new, and starts empty", one.workload));
                }
                for volume in &one.unused_volumes {
                    note(format_args!(
                        "warning: {}: the volume `{volume}` is left unused, with its data",
                        one.workload
                    ));
                }
            }
            if !dry_run {
                settle(&plane, &applied.iter().map(|a| a.workload.as_str()).collect::<Vec<_>>(), wait)
                    .await?;
            }
            let would = if dry_run { "would be " } else { "" };
            let lines = applied.iter().map(|a| {
                let forecast = a.placement.as_ref().map(describe_forecast).unwrap_or_default();
                format!("{}: {would}{} (revision {}){forecast}", a.workload, a.change, a.revision)
            });
            out.show(&applied, || lines.collect::<Vec<_>>().join("\n"));
        }
        WorkloadVerb::Definition { workload } => {
            let workload = plane().await?.definition(&workload).await?;
            out.show_unmarked(&workload, || {
                serde_json::to_string_pretty(&workload).expect("it is plain data")
            });
            if let Some(revision) = workload.quoted_revision() {
                note(format_args!("this is revision {revision}; apply it with --if-revision {revision}"));
            }
        }
        WorkloadVerb::Workloads => {
            let workloads = plane().await?.workloads().await?;
            let row = |w: &WorkloadInfo| {
                let ready = format!("{}/{}", w.ready, w.replicas);
                [
                    w.name.clone(),
                    w.state.to_string(),
                    ready,
                    w.updated.to_string(),
                    w.revision.to_string(),
                    or_dash(w.reasons.first()),
                ]
            };
            out.show(&workloads, || {
                table(
                    ["WORKLOAD", "STATE", "READY", "UPDATED", "REVISION", "REASON"],
                    workloads.iter().map(row),
                )
            });
        }
        WorkloadVerb::Ps { workload, all } => {
            let plane = plane().await?;
            let workload = workload.as_deref();
            let instances =
                if all { plane.all_instances(workload).await } else { plane.instances(workload).await }?;
            out.show(&instances, || describe_instances(&instances));
        }
        WorkloadVerb::Logs { workload, follow, replica } => {
            print_logs(
                replica.into_iter().fold(plane().await?.logs(&workload).follow(follow), Logs::replica),
                follow,
                out,
            )
            .await?;
        }
        WorkloadVerb::Scale { workload, replicas, wait } => {
            let scale = async |plane: &Plane, name: &str| plane.scale(name, replicas).await;
            change(plane().await?, Target { workload, wait }, "scaled", scale, out).await?;
        }
        WorkloadVerb::Stop(target) => change(plane().await?, target, "stopped", Plane::stop, out).await?,
        WorkloadVerb::Start(target) => change(plane().await?, target, "started", Plane::start, out).await?,
        WorkloadVerb::Unload(target) => {
            change(plane().await?, target, "unloaded", Plane::unload, out).await?
        }
        WorkloadVerb::Rollback(target) => {
            change(plane().await?, target, "rolled back", Plane::rollback, out).await?
        }
    }
    Ok(())
}

/// Reports the problems of every file, not only of the first.
pub fn read_all(files: &[PathBuf]) -> Result<Vec<Workload>> {
    let mut workloads = Vec::new();
    let mut problems = Vec::new();
    for file in files {
        match read_workloads(file) {
            Ok(read) => workloads.extend(read),
            Err(error) => problems.push(error.to_string()),
        }
    }
    if problems.is_empty() {
        Ok(workloads)
    } else {
        Err(moorline::Error::new(ErrorCode::InvalidFile, problems.join("\n")))
    }
}

async fn change(
    plane: Plane,
    Target { workload, wait }: Target,
    done: &str,
    act: impl AsyncFn(&Plane, &str) -> Result<()>,
    out: Output,
) -> Result<()> {
    act(&plane, &workload).await?;
    match settle(&plane, &[&workload], wait).await {
        // That is how an unloaded workload ends.
        Err(error) if error.code() == ErrorCode::NotFound => {}
        result => result?,
    }
    out.done(format_args!("{workload}: {done}"));
    Ok(())
}

pub fn describe_instances(instances: &[InstanceInfo]) -> String {
    let row = |i: &InstanceInfo| {
        let ports: Vec<_> = i.ports.iter().map(|(name, port)| format!("{name}={port}")).collect();
        [
            i.workload.clone(),
            i.replica.to_string(),
            or_dash(i.node_name.as_ref()),
            i.state.to_string(),
            or_dash(i.fence),
            i.revision.to_string(),
            i.restarts.to_string(),
            or_dash(i.cpu.map(|cores| format!("{cores:.2}"))),
            or_dash(i.memory.map(size)),
            or_dash((!ports.is_empty()).then(|| ports.join(","))),
            or_dash(i.reason.as_ref()),
        ]
    };
    let header = [
        "WORKLOAD", "REPLICA", "NODE", "STATE", "FENCE", "REVISION", "RESTARTS", "CPU", "MEMORY", "PORTS",
        "REASON",
    ];
    table(header, instances.iter().map(row))
}

pub fn describe_line(line: &LogLine) -> String {
    format!("{}/{} | {}", line.workload, line.replica, line.line)
}

/// A host that is out of reach is a warning, unless that leaves nothing to show.
async fn print_logs(mut logs: Logs, follow: bool, out: Output) -> Result<()> {
    let mut printed = false;
    let mut missed = None;
    while let Some(line) = logs.next().await {
        match line {
            Ok(line) => {
                out.stream(&line, || describe_line(&line));
                printed = true;
            }
            Err(error) if error.code() == ErrorCode::Unreachable => {
                note(format_args!("warning: {}", missed.insert(error)))
            }
            Err(error) => return Err(error),
        }
    }
    missed.filter(|_| !printed && !follow).map_or(Ok(()), Err)
}
