//! Secrets and the data key.

pub(crate) mod actions;
pub(crate) mod check;
pub(crate) mod generate;
