//! Calls take effect once, and reads are linearizable.

pub(crate) mod check;
pub(crate) mod effects;
pub(crate) mod generate;
