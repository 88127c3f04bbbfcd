//! When each of a shard's keys is to be woken, by the wall clock.

use std::collections::{BTreeMap, BTreeSet};

use moorline_kernel::model::Bytes;

#[derive(Default)]
pub(super) struct Wakes {
    by_key: BTreeMap<Bytes, u64>,
    by_time: BTreeSet<(u64, Bytes)>,
}

impl Wakes {
    pub fn get(&self, key: &Bytes) -> Option<u64> {
        self.by_key.get(key).copied()
    }

    pub fn set(&mut self, key: &Bytes, time_ms: Option<u64>) {
        if self.get(key) == time_ms {
            return;
        }
        if let Some(old) = self.by_key.remove(key) {
            self.by_time.remove(&(old, key.clone()));
        }
        if let Some(time_ms) = time_ms {
            self.by_key.insert(key.clone(), time_ms);
            self.by_time.insert((time_ms, key.clone()));
        }
    }

    pub fn next(&self) -> Option<u64> {
        self.by_time.first().map(|(time_ms, _)| *time_ms)
    }

    pub fn pop_due(&mut self, now_ms: u64) -> Option<Bytes> {
        let (_, key) = self.by_time.first().filter(|(time_ms, _)| *time_ms <= now_ms)?.clone();
        self.set(&key, None);
        Some(key)
    }
}
