//! An exclusive replica has one owner at a time, and its fences rise.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline_kernel::base::Name;
use moorline_kernel::model::Fence;
use moorline_kernel::port::LeaseEnd;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::machine::Machine;
use crate::machine::runtime::Instance;
use crate::model::Model;
use crate::ports::scene::Scene;

#[derive(Default)]
pub(crate) struct Owners {
    /// The newest owner that each exclusive replica has had, and its machine.
    newest: BTreeMap<(Name, u32), (Fence, Node)>,
}

impl Owners {
    /// An instance has begun to execute.
    pub fn check_running(
        &mut self,
        scene: &Scene,
        model: &Model,
        findings: &mut Findings,
        node: Node,
        fence: Fence,
    ) {
        let assignment = &scene.machines[node].runtime.instances()[&fence].assignment;
        if assignment.lease.is_none() {
            return;
        }
        let replica = (assignment.workload.clone(), assignment.replica);
        let name = format!("{}/{}", assignment.workload, assignment.replica);
        let also = |(other, machine): (Node, &Machine)| {
            other != node
                && machine.runtime.instances().get(&fence).is_some_and(|i| i.is_live() && !i.uncooperative)
        };
        if model.damage.any_cloned() && scene.machines.iter().enumerate().any(also) {
            return findings.violate(
                "one-exclusive-owner",
                Some(node),
                format!("{name} began with fence {fence} on two machines"),
            );
        }
        let Some((old, at)) = self.newest.insert(replica, (fence, node)).filter(|(old, _)| *old != fence)
        else {
            return;
        };
        findings.hit(Sign::ExclusiveMoved);
        let still = |instance: &Instance| instance.is_live() && !instance.uncooperative;
        if scene.machines[at].runtime.instances().get(&old).is_some_and(still) {
            let message = format!(
                "{name} began with fence {fence}, while fence {old} still ran on {}",
                scene.machines[at].name()
            );
            findings.violate("one-exclusive-owner", Some(node), message);
        } else if old > fence {
            findings.violate(
                "fences-rise",
                Some(node),
                format!("{name} began with fence {fence}, after {old}"),
            );
        }
    }
}

/// A lease must run from when it was asked for, which is before the host hears that it was granted.
pub(crate) fn check_renewal(
    scene: &Scene,
    findings: &mut Findings,
    node: Node,
    fence: Fence,
    lease: LeaseEnd,
) {
    let machine = &scene.machines[node];
    let length = machine.runtime.instances().get(&fence).and_then(|instance| instance.assignment.lease);
    // A real node may be answered by its own controller within one tick of its clock.
    if length.is_some_and(|length| lease.kill_at >= machine.clock().mono(scene.now) + length)
        && machine.kernel().is_some()
    {
        let message = format!("the lease of fence {fence} runs from its grant, and not from its request");
        findings.violate("one-exclusive-owner", Some(node), message);
    }
}

/// The leader decided at `made_at` that a lease was over. If the host's process died under that lease, the leader went by
/// its clock alone. So where every clock is true, it must have left room for its own to be 4% fast and the host's 4% slow.
pub(crate) fn check_margin(
    scene: &Scene,
    model: &Model,
    findings: &mut Findings,
    fence: Fence,
    made_at: Duration,
) {
    if scene.machines.iter().any(|machine| machine.clock().has_drifted()) || model.damage.any_cloned() {
        return;
    }
    for machine in scene.machines.iter().filter(|machine| !machine.is_up()) {
        let Some(instance) = machine.runtime.instances().get(&fence) else { continue };
        let (Some(lease), Some(length)) = (instance.lease, instance.assignment.lease) else { continue };
        let died_at = model.calm.troubled_at(machine.node());
        if died_at > made_at || machine.clock().mono(died_at) >= lease.stop_at {
            continue;
        }
        findings.hit(Sign::LeaseOutwaited);
        let waited = machine.clock().mono(made_at) + length - lease.kill_at;
        if waited < length * 104 / 96 {
            let message = format!("a lease of {length:?} was taken to be over after {waited:?}");
            findings.violate("leases-allow-for-drift", Some(machine.node()), message);
        }
    }
}
