//! The tables of state, and the commands that change them.

use std::collections::BTreeMap;
use std::ops::Bound;

use minicbor::{Decode, Encode};

use super::owner::{Owner, Owners};
use crate::api::{Reply, StateInfo};
use crate::base::{Encrypted, Error, ErrorCode, Hint, Name, NodeId};
use crate::cluster::{Detail, Step, Vault};
use crate::features::workloads::Goal;
use crate::format::TableId;
use crate::io::{Rows, Table};
use crate::limits;
use crate::model::{Bytes, EntryName, EntryPath, Full, KeyWrite, Spec, StateBatch, Written};

/// Entries after which one removal takes no further key.
const REMOVED_AT_ONCE: usize = 4096;

/// A workload, one of its replicas, and a key in that.
pub(super) type KeyPath = (Name, u32, Bytes);

#[derive(Debug)]
pub struct StateStore {
    /// Of the workloads that have any state.
    totals: Table<Name, Totals>,
    writers: Table<(Name, u32), LastBatch>,
    keys: Table<KeyPath, KeyRow>,
    entries: Table<EntryPath, Encrypted>,
    /// The sum of the totals.
    bytes: u64,
    /// The last entry that a rotation has moved. It only says where to look first, and so is not stored.
    rotated_to: Hint<Option<EntryPath>>,
}

#[derive(Clone, Copy, Debug, Default, Encode, Decode)]
struct Totals {
    #[n(0)]
    keys: u64,
    #[n(1)]
    bytes: u64,
    #[n(2)]
    shards: Option<u32>,
}

#[derive(Debug, Encode, Decode)]
struct LastBatch {
    #[n(0)]
    tag: u64,
    #[n(1)]
    refused: Vec<(u32, Full)>,
}

