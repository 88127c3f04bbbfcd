//! The hosts that have lately refused a copy of a volume, so that the leader does not ask them again at once.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{Instant, Name, NodeId};

const REST: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Refusers(BTreeMap<(Name, NodeId), Instant>);

impl Refusers {
    pub(super) fn note(&mut self, now: Instant, name: &Name, host: NodeId) {
        self.0.retain(|_, at| now < *at + REST);
        self.0.insert((name.clone(), host), now);
    }

    pub(super) fn forget(&mut self, name: &Name) {
        self.0.retain(|(other, _), _| other != name);
    }

    pub fn has(&self, now: Instant, name: &Name, host: NodeId) -> bool {
        self.0.get(&(name.clone(), host)).is_some_and(|at| now < *at + REST)
    }

    /// Whether a move of the volume between these hosts would most likely be refused again.
    pub fn bars(&self, now: Instant, name: &Name, from: NodeId, to: NodeId) -> bool {
        self.has(now, name, from) || self.has(now, name, to)
    }
}
