//! What is shown of nodes, to which every feature adds something.

use std::collections::BTreeMap;
use std::time::Duration;

use super::reader::Reader;
use crate::api::{GpuInfo, Health, NodeInfo, Role, Status};
use crate::base::{Addr, ErrorCode, NodeId};
use crate::cluster::NodeKind;
use crate::features::jobs::ClaimRow;
use crate::features::volumes::{Leaving, leaving};
use crate::features::workloads::{InstanceRow, Phase};
use crate::model::{Cause, Fence, Gpu, Profile, Replicas, SecretName, Tier};
use crate::wire::Activity;

/// How long a drained replica may be unready on its new host before it counts as down.
const UNREADY: Duration = Duration::from_secs(120);

pub(super) fn nodes(reader: &Reader) -> Vec<NodeInfo> {
    let ledger = reader.ledger;
    let is_shown = |id: &&NodeId| {
        ledger.retirements.contains_key(id) || ledger.nodes.get(id).is_none_or(|row| row.retirement.is_none())
    };
    let failing = reader.schedule.failing_hosts(reader.io.now);
    let mut nodes: Vec<_> =
        reader.fleet.keys().filter(is_shown).map(|id| node_info(reader, *id, &failing)).collect();
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    nodes
}

pub(super) fn node(reader: &Reader, id: NodeId) -> NodeInfo {
    let ledger = reader.ledger;
    let mut info = node_info(reader, id, &reader.schedule.failing_hosts(reader.io.now));
    if let Some(retirement) = &mut info.retirement {
        retirement.secrets = Some(ledger.secrets_seen(id).map(SecretName::to_string).collect());
    }
    if matches!(info.status, Status::Draining | Status::Retiring) {
        let blocker = |(fence, row): (Fence, &InstanceRow)| {
            let why = match row.phase {
                Phase::Active if !reader.leads => "a stale read cannot tell why it is still there".into(),
                Phase::Active => reader.schedule.replica_reason(ledger, &row.workload, row.replica),
                _ if ledger.nodes.is_revoked(id) => "its lease has yet to run out".into(),
                _ if info.health == Health::Healthy => "it is stopping".into(),
                _ => "its host is out of reach, and has not confirmed that it stopped".into(),
            };
            format!("{}/{} (fence {fence}): {why}", row.workload, row.replica)
        };
        info.blockers =
            ledger.instances.on(id).filter(|(_, row)| !row.is_ended()).take(20).map(blocker).collect();
        let claim = |(fence, claim): (Fence, &ClaimRow)| {
            let why = if claim.stopping.is_some() {
                "it is stopping"
            } else {
                "it is left to finish, unless it is cancelled"
            };
            format!("job {} (fence {fence}): {why}", claim.job)
        };
        info.blockers.extend(ledger.jobs.claims_on(id).take(20).map(claim));
    }
    if info.status == Status::Draining {
        for leaving in left_behind(reader, id).take(20) {
            match leaving {
                Leaving::Waits(text) => info.blockers.push(text),
                Leaving::Stuck(text) => info.stranded.push(text),
            }
        }
    }
    if info.status == Status::Retiring {
        info.blockers.extend(reader.with_retirements(|view| view.blockers(id)));
    }
    info
}

/// What a drain has yet to bring to safety: the volumes that are to go along, and the replicas that it has stopped or will.
fn left_behind(reader: &Reader, id: NodeId) -> impl Iterator<Item = Leaving> {
    let Reader { io, ledger, fleet, .. } = *reader;
    let sheds = ledger.nodes[&id].sheds_volumes();
    let volumes = leaving(ledger.volume_view(), fleet, id).filter(move |_| sheds);
    let replica = move |(fence, row): (Fence, &InstanceRow)| {
        let workload =
            ledger.workloads.loaded(&row.workload).ok().filter(|workload| workload.should_be_running())?;
        let is_wanted = matches!(workload.spec.replicas, Replicas::Count(count) if row.replica < count);
        let all = || ledger.instances.replica(&row.workload, row.replica);
        if !is_wanted || all().any(|(other, later)| other > fence && later.node == id) {
            return None;
        }
        let name = format!("{}/{}", row.workload, row.replica);
        let volumes =
            || workload.template().volumes.iter().filter_map(|volume| ledger.volumes.get_key_value(volume));
        if let Some((volume, _)) = volumes().find(|(_, volume)| volume.destination() == id && !sheds) {
            return Some(Leaving::Stuck(format!(
                "{name} can run nowhere else, since its volume `{volume}` stays; drain with --move-volumes"
            )));
        }
        let Phase::Ended { cause: Some(Cause::Drained | Cause::Handoff), .. } = row.phase else {
            return None;
        };
        let Some((next, successor)) = all().rfind(|(_, other)| other.phase == Phase::Active) else {
            let text = format!(
                "{name} is down: {}",
                reader.schedule.replica_reason(ledger, &row.workload, row.replica)
            );
            let is_on_its_way = volumes().any(|(_, volume)| volume.target().is_some());
            return Some(if is_on_its_way { Leaving::Waits(text) } else { Leaving::Stuck(text) });
        };
        let host = ledger.nodes.name_of(successor.node);
        match fleet[&successor.node].observed(next).map(|(observed, since)| (&observed.activity, *since)) {
            Some((Activity::Ready | Activity::Over(_), _)) => None,
            Some((Activity::Backoff, _)) => Some(Leaving::Stuck(format!("{name} keeps failing on {host}"))),
            Some((Activity::Unready(why), since)) if since + UNREADY <= io.now => {
                Some(Leaving::Stuck(format!("{name} is not ready on {host}: {why}")))
            }
            _ => Some(Leaving::Waits(format!("{name} is starting on {host}"))),
        }
    };
    volumes.chain(ledger.instances.on(id).filter_map(replica))
}

