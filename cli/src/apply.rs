//! `check`, `apply`, `diff` and `schema`: the commands that take workload files.

use std::path::PathBuf;

use clap::{Subcommand, ValueEnum};
use moorline::{
    Applied, ApplyAll, Error, ErrorCode, FileKind, KeyChange, Plane, Result, Revision, Workload,
    WorkloadChange, WorkloadDiff, read_workload_dir, read_workloads,
};

use crate::output::{Output, file_error, note};
use crate::placement::describe_forecast;
use crate::progress::Progress;
use crate::wait::{Wait, settle};

#[derive(Debug, Subcommand)]
pub enum FileVerb {
    /// Read a workload file, with no node running
    Check {
        /// The workload file, TOML or JSON, or a folder of them
        file: PathBuf,
    },
    /// Create or update the workloads in files or folders
    Apply {
        #[command(flatten)]
        files: Files,
        /// Only show what would change, and where the replicas would go
        #[arg(long)]
        dry_run: bool,
        /// Apply only if the workload is at this revision; with 0, only if it does not exist
        #[arg(long, value_name = "N")]
        if_revision: Option<Revision>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Show which keys an apply would change
    Diff(Files),
    /// Print a JSON Schema of a kind of file, for editors
    Schema {
        /// Which kind
        #[arg(default_value = "workload")]
        kind: Kind,
    },
}

#[derive(Debug, clap::Args)]
pub struct Files {
    /// Workload files, TOML or JSON, or folders of them
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Apply even what equals the last one applied, undoing scale, stop and rollback
    #[arg(long)]
    force: bool,
    /// Also unload what an earlier apply of this set made, and the set no longer has. Volumes stay
    #[arg(long)]
    prune: bool,
    /// The name of the set that these workloads are [default: for one folder, this machine's name and the folder's path]
    #[arg(long, value_name = "NAME")]
    set: Option<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Kind {
    Workload,
    Job,
    Schedule,
    Peers,
    Node,
}

pub async fn run(verb: FileVerb, plane: impl AsyncFn() -> Result<Plane>, out: Output) -> Result<()> {
    match verb {
        FileVerb::Check { file } => {
            let workloads = read_all(&[file])?;
            out.show(&workloads, || lines(workloads.iter().map(|one| format!("{}: valid", one.name()))));
        }
        FileVerb::Apply { files, dry_run, if_revision, wait } => {
            let workloads = quoting(if_revision, read_all(&files.files)?)?;
            let set = files.set()?;
            let plane = plane().await?;
            let apply = files.terms(plane.apply_all(workloads), set).dry_run(dry_run);
            let applied = Progress::during("applying", apply).await?;
            for one in &applied {
                warn(one);
            }
            if !dry_run {
                let kept = applied.iter().filter(|one| one.change != WorkloadChange::Removed);
                settle(&plane, &Vec::from_iter(kept.map(|one| one.workload.as_str())), wait).await?;
            }
            let would = if dry_run { "would be " } else { "" };
            let line = |one: &Applied| {
                let forecast = one.placement.as_ref().map(describe_forecast).unwrap_or_default();
                format!("{}: {would}{} (revision {}){forecast}", one.workload, one.change, one.revision)
            };
            out.show(&applied, || lines(applied.iter().map(line)));
        }
        FileVerb::Diff(files) => {
            let workloads = read_all(&files.files)?;
            let set = files.set()?;
            let apply = files.terms(plane().await?.apply_all(workloads), set);
            let diffs = Progress::during("comparing", apply.diff()).await?;
            for one in &diffs {
                warn(&one.applied);
            }
            out.show(&diffs, || lines(diffs.iter().map(describe_diff)));
        }
        FileVerb::Schema { kind } => {
            let kind = match kind {
                Kind::Workload => FileKind::Workload,
                Kind::Job => FileKind::Job,
                Kind::Schedule => FileKind::Schedule,
                Kind::Peers => FileKind::Peers,
                Kind::Node => FileKind::Node,
            };
            let schema = kind.schema();
            out.show_unmarked(&schema, || format!("{schema:#}"));
        }
    }
    Ok(())
}

impl Files {
    /// The machine is part of a folder's name, since two pipelines often check out different things at one path.
    fn set(&self) -> Result<Option<String>> {
        match (&self.set, &self.files[..]) {
            (Some(name), _) => Ok(Some(name.clone())),
            (None, [folder]) if folder.is_dir() => {
                let path = folder.canonicalize().map_err(file_error(folder))?;
                let name =
                    format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), path.display());
                if self.prune {
                    note(format_args!(
                        "the set is `{name}`; to prune it from another machine or path, always give --set"
                    ));
                }
                Ok(Some(name))
            }
            _ if self.prune => {
                Err(Error::new(ErrorCode::Invalid, "--prune takes one folder, or a name in --set"))
            }
            _ => Ok(None),
        }
    }

    fn terms(&self, apply: ApplyAll, set: Option<String>) -> ApplyAll {
        set.into_iter().fold(apply, ApplyAll::set).force(self.force).prune(self.prune)
    }
}

/// Reports the problems of every file, not only of the first.
pub fn read_all(paths: &[PathBuf]) -> Result<Vec<Workload>> {
    let mut workloads = Vec::new();
    let mut problems = Vec::new();
    for path in paths {
        match if path.is_dir() { read_workload_dir(path) } else { read_workloads(path) } {
            Ok(read) => workloads.extend(read),
            Err(error) => problems.push(error.to_string()),
        }
    }
    if problems.is_empty() {
        Ok(workloads)
    } else {
        Err(Error::new(ErrorCode::InvalidFile, problems.join("\n")))
    }
}

fn quoting(revision: Option<Revision>, workloads: Vec<Workload>) -> Result<Vec<Workload>> {
    let Some(revision) = revision else { return Ok(workloads) };
    let several = "--if-revision quotes the revision of one workload; apply them one at a time";
    let [only] = <[Workload; 1]>::try_from(workloads).map_err(|_| Error::new(ErrorCode::Invalid, several))?;
    Ok(vec![only.if_revision(revision)])
}

fn warn(Applied { workload, warnings, new_volumes, unused_volumes, .. }: &Applied) {
    for warning in warnings {
        note(format_args!("warning: {workload}: {warning}"));
    }
    for volume in new_volumes {
        note(format_args!("{workload}: the volume `{volume}` is new, and starts empty"));
    }
    for volume in unused_volumes {
        note(format_args!("warning: {workload}: the volume `{volume}` is left unused, with its data"));
    }
}

fn describe_diff(WorkloadDiff { applied, keys, .. }: &WorkloadDiff) -> String {
    let mut text = format!("{}: would be {}", applied.workload, applied.change);
    for KeyChange { key, from, to, .. } in keys {
        for (sign, value) in [('-', from), ('+', to)] {
            if !value.is_null() {
                text += &format!("\n  {sign} {key} = {value}");
            }
        }
    }
    text
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    Vec::from_iter(lines).join("\n")
}
