//! A host is retired only as the operator may ask, only once it can do no more harm, and for good.

use moorline_kernel::base::{Name, NodeId};
use moorline_kernel::ledger::{Hold, Ledger, NodeCommand, RetireCommand};
use moorline_kernel::model::{Fence, Topic};

use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::features::trust::check::check_node_command;
use crate::machine::Machine;
use crate::machine::runtime::Instance;
use crate::model::Model;
use crate::model::trust::Retiring;
use crate::ports::scene::Scene;

pub(crate) fn check_retirement(
    scene: &Scene,
    model: &mut Model,
    findings: &mut Findings,
    command: RetireCommand,
) {
    match command {
        RetireCommand::Begin { node, lost, deadline, .. } => {
            let before = model.trust.retirements().get(&node).copied();
            let allowed = before.is_none() || (lost && before == Some(Retiring::Withdrawn));
            if !allowed
                || !model.trust.nodes().contains_key(&node)
                || model.members.contains(node)
                || (model.trust.is_revoked(node) && !lost)
            {
                return;
            }
            model.trust.apply_node(&NodeCommand::SetHold { node, hold: Some(Hold::Draining { deadline }) });
            model.trust.set_retirement(node, if lost { Retiring::Lost } else { Retiring::Withdrawn });
            if lost {
                check_node_command(scene, model, findings, NodeCommand::Revoke(node));
                if before.is_some() {
                    findings.hit(Sign::RetirementEscalated);
                }
            }
        }
        RetireCommand::Release { node, .. } => {
            forbid(scene, model, findings, node, "it still runs something", |instance| instance.is_live());
            check_node_command(scene, model, findings, NodeCommand::Revoke(node));
            model.trust.set_retirement(node, Retiring::Withdrawn);
        }
        RetireCommand::Finish(node) => {
            let was = model.trust.set_retirement(node, Retiring::Retired);
            findings.hit(if was == Some(Retiring::Lost) {
                Sign::RetiredAsLost
            } else {
                Sign::RetiredAsWithdrawn
            });
            forbid(scene, model, findings, node, "its lease has not run out", |i| {
                i.is_live() && i.assignment.lease.is_some() && !i.uncooperative
            });
            check_shut_out(scene, model, findings, node);
        }
        RetireCommand::Forget(_) => {}
    }
}

fn forbid(
    scene: &Scene,
    model: &Model,
    findings: &mut Findings,
    key: NodeId,
    why: &str,
    wrong: impl Fn(&Instance) -> bool,
) {
    let found =
        scene.machines.iter().position(|m| m.id() == key && m.runtime.instances().values().any(&wrong));
    // Without its records, a host may obey a deposed leader.
    if let Some(node) = found.filter(|node| !model.damage.was_wiped(*node)) {
        findings.violate("retired-never-returns", Some(node), format!("it was retired, but {why}"));
    }
}

fn check_shut_out(scene: &Scene, model: &Model, findings: &mut Findings, key: NodeId) {
    let admits = |(node, machine): &(usize, &Machine)| {
        let wanted = |fence: &Fence| {
            model.placements.get(fence).is_some_and(|placement| !placement.ended && !placement.recovered)
        };
        let serves = |callee: &Name| {
            machine.access().tenants.iter().any(|(fence, tenant)| {
                tenant.workload == *callee && !tenant.template.ports.is_empty() && wanted(fence)
            })
        };
        let calls = machine.access().notices.iter().any(|((topic, _), notice)| {
            notice.machine == key && matches!(topic, Topic::Callers(callee) if serves(callee))
        });
        calls
            && machine.is_up()
            && model.trust.tier(machine.id()) > moorline::Tier::Discovered
            && !model.damage.was_wiped(*node)
    };
    if let Some((node, _)) = scene.machines.iter().enumerate().find(admits) {
        findings.violate(
            "retired-never-returns",
            Some(node),
            format!("it still lets in {key}, which is retired"),
        );
    }
}

/// A retired host that is back, in a ledger that has applied the whole log.
pub(crate) fn returned_from_retirement(model: &Model, ledger: &Ledger) -> Option<String> {
    let mut retired = model.trust.retirements().iter().filter(|(_, state)| **state == Retiring::Retired);
    let is_back = |key: &NodeId| {
        !ledger.nodes.is_revoked(*key)
            || ledger.instances.values().any(|row| row.node == *key && !row.is_ended())
    };
    retired.find(|(key, _)| is_back(key)).map(|(key, _)| format!("{key} was retired, and is back"))
}

/// A host that is in reach, and has no volume to find a home for, is seen through.
pub(crate) fn unsettled_retirement(model: &Model, ledger: &Ledger, core: &[&Machine]) -> Result<(), String> {
    let all_heard = model
        .trust
        .nodes()
        .keys()
        .all(|key| model.trust.is_revoked(*key) || core.iter().any(|machine| machine.id() == *key));
    let stuck = model.trust.retirements().iter().find(|(key, state)| {
        **state != Retiring::Retired
            && all_heard
            && !ledger.volumes.values().any(|row| row.hosts().any(|host| host == **key))
    });
    stuck.map_or(Ok(()), |(key, _)| Err(format!("{key} is still retiring")))
}
