//! How the peer list and the bindings become tiers. `docs/trust.md` states the rules.

use std::collections::{BTreeMap, BTreeSet};

use minicbor::{Decode, Encode};

use crate::api::TierChange;
use crate::base::{Addr, Digest, Error, ErrorCode, NodeId};
use crate::cluster::{Change, ClusterView, Detail, NodeKind, Nodes, Step};
use crate::format::{TableId, canonical, release_1};
use crate::io::{Rows, Single, Table};
use crate::limits;
use crate::model::{PeerEntry, PeerList, Selector, Tier, Version};

#[derive(Debug)]
pub struct Trust {
    peers: Table<Selector, PeerEntry>,
    bindings: Table<Addr, NodeId>,
    last_sync: Single<LastSync>,
    /// The entries that resolve to each key.
    resolved: BTreeMap<NodeId, BTreeSet<Selector>>,
}

#[derive(Debug, Default, Encode, Decode)]
struct LastSync {
    /// The addresses that it was told to leave alone.
    #[n(0)]
    keep: BTreeSet<Addr>,
    /// A digest of the list that was last applied from each controller's watched file.
    #[n(1)]
    peer_files: BTreeMap<NodeId, Digest>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum TrustCommand {
    #[n(0)]
    SetPeers {
        #[n(0)]
        list: PeerList,
        #[n(1)]
        keep: Vec<Addr>,
        #[n(2)]
        prune_invited: bool,
    },
    /// The list in a controller's watched file.
    #[n(1)]
    SetPeersFromFile {
        #[n(0)]
        list: PeerList,
        #[n(1)]
        watcher: NodeId,
    },
    #[n(2)]
    AddPeer(#[n(0)] PeerEntry),
    #[n(3)]
    RemovePeer(#[n(0)] Selector),
    #[n(4)]
    Dismiss(#[n(0)] NodeId),
    #[n(5)]
    Forget(#[n(0)] Addr),
    /// `key` answered the leader's own dial at `addr`.
    #[n(6)]
    Answered {
        #[n(0)]
        addr: Addr,
        #[n(1)]
        key: NodeId,
    },
    /// `seen` says that the leader knows the node, although the ledger may not.
    #[n(7)]
    SetTier {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        tier: Tier,
        #[n(2)]
        seen: bool,
    },
}

fn digest(list: &PeerList) -> Digest {
    blake3::hash(&canonical::bytes(release_1::PEER_LIST, list)).into()
}

impl Trust {
    pub(crate) fn new() -> Self {
        Self {
            peers: Table::new(TableId::Peers),
            bindings: Table::new(TableId::Bindings),
            last_sync: Single::new(TableId::LastSync, LastSync::default()),
            resolved: BTreeMap::new(),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 3] {
        [&mut self.peers, &mut self.bindings, &mut self.last_sync]
    }

    pub fn peers(&self) -> &BTreeMap<Selector, PeerEntry> {
        &self.peers
    }

    pub fn bindings(&self) -> &BTreeMap<Addr, NodeId> {
        &self.bindings
    }

    /// The addresses that the last sync was told to leave alone.
    pub fn kept(&self) -> &BTreeSet<Addr> {
        &self.last_sync.keep
    }

    pub(crate) fn is_listed(&self, key: NodeId) -> bool {
        self.resolved.contains_key(&key)
    }

    /// Whether this is the list that was last applied from that controller's file.
    pub(crate) fn knows_file(&self, watcher: NodeId, list: &PeerList) -> bool {
        self.last_sync.peer_files.get(&watcher) == Some(&digest(list))
    }

    pub(crate) fn note_file(&mut self, watcher: NodeId, list: &PeerList) {
        self.last_sync.edit().peer_files.insert(watcher, digest(list));
    }

    pub(crate) fn forget_file(&mut self, watcher: NodeId) {
        self.last_sync.edit().peer_files.remove(&watcher);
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
    fn tiers_after(
        &self,
        nodes: &Nodes,
        entries: &[PeerEntry],
        keep: &BTreeSet<Addr>,
    ) -> BTreeMap<NodeId, Tier> {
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
        for (id, node) in nodes.iter() {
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
        nodes: &Nodes,
        entries: &[PeerEntry],
        keep: &BTreeSet<Addr>,
        prune_invited: bool,
    ) -> Vec<TierChange> {
        let mut tiers = self.tiers_after(nodes, entries, keep);
        for node in nodes.invited().filter(|node| prune_invited && nodes[node].kind == NodeKind::Host) {
            tiers.entry(node).or_insert(Tier::Discovered);
        }
        tiers.into_iter().filter_map(|(id, tier)| nodes.tier_change(id, tier)).collect()
    }

    /// Replaces the list, and returns the tiers that follow from it.
    pub(crate) fn sync(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        entries: &[PeerEntry],
        keep: BTreeSet<Addr>,
    ) -> Result<BTreeMap<NodeId, Tier>, Error> {
        let tiers = self.tiers_after(nodes, entries, &keep);
        let pins = || entries.iter().filter_map(|entry| Some((entry.addr()?, entry.key()?)));
        if entries.len().max(keep.len()) > limits::PEERS {
            return Err(ErrorCode::Limit.with(format!("a peer list holds at most {} entries", limits::PEERS)));
        }
        Nodes::check_count(nodes.len() + tiers.keys().filter(|id| !nodes.contains_key(id)).count())?;
        Nodes::check_count(
            self.bindings.len() + pins().filter(|(addr, _)| !self.bindings.contains_key(addr)).count(),
        )?;
        let listed: BTreeMap<Selector, &PeerEntry> = entries.iter().map(|e| (e.selector(), e)).collect();
        for selector in self.peers.keys().filter(|s| !listed.contains_key(s)).cloned().collect::<Vec<_>>() {
            self.peers.remove(&selector);
            step.record("unlist", &selector.to_string(), Detail::Nothing);
        }
        for (selector, entry) in listed {
            if self.peers.get(&selector) != Some(entry) {
                step.record("list", &selector.to_string(), Detail::Listed(Box::new(entry.clone())));
                self.peers.insert(selector, entry.clone());
            }
        }
        for (addr, key) in pins() {
            if self.bindings.get(addr) != Some(&key) {
                self.bindings.insert(addr.clone(), key);
                step.record("bind", &addr.to_string(), Detail::Pinned(key));
            }
        }
        self.last_sync.edit().keep = keep;
        self.index();
        step.changes.push(Change::Peers);

        Ok(tiers)
    }

    /// Binds a listed address to the first key that answers there. Says whether it did: the entry may have been removed,
    /// or pinned, while the answer was in flight.
    pub(crate) fn bind_first_use(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        addr: &Addr,
        key: NodeId,
    ) -> Result<bool, Error> {
        let selector = Selector::Addr(addr.clone());
        if !self.peers.contains_key(&selector) || self.bindings.contains_key(addr) {
            return Ok(false);
        }
        nodes.check_room_for(key)?;
        Nodes::check_count(self.bindings.len() + 1)?;
        self.bindings.insert(addr.clone(), key);
        step.record("bind", &addr.to_string(), Detail::FirstUse(key));
        self.resolved.entry(key).or_default().insert(selector);
        Ok(true)
    }

    /// Returns the key that was bound, if the address is still listed.
    pub(crate) fn forget(&mut self, step: &mut Step, addr: Addr) -> Result<Option<NodeId>, Error> {
        let selector = Selector::Addr(addr.clone());
        if self.peers.get(&selector).is_some_and(|entry| entry.key().is_some()) {
            let message = format!("the peer list pins a key at {addr}; change or remove that entry instead");
            return Err(ErrorCode::Conflict.with(message));
        }
        let missing = || ErrorCode::NotFound.with(format!("no key is bound to {addr}"));
        let key = self.bindings.remove(&addr).ok_or_else(missing)?;
        step.record("forget", &addr.to_string(), Detail::WasBound(key));
        step.changes.push(Change::Peers);
        self.index();
        Ok(self.peers.contains_key(&selector).then_some(key))
    }

    /// The tier that one key's entries give it, between syncs. Nothing, if the list has no say in it.
    pub(crate) fn tier_of(&self, nodes: &Nodes, key: NodeId) -> Option<Tier> {
        let listed = self.entries_of(key).map(PeerEntry::tier).min();
        match nodes.get(&key) {
            Some(node) if listed.is_none() && node.kind != NodeKind::Host => None,
            // Only a sync outranks `set_tier`, or an answer in flight could undo a demotion.
            Some(node) if node.overridden => Some(listed.unwrap_or(Tier::Discovered).min(node.tier)),
            _ => Some(listed.unwrap_or(Tier::Discovered)),
        }
    }

    pub(crate) fn index(&mut self) {
        let mut resolved = BTreeMap::<_, BTreeSet<_>>::new();
        for (selector, entry) in self.peers.iter() {
            if let Some(key) = self.resolve(entry) {
                resolved.entry(key).or_default().insert(selector.clone());
            }
        }
        self.resolved = resolved;
    }

    /// What the operator should know if the peer list no longer vouches for a controller.
    pub(crate) fn doubt_about_controller(&self, view: ClusterView, node: NodeId) -> Option<String> {
        let member = view.controllers.membership.members.get(&node)?;
        let row = view.nodes.get(&node)?;
        let unlisted =
            member.since != Version::default() && !row.invited && self.entries_of(node).next().is_none();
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
