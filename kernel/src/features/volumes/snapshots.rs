//! What the ledger holds of snapshots.
//!
//! ```text
//! Take     the volume's home lists its files, and says that they can be copied
//! Route    the snapshot's host fetches them while they are written, until it comes no closer. The home then pauses
//!          the writer, sends the last changes, and lets it go on
//! Stored   the snapshot is durable. Only now do older ones give way
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::time::Duration;

use minicbor::{Decode, Encode};

use super::loose::expiry;
use super::rows::{Source, VolumeRow};
use crate::base::{Addr, Name, NodeId};
use crate::cluster::{Change, Step};
use crate::format::TableId;
use crate::io::{Rows, Table};
use crate::model::{Part, SnapshotId, Taken, VolumeAssignment, VolumeId};

#[derive(Debug)]
pub struct Snapshots {
    rows: Table<SnapshotId, SnapshotRow>,
    /// By the host that has each, and by the one that sends it.
    by_host: BTreeMap<NodeId, BTreeSet<SnapshotId>>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct SnapshotRow {
    #[n(0)]
    pub host: NodeId,
    /// That of the host's assignment.
    #[n(1)]
    pub fence: u64,
    #[n(2)]
    pub stage: SnapshotStage,
    #[n(3)]
    pub taken: Taken,
    #[n(4)]
    pub sent: u64,
    /// The uptime of the cluster at which it is deleted.
    #[n(5)]
    pub expires: Option<Duration>,
    #[n(6)]
    pub for_export: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum SnapshotStage {
    /// The volume with this id is `from` that host, and at `path` if it is adopted.
    #[n(0)]
    Taking {
        #[n(0)]
        volume: VolumeId,
        #[n(1)]
        from: NodeId,
        #[n(2)]
        path: Option<String>,
        #[n(3)]
        source: Source,
    },
    #[n(1)]
    Kept,
    /// Only its host's word says what it is.
    #[n(2)]
    Found,
    #[n(3)]
    Deleting,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum SnapshotCommand {
    #[n(0)]
    Take {
        #[n(0)]
        name: Name,
        #[n(1)]
        on: NodeId,
        #[n(2)]
        for_export: bool,
    },
    #[n(1)]
    Route(#[n(0)] SnapshotId, #[n(1)] Vec<Addr>),
    #[n(2)]
    Stored {
        #[n(0)]
        id: SnapshotId,
        #[n(1)]
        bytes: u64,
        #[n(2)]
        sent: u64,
    },
    #[n(3)]
    Abandon {
        #[n(0)]
        id: SnapshotId,
        #[n(1)]
        why: String,
    },
    #[n(4)]
    Remove(#[n(0)] SnapshotId),
    /// Its host has deleted it.
    #[n(5)]
    Discarded(#[n(0)] SnapshotId),
    #[n(6)]
    Schedule {
        #[n(0)]
        name: Name,
        #[n(1)]
        every: Option<Duration>,
        #[n(2)]
        keep: u32,
    },
}

impl SnapshotRow {
    pub fn is_whole(&self) -> bool {
        matches!(self.stage, SnapshotStage::Kept | SnapshotStage::Found)
    }

    /// Whether it is one of those that its volume keeps.
    pub fn counts(&self) -> bool {
        self.stage == SnapshotStage::Kept && !self.for_export
    }

    pub(super) fn parties(&self) -> impl Iterator<Item = NodeId> + use<> {
        [self.host].into_iter().chain(if let SnapshotStage::Taking { from, .. } = self.stage {
            Some(from)
        } else {
            None
        })
    }

    pub fn assignment(&self, id: &SnapshotId) -> Option<VolumeAssignment> {
        let part = match &self.stage {
            SnapshotStage::Taking { from, source, .. } => {
                Part::Store(id.clone(), source.feed(*from, id.slot())?)
            }
            SnapshotStage::Deleting => Part::Discard(id.clone()),
            SnapshotStage::Kept | SnapshotStage::Found => return None,
        };
        Some(VolumeAssignment { id: id.slot(), name: id.name.clone(), fence: self.fence, path: None, part })
    }

    /// The host that sends it, and what that is told.
    pub fn sender(&self, id: &SnapshotId) -> Option<(NodeId, VolumeAssignment)> {
        let SnapshotStage::Taking { volume, from, path, source } = &self.stage else { return None };
        let part = Part::Send { volume: *volume, to: self.host, snapshot: true };
        Some((
            *from,
            VolumeAssignment {
                id: id.slot().sender(),
                name: id.name.clone(),
                fence: source.fence,
                path: path.clone(),
                part,
            },
        ))
    }
}

impl Snapshots {
    pub(super) fn new() -> Self {
        Self { rows: Table::new(TableId::Snapshots), by_host: BTreeMap::new() }
    }

    pub(super) fn table(&mut self) -> &mut dyn Rows {
        &mut self.rows
    }

    pub(crate) fn index(&mut self, id: &SnapshotId) {
        for host in self.rows[id].parties() {
            self.by_host.entry(host).or_default().insert(id.clone());
        }
    }

    /// Oldest first.
    pub fn named<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = (&'a SnapshotId, &'a SnapshotRow)> {
        let first = SnapshotId { name: name.clone(), number: 0, lineage: VolumeId(0) };
        self.rows.range(first..).take_while(move |(id, _)| id.name == *name)
    }

    /// Those that the volume keeps, oldest first.
    pub fn kept<'a>(
        &'a self,
        name: &'a Name,
        lineage: VolumeId,
    ) -> impl Iterator<Item = (&'a SnapshotId, &'a SnapshotRow)> {
        self.named(name).filter(move |(id, row)| id.lineage == lineage && row.counts())
    }

    /// The one that is being taken.
    pub(super) fn taking<'a>(&'a self, name: &'a Name) -> Option<&'a SnapshotId> {
        self.named(name).find(|(_, row)| matches!(row.stage, SnapshotStage::Taking { .. })).map(|(id, _)| id)
    }

    /// Those that the host has, or sends.
    pub(crate) fn involving(&self, host: NodeId) -> impl Iterator<Item = (&SnapshotId, &SnapshotRow)> {
        self.by_host.get(&host).into_iter().flatten().map(|id| (id, &self.rows[id]))
    }

    pub(super) fn count_on(&self, host: NodeId) -> usize {
        self.by_host.get(&host).map_or(0, BTreeSet::len)
    }

    pub(super) fn assignments(&self, host: NodeId) -> impl Iterator<Item = VolumeAssignment> {
        self.involving(host).flat_map(move |(id, row)| {
            let sending = row.sender(id).filter(|(from, _)| *from == host).map(|(_, assignment)| assignment);
            row.assignment(id).filter(|_| row.host == host).into_iter().chain(sending)
        })
    }

    pub(super) fn put(&mut self, step: &mut Step, id: &SnapshotId, row: Option<SnapshotRow>) {
        for host in self.rows.remove(id).iter().flat_map(SnapshotRow::parties) {
            if self.by_host.get_mut(&host).is_some_and(|ids| ids.remove(id) && ids.is_empty()) {
                self.by_host.remove(&host);
            }
            step.changes.push(Change::Volumes(host));
        }
        if let Some(row) = row {
            step.changes.extend(row.parties().map(Change::Volumes));
            self.rows.insert(id.clone(), row);
            self.index(id);
        }
        step.changes.push(Change::Volume(id.name.clone()));
    }

    fn edit(&mut self, step: &mut Step, id: &SnapshotId, edit: impl FnOnce(&mut SnapshotRow)) {
        let mut row = self.rows[id].clone();
        edit(&mut row);
        self.put(step, id, Some(row));
    }

    fn select(&self, name: &Name, wanted: impl Fn(&SnapshotId, &SnapshotRow) -> bool) -> Vec<SnapshotId> {
        self.named(name).filter(|(id, row)| wanted(id, row)).map(|(id, _)| id.clone()).collect()
    }

    pub(super) fn begin(
        &mut self,
        step: &mut Step,
        id: &SnapshotId,
        volume: &VolumeRow,
        host: NodeId,
        for_export: bool,
    ) {
        let path = volume.path().map(str::to_owned);
        let stage =
            SnapshotStage::Taking { volume: volume.id, from: volume.home, path, source: Source::new(1) };
        let taken = Taken { time_ms: step.time_ms, bytes: 0 };
        let expires = for_export.then(|| expiry(step));
        self.put(step, id, Some(SnapshotRow { host, fence: 0, stage, taken, sent: 0, expires, for_export }));
    }

    /// It is being taken.
    pub(super) fn route(&mut self, step: &mut Step, id: &SnapshotId, addrs: Vec<Addr>) {
        self.edit(step, id, |row| {
            row.fence += 1;
            if let SnapshotStage::Taking { source, .. } = &mut row.stage {
                source.addrs = Some(addrs);
            }
        });
    }

    pub(super) fn finish(&mut self, step: &mut Step, id: &SnapshotId, bytes: u64, sent: u64) {
        let taken = Taken { time_ms: step.time_ms, bytes };
        self.edit(step, id, |row| {
            row.stage = SnapshotStage::Kept;
            row.taken = taken;
            row.sent = sent;
        });
    }

    pub(super) fn found(&mut self, step: &mut Step, id: &SnapshotId, host: NodeId, taken: Taken) {
        let row = SnapshotRow {
            host,
            fence: 0,
            stage: SnapshotStage::Found,
            taken,
            sent: 0,
            expires: None,
            for_export: false,
        };
        self.put(step, id, Some(row));
    }

    pub(super) fn delete(&mut self, step: &mut Step, id: &SnapshotId) {
        if self.rows[id].stage != SnapshotStage::Deleting {
            self.edit(step, id, |row| {
                row.stage = SnapshotStage::Deleting;
                row.fence += 1;
            });
        }
    }

    /// Deletes all but the newest `keep`.
    pub(super) fn thin_out(&mut self, step: &mut Step, name: &Name, lineage: VolumeId, keep: u32) {
        let mut ids = self.select(name, |id, row| id.lineage == lineage && row.counts());
        ids.truncate(ids.len().saturating_sub(keep as usize));
        for id in ids {
            self.delete(step, &id);
        }
    }

    /// All of this name. Says whether there were any.
    pub(super) fn remove(
        &mut self,
        step: &mut Step,
        name: &Name,
        at_once: impl Fn(&SnapshotId) -> bool,
    ) -> bool {
        let ids = self.select(name, |_, _| true);
        let at = expiry(step);
        for id in &ids {
            match at_once(id) {
                true => self.delete(step, id),
                false => self.edit(step, id, |row| _ = row.expires.get_or_insert(at)),
            }
        }
        !ids.is_empty()
    }

    /// A volume of this lineage is in use again.
    pub(super) fn revive(&mut self, step: &mut Step, name: &Name, lineage: VolumeId) {
        for id in
            self.select(name, |id, row| id.lineage == lineage && row.expires.is_some() && !row.for_export)
        {
            self.edit(step, &id, |row| row.expires = None);
        }
    }

    pub(super) fn expired(&self, uptime: Duration) -> Vec<SnapshotId> {
        self.rows
            .iter()
            .filter(|(_, row)| row.expires.is_some_and(|at| at <= uptime))
            .map(|(id, _)| id.clone())
            .collect()
    }

    /// The ledger may be out of date. What was changing is dropped, and is found again if its host has it.
    pub(super) fn doubt_all(&mut self, step: &mut Step) {
        let changing = self.rows.iter().filter(|(_, row)| !row.is_whole() || row.expires.is_some());
        for id in changing.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.put(step, &id, None);
        }
    }
}

impl Deref for Snapshots {
    type Target = BTreeMap<SnapshotId, SnapshotRow>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}
