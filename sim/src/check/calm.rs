//! Which machines have been left in peace, for the invariants that promise more to those.

use std::time::Duration;

use moorline_kernel::base::NodeId;
use moorline_kernel::model::{Fence, PeerEntry, Tier};

use crate::coverage::Sign;
use crate::world::{Node, World, address};
use crate::{DiskFault, RuntimeFault};

/// How long a fault's effects can last: a connection's silence, then a dial's backoff and its deadline.
const AFTERMATH: Duration = Duration::from_secs(30);

impl World {
    pub fn trouble(&mut self, node: Node) {
        self.checkers.machines[node].troubled_at = self.now;
        self.checkers.rollouts.clear();
        if self.log.leader == Some(node) {
            self.trouble_leader();
        }
    }

    pub fn trouble_network(&mut self) {
        self.checkers.network_troubled_at = self.now;
        self.checkers.rollouts.clear();
    }

    pub fn trouble_leader(&mut self) {
        if self.is_past(self.checkers.leader_troubled_at, self.now) && self.is_network_calm(self.now) {
            self.coverage.hit(Sign::CalmLeaderLoss);
        }
        self.checkers.leader_troubled_at = self.now;
        self.checkers.rollouts.clear();
    }

    /// Nothing counts as trouble at time zero, when every machine boots.
    fn is_past(&self, troubled_at: Duration, at: Duration) -> bool {
        troubled_at.is_zero() || troubled_at + AFTERMATH <= at
    }

    fn is_network_calm(&self, at: Duration) -> bool {
        self.network.is_perfect()
            && self.log.lose == 0
            && self.log.late == 0
            && self.is_past(self.checkers.network_troubled_at, at)
    }

    fn is_calm(&self, node: Node, at: Duration) -> bool {
        let machine = &self.machines[node];
        machine.is_awake()
            && (machine.aim, machine.leaving) == (None, None)
            && (machine.disk.fault, machine.runtime.fault) == (DiskFault::None, RuntimeFault::None)
            && self.is_at_home(node)
            && self.is_past(self.checkers.machines[node].troubled_at, at)
    }

    fn is_at_home(&self, node: Node) -> bool {
        self.network.addresses.get(&address(&self.machines[node].name)) == Some(&node)
    }

    pub(super) fn is_all_calm(&self) -> bool {
        self.is_network_calm(self.now)
            && self.is_past(self.checkers.leader_troubled_at, self.now)
            && (0..self.machines.len()).all(|node| {
                if self.is_spare(node) { self.twin().is_none() } else { self.is_calm(node, self.now) }
            })
    }

    /// Whether a leader that tries will find the machine.
    pub(super) fn is_findable(&self, node: Node) -> bool {
        let (machine, model) = (&self.machines[node], &self.checkers.model);
        let own = address(&machine.name);
        // A host that only dials knows the founders. If it missed their replacement, it needs its owner.
        let founder = |voter: Node| {
            self.machines[voter].controller
                && self.is_calm(voter, self.now)
                && !self.network.isolated.contains(&voter)
        };
        let dials = (machine.dials || machine.controller)
            && (!model.seats.changed || (machine.dials && self.log.voters().any(founder)));
        let listed =
            |entry: &PeerEntry| entry.addr() == Some(&own) && model.resolve(entry) == Some(machine.id);
        let sought =
            self.network.discovery && !machine.dial_only && model.tier(machine.id) > Tier::Discovered;
        // What a token has a host dial may be gone since, and it obeys no founder that the token left out.
        let introduced = machine.token.is_some() && model.seats.changed;
        !self.is_spare(node)
            && !introduced
            && (dials || sought || (self.is_at_home(node) && model.list.iter().any(listed)))
    }

    /// The leader decided at `made_at` that an instance's host was lost.
    pub(super) fn check_move(&mut self, host: NodeId, fence: Fence, made_at: Duration) {
        self.coverage.hit(Sign::Failover);
        self.check_calm_host(host, fence, made_at);
    }

    /// The same, of an instance or a claim.
    pub(super) fn check_calm_host(&mut self, host: NodeId, fence: Fence, made_at: Duration) {
        let Some(node) = self.machines.iter().position(|machine| machine.id == host) else { return };
        if !self.checkers.cloned.contains(&host)
            && !self.checkers.model.is_revoked(host)
            && self.is_network_calm(made_at)
            && self.is_calm(node, made_at)
            && self.is_findable(node)
            // A leader that changes its address cuts its own connections, and cannot be dialled.
            && self.log.leader.is_none_or(|leader| self.is_at_home(leader))
        {
            self.violate(
                "healthy-work-stays",
                Some(node),
                format!("fence {fence} was given up, and nothing was wrong with its host"),
            );
        }
    }
}