/// A key that has any entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Encode, Decode)]
struct KeyRow {
    /// The weight of its values and reminders.
    #[n(0)]
    own: usize,
    /// The weight of the replies that it keeps.
    #[n(1)]
    replies: usize,
    #[n(2)]
    wake_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum StateCommand {
    #[n(0)]
    Write {
        #[n(0)]
        machine: NodeId,
        #[n(1)]
        batches: Vec<StateBatch<Encrypted>>,
    },
    #[n(1)]
    Remove(#[n(0)] Name),
}

impl StateStore {
    pub(crate) fn new() -> Self {
        Self {
            totals: Table::new(TableId::StateTotals),
            writers: Table::new(TableId::StateWriters),
            keys: Table::new(TableId::StateKeys),
            entries: Table::new(TableId::StateEntries),
            bytes: 0,
            rotated_to: Hint(None),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 4] {
        [&mut self.totals, &mut self.writers, &mut self.keys, &mut self.entries]
    }

    /// The workload's totals have been loaded.
    pub(crate) fn index(&mut self, workload: Name) {
        self.bytes += self.totals[&workload].bytes;
    }

    pub(crate) fn run(
        &mut self,
        step: &mut Step,
        owners: Owners,
        vault: &Vault,
        command: StateCommand,
    ) -> Result<Reply, Error> {
        match command {
            StateCommand::Write { machine, batches } => {
                let changes = batches.iter().flat_map(|batch| &batch.writes).flat_map(|write| &write.changes);
                changes
                    .filter_map(|(_, value)| value.as_ref())
                    .try_for_each(|value| vault.check_generation(value))?;
                let write = |batch: StateBatch<_>| match owners.of(machine, batch.fence) {
                    Some(owner) => self.write_batch(&owner, batch),
                    None => Written::Stale,
                };
                Ok(Reply::Written(batches.into_iter().map(write).collect()))
            }
            StateCommand::Remove(workload) => self.remove(step, owners, &workload).map(Reply::Known),
        }
    }

    fn write_batch(&mut self, owner: &Owner, batch: StateBatch<Encrypted>) -> Written {
        let writer = (owner.workload.clone(), owner.replica);
        match self.writers.get(&writer) {
            Some(last) if last.tag == batch.tag => return Written::Applied(last.refused.clone()),
            last if last.map_or(0, |last| last.tag) != batch.after => return Written::Overtaken,
            _ => {}
        }
        let refused: Vec<_> = (0..)
            .zip(batch.writes)
            .filter_map(|(position, write)| Some((position, self.write_key(owner, write).err()?)))
            .collect();
        self.writers.insert(writer, LastBatch { tag: batch.tag, refused: refused.clone() });
        Written::Applied(refused)
    }

    fn write_key(&mut self, owner: &Owner, write: KeyWrite<Encrypted>) -> Result<(), Full> {
        let path = (owner.workload.clone(), owner.replica, write.key);
        let changes =
            Vec::from_iter(write.changes.into_iter().map(|(name, value)| (entry_path(&path, name), value)));
        let old = self.keys.get(&path).copied().unwrap_or_default();
        let mut new = KeyRow { wake_ms: write.wake_ms, ..old };
        for (entry, value) in &changes {
            let weight = |value: Option<&Encrypted>| {
                value.map_or(0, |value| entry.name.weight(&entry.key, value.plain_len()))
            };
            let sum = if matches!(entry.name, EntryName::Call(_)) { &mut new.replies } else { &mut new.own };
            *sum = *sum + weight(value.as_ref()) - weight(self.entries.get(entry));
        }
        if new.own.max(new.replies) > limits::STATE_KEY_BYTES {
            return Err(Full::Key);
        } else if new.bytes() > old.bytes() && self.bytes + new.bytes() - old.bytes() > limits::STATE_BYTES {
            return Err(Full::Cluster);
        }
        for (entry, value) in changes {
            match value {
                Some(value) => self.entries.insert(entry, value),
                None => self.entries.remove(&entry),
            };
        }
        if new != old {
            self.replace_key(path, old, new, owner.shards);
        }
        Ok(())
    }

    fn replace_key(&mut self, path: KeyPath, old: KeyRow, new: KeyRow, shards: Option<u32>) {
        let mut totals = self.totals.get(&path.0).copied().unwrap_or(Totals { shards, ..Totals::default() });
        totals.keys = totals.keys + u64::from(new.bytes() > 0) - u64::from(old.bytes() > 0);
        totals.bytes = totals.bytes + new.bytes() - old.bytes();
        self.bytes = self.bytes + new.bytes() - old.bytes();
        match totals.keys {
            0 => self.totals.remove(&path.0),
            _ => self.totals.insert(path.0.clone(), totals),
        };
        match new.bytes() {
            0 => self.keys.remove(&path),
            _ => self.keys.insert(path, new),
        };
    }

    /// Whole keys go, so that none is left in part if the caller gives up. Says whether all is gone.
    fn remove(&mut self, step: &mut Step, owners: Owners, workload: &Name) -> Result<bool, Error> {
        let is_wanted = owners.workloads.get(workload).is_some_and(|row| row.goal == Goal::Running);
        if is_wanted || owners.instances.of(workload).any(|(_, row)| !row.is_ended()) {
            return Err(ErrorCode::Conflict.with(format!(
                "`{workload}` still runs; stop or unload it, and wait for its instances to end"
            )));
        }
        if !self.totals.contains_key(workload) && !owners.workloads.contains_key(workload) {
            return Err(ErrorCode::NotFound.with(format!("`{workload}` has no state")));
        }
        let mut removed = 0;
        while let Some((path, row)) = self
            .keys
            .range((workload.clone(), 0, Bytes::default())..)
            .next()
            .filter(|(path, _)| path.0 == *workload)
        {
            if removed >= REMOVED_AT_ONCE {
                return Ok(false);
            }
            let (path, row) = (path.clone(), *row);
            for entry in Vec::from_iter(self.entries_of(&path).map(|(entry, _)| entry.clone())) {
                self.entries.remove(&entry);
                removed += 1;
            }
            self.replace_key(path, row, KeyRow::default(), None);
        }
        let writers = self.writers.range((workload.clone(), 0)..=(workload.clone(), u32::MAX));
        for writer in Vec::from_iter(writers.map(|(writer, _)| writer.clone())) {
            self.writers.remove(&writer);
        }
        step.record("remove-state", workload, Detail::Nothing);
        Ok(true)
    }

    /// A key is stored under its shard, so with another number of those it would not be found.
    pub(crate) fn check_shards(&self, spec: &Spec) -> Result<(), Error> {
        let Some(totals) = self.totals.get(&spec.name).filter(|totals| totals.shards != spec.template.shards)
        else {
            return Ok(());
        };
        let name = &spec.name;
        let stored = totals.shards.map_or("is a task's".into(), |shards| format!("is in {shards} shards"));
        Err(ErrorCode::Conflict.with(format!("the state of `{name}` {stored}; keep to that, use another name, or unload it and delete that state with `moorline state rm {name}`")))
    }

    pub(super) fn tag(&self, owner: &Owner) -> u64 {
        self.writers.get(&(owner.workload.clone(), owner.replica)).map_or(0, |last| last.tag)
    }

    pub fn entries(&self) -> &BTreeMap<EntryPath, Encrypted> {
        &self.entries
    }

    pub(super) fn entries_of(&self, path: &KeyPath) -> impl Iterator<Item = (&EntryPath, &Encrypted)> {
        self.entries.range(
            entry_path(path, EntryName::Value(String::new()))
                ..=entry_path(path, EntryName::Call([u8::MAX; 16])),
        )
    }

    /// The replica's keys from this one on, each with when it is to be woken.
    pub(super) fn wakes(&self, from: KeyPath) -> impl Iterator<Item = (&Bytes, Option<u64>)> {
        let end = (from.0.clone(), from.1 + 1, Bytes::default());
        self.keys.range(from..end).map(|((_, _, key), row)| (key, row.wake_ms))
    }

    pub(super) fn infos(&self) -> Vec<StateInfo> {
        let info = |(workload, totals): (&Name, &Totals)| StateInfo {
            workload: workload.to_string(),
            shards: totals.shards,
            keys: totals.keys,
            bytes: totals.bytes,
        };
        self.totals.iter().map(info).collect()
    }

    /// Every entry, beginning with those that a rotation has yet to pass.
    pub(crate) fn in_order_of_rotation(&self) -> impl Iterator<Item = (&EntryPath, &Encrypted)> {
        let ahead = self
            .entries
            .range((self.rotated_to.0.as_ref().map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        ahead.chain(self.rotated_to.0.iter().flat_map(|last| self.entries.range(..=last)))
    }

    pub(crate) fn value_to_rotate(&mut self, path: &EntryPath) -> Option<&mut Encrypted> {
        self.rotated_to.0 = Some(path.clone());
        self.entries.get_mut(path)
    }
}

impl KeyRow {
    fn bytes(self) -> u64 {
        (self.own + self.replies) as u64
    }
}

pub(super) fn entry_path((workload, replica, key): &KeyPath, name: EntryName) -> EntryPath {
    EntryPath { workload: workload.clone(), replica: *replica, key: key.clone(), name }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{DataKey, Entropy};

    #[test]
    fn a_full_cluster_refuses_only_the_writes_that_grow_it() {
        let workload = Name::lossy("web");
        let owner = Owner { workload: &workload, replica: 0, shards: None };
        let write = |bytes: usize| {
            let value = DataKey::new([1; 32]).encrypt("", &vec![0; bytes], &mut Entropy::new(&[2; 32]));
            let changes = vec![(EntryName::Value("a".into()), Some(value))];
            KeyWrite { key: Bytes::default(), changes, wake_ms: None }
        };
        let mut store = StateStore::new();
        store.bytes = limits::STATE_BYTES - (limits::STATE_ENTRY_COST + "a".len() + 100) as u64;
        let verdicts = [101, 100, 101, 100, 40, 100].map(|bytes| store.write_key(&owner, write(bytes)).err());
        assert_eq!(verdicts, [Some(Full::Cluster), None, Some(Full::Cluster), None, None, None]);
        assert_eq!(store.bytes, limits::STATE_BYTES);
    }
}
