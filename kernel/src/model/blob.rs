//! Data that is too large for the ledger. Controllers store it beside the ledger, under its digest.

use std::fmt;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::{Digest, codec};
use crate::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
pub struct Blob {
    /// The plain BLAKE3 hash of its bytes.
    #[n(0)]
    pub digest: Digest,
    #[n(1)]
    pub size: u64,
}

/// A job's input or output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Payload {
    #[n(0)]
    Inline(
        #[serde(with = "codec::bytes")]
        #[cbor(n(0), with = "minicbor::bytes")]
        Vec<u8>,
    ),
    #[n(1)]
    Blob(#[n(0)] Blob),
}

impl Blob {
    pub fn of(bytes: &[u8]) -> Self {
        Self { digest: blake3::hash(bytes).into(), size: bytes.len() as u64 }
    }
}

impl Payload {
    /// Inline, if it is small enough.
    pub fn of(bytes: &[u8]) -> Self {
        if bytes.len() <= limits::INLINE_BYTES {
            Self::Inline(bytes.to_vec())
        } else {
            Self::Blob(Blob::of(bytes))
        }
    }

    pub fn blob(&self) -> Option<Blob> {
        if let Self::Blob(blob) = self { Some(*blob) } else { None }
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Blob(blob) => blob.size,
        }
    }

    /// What it takes in the ledger.
    pub(crate) fn weight(&self) -> usize {
        if let Self::Inline(bytes) = self { bytes.len() } else { 0 }
    }

    pub(crate) fn is_within_limits(&self) -> bool {
        self.weight() <= limits::INLINE_BYTES && self.size() <= limits::BLOB_BYTES
    }
}

impl Default for Payload {
    fn default() -> Self {
        Self::Inline(Vec::new())
    }
}

impl fmt::Display for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.digest, self.size)
    }
}
