//! How the peer list and the bindings become tiers. `docs/trust.md` states the rules.

use std::collections::{BTreeMap, BTreeSet};

use super::{Change, Ledger, NodeKind, Step, TrustCommand};
use crate::api::{Event, Reply, SyncReport, TierChange};
use crate::base::{Addr, Error, ErrorCode, NodeId};
use crate::limits;
use crate::model::{PeerEntry, PeerList, Selector, Tier};

fn digest(list: &PeerList) -> [u8; 32] {
    blake3::hash(&postcard::to_stdvec(list.entries()).expect("entries encode")).into()
}

impl Ledger {
    pub(super) fn run_trust(&mut self, command: TrustCommand, step: &mut Step) -> Result<Reply, Error> {
        let mut keep = self.cluster.keep.clone();
        let changes = match command {
            TrustCommand::SetPeers { list, keep, prune_invited } => {
                let mut changes = self.sync(step, list.entries(), keep.into_iter().collect())?;
                for node in self.invited().filter(|_| prune_invited).collect::<Vec<_>>() {
                    changes.extend(self.dismiss(step, node)?);
                }
                changes
            }
            TrustCommand::SetPeersFromFile { list, watcher } => {
                let changes = self.sync(step, list.entries(), BTreeSet::new())?;
                self.cluster.peer_files.insert(watcher, digest(&list));
                changes
            }
            TrustCommand::AddPeer(entry) => {
                let selector = entry.selector();
                let others =
                    self.peers.iter().filter(|(other, _)| **other != selector).map(|(_, e)| e.clone());
                self.sync(step, &others.chain([entry]).collect::<Vec<_>>(), keep)?
            }
            TrustCommand::RemovePeer(selector) => {
                let (gone, rest): (Vec<_>, Vec<_>) =
                    self.peers.values().cloned().partition(|e| e.matches(&selector));
                if gone.is_empty() {
                    return Err(ErrorCode::NotFound.with(format!("{selector} is not in the peer list")));
                }
                keep.retain(|addr| gone.iter().all(|entry| entry.addr() != Some(addr)));
                self.sync(step, &rest, keep)?
            }
            TrustCommand::Dismiss(node) => self.dismiss(step, node)?.into_iter().collect(),
            TrustCommand::Forget(addr) => self.forget(step, addr)?.into_iter().collect(),
            TrustCommand::Answered { addr, key } => self.answered(step, addr, key)?.into_iter().collect(),
            TrustCommand::SetTier { node, tier, seen } => return self.override_tier(step, node, tier, seen),
        };
        Ok(Reply::Synced(SyncReport { changes, ..SyncReport::default() }))
    }

    /// Whether this is the list that was last applied from that controller's file.
    pub(crate) fn knows_file(&self, watcher: NodeId, list: &PeerList) -> bool {
        self.cluster.peer_files.get(&watcher) == Some(&digest(list))
    }

    /// The one key that an entry stands for: its pin, or its address's binding.
    pub fn resolve(&self, entry: &PeerEntry) -> Option<NodeId> {
        entry.key().or_else(|| self.bindings.get(entry.addr()?).copied())
    }

    /// The entries that resolve to `key`.
    pub(crate) fn entries_of(&self, key: NodeId) -> impl Iterator<Item = &PeerEntry> {
        self.resolved.get(&key).into_iter().flatten().map(|selector| &self.peers[selector])
    }

    /// The tier that a sync of `entries` gives each key that it does not leave alone.
    fn tiers_after(&self, entries: &[PeerEntry], keep: &BTreeSet<Addr>) -> BTreeMap<NodeId, Tier> {
        let mut tiers = BTreeMap::new();
        let mut keep: BTreeSet<&Addr> = keep.iter().collect();
        for entry in entries {
            if let Some(key) = self.resolve(entry) {
                tiers.entry(key).and_modify(|tier| *tier = entry.tier().min(*tier)).or_insert(entry.tier());
            }
            // A pin demotes whoever else is known at its address, kept or not.
            if let PeerEntry::Keyed { addr: Some(addr), .. } = entry {
                keep.remove(addr);
            }
        }
        let bound: BTreeSet<NodeId> =
            keep.iter().filter_map(|addr| self.bindings.get(*addr).copied()).collect();
        for (id, node) in self.nodes.iter() {
            let kept = bound.contains(id) || node.addr.as_ref().is_some_and(|addr| keep.contains(addr));
            if node.kind == NodeKind::Host && !kept && !node.invited {
                tiers.entry(*id).or_insert(Tier::Discovered);
            }
        }
        tiers
    }

