//! Machines of different releases in one cluster.

pub(crate) mod check;
pub(crate) mod generate;
