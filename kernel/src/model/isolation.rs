//! What keeps a process from the rest of its machine: what work asks for, and what a host allows and can enforce.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::Barred;
use crate::base::{Error, ErrorCode, clip};

/// How far a process is kept from its node, from other work and from the machine.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Encode, Decode,
)]
#[cbor(flat)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Isolation {
    /// It has all the authority of its user, which by default is the node's.
    #[n(0)]
    None,
    /// It cannot reach the node or other instances, and writes only to its own directories.
    #[default]
    #[n(1)]
    Standard,
    /// It also sees only the system's directories and its own, and has a private network.
    #[n(2)]
    Strict,
}

/// What a process asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Confinement {
    /// The host's owner chooses if this is absent.
    #[n(0)]
    pub isolation: Option<Isolation>,
    #[n(1)]
    pub user: Option<String>,
    /// Absolute paths on the host.
    #[n(2)]
    pub writable: BTreeSet<String>,
    /// Of [`Self::CAPABILITIES`].
    #[n(3)]
    pub capabilities: BTreeSet<String>,
}

/// A host's side: what its owner has set, and what it found by trying.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[non_exhaustive]
pub struct IsolationInfo {
    /// The level of work that names none.
    #[n(0)]
    pub default: Isolation,
    /// Work that names a lower level does not run here.
    #[n(1)]
    pub min: Isolation,
    /// The highest level that the machine can enforce.
    #[n(2)]
    pub strongest: Isolation,
    /// What it enforces that with: some of `namespaces`, `landlock`, `uid` and `seccomp`, joined by commas.
    #[n(3)]
    pub layers: String,
    /// What `standard` leaves open here, for want of a layer. Empty if nothing.
    #[n(4)]
    pub leaves_open: String,
    /// Whether a cgroup enforces limits. Otherwise they are enforced by measuring.
    #[n(5)]
    pub cgroups: bool,
    /// The one user that all its processes run as: that of `--run-as`, or the node's own unless that is root.
    #[n(6)]
    pub only_user: Option<String>,
    /// The users that a container has there: `root` for the machine's own, `subordinate-ids` or `one-id`. Absent if it runs
    /// no containers.
    #[n(7)]
    pub containers: Option<String>,
}

impl Confinement {
    /// Those with which no process can leave its confinement.
    pub const CAPABILITIES: [&str; 5] = ["net_bind_service", "net_raw", "net_admin", "ipc_lock", "sys_nice"];

    /// How what release 1 stored is run.
    pub(super) const NONE: Self = Self {
        isolation: Some(Isolation::None),
        user: None,
        writable: BTreeSet::new(),
        capabilities: BTreeSet::new(),
    };

    /// `CAP_NET_RAW` is `net_raw`.
    pub fn capability(text: &str) -> String {
        text.trim().to_ascii_lowercase().trim_start_matches("cap_").to_owned()
    }

    pub(super) fn weight(&self) -> usize {
        self.user.iter().chain(&self.writable).chain(&self.capabilities).map(|text| text.len() + 4).sum()
    }

    /// The level that it would run under on that host.
    pub fn level_on(&self, host: &IsolationInfo) -> Isolation {
        self.isolation.unwrap_or(host.default.max(host.min))
    }

    pub(super) fn barred_from(&self, host: &IsolationInfo) -> Option<Barred> {
        let level = self.level_on(host);
        let another_user = self.user.is_some() && self.user != host.only_user;
        if level < host.min {
            Some(Barred::BelowFloor)
        } else if level > host.strongest {
            Some(if level == Isolation::Strict { Barred::NotStrict } else { Barred::Unconfinable })
        } else if host.only_user.is_some() && (another_user || !self.capabilities.is_empty()) {
            Some(Barred::OneUser)
        } else if level == Isolation::Strict && (another_user || !self.writable.is_empty()) {
            Some(Barred::Strict)
        } else {
            None
        }
    }
}

impl IsolationInfo {
    /// A host that can confine nothing.
    #[doc(hidden)]
    pub const UNABLE: Self = Self {
        default: Isolation::Standard,
        min: Isolation::None,
        strongest: Isolation::None,
        layers: String::new(),
        leaves_open: String::new(),
        cgroups: false,
        only_user: None,
        containers: None,
    };

    /// A host that can enforce every level.
    #[doc(hidden)]
    pub fn able() -> Self {
        Self { strongest: Isolation::Strict, containers: Some("root".into()), ..Self::UNABLE }
    }

    pub(super) const FACTS: [&str; 5] = [
        "isolation",
        "isolation.layers",
        "isolation.leaves_open",
        "isolation.limits",
        "isolation.containers",
    ];

    pub(super) fn fact(&self, key: &str) -> Option<&str> {
        let values = [
            self.strongest.as_str(),
            &self.layers,
            &self.leaves_open,
            if self.cgroups { "cgroup" } else { "measured" },
            self.containers.as_deref().unwrap_or_default(),
        ];
        let (_, value) = Self::FACTS.into_iter().zip(values).find(|(known, _)| *known == key)?;
        Some(value).filter(|value| !value.is_empty())
    }
}

impl Isolation {
    fn as_str(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Standard => "standard",
            Self::Strict => "strict",
        }
    }
}

impl fmt::Display for Isolation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Isolation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = |level: &Self| level.as_str().eq_ignore_ascii_case(text.trim());
        [Self::None, Self::Standard, Self::Strict].into_iter().find(named).ok_or_else(|| {
            let text = clip(text, 80);
            ErrorCode::Invalid
                .with(format!("`{text}` is no level of isolation; write none, standard or strict"))
        })
    }
}
