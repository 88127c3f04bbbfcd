//! One plan that moves many volumes and workloads, on signed evidence from every host concerned.

mod leader;
mod plan;
mod state;

pub(crate) use self::leader::{CutoverStep, Inquiries};
pub use self::plan::{CutoverCommand, Destination};
pub use self::state::Cutovers;
