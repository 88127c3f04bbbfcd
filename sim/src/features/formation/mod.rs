//! Members that form a cluster by themselves.

pub(crate) mod check;
pub(crate) mod generate;