    /// The changes that a sync would make before any dial.
    pub(crate) fn preview_sync(
        &self,
        entries: &[PeerEntry],
        keep: &BTreeSet<Addr>,
        prune_invited: bool,
    ) -> Vec<TierChange> {
        let mut tiers = self.tiers_after(entries, keep);
        for node in self.invited().filter(|node| prune_invited && self.nodes[node].kind == NodeKind::Host) {
            tiers.entry(node).or_insert(Tier::Discovered);
        }
        tiers.into_iter().filter_map(|(id, tier)| self.tier_change(id, tier)).collect()
    }

    fn sync(
        &mut self,
        step: &mut Step,
        entries: &[PeerEntry],
        keep: BTreeSet<Addr>,
    ) -> Result<Vec<TierChange>, Error> {
        let tiers = self.tiers_after(entries, &keep);
        let pins = || entries.iter().filter_map(|entry| Some((entry.addr()?, entry.key()?)));
        if entries.len().max(keep.len()) > limits::PEERS {
            return Err(ErrorCode::Limit.with(format!("a peer list holds at most {} entries", limits::PEERS)));
        }
        self.check_room(
            tiers.keys().filter(|id| !self.nodes.contains_key(id)).count(),
            pins().filter(|(addr, _)| !self.bindings.contains_key(addr)).count(),
        )?;

        let listed: BTreeMap<Selector, &PeerEntry> = entries.iter().map(|e| (e.selector(), e)).collect();
        for selector in self.peers.keys().filter(|s| !listed.contains_key(s)).cloned().collect::<Vec<_>>() {
            self.peers.remove(&selector);
            self.record(step, "unlist", &selector.to_string(), String::new());
        }
        for (selector, entry) in listed {
            if self.peers.get(&selector) != Some(entry) {
                self.record(step, "list", &selector.to_string(), entry.to_string());
                self.peers.insert(selector, entry.clone());
            }
        }
        for (addr, key) in pins() {
            if self.bindings.get(addr) != Some(&key) {
                self.bindings.insert(addr.clone(), key);
                self.record(step, "bind", &addr.to_string(), format!("pinned to {key}"));
            }
        }
        self.cluster.keep = keep;
        self.index_peers();
        step.outcome.changes.push(Change::Peers);

        let mut changes = Vec::new();
        for (id, tier) in tiers {
            changes.extend(self.set_tier(step, id, tier));
            let node = &self.nodes[&id];
            if node.facts.is_none()
                && node.addr.is_none()
                && !node.revoked
                && node.retirement.is_none()
                && !self.resolved.contains_key(&id)
            {
                // It was only ever a key in the list, perhaps a mistyped one.
                self.remove_node(step, id);
            } else if node.overridden || node.invited {
                let node = self.node_mut(step, id);
                (node.overridden, node.invited) = (false, false);
            }
        }
        Ok(changes)
    }

    fn answered(&mut self, step: &mut Step, addr: Addr, key: NodeId) -> Result<Option<TierChange>, Error> {
        let selector = Selector::Addr(addr.clone());
        self.check_not_revoked(key)?;
        let mut change = None;
        // The entry may have been removed, or pinned, while the answer was in flight.
        if self.peers.contains_key(&selector) && !self.bindings.contains_key(&addr) {
            self.check_room(usize::from(!self.nodes.contains_key(&key)), 1)?;
            self.bindings.insert(addr.clone(), key);
            self.record(step, "bind", &addr.to_string(), format!("first use, to {key}"));
            self.resolved.entry(key).or_default().insert(selector);
            change = self.follow_list(step, key);
            self.node_mut(step, key).invited = false;
        }
        if self.bindings.get(&addr) == Some(&key) && self.nodes.contains_key(&key) {
            self.node_mut(step, key).addr = Some(addr);
        }
        Ok(change)
    }

