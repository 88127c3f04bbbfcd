//! Work is declared, placed, preempted and ended. A placement is checked against every feature that has a say in it.

use std::collections::BTreeSet;

use std::borrow::Cow;

use super::children;
use super::state::Ledger;
use crate::api::{Reply, WorkloadChange};
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::cluster::{Change, Detail, Step};
use crate::features::blobs::Blobs;
use crate::features::jobs::{JobCommand, JobStage};
use crate::features::packages::Packages;
use crate::features::workloads::{Goal, InstanceCommand, InstanceRow, WorkloadCommand};
use crate::limits;
use crate::model::{
    ApplyTerms, Cause, Fence, JobId, JobKind, JobResult, Outcome, Priority, Reservation, Resources,
    Revocation, Slice, Spec, Submission, Template,
};

pub(super) fn run_workload(
    ledger: &mut Ledger,
    step: &mut Step,
    command: WorkloadCommand,
) -> Result<Reply, Error> {
    let Ledger { workloads, instances, packages, .. } = ledger;
    match command {
        WorkloadCommand::Apply { specs, force, terms } => {
            return apply_specs(ledger, step, specs, force, terms.unwrap_or_default());
        }
        WorkloadCommand::Scale { workload, replicas } => {
            workloads.scale(step, instances, &workload, replicas)?
        }
        WorkloadCommand::Stop { workload } => workloads.stop(step, instances, &workload)?,
        WorkloadCommand::Start { workload } => workloads.start(step, instances, &workload)?,
        WorkloadCommand::Unload { workload } => unload(ledger, step, &workload)?,
        WorkloadCommand::Restart { workload, replica } => {
            workloads.restart(step, instances, &workload, replica)?
        }
        WorkloadCommand::Promote { workload } => workloads.promote(step, instances, &workload)?,
        WorkloadCommand::Rollback { workload } => {
            let previous = workloads.previous(&workload)?;
            packages.check(&workloads[&workload].templates[&previous])?;
            workloads.roll_back(step, instances, &workload)?;
        }
        WorkloadCommand::Abandon { workload, revision, reason } => {
            workloads.abandon(step, instances, &workload, revision, reason)?
        }
        WorkloadCommand::Settle { workload, revision } => {
            workloads.settle(step, instances, &workload, revision)?
        }
    }
    Ok(Reply::Done)
}

fn unload(ledger: &mut Ledger, step: &mut Step, workload: &Name) -> Result<(), Error> {
    ledger.workloads.loaded(workload)?;
    ledger.instances.stop_all(step, workload, Cause::Unloaded);
    // A later workload of that name is not the one that the operator looked at.
    if ledger.ingress.is(workload) {
        ledger.ingress.set(step, None);
    }
    ledger.workloads.unload(step, &mut ledger.instances, workload)
}

fn apply_specs(
    ledger: &mut Ledger,
    step: &mut Step,
    specs: Vec<Spec>,
    force: bool,
    terms: ApplyTerms,
) -> Result<Reply, Error> {
    let superseded = ledger.check_apply(&specs, force, &terms)?;
    for (spec, _) in specs.iter().zip(&superseded).filter(|(_, answer)| answer.is_none()) {
        if spec.template.code_blobs().next().is_some()
            && ledger.workloads.preview_apply(spec, force).change != WorkloadChange::Unchanged
        {
            spec.template.code_blobs().try_for_each(|blob| ledger.blobs.check_stored(blob))?;
        }
    }
    let remarks = ledger.remarks(&specs, &terms);
    let pruned = ledger.pruned(&specs, &terms);
    let applied = specs.into_iter().zip(remarks).zip(superseded).map(|((spec, remarks), superseded)| {
        superseded.unwrap_or_else(|| {
            let name = spec.name.clone();
            let applied = ledger.workloads.apply(step, &mut ledger.instances, spec, force);
            ledger.workloads.note_applier(&name, &terms);
            remarks.add_to(applied)
        })
    });
    let mut applied: Vec<_> = applied.collect();
    for one in pruned {
        unload(ledger, step, &Name::lossy(&one.workload))?;
        applied.push(one);
    }
    Ok(Reply::Applied(applied))
}

