//! The controllers. The ledger says who they should be, and the leader makes the log's voters follow.

use serde::{Deserialize, Serialize};

use super::{Ledger, MemberCommand, NodeKind, Step, rotation};
use crate::base::{Error, ErrorCode, NodeId};
use crate::limits;
use crate::model::{Chain, Endorsed, Membership, Seat, Tier, Version};

/// The one seat that is changing. It is in the membership throughout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberChange {
    Joining(NodeId),
    Leaving(NodeId),
}

impl Ledger {
    pub(super) fn run_seat(&mut self, command: MemberCommand, step: &mut Step) -> Result<(), Error> {
        match command {
            MemberCommand::Add { node, membership, link, wrap } => {
                self.may_seat(node)?;
                if wrap.generation != self.cluster.vault.newest {
                    return Err(rotation::rotated());
                }
                self.amend(membership, link)?;
                self.cluster.changing = Some(MemberChange::Joining(node));
                self.cluster.vault.wraps.insert(node, wrap);
                self.make_controller(step, node);
                self.record(step, "controller", &node.to_string(), "joining".into());
            }
            MemberCommand::Seated(node) => {
                if self.cluster.changing.take_if(|change| *change == MemberChange::Joining(node)).is_some() {
                    self.record(step, "controller", &node.to_string(), "voting".into());
                }
            }
            MemberCommand::Remove(node) => {
                self.may_unseat(node)?;
                self.cluster.changing = Some(MemberChange::Leaving(node));
                self.record(step, "controller", &node.to_string(), "leaving".into());
            }
            MemberCommand::Amend { membership, link } => {
                let mut seats = self.cluster.membership.seats.clone();
                self.amend(membership, link)?;
                seats.retain(|node, _| !self.cluster.membership.seats.contains_key(node));
                for (node, seat) in seats {
                    self.cluster.changing = None;
                    self.make_host(step, node, seat);
                }
            }
        }
        Ok(())
    }

    pub(crate) fn may_seat(&self, node: NodeId) -> Result<(), Error> {
        let row = self.known(node)?;
        self.check_not_retiring(node)?;
        self.check_no_change(None)?;
        if row.kind != NodeKind::Host {
            Err(ErrorCode::Conflict.with(format!("{} is a Seed, and cannot be a controller", row.name)))
        } else if row.tier != Tier::Pinned {
            let (name, tier) = (&row.name, row.tier);
            Err(ErrorCode::Conflict
                .with(format!("{name} is `{tier}`; list it as `pinned` to make it a controller")))
        } else if self.cluster.membership.seats.len() >= limits::CONTROLLERS {
            Err(ErrorCode::Limit.with(format!("a cluster has at most {} controllers", limits::CONTROLLERS)))
        } else {
            Ok(())
        }
    }

    pub(crate) fn may_unseat(&self, node: NodeId) -> Result<(), Error> {
        let (seats, name) = (&self.cluster.membership.seats, self.name_of(node));
        if !seats.contains_key(&node) {
            return Err(ErrorCode::NotFound.with(format!("{name} is not a controller")));
        }
        self.check_no_change(Some(node))?;
        if seats.len() == 1 {
            return Err(ErrorCode::Conflict.with(format!("{name} is the only controller; add another first")));
        }
        Ok(())
    }

    fn check_no_change(&self, except: Option<NodeId>) -> Result<(), Error> {
        let (node, doing) = match self.cluster.changing {
            Some(MemberChange::Joining(node)) if Some(node) != except => {
                (node, "joining; wait, or remove it")
            }
            Some(MemberChange::Leaving(node)) if Some(node) != except => (node, "leaving; wait for that"),
            _ => return Ok(()),
        };
        Err(ErrorCode::Conflict.with(format!("{} is still {doing}", self.name_of(node))))
    }

    fn amend(&mut self, membership: Membership, link: Endorsed) -> Result<(), Error> {
        if membership.version != self.cluster.membership.successor().version {
            return Err(ErrorCode::Conflict.with("the controllers changed meanwhile; ask again"));
        }
        self.set_membership(membership, link);
        Ok(())
    }

    pub(super) fn set_membership(&mut self, membership: Membership, link: Endorsed) {
        self.memberships.insert(membership.version, link);
        if let Some(&oldest) =
            self.memberships.keys().next().filter(|_| self.memberships.len() > limits::MEMBERSHIPS)
        {
            self.memberships.remove(&oldest);
        }
        self.cluster.membership = membership;
    }

    pub(super) fn make_controller(&mut self, step: &mut Step, node: NodeId) {
        self.node_mut(step, node).kind = NodeKind::Controller;
        self.cluster.signers.insert(node);
    }

    /// It keeps its tier until the next sync.
    pub(super) fn make_host(&mut self, step: &mut Step, node: NodeId, seat: Seat) {
        let row = self.node_mut(step, node);
        // A founder was never dialled, and from now on it has to be.
        (row.kind, row.addr) = (NodeKind::Host, row.addr.take().or(seat.addr));
        self.cluster.peer_files.remove(&node);
        // It knows the data key, so that must change.
        self.cluster.vault.wraps.remove(&node);
        self.cluster.vault.due = true;
        self.record(step, "controller", &node.to_string(), "removed".into());
    }

    /// The memberships that a node which knows `known` has missed.
    pub(crate) fn chain_after(&self, known: Version) -> Chain {
        Chain::after(self.cluster.id, &self.memberships, known)
    }

    /// What the operator should know if the peer list no longer vouches for a controller.
    pub(crate) fn seat_doubt(&self, node: NodeId) -> Option<String> {
        let (seat, row) = (self.cluster.membership.seats.get(&node)?, self.nodes.get(&node)?);
        let unlisted =
            seat.since != Version::default() && !row.invited && self.entries_of(node).next().is_none();
        let what = match row.tier {
            Tier::Pinned if unlisted => "is not in the peer list".to_owned(),
            Tier::Pinned => return None,
            tier => format!("is only `{tier}`"),
        };
        let name = &row.name;
        Some(format!(
            "the controller {name} {what}, and still votes and holds the ledger; \
             to end that, run `moorline controllers remove {name}`"
        ))
    }
}
