//! The reference for the trust rules of `docs/trust.md`: each key's tier, and how it came by it.

use std::collections::{BTreeMap, BTreeSet};

use moorline_kernel::base::{Addr, NodeId};
use moorline_kernel::ledger::{Hold, NodeCommand, TrustCommand};
use moorline_kernel::model::{Facts, Labels, PeerEntry, Tier, Version};

#[derive(Default)]
pub(crate) struct Trust {
    /// Who really answered a controller's dial, and where.
    answers: BTreeSet<(Addr, NodeId)>,
    list: Vec<PeerEntry>,
    keep: Vec<Addr>,
    bindings: BTreeMap<Addr, NodeId>,
    nodes: BTreeMap<NodeId, KnownNode>,
    retirements: BTreeMap<NodeId, Retiring>,
}

#[derive(Clone)]
pub(crate) struct KnownNode {
    pub tier: Tier,
    pub hold: Option<Hold>,
    pub facts: Option<Facts>,
    pub labels: Labels,
    /// A controller or a Seed.
    protected: bool,
    overridden: bool,
    pub invited: bool,
    revoked: bool,
    met_at: Option<Addr>,
    /// The last entry that it began with some trust.
    trusted_until: Option<Version>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Retiring {
    Withdrawn,
    Lost,
    Retired,
}

const UNKNOWN: KnownNode = KnownNode {
    tier: Tier::Discovered,
    hold: None,
    facts: None,
    labels: Labels::new(),
    protected: false,
    overridden: false,
    invited: false,
    revoked: false,
    met_at: None,
    trusted_until: None,
};

impl Trust {
    pub fn nodes(&self) -> &BTreeMap<NodeId, KnownNode> {
        &self.nodes
    }

    pub fn list(&self) -> &[PeerEntry] {
        &self.list
    }

    pub fn bindings(&self) -> &BTreeMap<Addr, NodeId> {
        &self.bindings
    }

    pub fn retirements(&self) -> &BTreeMap<NodeId, Retiring> {
        &self.retirements
    }

    /// Returns the state that the host was in before.
    pub fn set_retirement(&mut self, key: NodeId, state: Retiring) -> Option<Retiring> {
        self.retirements.insert(key, state)
    }

    pub fn answered(&mut self, addr: &Addr, key: NodeId) {
        self.answers.insert((addr.clone(), key));
    }

    pub fn tier(&self, key: NodeId) -> Tier {
        self.nodes.get(&key).map_or(Tier::Discovered, |node| node.tier)
    }

    pub fn is_revoked(&self, key: NodeId) -> bool {
        self.nodes.get(&key).is_some_and(|node| node.revoked)
    }

    /// A command in this entry may be about to change tiers.
    pub fn note_trusted(&mut self, entry: Version) {
        for node in self.nodes.values_mut().filter(|node| node.tier > Tier::Discovered) {
            node.trusted_until = Some(entry);
        }
    }

    /// Whether the key was removed, and a token that was `made` then is too old to bring it back.
    pub fn keeps_out(&self, key: NodeId, made: Option<Version>) -> bool {
        self.nodes.get(&key).is_some_and(|node| node.tier == Tier::Discovered && made <= node.trusted_until)
    }

    /// A valid token offers the key this tier. Says whether that changes anything.
    pub fn admit(&mut self, key: NodeId, tier: Tier) -> bool {
        let free = self
            .nodes
            .get(&key)
            .is_none_or(|node| !node.protected && !node.overridden && !node.revoked && node.tier < tier);
        if !free || self.listed_tier(key).is_some() {
            return false;
        }
        let node = self.nodes.entry(key).or_insert(UNKNOWN);
        node.tier = tier;
        node.invited = true;
        true
    }

    /// The key has shown the cluster secret, which counts unless the operator has decided otherwise.
    pub fn admit_member(&mut self, key: NodeId) {
        let is_decided =
            self.nodes.get(&key).is_some_and(|node| node.overridden || node.tier == Tier::Discovered);
        if !is_decided && self.listed_tier(key).is_none() {
            let node = self.nodes.entry(key).or_insert(UNKNOWN);
            node.tier = Tier::Pinned;
            node.invited = true;
        }
    }

    fn dismiss(&mut self, key: NodeId) {
        if self.nodes.get_mut(&key).is_some_and(|node| std::mem::take(&mut node.invited)) {
            self.follow_list(key);
        }
    }

    pub fn protect(&mut self, key: NodeId, tier: Tier) {
        let node = self.nodes.entry(key).or_insert(UNKNOWN);
        node.tier = tier;
        node.protected = true;
    }

    /// It is no longer a controller, and is looked for where it was.
    pub fn unprotect(&mut self, key: NodeId, addr: Option<Addr>) {
        let node = self.nodes.entry(key).or_insert(UNKNOWN);
        node.protected = false;
        node.met_at = node.met_at.take().or(addr);
    }

    pub fn resolve(&self, entry: &PeerEntry) -> Option<NodeId> {
        match entry {
            PeerEntry::Keyed { key, .. } => Some(*key),
            PeerEntry::FirstUse { addr, .. } => self.bindings.get(addr).copied(),
        }
    }

    fn listed_tier(&self, key: NodeId) -> Option<Tier> {
        self.list.iter().filter(|entry| self.resolve(entry) == Some(key)).map(PeerEntry::tier).min()
    }

