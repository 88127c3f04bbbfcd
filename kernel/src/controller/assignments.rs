//! What the ledger holds for one host: its desired set, and what that asks of the leader.

use std::time::Duration;

use crate::base::{Identity, NodeId};
use crate::cluster::{Demands, Fleet};
use crate::features::workloads::Phase;
use crate::io::Io;
use crate::ledger::Ledger;
use crate::model::{Fence, MoveAfter};
use crate::wire::Desired;

/// Sends each host that lacks a change its desired set, or a delta to it.
pub(super) fn deliver(io: &mut Io, ledger: &Ledger, fleet: &mut Fleet, identity: &Identity) {
    while let Some(host) = fleet.poll_undelivered() {
        let live = fleet.live(host);
        let Some(live) = live.filter(|_| ledger.nodes.get(&host).is_some_and(|row| !row.unsurveyed)) else {
            continue;
        };
        let version = ledger.cluster.version;
        let Some((base, changed)) = live.delivery.next(io.now, io.can_reach(host), version) else {
            continue;
        };
        let fences: Vec<Fence> = match base {
            Some(_) => changed.into_iter().collect(),
            None => fences_on(ledger, host).collect(),
        };
        let mut desired = Desired {
            host,
            session: live.session,
            base,
            version,
            run: vec![],
            keep: vec![],
            forget: vec![],
            owed: ledger.retirements.get(&host).map(|record| record.owed.clone()),
            volumes: ledger.volumes.assignments(host),
            withheld: vec![],
            revocations: ledger.packages.count(),
        };
        for fence in fences {
            match ledger.held_by(host, fence) {
                Some(assignment) => {
                    desired.withheld.extend(ledger.why_erase(host, &assignment).map(|why| (fence, why)));
                    desired.run.push(assignment);
                }
                None if ledger.instances.contains_key(&fence)
                    || ledger.jobs.claims().contains_key(&fence) =>
                {
                    desired.keep.push(fence)
                }
                None => desired.forget.push(fence),
            }
        }
        io.assign(identity, ledger.cluster.id, desired);
    }
}

/// Has each instance and claim sent again whose secrets its host has to erase: on that host, or on any.
pub(super) fn recall_secrets(ledger: &Ledger, fleet: &mut Fleet, only: Option<NodeId>) {
    if ledger.secrets.is_empty() {
        return;
    }
    for host in only.map_or_else(|| ledger.nodes.keys().copied().collect(), |host| vec![host]) {
        for fence in fences_on(ledger, host) {
            if ledger.held_by(host, fence).is_some_and(|held| ledger.why_erase(host, &held).is_some()) {
                fleet.on_assignment(fence, host);
            }
        }
    }
}

fn fences_on(ledger: &Ledger, host: NodeId) -> impl Iterator<Item = Fence> {
    let claims = ledger.jobs.claims_on(host).map(|(fence, _)| fence);
    ledger.instances.on(host).map(|(fence, _)| fence).chain(claims)
}

pub(super) fn demands_of(ledger: &Ledger, node: NodeId) -> Demands {
    let mut demands = Demands::NONE;
    for (_, row) in ledger.instances.on(node) {
        if row.phase != Phase::Active && ledger.leased_grace(row).is_none() {
            continue;
        }
        let move_after = ledger.workloads[&row.workload].spec.move_after;
        if let MoveAfter::Silence(silence) = move_after.unwrap_or(ledger.cluster.timing.move_after) {
            demands.interval = demands.interval.min(silence / 4);
        }
        demands.interval = demands.interval.min(row.lease.map_or(Duration::MAX, |lease| lease / 5));
        demands.any = true;
        demands.leases |= row.lease.is_some();
    }
    demands.interval =
        ledger.jobs.claims_on(node).map(|(_, claim)| claim.lease / 5).fold(demands.interval, Duration::min);
    demands
}
