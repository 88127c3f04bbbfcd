//! The leader admits the nodes that show the cluster secret, and changes the controllers, one at a time, until they are the
//! listed members and the hosts that were invited as controllers.

use std::collections::BTreeSet;
use std::time::Duration;

use super::member::Member;
use crate::base::{Addr, Instant, NodeId};
use crate::cluster::{ClusterView, Fleet, MemberChange};
use crate::io::Io;
use crate::limits;
use crate::model::Tier;

/// Between two looks at who should be a controller.
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Seating {
    /// The hosts that were invited as controllers.
    invited: BTreeSet<NodeId>,
    look_at: Instant,
    dial_at: Instant,
    has_a_list: bool,
}

pub(crate) enum SeatChange {
    /// With its listed address.
    Add(NodeId, Option<Addr>),
    Remove(NodeId),
}

impl Seating {
    pub fn on_node_row(&mut self, view: ClusterView, node: NodeId) {
        match view.nodes.get(&node).is_some_and(|row| row.to_be_controller.is_some()) {
            true => self.invited.insert(node),
            false => self.invited.remove(&node),
        };
    }

    /// Whether a list decides who the controllers are, so that no operator can.
    pub fn has_a_list(&self) -> bool {
        self.has_a_list
    }

    /// The nodes that have shown the secret, and that the ledger does not know to have it.
    pub fn applicants(io: &Io, view: ClusterView, member: &Member) -> impl Iterator<Item = NodeId> {
        let is_new = move |node: &NodeId| match view.nodes.get(node) {
            Some(row) => row.has_secret.is_none() && !row.revoked,
            None => view.nodes.check_room_for(*node).is_ok(),
        };
        member.proven(io, view.cluster.id).filter(is_new)
    }

    /// The changes to try, until one can be begun.
    pub fn poll(
        &mut self,
        io: &mut Io,
        view: ClusterView,
        fleet: &Fleet,
        member: Option<&Member>,
    ) -> Vec<SeatChange> {
        self.has_a_list = member.is_some();
        if io.now < self.look_at {
            return Vec::new();
        }
        self.look_at = io.now + PAUSE;
        if let Some(member) = member {
            return follow_list(io, view, member);
        }
        if self.dial_at <= io.now && !self.invited.is_empty() {
            self.dial_at = io.now + limits::DIAL_DEADLINE;
            self.find_addresses(io, view, fleet);
        }
        self.invited.iter().map(|node| SeatChange::Add(*node, None)).collect()
    }

    /// A host that listens on every address cannot say at which of them the others reach it.
    fn find_addresses(&mut self, io: &mut Io, view: ClusterView, fleet: &Fleet) {
        for node in self.invited.iter().filter(|node| fleet[node].advertised.is_none()) {
            if fleet[node].live.is_none() {
                self.dial_at = io.now;
            } else if io.links.dialled(*node).is_none() {
                for addr in fleet.addresses(io, view, *node) {
                    io.links.dial(io.now, addr);
                }
            }
        }
    }
}

/// Only a list that a majority of the controllers has is followed, so two lists never undo each other's changes.
fn follow_list(io: &Io, view: ClusterView, member: &Member) -> Vec<SeatChange> {
    let controllers = &view.controllers.membership.members;
    // One that is still joining has no say, or its loss would leave a lone controller unable to replace it.
    let seated =
        || controllers.keys().filter(|node| view.controllers.changing != Some(MemberChange::Joining(**node)));
    if seated().filter(|node| member.has_the_same_list(io, **node)).count() * 2 <= seated().count() {
        return Vec::new();
    }
    let listed: Vec<_> = member.listed(io).collect();
    let is_trusted = |node: &NodeId| view.nodes.get(node).is_some_and(|row| row.tier == Tier::Pinned);
    let newcomers = listed.iter().filter_map(|(addr, key)| {
        Some((key.filter(|key| is_trusted(key) && !controllers.contains_key(key))?, *addr))
    });
    let newcomers: Vec<_> = newcomers.map(|(node, addr)| SeatChange::Add(node, Some(addr.clone()))).collect();
    let are_all_seated = listed.iter().all(|(_, key)| key.is_some_and(|key| controllers.contains_key(&key)));

    // One that cannot vote goes before any other comes or goes, since it only makes the quorum harder to reach.
    let mut gone = Vec::new();
    let mut spare = Vec::new();
    for (&node, seat) in controllers {
        let may_be_listed =
            listed.iter().any(|(addr, key)| key.map_or(seat.addr.as_ref() == Some(addr), |key| key == node));
        if member.has_lost_its_log(io, view.cluster.id, node, seat.since)
            || (!may_be_listed && !io.can_reach(node) && (are_all_seated || !newcomers.is_empty()))
        {
            gone.push(SeatChange::Remove(node));
        } else if !may_be_listed
            && (are_all_seated
                || view.controllers.changing == Some(MemberChange::Joining(node))
                || controllers.len() == limits::CONTROLLERS)
        {
            spare.push(SeatChange::Remove(node));
        }
    }
    gone.into_iter().chain(newcomers).chain(spare).collect()
}
