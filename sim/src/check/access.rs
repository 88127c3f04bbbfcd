//! Invariants about who is told of whom, and who may open a stream.

use std::collections::BTreeSet;
use std::sync::Arc;

use moorline::Tier;
use moorline_kernel::access::{Access, Opening};
use moorline_kernel::base::{Name, NodeId};
use moorline_kernel::model::Topic;
use moorline_kernel::port::PeerPolicy;

use crate::coverage::Sign;
use crate::world::{Instance, Node, World};

/// All that has ever been declared. A host may lag behind the ledger, but never knows more than this.
#[derive(Default)]
pub(crate) struct Declared {
    pub calls: BTreeSet<(Name, Name)>,
    pub ingresses: BTreeSet<Name>,
    pub trusted: BTreeSet<NodeId>,
    /// Tiers may have changed since `trusted` was added to.
    pub stale: bool,
}

impl World {
    pub fn on_access(&mut self, node: Node, host: NodeId, access: Arc<Access>) {
        let model = &self.checkers.model;
        let own = model.hosted.range((host, Name::lossy("0"))..).take_while(|(key, _)| *key == host);
        let had = |wanted: &dyn Fn(&Name) -> bool| own.clone().any(|(_, workload)| wanted(workload));
        let Declared { calls, ingresses, .. } = &model.declared;
        let may_call = |caller: &Name, callee: &Name| {
            ingresses.contains(caller) || calls.contains(&(caller.clone(), callee.clone()))
        };
        let undue = access.notices.iter().find(|((topic, _), notice)| {
            let concerned = match topic {
                Topic::Ingress => ingresses.contains(&notice.workload),
                Topic::Callers(callee) => may_call(&notice.workload, callee) && had(&|own| own == callee),
                Topic::Instances(callee) => had(&|own| may_call(own, callee)),
            };
            notice.host != host
                && !(concerned && model.hosted.contains(&(notice.host, notice.workload.clone())))
        });
        let credential =
            access.ingress.as_ref().filter(|(name, _)| !ingresses.contains(name) || !had(&|own| own == name));
        let message = undue
            .map(|(key, _)| format!("it was told of {key:?}"))
            .or(credential.map(|_| "it has the ingress credential".into()));
        if let Some(message) = message {
            self.violate(
                "access-is-declared",
                Some(node),
                format!("{message}, which nothing that it has run calls for"),
            );
        }
        if host == self.machines[node].id {
            self.machines[node].access = access;
        }
    }

    pub fn check_regard(&mut self, node: Node, peer: NodeId, regard: PeerPolicy) {
        if regard.relayed && !regard.relay && !self.checkers.model.declared.trusted.contains(&peer) {
            self.violate(
                "relays-serve-members",
                Some(node),
                format!("it relays for {peer}, which has never been trusted"),
            );
        }
    }

    /// Once all is calm, access is exactly what is declared and trusted now. Returns what was reached.
    pub(super) fn unsettled_access(
        &self,
        core: &[Node],
        ingress: Option<&Name>,
    ) -> Result<Vec<Sign>, String> {
        let model = &self.checkers.model;
        let trusted = |key: NodeId| model.tier(key) > Tier::Discovered;
        let mut reached = Vec::new();
        for (node, machine) in core.iter().map(|node| (*node, &self.machines[*node])) {
            if machine.access.notices.values().any(|notice| !trusted(notice.host) || !trusted(machine.id)) {
                return Err(format!("{} and a host that it knows of are not both trusted", machine.name));
            }
            let leader = self
                .log
                .leader
                .filter(|leader| *leader != node && !model.seats.now.contains_key(&machine.id));
            if leader
                .is_some_and(|leader| self.network.regard(leader, machine.id).relayed != trusted(machine.id))
            {
                return Err(format!("the leader's relay does not treat {} by its tier", machine.name));
            }
            if machine.access.ingress.as_ref().is_some_and(|(name, _)| Some(name) != ingress) {
                return Err(format!("{} has the credential of a former ingress", machine.name));
            }
        }

        let serving = core.iter().filter(|node| trusted(self.machines[**node].id)).flat_map(|node| {
            self.machines[*node]
                .runtime
                .instances
                .values()
                .filter(|instance| instance.is_serving(self.now))
                .map(move |instance| (*node, instance))
        });
        let serving: Vec<(Node, &Instance)> = serving.collect();
        let targets: Vec<_> =
            serving.iter().filter(|(_, instance)| !instance.assignment.template.ports.is_empty()).collect();
        for (from, caller) in &serving {
            let (source, is_ingress) = (&self.machines[*from], ingress == Some(&caller.assignment.workload));
            if is_ingress && !source.access.is_ingress(&caller.assignment.workload) {
                return Err(format!("the ingress on {} has no credential", source.name));
            }
            reached.extend(is_ingress.then_some(Sign::IngressServed));
            for (to, callee) in &targets {
                let (target, workload) = (&self.machines[*to], &callee.assignment.workload);
                let declared = is_ingress
                    || caller
                        .assignment
                        .template
                        .connects_to
                        .iter()
                        .any(|wanted| wanted.workload == *workload);
                let port = callee.assignment.template.ports.keys().next().expect("it has ports").clone();
                let opening = Opening { instance: callee.run.fence, port, caller: Some(caller.run.fence) };
                let endpoint = source
                    .access
                    .resolve(workload)
                    .into_iter()
                    .find(|endpoint| endpoint.fence == opening.instance);
                let addrs = |endpoint: moorline::Endpoint| {
                    endpoint.addrs.iter().filter_map(|addr| addr.parse().ok()).collect::<Vec<_>>()
                };
                let path = endpoint.and_then(|endpoint| self.stream_path(*from, *to, &addrs(endpoint)));
                match (declared, target.access.admit(source.id, &opening), path) {
                    (true, Ok(_), Some(relayed)) => {
                        reached.push(if relayed { Sign::Relayed } else { Sign::Streamed })
                    }
                    (false, Err(_), _) => {}
                    (_, admitted, _) => {
                        let what = format!(
                            "`{}` on {} to `{workload}` on {}",
                            caller.assignment.workload, source.name, target.name
                        );
                        return Err(format!(
                            "{what} is declared: {declared}; admitted: {admitted:?}; path: {path:?}"
                        ));
                    }
                }
            }
        }
        Ok(reached)
    }
}
