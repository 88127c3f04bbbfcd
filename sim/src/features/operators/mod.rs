//! Remote operators and their roles.

pub(crate) mod actions;
pub(crate) mod check;
pub(crate) mod generate;
