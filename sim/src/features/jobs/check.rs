//! Invariants about what the machines really hold and run: blobs, packages and attempts.

use moorline::{JobId, JobState, Tier};
use moorline_kernel::model::{Blob, Fence, Payload, Template};

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::features::jobs::queue::{Job, Queue};
use crate::features::placement::rules::trusts;
use crate::machine::Machine;
use crate::machine::runtime::{Instance, Stage};
use crate::model::Model;
use crate::ports::scene::Scene;

/// A controller has deleted its copy.
pub(crate) fn check_deletion(
    scene: &Scene,
    model: &Model,
    queue: &Queue,
    findings: &mut Findings,
    node: Node,
    blob: Blob,
) {
    findings.hit(Sign::BlobDeleted);
    let machine = &scene.machines[node];
    let knows = machine.ledger().is_some();
    let needs = |(id, job): (_, &Job)| {
        let output = queue.results().get(id).map(|(_, output)| output.as_ref());
        output.unwrap_or(Some(&job.order.input)).and_then(|payload| payload.blob()) == Some(blob)
    };
    let others = scene
        .machines
        .iter()
        .filter(|other| model.members.contains(other.id()) && other.blob_store.blobs().contains(&blob))
        .count();
    if knows
        && queue.jobs().iter().any(needs)
        && others <= model.members.count() / 2
        && !model.members.has_changed()
    {
        findings.violate("blobs-reach-a-quorum", Some(node), format!("it deleted {blob}, which a job needs"));
    }
}

fn lacks_code(machine: &Machine, template: &Template) -> bool {
    template.cached(&machine.facts().arch).any(|cached| !machine.blob_store.packages().contains(&cached))
}

pub(crate) fn check_cache(scene: &Scene, model: &Model, findings: &mut Findings, node: Node) {
    let machine = &scene.machines[node];
    let lacks = |one: &Instance| one.is_live() && lacks_code(machine, &one.assignment.template);
    let bytes: u64 = machine.blob_store.packages().iter().map(|package| package.bytes).sum();
    if (bytes > machine.facts().code.cache || machine.runtime.instances().values().any(lacks))
        && !model.damage.was_wiped(node)
    {
        findings.violate(
            "cache-is-bounded",
            Some(node),
            format!("its cache has {bytes} bytes, or lacks a package that runs"),
        );
    }
}

/// A runtime has been told to start something that is not running.
pub(crate) fn check_artifacts(
    scene: &Scene,
    model: &Model,
    queue: &Queue,
    findings: &mut Findings,
    node: Node,
    fence: Fence,
) {
    let machine = &scene.machines[node];
    let wiped = model.damage.was_wiped(node);
    let instance = &machine.runtime.instances()[&fence];
    let blob_store = &machine.blob_store;
    let assignment = &instance.assignment;
    let job = instance.assignment.attempt.as_ref();
    let running = machine.runtime.instances().values().filter(|one| {
        one.assignment.attempt.is_some()
            && !matches!(one.stage, Stage::Ended(_))
            && !queue.claims.has_yielded(one.run.fence)
    });
    let placement = model.placements.get(&fence);
    let most = placement
        .and_then(|placement| placement.host.as_ref()?.facts.as_ref())
        .map_or(0, |facts| facts.concurrency());
    let (invariant, why) = if lacks_code(machine, &assignment.template)
        || job.is_some_and(|attempt| {
            (instance.is_process() || attempt.input.blob().is_some()) && !blob_store.inputs().contains(&fence)
        }) {
        ("no-orphans", "without its package or its input")
    } else if !trusts(machine, &assignment.template) {
        ("signers-are-trusted", "from a package that its owner does not trust")
    } else if job.is_none() || wiped {
        return;
    } else if running.count() > most as usize {
        ("concurrency-holds", "beside as many jobs as its host takes")
    } else if placement.is_some_and(|placement| placement.launched) {
        ("attempts-are-charged", "twice under one claim")
    } else {
        return;
    };
    findings.violate(invariant, Some(node), format!("fence {fence} was started {why}"));
}

