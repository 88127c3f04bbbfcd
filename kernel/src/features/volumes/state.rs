//! Where each volume is, and the steps of its move.
//!
//! ```text
//! Move      the writer is stopped, and the source holds the fence: it lists the files, and lets nothing write
//! Grant     one attempt, for the target's session and that list. A later grant voids it
//! Consume   the target's signed receipt makes it the home. Only now is the source told to delete its copy
//! ```
//!
//! Only the home of a `Ready` volume is ever told that it may write, and the source has durably given that up
//! before it lists anything. So there is at most one writable copy, wherever a crash falls.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use minicbor::{Decode, Encode};

use super::rows::{Grant, Stage, VolumeRow};
use crate::base::{Digest, Error, ErrorCode, Name, NodeId, Signed};
use crate::cluster::{Change, Detail, Doubt, Nodes, Quarantine, Step, VolumeStep};
use crate::format::TableId;
use crate::io::{Rows, Single, Table};
use crate::model::{Part, VolumeId, VolumeReceipt};

#[derive(Debug)]
pub struct Volumes {
    rows: Table<Name, VolumeRow>,
    counts: Single<Counts>,
    by_host: BTreeMap<NodeId, BTreeSet<Name>>,
}

#[derive(Debug, Default, Encode, Decode)]
struct Counts {
    #[n(0)]
    made: u64,
}

