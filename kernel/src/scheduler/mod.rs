//! What should exist, and where it goes: the [`reconciler`] compares, [`placement`] chooses, and the views explain.

mod avoidance;
mod candidates;
mod census;
mod company;
mod dispatch;
mod explain;
mod failing;
mod leases;
mod objections;
pub mod placement;
mod plan;
mod preemption;
mod progress;
mod rebalance;
mod reconciler;
mod requeue;
mod room;
mod state;
mod survey;
mod trial;
mod views;

pub(crate) use self::state::Scheduler;
pub(crate) use self::views::Schedule;
