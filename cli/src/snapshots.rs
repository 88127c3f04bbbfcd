//! `volume snapshot`, `snapshots`, `export` and `import`.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Subcommand;
use moorline::{Error, ErrorCode, Plane, Result, SnapshotInfo, SnapshotState, VolumeInfo, parse_duration};

use crate::output::{Output, date, file_error, note, or_dash, size, table};
use crate::progress::Progress;
use crate::wait::Wait;

#[derive(Debug, Subcommand)]
pub enum SnapshotVerb {
    /// Copy a volume to another host, as it is at one moment, and wait until that is durable
    Snapshot {
        name: String,
        /// The host to keep it. By default, the one that has the last
        #[arg(long, value_name = "NODE")]
        to: Option<String>,
        /// Take more at this interval. `never` ends that, and takes none
        #[arg(long, value_name = "TIME", value_parser = interval)]
        every: Option<Interval>,
        /// How many to keep, from now on. At first that is 8
        #[arg(long, value_name = "N")]
        keep: Option<u32>,
        #[command(flatten)]
        wait: Wait,
    },
    /// List the snapshots of a volume, or of all
    Snapshots { name: Option<String> },
    /// Write a volume as a tar file
    Export {
        name: String,
        /// The tar file, or - for standard output
        file: PathBuf,
        /// Write this snapshot. By default, one is taken for the purpose
        #[arg(long, value_name = "NUMBER")]
        snapshot: Option<u64>,
    },
    /// Make a volume of a tar file
    Import {
        name: String,
        /// The tar file, or - for standard input
        file: PathBuf,
        /// The host to put it on. By default, one that suits its workload
        #[arg(long, value_name = "NODE")]
        to: Option<String>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Interval(Option<Duration>);

fn interval(text: &str) -> Result<Interval> {
    (text != "never").then(|| parse_duration(text)).transpose().map(Interval)
}

pub async fn run(verb: SnapshotVerb, plane: &Plane, out: Output) -> Result<()> {
    match verb {
        SnapshotVerb::Snapshots { name } => {
            let all = plane.snapshots(name.as_deref()).await?;
            out.show(&all, || list(&all));
        }
        SnapshotVerb::Snapshot { name, to, every, keep, wait } => {
            let volume = plane.volume(&name).await?;
            if every.is_some() || keep.is_some() {
                let every =
                    every.map_or(volume.snapshot_every_seconds.map(Duration::from_secs), |every| every.0);
                plane.schedule_snapshots(&name, every, keep.unwrap_or(volume.snapshots_kept)).await?;
            }
            if let Some(Interval(None)) = every {
                out.done(format!("{name} has snapshots taken only on request"));
                return Ok(());
            }
            let progress = async || {
                let all = plane.snapshots(Some(&name)).await.unwrap_or_default();
                all.iter().rfind(|info| info.state == SnapshotState::Copying).map(summary).unwrap_or_default()
            };
            let info = wait.on(plane.snapshot_volume(&name, to.as_deref()), progress).await?;
            out.show(&info, || {
                format!(
                    "{}; it holds {}, and {} were sent",
                    summary(&info),
                    size(info.bytes),
                    size(info.bytes_sent)
                )
            });
        }
        SnapshotVerb::Export { name, file, snapshot } if file == Path::new("-") => {
            if io::stdout().is_terminal() {
                return Err(Error::new(
                    ErrorCode::Invalid,
                    "a tar file is not for a terminal; name a file, or use a pipe",
                ));
            }
            let info = plane.export_volume(&name, snapshot, io::stdout()).await?;
            note(format_args!("exported {name} as it was at {}", date(info.time_ms)));
        }
        SnapshotVerb::Export { name, file, snapshot } => {
            check_replaceable(&file)?;
            let dir = file.parent().filter(|dir| *dir != Path::new("")).unwrap_or(Path::new("."));
            let draft = tempfile::NamedTempFile::new_in(dir).map_err(file_error(&file))?;
            let tar = draft.reopen().map_err(file_error(&file))?;
            let info = Progress::during(
                "exporting",
                plane.export_volume(&name, snapshot, io::BufWriter::with_capacity(1 << 20, tar)),
            )
            .await?;
            let kept = draft.as_file().sync_all().and_then(|()| Ok(draft.persist(&file)?));
            kept.and_then(|_| File::open(dir)?.sync_all()).map_err(file_error(&file))?;
            out.show(&info, || {
                format!("{} holds {name} as it was at {}", file.display(), date(info.time_ms))
            });
        }
        SnapshotVerb::Import { name, file, to } => {
            let tar: Box<dyn Read + Send> = match file == Path::new("-") {
                true => Box::new(io::stdin()),
                false => Box::new(File::open(&file).map_err(file_error(&file))?),
            };
            let info = Progress::during("importing", plane.import_volume(&name, tar, to.as_deref())).await?;
            out.show(&info, || format!("{name} on {} is {}", info.node_name, info.state));
        }
    }
    Ok(())
}

/// An export takes the place only of a tar file.
fn check_replaceable(file: &Path) -> Result<()> {
    const MAGIC: std::ops::Range<usize> = 257..262;
    let mut start = Vec::new();
    match std::fs::metadata(file) {
        Err(_) => return Ok(()),
        Ok(meta) if meta.is_file() => File::open(file)
            .and_then(|old| old.take(MAGIC.end as u64).read_to_end(&mut start))
            .map_err(file_error(file))?,
        Ok(_) => {
            return Err(Error::new(ErrorCode::Conflict, format!("{} is not a plain file", file.display())));
        }
    };
    if !start.is_empty() && start.get(MAGIC) != Some(b"ustar") {
        return Err(Error::new(
            ErrorCode::Conflict,
            format!("{} exists, and is not a tar file", file.display()),
        ));
    }
    Ok(())
}

/// For `volume show`.
pub fn policy(info: &VolumeInfo) -> String {
    let last = info.last_snapshot_ms.map_or("none on another host".into(), date);
    let every = info
        .snapshot_every_seconds
        .map(|seconds| format!("; every {}", humantime::format_duration(Duration::from_secs(seconds))));
    let problem = info.snapshot_problem.as_ref().map(|why| format!("; {why}"));
    format!(
        "{last}{}; {} are kept{}",
        every.unwrap_or_default(),
        info.snapshots_kept,
        problem.unwrap_or_default()
    )
}

fn summary(info: &SnapshotInfo) -> String {
    let reason = info.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
    format!("snapshot {} of {} on {} is {}{reason}", info.number, info.volume, info.node_name, info.state)
}

fn list(all: &[SnapshotInfo]) -> String {
    let row = |info: &SnapshotInfo| {
        [
            info.volume.clone(),
            info.number.to_string(),
            info.node_name.clone(),
            info.state.to_string(),
            date(info.time_ms),
            size(info.bytes),
            size(info.bytes_sent),
            or_dash(info.reason.as_ref()),
        ]
    };
    table(["VOLUME", "NUMBER", "NODE", "STATE", "TIME", "SIZE", "SENT", "REASON"], all.iter().map(row))
}