/// Whether no controller in reach has the blob, as after a recovery.
fn is_lost(model: &Model, core: &[&Machine], blob: Blob) -> bool {
    !core
        .iter()
        .any(|machine| model.members.contains(machine.id()) && machine.blob_store.blobs().contains(&blob))
}

pub(crate) fn lacks_package(model: &Model, core: &[&Machine], template: &Template) -> bool {
    template.code_blobs().any(|blob| is_lost(model, core, blob))
}

/// A job whose package or input is lost is tried again and again, for as long as a host that has not tried it is full.
pub(crate) fn is_retried(model: &Model, core: &[&Machine], job: &Job) -> bool {
    let lacks_input = matches!(job.order.input, Payload::Blob(blob) if is_lost(model, core, blob));
    !job.state.is_finished()
        && !job.unable.is_empty()
        && (lacks_input || lacks_package(model, core, &job.kind.template))
        && core.iter().any(|machine| !job.unable.contains(&machine.id()))
}

/// Once all is mended, every job has finished that a host could take, and has left nothing behind. `takes` says
/// whether one could.
pub(crate) fn unsettled_jobs(
    scene: &Scene,
    model: &Model,
    queue: &Queue,
    core: &[&Machine],
    takes: impl Fn(&Machine, &Job) -> bool,
) -> Result<(), String> {
    // Whether a child, or a job that others wait for, could run is asked in its own turn.
    let waits = |id: JobId, job: &Job| {
        queue.is_blocked(job) || (job.state == JobState::Running && queue.has_unfinished_children(id))
    };
    for (id, job) in queue.jobs().iter().filter(|(id, job)| !job.state.is_finished() && !waits(**id, job)) {
        if (job.state == JobState::Running && !is_retried(model, core, job))
            || queue.is_revoked(&job.kind.template)
        {
            return Err(format!("job {id} is still {}", job.state));
        } else if let Some(machine) = core.iter().find(|machine| takes(machine, job)) {
            return Err(format!("job {id} is queued, and {} could take it", machine.name()));
        }
    }
    if queue.keeps_too_many() {
        return Err("more finished jobs are kept than were to be".into());
    }
    let has_a_parent = |machine: &Machine| {
        machine.runtime.instances().values().any(|one| {
            one.assignment.attempt.as_ref().is_some_and(|attempt| queue.has_unfinished_children(attempt.job))
        })
    };
    for machine in core
        .iter()
        .filter(|machine| model.trust.tier(machine.id()) > Tier::Discovered && !has_a_parent(machine))
    {
        let stays =
            |one: &Instance| one.assignment.attempt.is_some() || queue.is_revoked(&one.assignment.template);
        let tidy = (machine.blob_store.inputs().is_empty() && machine.blob_store.outputs().is_empty())
            || model.damage.was_wiped(scene.node(machine.name()));
        if !tidy
            || machine.blob_store.packages().iter().any(|cached| queue.is_revoked_package(cached.id))
            || machine
                .runtime
                .instances()
                .values()
                .any(|one| stays(one) && (one.is_live() || one.is_process()))
        {
            return Err(format!("{} still has a job, its files, or a revoked package", machine.name()));
        }
    }
    let controllers: Vec<_> = core
        .iter()
        .filter(|machine| model.members.contains(machine.id()) && machine.ledger().is_some())
        .collect();
    for machine in &controllers {
        let listed = &machine.ledger().expect("it has one").blobs;
        let is_left = |blob: &&Blob| queue.blobs.was_dropped(blob) && !listed.contains_key(blob);
        if let Some(blob) = machine.blob_store.blobs().iter().find(is_left) {
            return Err(format!("{} still has {blob}, which was dropped", machine.name()));
        }
    }
    let holders =
        |blob: &Blob| controllers.iter().filter(|machine| machine.blob_store.blobs().contains(blob)).count();
    match queue
        .stored()
        .iter()
        .find(|blob| !model.members.has_changed() && ![0, controllers.len()].contains(&holders(blob)))
    {
        Some(blob) => Err(format!("only some controllers have {blob}")),
        None => Ok(()),
    }
}
