//! A node's tier changes, by the peer list, by hand or by a token, and what it had been given follows.

use std::collections::BTreeSet;

use super::state::Ledger;
use super::volumes::call_off_moves_to;
use crate::api::{Event, Reply, SyncReport, TierChange};
use crate::base::{Addr, Error, ErrorCode, NodeId};
use crate::cluster::{Change, Detail, Step};
use crate::features::trust::TrustCommand;
use crate::model::{Entitlement, PeerEntry, Tier};

pub(super) fn run_trust(ledger: &mut Ledger, step: &mut Step, command: TrustCommand) -> Result<Reply, Error> {
    let mut keep = ledger.trust.kept().clone();
    let changes = match command {
        TrustCommand::SetPeers { list, keep, prune_invited } => {
            let mut changes = sync(ledger, step, list.entries(), keep.into_iter().collect())?;
            for node in ledger.nodes.invited().filter(|_| prune_invited).collect::<Vec<_>>() {
                changes.extend(dismiss(ledger, step, node)?);
            }
            changes
        }
        TrustCommand::SetPeersFromFile { list, watcher } => {
            let changes = sync(ledger, step, list.entries(), BTreeSet::new())?;
            ledger.trust.note_file(watcher, &list);
            changes
        }
        TrustCommand::AddPeer(entry) => {
            let selector = entry.selector();
            let others =
                ledger.trust.peers().iter().filter(|(other, _)| **other != selector).map(|(_, e)| e.clone());
            sync(ledger, step, &others.chain([entry]).collect::<Vec<_>>(), keep)?
        }
        TrustCommand::RemovePeer(selector) => {
            let (gone, rest): (Vec<_>, Vec<_>) =
                ledger.trust.peers().values().cloned().partition(|e| e.matches(&selector));
            if gone.is_empty() {
                return Err(ErrorCode::NotFound.with(format!("{selector} is not in the peer list")));
            }
            keep.retain(|addr| gone.iter().all(|entry| entry.addr() != Some(addr)));
            sync(ledger, step, &rest, keep)?
        }
        TrustCommand::Dismiss(node) => dismiss(ledger, step, node)?.into_iter().collect(),
        TrustCommand::Forget(addr) => {
            let listed = ledger.trust.forget(step, addr)?;
            listed.and_then(|key| follow_list(ledger, step, key)).into_iter().collect()
        }
        TrustCommand::Answered { addr, key } => answered(ledger, step, addr, key)?.into_iter().collect(),
        TrustCommand::SetTier { node, tier, seen } => return override_tier(ledger, step, node, tier, seen),
    };
    Ok(Reply::Synced(SyncReport { changes, ..SyncReport::default() }))
}

fn sync(
    ledger: &mut Ledger,
    step: &mut Step,
    entries: &[PeerEntry],
    keep: BTreeSet<Addr>,
) -> Result<Vec<TierChange>, Error> {
    let tiers = ledger.trust.sync(step, &ledger.nodes, entries, keep)?;

    let mut changes = Vec::new();
    for (id, tier) in tiers {
        changes.extend(set_tier(ledger, step, id, tier));
        let node = &ledger.nodes[&id];
        if node.facts.is_none()
            && node.addr.is_none()
            && !node.revoked
            && node.retirement.is_none()
            && !ledger.trust.is_listed(id)
        {
            // It was only ever a key in the list, perhaps a mistyped one.
            ledger.nodes.remove(step, id);
        } else if node.overridden || node.invited {
            let node = ledger.nodes.edit(step, id);
            node.overridden = false;
            node.invited = false;
        }
    }
    Ok(changes)
}

fn answered(
    ledger: &mut Ledger,
    step: &mut Step,
    addr: Addr,
    key: NodeId,
) -> Result<Option<TierChange>, Error> {
    ledger.nodes.check_not_revoked(key)?;
    let mut change = None;
    if ledger.trust.bind_first_use(step, &ledger.nodes, &addr, key)? {
        change = follow_list(ledger, step, key);
        ledger.nodes.edit(step, key).invited = false;
    }
    if ledger.trust.bindings().get(&addr) == Some(&key) && ledger.nodes.contains_key(&key) {
        ledger.nodes.edit(step, key).addr = Some(addr);
    }
    Ok(change)
}

