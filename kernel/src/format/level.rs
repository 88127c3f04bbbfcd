//! What a build knows, as one number.

use std::fmt;

use minicbor::{Decode, Encode};

/// Rises with each release that adds a field, a command or a table, or changes a limit that the ledger enforces.
///
/// A cluster's level is in its ledger. The leader raises it by itself, to the lowest that any controller has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct Level(#[n(0)] pub u32);

impl Level {
    /// Of release 1, and of every cluster as it is founded.
    pub const FIRST: Self = Self(1);
    /// Numbered fields. Every node that speaks the present protocol has at least this.
    pub const NUMBERED: Self = Self(2);
    /// The highest that this build knows.
    pub const CURRENT: Self = Self::NUMBERED;
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
