//! Who is told of whom, streams between instances, and the ingress.

pub(crate) mod actions;
pub(crate) mod check;
pub(crate) mod generate;
