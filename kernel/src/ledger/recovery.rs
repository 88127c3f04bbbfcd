//! A ledger that may be out of date becomes the start of a new epoch, and catches up with the hosts.

use std::collections::BTreeSet;

use super::command::{Adoptee, RecoveryCommand};
use super::controllers::make_host;
use super::execution::{add_instance, end_claim, end_instance};
use super::state::Ledger;
use super::volumes::doubt_volumes;
use crate::base::{Error, Identity, NodeId};
use crate::cluster::{Detail, Hashing, Step};
use crate::features::workloads::{Goal, InstanceRow};
use crate::model::{Assignment, Fence, Membership, Outcome, Version};

/// Begins `epoch`, with `identity`, which is a member, as the only controller and an empty log.
pub(crate) fn begin_epoch(ledger: &mut Ledger, identity: &Identity, epoch: u32, recovery: u64, time_ms: u64) {
    let me = identity.id();
    let cluster = ledger.cluster.edit();
    let from = std::mem::replace(&mut cluster.version, Version { epoch, index: 0 });
    cluster.last_fence = cluster.epoch_fence();
    let step = &mut Step::new("recovery", time_ms, *cluster);
    let asked =
        ledger.workloads.values().flat_map(|row| row.templates.values()).map(|template| template.lease);
    let leases =
        ledger.instances.values().map(|row| row.lease).chain(asked).chain([ledger.cluster.recovering]);
    let longest = leases.max().flatten().max(Some(ledger.cluster.timing.lease));
    ledger.cluster.edit().recovering = longest;
    ledger.controllers.set_changing(None);
    let detail = Detail::Recovered { epoch, from };
    step.record("recover", "cluster", detail);

    let mut members = ledger.controllers.membership.members.clone();
    for (other, member) in members.extract_if(.., |node, _| *node != me) {
        make_host(ledger, step, other, member);
    }
    let membership = Membership { version: ledger.cluster.version, recovery, members };
    let link = membership.endorsed_by(identity, ledger.cluster.id);
    ledger.controllers.set_membership(membership, link);

    // Each may have had a successor since, with a higher fence, so none can go on.
    let exclusive = ledger.instances.iter().filter(|(_, row)| row.lease.is_some());
    for fence in exclusive.map(|(fence, _)| *fence).collect::<Vec<_>>() {
        end_instance(ledger, step, fence, Outcome::LeaseExpired);
    }
    // A claim may have ended since, and its host have forgotten it, so none can go on either.
    ledger.jobs.begin_epoch(&ledger.cluster);
    for fence in ledger.jobs.claims().keys().copied().collect::<Vec<_>>() {
        ledger.jobs.recall(step, fence, "the cluster was recovered");
        end_claim(ledger, step, fence, Outcome::Stopped, Default::default());
    }
    // The quorum that had a blob need not have included this controller.
    for blob in ledger.blobs.keys().copied().collect::<Vec<_>>() {
        ledger.blobs.doubt(step, blob);
    }
    doubt_volumes(ledger, step);
    for node in ledger.nodes.keys().copied().collect::<Vec<_>>() {
        let row = ledger.nodes.edit(step, node);
        row.unsurveyed = !row.revoked;
    }
    ledger.audit.append(step, Hashing::Values);
}

/// An instance that was placed in the part of history that is lost, if it can be taken on. Only what
/// the ledger itself describes can be, or a host could bring work of its own into the cluster.
pub(crate) fn adoptee(ledger: &Ledger, node: NodeId, assignment: &Assignment) -> Option<Adoptee> {
    let Assignment { fence, workload, replica, template, lease, gpus, .. } = assignment;
    let row = ledger.workloads.get(workload).filter(|row| row.goal == Goal::Running)?;
    let (revision, _) = row.templates.iter().rfind(|(_, known)| *known == template)?;
    let trusted = ledger.nodes.get(&node)?.tier >= template.min_tier();
    let devices = gpus.len() == template.gpu.as_ref().map_or(0, |ask| ask.count as usize);
    let fits = trusted
        && devices
        && lease.is_none()
        && !template.exclusive
        && template.volumes.is_empty()
        && is_lost_fence(ledger, *fence);
    fits.then(|| Adoptee {
        fence: *fence,
        workload: workload.clone(),
        replica: *replica,
        revision: *revision,
        gpus: gpus.clone(),
    })
}

fn is_lost_fence(ledger: &Ledger, fence: Fence) -> bool {
    fence < ledger.cluster.epoch_fence() && !ledger.instances.contains_key(&fence)
}

pub(super) fn run(ledger: &mut Ledger, step: &mut Step, command: RecoveryCommand) -> Result<(), Error> {
    match command {
        RecoveryCommand::Adopt { node, held, unknown } if ledger.nodes.known(node)?.unsurveyed => {
            ledger.nodes.edit(step, node).unsurveyed = false;
            adopt(ledger, step, node, held.into_iter().collect(), unknown);
        }
        RecoveryCommand::Adopt { .. } => {}
        RecoveryCommand::Finish => ledger.cluster.edit().recovering = None,
    }
    Ok(())
}

fn adopt(ledger: &mut Ledger, step: &mut Step, node: NodeId, held: BTreeSet<Fence>, unknown: Vec<Adoptee>) {
    let gone = ledger
        .instances
        .on(node)
        .map(|(fence, _)| fence)
        .filter(|fence| *fence < ledger.cluster.epoch_fence() && !held.contains(fence));
    for fence in gone.collect::<Vec<_>>() {
        end_instance(ledger, step, fence, Outcome::Withdrawn);
    }
    for Adoptee { fence, workload, replica, revision, gpus } in unknown {
        let wanted = ledger
            .workloads
            .get(&workload)
            .is_some_and(|row| row.goal == Goal::Running && row.templates.contains_key(&revision));
        if wanted && is_lost_fence(ledger, fence) {
            let on = ledger.nodes.name_of(node);
            let row = InstanceRow::new(workload, replica, revision, node, gpus);
            add_instance(ledger, step, fence, row, "adopt", Detail::Adopted { fence, on });
        }
    }
    let strays = held.iter().filter(|fence| !ledger.instances.contains_key(fence)).count();
    let detail = Detail::Surveyed { held: held.len() as u64, unknown: strays as u64 };
    step.record("survey", &node.to_string(), detail);
}
