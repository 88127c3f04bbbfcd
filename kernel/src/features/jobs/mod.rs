//! Work that runs to completion: the queue, claims and their results, and those who wait for a job.

mod claims;
mod index;
mod intake;
mod outcome;
mod requests;
mod retention;
mod rows;
mod state;
mod waiters;

pub(crate) use self::claims::{ClaimWatch, Ending, Upload};
pub(crate) use self::requests::JobView;
pub use self::rows::{ClaimRow, End, JobCommand, JobRow, JobStage};
pub use self::state::Jobs;
pub(crate) use self::waiters::JobWaiters;
