use std::collections::BTreeMap;

/// A map that allocates nothing while it has one entry, where a `BTreeMap` would make room for eleven.
/// Most workloads have one replica.
#[derive(Clone, Debug)]
pub(crate) struct Few<K, V> {
    /// Only while `many` is empty.
    one: Option<(K, V)>,
    many: BTreeMap<K, V>,
}

impl<K, V> Default for Few<K, V> {
    fn default() -> Self {
        Self::NONE
    }
}

impl<K, V> Few<K, V> {
    pub const NONE: Self = Self { one: None, many: BTreeMap::new() };
}

impl<K: Ord, V> Few<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.one.as_ref().map_or_else(|| self.many.get(key), |(own, value)| (own == key).then_some(value))
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        if self.many.is_empty() && self.one.as_ref().is_none_or(|(own, _)| *own == key) {
            return self.one.replace((key, value)).map(|(_, old)| old);
        }
        self.many.extend(self.one.take());
        self.many.insert(key, value)
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.one.take_if(|(own, _)| own == key).map(|(_, value)| value).or_else(|| self.many.remove(key))
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&K, &V)> {
        self.one.iter().map(|(key, value)| (key, value)).chain(&self.many)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.iter().map(|(key, _)| key)
    }

    pub fn len(&self) -> usize {
        self.many.len() + usize::from(self.one.is_some())
    }
}
