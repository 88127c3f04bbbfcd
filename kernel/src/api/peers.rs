use serde::{Deserialize, Serialize};

use crate::base::{Error, ErrorCode, NodeId};
use crate::model::Tier;

/// An entry of the peer list, and what it resolves to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerInfo {
    /// The address, in normal form.
    pub addr: Option<String>,
    /// The listed tier.
    pub tier: Tier,
    /// The pinned key. It serializes as hex.
    #[serde(serialize_with = "as_hex")]
    pub key: Option<NodeId>,
    /// The key that the entry resolves to: its pin, or its address's binding.
    pub node: Option<NodeId>,
    /// It is not in the operator's list, and came with a token.
    pub invited: bool,
    /// Why it could not be learned.
    pub problem: Option<Error>,
    /// With a `key-mismatch`, the key that answers at the address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answered: Option<NodeId>,
}

fn as_hex<S: serde::Serializer>(key: &Option<NodeId>, serializer: S) -> Result<S::Ok, S::Error> {
    key.map(|key| key.to_hex()).serialize(serializer)
}

/// What a sync of the peer list did.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SyncReport {
    /// The tiers that changed.
    pub changes: Vec<TierChange>,
    /// One for each peer that could not be learned. Those are retried.
    pub failed: Vec<PeerFailure>,
    /// Advice about the list.
    pub warnings: Vec<String>,
}

/// A node's move between tiers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TierChange {
    /// Its key.
    pub node: NodeId,
    /// Its name.
    pub name: String,
    /// The tier that it had; `discovered` if it was unknown.
    pub from: Tier,
    /// The tier that it has.
    pub to: Tier,
}

/// A peer that could not be learned.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerFailure {
    /// The entry's address, if it has one.
    pub addr: Option<String>,
    /// The key that the entry resolves to, if it does.
    pub node: Option<NodeId>,
    /// The kind of failure.
    pub code: ErrorCode,
    /// What happened, and what to do.
    pub message: String,
}
