//! A deterministic simulator for Moorline, and for applications built on it.
//!
//! The production kernel runs on a simulated network, log, store and runtime, in virtual time.
//! Checkers watch what really runs after every event. The same seed always gives the same run.
//!
//! - [`Sim`] scripts a cluster with plain verbs, and takes invariants of your own.
//! - [`Cluster`] runs real [`moorline::Node`]s, with your tasks and hooks, inside a `#[test]`, and campaigns of faults on them.
//! - [`Scenario`] is a run as data: generated from a seed, shrunk on failure, kept as a file.
//! - [`Campaign`] runs many seeds on every core.
//! - [`Trace`] replays a list of tasks through the placement engine, for capacity planning.
//!
//! ```
//! use std::time::Duration;
//! use moorline::Workload;
//! use moorline_sim::{Setup, Sim};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let mut sim = Sim::new(Setup::new(7).hosts(3));
//! sim.trust_all()?;
//! sim.apply(Workload::process("db", ["db"]).exclusive().require("name != c0"))?;
//! sim.run_until(Duration::from_secs(5), |sim| sim.running().len() == 1)?;
//!
//! let owner = sim.running()[0].node.clone();
//! sim.isolate(&owner);
//! sim.run_until(Duration::from_secs(30), |sim| sim.running().iter().any(|run| run.node != owner))?;
//! assert_eq!(sim.running().len(), 1);
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod base;
mod campaign;
mod check;
mod cluster;
mod features;
mod generate;
mod machine;
mod model;
mod operator;
mod ports;
mod report;
mod run;
mod scenario;
mod script;
mod shrink;
mod trace;
mod world;

pub use base::coverage::Coverage;
pub use base::findings::Violation;
pub use campaign::{Campaign, Failure, Summary};
pub use cluster::{Cluster, Faults, Finding};
pub use run::Outcome;
pub use scenario::{Action, Behaviour, DiskFault, Scenario, Setup};
#[doc(hidden)]
pub use scenario::{Aim, Batch, Conduct, Deployment, RuntimeFault};
pub use script::{Running, Sim};
#[doc(hidden)]
pub use trace::Row as TraceRow;
pub use trace::{Packing, Replay, TimedTrace, Trace, Waits};
