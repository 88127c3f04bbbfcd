use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::base::{Name, NodeId, Plain};
use crate::model::SecretName;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum SecretRequest {
    Set(Vec<NewSecret>),
    Remove {
        name: SecretName,
        if_revision: Option<u64>,
        #[serde(default)]
        force: bool,
    },
    List,
    Show(SecretName),
    Rotate,
    DataKey,
}

/// A write, before the leader has encrypted it and looked up its hosts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewSecret {
    pub name: SecretName,
    pub value: Plain,
    pub if_revision: Option<u64>,
    pub workloads: Option<BTreeSet<Name>>,
    pub hosts: Option<Vec<String>>,
    pub roll: bool,
}

/// All that can be read of a secret. Nothing in it depends on the value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SecretInfo {
    /// `scope/name`, or a name alone.
    pub name: String,
    /// Whether it has a value.
    pub present: bool,
    /// Rises with each write, and with a removal. 0 if it has never been set.
    pub revision: u64,
    /// The only workloads that may name it. If empty, any may.
    pub workloads: Vec<String>,
    /// The only hosts that may be given it. If empty, any `pinned` one may.
    pub hosts: Vec<NodeId>,
    /// The last 64 writes, oldest first. In a list of secrets, only the last.
    pub receipts: Vec<SecretReceipt>,
}

/// The record of one write.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SecretReceipt {
    /// The revision that it made.
    pub revision: u64,
    /// Who asked.
    pub actor: String,
    /// The leader's clock, in milliseconds since 1970.
    pub time_ms: u64,
    /// Whether it removed the value.
    pub removed: bool,
}

/// The key that secrets are encrypted under. A rotation is under way while the two generations differ.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DataKeyInfo {
    /// The generation that everything is under, or is being moved to. The first is 1.
    pub generation: u32,
    /// The earliest that the controllers still hold.
    pub oldest_generation: u32,
}
