//! Invariants about tiers, bindings and revocation.

use moorline_kernel::ledger::{Ledger, NodeCommand, TrustCommand};
use moorline_kernel::model::Tier;

use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::model::Model;
use crate::model::placements::Placement;
use crate::model::trust::{Retiring, Trust};
use crate::ports::scene::Scene;

pub(crate) fn check_trust_command(trust: &mut Trust, findings: &mut Findings, command: &TrustCommand) {
    if let TrustCommand::Dismiss(key) = command
        && trust.nodes().get(key).is_some_and(|node| node.invited)
    {
        findings.hit(Sign::Dismissed);
    }
    let bound = trust.bindings().len();
    match trust.apply(command) {
        Err(why) => findings.violate("tiers-are-the-operators", None, why),
        Ok(()) if trust.bindings().len() > bound => findings.hit(Sign::FirstUse),
        Ok(()) => {}
    }
}

pub(crate) fn check_node_command(
    scene: &Scene,
    model: &mut Model,
    findings: &mut Findings,
    command: NodeCommand,
) {
    model.trust.apply_node(&command);
    match command {
        NodeCommand::Revoke(key) if model.trust.is_revoked(key) => {
            if model.trust.retirements().get(&key) == Some(&Retiring::Withdrawn) {
                model.trust.set_retirement(key, Retiring::Lost);
            }
            for _ in 0..model.placements.revoke(key) {
                findings.hit(Sign::RevokedWithWork);
            }
            model.calm.trouble_network(scene.now);
        }
        NodeCommand::Arrive { node, vouched: false, .. } => {
            let exclusive =
                |p: &Placement| model.workloads.get(&p.replica.0).is_some_and(|w| w.spec.template.exclusive);
            if model.placements.all().values().any(|p| p.node == node && !p.ended && exclusive(p)) {
                findings.hit(Sign::Displaced);
            }
        }
        _ => {}
    }
}

pub(crate) fn differing_trust(ledger: &Ledger, model: &Model) -> Option<String> {
    let held = |key| ledger.nodes.get(key).map_or(Tier::Discovered, |row| row.tier);
    match ledger
        .nodes
        .keys()
        .chain(model.trust.nodes().keys())
        .find(|key| held(key) != model.trust.tier(**key))
    {
        Some(key) => {
            Some(format!("{key} is {}, and the operator made it {}", held(key), model.trust.tier(*key)))
        }
        None => (*ledger.trust.bindings() != *model.trust.bindings()).then(|| {
            format!("the bindings are {:?}, not {:?}", *ledger.trust.bindings(), model.trust.bindings())
        }),
    }
}
