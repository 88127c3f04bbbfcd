//! Tokens, invitations and the join secret.

pub(crate) mod actions;
pub(crate) mod check;
pub(crate) mod generate;
