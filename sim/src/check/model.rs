//! What the operator has asked for, worked out from the committed entries in the plainest way.
//!
//! This is the reference for the trust rules. It is written from `docs/trust.md`, scans where the
//! kernel has indexes, and calls none of the kernel's logic.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorline_kernel::base::{Addr, Name, NodeId};
use moorline_kernel::ledger::{Hold, NodeCommand, TrustCommand, WorkloadCommand};
use moorline_kernel::model::{Facts, Fence, Labels, PeerEntry, Replicas, Spec, Tier, Version};

#[derive(Default)]
pub(crate) struct Model {
    pub queue: super::queue::Queue,
    /// The leadership whose entries count, and how many of them there have been.
    pub leadership: (u64, u64),
    pub began: Version,
    pub seats: super::seats::Seats,
    pub admission: super::admission::Admission,
    pub vault: super::secrets::Vault,
    pub volumes: super::volumes::Volumes,
    pub retirements: super::retirement::Retirements,
    pub declared: super::access::Declared,
    /// The workloads that each key has ever been given.
    pub hosted: BTreeSet<(NodeId, Name)>,
    /// Of the last entry.
    pub time_ms: u64,
    /// Who really answered a controller's dial, and where.
    answers: BTreeSet<(Addr, NodeId)>,
    pub list: Vec<PeerEntry>,
    keep: Vec<Addr>,
    pub bindings: BTreeMap<Addr, NodeId>,
    pub nodes: BTreeMap<NodeId, Node>,
    pub workloads: BTreeMap<Name, Workload>,
    pub placements: BTreeMap<Fence, Placement>,
    /// Some workload has had a `together_with`.
    pub has_followers: bool,
    /// When a replica was last placed or told to stop.
    pub changed_at: Duration,
}

#[derive(Clone)]
pub(crate) struct Node {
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
}

#[derive(Clone)]
pub(crate) struct Workload {
    pub spec: Spec,
    pub replicas: Replicas,
    pub running: bool,
}

/// How things stood when an instance was placed, and what has become of it.
pub(crate) struct Placement {
    pub node: NodeId,
    pub host: Option<Node>,
    pub replica: (Name, u32),
    pub wanted: bool,
    /// The workloads that had an instance on the host.
    pub neighbours: BTreeSet<Name>,
    pub launched: bool,
    pub retracted: bool,
    pub ended: bool,
    /// The length of the log when it ended.
    pub ended_in: Option<u64>,
    /// It is from before a recovery, which ends instances without a command.
    pub recovered: bool,
}

const UNKNOWN: Node = Node {
    tier: Tier::Discovered,
    hold: None,
    facts: None,
    labels: Labels::new(),
    protected: false,
    overridden: false,
    invited: false,
    revoked: false,
    met_at: None,
};

impl Model {
    pub fn answered(&mut self, addr: &Addr, key: NodeId) {
        self.answers.insert((addr.clone(), key));
    }

    pub fn tier(&self, key: NodeId) -> Tier {
        self.nodes.get(&key).map_or(Tier::Discovered, |node| node.tier)
    }

    pub fn is_revoked(&self, key: NodeId) -> bool {
        self.nodes.get(&key).is_some_and(|node| node.revoked)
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
        (node.tier, node.invited) = (tier, true);
        true
    }

    fn dismiss(&mut self, key: NodeId) {
        if self.nodes.get_mut(&key).is_some_and(|node| std::mem::take(&mut node.invited)) {
            self.follow_list(key);
        }
    }

    pub fn protect(&mut self, key: NodeId, tier: Tier) {
        let node = self.nodes.entry(key).or_insert(UNKNOWN);
        (node.tier, node.protected) = (tier, true);
    }

    pub fn recover(&mut self, survivor: NodeId) {
        for (other, addr) in self.seats.keep_only(survivor) {
            self.unprotect(other, addr);
        }
        self.placements.values_mut().for_each(|placement| placement.recovered = true);
    }

