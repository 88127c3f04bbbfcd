//! Jobs, and the blobs and packages that they need.

pub(crate) mod actions;
mod blobs;
pub(crate) mod check;
pub(crate) mod claims;
pub(crate) mod generate;
pub(crate) mod parents;
pub(crate) mod queue;
mod retention;
pub(crate) mod sharing;
