//! A host that hands over is told that it may go only once its work has left.

use moorline_kernel::model::Replicas;
use moorline_kernel::wire::{Message, ToHost};

use crate::base::Node;
use crate::base::findings::Findings;
use crate::features::placement::rules::is_sure;
use crate::machine::Machine;
use crate::machine::runtime::Instance;
use crate::model::Model;
use crate::ports::scene::Scene;

pub(crate) fn check_message(
    scene: &Scene,
    model: &Model,
    findings: &mut Findings,
    from: Node,
    to: Node,
    bytes: &[u8],
) {
    let host = &scene.machines[to];
    if host.leaving().is_some()
        && matches!(host.protocol().read(bytes), Ok(Message::ToHost(ToHost::HandedOver(_))))
        // What the leader has yet to apply cannot be held against it.
        && let Some(ledger) = scene.machines[from].kernel().and_then(|kernel| kernel.ledger())
        && ledger.cluster.version.index == scene.log.last_index()
    {
        check_handed_over(scene, model, findings, to);
    }
}

pub(crate) fn check_handed_over(scene: &Scene, model: &Model, findings: &mut Findings, node: Node) {
    let mut left = wanted_on(model, &scene.machines[node]);
    let holds_up = |instance: &&Instance| {
        instance.assignment.attempt.is_some() || could_move(scene, model, node, instance)
    };
    if let Some(instance) = left.find(holds_up) {
        let message = format!("it may go, although it still runs {}", instance.assignment.fence);
        findings.violate("hand-overs-wait", Some(node), message);
    }
}

/// What the machine runs, and has not been told to stop.
fn wanted_on<'a>(model: &Model, machine: &'a Machine) -> impl Iterator<Item = &'a Instance> {
    machine.runtime.instances().values().filter(move |instance| {
        let placement = model.placements.get(&instance.assignment.fence);
        instance.is_live() && placement.is_some_and(|placement| !placement.retracted && !placement.ended)
    })
}

/// Only where that is certain: an untroubled host runs the very same thing, and is still open to it.
fn could_move(scene: &Scene, model: &Model, node: Node, instance: &Instance) -> bool {
    let template = &instance.assignment.template;
    let is_movable = model.workloads.get(&instance.assignment.workload).is_some_and(|workload| {
        workload.replicas != Replicas::EveryHost && workload.spec.template == *template
    }) && template.volumes.is_empty()
        && !template.is_finite();
    let takes_it = |other: &Machine| {
        let is_open = model.trust.nodes().get(&other.id()).is_some_and(|host| {
            host.hold.is_none() && host.tier >= template.min_tier() && is_sure(template, other.facts(), host)
        });
        other.node() != node
            && other.leaving().is_none()
            && is_open
            && model.calm.is_calm(scene, other.node(), scene.now)
            && wanted_on(model, other).any(|twin| twin.assignment.template == *template)
    };
    is_movable
        && model.calm.is_network_calm(scene, scene.now)
        && model.calm.is_leader_calm(scene.now)
        && scene.machines.iter().any(takes_it)
}
