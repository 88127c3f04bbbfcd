//! Invariants about who is told of whom, and who may open a stream.

use std::collections::BTreeSet;

use moorline::Tier;
use moorline_kernel::access::{Access, Opening};
use moorline_kernel::base::{Name, NodeId};
use moorline_kernel::model::{Notice, Spec, Topic};
use moorline_kernel::port::PeerPolicy;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::machine::runtime::{Instance, behaviour};
use crate::model::Model;
use crate::model::trust::Trust;
use crate::ports::scene::Scene;
use crate::scenario::Behaviour;

/// All that has ever been declared. A host may lag behind the ledger, but never knows more than this.
#[derive(Default)]
pub(crate) struct Declared {
    calls: BTreeSet<(Name, Name)>,
    ingresses: BTreeSet<Name>,
    /// The workloads that the operator has asked a controller to resolve.
    resolved: BTreeSet<Name>,
    trusted: BTreeSet<NodeId>,
    /// Tiers may have changed since `trusted` was added to.
    stale: bool,
}

impl Declared {
    pub fn note_calls(&mut self, specs: &[Spec]) {
        for spec in specs {
            for target in &spec.template.connects_to {
                self.calls.insert((spec.name.clone(), target.workload.clone()));
            }
        }
    }

    pub fn note_resolve(&mut self, workload: Name) {
        self.resolved.insert(workload);
    }

    pub fn note_ingress(&mut self, workload: Name) {
        self.ingresses.insert(workload);
    }

    pub fn note_tiers_may_change(&mut self) {
        self.stale = true;
    }

    /// Called after each entry, to add the keys that it made trusted.
    pub fn note_trusted(&mut self, trust: &Trust) {
        if std::mem::take(&mut self.stale) {
            self.trusted.extend(
                trust.nodes().iter().filter(|(_, node)| node.tier > Tier::Discovered).map(|(key, _)| *key),
            );
        }
    }

    /// A host may be told only of what the workloads that it has run are declared to reach.
    pub fn check_access(
        &self,
        model: &Model,
        findings: &mut Findings,
        node: Node,
        host: NodeId,
        access: &Access,
    ) {
        let own =
            model.placements.hosted().range((host, Name::lossy("0"))..).take_while(|(key, _)| *key == host);
        let had = |wanted: &dyn Fn(&Name) -> bool| own.clone().any(|(_, workload)| wanted(workload));
        let Declared { calls, ingresses, .. } = self;
        let may_call = |caller: &Name, callee: &Name| {
            ingresses.contains(caller) || calls.contains(&(caller.clone(), callee.clone()))
        };
        let undue = access.notices.iter().find(|((topic, fence), notice)| {
            let concerned = match topic {
                Topic::Ingress => ingresses.contains(&notice.workload),
                Topic::Callers(callee) => may_call(&notice.workload, callee) && had(&|own| own == callee),
                Topic::Instances(callee) => {
                    had(&|own| may_call(own, callee))
                        || (self.resolved.contains(callee) && model.members.ever_contained(host))
                }
            };
            // A member that has resolved a workload is one of its callers, also once it is no longer a controller.
            let is_a_member = matches!(topic, Topic::Callers(callee)
                if self.resolved.contains(callee) && had(&|own| own == callee))
                && model.members.ever_contained(notice.host)
                && Notice::is_fence_of_node(*fence);
            notice.host != host
                && !is_a_member
                && !(concerned && model.placements.hosted().contains(&(notice.host, notice.workload.clone())))
        });
        let credential =
            access.ingress.as_ref().filter(|(name, _)| !ingresses.contains(name) || !had(&|own| own == name));
        let message = undue
            .map(|(key, _)| format!("it was told of {key:?}"))
            .or(credential.map(|_| "it has the ingress credential".into()));
        if let Some(message) = message {
            findings.violate(
                "access-is-declared",
                Some(node),
                format!("{message}, which nothing that it has run calls for"),
            );
        }
    }

    pub fn was_ever_trusted(&self, key: NodeId) -> bool {
        self.trusted.contains(&key)
    }

    pub fn check_peer_policy(&self, findings: &mut Findings, node: Node, peer: NodeId, policy: PeerPolicy) {
        if policy.relayed && !policy.relay && !self.trusted.contains(&peer) {
            findings.violate(
                "relays-serve-members",
                Some(node),
                format!("it relays for {peer}, which has never been trusted"),
            );
        }
    }
}