    /// Fails if the command claims an answer that the network never gave.
    pub fn apply(&mut self, command: &TrustCommand) -> Result<(), String> {
        match command {
            TrustCommand::SetPeersFromFile { list, .. } => {
                self.list = list.entries().to_vec();
                self.keep = Vec::new();
                self.sync();
            }
            TrustCommand::Dismiss(key) => self.dismiss(*key),
            TrustCommand::Answered { key, .. } | TrustCommand::SetTier { node: key, .. }
                if self.is_revoked(*key) => {}
            TrustCommand::SetPeers { list, keep, prune_invited } => {
                self.list = list.entries().to_vec();
                self.keep = keep.clone();
                self.sync();
                if *prune_invited {
                    let keys: Vec<NodeId> = self.nodes.keys().copied().collect();
                    for key in keys {
                        self.dismiss(key);
                    }
                }
            }
            TrustCommand::AddPeer(entry) => {
                self.list.retain(|old| old.selector() != entry.selector());
                self.list.push(entry.clone());
                self.sync();
            }
            TrustCommand::RemovePeer(selector) => {
                let gone: Vec<_> = self.list.extract_if(.., |entry| entry.matches(selector)).collect();
                if !gone.is_empty() {
                    self.keep.retain(|addr| gone.iter().all(|entry| entry.addr() != Some(addr)));
                    self.sync();
                }
            }
            TrustCommand::Forget(addr) => {
                let entry = self.list.iter().find(|entry| entry.addr() == Some(addr)).cloned();
                if entry.as_ref().is_none_or(|entry| entry.key().is_none())
                    && let (Some(key), Some(_)) = (self.bindings.remove(addr), entry)
                {
                    self.follow_list(key);
                }
            }
            TrustCommand::Answered { addr, key } => {
                if !self.answers.contains(&(addr.clone(), *key)) {
                    return Err(format!("{key} is said to have answered at {addr}, and never did"));
                }
                if !self.bindings.contains_key(addr)
                    && self.list.iter().any(|entry| entry.addr() == Some(addr))
                {
                    self.bindings.insert(addr.clone(), *key);
                    self.follow_list(*key);
                    self.nodes.entry(*key).and_modify(|node| node.invited = false);
                }
                if let Some(node) = self.nodes.get_mut(key).filter(|_| self.bindings.get(addr) == Some(key)) {
                    node.met_at = Some(addr.clone());
                }
            }
            TrustCommand::SetTier { node, tier, seen } if *seen || self.nodes.contains_key(node) => {
                let node = self.nodes.entry(*node).or_insert(UNKNOWN);
                node.tier = *tier;
                node.overridden = true;
            }
            TrustCommand::SetTier { .. } => {}
        }
        Ok(())
    }

    fn sync(&mut self) {
        let mut kept = self.keep.clone();
        let mut listed = BTreeMap::new();
        for entry in &self.list {
            if let (Some(addr), Some(key)) = (entry.addr(), entry.key()) {
                self.bindings.insert(addr.clone(), key);
                kept.retain(|other| other != addr);
            }
        }
        for (key, tier) in self.list.iter().filter_map(|entry| Some((self.resolve(entry)?, entry.tier()))) {
            listed.entry(key).and_modify(|lowest: &mut Tier| *lowest = tier.min(*lowest)).or_insert(tier);
        }
        for key in listed.keys() {
            self.nodes.entry(*key).or_insert(UNKNOWN);
        }
        let bindings = &self.bindings;
        let retirements = &self.retirements;
        self.nodes.retain(|key, node| {
            let there = |addr: &Addr| bindings.get(addr) == Some(key) || node.met_at.as_ref() == Some(addr);
            if node.revoked
                || !listed.contains_key(key) && (node.protected || node.invited || kept.iter().any(there))
            {
                return true;
            }
            node.tier = listed.get(key).copied().unwrap_or(Tier::Discovered);
            node.overridden = false;
            node.invited = false;
            listed.contains_key(key)
                || retirements.contains_key(key)
                || node.facts.is_some()
                || node.met_at.is_some()
        });
    }

    fn follow_list(&mut self, key: NodeId) {
        let listed = self.listed_tier(key);
        let node = self.nodes.entry(key).or_insert(UNKNOWN);
        if !node.revoked && (listed.is_some() || !node.protected) {
            let tier = listed.unwrap_or(Tier::Discovered);
            node.tier = if node.overridden { tier.min(node.tier) } else { tier };
        }
    }

    pub fn apply_node(&mut self, command: &NodeCommand) {
        match command {
            NodeCommand::RegisterSeed { node, tier, .. } => self.protect(*node, *tier),
            NodeCommand::Describe { node, .. } | NodeCommand::SetHold { node, .. }
                if self.is_revoked(*node) => {}
            NodeCommand::SetHold { node, .. } if self.retirements.contains_key(node) => {}
            // Seeds are only on real nodes, whose ledgers are not compared with this.
            NodeCommand::Revoke(key) => {
                let node = self.nodes.entry(*key).or_insert(UNKNOWN);
                if !node.protected {
                    node.tier = Tier::Discovered;
                    node.revoked = true;
                    node.invited = false;
                    node.hold = None;
                }
            }
            NodeCommand::Describe { node, facts } => {
                if let Some(node) = self.nodes.get_mut(node) {
                    node.facts = Some((**facts).clone());
                }
            }
            NodeCommand::SetHold { node, hold } => {
                if let Some(node) = self.nodes.get_mut(node) {
                    node.hold = *hold;
                }
            }
            NodeCommand::Evacuate { node, deadline } => self.apply_node(&NodeCommand::SetHold {
                node: *node,
                hold: Some(Hold::Draining { deadline: *deadline }),
            }),
            NodeCommand::Label { node, set, remove } => {
                if let Some(node) = self.nodes.get_mut(node) {
                    node.labels.retain(|key, _| !remove.contains(key));
                    node.labels.extend(set.clone());
                }
            }
            NodeCommand::SetHandedOver { .. }
            | NodeCommand::Arrive { .. }
            | NodeCommand::SetPresence { .. }
            | NodeCommand::SetTiming(_) => {}
        }
    }
}
