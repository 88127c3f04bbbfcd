use serde::{Deserialize, Serialize};

/// One link of the audit chain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AuditRecord {
    /// Its position, from 1.
    pub seq: u64,
    /// The leader's clock, in milliseconds since 1970.
    pub time_ms: u64,
    /// Who asked.
    pub actor: String,
    /// What was done, such as `tier`, `bind`, `place` or `refuse`.
    pub action: String,
    /// To what.
    pub subject: String,
    /// The particulars, for people.
    pub detail: String,
    /// The BLAKE3 hash of this record and the hash before it, in hex.
    pub hash: String,
}

/// The extent of an audit chain that is whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AuditCheck {
    /// The position of the oldest record kept.
    pub first: u64,
    /// The position of the newest.
    pub last: u64,
    /// How many signed checkpoints were checked.
    pub checkpoints: usize,
    /// The newest record's hash, in hex.
    pub head: String,
}
