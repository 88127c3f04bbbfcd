//! The commands that show or change a workload by its name.

use clap::Subcommand;
use moorline::{ErrorCode, Plane, Result, RevisionInfo, WorkloadInfo};

use crate::output::{Output, date, note, or_dash, table};
use crate::wait::{Wait, settle};

#[derive(Debug, Subcommand)]
pub enum WorkloadVerb {
    /// Print a workload as it now stands, as a TOML file
    Show { workload: String },
    /// List a workload's latest revisions, with who changed what
    History { workload: String },
    /// Print a workload as it now stands, as a JSON file to change and apply
    Definition { workload: String },
    /// List workloads, and how near each is to what was asked
    Workloads,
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
    /// Replace a workload's instances, within its update limits
    Restart {
        #[command(flatten)]
        target: Target,
        /// Only this replica
        #[arg(long, value_name = "N")]
        replica: Option<u32>,
    },
    /// Let an update go on past its canaries
    Promote(Target),
}

#[derive(Debug, clap::Args)]
pub struct Target {
    workload: String,
    #[command(flatten)]
    wait: Wait,
}

pub async fn run(verb: WorkloadVerb, plane: &Plane, out: Output) -> Result<()> {
    match verb {
        WorkloadVerb::Show { workload } => {
            let workload = plane.definition(&workload).await?;
            let text = if out.json { String::new() } else { workload.to_toml()? };
            out.show_unmarked(&workload, || text.trim_end().into());
        }
        WorkloadVerb::History { workload } => {
            let revisions = plane.history(&workload).await?;
            out.show(&revisions, || describe_history(&revisions));
        }
        WorkloadVerb::Definition { workload } => {
            let workload = plane.definition(&workload).await?;
            out.show_unmarked(&workload, || {
                serde_json::to_string_pretty(&workload).expect("it is plain data")
            });
            if let Some(revision) = workload.quoted_revision() {
                note(format_args!("this is revision {revision}; apply it with --if-revision {revision}"));
            }
        }
        WorkloadVerb::Workloads => {
            let workloads = plane.workloads().await?;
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
        WorkloadVerb::Scale { workload, replicas, wait } => {
            let scale = async |plane: &Plane, name: &str| plane.scale(name, replicas).await;
            change(plane, Target { workload, wait }, "scaled", scale, out).await?;
        }
        WorkloadVerb::Restart { target, replica } => {
            let restart = async |plane: &Plane, name: &str| match replica {
                Some(replica) => plane.restart_replica(name, replica).await,
                None => plane.restart(name).await,
            };
            let done = if target.wait.is_asked() { "restarted" } else { "restarting" };
            change(plane, target, done, restart, out).await?;
        }
        WorkloadVerb::Promote(target) => change(plane, target, "promoted", Plane::promote, out).await?,
        WorkloadVerb::Stop(target) => change(plane, target, "stopped", Plane::stop, out).await?,
        WorkloadVerb::Start(target) => change(plane, target, "started", Plane::start, out).await?,
        WorkloadVerb::Unload(target) => change(plane, target, "unloaded", Plane::unload, out).await?,
        WorkloadVerb::Rollback(target) => change(plane, target, "rolled back", Plane::rollback, out).await?,
    }
    Ok(())
}

async fn change(
    plane: &Plane,
    Target { workload, wait }: Target,
    done: &str,
    act: impl AsyncFn(&Plane, &str) -> Result<()>,
    out: Output,
) -> Result<()> {
    act(plane, &workload).await?;
    match settle(plane, &[&workload], wait).await {
        // That is how an unloaded workload ends.
        Err(error) if error.code() == ErrorCode::NotFound => {}
        result => result?,
    }
    out.done(format_args!("{workload}: {done}"));
    Ok(())
}

fn describe_history(revisions: &[RevisionInfo]) -> String {
    let row = |one: &RevisionInfo| {
        [
            one.revision.to_string(),
            or_dash(one.time_ms.map(date)),
            or_dash(one.actor.as_ref()),
            or_dash(one.cause.as_ref()),
            or_dash((!one.changed.is_empty()).then(|| one.changed.join(","))),
            or_dash(standing(one)),
        ]
    };
    table(["REVISION", "WHEN", "WHO", "CAUSE", "CHANGED", "STATE"], revisions.iter().map(row))
}

pub fn standing(revision: &RevisionInfo) -> Option<String> {
    match &revision.failure {
        _ if revision.current => Some("current".into()),
        Some(why) => Some(format!("failed: {why}")),
        None => revision.rollback_target.then(|| "rollback goes here".into()),
    }
}
