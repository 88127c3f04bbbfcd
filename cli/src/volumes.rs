//! `volume`.

use clap::Subcommand;
use moorline::{Plane, Result, VolumeInfo};

use crate::output::{Output, date, or_dash, table};
use crate::snapshots::{self, SnapshotVerb};
use crate::wait::Wait;

#[derive(Debug, Subcommand)]
pub enum VolumeVerb {
    /// List the volumes, and the copies that hosts have and the ledger did not know
    Ls {
        /// List the removed ones instead, whose data is kept for a day
        #[arg(long)]
        removed: bool,
    },
    /// Show one, with the progress of its move
    Show { name: String },
    /// Make an empty volume on a host. A workload that names one makes it otherwise
    Create {
        name: String,
        node: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Make a volume of a directory that exists, on a host with --adopt-under
    Adopt {
        name: String,
        node: String,
        /// An absolute path on that host
        path: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Move volumes to another host, and their workloads with them
    Move {
        /// The volumes
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Where it still is calls off a move
        #[arg(long, value_name = "NODE")]
        to: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Say which host has the true copy of a volume that is quarantined, unknown or removed
    Reclaim {
        name: String,
        node: String,
        /// Which copy, if the host has several
        #[arg(long, value_name = "ID")]
        copy: Option<String>,
        #[command(flatten)]
        wait: Wait,
    },
    #[command(flatten)]
    Snapshots(SnapshotVerb),
    /// Replace a volume with a snapshot, even if its host is gone. What it replaces is kept for a day
    Restore {
        name: String,
        /// Which one. By default, the newest
        #[arg(long, value_name = "NUMBER")]
        snapshot: Option<u64>,
        /// The host to put it on. By default its own, or else one that suits its workload
        #[arg(long, value_name = "NODE")]
        to: Option<String>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Remove a volume. Its data and its snapshots are kept for a day. An adopted directory stays
    #[command(alias = "remove")]
    Rm {
        name: String,
        /// Delete them at once
        #[arg(long)]
        now: bool,
        /// Only this copy, which is unknown or removed
        #[arg(long, value_name = "ID")]
        copy: Option<String>,
        /// Only this snapshot, which is deleted at once
        #[arg(long, value_name = "NUMBER", conflicts_with = "copy")]
        snapshot: Option<u64>,
    },
}

pub async fn run(verb: VolumeVerb, plane: &Plane, out: Output) -> Result<()> {
    let (name, wait) = match verb {
        VolumeVerb::Ls { removed } => {
            let all = if removed { plane.removed_volumes().await? } else { plane.volumes().await? };
            out.show(&all, || list(&all));
            return Ok(());
        }
        VolumeVerb::Snapshots(verb) => return snapshots::run(verb, plane, out).await,
        VolumeVerb::Rm { name, snapshot: Some(number), .. } => {
            return plane
                .delete_snapshot(&name, number)
                .await
                .map(|()| out.done(format!("snapshot {number} is being deleted")));
        }
        VolumeVerb::Rm { name, now, copy, snapshot: None } => {
            match (&copy, now) {
                (Some(copy), true) => plane.delete_volume_copy(&name, copy).await?,
                (Some(copy), false) => plane.remove_volume_copy(&name, copy).await?,
                (None, true) => plane.delete_volume(&name).await?,
                (None, false) => plane.remove_volume(&name).await?,
            }
            let what = copy.map_or_else(|| name.clone(), |copy| format!("the copy {copy} of {name}"));
            out.done(match now {
                true => format!("{what} is being deleted"),
                false => format!(
                    "{what} is removed. Its data is kept for a day: see `moorline volume ls --removed`"
                ),
            });
            return Ok(());
        }
        VolumeVerb::Restore { name, snapshot, to, wait } => {
            plane.restore_volume(&name, snapshot, to.as_deref()).await.map(|()| (name, Some(wait)))?
        }
        VolumeVerb::Move { names, to, wait } => {
            plane.move_volumes(&names, to).await?;
            let mut all = Vec::new();
            for name in &names {
                all.push(settled(plane, name, Some(wait)).await?);
            }
            out.show(&all, || list(&all));
            return Ok(());
        }
        VolumeVerb::Show { name } => (name, None),
        VolumeVerb::Create { name, node, wait } => {
            plane.create_volume(&name, node).await.map(|()| (name, Some(wait)))?
        }
        VolumeVerb::Adopt { name, node, path, wait } => {
            plane.adopt_volume(&name, node, &path).await.map(|()| (name, Some(wait)))?
        }
        VolumeVerb::Reclaim { name, node, copy: Some(copy), wait } => {
            plane.reclaim_volume_copy(&name, node, &copy).await.map(|()| (name, Some(wait)))?
        }
        VolumeVerb::Reclaim { name, node, copy: None, wait } => {
            plane.reclaim_volume(&name, node).await.map(|()| (name, Some(wait)))?
        }
    };
    let info = settled(plane, &name, wait).await?;
    out.show(&info, || {
        format!(
            "{}\npath      {}\nwriter    {}\nsnapshot  {}",
            summary(&info),
            info.path,
            or_dash(info.writer.as_ref()),
            snapshots::policy(&info)
        )
    });
    Ok(())
}

async fn settled(plane: &Plane, name: &str, wait: Option<Wait>) -> Result<VolumeInfo> {
    if let Some(wait) = wait.filter(|wait| wait.is_asked()) {
        let progress = async || plane.volume(name).await.map(|info| summary(&info)).unwrap_or_default();
        wait.on(plane.volume_ready(name), progress).await?;
    }
    plane.volume(name).await
}

fn remark(info: &VolumeInfo) -> Option<String> {
    let progress =
        info.bytes_copied.zip(info.bytes).map(|(some, all)| format!("{} of {} MiB", some >> 20, all >> 20));
    let refusal = info.refusal.as_ref().map(|why| format!("its last move was refused: {why}"));
    [progress, info.reason.clone(), info.problem.clone(), refusal]
        .into_iter()
        .flatten()
        .reduce(|all, next| all + "; " + &next)
}

fn summary(info: &VolumeInfo) -> String {
    let remark = remark(info).map(|text| format!(": {text}")).unwrap_or_default();
    format!("{} on {} is {}{remark}", info.name, info.node_name, info.state)
}

fn list(all: &[VolumeInfo]) -> String {
    let row = |info: &VolumeInfo| {
        [
            info.name.clone(),
            info.node_name.clone(),
            info.state.to_string(),
            or_dash(info.writer.as_ref()),
            or_dash(info.last_snapshot_ms.map(date)),
            or_dash(remark(info)),
        ]
    };
    table(["NAME", "NODE", "STATE", "WRITER", "SNAPSHOT", "REASON"], all.iter().map(row))
}
