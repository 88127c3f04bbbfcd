//! What a workload says about where it may run.

use std::fmt;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{Barred, Constraint, Profile, Test, Tier};
use crate::base::Name;

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Placement {
    #[n(0)]
    pub min_tier: Tier,
    #[n(1)]
    pub require: Vec<Constraint>,
    #[n(2)]
    pub prefer: Vec<Constraint>,
    /// The name or the id of the only host that will do.
    #[n(3)]
    pub host: Option<Name>,
    /// Workloads that must have a replica on the host.
    #[n(4)]
    pub together_with: Vec<Name>,
    /// Workloads that must never share its host, whichever comes first.
    #[n(5)]
    pub apart_from: Vec<Name>,
    /// A fact to spread over, before spreading over hosts.
    #[n(6)]
    pub spread: Option<String>,
    /// The workloads of one group are spread as if they were one.
    #[n(7)]
    pub spread_group: Option<Name>,
    #[n(8)]
    pub strategy: Option<Strategy>,
}

/// How a workload chooses among the hosts that suit it equally.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Strategy {
    /// Where it leaves the least GPU capacity unusable, and then on the fullest host.
    #[n(0)]
    Pack,
    /// Away from its other replicas, and then on the emptiest host.
    #[n(1)]
    Spread,
}

/// Who goes first, and who may be stopped for whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Priority {
    #[n(0)]
    pub level: i32,
    /// It may have instances of a lower level stopped, if it fits nowhere.
    #[n(1)]
    pub preempt: bool,
    #[n(2)]
    pub preemptible: bool,
}

/// What keeps a template off a host, however empty that is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unsuited {
    OtherHost,
    /// Its build is older than something that the template uses.
    Outdated,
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

impl Default for Placement {
    fn default() -> Self {
        Self {
            min_tier: Tier::Paired,
            require: Vec::new(),
            prefer: Vec::new(),
            host: None,
            together_with: Vec::new(),
            apart_from: Vec::new(),
            spread: None,
            spread_group: None,
            strategy: None,
        }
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
