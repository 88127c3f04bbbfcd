//! Invariants about who the controllers are.

use std::collections::{BTreeMap, BTreeSet};

use moorline_kernel::base::{Addr, NodeId};
use moorline_kernel::ledger::MemberCommand;
use moorline_kernel::limits;
use moorline_kernel::model::Tier;
use moorline_kernel::port::Members;

use crate::coverage::Sign;
use crate::world::{Node, World};

#[derive(Clone, Default)]
pub(crate) struct Seats {
    pub now: BTreeMap<NodeId, Option<Addr>>,
    pub ever: BTreeSet<NodeId>,
    /// An operator has added or removed one.
    pub changed: bool,
    number: u64,
    /// The node that is joining or, with `false`, leaving.
    changing: Option<(NodeId, bool)>,
}

impl Seats {
    /// Returns the others.
    pub fn keep_only(&mut self, survivor: NodeId) -> Vec<(NodeId, Option<Addr>)> {
        (self.number, self.changing, self.changed) = (0, None, true);
        self.now.extract_if(.., |node, _| *node != survivor).collect()
    }
}

impl World {
    pub(super) fn check_seat(&mut self, command: MemberCommand) {
        let model = &mut self.checkers.model;
        let membership = match command {
            MemberCommand::Add { node, membership, .. } => {
                let seats = &model.seats;
                let allowed = seats.changing.is_none()
                    && seats.now.len() < limits::CONTROLLERS
                    && model.tier(node) == Tier::Pinned
                    && !model.retirements.contains_key(&node);
                if !allowed || membership.version.index != seats.number + 1 {
                    return;
                }
                model.protect(node, Tier::Pinned);
                (model.seats.changing, model.seats.changed) = (Some((node, true)), true);
                membership
            }
            MemberCommand::Seated(node) => {
                self.coverage.hit(Sign::ControllerAdded);
                model.seats.changing.take_if(|change| *change == (node, true));
                return;
            }
            MemberCommand::Remove(node) => {
                let seats = &mut model.seats;
                if seats.now.contains_key(&node)
                    && seats.now.len() > 1
                    && seats.changing.is_none_or(|(other, _)| other == node)
                {
                    (seats.changing, seats.changed) = (Some((node, false)), true);
                }
                return;
            }
            MemberCommand::Amend { membership, .. } if membership.version.index == model.seats.number + 1 => {
                membership
            }
            MemberCommand::Amend { .. } => return,
        };
        model.seats.number += 1;
        model.seats.ever.extend(membership.seats.keys());
        let new = membership.seats.into_iter().map(|(node, seat)| (node, seat.addr)).collect();
        for (node, addr) in std::mem::replace(&mut model.seats.now, new) {
            let model = &mut self.checkers.model;
            if model.seats.now.contains_key(&node) {
                continue;
            }
            model.unprotect(node, addr);
            self.coverage.hit(Sign::ControllerRemoved);
            if !self.machines.iter().any(|m| m.controller && model.seats.now.contains_key(&m.id)) {
                self.coverage.hit(Sign::FoundersReplaced);
            }
            if model.seats.changing.take() != Some((node, false)) || self.log.members().voters.contains(&node)
            {
                self.violate(
                    "voters-are-the-operators",
                    None,
                    format!("{node} lost its seat unasked, or while it votes"),
                );
            }
        }
    }

    /// The log has just changed its members from `old`.
    pub fn check_members(&mut self, old: &Members) {
        let (seats, new) = (&self.checkers.model.seats, self.log.members());
        let unfit = new
            .voters
            .difference(&old.voters)
            .find(|node| !seats.now.contains_key(node) || !old.learners.contains(node));
        let dropped = old.voters.difference(&new.voters).find(|node| seats.changing != Some((**node, false)));
        let message = unfit.map(|node| format!("{node} votes, without a seat or without having caught up"));
        if let Some(message) =
            message.or(dropped.map(|node| format!("{node} was dropped from the quorum unasked")))
        {
            self.violate("voters-are-the-operators", None, message);
        }
    }

    /// What is unfinished about the controllers. A node that is broken or wiped may never finish joining.
    pub(super) fn unsettled_seats(&self, broken: &[Node]) -> Result<(), String> {
        let seats = &self.checkers.model.seats;
        let whole = |id: NodeId| {
            (0..self.machines.len()).any(|node| {
                self.machines[node].id == id && !broken.contains(&node) && !self.checkers.machines[node].wiped
            })
        };
        match seats.changing {
            Some((node, true))
                if !whole(node)
                    || !self
                        .machines
                        .iter()
                        .any(|m| m.id == node && m.kernel().is_some_and(|k| k.ledger().is_some())) =>
            {
                Ok(())
            }
            Some((node, joining)) => {
                Err(format!("{node} is still {}", if joining { "joining" } else { "leaving" }))
            }
            None => Ok(()),
        }?;
        let behind = self.log.voters().filter(|node| !broken.contains(node)).find(|node| {
            let applied = self.machines[*node]
                .kernel()
                .and_then(|kernel| kernel.ledger())
                .map(|ledger| ledger.cluster.version.index);
            applied.is_some_and(|applied| applied + 64 < self.log.len())
        });
        behind.map_or(Ok(()), |node| Err(format!("{} has not caught up", self.machines[node].name)))
    }
}
