//! The ledger's rows in memory, and their way to the store and into snapshots.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::{Bound, Deref};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::journal::Journal;
use crate::base::Error;
use crate::base::codec::Kind;
use crate::format::{TableId, numbered};
use crate::model::Row;

/// Rows in memory that remember which of them the store has yet to see.
pub struct Table<K, V> {
    id: TableId,
    rows: BTreeMap<K, V>,
    changed: BTreeSet<K>,
    /// One for each open snapshot that has yet to read to the end of this table.
    cursors: BTreeMap<u64, Cursor<K>>,
}

struct Cursor<K> {
    after: Option<K>,
    /// The rows ahead that have changed, as they were when the snapshot was opened.
    originals: BTreeMap<K, Option<Vec<u8>>>,
}

/// A table of exactly one row.
pub struct Single<V> {
    id: TableId,
    row: V,
    changed: bool,
    /// The row as it was when each snapshot was opened, until that has read it.
    originals: BTreeMap<u64, Vec<u8>>,
}

/// What can be done to a table without knowing its types.
pub(crate) trait Rows {
    fn id(&self) -> TableId;
    /// Takes a row that the store holds, or is about to.
    fn load(&mut self, key: &[u8], value: &[u8]) -> Result<(), Error>;
    fn flush(&mut self, journal: &mut Journal);
    fn unflushed(&self) -> usize;
    fn open(&mut self, snapshot: u64);
    fn close(&mut self, snapshot: u64);
    /// Adds the snapshot's next rows until the page is full. Says whether it reached the end.
    fn read(&mut self, snapshot: u64, page: &mut RowPage) -> bool;
}

impl<K: Ord + Clone, V: numbered::Value> Table<K, V> {
    pub(crate) fn new(id: TableId) -> Self {
        Self { id, rows: BTreeMap::new(), changed: BTreeSet::new(), cursors: BTreeMap::new() }
    }

    pub(crate) fn insert(&mut self, key: K, value: V) -> Option<V> {
        self.about_to_change(&key);
        self.rows.insert(key, value)
    }

    pub(crate) fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let owned = self.rows.get_key_value(key)?.0.clone();
        self.about_to_change(&owned);
        self.rows.remove(key)
    }

    pub(crate) fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.rows.contains_key(key).then(|| self.about_to_change(key))?;
        self.rows.get_mut(key)
    }

    /// For a change that the store need not see, such as sharing memory.
    pub(crate) fn get_mut_unrecorded(&mut self, key: &K) -> Option<&mut V> {
        self.rows.get_mut(key)
    }

    fn about_to_change(&mut self, key: &K) {
        self.changed.insert(key.clone());
        for cursor in self.cursors.values_mut().filter(|cursor| cursor.after.as_ref() < Some(key)) {
            let original = || self.rows.get(key).map(|row| numbered::encode(Kind::Row, row));
            cursor.originals.entry(key.clone()).or_insert_with(original);
        }
    }
}

impl<K: Ord + Clone + Serialize + DeserializeOwned, V: numbered::Value> Rows for Table<K, V> {
    fn id(&self) -> TableId {
        self.id
    }

    fn load(&mut self, key: &[u8], value: &[u8]) -> Result<(), Error> {
        self.rows.insert(self.id.decode_key(key)?, self.id.decode_row(value)?);
        Ok(())
    }

    fn flush(&mut self, journal: &mut Journal) {
        for key in std::mem::take(&mut self.changed) {
            journal.write(self.id, &key, self.rows.get(&key));
        }
    }

    fn unflushed(&self) -> usize {
        self.changed.len()
    }

    fn open(&mut self, snapshot: u64) {
        self.cursors.insert(snapshot, Cursor { after: None, originals: BTreeMap::new() });
    }

    fn close(&mut self, snapshot: u64) {
        self.cursors.remove(&snapshot);
    }

    fn read(&mut self, snapshot: u64, page: &mut RowPage) -> bool {
        let Some(Cursor { after, originals }) = self.cursors.get_mut(&snapshot) else { return true };
        let start = after.clone().map_or(Bound::Unbounded, Bound::Excluded);
        let mut live = self.rows.range((start, Bound::Unbounded)).peekable();
        while let Some(key) = live.peek().map(|row| row.0).into_iter().chain(originals.keys().next()).min() {
            if page.is_full() {
                return false;
            }
            let key = key.clone();
            let now = live.next_if(|row| *row.0 == key).map(|row| row.1);
            let value = originals.remove(&key).unwrap_or_else(|| Some(numbered::encode(Kind::Row, now?)));
            page.add(value.map(|value| Row { key: self.id.key(&key), value }));
            *after = Some(key);
        }
        self.close(snapshot);
        true
    }
}

