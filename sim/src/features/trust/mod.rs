//! The peer list, tiers, revocation and the controllers.

pub(crate) mod actions;
pub(crate) mod check;
pub(crate) mod generate;
pub(crate) mod usurpers;