impl Volumes {
    pub(crate) fn new() -> Self {
        Self {
            rows: Table::new(TableId::Volumes),
            counts: Single::new(TableId::VolumeCounts, Counts::default()),
            by_host: BTreeMap::new(),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 2] {
        [&mut self.rows, &mut self.counts]
    }

    pub(crate) fn index(&mut self, name: &Name) {
        for host in self.rows[name].hosts() {
            self.by_host.entry(host).or_default().insert(name.clone());
        }
    }

    pub(crate) fn find(&self, name: &Name) -> Result<&VolumeRow, Error> {
        self.rows.get(name).ok_or_else(|| ErrorCode::NotFound.with(format!("there is no volume `{name}`")))
    }

    pub(crate) fn on(&self, node: NodeId) -> impl Iterator<Item = (&Name, &VolumeRow)> {
        self.by_host.get(&node).into_iter().flatten().map(|name| (name, &self.rows[name]))
    }

    /// The copies that the host has, or is about to.
    pub(super) fn count_on(&self, node: NodeId) -> usize {
        self.by_host.get(&node).map_or(0, BTreeSet::len)
    }

    pub(crate) fn create(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        name: &Name,
        home: NodeId,
        path: Option<String>,
    ) {
        self.counts.edit().made += 1;
        let seed = (step.cluster.id, step.cluster.version, self.counts.made);
        let hash = blake3::hash(&postcard::to_stdvec(&seed).expect("numbers encode"));
        let id = VolumeId(u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer")));
        let detail = VolumeStep::Created { on: nodes.name_of(home), adopted_from: path.clone() };
        let row = VolumeRow {
            id,
            home,
            adopted: path.map(|path| (home, path)),
            unchecked: false,
            fence: 0,
            stage: Stage::Creating,
            leftovers: BTreeMap::new(),
        };
        self.set_stage(step, nodes, name, row, Stage::Creating, detail);
    }

    /// Raises the fence.
    fn set_stage(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        name: &Name,
        mut row: VolumeRow,
        stage: Stage,
        detail: VolumeStep,
    ) {
        row.fence = row.next_fence(step);
        row.stage = stage;
        step.record("volume", name, Detail::Volume(row.fence, detail));
        self.put(step, nodes, name, Some(row));
    }

    fn put(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, row: Option<VolumeRow>) {
        let mut hosts: BTreeSet<_> = self.rows.remove(name).iter().flat_map(VolumeRow::hosts).collect();
        for host in &hosts {
            if self.by_host.get_mut(host).is_some_and(|names| names.remove(name) && names.is_empty()) {
                self.by_host.remove(host);
            }
        }
        if let Some(row) = row.filter(|row| {
            row.stage != Stage::Deleting || !row.leftovers.is_empty() || !nodes.is_revoked(row.home)
        }) {
            hosts.extend(row.hosts());
            self.rows.insert(name.clone(), row);
            self.index(name);
        }
        step.changes.extend(hosts.into_iter().map(Change::Volumes));
        step.changes.push(Change::Volume(name.clone()));
    }

    /// Drops the row, and leaves every copy where it is.
    pub(crate) fn forget(&mut self, step: &mut Step, nodes: &Nodes, name: &Name) {
        self.put(step, nodes, name, None);
    }

    /// Nothing uses it.
    pub(crate) fn delete(&mut self, step: &mut Step, nodes: &Nodes, name: &Name) -> Result<(), Error> {
        let mut row = self.find(name)?.clone();

        if row.stage != Stage::Deleting {
            row.leftovers.extend(row.granted_target().map(|target| (target, row.next_fence(step))));
            self.set_stage(step, nodes, name, row, Stage::Deleting, VolumeStep::Deleting);
        }
        Ok(())
    }

    pub(crate) fn on_done(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, node: NodeId, fence: u64) {
        let Some(mut row) = self.rows.get(name).cloned() else { return };
        let assignment = row.assignment(name, node);
        match assignment.part {
            _ if assignment.fence != fence => {}
            Part::Create => self.set_stage(step, nodes, name, row, Stage::Ready, VolumeStep::Ready),
            Part::Write if row.unchecked => {
                self.put(step, nodes, name, Some(VolumeRow { unchecked: false, ..row }))
            }
            Part::Delete if node != row.home => {
                row.leftovers.remove(&node);
                step.record("volume", name, Detail::CopyGone(nodes.name_of(node)));
                self.put(step, nodes, name, Some(row));
            }
            // The row is what tells the other hosts to delete theirs.
            Part::Delete if row.leftovers.is_empty() => {
                step.record("volume", name, Detail::Deleted);
                self.put(step, nodes, name, None);
            }
            _ => {}
        }
    }

    /// Its writer has been told to stop. A move to where it is calls off any other.
    pub(crate) fn begin_move(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, to: NodeId) {
        let mut row = self.rows[name].clone();
        if row.destination() == to {
            return;
        }
        let fence = row.next_fence(step);
        row.leftovers
            .extend(row.granted_target().filter(|old| !nodes.is_revoked(*old)).map(|old| (old, fence)));
        if to == row.home {
            return self.set_stage(step, nodes, name, row, Stage::Ready, VolumeStep::CalledOff);
        }

        let detail = VolumeStep::Moving { from: nodes.name_of(row.home), to: nodes.name_of(to) };
        self.set_stage(step, nodes, name, row, Stage::Moving { to, frozen: fence, grant: None }, detail);
    }

    /// It has no writer.
    pub(crate) fn grant(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        name: &Name,
        fence: u64,
        grant: Box<Grant>,
    ) {
        let Some(mut row) = self.rows.get(name).filter(|row| row.fence == fence).cloned() else { return };
        let header = grant.header;
        if let Stage::Moving { to, frozen, .. } = row.stage
            && (header.volume, header.revision) == (row.id, frozen)
        {
            row.leftovers.remove(&to);
            let detail =
                VolumeStep::Granted { to: nodes.name_of(to), entries: header.entries, bytes: header.bytes };
            self.set_stage(step, nodes, name, row, Stage::Moving { to, frozen, grant: Some(grant) }, detail);
        }
    }

    pub(crate) fn consume(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        name: &Name,
        signed: &Signed<VolumeReceipt>,
    ) -> Result<(), Error> {
        let mut row = self.find(name)?.clone();
        let void =
            || ErrorCode::Conflict.with(format!("the receipt for `{name}` is not for the grant that stands"));
        let Stage::Moving { to, grant: Some(grant), .. } = row.stage.clone() else { return Err(void()) };
        if signed.open(to, step.cluster.id) != Some(VolumeReceipt { header: grant.header, fence: row.fence })
        {
            return Err(void());
        }
        // An adopted directory was never Moorline's to delete.
        if row.adopted.take().is_none_or(|(node, _)| node != row.home) {
            row.leftovers.insert(row.home, row.next_fence(step));
        }
        row.home = to;
        let detail = VolumeStep::Arrived(nodes.name_of(to), Digest(grant.header.digest));
        self.set_stage(step, nodes, name, row, Stage::Ready, detail);
        Ok(())
    }

    pub(crate) fn reclaim(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, node: NodeId) {
        let mut row = VolumeRow { home: node, unchecked: true, ..self.rows[name].clone() };
        row.leftovers.remove(&node);
        self.set_stage(step, nodes, name, row, Stage::Ready, VolumeStep::Reclaimed(nodes.name_of(node)));
    }

    /// The host will never delete its old copy.
    pub(crate) fn write_off_copy(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, node: NodeId) {
        let mut row = self.rows[name].clone();
        row.leftovers.remove(&node);
        self.put(step, nodes, name, Some(row));
    }

    /// Every copy stays where it is, since any of them may be the last.
    pub(crate) fn quarantine(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, doubt: Doubt) {
        let row = VolumeRow { leftovers: BTreeMap::new(), ..self.rows[name].clone() };
        let why = Quarantine { doubt, was_moving_to: row.target().map(|to| nodes.name_of(to)) };
        self.set_stage(
            step,
            nodes,
            name,
            row,
            Stage::Quarantined(why.to_string()),
            VolumeStep::Quarantined(why),
        );
    }

    /// Its home has to say again that it has the copy, and no other copy is deleted.
    pub(crate) fn recheck(&mut self, step: &mut Step, nodes: &Nodes, name: &Name) {
        let row = VolumeRow { unchecked: true, leftovers: BTreeMap::new(), ..self.rows[name].clone() };
        self.put(step, nodes, name, Some(row));
    }
}

impl Deref for Volumes {
    type Target = BTreeMap<Name, VolumeRow>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}
