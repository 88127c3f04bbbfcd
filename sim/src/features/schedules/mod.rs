//! Jobs that are made at set times.

pub(crate) mod actions;
pub(crate) mod check;
pub(crate) mod generate;
