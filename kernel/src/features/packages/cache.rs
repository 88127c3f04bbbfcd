//! A host's cache of unpacked packages. A layer of an image counts as one.

use std::collections::{BTreeMap, BTreeSet};

use minicbor::{Decode, Encode};

use crate::base::{Digest, Error, NodeId};
use crate::format::TableId;
use crate::io::{Journal, read_rows};
use crate::limits;
use crate::port::{Cached, Records};

/// The packages on disk, whole or in part. The one that was needed longest ago gives way.
pub(crate) struct PackageCache {
    host: NodeId,
    /// Each with when it was last needed, and whether it is known to be whole.
    packages: BTreeMap<Cached, (u64, bool)>,
    clock: u64,
    purge: Purge,
}

/// A host knows its packages only by id, which tells neither their files nor their signers. So at each revocation it
/// deletes all that the leader does not still want it to run.
#[derive(Default, Encode, Decode)]
struct Purge {
    /// How many revocations the cluster had.
    #[n(0)]
    revocations: u64,
    /// They stay listed once they are evicted, since a crash may come before their deletion.
    #[n(1)]
    doomed: BTreeSet<Digest>,
}

impl PackageCache {
    /// `found` is oldest first.
    pub fn load(host: NodeId, found: Vec<Cached>, records: &Records) -> Result<Self, Error> {
        let mut rows: BTreeMap<NodeId, Purge> =
            read_rows(records, TableId::HostPackages).collect::<Result<_, _>>()?;
        let mut purge = rows.remove(&host).unwrap_or_default();
        purge.doomed.retain(|id| found.iter().any(|package| package.id == *id));
        let clock = found.len() as u64;
        Ok(Self {
            host,
            clock,
            purge,
            packages: found.into_iter().zip((0..).map(|used| (used, true))).collect(),
        })
    }

    /// The cluster has had so many revocations, and still wants those that are `wanted` to run.
    pub fn on_revocations(
        &mut self,
        journal: &mut Journal,
        count: u64,
        wanted: impl FnOnce() -> BTreeSet<Cached>,
    ) {
        if std::mem::replace(&mut self.purge.revocations, count) != count {
            let wanted = wanted();
            self.purge.doomed = self
                .packages
                .keys()
                .filter(|package| !wanted.contains(package))
                .map(|package| package.id)
                .collect();
            journal.write(TableId::HostPackages, &self.host, Some(&self.purge));
        }
    }

    pub fn has_doomed(&self) -> bool {
        !self.purge.doomed.is_empty()
            && self.packages.keys().any(|package| self.purge.doomed.contains(&package.id))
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
        self.purge.doomed.remove(&package.id);
        self.packages.entry(package).or_default().0 = self.clock;
    }

    pub fn on_whole(&mut self, package: Cached) {
        if let Some((_, whole)) = self.packages.get_mut(&package) {
            *whole = true;
        }
    }

    /// Returns the packages to delete: the doomed, and more until the rest fit in `room`.
    pub fn trim(&mut self, room: u64, in_use: impl FnOnce() -> BTreeSet<Cached>) -> Vec<Cached> {
        let mut total = self.packages.keys().fold(0u64, |sum, package| sum.saturating_add(package.bytes));
        let mut evicted = Vec::new();
        if total <= room && !self.has_doomed() {
            return evicted;
        }
        let in_use = in_use();
        let idle = self.packages.iter().filter(|(package, _)| !in_use.contains(package));
        let spared = |package: &Cached| !self.purge.doomed.contains(&package.id);
        let mut idle: Vec<_> = idle.map(|(package, (used, _))| (spared(package), *used, *package)).collect();
        idle.sort_unstable();
        for (spared, _, package) in idle {
            if total > room || !spared {
                total = total.saturating_sub(package.bytes);
                self.packages.remove(&package);
                evicted.push(package);
            }
        }
        evicted
    }
}
