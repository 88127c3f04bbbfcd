//! Jobs that are made at set times.
//!
//! Only the leader reads a calendar and a clock. It proposes each slot by its time, and the ledger remembers the spans of
//! time whose slots it has dealt with. So no slot makes two jobs, whoever proposes it and whatever the clocks do.

mod covered;
mod leader;
mod requests;
mod state;

pub(crate) use self::leader::SlotClock;
pub(crate) use self::requests::handle;
pub use self::state::{ScheduleCommand, Schedules};