pub(super) fn run_instance(
    ledger: &mut Ledger,
    step: &mut Step,
    command: InstanceCommand,
) -> Result<Reply, Error> {
    match command {
        InstanceCommand::Place { fence, workload, replica, revision, node, gpus } => {
            place(ledger, step, fence, InstanceRow::new(workload, replica, revision, node, gpus))?
        }
        InstanceCommand::Stop { fence, cause } => ledger.instances.retract(step, fence, cause),
        InstanceCommand::End { fence, outcome } => end_instance(ledger, step, fence, outcome),
        InstanceCommand::Preempt { fence, by } => {
            let priority = ledger.workloads.loaded(&by)?.spec.priority;
            preempt(ledger, step, fence, &by, priority)?
        }
        InstanceCommand::Move(moves) => {
            return Ok(Reply::Moves(ledger.instances.mark_moves(step, &ledger.nodes, &moves)));
        }
        InstanceCommand::NoteFailures(fence, failures) => ledger.instances.note_failures(fence, failures),
        InstanceCommand::Stay(fence) => ledger.instances.cancel_move(step, fence),
    }
    Ok(Reply::Done)
}

fn place(ledger: &mut Ledger, step: &mut Step, fence: Fence, mut row: InstanceRow) -> Result<(), Error> {
    let workload = ledger.workloads.loaded(&row.workload)?;
    let node = ledger.nodes.known(row.node)?;
    let refuse = |why: &str| {
        Err(ErrorCode::Conflict
            .with(format!("cannot place {}/{} on {}: {why}", row.workload, row.replica, node.name)))
    };
    if workload.goal != Goal::Running
        || workload.revision_for(row.replica) != Some(row.revision)
        || fence <= ledger.cluster.last_fence
    {
        return refuse("the decision is out of date");
    }
    let template = workload.templates[&row.revision].clone();
    let Some(facts) = node.facts.as_ref().filter(|_| node.admits(template.min_tier())) else {
        return refuse("its tier or status does not allow it");
    };
    ledger.packages.check(&template)?;
    let withheld = ledger.secrets.withheld(&ledger.nodes, &row.workload, &template, row.node);
    let may_exist = || ledger.volume_view().may_exist_unknown(&template).filter(|_| !step.of_release_1);
    if let Some(why) =
        withheld.or_else(|| ledger.volume_refusal(&row.workload, &template, row.node)).or_else(may_exist)
    {
        return refuse(&why);
    }
    if let Some(shortfall) = ledger
        .reservations
        .of(row.node)
        .shortfall_of(facts, Reservation { workload: &row.workload, template: &template, gpus: &row.gpus })
    {
        return refuse(&format!("it is {shortfall}"));
    }
    if ledger
        .instances
        .replica(&row.workload, row.replica)
        .any(|(_, other)| other.lease.is_some() && !other.is_ended())
    {
        return refuse("an exclusive instance may still be running");
    }
    let detail = Detail::Placed { fence, revision: row.revision, name: node.name.clone(), node: row.node };
    row.lease = template.exclusive.then(|| template.lease.unwrap_or(ledger.cluster.timing.lease));
    // Every instance shares its workload's copy of the name.
    row.workload = workload.spec.name.clone();
    row.failures = ledger.instances.failures_before(&row);
    ledger.cluster.edit().last_fence = fence;
    for volume in &template.volumes {
        if !ledger.volumes.contains_key(volume) {
            ledger.volumes.create(step, &ledger.nodes, volume, row.node, None);
        }
        if !step.of_release_1 {
            ledger.volumes.on_placed(step, &ledger.nodes, volume, template.min_tier());
        }
    }
    add_instance(ledger, step, fence, row, "place", detail);
    Ok(())
}

pub(crate) fn add_instance(
    ledger: &mut Ledger,
    step: &mut Step,
    fence: Fence,
    row: InstanceRow,
    action: &'static str,
    detail: Detail,
) {
    ledger.reservations.add(row.node, ledger.workloads.reservation_of(&row));
    let template = ledger.workloads.template_of(&row).clone();
    expose(ledger, row.node, &template);
    ledger.instances.add(step, fence, row, action, detail);
}

