//! A host is retired only as the operator may ask, only once it can do no more harm, and for good.

use std::collections::BTreeMap;

use moorline_kernel::base::{Name, NodeId};
use moorline_kernel::ledger::{Hold, Ledger, NodeCommand, RetireCommand};
use moorline_kernel::model::{Fence, Topic};

use crate::coverage::Sign;
use crate::world::{Instance, Machine, World};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Retiring {
    Withdrawn,
    Lost,
    Retired,
}

pub(crate) type Retirements = BTreeMap<NodeId, Retiring>;

impl World {
    pub(super) fn check_retirement(&mut self, command: RetireCommand) {
        let model = &mut self.checkers.model;
        match command {
            RetireCommand::Begin { node, lost, deadline, .. } => {
                let before = model.retirements.get(&node).copied();
                let allowed = before.is_none() || (lost && before == Some(Retiring::Withdrawn));
                if !allowed
                    || !model.nodes.contains_key(&node)
                    || model.seats.now.contains_key(&node)
                    || (model.is_revoked(node) && !lost)
                {
                    return;
                }
                model.node(&NodeCommand::SetHold { node, hold: Some(Hold::Draining { deadline }) });
                model.retirements.insert(node, if lost { Retiring::Lost } else { Retiring::Withdrawn });
                if lost {
                    self.check_node_command(NodeCommand::Revoke(node));
                    before.into_iter().for_each(|_| self.coverage.hit(Sign::RetirementEscalated));
                }
            }
            RetireCommand::Release { node, .. } => {
                self.forbid(node, "it still runs something", |instance| instance.is_live());
                self.check_node_command(NodeCommand::Revoke(node));
                self.checkers.model.retirements.insert(node, Retiring::Withdrawn);
            }
            RetireCommand::Finish(node) => {
                let was = model.retirements.insert(node, Retiring::Retired);
                self.coverage.hit(if was == Some(Retiring::Lost) {
                    Sign::RetiredAsLost
                } else {
                    Sign::RetiredAsWithdrawn
                });
                self.forbid(node, "its lease has not run out", |i| {
                    i.is_live() && i.assignment.lease.is_some() && !i.uncooperative
                });
                self.check_shut_out(node);
            }
            RetireCommand::Forget(_) => {}
        }
    }

    fn forbid(&mut self, key: NodeId, why: &str, wrong: impl Fn(&Instance) -> bool) {
        let found =
            self.machines.iter().position(|m| m.id == key && m.runtime.instances.values().any(&wrong));
        // Without its records, a host may obey a deposed leader.
        if let Some(node) = found.filter(|node| !self.checkers.machines[*node].wiped) {
            self.violate("retired-never-returns", Some(node), format!("it was retired, but {why}"));
        }
    }

    fn check_shut_out(&mut self, key: NodeId) {
        let model = &self.checkers.model;
        let admits = |(node, machine): &(usize, &Machine)| {
            let wanted = |fence: &Fence| {
                model.placements.get(fence).is_some_and(|placement| !placement.ended && !placement.recovered)
            };
            let serves = |callee: &Name| {
                machine.access.tenants.iter().any(|(fence, tenant)| {
                    tenant.workload == *callee && !tenant.template.ports.is_empty() && wanted(fence)
                })
            };
            let calls = machine.access.notices.iter().any(|((topic, _), notice)| {
                notice.machine == key && matches!(topic, Topic::Callers(callee) if serves(callee))
            });
            calls
                && machine.is_up()
                && model.tier(machine.id) > moorline::Tier::Discovered
                && !self.checkers.machines[*node].wiped
        };
        if let Some((node, _)) = self.machines.iter().enumerate().find(admits) {
            self.violate(
                "retired-never-returns",
                Some(node),
                format!("it still lets in {key}, which is retired"),
            );
        }
    }

    /// For a controller that has applied the whole log.
    pub(super) fn returned_from_retirement(&self, ledger: &Ledger) -> Option<String> {
        let mut retired =
            self.checkers.model.retirements.iter().filter(|(_, state)| **state == Retiring::Retired);
        let is_back = |key: &NodeId| {
            !ledger.is_revoked(*key)
                || ledger.instances.values().any(|row| row.node == *key && !row.is_ended())
        };
        retired.find(|(key, _)| is_back(key)).map(|(key, _)| format!("{key} was retired, and is back"))
    }

    /// A host that is in reach, and has no volume to find a home for, is seen through.
    pub(super) fn unsettled_retirement(&self, ledger: &Ledger, core: &[&Machine]) -> Result<(), String> {
        let model = &self.checkers.model;
        let all_heard = model
            .nodes
            .keys()
            .all(|key| model.is_revoked(*key) || core.iter().any(|machine| machine.id == *key));
        let stuck = model.retirements.iter().find(|(key, state)| {
            **state != Retiring::Retired
                && all_heard
                && !ledger.volumes.values().any(|row| row.hosts().any(|host| host == **key))
        });
        stuck.map_or(Ok(()), |(key, _)| Err(format!("{key} is still retiring")))
    }
}
