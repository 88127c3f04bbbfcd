//! Where each volume is, with its snapshots and the copies that are no longer its own.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::time::Duration;

use minicbor::{Decode, Encode};

use super::loose::{Fate, LooseCopies, LooseCopy};
use super::moves::{self, MoveStep};
use super::rows::{Schedule, Source, Stage, VolumeRow};
use super::snapshots::{SnapshotCommand, SnapshotStage, Snapshots};
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::cluster::{Change, Detail, Doubt, LONGEST_TICK, Nodes, Quarantine, Step, VolumeStep};
use crate::format::TableId;
use crate::io::{Rows, Single, Table};
use crate::model::{Fence, Holdings, Part, SnapshotId, Tier, VolumeAssignment, VolumeId};

#[derive(Debug)]
pub struct Volumes {
    rows: Table<Name, VolumeRow>,
    counts: Single<Counts>,
    loose: LooseCopies,
    snapshots: Snapshots,
    by_host: BTreeMap<NodeId, BTreeSet<Name>>,
    /// Those that ask for regular snapshots, by interval.
    scheduled: BTreeSet<(Duration, Name)>,
    /// Those with a former writer.
    replaced: BTreeSet<Name>,
}

#[derive(Debug, Default, Encode, Decode)]
struct Counts {
    #[n(0)]
    made: u64,
    #[n(1)]
    last_snapshot: Option<u64>,
}

