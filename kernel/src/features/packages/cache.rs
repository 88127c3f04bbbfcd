//! A host's cache of unpacked packages.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::Digest;
use crate::limits;
use crate::port::Cached;

/// The packages on disk, whole or in part. The one that was needed longest ago gives way.
#[derive(Default)]
pub(crate) struct PackageCache {
    /// Each with when it was last needed, and whether it is known to be whole.
    packages: BTreeMap<Cached, (u64, bool)>,
    clock: u64,
}

impl PackageCache {
    /// `found` is oldest first.
    pub fn new(found: Vec<Cached>) -> Self {
        Self {
            clock: found.len() as u64,
            packages: found.into_iter().zip((0..).map(|used| (used, true))).collect(),
        }
    }

    /// For the leader, which prefers a host that needs no download.
    pub fn report(&self) -> Vec<Digest> {
        let mut whole: Vec<_> = self
            .packages
            .iter()
            .filter(|(_, (_, whole))| *whole)
            .map(|(package, (used, _))| (*used, package.id))
            .collect();
        whole.sort_unstable();
        whole
            .iter()
            .rev()
            .take(limits::PACKAGE_ITEMS)
            .map(|(_, id)| *id)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    pub fn on_needed(&mut self, package: Cached) {
        self.clock += 1;
        self.packages.entry(package).or_default().0 = self.clock;
    }

    pub fn on_whole(&mut self, package: Cached) {
        if let Some((_, whole)) = self.packages.get_mut(&package) {
            *whole = true;
        }
    }

    /// Returns the packages to delete, so that the rest fit in `room`.
    pub fn trim(&mut self, room: u64, in_use: impl FnOnce() -> BTreeSet<Cached>) -> Vec<Cached> {
        let mut total = self.packages.keys().fold(0u64, |sum, package| sum.saturating_add(package.bytes));
        let mut evicted = Vec::new();
        if total <= room {
            return evicted;
        }
        let in_use = in_use();
        let idle = self.packages.iter().filter(|(package, _)| !in_use.contains(package));
        let mut idle: Vec<_> = idle.map(|(package, (used, _))| (*used, *package)).collect();
        idle.sort_unstable();
        for (_, package) in idle {
            if total > room {
                total = total.saturating_sub(package.bytes);
                self.packages.remove(&package);
                evicted.push(package);
            }
        }
        evicted
    }
}
