//! The messages between a controller and a host.
//!
//! ```text
//! host                                leader
//!   Knock                       -->
//!                               <--   Hello: cluster, reign, nonce
//!   Description (signed)        -->   the session is now (nonce, boot)
//!                               <--   Desired (signed): everything, then deltas
//!   Heartbeat: what really runs -->
//!                               <--   Ack, and Lease once a quorum has confirmed the leader
//! ```
//!
//! Both sides send state, not orders, and send it again until the other shows that it has it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::{ClusterId, NodeId, Signable, Signed};
use crate::model::{Assignment, Exit, Facts, Fence, Outcome, Ports, Presence, Version, Vitals};
use crate::port::LogChunk;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    ToHost(ToHost),
    ToController(ToController),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHost {
    /// `reign` is where this leader's first entry stands in the ledger. A host follows the latest.
    Hello {
        cluster: ClusterId,
        reign: Version,
        nonce: u64,
    },
    /// This controller does not lead.
    Standby,
    Desired(Signed<Desired>),
    Ack(Ack),
    /// These instances may run for their lease, counted from when heartbeat `seq` was sent.
    Lease {
        session: Session,
        seq: u64,
        fences: Vec<Fence>,
    },
    ReadLogs {
        id: u64,
        fence: Fence,
        offset: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToController {
    Knock,
    /// All that a stranger is told.
    NotEnrolled,
    Description(Signed<Description>),
    Heartbeat(Heartbeat),
    Logs {
        id: u64,
        chunk: LogChunk,
    },
}

/// Both sides contribute a fresh random number, so nothing recorded earlier belongs to a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Session {
    pub nonce: u64,
    pub boot: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    pub session: Session,
    pub facts: Facts,
}

impl Signable for Description {
    const DOMAIN: &'static str = "moorline/description/1";
}

/// What the ledger holds for one host at `version`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Desired {
    pub host: NodeId,
    pub session: Session,
    /// A delta applies to this version. Without one, the message is the whole set.
    pub base: Option<Version>,
    pub version: Version,
    pub run: Vec<Assignment>,
    /// Instances to stop, whose logs are kept.
    pub keep: Vec<Fence>,
    /// Instances to stop and forget. In a whole set, these are simply left out.
    pub forget: Vec<Fence>,
}

impl Signable for Desired {
    const DOMAIN: &'static str = "moorline/assignments/1";
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub session: Session,
    pub seq: u64,
    /// The version of the desired set that the host has in memory.
    pub received: Version,
    pub presence: Presence,
    /// Absent while the leader has acknowledged the latest.
    pub report: Option<Report>,
    pub vitals: Option<Box<Vitals>>,
}

/// Everything that a host runs, or has yet to hear the leader's answer about.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub number: u64,
    /// The version of the desired set that would survive a crash.
    pub stored: Version,
    pub store_failing: bool,
    pub instances: Vec<(Fence, Observed)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observed {
    pub activity: Activity,
    pub restarts: u32,
    /// Failed runs in a row.
    pub failures: u32,
    pub last_exit: Option<Exit>,
    pub ports: Ports,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    /// Waiting for its record to be durable, or for its lease.
    Accepted,
    Starting,
    /// Running, and its readiness check passes.
    Ready,
    /// Running, with what its readiness check last said.
    Unready(String),
    Backoff,
    Stopping,
    Over(Outcome),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ack {
    pub session: Session,
    /// The number of the latest report that the leader has.
    pub report: u64,
    /// The presence that the ledger holds, if it knows the host.
    pub presence: Option<Presence>,
    /// How often the leader wants to hear from the host.
    pub interval: Duration,
}
