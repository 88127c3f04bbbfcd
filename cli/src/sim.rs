//! `sim`.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Subcommand;
use moorline::{Error, ErrorCode, Result};
use moorline_sim::{Campaign, Packing, Scenario, Summary, TimedTrace, Trace, Waits};
use serde_json::json;

use crate::output::{Output, note, or_dash, table};
use crate::status_line::StatusLine;

/// Failures that are shrunk and written out, each of another invariant.
const SHRUNK: usize = 5;

/// The real time for shrinking them all.
const SHRINKING: Duration = Duration::from_secs(30);

#[derive(Debug, Subcommand)]
pub enum SimVerb {
    /// Run a fault campaign, and shrink what fails
    Run {
        /// The seeds to run; B is excluded
        #[arg(long, value_name = "A..B", default_value = "0..1000", value_parser = seeds)]
        seeds: Range<u64>,
        /// How many seeds to run at once [default: one for each core]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
        threads: Option<u16>,
        /// Stop once this many seeds have failed
        #[arg(long, value_name = "N", default_value = "20", value_parser = clap::value_parser!(u32).range(1..))]
        max_failures: u32,
        /// Where to write the scenarios of failures
        #[arg(long, value_name = "DIR", default_value = ".")]
        out: PathBuf,
        /// Write an HTML timeline of the first failure or, without one, of the first seed
        #[arg(long, value_name = "FILE")]
        report: Option<PathBuf>,
    },
    /// Run a scenario file
    Replay {
        /// A file from `sim run` or `sim show`
        file: PathBuf,
        /// Write an HTML timeline
        #[arg(long, value_name = "FILE")]
        report: Option<PathBuf>,
    },
    /// Print a seed's scenario, as a file that `replay` runs
    Show {
        /// Any whole number
        seed: u64,
    },
    /// Place a list of tasks on a list of nodes with the real engine, to see how much fits
    Pack {
        /// CSV with the columns sn, cpu_milli, memory_mib, gpu and model
        nodes: PathBuf,
        /// CSV with the columns name, cpu_milli, memory_mib, num_gpu, gpu_milli and perhaps gpu_spec
        tasks: PathBuf,
        /// Write where each task went, as CSV with the columns name, node and gpus
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        /// Have tasks arrive and leave by their creation_time and deletion_time, and compare the waits with best fit's
        #[arg(long, conflicts_with = "out")]
        replay: bool,
    },
}

fn seeds(text: &str) -> Result<Range<u64>, &'static str> {
    let (start, end) = text.split_once("..").ok_or("write A..B, such as 0..1000")?;
    let range = start.trim().parse().ok().zip(end.trim().parse().ok()).map(|(start, end)| start..end);
    range.filter(|range| !range.is_empty()).ok_or("write A..B with whole numbers, B above A")
}

