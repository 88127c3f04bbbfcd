//! Invariants about what is placed where, and what the runtimes are told to start.

use std::time::Duration;

use moorline_kernel::base::Name;
use moorline_kernel::format::TableId;
use moorline_kernel::ledger::{Cause, InstanceCommand};
use moorline_kernel::model::{Fence, Outcome, Priority, Refusal, Replicas, Tier};

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::features::placement::failover::check_calm_host;
use crate::features::placement::owners::{check_lapse, check_margin};
use crate::features::placement::rules::{broken_rule, fits};
use crate::machine::runtime::{Instance, Stage};
use crate::model::Model;
use crate::model::placements::Placement;
use crate::ports::scene::Scene;

pub(crate) fn check_instance(
    scene: &Scene,
    model: &mut Model,
    findings: &mut Findings,
    command: InstanceCommand,
    made_at: Duration,
) {
    let entry = scene.log_len;
    match command {
        InstanceCommand::Place { fence, workload, replica, node, .. } => {
            let counted = |replicas| !matches!(replicas, Replicas::Count(count) if replica >= count);
            let wanted = model.workloads.get(&workload).is_some_and(|w| w.running && counted(w.replicas));
            model.placements.note_hosted(node, workload.clone());
            let host = model.trust.nodes().get(&node).cloned();
            let replica = (workload, replica);
            // A placement that the ledger refused leaves its number free.
            let higher = model
                .placements
                .all()
                .range(fence..)
                .find(|(_, other)| other.launched)
                .map(|(fence, _)| *fence);
            let placement = Placement {
                neighbours: model.neighbours(node, entry),
                node,
                host,
                replica,
                wanted,
                launched: false,
                retracted: false,
                ended: false,
                lapsed: false,
                succeeded: false,
                ended_in: None,
                recovered: false,
            };
            model.placements.insert(fence, placement);

            model.placements.note_change(scene.now);
            if let Some(higher) = higher {
                findings.violate("fences-rise", None, format!("fence {fence} was given out after {higher}"));
            }
        }
        InstanceCommand::Stop { fence, cause } => {
            model.placements.note_change(scene.now);
            let Some(placement) = model.placements.retract(fence) else { return };
            let node = placement.node;
            let replica = placement.replica.clone();
            let older = || {
                model
                    .placements
                    .all()
                    .range(..fence)
                    .any(|(_, p)| p.replica == replica && !p.retracted && !p.ended)
            };
            match cause {
                Cause::Lost => {
                    findings.hit(Sign::Failover);
                    check_calm_host(scene, model, findings, node, fence, made_at);
                }
                Cause::Surplus if older() => findings.hit(Sign::OriginalKept),
                Cause::Failing => findings.hit(Sign::MovedForFailing),
                Cause::Drained => findings.hit(Sign::Drained),
                Cause::Separated => findings.hit(Sign::Followed),
                Cause::Rebalanced => findings.hit(Sign::Rebalanced),
                Cause::Restarted => findings.hit(Sign::ReplicaRestarted),
                _ => {}
            }
        }
        // The victim of a preemption may be a job, so `check_preemption` is called through the queue.
        InstanceCommand::Preempt { .. } | InstanceCommand::Move(_) | InstanceCommand::NoteFailures(..) => {}
        InstanceCommand::Stay(_) => findings.hit(Sign::MoveCalledOff),
        InstanceCommand::End { fence, outcome } => {
            model.placements.end(fence, entry);
            match outcome {
                Outcome::Refused(Refusal::Withheld(_)) => findings.hit(Sign::SecretWithheld),
                Outcome::Finished(exit) if exit.is_success() => model.placements.succeed(fence),
                Outcome::Refused(_) => findings.hit(Sign::Refused),
                Outcome::LeaseExpired => {
                    findings.hit(Sign::LeaseExpired);
                    check_margin(scene, model, findings, fence, made_at);
                    check_lapse(scene, findings, fence);
                    model.placements.lapse(fence);
                }
                _ => {}
            }
        }
    }
}

/// The workload or job `by`, of priority `urgent`, preempts `fence`. `job` is the victim's priority, if
/// it is a job.
pub(crate) fn check_preemption(
    model: &mut Model,
    findings: &mut Findings,
    fence: Fence,
    job: Option<Priority>,
    by: &Name,
    urgent: Option<Priority>,
) {
    // A rollout cannot answer for the instances that others take from it.
    model.calm.disturb();
    model.placements.note_change(findings.now());
    let Some(placement) = model.placements.retract(fence) else { return };
    findings.hit(if job.is_some() { Sign::ClaimPreempted } else { Sign::Preempted });
    let victim = job.or(model.workloads.get(&placement.replica.0).map(|workload| workload.spec.priority));
    if !victim.zip(urgent).is_some_and(|(v, u)| u.preempt && v.preemptible && v.level < u.level) {
        let message = format!("`{by}` ({urgent:?}) preempted fence {fence} ({victim:?})");
        findings.violate("preemption-follows-priority", None, message);
    }
}

