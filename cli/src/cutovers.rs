//! `cutover`.

use clap::Subcommand;
use moorline::{CutoverBatch, CutoverInfo, CutoverItem, Plane, Result};

use crate::output::{Output, or_dash, table};
use crate::wait::Wait;

#[derive(Debug, Subcommand)]
pub enum CutoverVerb {
    /// Make or edit a plan, in one batch
    #[command(group = clap::ArgGroup::new("edits").required(true).multiple(true))]
    Edit {
        name: String,
        /// A name for this batch, by which a repeat is known and ignored
        #[arg(long, value_name = "ID")]
        mutation: String,
        /// The revision that the plan must be at; 0 makes a new one
        #[arg(long, value_name = "N")]
        if_revision: u64,
        /// Move a volume, and so its workload. Repeatable
        #[arg(long, num_args = 2, value_names = ["NAME", "TO"], group = "edits")]
        volume: Vec<String>,
        /// Adopt a directory as a volume, and move that. Repeatable
        #[arg(long, num_args = 4, value_names = ["NAME", "FROM", "PATH", "TO"], group = "edits")]
        directory: Vec<String>,
        /// Move a workload that has no volume. Repeatable
        #[arg(long, num_args = 2, value_names = ["NAME", "TO"], group = "edits")]
        workload: Vec<String>,
        /// Take a volume or a workload out of the plan. Repeatable
        #[arg(long, value_name = "NAME", group = "edits")]
        remove: Vec<String>,
    },
    /// Close a plan to edits, and carry it out. Stop whatever else writes to its directories first
    Start {
        name: String,
        /// Only if it is at this revision
        #[arg(long, value_name = "N")]
        if_revision: Option<u64>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Show a plan, and what it waits for
    Show { name: String },
    /// List the plans
    Ls,
    /// Delete a plan. Nothing is moved back
    #[command(alias = "remove")]
    Rm { name: String },
}

pub async fn run(verb: CutoverVerb, plane: &Plane, out: Output) -> Result<()> {
    let info = match verb {
        CutoverVerb::Edit { name, mutation, if_revision, volume, directory, workload, remove } => {
            let mut batch = remove
                .iter()
                .fold(CutoverBatch::new(&mutation, if_revision), |batch, name| batch.without(name));
            batch = volume.as_chunks().0.iter().fold(batch, |batch, [name, to]| batch.volume(name, to));
            batch = directory
                .as_chunks()
                .0
                .iter()
                .fold(batch, |batch, [name, from, path, to]| batch.directory(name, from, path, to));
            batch = workload.as_chunks().0.iter().fold(batch, |batch, [name, to]| batch.workload(name, to));
            plane.edit_cutover(&name, batch).await?
        }
        CutoverVerb::Start { name, if_revision, wait } => {
            plane.start_cutover(&name, if_revision.unwrap_or(plane.cutover(&name).await?.revision)).await?;
            if wait.is_asked() {
                let progress =
                    async || plane.cutover(&name).await.map(|info| summary(&info)).unwrap_or_default();
                wait.on(plane.cutover_done(&name), progress).await?;
            }
            plane.cutover(&name).await?
        }
        CutoverVerb::Show { name } => plane.cutover(&name).await?,
        CutoverVerb::Ls => {
            let row = |info: &CutoverInfo| {
                [
                    info.name.clone(),
                    info.state.to_string(),
                    info.revision.to_string(),
                    info.items.len().to_string(),
                ]
            };
            return plane.cutovers().await.map(|all| {
                out.show(&all, || table(["NAME", "STATE", "REVISION", "ITEMS"], all.iter().map(row)))
            });
        }
        CutoverVerb::Rm { name } => {
            return plane.delete_cutover(&name).await.map(|()| out.done(format!("{name} is deleted")));
        }
    };
    let nodes = plane.nodes().await?;
    let name = |id| nodes.iter().find(|node| node.id == id).map_or(id.to_string(), |node| node.name.clone());
    let row = |item: &CutoverItem| {
        let from = item.from.zip(item.path.as_ref()).map(|(node, path)| format!("{}:{path}", name(node)));
        [or_dash(item.volume.as_ref()), or_dash(item.workload.as_ref()), or_dash(from), name(item.to)]
    };
    out.show(&info, || {
        format!(
            "{}\n{}",
            summary(&info),
            table(["VOLUME", "WORKLOAD", "FROM", "TO"], info.items.iter().map(row))
        )
    });
    Ok(())
}

fn summary(info: &CutoverInfo) -> String {
    let blockers: String = info.blockers.iter().map(|blocker| format!("\n  {blocker}")).collect();
    format!(
        "{} is {}, at revision {}{}{blockers}",
        info.name,
        info.state,
        info.revision,
        if info.started { "" } else { ", and not started" }
    )
}
