//! What a workload says about where it may run.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Barred, Constraint, Profile, Template, Test, Tier};
use crate::base::{Name, NodeId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub min_tier: Tier,
    pub require: Vec<Constraint>,
    pub prefer: Vec<Constraint>,
    /// The name or the id of the only host that will do.
    pub host: Option<Name>,
    /// Workloads that must have a replica on the host.
    pub together_with: Vec<Name>,
    /// Workloads that must never share its host, whichever comes first.
    pub apart_from: Vec<Name>,
    /// A fact to spread over, before spreading over hosts.
    pub spread: Option<String>,
    /// The workloads of one group are spread as if they were one.
    pub spread_group: Option<Name>,
    pub strategy: Option<Strategy>,
}

/// How a workload chooses among the hosts that suit it equally.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Strategy {
    /// Where it leaves the least GPU capacity unusable, and then on the fullest host.
    Pack,
    /// Away from its other replicas, and then on the emptiest host.
    Spread,
}

/// Who goes first, and who may be stopped for whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Priority {
    pub level: i32,
    /// It may have instances of a lower level stopped, if it fits nowhere.
    pub preempt: bool,
    pub preemptible: bool,
}

/// What keeps a template off a host, however empty that is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unsuited {
    OtherHost,
    Runtime,
    /// By its position in `require`.
    Rule(usize),
    Barred(Barred),
}

impl Placement {
    /// A host with this label takes only work that asks for it.
    pub const RESERVED: &str = "reserved";

    /// Whether the host is reserved, and not for this. Naming the host asks for it, and so does a rule
    /// that holds because of what the label says.
    pub fn is_shut_out_of(&self, host: Profile) -> bool {
        let asks = |rule: &Constraint| {
            rule.key == Self::RESERVED && matches!(rule.test, Test::In(_) | Test::Exists) && rule.holds(host)
        };
        self.host.is_none()
            && host.fact(Self::RESERVED).is_some_and(|fact| !fact.value.text().eq_ignore_ascii_case("false"))
            && !self.require.iter().chain(&self.prefer).any(asks)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &Name> {
        self.together_with.iter().chain(&self.apart_from).chain(&self.host).chain(&self.spread_group)
    }
}

impl Template {
    pub fn unsuited(&self, id: NodeId, host: Profile) -> Option<Unsuited> {
        let names_another = |wanted: &Name| {
            &**wanted != host.name && !(wanted.starts_with("12D3Koo") && **wanted == id.to_string())
        };
        if self.placement.host.as_ref().is_some_and(names_another) {
            Some(Unsuited::OtherHost)
        } else if !host.facts.runtimes.contains(&self.runtime) {
            Some(Unsuited::Runtime)
        } else if let Some(why) = self.barred_from(host.facts) {
            Some(Unsuited::Barred(why))
        } else {
            self.placement.require.iter().position(|rule| !rule.holds(host)).map(Unsuited::Rule)
        }
    }
}

impl Default for Placement {
    fn default() -> Self {
        let (require, prefer, host, together_with, apart_from, spread, spread_group, strategy) =
            Default::default();
        let min_tier = Tier::Paired;
        Self { min_tier, require, prefer, host, together_with, apart_from, spread, spread_group, strategy }
    }
}

impl Default for Priority {
    fn default() -> Self {
        Self { level: 0, preempt: false, preemptible: true }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Pack { "pack" } else { "spread" })
    }
}
