//! One folder for each feature: its tables and commands, the leader's part, the host's part, its requests and its views.
//!
//! A feature changes only its own state. It reads others through the references that it is handed, and returns commands.
//! A change that spans features is sequenced in [`ledger`](crate::ledger).

pub(crate) mod admission;
pub(crate) mod blobs;
pub(crate) mod cutovers;
pub(crate) mod formation;
pub(crate) mod jobs;
pub(crate) mod operators;
pub(crate) mod packages;
pub(crate) mod retirement;
pub(crate) mod schedules;
pub(crate) mod secrets;
pub(crate) mod services;
pub(crate) mod state;
pub(crate) mod trust;
pub(crate) mod volumes;
pub(crate) mod workloads;
