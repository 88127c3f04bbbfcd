//! An application's own say in placement.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::ask::Ask;
use super::host::Host;
use crate::api::{Capacity, FactInfo};
use crate::base::{NodeId, clip};
use crate::limits;
use crate::model::Tier;

pub type Hook<T> = Option<Arc<dyn Fn(&Candidate<'_>) -> T + Send + Sync>>;

#[derive(Clone, Default)]
pub struct Hooks {
    pub filter: Hook<bool>,
    pub score: Hook<i64>,
    pub gate: Hook<Result<(), String>>,
}

/// A workload, and a host that one of its replicas could be placed on.
pub struct Candidate<'a> {
    ask: &'a Ask<'a>,
    host: &'a Host,
}

impl Hooks {
    pub(super) fn filter(&self, ask: &Ask, host: &Host) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter(&Candidate { ask, host }))
    }

    pub(super) fn score(&self, ask: &Ask, host: &Host) -> i64 {
        self.score.as_ref().map_or(0, |score| score(&Candidate { ask, host }))
    }

    pub(super) fn gate(&self, ask: &Ask, host: &Host) -> Result<(), String> {
        let verdict = self.gate.as_ref().map_or(Ok(()), |gate| gate(&Candidate { ask, host }));
        verdict.map_err(|why| clip(&why, limits::TEXT_BYTES))
    }
}

impl Candidate<'_> {
    /// The workload's name.
    pub fn workload(&self) -> &str {
        self.ask.workload
    }

    /// The workload's priority.
    pub fn priority(&self) -> i32 {
        self.ask.priority
    }

    /// The environment variables that the workload sets.
    pub fn env(&self) -> &BTreeMap<String, String> {
        &self.ask.template.env
    }

    /// What one replica reserves, beside GPUs.
    pub fn asked(&self) -> Capacity {
        (&self.ask.template.resources).into()
    }

    /// How many devices one replica takes, whole or in part.
    pub fn asked_gpus(&self) -> u32 {
        self.ask.template.gpu.as_ref().map_or(0, |gpu| gpu.count)
    }

    /// The host's key.
    pub fn node(&self) -> NodeId {
        self.host.id
    }

    /// The host's name.
    pub fn node_name(&self) -> &str {
        &self.host.listing.name
    }

    /// The host's tier.
    pub fn tier(&self) -> Tier {
        self.host.listing.tier
    }

    /// The text of one of the host's labels or built-in facts.
    pub fn label(&self, key: &str) -> Option<Cow<'_, str>> {
        self.host.listing.profile().fact(key).map(|fact| fact.value.text())
    }

    /// The same, with its type and its origin.
    pub fn fact(&self, key: &str) -> Option<FactInfo> {
        self.host.listing.profile().fact(key).map(Into::into)
    }

    /// What is not reserved on the host.
    pub fn free(&self) -> Capacity {
        (&self.host.usage.free(&self.host.listing.facts.capacity)).into()
    }

    /// How many instances the host has.
    pub fn instances(&self) -> u32 {
        self.host.usage.instances
    }
}

impl fmt::Debug for Hooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hooks").finish_non_exhaustive()
    }
}

impl fmt::Debug for Candidate<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Candidate")
            .field("workload", &self.workload())
            .field("node", &self.node_name())
            .finish()
    }
}
