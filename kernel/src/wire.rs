//! The messages between nodes. Between a controller and a host, they go like this:
//!
//! ```text
//! host                                leader
//!   Knock                       -->
//!                               <--   Hello: cluster, leadership, nonce
//!   Description (signed)        -->   the session is now (nonce, boot)
//!                               <--   Desired (signed): everything, then deltas
//!   Heartbeat: what really runs -->
//!                               <--   Ack, and Lease once a quorum has confirmed the leader
//! ```
//!
//! A claim on a job is an assignment like any other, and each heartbeat renews the claims that the host has.
//!
//! Both sides send state, not orders, and send it again until the other shows that it has it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::api::{Event, Reply, Request};
use crate::base::{Addr, ClusterId, Digest, Error, Name, NodeId, Sealed, Signable, Signed, Site, codec};
use crate::ledger::{Caller, Row};
use crate::model::{
    Applicant, Assignment, Blob, Chain, Evidence, Exit, Facts, Fence, JobResult, Membership, Notice, Outcome,
    Parting, Pass, Ports, Presence, SealedSecrets, Tier, Topic, Version, Vitals, VolumeAssignment, VolumeId,
    VolumeProgress,
};
use crate::port::LogChunk;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    ToHost(ToHost),
    ToController(ToController),
    /// Between a Seed and a leader elsewhere, over the connection of the controller that runs the Seed.
    ToSeed(NodeId, ToHost),
    FromSeed(NodeId, ToController),
    /// Between two controllers of `cluster`, in one recovery epoch.
    ToPeerController {
        cluster: ClusterId,
        epoch: u32,
        message: ToPeerController,
    },
    /// Asks whether the process on this connection is still alive.
    Probe(u64),
    Echo(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHost {
    /// `leadership` is where this leader's first entry stands in the ledger. A host follows the latest.
    Hello {
        leadership: Version,
        /// As in the leader's membership.
        recovery: u64,
        nonce: u64,
        /// The cluster, and the memberships that the host may need before it will obey the sender.
        chain: Chain,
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
    /// Memberships that the node has missed. They count by their signatures, whoever sends them.
    Chain(Chain),
    /// Asks the host to take the seat that this membership adds for it.
    Invite(Membership),
    /// After a recovery, asks what the host has been told to run.
    Survey,
    /// The answer to `Join`.
    Verdict {
        session: Session,
        result: Result<(), Error>,
    },
    Routes(Routes),
    /// This key is revoked.
    Revoked(NodeId),
    /// The leader works with another process that has the host's key, and not with the one at this site.
    Duplicate(Site),
    /// The answer to `NeedSecrets`, once a quorum has confirmed the leader: each instance's secrets, or why not.
    Secrets {
        session: Session,
        grants: Vec<(Fence, Result<SealedSecrets, String>)>,
    },
    /// A quorum has confirmed that these grants stand, since the host said that it has their copies.
    GrantsStand {
        session: Session,
        grants: Vec<(VolumeId, u64)>,
    },
    /// Asks for evidence about a cutover.
    Challenge(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToController {
    /// With the version of the host's membership.
    Knock(Version),
    /// All that a stranger is told.
    NotEnrolled,
    Description(Signed<Description>),
    Heartbeat(Heartbeat),
    Logs {
        id: u64,
        chunk: LogChunk,
    },
    Accept(Signed<Membership>),
    Inventory {
        session: Session,
        held: Vec<Fence>,
        assignments: Vec<Assignment>,
    },
    /// The host follows this recovery epoch, which is later than the leader's or another of that number.
    Superseded {
        epoch: u32,
    },
    Join {
        session: Session,
        pass: Pass,
        proof: Signed<Applicant>,
    },
    /// Repeated until these instances have their secrets, or have ended.
    NeedSecrets {
        session: Session,
        fences: Vec<Fence>,
    },
    Evidence(Signed<Evidence>),
}

/// What one host needs to know of instances that its own call, or are called by.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routes {
    pub session: Session,
    /// A delta applies to this number. Without one, the message is all there is.
    pub base: Option<u64>,
    pub number: u64,
    pub entries: Vec<((Topic, Fence), Route)>,
    /// The ingress and its credential, for a host that runs it. Never in a delta.
    pub ingress: Option<(Name, Sealed)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    Listed(Notice),
    /// A new leader has yet to hear from its host, so whatever the last one said stands.
    AsBefore,
    Gone,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToPeerController {
    Ping(Ping),
    Log(#[serde(with = "codec::bytes")] Vec<u8>),
    Call {
        caller: Caller,
        actor: String,
        #[serde(with = "codec::json")]
        request: Box<Request>,
    },
    Answer {
        caller: Caller,
        #[serde(with = "codec::json")]
        reply: Result<Reply, Error>,
    },
    Events(#[serde(with = "codec::json")] Vec<Event>),
    /// Asks for the first page of a snapshot of the ledger.
    Fetch,
    Page(Page),
    NextPage {
        snapshot: u64,
        number: u64,
    },
    /// Part of a long message, which is an encoded `Message`.
    Piece {
        parcel: u64,
        length: u64,
        offset: u64,
        #[serde(with = "codec::bytes")]
        bytes: Vec<u8>,
    },
    Got {
        parcel: u64,
        offset: u64,
    },
    /// It has these on its disk, each since it applied the announcement of that version.
    Holding(Vec<(Blob, Version)>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// Random, so that pages of two snapshots are never joined.
    pub snapshot: u64,
    pub number: u64,
    pub rows: Vec<Row>,
    pub last: bool,
}

/// Each controller sends one to every other, twice a second.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ping {
    pub membership: Version,
    /// The ledger that its log goes on from. Absent while it has none.
    pub applied: Option<Version>,
    /// It cannot write to its disk.
    pub stalled: bool,
    pub addr: Option<Addr>,
    pub seeds: Vec<(NodeId, Name, Tier)>,
    /// The blobs in its ledger that it has yet to fetch.
    pub lacking: u64,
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
    /// Where it says that it can be dialled.
    pub addr: Option<Addr>,
    /// Where else it may be.
    pub listening: Vec<Addr>,
    /// The key to seal to.
    pub opener: NodeId,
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
    /// Instances and claims to stop, whose logs are kept.
    pub keep: Vec<Fence>,
    /// Instances to stop and forget. In a whole set, these are simply left out.
    pub forget: Vec<Fence>,
    /// All of them, in a delta too. A directory that none names is left alone.
    pub volumes: Vec<VolumeAssignment>,
    /// Present while it is retiring: the instances that it is to sign for, once it runs nothing.
    pub owed: Option<Vec<Fence>>,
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
    /// The number of the session's latest `Routes` that it has.
    pub routes: u64,
    pub membership: Version,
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
    /// Each with the fence of the duty.
    pub volumes: Vec<(VolumeId, u64, VolumeProgress)>,
    pub parting: Option<Signed<Parting>>,
    /// The packages in its cache that it used last.
    pub packages: Vec<Digest>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observed {
    pub activity: Activity,
    pub restarts: u32,
    /// Failed runs in a row.
    pub failures: u32,
    pub last_exit: Option<Exit>,
    pub ports: Ports,
    /// Of a claim that is over.
    pub harvest: Option<Box<JobResult>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    /// Nothing runs. It waits for its record to be durable, or for its lease.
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
    /// Whether the host is at least `paired`.
    pub trusted: bool,
    /// How often the leader wants to hear from the host.
    pub interval: Duration,
}
