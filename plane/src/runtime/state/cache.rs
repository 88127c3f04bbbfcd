//! All that one actor's key holds, in memory, with what the call in hand has changed.

use moorline_kernel::base::{Error, ErrorCode, units};
use moorline_kernel::limits;
use moorline_kernel::model::{Bytes, EntryName, Full};

/// What one call, or one set of changes, may write and delete.
const CHANGED_BYTES: usize = 1 << 20;

type Entry = (EntryName, Bytes);

#[derive(Default)]
pub(crate) struct Cache {
    key: Bytes,
    /// By name. A map's smallest node would take more room than most actors.
    entries: Vec<Entry>,
    /// In order.
    changed: Vec<EntryName>,
    /// A call is in hand.
    is_open: bool,
}

impl Cache {
    pub fn new(key: Bytes, entries: Vec<Entry>) -> Self {
        Self { key, entries, changed: Vec::new(), is_open: false }
    }

    pub fn open(&mut self) {
        self.is_open = true;
    }

    /// Ends the call, and returns what it has changed.
    pub fn close(&mut self) -> Vec<(EntryName, Option<Bytes>)> {
        self.is_open = false;
        self.entries.shrink_to(self.entries.len() + self.entries.len() / 4);
        let changed = std::mem::take(&mut self.changed).into_iter();
        changed.map(|name| (self.get(&name).cloned(), name)).map(|(value, name)| (name, value)).collect()
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn check_open(&self) -> Result<(), Error> {
        self.is_open.then_some(()).ok_or_else(|| {
            ErrorCode::Conflict.with("an actor has its state only while it handles a call or a reminder")
        })
    }

    fn position(&self, name: &EntryName) -> Result<usize, usize> {
        self.entries.binary_search_by(|(other, _)| other.cmp(name))
    }

    pub fn get(&self, name: &EntryName) -> Option<&Bytes> {
        self.position(name).ok().map(|at| &self.entries[at].1)
    }

    /// Its values and reminders, and the replies that it keeps.
    pub fn entries(&self) -> (&[Entry], &[Entry]) {
        self.entries.split_at(self.entries.partition_point(|(name, _)| !matches!(name, EntryName::Call(_))))
    }

    pub fn weight(&self, entries: &[Entry]) -> usize {
        entries.iter().map(|(name, value)| name.weight(&self.key, value.len())).sum()
    }

    /// The actor's own changes, each to another name: all of them, or none.
    pub fn apply(&mut self, changes: Vec<(EntryName, Option<Bytes>)>) -> Result<(), Error> {
        self.check_open()?;
        let weight = |name: &EntryName, value: Option<&Bytes>| {
            value.map_or(0, |value| name.weight(&self.key, value.len()))
        };
        let mut total = self.weight(self.entries().0);
        for (name, value) in &changes {
            name.check(value.as_deref().map_or(0, <[u8]>::len))?;
            total = total + weight(name, value.as_ref()) - weight(name, self.get(name));
        }
        if total > limits::STATE_KEY_BYTES {
            return Err(Full::Key.into());
        }
        check_changed(
            self.changed
                .iter()
                .chain(changes.iter().map(|(name, _)| name))
                .map(|name| name.weight(&self.key, 0))
                .sum(),
        )?;
        for (name, value) in changes {
            self.set(name, value);
        }
        Ok(())
    }

    pub fn set(&mut self, name: EntryName, value: Option<Bytes>) {
        match (self.position(&name), value) {
            (Ok(at), Some(value)) => self.entries[at].1 = value,
            (Err(at), Some(value)) => self.entries.insert(at, (name.clone(), value)),
            (Ok(at), None) => drop(self.entries.remove(at)),
            (Err(_), None) => return,
        }
        if let Err(at) = self.changed.binary_search(&name) {
            self.changed.insert(at, name);
        }
    }
}

pub(super) fn check_changed(weight: usize) -> Result<(), Error> {
    let too_much = || {
        ErrorCode::Limit
            .with(format!("at most {} of state can change at once", units::size(CHANGED_BYTES as u64)))
    };
    (weight <= CHANGED_BYTES).then_some(()).ok_or_else(too_much)
}