/// A runtime has been told to start something that is not running.
pub(crate) fn check_launch(
    scene: &Scene,
    model: &mut Model,
    findings: &mut Findings,
    node: Node,
    fence: Fence,
) {
    if let Some((invariant, why)) = wrong_launch(scene, model, node, fence) {
        let assignment = &scene.machines[node].runtime.instances()[&fence].assignment;
        let message =
            format!("{}/{} (fence {fence}) was started, but {why}", assignment.workload, assignment.replica);
        return findings.violate(invariant, Some(node), message);
    }
    let instances = scene.machines[node].runtime.instances();
    let own = &instances[&fence].assignment.gpus;
    let shares = |other: &Instance| {
        other.run.fence != fence && own.iter().any(|slice| other.assignment.gpus.contains(slice))
    };
    if !own.is_empty() && instances.values().any(shares) {
        findings.hit(Sign::SharedGpu);
    }
    if model.placements.launch(fence) {
        findings.hit(Sign::LocalRestart);
        if model.trust.tier(scene.machines[node].id()) == Tier::Discovered {
            findings.hit(Sign::DemotedWithWork);
        }
    }
}

fn wrong_launch(scene: &Scene, model: &Model, node: Node, fence: Fence) -> Option<(&'static str, String)> {
    let machine = &scene.machines[node];
    let instance = &machine.runtime.instances()[&fence];
    let template = &instance.assignment.template;
    let placement = model.placements.get(&fence).filter(|placement| placement.node == machine.id());
    let Some((placement, host)) = placement.and_then(|placement| Some((placement, placement.host.as_ref()?)))
    else {
        return Some(("placed-on-trusted-hosts", "it was never placed there".into()));
    };
    let present =
        machine.runtime.instances().values().filter(|instance| !matches!(instance.stage, Stage::Ended(_)));
    let record = TableId::HostInstances.key(&(machine.id(), fence));
    // A real node has facts of its own making, which only its description shows.
    let facts = host.facts.as_ref().filter(|_| machine.kernel().is_none()).unwrap_or(machine.facts());
    // Without its records, a host cannot tell a deposed leader's old word from the newest.
    let wiped = model.damage.was_wiped(node);
    // Replacing a volume does not wait for an ordinary writer on a silent host, which runs on until that returns.
    let is_written_off = !template.exclusive
        && template.volumes.iter().any(|volume| model.placements.was_replaced_under(volume, fence));
    Some(if host.tier < template.placement.min_tier.max(Tier::Paired) || host.hold.is_some() {
        (
            "placed-on-trusted-hosts",
            format!("its host was {} when it was placed, with the hold {:?}", host.tier, host.hold),
        )
    } else if let Some(why) = broken_rule(template, host.facts.as_ref().unwrap_or(facts), host) {
        ("capacity-and-constraints", why)
    } else if let Some(other) =
        template.placement.together_with.iter().find(|w| !placement.neighbours.contains(*w))
    {
        ("capacity-and-constraints", format!("`{other}` was not on its host"))
    } else if machine.refuses(&placement.replica.0) || !facts.runtimes.contains(&template.runtime) {
        ("capacity-and-constraints", "its host does not take it".into())
    } else if !wiped && !fits(facts, present.map(|instance| &instance.assignment), None) {
        ("capacity-and-constraints", "its host has no room for it".into())
    } else if template.exclusive && (instance.assignment.lease.is_none() || instance.lease.is_none()) {
        ("one-exclusive-owner", "it is exclusive, and has no lease".into())
    } else if !placement.wanted {
        ("removed-work-never-returns", "it was not wanted when it was placed".into())
    } else if placement.ended && !wiped && !is_written_off {
        ("removed-work-never-returns", "it had ended for good".into())
    } else if !machine.disk.claims(&record) {
        ("durable-before-visible", "its host has no durable record of it".into())
    } else {
        return None;
    })
}

/// A runtime is being told to forget an instance.
pub(crate) fn check_release(scene: &Scene, findings: &mut Findings, node: Node, fence: Fence) {
    let instance = scene.machines[node].runtime.instances().get(&fence);
    if instance.is_some_and(|instance| !matches!(instance.stage, Stage::Ended(_))) {
        findings.violate("no-orphans", Some(node), format!("instance {fence} was given up while it ran"));
    }
}
