//! There is never a second cluster, only the secret lets a member in, and the listed members end up as the controllers.

use std::collections::{BTreeMap, BTreeSet};

use moorline::Tier;
use moorline_kernel::base::{ClusterId, NodeId};

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::machine::Machine;
use crate::model::Model;
use crate::ports::scene::Scene;

#[derive(Default)]
pub(crate) struct Formation {
    /// The cluster that each disk is in.
    clusters: BTreeMap<Node, ClusterId>,
    /// The list that the operator wants on every machine.
    list: Vec<String>,
    /// Those before it, by any of which the cluster may have been founded.
    earlier_lists: Vec<Vec<String>>,
    /// The keys that have had the secret.
    holders: BTreeSet<NodeId>,
    wipes: u32,
}

impl Formation {
    pub fn list(&self) -> &[String] {
        &self.list
    }

    pub fn set_list(&mut self, list: Vec<String>) {
        self.earlier_lists.push(std::mem::replace(&mut self.list, list));
    }

    /// Whether there is a cluster, and no machine on the list is in it. Those would rightly found another.
    pub fn is_outside(&self, scene: &Scene, list: &[String]) -> bool {
        !self.clusters.is_empty() && !list.iter().any(|name| self.clusters.contains_key(&scene.node(name)))
    }

    pub fn check_cluster(&mut self, scene: &Scene, findings: &mut Findings, node: Node) {
        let machine = &scene.machines[node];
        self.holders.extend(machine.has_the_cluster_secret().then(|| machine.id()));
        // What a founder has yet to write down, it has told nobody.
        let has_founded = scene.log.exists(node) || scene.log.last_index() > 0;
        let Some(cluster) = machine.kernel().and_then(|kernel| kernel.cluster()).filter(|_| has_founded)
        else {
            return;
        };
        if let Some((other, _)) = self.clusters.iter().find(|(_, theirs)| **theirs != cluster) {
            findings.violate(
                "one-cluster",
                Some(node),
                format!("it is in another cluster than {}", scene.machines[*other].name()),
            );
        } else if self.clusters.insert(node, cluster).is_none() && self.clusters.len() == 1 {
            findings.hit(if self.wipes > 0 { Sign::FoundedAfterAWipe } else { Sign::Founded });
        }
    }

    /// Whether enough is left without this disk. No cluster outlives the loss of most of its members.
    pub fn can_spare(&self, scene: &Scene, node: Node) -> bool {
        let others = || self.clusters.keys().filter(|other| **other != node);
        let is_known = |list: &[String]| {
            others().any(|other| list.iter().any(|name| name == scene.machines[*other].name()))
        };
        let is_early = scene.log.last_index() == 0;
        if others().next().is_none() {
            // A founder whose write is still on its way to the disk counts on the others all the same.
            let is_founding = |machine: &Machine| {
                machine.node() != node && machine.kernel().is_some_and(|kernel| kernel.cluster().is_some())
            };
            let listed = scene.machines[node].members().map_or(0, |list| list.len());
            return is_early && (!scene.machines.iter().any(is_founding) || (self.wipes == 0 && listed > 2));
        }
        let has_quorum = scene.log.is_quorum(|other| other != node)
            || (is_early && self.wipes == 0 && scene.log.members().voters.len() > 2);
        has_quorum && scene.machines.iter().filter_map(|machine| machine.members()).all(is_known)
    }

    /// Whether a cluster has been founded on the word of members of which half or more have lost their disks. A disk can
    /// be lost while its endorsement is on the way.
    pub fn has_lost_its_founders(&self, scene: &Scene, model: &Model) -> bool {
        self.earlier_lists.iter().chain([&self.list]).any(|list| {
            let wiped = list.iter().filter(|name| model.damage.was_wiped(scene.node(name))).count();
            (1..=list.len() / 2).contains(&self.clusters.len()) && 2 * wiped >= list.len()
        })
    }

    pub fn note_wipe(&mut self, node: Node) {
        self.clusters.remove(&node);
        self.wipes += 1;
    }

    pub fn check_admission(&self, scene: &Scene, model: &mut Model, findings: &mut Findings, key: NodeId) {
        // The secrets of real nodes do not pass through the simulator's hands.
        let is_scripted = scene.machines.iter().any(|machine| machine.members().is_some());
        if is_scripted && !self.holders.contains(&key) {
            findings.violate(
                "admitted-by-secret",
                None,
                format!("{key} is said to have the cluster secret, and never did"),
            );
        }
        model.trust.admit_member(key);
    }

    pub fn unsettled(&self, scene: &Scene, model: &Model, findings: &mut Findings) -> Result<(), String> {
        let listed: BTreeSet<NodeId> = self.list.iter().map(|name| scene.id(name)).collect();
        let is_outside = |machine: &&Machine| {
            machine.has_the_cluster_secret() && model.trust.tier(machine.id()) != Tier::Pinned
        };
        if let Some(machine) = scene.machines.iter().find(is_outside) {
            return Err(format!("{} has the secret, and has not been let in", machine.name()));
        } else if listed.is_empty() {
            return Ok(());
        } else if scene.log.members().voters != listed || scene.log.voters().count() != listed.len() {
            return Err(format!("the controllers are not {:?}", self.list));
        }
        if self.list.iter().any(|name| model.damage.was_wiped(scene.node(name)))
            && model.members.has_changed()
        {
            findings.hit(Sign::SeatRegained);
        }
        if self.list.iter().any(|name| !name.starts_with('c')) {
            findings.hit(Sign::ListFollowed);
        }
        Ok(())
    }
}
