//! Workloads, their revisions and their instances. What should run where is for the [`scheduler`](crate::scheduler).

mod gate;
mod history;
mod instances;
mod row;
mod state;

pub(crate) use self::gate::JobEnd;
pub use self::gate::{BeforeJob, Gate, GateCommand};
pub(crate) use self::history::Reason;
pub use self::instances::{Failures, InstanceCommand, InstanceRow, Instances, Phase};
pub use self::row::{Goal, WorkloadCommand, WorkloadRow};
pub use self::state::Workloads;
