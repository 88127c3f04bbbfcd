use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Deref};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::snapshot::{Page, Row};
use crate::base::Error;
use crate::base::codec::{self, Kind};
use crate::journal::{Journal, Space};

/// Rows in memory that remember which of them the store has yet to see.
#[derive(Debug)]
pub struct Table<K, V> {
    space: Space,
    rows: BTreeMap<K, V>,
    changed: BTreeSet<K>,
    /// One for each open snapshot that has yet to read to the end of this table.
    cursors: BTreeMap<u64, Cursor<K>>,
}

#[derive(Debug)]
struct Cursor<K> {
    after: Option<K>,
    /// The rows ahead that have changed, as they were when the snapshot was opened.
    originals: BTreeMap<K, Option<Vec<u8>>>,
}

/// What can be done to a table without knowing its types.
pub(super) trait Rows {
    fn flush(&mut self, journal: &mut Journal);
    fn unflushed(&self) -> usize;
    fn open(&mut self, snapshot: u64);
    fn close(&mut self, snapshot: u64);
    /// Adds the snapshot's next rows until the page is full. Says whether it reached the end.
    fn read(&mut self, snapshot: u64, page: &mut Page) -> bool;
}

impl<K: Ord + Clone + DeserializeOwned, V: Serialize + DeserializeOwned> Table<K, V> {
    pub(super) fn new(space: Space) -> Self {
        Self { space, rows: BTreeMap::new(), changed: BTreeSet::new(), cursors: BTreeMap::new() }
    }

    /// Takes a row that the store holds, or is about to.
    pub(super) fn load(&mut self, key: &[u8], value: &[u8]) -> Result<(K, &mut V), Error> {
        let (key, value): (K, V) = self.space.decode(key, value)?;
        Ok((key.clone(), self.rows.entry(key).insert_entry(value).into_mut()))
    }

    pub(super) fn insert(&mut self, key: K, value: V) -> Option<V> {
        self.about_to_change(&key);
        self.rows.insert(key, value)
    }

    pub(super) fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let owned = self.rows.get_key_value(key)?.0.clone();
        self.about_to_change(&owned);
        self.rows.remove(key)
    }

    pub(super) fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.rows.contains_key(key).then(|| self.about_to_change(key))?;
        self.rows.get_mut(key)
    }

    fn about_to_change(&mut self, key: &K) {
        self.changed.insert(key.clone());
        for cursor in self.cursors.values_mut().filter(|cursor| cursor.after.as_ref() < Some(key)) {
            let original = || self.rows.get(key).map(|row| codec::encode(Kind::Record, row));
            cursor.originals.entry(key.clone()).or_insert_with(original);
        }
    }
}

impl<K: Ord + Clone + Serialize, V: Serialize> Rows for Table<K, V> {
    fn flush(&mut self, journal: &mut Journal) {
        for key in std::mem::take(&mut self.changed) {
            journal.write(self.space, &key, self.rows.get(&key));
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

    fn read(&mut self, snapshot: u64, page: &mut Page) -> bool {
        let Some(Cursor { after, originals }) = self.cursors.get_mut(&snapshot) else { return true };
        let start = after.clone().map_or(Bound::Unbounded, Bound::Excluded);
        let mut live = self.rows.range((start, Bound::Unbounded)).peekable();
        while let Some(key) = live.peek().map(|row| row.0).into_iter().chain(originals.keys().next()).min() {
            if page.is_full() {
                return false;
            }
            let key = key.clone();
            let now = live.next_if(|row| *row.0 == key).map(|row| row.1);
            let value = originals.remove(&key).unwrap_or_else(|| Some(codec::encode(Kind::Record, now?)));
            page.add(value.map(|value| Row { key: self.space.key(&key), value }));
            *after = Some(key);
        }
        self.close(snapshot);
        true
    }
}

impl<K, V> Deref for Table<K, V> {
    type Target = BTreeMap<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.rows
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
            let mut table = Table::<u64, u64>::new(Space::Audit);
            let mut open = BTreeMap::<u64, (BTreeMap<u64, u64>, Vec<(u64, u64)>)>::new();
            let mut finished = 0;
            for step in 0..2000 {
                let (key, snapshot) = (dice.u64() % 40, dice.u64() % 3);
                match dice.u64() % 5 {
                    0 | 1 => drop(table.insert(key, step)),
                    2 => drop(table.remove(&key)),
                    3 => table.get_mut(&key).into_iter().for_each(|value| *value = step),
                    _ => {
                        let (wanted, got) = open.entry(snapshot).or_insert_with(|| {
                            table.open(snapshot);
                            (table.clone(), Vec::new())
                        });
                        let mut page = Page::new(100);
                        let done = table.read(snapshot, &mut page);
                        assert!(page.rows.len() <= 4);
                        got.extend(
                            page.rows
                                .iter()
                                .map(|row| Space::Audit.decode::<u64, u64>(&row.key, &row.value).unwrap()),
                        );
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