/// Notes what the host may come to have, and to reach.
fn expose(ledger: &mut Ledger, node: NodeId, template: &Template) {
    if !template.connects_to.is_empty() {
        ledger.nodes.note_caller(node);
    }
    ledger.secrets.expose(node, template);
}

pub(crate) fn end_instance(ledger: &mut Ledger, step: &mut Step, fence: Fence, outcome: Outcome) {
    let Some(row) = ledger.instances.get(&fence).filter(|row| !row.is_ended()) else { return };
    ledger.reservations.remove(row.node, ledger.workloads.reservation_of(row));
    for volume in &ledger.workloads.template_of(row).volumes {
        step.changes.extend([Change::Volumes(row.node), Change::Volume(volume.clone())]);
    }
    let name = row.workload.clone();
    let history =
        if ledger.workloads[&name].goal == Goal::Unloaded { 0 } else { limits::HISTORY_PER_REPLICA };
    ledger.instances.end(step, fence, outcome, history);
    ledger.workloads.tidy(step, &ledger.instances, &name);
}

/// `fence` is an instance's, or a claim's.
fn preempt(
    ledger: &mut Ledger,
    step: &mut Step,
    fence: Fence,
    by: &Name,
    urgent: Priority,
) -> Result<(), Error> {
    let instance = ledger.instances.get(&fence).map(|row| ledger.workloads[&row.workload].spec.priority);
    let Some(victim) = instance.or(ledger.jobs.claims().get(&fence).map(|claim| claim.priority)) else {
        return Ok(());
    };
    if !(urgent.preempt && victim.preemptible && victim.level < urgent.level) {
        return Err(ErrorCode::Conflict.with(format!("`{by}` may not preempt fence {fence}")));
    }
    let why = format!("preempted by `{by}`");
    ledger.jobs.recall(step, fence, &why);
    ledger.instances.retract_for(step, fence, Cause::Preempted, Detail::Preempted(fence, by.clone()));
    Ok(())
}

pub(super) fn run_job(ledger: &mut Ledger, step: &mut Step, command: JobCommand) -> Result<Reply, Error> {
    match command {
        JobCommand::Submit(batch) => return submit(ledger, step, batch).map(Reply::Submitted),
        JobCommand::SubmitChildren { machine, fence, mut batch } => {
            children::adopt(ledger, step, machine, fence, &mut batch)?;
            return submit(ledger, step, batch).map(Reply::Submitted);
        }
        JobCommand::CancelChild { machine, fence, job } => {
            children::cancel_child(ledger, step, machine, fence, job)?
        }
        JobCommand::Yield(fence) => children::yield_slot(ledger, step, fence)?,
        JobCommand::Cancel(id) => ledger.jobs.cancel(step, id)?,
        JobCommand::SetLimits { capacity, keep, keep_for } => {
            ledger.jobs.set_limits(step, capacity, keep, keep_for);
            return Ok(Reply::Queue(ledger.jobs.queue_info(ledger.blobs.totals())));
        }
        JobCommand::Wake(id) => ledger.jobs.wake(step, id),
        JobCommand::Claim { job, fence, node, gpus } => claim(ledger, step, job, fence, node, gpus)?,
        JobCommand::End { fence, outcome, result } => end_claim(ledger, step, fence, outcome, result),
        JobCommand::Preempt { fence, by } => {
            let JobKind { name, priority, .. } =
                ledger.jobs.kinds()[&ledger.jobs.find(&ledger.cluster, by)?.kind].clone();
            preempt(ledger, step, fence, &name, priority)?;
        }
        JobCommand::Condemn(id) => ledger.jobs.condemn(step, id, |template| ledger.packages.check(template)),
        JobCommand::PruneByWallClock => ledger.jobs.prune_by_wall_clock(step.time_ms),
        JobCommand::Prune => ledger.jobs.prune(step.cluster.uptime()),
        JobCommand::GiveUp(id) => ledger.jobs.give_up(step, id),
    }
    Ok(Reply::Done)
}

pub(super) fn submit(
    ledger: &mut Ledger,
    step: &mut Step,
    batch: Vec<Submission>,
) -> Result<Vec<JobId>, Error> {
    ledger.jobs.submit(step, batch, |submission| may_run(&ledger.packages, &ledger.blobs, submission))
}

