//! `job`.

mod batch;
mod log;
mod submit;

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::Subcommand;
use moorline::{
    Error, ErrorCode, JobHandle, JobId, JobInfo, JobState, Jobs, Plane, Queue, QueueInfo, Result,
    parse_duration,
};
use serde_json::json;
use tokio::sync::Semaphore;

use self::batch::Batch;
use self::log::Sink;
use self::submit::Submit;
use crate::output::{Output, date, file_error, note, or_dash, table};
use crate::progress::Progress;
use crate::wait::Wait;

/// Jobs in a table, unless more are asked for.
const SHOWN: usize = 50;
/// Jobs that are waited for at once.
const WAITS: usize = 256;

#[derive(Debug, Subcommand)]
pub enum JobVerb {
    /// Queue a command, a package or the jobs in a file
    Submit(Box<Submit>),
    /// List jobs, oldest first
    Ls {
        /// Only those that are queued, running, succeeded, failed or cancelled
        #[arg(long)]
        state: Option<JobState>,
        /// Only this many, the newest [default: 50, or all with --json]
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Show one, with its claims, its timings and why it waits
    Show { id: JobId },
    /// Print what it wrote to standard output and standard error
    Logs {
        id: JobId,
        /// Go on until it has finished
        #[arg(long, short)]
        follow: bool,
    },
    /// Wait until it has finished, and exit with 0 only if it succeeded
    Wait {
        id: JobId,
        /// Wait for at most this long. Running out cancels nothing
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    /// Wait for its result, and print that: what it left in MOORLINE_OUTPUT, or what its handler returned
    Output {
        id: JobId,
        /// Write it to this file instead
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// End it, and have its host stop it
    Cancel { id: JobId },
    /// Count the jobs in each state, and show or set the limits on them
    Queue {
        /// How many can be queued or running
        #[arg(long, value_name = "N")]
        capacity: Option<u32>,
        /// How many finished ones are kept
        #[arg(long, value_name = "N")]
        keep: Option<u32>,
        /// For how long
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        keep_for: Option<Duration>,
    },
}

pub async fn run(verb: JobVerb, plane: impl AsyncFn() -> Result<Plane>, out: Output) -> Result<ExitCode> {
    let finished = async |id| {
        let job = plane().await?.job(id);
        Wait { wait: true, timeout: None }.on(job.wait(), async || progress(&job).await).await?;
        Ok::<_, Error>(job)
    };
    match verb {
        JobVerb::Submit(submit) => {
            let Batch { items, is_list } = submit.jobs()?;
            let jobs = Progress::during("submitting", plane().await?.submit_all(items)).await?;
            return submitted(Batch { items: jobs, is_list }, submit.wait, out).await;
        }
        JobVerb::Wait { id, timeout } => {
            let job = plane().await?.job(id);
            let info = Wait { wait: true, timeout }.on(job.wait(), async || progress(&job).await).await?;
            return Ok(conclude(&Batch { items: vec![info], is_list: false }, out));
        }
        JobVerb::Ls { state, limit } => {
            let jobs = state.into_iter().fold(plane().await?.jobs(), Jobs::state);
            let jobs = limit.or((!out.json).then_some(SHOWN)).into_iter().fold(jobs, Jobs::limit).await?;
            out.show(&jobs, || list(&jobs));
            if !out.json && limit.is_none() && jobs.len() == SHOWN {
                note(format_args!("these are the newest {SHOWN}; --limit shows more"));
            }
        }
        JobVerb::Show { id } => {
            plane().await?.job(id).info().await.map(|info| out.show(&info, || describe(&info)))?
        }
        JobVerb::Logs { id, follow } => {
            let sink = if out.json { Sink::Json(out) } else { Sink::Stdout };
            if !log::print(&plane().await?.job(id), follow, sink).await? {
                note(format_args!("job {id} has written nothing, or its host no longer has the log"));
            }
        }
        JobVerb::Output { id, out: Some(file) } => {
            let bytes = save(&finished(id).await?, &file).await?;
            out.show(&json!({"id": id, "bytes": bytes}), || {
                format!("wrote {bytes} bytes to {}", file.display())
            });
        }
        JobVerb::Output { id, out: None } if out.json => {
            let binary =
                |_| Error::new(ErrorCode::Invalid, "the output is not text; write it to a file with --out");
            let text = String::from_utf8(finished(id).await?.result().await?).map_err(binary)?;
            out.show(&json!({"id": id, "bytes": text.len(), "output": text}), String::new);
        }
        JobVerb::Output { id, out: None } => Sink::Stdout.pass(&finished(id).await?.result().await?),
        JobVerb::Cancel { id } => {
            let job = plane().await?.job(id);
            job.cancel().await?;
            out.show(&job.info().await?, || format!("job {id}: cancelled"));
        }
        JobVerb::Queue { capacity, keep, keep_for } => {
            let queue = capacity.into_iter().fold(plane().await?.queue(), Queue::capacity);
            let queue =
                keep_for.into_iter().fold(keep.into_iter().fold(queue, Queue::keep), Queue::keep_for).await?;
            out.show(&queue, || describe_queue(&queue));
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The file appears whole, or not at all.
async fn save(job: &JobHandle, file: &Path) -> Result<u64> {
    if file.metadata().is_ok_and(|meta| !meta.is_file()) {
        return job.write_output(tokio::fs::File::create(file).await.map_err(file_error(file))?).await;
    }
    let mut draft = tempfile::Builder::new();
    let draft = draft.permissions(Permissions::from_mode(0o666)).tempfile_in(file.with_file_name(""));
    let (sink, draft) = draft.map_err(file_error(file))?.into_parts();
    let bytes = job.write_output(tokio::fs::File::from_std(sink)).await?;
    draft.persist(file).map(|()| bytes).map_err(|error| file_error(file)(error.error))
}

async fn submitted(jobs: Batch<JobHandle>, wait: bool, out: Output) -> Result<ExitCode> {
    let mut infos = Batch { items: Vec::new(), is_list: jobs.is_list };
    let jobs = jobs.items;
    if !wait {
        for job in &jobs {
            infos.items.push(job.info().await?);
        }
        out.show(&to_json(&infos), || infos.items.iter().map(summary).collect::<Vec<_>>().join("\n"));
        return Ok(ExitCode::SUCCESS);
    }
    // Later jobs are waited for from the start, or they could be pruned while the first is followed.
    let places = Arc::new(Semaphore::new(WAITS));
    let ends = Vec::from_iter(jobs.iter().cloned().map(|job| {
        let place = places.clone().acquire_owned();
        tokio::spawn(async move {
            let _place = place.await;
            job.wait().await
        })
    }));
    for (job, end) in jobs.iter().zip(ends) {
        let finished = async {
            match log::print(job, true, if out.json { Sink::Stderr } else { Sink::Stdout }).await {
                Err(error) if error.code() == ErrorCode::NotFound => {
                    note(format_args!("warning: some of the log is missing: {error}"))
                }
                printed => _ = printed?,
            }
            end.await.expect("waiting does not panic")
        };
        let waited = Wait { wait, timeout: None }.on(finished, async || progress(job).await).await;
        infos.items.push(waited.map_err(|error| {
            Error::new(
                error.code(),
                format!("job {} was submitted, and cannot be followed: {error}", job.id()),
            )
        })?);
    }
    Ok(conclude(&infos, out))
}

/// A list of one job is still an array, so that a script which writes lists reads one shape.
fn to_json(infos: &Batch<JobInfo>) -> serde_json::Value {
    match &infos.items[..] {
        [only] if !infos.is_list => json!(only),
        all => json!(all),
    }
}

async fn progress(job: &JobHandle) -> String {
    job.info()
        .await
        .ok()
        .filter(|info| !info.state.is_finished() && info.reason.is_some())
        .as_ref()
        .map(summary)
        .unwrap_or_default()
}

/// Under `--json`, a job that did not succeed has an `error` beside its own fields.
fn conclude(infos: &Batch<JobInfo>, out: Output) -> ExitCode {
    let mut value = to_json(infos);
    let failure = infos.items.iter().find(|info| info.state != JobState::Succeeded).map(|info| {
        Error::new(
            if info.state == JobState::Cancelled { ErrorCode::Cancelled } else { ErrorCode::Failed },
            summary(info),
        )
    });
    if let Some(error) = &failure {
        value = if value.is_array() { json!({"jobs": value}) } else { value };
        value["error"] = json!(error);
    }
    match out.json {
        true => out.show(&value, String::new),
        false => {
            for info in &infos.items {
                note(summary(info));
            }
        }
    }
    ExitCode::from(u8::from(failure.is_some()))
}

fn summary(info: &JobInfo) -> String {
    let place = info.node_name.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
    let reason = info.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    format!("job {}: {}{place}{reason}", info.id, info.state)
}

pub fn what(info: &JobInfo) -> String {
    let runtime = if info.package.is_some() {
        Some("(package)")
    } else {
        Some(&*info.runtime).filter(|runtime| *runtime != "process")
    };
    runtime.into_iter().chain(info.command.iter().map(String::as_str)).collect::<Vec<_>>().join(" ")
}

fn list(jobs: &[JobInfo]) -> String {
    let row = |job: &JobInfo| {
        let attempts = format!("{}/{}", job.attempts, job.max_attempts);
        let command = what(job).chars().take(40).collect();
        [
            job.id.to_string(),
            job.name.clone(),
            job.state.to_string(),
            attempts,
            or_dash(job.node_name.as_ref()),
            command,
            or_dash(job.reason.as_ref()),
        ]
    };
    table(["ID", "NAME", "STATE", "ATTEMPTS", "NODE", "COMMAND", "REASON"], jobs.iter().map(row))
}

pub fn facts(job: &JobInfo) -> Vec<(&'static str, Option<String>)> {
    let phases = job
        .phases
        .iter()
        .map(|phase| format!("{} {:.3}s", phase.name, phase.seconds))
        .reduce(|all, next| all + ", " + &next);
    vec![
        ("name", Some(job.name.clone())),
        ("runs", Some(what(job))),
        ("package", job.package.clone()),
        ("key", job.key.clone()),
        ("parent", job.parent.map(|id| format!("job {id}"))),
        ("after", job.after.iter().map(ToString::to_string).reduce(|all, next| all + ", " + &next)),
        ("slot", job.scheduled_ms.map(date)),
        ("progress", job.progress.as_ref().map(ToString::to_string)),
        ("submitted", Some(format!("{} by {}", date(job.submitted_ms), job.actor))),
        ("finished", job.finished_ms.map(date)),
        ("attempts", Some(format!("{} of {}", job.attempts, job.max_attempts))),
        ("output", job.output_bytes.map(|bytes| format!("{bytes} bytes"))),
        ("phases", phases),
    ]
}

fn describe(job: &JobInfo) -> String {
    let claims = job.claims.iter().map(|claim| {
        let ending = claim.ending.as_deref().unwrap_or("current");
        (
            "claim",
            Some(format!(
                "fence {} on {} at {}: {ending}",
                claim.fence,
                claim.node_name,
                date(claim.claimed_ms)
            )),
        )
    });
    let lines = facts(job)
        .into_iter()
        .chain(claims)
        .filter_map(|(key, value)| Some(format!("\n{key:10} {}", value?.replace('\n', "\\n"))));
    summary(job) + &lines.collect::<String>()
}

fn describe_queue(queue: &QueueInfo) -> String {
    let QueueInfo { queued, running, succeeded, failed, cancelled, capacity, keep, blobs, .. } = queue;
    let keep_for = humantime::format_duration(Duration::from_secs(queue.keep_for_seconds));
    let mebibytes = queue.blob_bytes.div_ceil(1 << 20);
    format!(
        "{queued} queued and {running} running, of at most {capacity}\n\
         {succeeded} succeeded, {failed} failed and {cancelled} cancelled; {keep} are kept, for {keep_for}\n\
         {blobs} packages, inputs and outputs, of {mebibytes} MiB"
    )
}
