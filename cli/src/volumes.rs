//! `volume`.

use clap::Subcommand;
use moorline::{Plane, Result, VolumeInfo};

use crate::output::{Output, or_dash, table};
use crate::wait::Wait;

#[derive(Debug, Subcommand)]
pub enum VolumeVerb {
    /// List the volumes
    Ls,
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
    /// End a quarantine, by saying which host has the true copy
    Reclaim {
        name: String,
        node: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Delete a volume's data for good. An adopted directory stays
    #[command(alias = "remove")]
    Rm { name: String },
}

pub async fn run(verb: VolumeVerb, plane: &Plane, out: Output) -> Result<()> {
    let (name, wait) = match verb {
        VolumeVerb::Ls => return plane.volumes().await.map(|all| out.show(&all, || list(&all))),
        VolumeVerb::Rm { name } => {
            return plane.delete_volume(&name).await.map(|()| out.done(format!("{name} is being deleted")));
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
        VolumeVerb::Reclaim { name, node, wait } => {
            plane.reclaim_volume(&name, node).await.map(|()| (name, Some(wait)))?
        }
    };
    let info = settled(plane, &name, wait).await?;
    out.show(&info, || {
        format!("{}\npath    {}\nwriter  {}", summary(&info), info.path, or_dash(info.writer.as_ref()))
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
    [progress, info.reason.clone(), info.problem.clone()]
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
            or_dash(remark(info)),
        ]
    };
    table(["NAME", "NODE", "STATE", "WRITER", "REASON"], all.iter().map(row))
}
