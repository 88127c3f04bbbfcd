//! The cluster's durable state: a deterministic state machine over the log.
//!
//! Each feature owns its tables. This folder holds them together, and sequences the commands that change more than one.
//! Applying a command reads nothing but the command and the ledger. It checks again whatever the leader checked of a
//! call, since the ledger may have changed since, and a refusal changes nothing but the audit chain.

mod apply;
mod children;
mod command;
mod controllers;
mod execution;
mod gates;
mod queries;
mod recovery;
mod removal;
mod schedules;
mod secrets;
mod snapshot;
mod state;
mod tiers;
mod volumes;

pub(crate) use self::apply::EntryOutcome;
pub(crate) use self::snapshot::Snapshot;

pub(crate) use self::apply::apply;
pub(crate) use self::children::Holder;
pub use self::command::{Adoptee, Asker, Body, Command, Entry, Founding, RecoveryCommand};
pub(crate) use self::recovery::{adoptee, begin_epoch};
pub use self::state::Ledger;

// What the simulator's checkers read.
pub use crate::cluster::{
    AuditCommand, Checkpoint, FirstKeys, HeldKey, MemberChange, MemberCommand, NodeCommand, NodeKind,
};
pub use crate::features::admission::{AdmissionCommand, Federation};
pub use crate::features::blobs::BlobCommand;
pub use crate::features::cutovers::{CutoverCommand, Destination};
pub use crate::features::jobs::{JobCommand, JobStage};
pub use crate::features::operators::{Grant as OperatorGrant, OperatorCommand};
pub use crate::features::retirement::RetireCommand;
pub use crate::features::schedules::ScheduleCommand;
pub use crate::features::secrets::{RotationCommand, SecretCommand, SecretWrite, Slot};
pub use crate::features::services::Designate;
pub use crate::features::state::StateCommand;
pub use crate::features::trust::TrustCommand;
pub use crate::features::volumes::{Fate, Grant, SnapshotCommand, SnapshotStage, Stage, VolumeCommand};
pub use crate::features::workloads::{
    BeforeJob, Gate, GateCommand, Goal, InstanceCommand, Phase, WorkloadCommand, WorkloadRow,
};
pub use crate::model::{CallKey, Caller, Cause, Hold, Row, Subject};
