//! Workloads, their revisions and their instances. What should run where is for the [`scheduler`](crate::scheduler).

mod instances;
mod state;

pub use self::instances::{InstanceCommand, InstanceRow, Instances, Phase};
pub use self::state::{Goal, WorkloadCommand, WorkloadRow, Workloads};