/// Only the rows, so that two ledgers with the same content print alike.
impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for Table<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rows.fmt(f)
    }
}

impl<V: fmt::Debug> fmt::Debug for Single<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.row.fmt(f)
    }
}

impl<K, V> Deref for Table<K, V> {
    type Target = BTreeMap<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

impl<V> Single<V> {
    pub(crate) fn new(id: TableId, row: V) -> Self {
        Self { id, row, changed: false, originals: BTreeMap::new() }
    }

    pub(crate) fn edit(&mut self) -> &mut V {
        self.changed = true;
        &mut self.row
    }
}

impl<V: numbered::Value> Rows for Single<V> {
    fn id(&self) -> TableId {
        self.id
    }

    fn load(&mut self, _: &[u8], value: &[u8]) -> Result<(), Error> {
        self.row = self.id.decode_row(value)?;
        Ok(())
    }

    fn flush(&mut self, journal: &mut Journal) {
        if std::mem::take(&mut self.changed) {
            journal.write(self.id, &(), Some(&self.row));
        }
    }

    fn unflushed(&self) -> usize {
        self.changed.into()
    }

    fn open(&mut self, snapshot: u64) {
        self.originals.insert(snapshot, numbered::encode(Kind::Row, &self.row));
    }

    fn close(&mut self, snapshot: u64) {
        self.originals.remove(&snapshot);
    }

    fn read(&mut self, snapshot: u64, page: &mut RowPage) -> bool {
        if !page.is_full()
            && let Some(value) = self.originals.remove(&snapshot)
        {
            page.add(Some(Row { key: self.id.key(&()), value }));
        }
        !self.originals.contains_key(&snapshot)
    }
}

impl<V> Deref for Single<V> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.row
    }
}

/// What a row costs a page beside its bytes, so that rows which are skipped fill it too.
const ROW_COST: usize = 24;

#[derive(Debug)]
pub(crate) struct RowPage {
    pub rows: Vec<Row>,
    pub last: bool,
    room: usize,
}

impl RowPage {
    pub(crate) fn new(bytes: usize) -> Self {
        Self { rows: Vec::new(), last: false, room: bytes }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.room == 0
    }

    pub(crate) fn add(&mut self, row: Option<Row>) {
        let bytes = row.as_ref().map_or(0, |row| row.key.len() + row.value.len());
        self.room = self.room.saturating_sub(ROW_COST + bytes);
        self.rows.extend(row);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Entropy;

    #[test]
    fn a_snapshot_shows_the_rows_as_they_were_however_they_change_between_its_pages() {
        for seed in 0..200 {
            let mut dice = Entropy::new(&[seed; 32]);
            let mut table = Table::<u64, u64>::new(TableId::Audit);
            let mut open = BTreeMap::<u64, (BTreeMap<u64, u64>, Vec<(u64, u64)>)>::new();
            let mut finished = 0;
            for step in 0..2000 {
                let key = dice.u64() % 40;
                let snapshot = dice.u64() % 3;
                match dice.u64() % 5 {
                    0 | 1 => drop(table.insert(key, step)),
                    2 => drop(table.remove(&key)),
                    3 => table.get_mut(&key).into_iter().for_each(|value| *value = step),
                    _ => {
                        let (wanted, got) = open.entry(snapshot).or_insert_with(|| {
                            table.open(snapshot);
                            (table.clone(), Vec::new())
                        });
                        let mut page = RowPage::new(100);
                        let done = table.read(snapshot, &mut page);
                        assert!(page.rows.len() <= 4);
                        got.extend(page.rows.iter().map(|row| {
                            (
                                TableId::Audit.decode_key::<u64>(&row.key).unwrap(),
                                TableId::Audit.decode_row::<u64>(&row.value).unwrap(),
                            )
                        }));
                        if done {
                            assert_eq!(*got, Vec::from_iter(wanted.clone()), "seed {seed}");
                            open.remove(&snapshot);
                            finished += 1;
                        }
                    }
                }
            }
            assert!(finished > 10 && table.cursors.len() == open.len());
        }
    }
}
