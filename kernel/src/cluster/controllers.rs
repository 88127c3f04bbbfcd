//! The controllers. The ledger says who they should be, and the leader makes the log's voters follow.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use minicbor::{Decode, Encode};

use super::nodes::{NodeKind, Nodes};
use crate::base::{Error, ErrorCode, NodeId, Wrap};
use crate::format::TableId;
use crate::io::{Rows, Single, Table};
use crate::limits;
use crate::model::{Endorsed, Member, Membership, Tier, Version};

#[derive(Debug)]
pub struct Controllers {
    row: Single<ControllersRow>,
    /// The signed memberships, for nodes that have missed some.
    chain: Table<Version, Endorsed>,
}

#[derive(Debug, Default, Encode, Decode)]
pub struct ControllersRow {
    #[n(0)]
    pub membership: Membership,
    #[n(1)]
    pub changing: Option<MemberChange>,
    /// Every node that has been a controller, and so may have signed a checkpoint.
    #[n(2)]
    pub signers: BTreeSet<NodeId>,
}

/// The one member that is joining or leaving. It is in the membership throughout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum MemberChange {
    #[n(0)]
    Joining(#[n(0)] NodeId),
    #[n(1)]
    Leaving(#[n(0)] NodeId),
}

/// One member changes at a time: `Add` until `Promoted`, or `Remove` until the `Amend` that leaves it out.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum MemberCommand {
    #[n(0)]
    Add {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        membership: Membership,
        #[n(2)]
        link: Endorsed,
        #[n(3)]
        wrap: Wrap,
    },
    #[n(1)]
    Promoted(#[n(0)] NodeId),
    #[n(2)]
    Remove(#[n(0)] NodeId),
    #[n(3)]
    Amend {
        #[n(0)]
        membership: Membership,
        #[n(1)]
        link: Endorsed,
    },
}

impl Controllers {
    pub(crate) fn new() -> Self {
        Self {
            row: Single::new(TableId::Controllers, ControllersRow::default()),
            chain: Table::new(TableId::Memberships),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 2] {
        [&mut self.row, &mut self.chain]
    }

    pub(crate) fn chain(&self) -> &BTreeMap<Version, Endorsed> {
        &self.chain
    }

    pub(crate) fn add_founder(&mut self, node: NodeId) {
        let row = self.row.edit();
        row.membership.members.insert(node, Member::default());
        row.signers.insert(node);
    }

    pub(crate) fn add(&mut self, node: NodeId, membership: Membership, link: Endorsed) -> Result<(), Error> {
        self.amend(membership, link)?;
        let row = self.row.edit();
        row.changing = Some(MemberChange::Joining(node));
        row.signers.insert(node);
        Ok(())
    }

    pub(crate) fn set_changing(&mut self, change: Option<MemberChange>) {
        self.row.edit().changing = change;
    }

    pub(crate) fn may_add(&self, nodes: &Nodes, node: NodeId) -> Result<(), Error> {
        let row = nodes.known(node)?;
        nodes.check_not_retiring(node)?;
        self.check_no_change(nodes, None)?;
        if row.kind != NodeKind::Host {
            Err(ErrorCode::Conflict.with(format!("{} is a Seed, and cannot be a controller", row.name)))
        } else if row.tier != Tier::Pinned {
            let name = &row.name;
            let tier = row.tier;
            Err(ErrorCode::Conflict
                .with(format!("{name} is `{tier}`; list it as `pinned` to make it a controller")))
        } else if self.membership.members.len() >= limits::CONTROLLERS {
            Err(ErrorCode::Limit.with(format!("a cluster has at most {} controllers", limits::CONTROLLERS)))
        } else {
            Ok(())
        }
    }

    pub(crate) fn may_remove(&self, nodes: &Nodes, node: NodeId) -> Result<(), Error> {
        let members = &self.membership.members;
        let name = nodes.name_of(node);
        if !members.contains_key(&node) {
            return Err(ErrorCode::NotFound.with(format!("{name} is not a controller")));
        }
        self.check_no_change(nodes, Some(node))?;
        if members.len() == 1 {
            return Err(ErrorCode::Conflict.with(format!("{name} is the only controller; add another first")));
        }
        Ok(())
    }

    fn check_no_change(&self, nodes: &Nodes, except: Option<NodeId>) -> Result<(), Error> {
        let (node, doing) = match self.changing {
            Some(MemberChange::Joining(node)) if Some(node) != except => {
                (node, "joining; wait, or remove it")
            }
            Some(MemberChange::Leaving(node)) if Some(node) != except => (node, "leaving; wait for that"),
            _ => return Ok(()),
        };
        Err(ErrorCode::Conflict.with(format!("{} is still {doing}", nodes.name_of(node))))
    }

    pub(crate) fn amend(&mut self, membership: Membership, link: Endorsed) -> Result<(), Error> {
        if membership.version != self.membership.successor().version {
            return Err(ErrorCode::Conflict.with("the controllers changed meanwhile; ask again"));
        }
        self.set_membership(membership, link);
        Ok(())
    }

    pub(crate) fn set_membership(&mut self, membership: Membership, link: Endorsed) {
        self.chain.insert(membership.version, link);
        if let Some(&oldest) = self.chain.keys().next().filter(|_| self.chain.len() > limits::MEMBERSHIPS) {
            self.chain.remove(&oldest);
        }
        self.row.edit().membership = membership;
    }

    /// Of the controllers that vote, and will go on voting.
    pub(crate) fn is_quorum(&self, holders: &BTreeSet<NodeId>) -> bool {
        let changing = self.changing.map(|(MemberChange::Joining(node) | MemberChange::Leaving(node))| node);
        let voters = || self.membership.members.keys().filter(|node| Some(**node) != changing);
        voters().filter(|node| holders.contains(node)).count() > voters().count() / 2
    }
}

impl Deref for Controllers {
    type Target = ControllersRow;

    fn deref(&self) -> &ControllersRow {
        &self.row
    }
}
