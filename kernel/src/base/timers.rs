use std::collections::{BTreeMap, BTreeSet};

use super::Instant;

/// At most one deadline for each key, soonest first.
#[derive(Debug)]
pub(crate) struct Timers<K> {
    queue: BTreeSet<(Instant, K)>,
    due: BTreeMap<K, Instant>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { queue: BTreeSet::new(), due: BTreeMap::new() }
    }
}

impl<K: Ord + Clone> Timers<K> {
    pub fn set(&mut self, key: K, at: Instant) {
        if let Some(old) = self.due.insert(key.clone(), at) {
            self.queue.remove(&(old, key.clone()));
        }
        self.queue.insert((at, key));
    }

    /// Like `set`, but never postpones.
    pub fn set_by(&mut self, key: K, at: Instant) {
        if self.due.get(&key).is_none_or(|&old| at < old) {
            self.set(key, at);
        }
    }

    pub fn cancel(&mut self, key: &K) {
        if let Some(old) = self.due.remove(key) {
            self.queue.remove(&(old, key.clone()));
        }
    }

    pub fn contains(&self, key: &K) -> bool {
        self.due.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.due.keys()
    }

    pub fn next(&self) -> Option<Instant> {
        self.queue.first().map(|(at, _)| *at)
    }

    pub fn pop(&mut self, now: Instant) -> Option<K> {
        if self.next()? > now {
            return None;
        }
        let (_, key) = self.queue.pop_first()?;
        self.due.remove(&key);
        Some(key)
    }
}
