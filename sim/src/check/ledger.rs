//! Compares a controller's ledger with the model, and bounds what the controller holds.

use moorline_kernel::ledger::{Goal, Ledger};
use moorline_kernel::limits;
use moorline_kernel::model::Replicas;

use crate::base::Node;
use crate::machine::AUDIT_SPAN;
use crate::model::Model;
use crate::ports::scene::Scene;

/// What a controller holds beyond its bounds. `waiting` is the number of calls that have yet to be answered.
pub(crate) fn excess(
    scene: &Scene,
    node: Node,
    ledger: &Ledger,
    waiting: usize,
    settled: bool,
) -> Option<String> {
    let ended = ledger.instances.values().filter(|row| row.is_ended()).count();
    let replicas = ledger
        .instances
        .values()
        .map(|row| (&row.workload, row.replica))
        .collect::<std::collections::BTreeSet<_>>()
        .len();
    let wanted = |replicas| {
        if let Replicas::Count(count) = replicas { count as usize } else { ledger.nodes.len() }
    };
    let asked: usize =
        ledger.workloads.values().map(|row| 1 + wanted(row.replicas).max(wanted(row.spec.replicas))).sum();
    let held = scene.machines[node].kernel()?.footprint();
    let allowed = 64
        + 8 * (ledger.nodes.len() + scene.machines.len() + ledger.trust.peers().len())
        + 4 * (asked + ledger.instances.len() + ledger.jobs.claims().len() + ledger.blobs.len())
        + ledger.jobs.len()
        + scene.machines[node].blob_store.blobs().len();
    let span = AUDIT_SPAN as usize;
    if ended > replicas * limits::HISTORY_PER_REPLICA {
        Some(format!("{ended} ended instances are kept for {replicas} replicas"))
    } else if held > allowed + waiting {
        Some(format!("it holds {held} items in memory, where {allowed} would do"))
    } else if settled && ledger.audit.len() > span * (limits::AUDIT_CHECKPOINTS + 2) {
        Some(format!("{} audit records are kept", ledger.audit.len()))
    } else {
        None
    }
}

pub(crate) fn missing_change(ledger: &Ledger, model: &Model, thorough: bool) -> Option<String> {
    for (name, wanted) in model.workloads.all() {
        let same = |row: &moorline_kernel::ledger::WorkloadRow| {
            row.spec == wanted.spec
                && row.replicas == wanted.replicas
                && row.goal == if wanted.running { Goal::Running } else { Goal::Stopped }
        };
        if !ledger.workloads.get(name).is_some_and(|row| same(row)) {
            return Some(format!("`{name}` is not as it was last set"));
        }
    }
    if let Some((name, _)) = ledger
        .workloads
        .iter()
        .find(|(name, row)| row.goal != Goal::Unloaded && !model.workloads.all().contains_key(*name))
    {
        return Some(format!("`{name}` was unloaded, and is back"));
    }
    if let Some((fence, _)) =
        model.placements.all().iter().find(|(fence, p)| {
            p.launched && !p.ended && !p.recovered && !ledger.instances.contains_key(fence)
        })
    {
        return Some(format!("instance {fence} has been forgotten"));
    }
    if ledger.trust.peers().len() != model.trust.list().len() {
        return Some("the peer list is not as it was last set".into());
    }
    thorough.then(|| ledger.verify_audit().err().map(|error| error.to_string()))?
}

/// How a ledger that was kept up entry by entry differs from the one that a restart would load, or from the leader's.
/// Both are compared as they are printed, which takes in every index and total.
pub(crate) fn drift(scene: &Scene, node: Node, ledger: &Ledger) -> Option<String> {
    let stored = match Ledger::load(scene.machines[node].disk.records()) {
        Ok(stored) => stored,
        Err(error) => return Some(format!("its store cannot be loaded: {error}")),
    };
    let others = [("its store", Some(&stored)), ("the leader", scene.leader_ledger())];
    others.into_iter().find_map(|(whose, other)| {
        let other = other.filter(|other| other.cluster.version == ledger.cluster.version);
        let other = other.filter(|other| !std::ptr::eq(*other, ledger))?;
        if format!("{ledger:?}") == format!("{other:?}") {
            return None;
        }
        let (ours, theirs) = (format!("{ledger:#?}"), format!("{other:#?}"));
        let (at, (our, their)) = ours.lines().zip(theirs.lines()).enumerate().find(|(_, (a, b))| a != b)?;
        let is_a_field = |line: &&str| line.len() - line.trim_start().len() <= 8 && line.contains(':');
        let field = ours.lines().take(at + 1).filter(is_a_field).last()?;
        Some(format!("under `{}` it has `{}`, and {whose} has `{}`", field.trim(), our.trim(), their.trim()))
    })
}
