//! What an instance or a claim needs on disk before it starts, and the cache of packages that this fills.

use std::collections::{BTreeMap, BTreeSet};

use super::Host;
use super::instance::{Instance, State};
use crate::base::Digest;
use crate::io::Io;
use crate::limits;
use crate::model::{Assignment, AttemptPhase, Exit, Fence, JobResult, Retry, RuntimeKind};
use crate::port::{Cached, RuntimeCommand, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Supplies {
    Unasked,
    Asked,
    There,
}

/// The packages on disk, whole or in part. The one that was needed longest ago gives way.
#[derive(Default)]
pub(super) struct Cache {
    /// Each with when it was last needed, and whether it is known to be whole.
    packages: BTreeMap<Cached, (u64, bool)>,
    clock: u64,
}

impl Cache {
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
}

fn package(assignment: &Assignment) -> Option<Cached> {
    assignment.template.package.as_deref().map(Cached::from)
}

impl Instance {
    /// A process finds even a small input in a file.
    pub fn lacks_supplies(&self) -> bool {
        let needs = |one: &Assignment| {
            one.blobs().next().is_some()
                || (one.attempt.is_some() && one.template.runtime == RuntimeKind::Process)
        };
        self.supplies != Supplies::There && self.assignment().is_some_and(needs)
    }
}

impl Host {
    fn packages_in_use(&self) -> BTreeSet<Cached> {
        self.instances.values().filter_map(|instance| package(instance.assignment()?)).collect()
    }

    pub(super) fn supply(&mut self, io: &mut Io, fence: Fence) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        let assignment = instance.assignment().expect("it lacks supplies").clone();
        (instance.supplies, instance.has_files) = (Supplies::Asked, true);
        if assignment.blobs().next().is_some() {
            instance.begin_lap(io.now, AttemptPhase::Download);
        }
        if let Some(package) = package(&assignment) {
            self.cache.clock += 1;
            self.cache.packages.entry(package).or_default().0 = self.cache.clock;
            self.trim_cache(io);
        }
        // Any controller will do. Each host starts with another, and with one that it is connected to.
        let mut controllers = self.controllers(io);
        let turn = usize::from(self.id.as_bytes()[0]) % controllers.len().max(1);
        controllers.rotate_left(turn);
        controllers.sort_by_key(|node| (*node != io.me, !io.can_reach(*node)));
        let addr = |node| io.allegiance.membership()?.seats.get(&node)?.addr.clone();
        let sources = controllers.into_iter().map(|node| Source {
            node,
            addrs: addr(node).into_iter().collect(),
            fence: Some(fence),
        });
        let command = RuntimeCommand::Supply { assignment, sources: sources.collect() };
        self.command(io, command);
    }

    pub(super) fn trim_cache(&mut self, io: &mut Io) {
        let mut total =
            self.cache.packages.keys().fold(0u64, |sum, package| sum.saturating_add(package.bytes));
        if total <= self.facts.code.cache {
            return;
        }
        let in_use = self.packages_in_use();
        let mut idle: Vec<_> = self
            .cache
            .packages
            .iter()
            .filter(|(package, _)| !in_use.contains(package))
            .map(|(package, (used, _))| (*used, *package))
            .collect();
        idle.sort_unstable();
        for (_, package) in idle {
            if total > self.facts.code.cache {
                total = total.saturating_sub(package.bytes);
                self.cache.packages.remove(&package);
                self.command(io, RuntimeCommand::Evict(package));
            }
        }
    }

    pub(super) fn on_supplied(&mut self, io: &mut Io, fence: Fence, result: Result<(), String>) {
        let waits = |instance: &&mut Box<Instance>| {
            instance.supplies == Supplies::Asked && matches!(instance.state, State::Idle { .. })
        };
        let Some(instance) = self.instances.get_mut(&fence).filter(waits) else { return };
        let Some(package) = instance.assignment().map(package) else { return };
        instance.end_lap(io.now);
        instance.supplies = if result.is_ok() { Supplies::There } else { Supplies::Unasked };
        match result.map_err(|why| Exit::failed(&why)) {
            Ok(()) => package
                .and_then(|package| self.cache.packages.get_mut(&package))
                .into_iter()
                .for_each(|(_, whole)| *whole = true),
            Err(exit) if instance.stored.job => {
                self.end_claim(io, fence, exit, JobResult { retry: Retry::Passing, ..JobResult::default() })
            }
            Err(exit) => self.ended_run(io, fence, exit),
        }
        self.advance(io, fence);
    }
}
