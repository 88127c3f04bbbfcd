//! Running work submits jobs, and cancels them. Each is checked under its fence as it is applied.

use super::state::Ledger;
use crate::base::{Digest, Error, ErrorCode, NodeId};
use crate::cluster::Step;
use crate::features::workloads::Phase;
use crate::model::{Fence, JobId, JobKind, Order, Parent, Submission, Submitter, Tier};

/// An instance or a claim whose fence is current, and whose host is trusted.
pub(crate) struct Holder<'a> {
    ledger: &'a Ledger,
    parent: Parent<'a>,
    submitter: Submitter,
}

impl<'a> Holder<'a> {
    pub fn of(ledger: &'a Ledger, machine: NodeId, fence: Fence) -> Result<Self, Error> {
        // One that is stopping in order may still finish what it has begun. It has no successor yet if it is exclusive.
        let instance =
            ledger.instances.get(&fence).filter(|row| !matches!(row.phase, Phase::Ended { .. })).map(|row| {
                let priority = ledger.workloads[&row.workload].spec.priority;
                (
                    row.node,
                    Parent {
                        name: &row.workload,
                        template: ledger.workloads.template_of(row),
                        priority,
                        depth: 0,
                    },
                    None,
                )
            });
        let claim = ledger.jobs.current_claim(fence).map(|claim| {
            let depth = ledger.jobs.kinds()[&claim.kind].depth.unwrap_or(0);
            let assignment = &claim.assignment;
            (
                claim.node,
                Parent {
                    name: &assignment.workload,
                    template: &assignment.template,
                    priority: claim.priority,
                    depth,
                },
                Some(claim.job),
            )
        });
        let is_there = |host: NodeId| {
            ledger.nodes.machine_of(host) == machine
                && ledger.nodes[&host].tier > Tier::Discovered
                && !ledger.nodes.is_revoked(host)
        };
        match instance.or(claim).filter(|(host, ..)| is_there(*host)) {
            Some((_, parent, job)) => {
                Ok(Self { ledger, submitter: Submitter { name: parent.name.clone(), job }, parent })
            }
            None => Err(ErrorCode::Forbidden
                .with(format!("the fence {fence} is stale, or its host is no longer trusted"))),
        }
    }

    /// Makes `kind` that of its children, if it may submit these.
    pub fn adopt(&self, kind: &mut JobKind, orders: &[Order]) -> Result<(), Error> {
        self.parent.adopt(kind)?;
        orders.iter().flat_map(Order::after).try_for_each(|other| self.check_readable(*other))
    }

    pub fn may_submit_any(&self) -> bool {
        self.parent.template.may_submit.is_some()
    }

    pub fn runs_image(&self, digest: Digest) -> bool {
        self.parent.template.image().is_some_and(|image| image.digest == digest)
    }

    pub fn check_own(&self, id: JobId) -> Result<(), Error> {
        let theirs = self.ledger.jobs.find(&self.ledger.cluster, id)?.order.submitter();
        match theirs.is_some_and(|theirs| theirs.is_like(&self.submitter)) {
            true => Ok(()),
            false => {
                Err(ErrorCode::Forbidden
                    .with(format!("job {id} was not submitted by `{}`", self.parent.name)))
            }
        }
    }

    /// A job also reads itself, and those that it waited for.
    pub fn check_readable(&self, id: JobId) -> Result<(), Error> {
        match self
            .submitter
            .job
            .is_some_and(|own| own == id || self.ledger.jobs[&own].order.after().contains(&id))
        {
            true => Ok(()),
            false => self.check_own(id),
        }
    }
}

/// Makes these the children of whatever runs under the fence, if it may submit them.
pub(super) fn adopt(
    ledger: &Ledger,
    step: &mut Step,
    machine: NodeId,
    fence: Fence,
    batch: &mut [Submission],
) -> Result<(), Error> {
    let holder = Holder::of(ledger, machine, fence)?;
    for Submission { kind, orders } in batch {
        holder.adopt(kind, orders)?;
        for order in orders {
            order.ties.get_or_insert_default().submitter = Some(holder.submitter.clone());
        }
    }
    step.actor = match holder.submitter {
        Submitter { job: Some(job), .. } => format!("job {job}"),
        Submitter { name, job: None } => format!("workload {name}"),
    };
    Ok(())
}

pub(super) fn cancel_child(
    ledger: &mut Ledger,
    step: &mut Step,
    machine: NodeId,
    fence: Fence,
    job: JobId,
) -> Result<(), Error> {
    Holder::of(ledger, machine, fence)?.check_own(job)?;
    ledger.jobs.cancel(step, job)
}

pub(super) fn yield_slot(ledger: &mut Ledger, step: &mut Step, fence: Fence) -> Result<(), Error> {
    let Some(claim) = ledger.jobs.current_claim(fence).filter(|claim| claim.has_slot()) else {
        return Ok(());
    };
    ledger.reservations.remove(claim.node, claim.assignment.reservation());
    ledger.jobs.yield_slot(step, fence);
    ledger.index_claim(fence)
}
