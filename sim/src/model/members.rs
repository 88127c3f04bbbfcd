//! Who the controllers are, and the invariants about changing them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline_kernel::base::{Addr, NodeId};
use moorline_kernel::ledger::MemberCommand;
use moorline_kernel::limits;
use moorline_kernel::model::Tier;
use moorline_kernel::port::Members;

use crate::base::Node;
use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::model::calm::Calm;
use crate::model::damage::Damage;
use crate::model::trust::Trust;
use crate::ports::scene::Scene;

#[derive(Clone, Default)]
pub(crate) struct Membership {
    current: BTreeMap<NodeId, Option<Addr>>,
    ever: BTreeSet<NodeId>,
    /// Whether a controller has ever been added or removed.
    changed: bool,
    number: u64,
    /// The node that is joining or, with `false`, leaving.
    changing: Option<(NodeId, bool)>,
}

impl Membership {
    pub fn contains(&self, key: NodeId) -> bool {
        self.current.contains_key(&key)
    }

    pub fn count(&self) -> usize {
        self.current.len()
    }

    pub fn ever_contained(&self, key: NodeId) -> bool {
        self.ever.contains(&key)
    }

    /// Whether they are no longer just the founders.
    pub fn has_changed(&self) -> bool {
        self.changed
    }

    pub fn add_founder(&mut self, key: NodeId) {
        self.current.insert(key, None);
        self.ever.insert(key);
    }

    /// Removes every controller but `survivor`, and returns those with their addresses.
    pub fn keep_only(&mut self, survivor: NodeId) -> Vec<(NodeId, Option<Addr>)> {
        self.number = 0;
        self.changing = None;
        self.changed = true;
        self.current.extract_if(.., |node, _| *node != survivor).collect()
    }

    pub fn apply(
        &mut self,
        scene: &Scene,
        trust: &mut Trust,
        findings: &mut Findings,
        command: MemberCommand,
    ) {
        let membership = match command {
            MemberCommand::Add { node, membership, .. } => {
                let allowed = self.changing.is_none()
                    && self.current.len() < limits::CONTROLLERS
                    && trust.tier(node) == Tier::Pinned
                    && !trust.retirements().contains_key(&node);
                if !allowed || membership.version.index != self.number + 1 {
                    return;
                }
                trust.protect(node, Tier::Pinned);
                self.changing = Some((node, true));
                self.changed = true;
                membership
            }
            MemberCommand::Promoted(node) => {
                findings.hit(Sign::ControllerAdded);
                self.changing.take_if(|change| *change == (node, true));
                return;
            }
            MemberCommand::Remove(node) => {
                if self.current.contains_key(&node)
                    && self.current.len() > 1
                    && self.changing.is_none_or(|(other, _)| other == node)
                {
                    self.changing = Some((node, false));
                    self.changed = true;
                }
                return;
            }
            MemberCommand::Amend { membership, .. } if membership.version.index == self.number + 1 => {
                membership
            }
            MemberCommand::Amend { .. } => return,
        };
        self.number += 1;
        self.ever.extend(membership.members.keys());
        let new = membership.members.into_iter().map(|(node, member)| (node, member.addr)).collect();
        for (node, addr) in std::mem::replace(&mut self.current, new) {
            if self.current.contains_key(&node) {
                continue;
            }
            trust.unprotect(node, addr);
            findings.hit(Sign::ControllerRemoved);
            if !scene.machines.iter().any(|m| m.is_founder() && self.current.contains_key(&m.id())) {
                findings.hit(Sign::FoundersReplaced);
            }
            if self.changing.take() != Some((node, false)) || scene.log.members().voters.contains(&node) {
                findings.violate(
                    "voters-are-the-operators",
                    None,
                    format!("{node} lost its membership unasked, or while it votes"),
                );
            }
        }
    }

    /// The leader proposed at `made_at` to remove a controller. The rest must not have been without a quorum for long.
    pub fn check_removal(
        &self,
        scene: &Scene,
        (calm, damage): (&Calm, &Damage),
        findings: &mut Findings,
        node: NodeId,
        made_at: Duration,
    ) {
        // An approved removal may wait behind other entries for as long as those may take.
        const WAIT: Duration = Duration::from_secs(15);
        let rest = || self.current.keys().filter(|other| **other != node);
        let is_long_ago = |node| calm.troubled_at(node) + WAIT < made_at;
        let is_long_dead = |key: &&NodeId| {
            scene.holders_of(**key).all(|machine| !machine.is_up() && is_long_ago(machine.node()))
                && damage.loser_of(**key).is_none_or(is_long_ago)
        };
        let dead = rest().filter(is_long_dead).count();
        if dead > 0 && dead * 2 >= rest().count() {
            let message =
                format!("{node} is removed, although {dead} of the other {} are down", rest().count());
            findings.violate("removals-keep-a-quorum", None, message);
        }
    }

    /// The log has just changed its members from `old`.
    pub fn check_members(&self, scene: &Scene, findings: &mut Findings, old: &Members) {
        let new = scene.log.members();
        let unfit = new
            .voters
            .difference(&old.voters)
            .find(|node| !self.current.contains_key(node) || !old.learners.contains(node));
        let dropped = old.voters.difference(&new.voters).find(|node| self.changing != Some((**node, false)));
        let message =
            unfit.map(|node| format!("{node} votes, without being a member or without having caught up"));
        if let Some(message) =
            message.or(dropped.map(|node| format!("{node} was dropped from the quorum unasked")))
        {
            findings.violate("voters-are-the-operators", None, message);
        }
    }

    /// What is unfinished about the controllers. A node that is broken or wiped may never finish joining.
    pub fn unsettled(&self, scene: &Scene, damage: &Damage, broken: &[Node]) -> Result<(), String> {
        let whole = |id: NodeId| {
            (0..scene.machines.len()).any(|node| {
                scene.machines[node].id() == id && !broken.contains(&node) && !damage.was_wiped(node)
            })
        };
        match self.changing {
            Some((node, true))
                if !whole(node) || !scene.machines.iter().any(|m| m.id() == node && m.ledger().is_some()) =>
            {
                Ok(())
            }
            Some((node, joining)) => {
                Err(format!("{node} is still {}", if joining { "joining" } else { "leaving" }))
            }
            None => Ok(()),
        }?;
        let behind = scene.log.voters().filter(|node| !broken.contains(node)).find(|node| {
            let applied = scene.machines[*node]
                .kernel()
                .and_then(|kernel| kernel.ledger())
                .map(|ledger| ledger.cluster.version.index);
            applied.is_some_and(|applied| applied + 64 < scene.log.last_index())
        });
        behind.map_or(Ok(()), |node| Err(format!("{} has not caught up", scene.machines[node].name())))
    }
}
