//! What the instances of one host share.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::archive::Archive;
use super::instance::Instance;
use crate::api::Departure;
use crate::base::{Identity, NodeId, Timers};
use crate::features::packages::PackageCache;
use crate::features::secrets::SecretRequests;
use crate::features::volumes::HostVolumes;
use crate::io::Io;
use crate::model::{Facts, Fence, Notices, Usage};
use crate::port::{Effect, RuntimeCommand, Source};

pub(super) struct Shared {
    pub id: NodeId,
    pub identity: Identity,
    pub facts: Facts,
    /// The controllers to fetch blobs from, until the node knows a membership.
    pub named: Vec<NodeId>,
    pub usage: Usage,
    pub archive: Archive,
    pub cache: PackageCache,
    pub secret_requests: SecretRequests,
    pub volumes: HostVolumes,
    /// What it has been told of other hosts' instances, once it has.
    pub told: Option<Arc<Notices>>,
    /// Instances that wait for the store.
    pub blocked: BTreeSet<Fence>,
    pub timers: Timers<Fence>,
    pub departure: Option<Departure>,
    pub restarts: u64,
    /// Something may have changed since the host last made its report.
    pub changed: bool,
}

impl Shared {
    pub fn command(&self, io: &mut Io, command: RuntimeCommand) {
        io.push(Effect::Runtime { host: self.id, command });
    }

    pub fn controllers(&self, io: &Io) -> Vec<NodeId> {
        io.membership
            .membership()
            .map_or_else(|| self.named.clone(), |membership| membership.members.keys().copied().collect())
    }

    /// Any controller will do. Each host starts with another, and with one that it is connected to.
    pub fn blob_sources(&self, io: &Io, fence: Fence) -> Vec<Source> {
        let mut controllers = self.controllers(io);
        let turn = usize::from(self.id.as_bytes()[0]) % controllers.len().max(1);
        controllers.rotate_left(turn);
        controllers.sort_by_key(|node| (*node != io.me, !io.can_reach(*node)));
        let addr = |node| io.membership.membership()?.members.get(&node)?.addr.clone();
        let source = |node| Source { node, addrs: addr(node).into_iter().collect(), fence: Some(fence) };
        controllers.into_iter().map(source).collect()
    }

    pub fn trim_cache<'a>(&mut self, io: &mut Io, instances: impl Iterator<Item = &'a Instance>) {
        let in_use = || instances.flat_map(|instance| instance.cached(&self.facts.arch)).collect();
        for evicted in self.cache.trim(self.facts.code.cache, in_use) {
            self.command(io, RuntimeCommand::Evict(evicted));
        }
    }

    /// Those that have a volume may be able to start, or may have to pause or to go on.
    pub fn wake_writers<'a>(&mut self, io: &Io, instances: impl Iterator<Item = &'a Instance>) {
        if self.volumes.is_empty() {
            return;
        }
        for instance in instances {
            if instance.assignment().is_some_and(|assignment| !assignment.template.volumes.is_empty()) {
                self.timers.set(instance.fence, io.now);
            }
        }
    }
}