    /// It is no longer a controller, and is looked for where it was.
    pub fn unprotect(&mut self, key: NodeId, addr: Option<Addr>) {
        let node = self.nodes.entry(key).or_insert(UNKNOWN);
        (node.protected, node.met_at) = (false, node.met_at.take().or(addr));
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
    pub fn trust(&mut self, command: &TrustCommand) -> Result<(), String> {
        match command {
            TrustCommand::SetPeersFromFile { list, .. } => {
                (self.list, self.keep) = (list.entries().to_vec(), Vec::new());
                self.sync();
            }
            TrustCommand::Dismiss(key) => self.dismiss(*key),
            TrustCommand::Answered { key, .. } | TrustCommand::SetTier { node: key, .. }
                if self.is_revoked(*key) => {}
            TrustCommand::SetPeers { list, keep, prune_invited } => {
                (self.list, self.keep) = (list.entries().to_vec(), keep.clone());
                self.sync();
                self.nodes
                    .keys()
                    .copied()
                    .filter(|_| *prune_invited)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|key| self.dismiss(key));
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
                (node.tier, node.overridden) = (*tier, true);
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
        let (bindings, retirements) = (&self.bindings, &self.retirements);
        self.nodes.retain(|key, node| {
            let there = |addr: &Addr| bindings.get(addr) == Some(key) || node.met_at.as_ref() == Some(addr);
            if node.revoked
                || !listed.contains_key(key) && (node.protected || node.invited || kept.iter().any(there))
            {
                return true;
            }
            (node.tier, node.overridden) = (listed.get(key).copied().unwrap_or(Tier::Discovered), false);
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

    pub fn node(&mut self, command: &NodeCommand) {
        match command {
            NodeCommand::RegisterSeed { node, tier, .. } => self.protect(*node, *tier),
            NodeCommand::Describe { node, .. } | NodeCommand::SetHold { node, .. }
                if self.is_revoked(*node) => {}
            NodeCommand::SetHold { node, .. } if self.retirements.contains_key(node) => {}
            // Seeds are only on real nodes, whose ledgers are not compared with this.
            NodeCommand::Revoke(key) => {
                let node = self.nodes.entry(*key).or_insert(UNKNOWN);
                if !node.protected {
                    (node.tier, node.revoked, node.invited, node.hold) =
                        (Tier::Discovered, true, false, None);
                }
            }
            NodeCommand::Describe { node, facts } => {
                self.nodes.get_mut(node).into_iter().for_each(|n| n.facts = Some((**facts).clone()))
            }
            NodeCommand::SetHold { node, hold } => {
                self.nodes.get_mut(node).into_iter().for_each(|n| n.hold = *hold)
            }
            NodeCommand::Label { node, set, remove } => self.nodes.get_mut(node).into_iter().for_each(|n| {
                n.labels.retain(|key, _| !remove.contains(key));
                n.labels.extend(set.clone());
            }),
            NodeCommand::Arrive { .. } | NodeCommand::SetPresence { .. } | NodeCommand::SetTiming(_) => {}
        }
    }

    pub fn workload(&mut self, command: &WorkloadCommand) {
        let mut edit = |name: &Name, edit: &dyn Fn(&mut Workload)| {
            self.workloads.get_mut(name).into_iter().for_each(edit)
        };
        match command {
            WorkloadCommand::Apply { specs, force } => {
                for spec in specs {
                    self.declared.calls.extend(
                        spec.template
                            .connects_to
                            .iter()
                            .map(|target| (spec.name.clone(), target.workload.clone())),
                    );
                    self.has_followers |= !spec.template.placement.together_with.is_empty();
                    if *force || self.workloads.get(&spec.name).is_none_or(|old| old.spec != *spec) {
                        self.workloads.insert(
                            spec.name.clone(),
                            Workload { spec: spec.clone(), replicas: spec.replicas, running: true },
                        );
                    }
                }
            }
            WorkloadCommand::Scale { workload, replicas } => edit(workload, &|w| {
                if w.spec.template.volumes.is_empty() || matches!(replicas, Replicas::Count(0 | 1)) {
                    w.replicas = *replicas
                }
            }),
            WorkloadCommand::Stop { workload } => edit(workload, &|w| w.running = false),
            WorkloadCommand::Start { workload } => edit(workload, &|w| w.running = true),
            WorkloadCommand::Unload { workload } => drop(self.workloads.remove(workload)),
            WorkloadCommand::Rollback { .. }
            | WorkloadCommand::Abandon { .. }
            | WorkloadCommand::Settle { .. } => {}
        }
    }
}