/// `failing` says which hosts fail the jobs that others finish.
fn node_info(reader: &Reader, id: NodeId, failing: &BTreeMap<NodeId, String>) -> NodeInfo {
    let Reader { io, ledger, fleet, .. } = *reader;
    let contact = &fleet[&id];
    let row = ledger.nodes.get(&id);
    let usage = ledger.reservations.of(id);
    let facts = row.and_then(|row| row.facts.as_deref()).or(contact.facts.as_deref());
    let name = fleet.name_of(&ledger.nodes, id);
    let labels = row.map(|row| row.labels.clone()).unwrap_or_default();
    let all = facts.into_iter().flat_map(|facts| Profile { name: &name, facts, labels: &labels }.all());
    let gpu = |gpu: &Gpu| GpuInfo {
        id: gpu.id.to_string(),
        model: gpu.model.clone(),
        memory: gpu.memory,
        reserved: f64::from(Gpu::WHOLE - usage.free_parts(gpu)) / f64::from(Gpu::WHOLE),
    };
    let built_in = facts
        .into_iter()
        .flat_map(|f| [("os".into(), f.os.to_string()), ("arch".into(), f.arch.to_string())]);
    let disk = contact.seen.as_ref().filter(|seen| seen.store_failing);
    let problem = ledger
        .trust
        .entries_of(id)
        .filter_map(|entry| reader.probes.entry_problem(io, ledger.trust_view(), fleet, entry));
    NodeInfo {
        id,
        name: name.to_string(),
        role: match row.map(|row| row.kind) {
            Some(NodeKind::Controller) => Role::Controller,
            Some(NodeKind::Seed { .. }) => Role::Seed,
            Some(NodeKind::Host) | None => Role::Host,
        },
        tier: row.map_or(Tier::Discovered, |row| row.tier),
        demoted: row.is_some_and(|row| row.tier == Tier::Discovered),
        status: row.map_or(Status::Online, |row| row.status()),
        health: match row {
            // Until its description is in the ledger, it has neither its name nor a use.
            Some(row)
                if row.facts.is_none() && contact.facts.is_some() && contact.health == Health::Healthy =>
            {
                Health::Stale
            }
            _ => contact.health,
        },
        problem: fleet
            .twin_problem(io.now, id)
            .or_else(|| problem.min_by_key(|problem| problem.code() != ErrorCode::KeyMismatch))
            .or_else(|| contact.problem.clone())
            .or_else(|| {
                ledger
                    .trust
                    .doubt_about_controller(ledger.cluster_view(), id)
                    .filter(|_| ledger.controllers.membership.members.len() > 1)
                    .map(|doubt| ErrorCode::Conflict.with(doubt))
            })
            .or_else(|| {
                let lost = usage
                    .devices()
                    .find(|id| facts.is_some_and(|f| f.gpus.iter().all(|gpu| gpu.id != **id)))?;
                let message =
                    format!("instances hold the GPU `{lost}`, which it no longer has; drain it to move them");
                Some(ErrorCode::Conflict.with(message))
            })
            .or_else(|| {
                disk.map(|_| ErrorCode::Io.with("its disk is full, failing or hung, so it takes no new work"))
            })
            .or_else(|| Some(ErrorCode::Failed.with(failing.get(&id)?.clone()))),
        addr: io
            .links
            .dialled(id)
            .or(row.and_then(|row| row.addr.as_ref()))
            .or(contact.found_at.as_ref())
            .map(Addr::to_string),
        labels: facts
            .into_iter()
            .flat_map(|facts| facts.labels.clone())
            .chain(labels.clone())
            .chain(built_in)
            .collect(),
        facts: all.map(|(key, fact)| (key.to_owned(), fact.into())).collect(),
        host_reserve: facts.map(|facts| (&facts.reserve).into()).unwrap_or_default(),
        gpus: facts.into_iter().flat_map(|facts| &facts.gpus).map(gpu).collect(),
        runtimes: facts.into_iter().flat_map(|facts| &facts.runtimes).map(ToString::to_string).collect(),
        capacity: facts.map(|facts| (&facts.capacity).into()).unwrap_or_default(),
        reserved: (&usage.reserved).into(),
        instances: usage.instances - usage.jobs,
        jobs: usage.jobs,
        concurrency: facts.map_or(0, |facts| facts.concurrency()),
        trusted_signers: facts.iter().flat_map(|facts| &facts.code.signers).copied().collect(),
        packages_only: facts.is_some_and(|facts| facts.code.packages_only),
        isolation: facts.and_then(|facts| facts.isolation.as_deref().cloned()),
        retirement: ledger.retirements.info(id),
        blockers: Vec::new(),
        stranded: Vec::new(),
        vitals: contact.vitals.as_deref().map(Into::into),
    }
}
