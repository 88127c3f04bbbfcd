//! Where work runs, and when it moves.

pub(crate) mod actions;
pub(crate) mod check;
pub(crate) mod failover;
pub(crate) mod generate;
pub(crate) mod owners;
pub(crate) mod rules;
pub(crate) mod supervision;
pub(crate) mod verdicts;