/// Once all is calm, access is exactly what is declared and trusted now. Returns what was reached.
pub(crate) fn unsettled_access(
    scene: &Scene,
    model: &Model,
    core: &[Node],
    ingress: Option<&Name>,
) -> Result<Vec<Sign>, String> {
    let trusted = |key: NodeId| model.trust.tier(key) > Tier::Discovered;
    let mut reached = Vec::new();
    for (node, machine) in core.iter().map(|node| (*node, &scene.machines[*node])) {
        if machine.access().notices.values().any(|notice| !trusted(notice.host) || !trusted(machine.id())) {
            return Err(format!("{} and a host that it knows of are not both trusted", machine.name()));
        }
        let leader =
            scene.log.leader().filter(|leader| *leader != node && !model.members.contains(machine.id()));
        if leader.is_some_and(|leader| {
            scene.network.peer_policy(leader, machine.id()).relayed != trusted(machine.id())
        }) {
            return Err(format!("the leader's relay does not treat {} by its tier", machine.name()));
        }
        if machine.access().ingress.as_ref().is_some_and(|(name, _)| Some(name) != ingress) {
            return Err(format!("{} has the credential of a former ingress", machine.name()));
        }
    }

    let serving = core.iter().filter(|node| trusted(scene.machines[**node].id())).flat_map(|node| {
        scene.machines[*node]
            .runtime
            .instances()
            .values()
            .filter(|instance| instance.is_serving(scene.now))
            .map(move |instance| (*node, instance))
    });
    let serving: Vec<(Node, &Instance)> = serving.collect();
    let targets: Vec<_> =
        serving.iter().filter(|(_, instance)| !instance.assignment.template.ports.is_empty()).collect();
    for (from, caller) in &serving {
        let source = &scene.machines[*from];
        let is_ingress = ingress == Some(&caller.assignment.workload);
        if is_ingress && !source.access().is_ingress(&caller.assignment.workload) {
            return Err(format!("the ingress on {} has no credential", source.name()));
        }
        reached.extend(is_ingress.then_some(Sign::IngressServed));
        for (to, callee) in &targets {
            let target = &scene.machines[*to];
            let workload = &callee.assignment.workload;
            let declared = is_ingress
                || caller.assignment.template.connects_to.iter().any(|wanted| wanted.workload == *workload);
            let port = callee.assignment.template.ports.keys().next().expect("it has ports").clone();
            let opening = Opening { instance: callee.run.fence, port, caller: Some(caller.run.fence) };
            let endpoint = source
                .access()
                .resolve(workload)
                .into_iter()
                .find(|endpoint| endpoint.fence == opening.instance);
            let addrs = |endpoint: moorline::Endpoint| {
                endpoint.addrs.iter().filter_map(|addr| addr.parse().ok()).collect::<Vec<_>>()
            };
            let path = endpoint.and_then(|endpoint| scene.stream_path(*from, *to, &addrs(endpoint)));
            match (declared, target.access().admit(source.id(), &opening), path) {
                (true, Ok(_), Some(relayed)) => {
                    reached.push(if relayed { Sign::Relayed } else { Sign::Streamed })
                }
                (false, Err(_), _) => {}
                (_, admitted, _) => {
                    let what = format!(
                        "`{}` on {} to `{workload}` on {}",
                        caller.assignment.workload,
                        source.name(),
                        target.name()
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

/// No host is sent to an instance that has never passed its readiness check.
pub(crate) fn check_routes(scene: &Scene, findings: &mut Findings, node: Node, access: &Access) {
    for ((_, fence), notice) in access.notices.iter().filter(|(_, notice)| !notice.ports.is_empty()) {
        let never_serves = |instance: &Instance| {
            let template = &instance.assignment.template;
            template.readiness.is_some() && behaviour(template) == Behaviour::Hang
        };
        let mut holders = scene.holders_of(notice.host);
        if holders.any(|machine| machine.runtime.instances().get(fence).is_some_and(never_serves)) {
            let message = format!("it has a route to instance {fence}, which has never been ready");
            findings.violate("routes-lead-to-the-ready", Some(node), message);
        }
    }
}
