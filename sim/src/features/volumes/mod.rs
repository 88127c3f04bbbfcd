//! Volumes, their moves, and cutovers.

pub(crate) mod actions;
pub(crate) mod check;
pub(crate) mod cutovers;
pub(crate) mod generate;
pub(crate) mod mended;
pub(crate) mod snapshots;
