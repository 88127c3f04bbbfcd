//! `explain` and `rebalance`, and what a dry run says about placement.

use clap::Subcommand;
use moorline::{Explanation, Forecast, Move, Plane, Rebalance, Result, Scored};

use crate::output::{Output, table};
use crate::wait::{Wait, settle};

/// Hosts that are named for one reason.
const NAMED: usize = 5;

#[derive(Debug, Subcommand)]
pub enum PlacementVerb {
    /// Say why a workload waits, or how the hosts compare for it
    Explain {
        workload: String,
        /// Which replica [default: the first that waits, or else the first]
        #[arg(long, value_name = "N")]
        replica: Option<u32>,
    },
    /// Move the instances for which another host is clearly better, within their update limits
    Rebalance {
        /// Move only this workload's instances
        workload: Option<String>,
        /// Only show what would move
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        wait: Wait,
    },
}

pub async fn run(verb: PlacementVerb, plane: &Plane, out: Output) -> Result<()> {
    match verb {
        PlacementVerb::Explain { workload, replica } => {
            let explanation = plane.explain(&workload, replica).await?;
            let instances =
                if out.json { Vec::new() } else { plane.instances(Some(&explanation.workload)).await? };
            let unready = instances
                .iter()
                .find(|one| one.replica == explanation.replica && one.node.is_some() && !one.ready)
                .and_then(|one| one.reason.as_ref());
            out.show(&explanation, || match unready {
                Some(reason) => format!("it is not ready: {reason}\n{}", describe(&explanation)),
                None => describe(&explanation),
            });
        }
        PlacementVerb::Rebalance { workload, dry_run, wait } => {
            let moves = workload
                .as_deref()
                .into_iter()
                .fold(plane.rebalance(), Rebalance::workload)
                .dry_run(dry_run)
                .await?;
            let mut moved: Vec<_> =
                moves.iter().filter(|_| !dry_run).map(|one| one.workload.as_str()).collect();
            moved.dedup();
            settle(plane, &moved, wait).await?;
            let row = |one: &Move| {
                [&one.workload, &one.replica.to_string(), &one.from_name, &one.to_name].map(String::clone)
            };
            out.show(&moves, || match moves.is_empty() {
                true => "no instance would be clearly better off elsewhere".into(),
                false => table(
                    ["WORKLOAD", "REPLICA", "FROM", if dry_run { "WOULD GO TO" } else { "TO" }],
                    moves.iter().map(row),
                ),
            });
        }
    }
    Ok(())
}

/// Lines to follow a workload's own in a dry run.
pub fn describe_forecast(Forecast { fitting, waiting, explanation, .. }: &Forecast) -> String {
    let lines = explanation.iter().map(describe).collect::<String>();
    let lines: String = lines.lines().map(|line| format!("\n  {line}")).collect();
    format!("; replicas that fit: {fitting}, that do not: {waiting}{lines}")
}

pub fn describe(explanation: &Explanation) -> String {
    let Explanation { workload, replica, node_name, summary, removed, nearest, winner, runner_up, .. } =
        explanation;
    let placed =
        node_name.as_ref().map(|host| format!(" is on {host}. If it were placed now")).unwrap_or_default();
    let mut lines = vec![format!("{workload}/{replica}{placed}: {summary}")];
    lines.extend((!removed.is_empty()).then(|| "ruled out:".into()));
    for removal in removed {
        let named = &removal.hosts[..removal.hosts.len().min(NAMED)];
        let more = if removal.count > named.len() { ", ..." } else { "" };
        lines.push(format!("  {} {}: {}{more}", removal.count, removal.reason, named.join(", ")));
    }
    lines.extend((!nearest.is_empty()).then(|| "nearest misses:".into()));
    lines.extend(
        nearest
            .iter()
            .flat_map(|miss| miss.lacks.iter().map(|lack| format!("  {}: {}", miss.name, lack.message))),
    );
    if let Some(winner) = winner {
        lines.push("score, in which the first part that differs decides:".into());
        lines.extend(scores(winner, runner_up.as_ref()).lines().map(|line| format!("  {line}")));
        lines.extend((!winner.gpus.is_empty()).then(|| format!("devices: {}", winner.gpus.join(", "))));
    }
    lines.join("\n")
}

fn scores(winner: &Scored, second: Option<&Scored>) -> String {
    let rows = winner.score.iter().enumerate().map(|(at, part)| {
        let other = second.and_then(|second| second.score.get(at)).map(|part| part.value.to_string());
        let better = if part.higher_wins { "higher" } else { "lower" };
        [part.name.clone(), better.into(), part.value.to_string(), other.unwrap_or_default()]
    });
    table(["PART", "BETTER", &winner.name, second.map_or("", |second| &second.name)], rows)
}
