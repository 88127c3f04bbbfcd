//! A node's own host, and its Seeds. There may be thousands of those, so a turn looks only at the ones that it concerns.

use std::collections::{BTreeMap, BTreeSet};

use super::state::Host;
use crate::base::{Error, Instant, NodeId, Timers};
use crate::io::Io;
use crate::model::Version;

pub(crate) struct Hosts {
    me: NodeId,
    own: Option<Box<Host>>,
    seeds: BTreeMap<NodeId, Box<Host>>,
    /// The Seeds that have been handed out since their last flush.
    touched: BTreeSet<NodeId>,
    timers: Timers<NodeId>,
    awaiting_disk: BTreeSet<NodeId>,
    /// The first Seed that has said why the node must stop.
    failed: Option<NodeId>,
    /// What every Seed has been shown of the disk and of the controllers.
    disk_was_failing: bool,
    membership: Version,
}

impl Hosts {
    pub fn new(me: NodeId) -> Self {
        Self {
            me,
            own: None,
            seeds: BTreeMap::new(),
            touched: BTreeSet::new(),
            timers: Timers::default(),
            awaiting_disk: BTreeSet::new(),
            failed: None,
            disk_was_failing: false,
            membership: Version::default(),
        }
    }

    pub fn add(&mut self, id: NodeId, host: Host) {
        if id == self.me {
            self.own = Some(Box::new(host));
        } else {
            self.seeds.insert(id, Box::new(host));
            self.touched.insert(id);
        }
    }

    pub fn own(&self) -> Option<&Host> {
        self.own.as_deref()
    }

    pub fn own_mut(&mut self) -> Option<&mut Host> {
        self.own.as_deref_mut()
    }

    pub fn get_mut(&mut self, id: NodeId) -> Option<&mut Host> {
        if id == self.me {
            return self.own_mut();
        }
        let seed = self.seeds.get_mut(&id)?;
        self.touched.insert(id);
        Some(seed)
    }

    pub fn all(&self) -> impl Iterator<Item = &Host> {
        self.own.iter().chain(self.seeds.values()).map(Box::as_ref)
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Host> {
        self.touched.extend(self.seeds.keys());
        self.own.iter_mut().chain(self.seeds.values_mut()).map(Box::as_mut)
    }

    pub fn on_stored(&mut self, io: &mut Io) {
        let is_failing = io.journal.is_failing() || io.journal.is_stalled();
        if std::mem::replace(&mut self.disk_was_failing, is_failing) || is_failing {
            self.awaiting_disk.extend(self.seeds.keys());
        }
        for id in [self.me].into_iter().chain(std::mem::take(&mut self.awaiting_disk)) {
            if let Some(host) = self.get_mut(id) {
                host.on_stored(io);
            }
        }
    }

    pub fn flush(&mut self, io: &mut Io) {
        if let Some(own) = &mut self.own {
            own.flush(io);
        }
        if std::mem::replace(&mut self.membership, io.membership.version()) != self.membership {
            self.touched.extend(self.seeds.keys());
        }
        self.touched.extend(std::iter::from_fn(|| self.timers.pop(io.now)));
        while let Some(id) = self.touched.pop_first() {
            let seed = self.seeds.get_mut(&id).expect("only Seeds are touched");
            seed.flush(io);
            if let Some(at) = seed.deadline(io.now) {
                self.timers.set(id, at);
            }
            self.awaiting_disk.extend(seed.awaits_disk(io).then_some(id));
            self.failed = self.failed.or(seed.failure().map(|_| id));
        }
    }

    pub fn failure(&self) -> Option<&Error> {
        self.own().and_then(Host::failure).or_else(|| self.seeds[&self.failed?].failure())
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        self.own().and_then(|own| own.deadline(now)).into_iter().chain(self.timers.next()).min()
    }
}
