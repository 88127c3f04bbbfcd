//! Invariants about recoveries: none beside a quorum, no ledger deleted by one, and nothing left unlisted after one.

use std::collections::BTreeSet;
use std::time::Duration;

use moorline::{Health, NodeInfo, Tier, VolumeInfo};
use moorline_kernel::base::{Error, NodeId};
use moorline_kernel::ledger::{Ledger, Stage};
use moorline_kernel::model::Fence;
use moorline_kernel::port::{Effect, LogCommand, RuntimeCommand};

use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::base::{Node, address};
use crate::model::Model;
use crate::ports::scene::Scene;

#[derive(Default)]
pub(crate) struct Recoveries {
    /// The keys of the controllers that a recovery left out, and that still have their ledgers.
    left_out: BTreeSet<NodeId>,
    /// The last fence from before the latest recovery, and until when a lease of the lost leader's may run.
    old_leases: Option<(Fence, Duration)>,
}

impl Recoveries {
    /// The cluster is about to be recovered on `survivor`.
    pub fn note_recovery(&mut self, scene: &Scene, model: &Model, survivor: Node) {
        for machine in scene.machines.iter().filter(|machine| machine.node() != survivor) {
            if model.members.contains(machine.id())
                && scene.log.voters().any(|voter| voter == machine.node())
                && Ledger::load(machine.disk.records()).is_ok_and(|ledger| ledger.is_founded())
            {
                self.left_out.insert(machine.id());
            }
        }
    }

    /// The ledger that a recovery has just made.
    pub fn note_recovered(&mut self, now: Duration, recovered: &Ledger) {
        let templates = recovered.workloads.values().flat_map(|row| row.templates.values());
        let leases = templates.filter_map(|template| template.lease);
        let longest = leases.fold(recovered.cluster.timing.lease, Duration::max);
        self.old_leases = Some((recovered.cluster.last_fence, now + longest));
    }

    pub fn check_effect(
        &mut self,
        scene: &Scene,
        model: &Model,
        findings: &mut Findings,
        node: Node,
        effect: &Effect,
    ) {
        let key = scene.machines[node].id();
        match effect {
            Effect::Log(LogCommand::SetAside { .. }) if self.left_out.remove(&key) => {
                findings.hit(Sign::LedgerSetAside)
            }
            Effect::Log(LogCommand::Erase)
                if self.left_out.contains(&key) && !model.damage.was_wiped(node) =>
            {
                let message = "it deleted the ledger that it had before a recovery".into();
                findings.violate("ledgers-are-set-aside", Some(node), message);
            }
            Effect::Runtime { command: RuntimeCommand::Start(launch), .. }
                if launch.assignment.template.exclusive
                    && launch.assignment.attempt.is_none()
                    && let Some((last, until)) = self.old_leases
                    && launch.assignment.fence > last
                    && scene.now < until =>
            {
                let message =
                    "it started exclusive work while a lease from before the recovery may run".into();
                findings.violate("recoveries-outwait-leases", Some(node), message);
            }
            _ => {}
        }
    }
}

/// The controller with this ledger has looked for the others, and come to a verdict.
pub(crate) fn check_lookout(
    scene: &Scene,
    model: &Model,
    findings: &mut Findings,
    (node, ledger): (Node, &Ledger),
    verdict: &Result<(), Error>,
) {
    let in_reach = |voter: Node| {
        let machine = &scene.machines[voter];
        let known =
            ledger.controllers.membership.members.get(&machine.id()).and_then(|member| member.addr.as_ref());
        voter != node
            && model.calm.is_calm(scene, voter, scene.now)
            && known == Some(&address(machine.name()))
    };
    if verdict.is_err() {
        findings.hit(Sign::RecoveryRefused);
    } else if model.calm.is_network_calm(scene, scene.now) && scene.log.is_quorum(in_reach) {
        let message = "it would have recovered the cluster, beside a quorum that it could reach".into();
        findings.violate("no-recovery-beside-a-quorum", Some(node), message);
    }
}

/// A whole copy on a host that is heard and trusted, which the leader does not show. `shown` has the removed ones too.
pub(crate) fn unlisted_copy(
    scene: &Scene,
    model: &Model,
    nodes: &[NodeInfo],
    shown: &[VolumeInfo],
) -> Option<String> {
    let ledger = scene.leader_ledger()?;
    let is_heard = |key| {
        nodes.iter().any(|node| node.id == key && node.health == Health::Healthy && node.tier >= Tier::Paired)
    };
    scene
        .machines
        .iter()
        .filter(|machine| is_heard(machine.id()) && !model.damage.was_cloned(machine.id()))
        .find_map(|machine| {
            let held = machine.volumes.holdings();
            let is_shown =
                |id: &String| shown.iter().any(|volume| volume.node == machine.id() && volume.copy == *id);
            let copy = held.copies.iter().find(|((_, id), whole)| **whole && !is_shown(&id.to_string()));
            let snapshot = held.snapshots.keys().find(|id| !ledger.volumes.snapshots().contains_key(*id));
            let name = copy.map(|((name, _), _)| name).or(snapshot.map(|id| &id.name))?;
            Some(format!("{} has a copy or a snapshot of `{name}` that is not listed", machine.name()))
        })
}

/// The ledger of a recovery may be out of date, so it must copy, hand over and delete nothing on its own word.
pub(crate) fn check_doubts(findings: &mut Findings, node: Node, recovered: &Ledger) {
    let is_leased = recovered.instances.values().any(|row| row.lease.is_some() && !row.is_ended());
    if is_leased || !recovered.jobs.claims().is_empty() {
        let message = "an exclusive instance or a claim goes on, although it may have had a successor".into();
        findings.violate("recoveries-outwait-leases", Some(node), message);
    }
    for (name, row) in recovered.volumes.iter() {
        let is_doubted =
            matches!(row.stage, Stage::Quarantined(_)) || (row.stage == Stage::Ready && row.unchecked);
        if !is_doubted || !row.leftovers.is_empty() {
            let message =
                format!("`{name}` is still {:?}, with old copies on {:?}", row.stage, row.leftovers);
            findings.violate("recoveries-doubt-volumes", Some(node), message);
        }
    }
}