pub fn run(verb: SimVerb, out: Output) -> Result<ExitCode> {
    // A panic in a run is reported as a violation, and shrinking repeats it many times.
    std::panic::set_hook(Box::new(|_| {}));
    let passed = match verb {
        SimVerb::Run { seeds, threads, max_failures, out: dir, report } => {
            let all = Campaign::new(seeds.clone()).max_failures(max_failures as usize);
            campaign(
                threads.map(usize::from).into_iter().fold(all, Campaign::threads),
                seeds,
                &dir,
                report,
                out,
            )?
        }
        SimVerb::Replay { file, report } => replay(&file, report, out)?,
        SimVerb::Pack { nodes, tasks, replay: true, .. } => {
            replay_trace(&nodes, &tasks, out).map(|()| true)?
        }
        SimVerb::Pack { nodes, tasks, out: file, .. } => pack(&nodes, &tasks, file, out).map(|()| true)?,
        SimVerb::Show { seed } => {
            let text = Scenario::generate(seed).to_string();
            out.show(&json!({"scenario": text}), || text.trim_end().into());
            true
        }
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn write(path: &Path, text: &(impl AsRef<[u8]> + ?Sized)) -> Result<()> {
    std::fs::write(path, text)
        .map_err(|error| Error::new(ErrorCode::Io, format!("cannot write {}: {error}", path.display())))
}

fn campaign(
    campaign: Campaign,
    seeds: Range<u64>,
    dir: &Path,
    report: Option<PathBuf>,
    out: Output,
) -> Result<bool> {
    let status = StatusLine::open();
    let every = if status.is_some() { 1.0 } else { 10.0 };
    let mut shown = 0.0;
    let mut told = 0;
    let summary = campaign.run(|so_far| {
        for failure in &so_far.failures[std::mem::replace(&mut told, so_far.failures.len())..] {
            note(format_args!("seed {} broke {}", failure.seed, failure.violation.invariant));
        }
        if so_far.wall_seconds >= shown + every {
            shown = so_far.wall_seconds;
            let text = format!(
                "{} of {} seeds, {} failed",
                so_far.seeds,
                seeds.end - seeds.start,
                so_far.failures.len()
            );
            match &status {
                Some(status) => status.set(text),
                None => note(text),
            }
        }
    });
    drop(status);

    let mut value = json!(summary);
    let mut lines = Vec::new();
    let mut shrunk = Vec::new();
    let invariants: BTreeSet<_> =
        summary.failures.iter().map(|failure| &failure.violation.invariant).collect();
    let patience = SHRINKING / invariants.len().clamp(1, SHRUNK) as u32;
    for (index, failure) in summary.failures.iter().enumerate() {
        let seed = failure.seed;
        let invariant = &failure.violation.invariant;
        let mut replay = format!("moorline sim run --seeds {seed}..{}", seed + 1);
        if shrunk.len() < SHRUNK && shrunk.iter().all(|(other, _)| *other != invariant) {
            note(format_args!("shrinking seed {seed}"));
            let scenario = Scenario::generate(seed).shrink_within(patience);
            let file = dir.join(format!("seed-{seed}.scenario"));
            let why = scenario.run().violation.map(|violation| violation.to_string()).unwrap_or_default();
            let _ = std::fs::create_dir_all(dir);
            write(&file, &format!("# {}\n{scenario}", why.replace('\n', " ")))?;
            replay = format!("moorline sim replay {}", file.display());
            shrunk.push((invariant, scenario));
        }
        lines.push(format!("seed {seed}: {}\n  replay: {replay}", failure.violation));
        value["failures"][index]["replay"] = replay.into();
    }
    if let Some(file) = report {
        write(
            &file,
            &shrunk
                .first()
                .map_or_else(|| Scenario::generate(seeds.start).report(), |(_, scenario)| scenario.report()),
        )?;
    }
    out.show(&value, || {
        lines.into_iter().take(20).chain([describe(&summary)]).collect::<Vec<_>>().join("\n")
    });
    Ok(summary.failures.is_empty())
}

fn describe(summary: &Summary) -> String {
    let Summary { seeds, failures, virtual_seconds, wall_seconds, trace_hash, coverage, .. } = summary;
    let all = coverage.counts().count();
    let missed = coverage.missed();
    let never = if missed.is_empty() || *seeds < 100 {
        String::new()
    } else {
        format!("; never: {}", missed.join(", "))
    };
    format!(
        "{seeds} seeds, {} failed; {virtual_seconds:.0} virtual seconds in {wall_seconds:.1} s\n\
         reached {} of {all} faults and rare states{never}\ntrace hash {trace_hash}",
        failures.len(),
        all - missed.len(),
    )
}

fn replay(file: &Path, report: Option<PathBuf>, out: Output) -> Result<bool> {
    let scenario = Scenario::read(file)?;
    let began = Instant::now();
    crate::logging::log_to_stderr(tracing_subscriber::filter::LevelFilter::OFF);
    let outcome = scenario.run();
    let value = json!({
        "seeds": 1,
        "failures": Vec::from_iter(&outcome.violation),
        "trace_hash": outcome.trace_hash,
        "virtual_seconds": outcome.virtual_time.as_secs_f64(),
        "wall_seconds": began.elapsed().as_secs_f64(),
    });
    if let Some(file) = report {
        write(&file, &scenario.report())?;
    }
    let held =
        || format!("every invariant held for {:.1} virtual seconds", outcome.virtual_time.as_secs_f64());
    out.show(&value, || outcome.violation.as_ref().map_or_else(held, ToString::to_string));
    Ok(outcome.violation.is_none())
}

fn pack(nodes: &Path, tasks: &Path, file: Option<PathBuf>, out: Output) -> Result<()> {
    let trace = Trace::read(nodes, tasks)?;
    let real = |path: &Path| path.canonicalize().ok();
    if file.as_deref().and_then(real).is_some_and(|file| [nodes, tasks].map(real).contains(&Some(file))) {
        return Err(Error::new(ErrorCode::Invalid, "--out would overwrite one of the trace's own files"));
    }
    let packing = trace.pack();
    if let Some(file) = &file {
        write(file, &trace.to_csv(&packing))?;
    }
    let Packing { placed, unplaced, gpu_allocation_percent: gpu, decisions_per_second: speed, .. } = packing;
    out.show(&packing, || {
        format!(
            "{placed} tasks placed and {unplaced} not, at {speed:.0} decisions a second\n\
             allocated: {gpu:.2}% of GPUs, {:.2}% of CPU, {:.2}% of memory",
            packing.cpu_allocation_percent, packing.memory_allocation_percent
        )
    });
    Ok(())
}

fn replay_trace(nodes: &Path, tasks: &Path, out: Output) -> Result<()> {
    let replay = TimedTrace::read(nodes, tasks)?.replay();
    let row = |(policy, waits): (&str, &Waits)| {
        [
            policy.to_owned(),
            waits.placed.to_string(),
            waits.unplaced.to_string(),
            waits.waited.to_string(),
            format!("{:.1} s", waits.mean_wait_seconds),
            format!("{} s", waits.p99_wait_seconds),
            or_dash(waits.gpu_allocation_percent.map(|percent| format!("{percent:.2}%"))),
        ]
    };
    let head =
        ["POLICY", "PLACED", "NEVER FIT", "WAITED", "MEAN WAIT", "P99 WAIT", "GPUS USED WHILE ANY WAITS"];
    let policies = [("moorline", &replay.moorline), ("best fit", &replay.best_fit)];
    out.show(&replay, || table(head, policies.into_iter().map(row)));
    Ok(())
}
