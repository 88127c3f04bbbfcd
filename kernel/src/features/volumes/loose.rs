//! Copies that hosts have, and that are no volume's: those that the ledger did not know, and those that were removed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::time::Duration;

use minicbor::{Decode, Encode};

use super::rows::{Schedule, VolumeRow};
use crate::base::{Name, NodeId};
use crate::cluster::{Change, LONGEST_TICK, Step};
use crate::format::TableId;
use crate::io::{Rows, Table};
use crate::limits;
use crate::model::{Part, Tier, VolumeAssignment, VolumeId};

pub type LooseKey = (Name, NodeId, VolumeId);

#[derive(Debug)]
pub struct LooseCopies {
    rows: Table<LooseKey, LooseCopy>,
    by_host: BTreeMap<NodeId, BTreeSet<LooseKey>>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct LooseCopy {
    #[n(0)]
    pub fate: Fate,
    /// Above that of any assignment that its host may have for it.
    #[n(1)]
    pub(super) fence: u64,
    #[n(2)]
    pub(super) lineage: VolumeId,
    #[n(3)]
    pub whole: bool,
    /// These two are the volume's, which has them again if this copy is reclaimed.
    #[n(4)]
    pub(super) tier: Option<Tier>,
    #[n(5)]
    pub(super) schedule: Option<Box<Schedule>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Fate {
    /// It may be the only copy of data that somebody wants.
    #[n(0)]
    Unknown,
    /// It is deleted at this uptime of the cluster.
    #[n(1)]
    Removed(#[n(0)] Duration),
    #[n(2)]
    Deleting,
}

impl LooseCopy {
    /// A whole copy of this volume, of which nobody has said what is to become.
    pub(super) fn unknown(step: &Step, volume: &VolumeRow) -> Self {
        Self {
            fate: Fate::Unknown,
            fence: volume.next_fence(step),
            lineage: volume.lineage(),
            whole: true,
            tier: volume.tier,
            schedule: volume.schedule.clone(),
        }
    }
    /// A host is told to keep a removed copy, so that it knows better than a ledger from before the removal.
    pub(super) fn assignment(&self, name: &Name, id: VolumeId) -> Option<VolumeAssignment> {
        let part = match self.fate {
            Fate::Unknown => return None,
            Fate::Removed(_) => Part::Keep,
            Fate::Deleting => Part::Release,
        };
        Some(VolumeAssignment { id, name: name.clone(), fence: self.fence, path: None, part })
    }
}

impl Fate {
    pub(super) fn of_removal(step: &Step, now: bool) -> Self {
        if now { Self::Deleting } else { Self::Removed(expiry(step)) }
    }
}

/// The uptime until which what is removed now is kept. The ledger's may be a tick behind.
pub(super) fn expiry(step: &Step) -> Duration {
    step.cluster.uptime() + limits::REMOVED_VOLUME_LIFE + LONGEST_TICK
}

impl LooseCopies {
    pub(super) fn new() -> Self {
        Self { rows: Table::new(TableId::LooseCopies), by_host: BTreeMap::new() }
    }

    pub(super) fn table(&mut self) -> &mut dyn Rows {
        &mut self.rows
    }

    pub(crate) fn index(&mut self, key: LooseKey) {
        self.by_host.entry(key.1).or_default().insert(key);
    }

    pub fn named<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = (&'a LooseKey, &'a LooseCopy)> {
        self.rows
            .range((name.clone(), NodeId::LEAST, VolumeId(0))..)
            .take_while(move |((other, ..), _)| other == name)
    }

    pub(crate) fn on(&self, host: NodeId) -> impl Iterator<Item = (&LooseKey, &LooseCopy)> {
        self.by_host.get(&host).into_iter().flatten().map(|key| (key, &self.rows[key]))
    }

    pub(super) fn assignments(&self, host: NodeId) -> impl Iterator<Item = VolumeAssignment> {
        self.on(host).filter_map(|((name, _, id), copy)| copy.assignment(name, *id))
    }

    pub(super) fn put(&mut self, step: &mut Step, key: LooseKey, copy: LooseCopy) {
        step.changes.extend([Change::Volumes(key.1), Change::Volume(key.0.clone())]);
        self.rows.insert(key.clone(), copy);
        self.index(key);
    }

    pub(super) fn take(&mut self, step: &mut Step, key: &LooseKey) -> Option<LooseCopy> {
        if !self.rows.contains_key(key) {
            return None;
        }
        if self.by_host.get_mut(&key.1).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
            self.by_host.remove(&key.1);
        }
        step.changes.extend([Change::Volumes(key.1), Change::Volume(key.0.clone())]);
        self.rows.remove(key)
    }

    /// Changes the fate of those for which `fate` gives another.
    fn revise(&mut self, step: &mut Step, keys: Vec<LooseKey>, fate: impl Fn(Fate) -> Fate) {
        for key in keys {
            let old = &self.rows[&key];
            if fate(old.fate) != old.fate {
                let fence = old.fence.max(step.cluster.epoch_fence().get()) + 1;
                let copy = LooseCopy { fate: fate(old.fate), fence, ..old.clone() };
                self.put(step, key, copy);
            }
        }
    }

    /// Those of this name, or only the ones of this id. Says whether there were any.
    pub(super) fn remove(&mut self, step: &mut Step, name: &Name, only: Option<VolumeId>, now: bool) -> bool {
        let keys: Vec<_> = self
            .named(name)
            .map(|(key, _)| key.clone())
            .filter(|key| only.is_none_or(|id| key.2 == id))
            .collect();
        let any = !keys.is_empty();
        let removed = Fate::of_removal(step, now);
        self.revise(step, keys, |fate| if now || fate == Fate::Unknown { removed } else { fate });
        any
    }

    pub(super) fn expire(&mut self, step: &mut Step, uptime: Duration) {
        let due = self.rows.iter().filter(|(_, copy)| matches!(copy.fate, Fate::Removed(at) if at <= uptime));
        let keys = due.map(|(key, _)| key.clone()).collect();
        self.revise(step, keys, |_| Fate::Deleting);
    }

    /// The ledger may be out of date, and any of them may have been reclaimed since.
    pub(super) fn doubt_all(&mut self, step: &mut Step) {
        let keys = self.rows.keys().cloned().collect();
        self.revise(step, keys, |_| Fate::Unknown);
    }

    pub(super) fn forget_host(&mut self, step: &mut Step, host: NodeId) {
        for key in self.by_host.get(&host).cloned().unwrap_or_default() {
            self.take(step, &key);
        }
    }
}

impl Deref for LooseCopies {
    type Target = BTreeMap<LooseKey, LooseCopy>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}
