//! Retiring a host.

pub(crate) mod actions;
pub(crate) mod check;
pub(crate) mod generate;