impl Volumes {
    pub(crate) fn new() -> Self {
        Self {
            rows: Table::new(TableId::Volumes),
            counts: Single::new(TableId::VolumeCounts, Counts::default()),
            loose: LooseCopies::new(),
            snapshots: Snapshots::new(),
            by_host: BTreeMap::new(),
            scheduled: BTreeSet::new(),
            replaced: BTreeSet::new(),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 4] {
        [&mut self.rows, &mut self.counts, self.snapshots.table(), self.loose.table()]
    }

    /// Builds what follows from a row of one of its tables that has just been loaded.
    pub(crate) fn index(&mut self, table: TableId, key: &[u8]) -> Result<(), Error> {
        match table {
            TableId::Snapshots => self.snapshots.index(&table.decode_key(key)?),
            TableId::LooseCopies => self.loose.index(table.decode_key(key)?),
            _ => self.index_volume(&table.decode_key(key)?),
        }
        Ok(())
    }

    fn index_volume(&mut self, name: &Name) {
        let row = &self.rows[name];
        for host in row.parties() {
            self.by_host.entry(host).or_default().insert(name.clone());
        }
        self.scheduled.extend(row.schedule().every.map(|every| (every, name.clone())));
        self.replaced.extend(row.former_writer.map(|_| name.clone()));
    }

    pub fn loose(&self) -> &LooseCopies {
        &self.loose
    }

    pub fn snapshots(&self) -> &Snapshots {
        &self.snapshots
    }

    pub(super) fn scheduled(&self) -> impl Iterator<Item = &Name> {
        self.scheduled.iter().map(|(_, name)| name)
    }

    pub(super) fn replaced(&self) -> &BTreeSet<Name> {
        &self.replaced
    }

    /// All that the host is to do about volumes.
    pub(crate) fn assignments(&self, host: NodeId) -> Vec<VolumeAssignment> {
        let own = self.on(host).filter(|(_, row)| row.hosts().any(|one| one == host));
        let senders =
            self.on(host).filter_map(|(name, row)| row.sender(name)).filter(|(from, _)| *from == host);
        own.map(|(name, row)| row.assignment(name, host))
            .chain(senders.map(|(_, assignment)| assignment))
            .chain(self.snapshots.assignments(host))
            .chain(self.loose.assignments(host))
            .collect()
    }

    /// Whether the ledger has anything to do with volumes on the host.
    pub(crate) fn involves(&self, host: NodeId) -> bool {
        self.count_on(host) + self.snapshots.count_on(host) > 0 || self.loose.on(host).next().is_some()
    }

    /// How often the ledger has to be told the time, if anything here waits for that.
    pub(crate) fn tick_period(&self) -> Option<Duration> {
        let shortest = self.scheduled.first().map(|(every, _)| (*every / 10).min(LONGEST_TICK));
        shortest.or((!self.loose.is_empty() || !self.snapshots.is_empty()).then_some(LONGEST_TICK))
    }

    pub(crate) fn on_tick(&mut self, step: &mut Step, uptime: Duration) {
        self.loose.expire(step, uptime);
        for id in self.snapshots.expired(uptime) {
            if !self.is_being_restored(&id) {
                self.snapshots.delete(step, &id);
            }
        }
    }

    pub(super) fn is_being_restored(&self, id: &SnapshotId) -> bool {
        self.rows
            .get(&id.name)
            .is_some_and(|row| matches!(&row.stage, Stage::Restoring { snapshot, .. } if snapshot == id))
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
        let detail = VolumeStep::Created { on: nodes.name_of(home), adopted_from: path.clone() };
        let row =
            VolumeRow { adopted: path.map(|path| (home, path)), ..VolumeRow::new(self.new_id(step), home) };
        self.set_stage(step, nodes, name, row, Stage::Creating, detail);
    }

    fn new_id(&mut self, step: &Step) -> VolumeId {
        self.counts.edit().made += 1;
        let seed = (step.cluster.id, step.cluster.version, self.counts.made);
        let hash = blake3::hash(&postcard::to_stdvec(&seed).expect("numbers encode"));
        VolumeId(u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer")))
    }

    /// An instance that asks for this tier is to write to it.
    pub(crate) fn on_placed(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, tier: Tier) {
        let row = &self.rows[name];
        if row.tier != Some(tier) || row.former_writer.is_some() {
            let row = VolumeRow { tier: Some(tier), former_writer: None, ..row.clone() };
            self.put(step, nodes, name, Some(row));
        }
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
        let old = self.rows.remove(name);
        let mut hosts: BTreeSet<_> = old.iter().flat_map(VolumeRow::parties).collect();
        if let Some(every) = old.as_ref().and_then(|old| old.schedule().every) {
            self.scheduled.remove(&(every, name.clone()));
        }
        self.replaced.remove(name);
        let stays = old
            .zip(row.as_ref())
            .is_some_and(|(old, new)| new.is_writable() && (old.id, old.home) == (new.id, new.home));
        if let Some(id) = self.snapshots.taking(name).filter(|_| !stays).cloned() {
            self.snapshots.delete(step, &id);
        }
        for host in &hosts {
            if self.by_host.get_mut(host).is_some_and(|names| names.remove(name) && names.is_empty()) {
                self.by_host.remove(host);
            }
        }
        if let Some(row) = row.filter(|row| {
            row.stage != Stage::Deleting || !row.leftovers.is_empty() || !nodes.is_revoked(row.home)
        }) {
            hosts.extend(row.parties());
            for host in row.hosts() {
                self.loose.take(step, &(name.clone(), host, row.id));
            }
            self.rows.insert(name.clone(), row);
            self.index_volume(name);
        }
        step.changes.extend(hosts.into_iter().map(Change::Volumes));
        step.changes.push(Change::Volume(name.clone()));
    }

    /// Drops the row, and leaves every copy where it is.
    pub(crate) fn forget(&mut self, step: &mut Step, nodes: &Nodes, name: &Name) {
        self.put(step, nodes, name, None);
    }

    /// Drops the row. Each copy that may be the true one meets this fate, and the others are deleted.
    fn cut_loose(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, fate: Fate) -> Option<VolumeRow> {
        let row = self.rows.get(name)?.clone();
        self.put(step, nodes, name, None);
        let whole = !matches!(row.stage, Stage::Restoring { .. } | Stage::Importing | Stage::Deleting);
        let own = row.path().is_none().then_some((row.home, whole));
        let target = row
            .granted_target()
            .map(|host| (host, matches!(row.stage, Stage::Moving { grant: Some(_), .. })));
        let old = row.leftovers.keys().map(|host| (*host, false));
        for (host, whole) in old.chain(target).chain(own).filter(|(host, _)| !nodes.is_revoked(*host)) {
            let fate = if whole { fate } else { Fate::Deleting };
            let copy = LooseCopy { fate, whole, ..LooseCopy::unknown(step, &row) };
            self.loose.put(step, (name.clone(), host, row.id), copy);
        }
        Some(row)
    }

    /// Its files did not arrive.
    pub(crate) fn give_up(&mut self, step: &mut Step, nodes: &Nodes, name: &Name) {
        step.record("volume", name, Detail::Volume(self.rows[name].fence, VolumeStep::Deleting));
        self.cut_loose(step, nodes, name, Fate::Deleting);
    }

    /// A row for the copy that takes the place of the present one, if there is one. That is kept for a day.
    fn replace(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, new: VolumeRow) -> VolumeRow {
        let removed = Fate::of_removal(step, false);
        let Some(old) = self.cut_loose(step, nodes, name, removed) else { return new };
        let former_writer = new.former_writer.or(old.former_writer);
        VolumeRow {
            fence: old.fence.max(new.fence),
            tier: old.tier,
            schedule: old.schedule,
            former_writer,
            ..new
        }
    }

    /// Nothing uses it.
    pub(crate) fn remove(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        name: &Name,
        copy: Option<VolumeId>,
        now: bool,
    ) -> Result<(), Error> {
        let fence = self.rows.get(name).map_or(0, |row| row.fence);
        // Whoever deletes a volume may not know of earlier ones with its name, so those have their day.
        let lineage = self.rows.get(name).filter(|_| copy.is_none()).map(VolumeRow::lineage);
        let mut any = self.loose.remove(step, name, copy, now && lineage.is_none());
        if copy.is_none() {
            let fate = Fate::of_removal(step, now);
            any |= self.cut_loose(step, nodes, name, fate).is_some();
            any |= self.snapshots.remove(step, name, |id| now && lineage.is_none_or(|own| own == id.lineage));
        }
        if !any {
            let what = copy.map_or_else(|| "volume".into(), |id| format!("unused copy {id} of the volume"));
            return Err(ErrorCode::NotFound.with(format!("there is no {what} `{name}`")));
        }
        step.record(
            "volume",
            name,
            Detail::Volume(fence, if now { VolumeStep::Deleting } else { VolumeStep::Removed }),
        );
        Ok(())
    }

    /// The loose copy is whole, and the volume has no writer.
    pub(crate) fn take_on(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        name: &Name,
        node: NodeId,
        id: VolumeId,
    ) {
        let copy = self.loose.take(step, &(name.clone(), node, id)).expect("it was checked");
        let row = VolumeRow {
            unchecked: true,
            fence: copy.fence,
            restored_lineage: Some(copy.lineage),
            tier: copy.tier,
            schedule: copy.schedule,
            ..VolumeRow::new(id, node)
        };
        let row = self.replace(step, nodes, name, row);
        self.snapshots.revive(step, name, copy.lineage);
        self.set_stage(step, nodes, name, row, Stage::Ready, VolumeStep::Reclaimed(nodes.name_of(node)));
        self.loose.remove(step, name, Some(id), false);
    }

    pub(crate) fn import(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, home: NodeId) {
        let row = VolumeRow::new(self.new_id(step), home);
        let row = self.replace(step, nodes, name, row);
        self.set_stage(step, nodes, name, row, Stage::Importing, VolumeStep::Importing(nodes.name_of(home)));
    }

    /// The snapshot is whole, and the `writer` has been told to stop.
    pub(crate) fn restore(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        snapshot: SnapshotId,
        home: NodeId,
        writer: Option<Fence>,
    ) {
        let name = &snapshot.name.clone();
        let row = VolumeRow {
            restored_lineage: Some(snapshot.lineage),
            former_writer: writer,
            ..VolumeRow::new(self.new_id(step), home)
        };
        let row = self.replace(step, nodes, name, row);
        self.snapshots.revive(step, name, snapshot.lineage);
        let detail = VolumeStep::Restoring { snapshot: snapshot.number, on: nodes.name_of(home) };
        let stage = Stage::Restoring {
            from: self.snapshots[&snapshot].host,
            snapshot,
            source: Source::new(row.next_fence(step)),
        };
        self.set_stage(step, nodes, name, row, stage, detail);
    }

    /// Returns the volumes that this puts in doubt, if they have yet to be found since a recovery.
    pub(crate) fn take_stock(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        node: NodeId,
        found: Holdings,
        gone: Holdings,
    ) -> Vec<(Name, Doubt)> {
        let mut doubts = Vec::new();
        for (name, id) in gone.copies.into_keys() {
            if self.rows.get(&name).is_some_and(|row| row.id == id && row.is_sought_on(node)) {
                doubts.push((name.clone(), Doubt::Missing(nodes.name_of(node))));
            }
            self.loose.take(step, &(name, node, id));
        }
        for id in gone.snapshots.keys() {
            if self.snapshots.get(id).is_some_and(|row| row.host == node && row.is_whole()) {
                self.snapshots.put(step, id, None);
            }
        }

        for ((name, id), whole) in found.copies {
            if self.knows_copy(&name, node, id) {
                continue;
            }
            let row = self.rows.get(&name);
            let fence = row.map_or(0, |row| row.fence).max(step.cluster.epoch_fence().get()) + 1;
            let lineage = row.filter(|row| row.id == id).map_or(id, VolumeRow::lineage);
            doubts.extend(row.filter(|_| whole).map(|_| (name.clone(), Doubt::Rival(nodes.name_of(node)))));
            let fate = if whole { Fate::Unknown } else { Fate::of_removal(step, false) };
            step.record("volume", &name, Detail::Volume(fence, VolumeStep::Found(nodes.name_of(node))));
            self.loose.put(
                step,
                (name, node, id),
                LooseCopy { fate, fence, lineage, whole, tier: None, schedule: None },
            );
        }
        for (id, taken) in found.snapshots {
            if !self.snapshots.contains_key(&id) {
                self.snapshots.found(step, &id, node, taken);
            }
        }
        doubts
    }

    pub(super) fn knows_copy(&self, name: &Name, node: NodeId, id: VolumeId) -> bool {
        self.rows.get(name).is_some_and(|row| row.id == id && row.hosts().any(|host| host == node))
            || self.loose.contains_key(&(name.clone(), node, id))
    }

    /// The host will do nothing more.
    pub(crate) fn forget_host(&mut self, step: &mut Step, host: NodeId) {
        self.loose.forget_host(step, host);
        for (id, held) in
            self.snapshots.involving(host).map(|(id, row)| (id.clone(), row.host == host)).collect::<Vec<_>>()
        {
            match held {
                true => self.snapshots.put(step, &id, None),
                false => self.snapshots.delete(step, &id),
            }
        }
    }

    /// The ledger may be out of date, so nothing that it has set aside is deleted.
    pub(crate) fn doubt_removals(&mut self, step: &mut Step) {
        self.loose.doubt_all(step);
        self.snapshots.doubt_all(step);
    }

    /// A `Take` has been checked. Returns the number of the snapshot that it begins.
    pub(crate) fn run_snapshot(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        command: SnapshotCommand,
    ) -> Result<Option<u64>, Error> {
        let is_taking = |id: &SnapshotId| self.snapshots.taking(&id.name) == Some(id);
        match command {
            SnapshotCommand::Take { name, on, for_export } => {
                let number = self.counts.last_snapshot.unwrap_or(0).max(step.cluster.epoch_fence().get()) + 1;
                self.counts.edit().last_snapshot = Some(number);
                let row = &self.rows[&name];
                self.snapshots.begin(
                    step,
                    &SnapshotId { name: name.clone(), number, lineage: row.lineage() },
                    row,
                    on,
                    for_export,
                );
                let began = Some(step.cluster.uptime()).filter(|_| !for_export);
                self.edit_schedule(step, nodes, &name, |schedule| schedule.began = began.or(schedule.began));
                return Ok(Some(number));
            }
            SnapshotCommand::Route(id, addrs) if is_taking(&id) => self.snapshots.route(step, &id, addrs),
            SnapshotCommand::Stored { id, bytes, sent } if is_taking(&id) => {
                self.snapshots.finish(step, &id, bytes, sent);
                let detail = VolumeStep::SnapshotTaken {
                    number: id.number,
                    on: nodes.name_of(self.snapshots[&id].host),
                };
                step.record("volume", &id.name, Detail::Volume(self.rows[&id.name].fence, detail));
                self.edit_schedule(step, nodes, &id.name, |schedule| schedule.problem = None);
                self.snapshots.thin_out(step, &id.name, id.lineage, self.rows[&id.name].schedule().keep);
            }
            SnapshotCommand::Abandon { id, why } if is_taking(&id) => {
                self.snapshots.delete(step, &id);
                self.edit_schedule(step, nodes, &id.name, |schedule| schedule.problem = Some(why));
            }
            SnapshotCommand::Remove(id) if self.is_being_restored(&id) => {
                return Err(
                    ErrorCode::Conflict.with(format!("`{}` is being restored from that snapshot", id.name))
                );
            }
            SnapshotCommand::Remove(id) if self.snapshots.contains_key(&id) => {
                self.snapshots.delete(step, &id);
                step.record("volume", &id.name, Detail::Volume(0, VolumeStep::SnapshotRemoved(id.number)));
            }
            SnapshotCommand::Discarded(id)
                if self.snapshots.get(&id).is_some_and(|row| row.stage == SnapshotStage::Deleting) =>
            {
                self.snapshots.put(step, &id, None);
            }
            SnapshotCommand::Schedule { name, every, keep } => {
                step.record(
                    "volume",
                    &name,
                    Detail::Volume(self.find(&name)?.fence, VolumeStep::Scheduled { every, keep }),
                );
                self.edit_schedule(step, nodes, &name, |schedule| {
                    schedule.every = every;
                    schedule.keep = keep;
                });
            }
            SnapshotCommand::Route(..)
            | SnapshotCommand::Stored { .. }
            | SnapshotCommand::Abandon { .. }
            | SnapshotCommand::Remove(_)
            | SnapshotCommand::Discarded(_) => {}
        }
        Ok(None)
    }

    fn edit_schedule(
        &mut self,
        step: &mut Step,
        nodes: &Nodes,
        name: &Name,
        edit: impl FnOnce(&mut Schedule),
    ) {
        let mut row = self.rows[name].clone();
        edit(row.schedule.get_or_insert_default());
        self.put(step, nodes, name, Some(row));
    }

    /// Nothing uses it. This is how release 1 removed a volume.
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
            Part::Create | Part::Restore(_) | Part::Import => {
                self.set_stage(step, nodes, name, row, Stage::Ready, VolumeStep::Ready)
            }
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

    /// Says whether the step counted.
    pub(crate) fn advance(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, what: MoveStep) -> bool {
        let Some(mut row) = self.rows.get(name).cloned() else { return false };
        let forgets_refusal = matches!(what, MoveStep::Begin { .. }) && row.refusal.take().is_some();
        match moves::advance(step, nodes, &mut row, what) {
            Some((stage, detail)) => self.set_stage(step, nodes, name, row, stage, detail),
            None if forgets_refusal => self.put(step, nodes, name, Some(row)),
            None => return false,
        }
        true
    }

    /// The row, if it is still at that fence.
    pub(crate) fn at(&self, name: &Name, fence: u64) -> Option<&VolumeRow> {
        self.rows.get(name).filter(|row| row.fence == fence)
    }

    /// Other copies are removed only if the chosen host has reported a whole one. Otherwise they stay, as unknown.
    pub(crate) fn reclaim(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, node: NodeId) {
        let old = self.rows[name].clone();
        let is_there = self.loose.get(&(name.clone(), node, old.id)).is_some_and(|copy| copy.whole);
        let mut row = VolumeRow { home: node, unchecked: true, ..old.clone() };
        row.leftovers.remove(&node);
        self.set_stage(step, nodes, name, row, Stage::Ready, VolumeStep::Reclaimed(nodes.name_of(node)));
        if old.home != node && old.path().is_none() && !nodes.is_revoked(old.home) {
            self.loose.put(step, (name.clone(), old.home, old.id), LooseCopy::unknown(step, &old));
        }
        if is_there {
            self.loose.remove(step, name, Some(old.id), false);
        }
    }

    /// The host will never delete its old copy.
    pub(crate) fn write_off_copy(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, node: NodeId) {
        let mut row = self.rows[name].clone();
        row.leftovers.remove(&node);
        self.put(step, nodes, name, Some(row));
    }

    /// Every copy stays where it is, since any of them may be the last.
    pub(crate) fn quarantine(&mut self, step: &mut Step, nodes: &Nodes, name: &Name, doubt: Doubt) {
        let row = VolumeRow { leftovers: BTreeMap::new(), mirrored: None, ..self.rows[name].clone() };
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
        let mut row = VolumeRow { unchecked: true, ..self.rows[name].clone() };
        let copy = LooseCopy::unknown(step, &row);
        let old: Vec<_> =
            std::mem::take(&mut row.leftovers).into_keys().map(|host| (name.clone(), host, row.id)).collect();
        self.put(step, nodes, name, Some(row));
        for key in old {
            self.loose.put(step, key, copy.clone());
        }
    }
}

impl Deref for Volumes {
    type Target = BTreeMap<Name, VolumeRow>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}