fn dismiss(ledger: &mut Ledger, step: &mut Step, node: NodeId) -> Result<Option<TierChange>, Error> {
    if !ledger.nodes.known(node)?.invited {
        return Err(ErrorCode::NotFound.with(format!("{node} is not listed as invited")));
    }
    ledger.nodes.edit(step, node).invited = false;
    step.record("unlist", &node.to_string(), Detail::Invited);
    Ok(follow_list(ledger, step, node))
}

fn follow_list(ledger: &mut Ledger, step: &mut Step, key: NodeId) -> Option<TierChange> {
    let tier = ledger.trust.tier_of(&ledger.nodes, key)?;
    set_tier(ledger, step, key, tier)
}

fn override_tier(
    ledger: &mut Ledger,
    step: &mut Step,
    node: NodeId,
    tier: Tier,
    seen: bool,
) -> Result<Reply, Error> {
    ledger.nodes.check_not_revoked(node)?;
    let known = ledger.nodes.contains_key(&node);
    if known || seen {
        ledger.nodes.check_room_for(node)?;
        set_tier(ledger, step, node, tier);
        ledger.nodes.edit(step, node).overridden = true;
    }
    Ok(Reply::Known(known || seen))
}

pub(super) fn redeem(
    ledger: &mut Ledger,
    step: &mut Step,
    node: NodeId,
    entitlement: Entitlement,
) -> Result<(), Error> {
    let Some(tier) =
        ledger.admissions.verdict(ledger.cluster_view(), &ledger.trust, node, &entitlement, step.time_ms)?
    else {
        return Ok(());
    };
    if !step.of_release_1 {
        ledger.admissions.check_not_removed(&ledger.nodes, node, &entitlement)?;
    }
    ledger.nodes.check_room_for(node)?;
    let to_be_controller = ledger.admissions.makes_a_controller(&entitlement).then_some(true);
    ledger.admissions.redeem(step, node, entitlement)?;
    set_tier(ledger, step, node, tier);
    let row = ledger.nodes.edit(step, node);
    row.invited = true;
    row.to_be_controller = to_be_controller;
    Ok(())
}

/// The secret makes a key `pinned`, unless the operator has listed it, set its tier, or removed it.
pub(super) fn admit_member(ledger: &mut Ledger, step: &mut Step, node: NodeId) -> Result<(), Error> {
    ledger.nodes.check_not_revoked(node)?;
    ledger.nodes.check_room_for(node)?;
    let is_decided = ledger.trust.is_listed(node)
        || ledger.nodes.get(&node).is_some_and(|row| row.overridden || row.tier == Tier::Discovered);
    ledger.nodes.ensure(step, node);
    step.record("cluster-secret", &node.to_string(), Detail::Nothing);
    ledger.nodes.edit(step, node).has_secret = Some(true);
    if !is_decided {
        set_tier(ledger, step, node, Tier::Pinned);
        ledger.nodes.edit(step, node).invited = true;
    }
    Ok(())
}

/// Adds the node if it is new.
pub(crate) fn set_tier(ledger: &mut Ledger, step: &mut Step, id: NodeId, tier: Tier) -> Option<TierChange> {
    ledger.nodes.ensure(step, id);
    let change = ledger.nodes.tier_change(id, tier)?;
    let row = ledger.nodes.edit(step, id);
    row.tier = tier;
    row.to_be_controller = None;
    step.record("tier", &id.to_string(), Detail::Tier { from: change.from, to: tier });
    call_off_moves_to(ledger, step, id);
    if tier == Tier::Discovered {
        ledger.jobs.recall_all(step, id, "its host is no longer trusted");
        ledger.nodes.edit(step, id).demoted = Some(step.cluster.version).filter(|_| !step.of_release_1);
    }
    step.changes.push(Change::Entitlements(Some(id)));
    step.events.push(Event::Tier(change.clone()));
    Some(change)
}

#[cfg(test)]
#[path = "tiers_tests.rs"]
mod tests;
