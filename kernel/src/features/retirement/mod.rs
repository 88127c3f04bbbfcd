//! Taking a host out of the cluster for good.

mod leader;
mod state;

pub(crate) use self::leader::{RetirementClock, RetirementView};
pub use self::state::{RetireCommand, Retirements};
