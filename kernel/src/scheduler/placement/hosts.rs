//! The engine's hosts, and the order in which they changed.

use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;

use super::hold::Hold;
use super::host::{Host, Listing};
use super::idle::IdleHosts;
use super::score::Slot;
use crate::base::NodeId;
use crate::model::Usage;

#[derive(Clone, Debug, Default)]
pub(super) struct Hosts {
    /// Each with the number of its last change.
    hosts: Vec<(Host, u64)>,
    slots: BTreeMap<NodeId, Slot>,
    /// Each host under the number of its last change, so that an index can catch up when it is next used.
    changes: BTreeMap<u64, Slot>,
    listings: u64,
    idle: IdleHosts,
}

impl Hosts {
    pub fn len(&self) -> usize {
        self.hosts.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().map(|(host, _)| host)
    }

    pub fn slot(&self, node: NodeId) -> Option<Slot> {
        self.slots.get(&node).copied()
    }

    pub fn get(&self, node: NodeId) -> Option<&Host> {
        self.slot(node).map(|slot| &self[slot])
    }

    /// Rises when a host's listing changes, as against its usage.
    pub fn listings(&self) -> u64 {
        self.listings
    }

    pub fn idle(&self) -> &IdleHosts {
        &self.idle
    }

    pub fn changed_after(&self, seen: u64) -> impl Iterator<Item = (u64, Slot)> {
        self.changes.range(seen + 1..).map(|(change, slot)| (*change, *slot))
    }

    /// Adds a host, or replaces its listing. Call `change` next.
    pub fn list(&mut self, id: NodeId, listing: Listing, kinds: Vec<u32>) {
        let slot = *self.slots.entry(id).or_insert(self.hosts.len() as Slot) as usize;
        match self.hosts.get_mut(slot) {
            Some((host, _)) => host.listing = listing,
            None => self.hosts.push((Host::new(id, listing), 0)),
        }
        self.hosts[slot].0.kinds = kinds;
        self.listings += 1;
    }

    pub fn change(&mut self, node: NodeId, edit: impl FnOnce(&mut Usage)) {
        let slot = self.slots[&node];
        let (host, changed) = &mut self.hosts[slot as usize];
        edit(&mut host.usage);
        host.room = Arc::new(host.room_under(std::slice::from_ref(&host.usage)));
        if let Some(size) = host.idle {
            self.idle.remove(size);
        }
        host.idle = host.room.idle_size().filter(|_| host.listing.open);
        if let Some(size) = host.idle {
            self.idle.add(size);
        }
        let next = self.changes.last_key_value().map_or(1, |(last, _)| last + 1);
        self.changes.remove(&std::mem::replace(changed, next));
        self.changes.insert(next, slot);
    }

    pub fn holds_mut(&mut self, node: NodeId) -> &mut Vec<Hold> {
        &mut self.hosts[self.slots[&node] as usize].0.holds
    }
}

impl Index<Slot> for Hosts {
    type Output = Host;

    fn index(&self, slot: Slot) -> &Host {
        &self.hosts[slot as usize].0
    }
}
