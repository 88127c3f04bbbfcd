//! A host that hands over is told that it may go only once its work has left, and then it goes.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::Tier;
use moorline_kernel::model::Replicas;
use moorline_kernel::wire::{Message, ToHost};

use crate::base::Node;
use crate::base::findings::Findings;
use crate::features::placement::failover::is_findable;
use crate::features::placement::rules::is_sure;
use crate::machine::Machine;
use crate::machine::runtime::Instance;
use crate::model::Model;
use crate::ports::scene::Scene;
use crate::scenario::DiskFault;

/// A few heartbeats.
const LINGERING: Duration = Duration::from_secs(5);

/// Since when each host that is leaving has had nothing to wait for, and after how many disturbances.
#[derive(Default)]
pub(crate) struct Leavers(BTreeMap<Node, (Duration, u64)>);

impl Leavers {
    /// The node is sending something, and so is still there.
    pub fn check_sender(&mut self, scene: &Scene, model: &Model, findings: &mut Findings, node: Node) {
        let machine = &scene.machines[node];
        let calm = &model.calm;
        let is_free = machine.leaving().is_some()
            && machine.runtime.instances().is_empty()
            && machine.disk.fault() == DiskFault::None
            && model.trust.tier(machine.id()) > Tier::Discovered
            && !model.damage.was_cloned(machine.id())
            && is_findable(scene, model, node)
            && calm.is_network_calm(scene, scene.now)
            && calm.is_leader_calm(scene.now)
            && scene.log.voters().all(|voter| calm.is_calm(scene, voter, scene.now));
        if !is_free {
            self.0.remove(&node);
            return;
        }
        match self.0.get(&node).filter(|(_, disturbances)| *disturbances == calm.disturbances()) {
            Some((since, _)) if *since + LINGERING < scene.now => {
                let message = format!("it has had nothing to hand over since {since:?}, and has not stopped");
                findings.violate("hand-overs-end", Some(node), message);
            }
            Some(_) => {}
            None => _ = self.0.insert(node, (scene.now, calm.disturbances())),
        }
    }
}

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
        && let Some(ledger) = scene.machines[from].ledger()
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
