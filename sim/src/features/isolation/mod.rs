//! Levels of isolation, and config files that change under a running process.

pub(crate) mod check;
pub(crate) mod generate;