/// Its code is not revoked, and a quorum has what it names.
pub(super) fn may_run(packages: &Packages, blobs: &Blobs, submission: &Submission) -> Result<(), Error> {
    packages.check(&submission.kind.template)?;
    submission.blobs().try_for_each(|blob| blobs.check_stored(blob))
}

fn claim(
    ledger: &mut Ledger,
    step: &mut Step,
    job: JobId,
    fence: Fence,
    node: NodeId,
    gpus: Vec<Slice>,
) -> Result<(), Error> {
    let row = ledger.jobs.find(&ledger.cluster, job)?;
    let host = ledger.nodes.known(node)?;
    let assignment = ledger.jobs.next_attempt(job, fence, gpus);
    let template = &assignment.template;
    let fits = |facts| ledger.reservations.of(node).shortfall_of(facts, assignment.reservation()).is_none();
    // Release 1 let a job pass for the workload of its name.
    let mut as_named = Cow::Borrowed(&**template);
    if step.of_release_1 {
        as_named.to_mut().resources = Resources::default();
    }
    if row.stage != JobStage::Ready
        || fence <= ledger.cluster.last_fence
        || !host.admits(template.min_tier())
        || !host.facts.as_deref().is_some_and(fits)
        || ledger.secrets.withheld(&ledger.nodes, &assignment.workload, &as_named, node).is_some()
    {
        return Err(ErrorCode::Conflict.with(format!("{} cannot claim job {job}", host.name)));
    }
    ledger.packages.check(template)?;
    ledger.cluster.edit().last_fence = fence;
    expose(ledger, node, template);
    ledger.jobs.claim(step, job, node, assignment);
    ledger.index_claim(fence)
}

pub(crate) fn end_claim(
    ledger: &mut Ledger,
    step: &mut Step,
    fence: Fence,
    outcome: Outcome,
    result: JobResult,
) {
    let Some(claim) = ledger.jobs.claims().get(&fence) else { return };
    ledger.reservations.remove(claim.node, claim.assignment.reservation());
    let job = claim.stopping.is_none().then_some(claim.job);
    ledger.jobs.end_claim(step, fence, outcome, result);
    if let Some(row) = job.map(|job| &ledger.jobs[&job]).filter(|row| row.output().is_some())
        && let Some((schedule, _)) = row.order.slot()
    {
        ledger.schedules.on_success(step, schedule);
    }
}

/// Queued jobs fail when their turn comes, since there may be a million of them.
pub(super) fn revoke_code(ledger: &mut Ledger, step: &mut Step, all: &[Revocation]) -> Result<(), Error> {
    let mut all = all.to_vec();
    // An image goes with its files, under any other name.
    let named = ledger.blob_view().images().find(|image| all.contains(&Revocation::Package(image.digest)));
    if let Some(image) = named {
        all = Vec::from_iter(BTreeSet::from_iter(all.into_iter().chain(image.revocations())));
    }
    for what in ledger.packages.revoke(step, &all)? {
        recall_code(ledger, step, what);
    }
    Ok(())
}

fn recall_code(ledger: &mut Ledger, step: &mut Step, what: Revocation) {
    let hit = |template: &Template| template.revocations().any(|one| one == what);

    let workloads =
        ledger.workloads.iter().filter(|(_, row)| row.templates.values().any(|template| hit(template)));
    for name in workloads.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
        let doomed = ledger
            .instances
            .of(&name)
            .filter(|(_, row)| !row.is_ended() && hit(ledger.workloads.template_of(row)));
        for fence in doomed.map(|(fence, _)| fence).collect::<Vec<_>>() {
            ledger.instances.retract_for(step, fence, Cause::Recalled, Detail::Recalled(fence, what));
        }
        step.changes.push(Change::Workload(name));
    }
    let doomed = ledger.jobs.claims().values().filter(|claim| hit(&claim.assignment.template));
    for job in doomed.map(|claim| claim.job).collect::<Vec<_>>() {
        ledger.jobs.condemn(step, job, |template| ledger.packages.check(template));
    }
}
