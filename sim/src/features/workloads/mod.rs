//! Workloads and their rollouts.

pub(crate) mod actions;
pub(crate) mod gates;
pub(crate) mod generate;
pub(crate) mod hand_over;
pub(crate) mod renewals;
pub(crate) mod rollout;
