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

/// A lease runs from when it was asked for, which is before a quorum confirms the leader that grants it. And none runs
/// on once the ledger says that it is over.
pub(crate) fn check_renewal(
    scene: &Scene,
    model: &Model,
    findings: &mut Findings,
    node: Node,
    fence: Fence,
    lease: LeaseEnd,
) {
    let machine = &scene.machines[node];
    let Some(length) = machine.runtime.instances().get(&fence).and_then(|instance| instance.assignment.lease)
    else {
        return;
    };
    let clock = machine.clock();
    // A real node may be answered by its own controller within one tick of its clock.
    if machine.kernel().is_none() {
        return;
    }
    let has_run_out =
        machine.runtime.instances()[&fence].lease.is_some_and(|old| old.stop_at <= clock.mono(scene.now));
    if lease.kill_at >= clock.mono(scene.now) + length {
        let message = format!("the lease of fence {fence} runs from its grant, and not from its request");
        findings.violate("one-exclusive-owner", Some(node), message);
    } else if clock
        .mono_then(scene.log.confirmed_from())
        .is_some_and(|confirmed| lease.kill_at > confirmed + length)
    {
        let message =
            format!("no quorum has confirmed a leader since the lease of fence {fence} was asked for");
        findings.violate("leases-rest-on-a-quorum", Some(node), message);
    } else if has_run_out || model.placements.get(&fence).is_some_and(|placement| placement.lapsed) {
        findings.violate(
            "leases-end-for-good",
            Some(node),
            format!("the lease of fence {fence} was renewed after its end"),
        );
    }
}

/// The ledger now says that the lease is over, so no host has one that is not.
pub(crate) fn check_lapse(scene: &Scene, findings: &mut Findings, fence: Fence) {
    for machine in scene.machines.iter().filter(|machine| machine.kernel().is_some()) {
        let held = machine
            .runtime
            .instances()
            .get(&fence)
            .filter(|instance| instance.is_live())
            .and_then(|instance| instance.lease);
        if held.is_some_and(|lease| lease.stop_at > machine.clock().mono(scene.now)) {
            findings.violate(
                "leases-end-for-good",
                Some(machine.node()),
                format!("the lease of fence {fence} was ended while it ran"),
            );
        }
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
