use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::Error;
use crate::base::codec::{self, Kind};
use crate::journal::{self, Journal, Space};
use crate::port::Records;

/// Rows in memory that remember which of them the store has yet to see.
#[derive(Debug)]
pub struct Table<K, V> {
    space: Space,
    rows: BTreeMap<K, V>,
    changed: BTreeSet<K>,
}

impl<K: Ord + Clone + Serialize + DeserializeOwned, V: Serialize + DeserializeOwned> Table<K, V> {
    pub(super) fn load(records: &Records, space: Space) -> Result<Self, Error> {
        let rows = journal::read(records, space).collect::<Result<_, _>>()?;
        Ok(Self { space, rows, changed: BTreeSet::new() })
    }

    pub(super) fn insert(&mut self, key: K, value: V) -> Option<V> {
        self.changed.insert(key.clone());
        self.rows.insert(key, value)
    }

    pub(super) fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let (key, value) = self.rows.remove_entry(key)?;
        self.changed.insert(key);
        Some(value)
    }

    pub(super) fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let row = self.rows.get_mut(key)?;
        self.changed.insert(key.clone());
        Some(row)
    }

    pub(super) fn export(&self, records: &mut Records) {
        records.extend(
            self.rows.iter().map(|(key, row)| (self.space.key(key), codec::encode(Kind::Record, row))),
        );
    }

    pub(super) fn flush(&mut self, journal: &mut Journal) {
        for key in std::mem::take(&mut self.changed) {
            journal.write(self.space, &key, self.rows.get(&key));
        }
    }
}

impl<K, V> Deref for Table<K, V> {
    type Target = BTreeMap<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}
