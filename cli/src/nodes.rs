//! `nodes`, `node` and `timing`.

use std::time::Duration;

use clap::Subcommand;
use moorline::{
    Capacity, Error, ErrorCode, FactValue, GpuInfo, NodeId, NodeInfo, Plane, Result, Retire, RetirementInfo,
    RetirementState, Tier, Timing, parse_duration,
};

use crate::label::label;
use crate::output::{Output, date, or_dash, table};
use crate::wait::Wait;

#[derive(Debug, Subcommand)]
pub enum NodeVerb {
    /// The same as `moorline nodes`
    Ls,
    /// Show one node, with its facts and vitals
    Show { node: String },
    /// Move a node's work away, and give it no more
    Drain {
        node: String,
        /// Stop what has not moved by then
        #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
        deadline: Duration,
        /// Take its volumes along, so that their workloads can follow
        #[arg(long)]
        move_volumes: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Give a node no new work, and leave what it has
    Disable {
        node: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Undo drain or disable
    Enable {
        node: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Set labels as the operator. They win over the host's own
    #[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
    #[command(override_usage = "moorline node label [OPTIONS] <NODE> [KEY=VALUE]... [--remove <KEY>]...")]
    Label {
        node: String,
        /// Labels to set
        #[arg(value_name = "KEY=VALUE", value_parser = label, group = "change")]
        labels: Vec<(String, String)>,
        /// Remove a label that the operator set. Repeatable
        #[arg(long, value_name = "KEY", group = "change")]
        remove: Vec<String>,
    },
    /// Take a host out for good: move its work and volumes, and then revoke its key
    Retire {
        node: String,
        /// It is gone: abandon its instances, and quarantine its volumes
        #[arg(long)]
        lost: bool,
        /// Only if its retirement is at this generation; 0 if there must be none
        #[arg(long, value_name = "N")]
        if_generation: Option<u64>,
        /// Stop the work that has not moved by then
        #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
        deadline: Duration,
        #[command(flatten)]
        wait: Wait,
    },
    /// Delete a retired node's record. Its key stays refused
    Forget { node: String },
    /// Refuse a node's key for good, move its work, and free its name
    Revoke { node: String },
    /// Change a known node's tier until the next sync of the peer list
    Tier {
        node: String,
        /// discovered, paired or pinned
        tier: Tier,
    },
}

pub async fn list(plane: &Plane, out: Output) -> Result<()> {
    let nodes = plane.nodes().await?;
    out.show(&nodes, || describe_all(&nodes));
    Ok(())
}

pub fn describe_all(nodes: &[NodeInfo]) -> String {
    let row = |node: &NodeInfo| {
        let NodeInfo { name, role, tier, status, health, instances, jobs, id, .. } = node;
        [name as &dyn ToString, role, tier, status, health, instances, jobs, id].map(ToString::to_string)
    };
    let problems = nodes
        .iter()
        .filter_map(|node| node.problem.as_ref().map(|p| format!("\n{}: {}: {p}", node.name, p.code())));
    table(["NAME", "ROLE", "TIER", "STATUS", "HEALTH", "INSTANCES", "JOBS", "ID"], nodes.iter().map(row))
        + &problems.collect::<String>()
}

pub async fn run(verb: NodeVerb, plane: &Plane, out: Output) -> Result<()> {
    // `disable` and `enable` have taken effect when they return, so they have nothing to wait for.
    let revoked;
    let node = match &verb {
        NodeVerb::Ls => return list(plane, out).await,
        NodeVerb::Revoke { node } => {
            // Its name is about to change.
            revoked = match node.parse::<NodeId>() {
                Ok(id) => id,
                Err(_) => plane.node(node).await?.id,
            }
            .to_string();
            plane.revoke_node(&revoked).await.map(|()| &revoked)?
        }
        NodeVerb::Retire { node, lost, if_generation, deadline, wait } => {
            let retire = plane.retire(node).lost(*lost).deadline(*deadline);
            revoked = if_generation.iter().copied().fold(retire, Retire::if_generation).await?.id.to_string();
            if wait.is_asked() {
                wait.on(plane.retired(&revoked), async || {
                    plane.node(&revoked).await.map(|info| summary(&info)).unwrap_or_default()
                })
                .await?;
            }
            &revoked
        }
        NodeVerb::Forget { node } => {
            return plane
                .forget_retired(node)
                .await
                .map(|()| out.done("its record is deleted, and its key stays refused"));
        }
        NodeVerb::Show { node } => node,
        NodeVerb::Disable { node, wait: _ } => plane.disable(node).await.map(|()| node)?,
        NodeVerb::Enable { node, wait: _ } => plane.enable(node).await.map(|()| node)?,
        NodeVerb::Label { node, labels, remove } => {
            // Setting is what can be refused, so it goes first.
            if !labels.is_empty() {
                plane.set_labels(node, labels.clone()).await?;
            }
            if !remove.is_empty() {
                plane.remove_labels(node, remove).await?;
            }
            node
        }
        NodeVerb::Tier { node, tier } => {
            plane.set_tier(plane.node(node).await?.id, *tier).await.map(|_| node)?
        }
        NodeVerb::Drain { node, deadline, move_volumes, wait } => {
            match move_volumes {
                true => plane.drain_with_volumes(node, *deadline).await?,
                false => plane.drain(node, *deadline).await?,
            }
            if !wait.is_asked() && !move_volumes {
                check_no_workload_is_bound(plane, node).await?;
            }
            if wait.is_asked() {
                wait.on(plane.drained(node), async || {
                    plane.node(node).await.map(|info| summary(&info)).unwrap_or_default()
                })
                .await?;
            }
            node
        }
    };
    let info = plane.node(node).await?;
    out.show(&info, || {
        if matches!(verb, NodeVerb::Show { .. } | NodeVerb::Label { .. }) {
            describe(&info)
        } else {
            summary(&info)
        }
    });
    Ok(())
}

/// Such a workload is certain to be down once the deadline has passed.
async fn check_no_workload_is_bound(plane: &Plane, node: &str) -> Result<()> {
    let info = plane.node(node).await?;
    if plane.volumes().await?.iter().any(|volume| volume.node == info.id) && !info.stranded.is_empty() {
        return Err(Error::new(
            ErrorCode::Failed,
            format!("{} is draining, but {}", info.name, info.stranded.join("; ")),
        ));
    }
    Ok(())
}

fn summary(node: &NodeInfo) -> String {
    let blockers: String =
        node.blockers.iter().chain(&node.stranded).map(|blocker| format!("\n  {blocker}")).collect();
    if let Some(record) = &node.retirement {
        return retirement(record) + &blockers;
    }
    format!(
        "{} is {} and {}; instances on it: {}{blockers}",
        node.name, node.tier, node.status, node.instances
    )
}

fn retirement(record: &RetirementInfo) -> String {
    let RetirementInfo { name, state, disposition, actor, generation, .. } = record;
    let confirmed = record.confirmed.len();
    let abandoned = record.abandoned.len();
    let mut text = format!(
        "{name} is {state}, as {disposition} by {actor} at {}; generation {generation}",
        date(record.time_ms)
    );
    if *state == RetirementState::Retired {
        text += &format!("\ninstances signed for: {confirmed}; abandoned: {abandoned}");
        for (what, names) in [
            ("volumes quarantined", &record.quarantined[..]),
            ("secrets that it has seen", record.secrets.as_deref().unwrap_or_default()),
        ] {
            text += &format!("\n{what}: {}", if names.is_empty() { "none".into() } else { names.join(", ") });
        }
    }
    text
}

fn describe(node: &NodeInfo) -> String {
    let line = |(key, value): (_, String)| format!("\n{key:10}{}", value.replace('\n', "\n          "));
    summary(node) + &fields(node).into_iter().map(line).collect::<String>()
}

pub fn fields(node: &NodeInfo) -> Vec<(&'static str, String)> {
    let mib = |bytes: u64| format!("{} MiB", bytes >> 20);
    let amounts = |capacity: &Capacity| {
        let custom: String =
            capacity.custom.iter().map(|(name, count)| format!(", {name} {count}")).collect();
        format!("cpu {}, memory {}{custom}", capacity.cpu, mib(capacity.memory))
    };
    let vitals = node.vitals.as_ref().map(|v| {
        let extra: String = v.extra.iter().map(|(key, value)| format!(", {key} {value}")).collect();
        let memory = mib(v.memory_used);
        let disk = mib(v.disk_free);
        format!(
            "cpu {:.0}%, memory {memory}, disk free {disk}, up {}s, version {}, restarts {}, \
             refused messages {}, dropped vitals {}{extra}",
            v.cpu_percent, v.uptime_seconds, v.version, v.restarts, v.refused_messages, v.dropped
        )
    });
    let facts = node.facts.iter().map(|(key, fact)| match fact.value {
        FactValue::Number(bytes) if key == "memory.total" || key == "gpu.memory" => {
            format!("{key} = {} ({})", mib(bytes as u64), fact.origin)
        }
        _ => format!("{key} = {} ({})", fact.value, fact.origin),
    });
    let gpu = |gpu: &GpuInfo| {
        format!("{}: {}, {}, {:.0}% reserved", gpu.id, gpu.model, mib(gpu.memory), gpu.reserved * 100.0)
    };
    let gpus = node.gpus.iter().map(gpu).reduce(|all, next| all + "\n" + &next);
    vec![
        ("id", node.id.to_string()),
        ("health", node.health.to_string()),
        ("problem", or_dash(node.problem.as_ref())),
        ("address", or_dash(node.addr.as_ref())),
        ("facts", facts.collect::<Vec<_>>().join("\n")),
        ("runtimes", node.runtimes.join(", ")),
        ("jobs", format!("{} of {} at once", node.jobs, node.concurrency)),
        ("commands", if node.packages_only { "refused" } else { "allowed" }.into()),
        (
            "signers",
            node.trusted_signers
                .iter()
                .map(NodeId::to_string)
                .reduce(|all, next| all + "\n" + &next)
                .unwrap_or("any".into()),
        ),
        ("capacity", amounts(&node.capacity)),
        ("reserved", amounts(&node.reserved)),
        ("kept back", amounts(&node.host_reserve)),
        ("gpus", or_dash(gpus)),
        ("vitals", or_dash(vitals)),
    ]
}

#[derive(Debug, clap::Args)]
pub struct TimingFlags {
    /// Start from a preset instead of the present values
    #[arg(long, value_parser = ["default", "poor-links"])]
    preset: Option<String>,
    /// How long a host may be silent before its replicas are replaced, or `never`
    #[arg(long, value_name = "TIME")]
    move_after: Option<String>,
    /// How long an exclusive instance runs on without hearing from the leader
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    lease: Option<Duration>,
}

pub async fn timing(args: TimingFlags, plane: &Plane, out: Output) -> Result<()> {
    let before = plane.timing().await?;
    let mut timing = match args.preset.as_deref() {
        Some("poor-links") => Timing::poor_links(),
        Some(_) => Timing::default(),
        None => before,
    };
    if let Some(text) = args.move_after {
        timing = timing.with_move_after(
            (!text.eq_ignore_ascii_case("never")).then(|| parse_duration(&text)).transpose()?,
        );
    }
    timing = args.lease.into_iter().fold(timing, Timing::with_lease);
    if timing != before {
        plane.set_timing(timing).await?;
    }
    out.show(&timing, || toml_like(&serde_json::json!(timing)));
    Ok(())
}

fn toml_like(object: &serde_json::Value) -> String {
    object
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| format!("{key} = {value}"))
        .collect::<Vec<_>>()
        .join("\n")
}
