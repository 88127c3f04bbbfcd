//! Work is taken from a host only if something was wrong with it.

use std::time::Duration;

use moorline_kernel::base::NodeId;
use moorline_kernel::model::{Fence, PeerEntry, Tier};

use crate::base::findings::Findings;
use crate::base::{Node, address};
use crate::model::Model;
use crate::ports::scene::Scene;

/// The leader decided at `made_at` that the host of an instance or a claim was lost.
pub(crate) fn check_calm_host(
    scene: &Scene,
    model: &Model,
    findings: &mut Findings,
    host: NodeId,
    fence: Fence,
    made_at: Duration,
) {
    let Some(node) = scene.machines.iter().position(|machine| machine.id() == host) else { return };
    if !model.damage.was_cloned(host)
            && !model.trust.is_revoked(host)
            && model.calm.is_network_calm(scene, made_at)
            && model.calm.is_calm(scene, node, made_at)
            && is_findable(scene, model, node)
            // A leader that changes its address cuts its own connections, and cannot be dialled.
            && scene.log.leader().is_none_or(|leader| scene.is_at_home(leader))
    {
        findings.violate(
            "healthy-work-stays",
            Some(node),
            format!("fence {fence} was given up, and nothing was wrong with its host"),
        );
    }
}

/// Whether a leader that tries will find the machine.
pub(crate) fn is_findable(scene: &Scene, model: &Model, node: Node) -> bool {
    let machine = &scene.machines[node];
    let own = address(machine.name());
    // A host that dials knows only the founders. If it missed their replacement, its owner must reconfigure it.
    let founder = |voter: Node| {
        scene.machines[voter].is_founder()
            && model.calm.is_calm(scene, voter, scene.now)
            && !scene.network.is_isolated(voter)
    };
    if machine.members().is_some() {
        return machine.has_the_cluster_secret();
    }
    let dials = (machine.dials() || machine.is_founder())
        && (!model.members.has_changed() || (machine.dials() && scene.log.voters().any(founder)));
    let listed =
        |entry: &PeerEntry| entry.addr() == Some(&own) && model.trust.resolve(entry) == Some(machine.id());
    let sought = scene.network.has_discovery()
        && !machine.is_dial_only()
        && model.trust.tier(machine.id()) > Tier::Discovered;
    // The controllers that a token named may be gone, and the host obeys no founder that it left out.
    let introduced = machine.token().is_some() && model.members.has_changed();
    !scene.is_spare(node)
        && !introduced
        && (dials || sought || (scene.is_at_home(node) && model.trust.list().iter().any(listed)))
}
