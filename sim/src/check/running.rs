//! Invariants about what the runtimes are told to start, and what really runs.

use moorline_kernel::model::{Fence, Tier};

use super::placement::{broken_rule, fits};
use crate::coverage::Sign;
use crate::world::{Instance, Machine, Node, Stage, World};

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
        let instances = &self.machines[node].runtime.instances;
        let own = &instances[&fence].assignment.gpus;
        let shares = |other: &Instance| {
            other.run.fence != fence && own.iter().any(|slice| other.assignment.gpus.contains(slice))
        };
        if !own.is_empty() && instances.values().any(shares) {
            self.coverage.hit(Sign::SharedGpu);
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
        } else if let Some(why) = broken_rule(template, host.facts.as_ref().unwrap_or(facts), host) {
            ("capacity-and-constraints", why)
        } else if let Some(other) =
            template.placement.together_with.iter().find(|w| !placement.neighbours.contains(*w))
        {
            ("capacity-and-constraints", format!("`{other}` was not on its host"))
        } else if machine.refuses(&placement.replica.0) || !facts.runtimes.contains(&template.runtime) {
            ("capacity-and-constraints", "its host does not take it".into())
        } else if !wiped && !fits(facts, present.map(|instance| &instance.assignment), None) {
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
        let also = |(other, machine): (Node, &Machine)| {
            other != node
                && machine.runtime.instances.get(&fence).is_some_and(|i| i.is_live() && !i.uncooperative)
        };
        if !self.checkers.cloned.is_empty() && self.machines.iter().enumerate().any(also) {
            return self.violate(
                "one-exclusive-owner",
                Some(node),
                format!("{name} began with fence {fence} on two machines"),
            );
        }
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