    fn forget(&mut self, step: &mut Step, addr: Addr) -> Result<Option<TierChange>, Error> {
        let selector = Selector::Addr(addr.clone());
        if self.peers.get(&selector).is_some_and(|entry| entry.key().is_some()) {
            let message = format!("the peer list pins a key at {addr}; change or remove that entry instead");
            return Err(ErrorCode::Conflict.with(message));
        }
        let missing = || ErrorCode::NotFound.with(format!("no key is bound to {addr}"));
        let key = self.bindings.remove(&addr).ok_or_else(missing)?;
        self.record(step, "forget", &addr.to_string(), format!("was bound to {key}"));
        step.outcome.changes.push(Change::Peers);
        self.index_peers();
        Ok(if self.peers.contains_key(&selector) { self.follow_list(step, key) } else { None })
    }

    pub(crate) fn invited(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.iter().filter(|(_, row)| row.invited).map(|(id, _)| *id)
    }

    fn dismiss(&mut self, step: &mut Step, node: NodeId) -> Result<Option<TierChange>, Error> {
        if !self.known(node)?.invited {
            return Err(ErrorCode::NotFound.with(format!("{node} is not listed as invited")));
        }
        self.node_mut(step, node).invited = false;
        self.record(step, "unlist", &node.to_string(), "invited".into());
        Ok(self.follow_list(step, node))
    }

    /// Gives one key the tier of its entries, between syncs.
    fn follow_list(&mut self, step: &mut Step, key: NodeId) -> Option<TierChange> {
        let listed = self.entries_of(key).map(PeerEntry::tier).min();
        let tier = match self.nodes.get(&key) {
            Some(node) if listed.is_none() && node.kind != NodeKind::Host => return None,
            // Only a sync outranks `set_tier`, or an answer in flight could undo a demotion.
            Some(node) if node.overridden => listed.unwrap_or(Tier::Discovered).min(node.tier),
            _ => listed.unwrap_or(Tier::Discovered),
        };
        self.set_tier(step, key, tier)
    }

    fn override_tier(
        &mut self,
        step: &mut Step,
        node: NodeId,
        tier: Tier,
        seen: bool,
    ) -> Result<Reply, Error> {
        self.check_not_revoked(node)?;
        let known = self.nodes.contains_key(&node);
        if known || seen {
            self.check_room(usize::from(!known), 0)?;
            self.set_tier(step, node, tier);
            self.node_mut(step, node).overridden = true;
        }
        Ok(Reply::Known(known || seen))
    }

    /// Adds the node if it is new.
    pub(super) fn set_tier(&mut self, step: &mut Step, id: NodeId, tier: Tier) -> Option<TierChange> {
        self.ensure_node(step, id);
        let change = self.tier_change(id, tier)?;
        self.node_mut(step, id).tier = tier;
        self.record(step, "tier", &id.to_string(), format!("{} -> {tier}", change.from));
        self.call_off_moves_to(step, id);
        if tier == Tier::Discovered {
            self.recall_all(step, id, "its host is no longer trusted");
        }
        step.outcome.events.push(Event::Tier(change.clone()));
        Some(change)
    }

    /// Every change of tier passes here, and none raises a revoked key.
    fn tier_change(&self, node: NodeId, to: Tier) -> Option<TierChange> {
        let from = self.nodes.get(&node).map_or(Tier::Discovered, |row| row.tier);
        (from != to && !self.is_revoked(node)).then(|| TierChange {
            node,
            name: self.name_of(node).to_string(),
            from,
            to,
        })
    }

    pub(super) fn check_room(&self, nodes: usize, bindings: usize) -> Result<(), Error> {
        if (self.nodes.len() + nodes).max(self.bindings.len() + bindings) > limits::NODES {
            let message = format!("a cluster knows at most {} nodes, and as many addresses", limits::NODES);
            return Err(ErrorCode::Limit.with(message));
        }
        Ok(())
    }

    pub(super) fn index_peers(&mut self) {
        let mut resolved = BTreeMap::<_, BTreeSet<_>>::new();
        for (selector, entry) in self.peers.iter() {
            if let Some(key) = self.resolve(entry) {
                resolved.entry(key).or_default().insert(selector.clone());
            }
        }
        self.resolved = resolved;
    }
}

#[cfg(test)]
mod tests;
