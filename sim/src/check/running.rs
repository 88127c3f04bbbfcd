//! Invariants about what the runtimes are told to start, and what really runs.

use std::collections::BTreeSet;

use moorline_kernel::model::{Constraint, Facts, Fence, Resources, Template, Tier};

use crate::coverage::Sign;
use crate::world::{Instance, Node, Stage, World};

/// The first rule that does not hold. The cluster may have changed a host's name, so that is left out.
pub(super) fn broken_rule<'a>(template: &'a Template, facts: &Facts) -> Option<&'a Constraint> {
    template.placement.require.iter().find(|rule| {
        let (Constraint::In { key, values } | Constraint::NotIn { key, values }) = rule;
        let value = match key.as_str() {
            "name" => return false,
            "os" => Some(facts.os.to_string()),
            "arch" => Some(facts.arch.to_string()),
            _ => facts.labels.get(key).cloned(),
        };
        value.is_some_and(|value| values.contains(&value)) != matches!(rule, Constraint::In { .. })
    })
}

/// Whether there is room for all of these at once.
pub(super) fn fits<'a>(capacity: &Resources, templates: impl Iterator<Item = &'a Template>) -> bool {
    let (mut cpu, mut memory, mut ports) = (0, 0, BTreeSet::new());
    for template in templates {
        cpu += template.resources.cpu_millis;
        memory += template.resources.memory;
        if !template.ports.values().flatten().all(|port| ports.insert(*port)) {
            return false;
        }
    }
    cpu <= capacity.cpu_millis && memory <= capacity.memory
}

impl World {
    /// A runtime has been told to start something that is not running.
    pub fn check_launch(&mut self, node: Node, fence: Fence) {
        if let Some((invariant, why)) = self.wrong_launch(node, fence) {
            let assignment = &self.machines[node].runtime.instances[&fence].assignment;
            let message = format!(
                "{}/{} (fence {fence}) was started, but {why}",
                assignment.workload, assignment.replica
            );
            return self.violate(invariant, Some(node), message);
        }
        let placement = self.checkers.model.placements.get_mut(&fence).expect("it was checked");
        if std::mem::replace(&mut placement.launched, true) {
            self.coverage.hit(Sign::LocalRestart);
            if self.checkers.model.tier(self.machines[node].id) == Tier::Discovered {
                self.coverage.hit(Sign::DemotedWithWork);
            }
        }
    }

    fn wrong_launch(&self, node: Node, fence: Fence) -> Option<(&'static str, String)> {
        let machine = &self.machines[node];
        let template = &machine.runtime.instances[&fence].assignment.template;
        let placement =
            self.checkers.model.placements.get(&fence).filter(|placement| placement.node == machine.id);
        let Some((placement, host)) =
            placement.and_then(|placement| Some((placement, placement.host.as_ref()?)))
        else {
            return Some(("placed-on-trusted-hosts", "it was never placed there".into()));
        };
        let present =
            machine.runtime.instances.values().filter(|instance| !matches!(instance.stage, Stage::Ended(_)));
        // A host's record of an instance is keyed by its space, the host and the fence.
        let record = postcard::to_stdvec(&(33u8, machine.id, fence)).expect("numbers encode");
        // A real node has facts of its own making, which only its description shows.
        let facts = host.facts.as_ref().filter(|_| machine.kernel().is_none()).unwrap_or(&machine.facts);
        // Without its records, a host cannot tell a deposed leader's old word from the newest.
        let wiped = self.checkers.machines[node].wiped;
        Some(if host.tier < template.placement.min_tier.max(Tier::Paired) || host.hold.is_some() {
            (
                "placed-on-trusted-hosts",
                format!("its host was {} when it was placed, with the hold {:?}", host.tier, host.hold),
            )
        } else if let Some(rule) = broken_rule(template, facts) {
            ("capacity-and-constraints", format!("`{rule}` does not hold"))
        } else if machine.refuses(&placement.replica.0) || !facts.runtimes.contains(&template.runtime) {
            ("capacity-and-constraints", "its host does not take it".into())
        } else if !wiped && !fits(&facts.capacity, present.map(|instance| &*instance.assignment.template)) {
            ("capacity-and-constraints", "its host has no room for it".into())
        } else if !placement.wanted {
            ("removed-work-never-returns", "it was not wanted when it was placed".into())
        } else if placement.ended && !wiped {
            ("removed-work-never-returns", "it had ended for good".into())
        } else if !machine.disk.claims(&record) {
            ("durable-before-visible", "its host has no durable record of it".into())
        } else {
            return None;
        })
    }

    /// An instance has begun to execute.
    pub fn check_running(&mut self, node: Node, fence: Fence) {
        self.check_rollouts();
        let assignment = &self.machines[node].runtime.instances[&fence].assignment;
        if assignment.lease.is_none() {
            return;
        }
        let (replica, name) = (
            (assignment.workload.clone(), assignment.replica),
            format!("{}/{}", assignment.workload, assignment.replica),
        );
        let Some((old, at)) =
            self.checkers.owners.insert(replica, (fence, node)).filter(|(old, _)| *old != fence)
        else {
            return;
        };
        self.coverage.hit(Sign::ExclusiveMoved);
        let still = |instance: &Instance| instance.is_live() && !instance.uncooperative;
        if self.machines[at].runtime.instances.get(&old).is_some_and(still) {
            let message = format!(
                "{name} began with fence {fence}, while fence {old} still ran on {}",
                self.machines[at].name
            );
            self.violate("one-exclusive-owner", Some(node), message);
        } else if old > fence {
            self.violate("fences-rise", Some(node), format!("{name} began with fence {fence}, after {old}"));
        }
    }
}
