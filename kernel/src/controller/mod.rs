//! A controller: applies the log to its ledger and, while it leads, runs the cluster.
//!
//! Nothing is decided here. This folder passes inputs to the parts in [`cluster`](crate::cluster),
//! [`features`](crate::features) and [`scheduler`](crate::scheduler), and their commands to the log.

mod assignments;
mod backups;
mod balance;
mod blob_sources;
mod config;
mod departures;
mod exec;
mod gates;
mod grants;
mod handover;
mod intake;
mod jobs;
mod joins;
mod leader;
mod log_reads;
mod node_views;
mod proposals;
mod reader;
mod recovery;
mod refusals;
mod remote;
mod requests;
mod roles;
mod seats;
mod state;
mod storage;
mod transfers;
mod trust;
mod volumes;

pub(crate) use self::state::Controller;

pub use self::config::{ControllerConfig, Founder};
