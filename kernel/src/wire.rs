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

use std::collections::BTreeSet;
use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::api::{Event, Principal, Reply};
use crate::base::{Addr, ClusterId, Digest, Error, Name, NodeId, Sealed, Signable, Signed, Site};
use crate::format::{Level, numbered};
use crate::model::{
    Applicant, Assignment, Blob, Caller, Chain, Evidence, Exit, Facts, Fence, Holdings, JobResult, LogChunk,
    Membership, Notice, Outcome, Parting, Pass, Ports, Presence, Row, SealedSecrets, Session, Tier, Topic,
    Version, Vitals, VolumeAssignment, VolumeId, VolumeProgress,
};

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum Message {
    #[n(0)]
    ToHost(#[n(0)] ToHost),
    #[n(1)]
    ToController(#[n(0)] ToController),
    /// Between a Seed and a leader elsewhere, over the connection of the controller that runs the Seed.
    #[n(2)]
    ToSeed(#[n(0)] NodeId, #[n(1)] ToHost),
    #[n(3)]
    FromSeed(#[n(0)] NodeId, #[n(1)] ToController),
    /// Between two controllers of `cluster`, in one recovery epoch.
    #[n(4)]
    ToPeerController {
        #[n(0)]
        cluster: ClusterId,
        #[n(1)]
        epoch: u32,
        #[n(2)]
        message: ToPeerController,
    },
    /// Asks whether the process on this connection is still alive.
    #[n(5)]
    Probe(#[n(0)] u64),
    #[n(6)]
    Echo(#[n(0)] u64),
    /// Asks how this cluster stands, on behalf of a controller that is about to recover it.
    #[n(7)]
    Inquiry(#[n(0)] ClusterId),
    #[n(8)]
    Standing(#[n(0)] Standing),
    /// An encoded [`Greeting`], and the proof that its sender has the cluster secret.
    #[n(9)]
    Greeting(#[cbor(n(0), with = "minicbor::bytes")] Vec<u8>, #[n(1)] Digest),
}

/// What one member of a list tells another of itself.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Greeting {
    /// Of its list of members.
    #[n(0)]
    pub list: Digest,
    #[n(1)]
    pub name: Name,
    #[n(2)]
    pub opener: NodeId,
    /// Random for each state directory, and for each charter that it has given up.
    #[n(3)]
    pub nonce: u64,
    /// The charter that it stands by, while it is in no cluster.
    #[n(4)]
    pub endorsed: Option<ClusterId>,
    #[n(5)]
    pub cluster: Option<ClusterId>,
    #[n(6)]
    pub membership: Version,
    /// Empty unless it is one of them.
    #[n(7)]
    pub controllers: Vec<(NodeId, Option<Addr>)>,
    /// Its ledger has the receiver as a member.
    #[n(8)]
    pub admitted: bool,
    #[n(9)]
    pub is_answer: bool,
    /// It is a controller, and a quorum has begun its ledger. Until then, the founders may yet settle on another charter.
    #[n(10)]
    pub has_begun: bool,
}

/// One node's answer to an `Inquiry`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Standing {
    #[n(0)]
    pub epoch: u32,
    /// It is a controller, with a log.
    #[n(1)]
    pub votes: bool,
    /// The leader that it is, or is in touch with.
    #[n(2)]
    pub leader: Option<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum ToHost {
    /// `leadership` is where this leader's first entry stands in the ledger. A host follows the latest.
    #[n(0)]
    Hello {
        #[n(0)]
        leadership: Version,
        /// As in the leader's membership.
        #[n(1)]
        recovery: u64,
        #[n(2)]
        nonce: u64,
        /// The cluster, and the memberships that the host may need before it will obey the sender.
        #[n(3)]
        chain: Chain,
    },
    /// This controller does not lead.
    #[n(1)]
    Standby,
    #[n(2)]
    Desired(#[n(0)] Signed<Desired>),
    #[n(3)]
    Ack(#[n(0)] Ack),
    /// These instances may run for their lease, counted from when heartbeat `seq` was sent.
    #[n(4)]
    Lease {
        #[n(0)]
        session: Session,
        #[n(1)]
        seq: u64,
        #[n(2)]
        fences: Vec<Fence>,
    },
    #[n(5)]
    ReadLogs {
        #[n(0)]
        id: u64,
        #[n(1)]
        fence: Fence,
        #[n(2)]
        offset: u64,
    },
    /// Memberships that the node has missed. They count by their signatures, whoever sends them.
    #[n(6)]
    Chain(#[n(0)] Chain),
    /// Asks the host to become the controller that this membership adds.
    #[n(7)]
    Invite(#[n(0)] Membership),
    /// After a recovery, asks what the host has been told to run.
    #[n(8)]
    Survey,
    /// The answer to `Join`.
    #[n(9)]
    Verdict {
        #[n(0)]
        session: Session,
        #[cbor(n(1), with = "numbered::json")]
        result: Result<(), Error>,
    },
    #[n(10)]
    Routes(#[n(0)] Routes),
    /// This key is revoked.
    #[n(11)]
    Revoked(#[n(0)] NodeId),
    /// The leader works with another process that has the host's key, and not with the one at this site.
    #[n(12)]
    Duplicate(#[n(0)] Site),
    /// The answer to `NeedSecrets`, once a quorum has confirmed the leader: each instance's secrets, or why not.
    #[n(13)]
    Secrets {
        #[n(0)]
        session: Session,
        #[n(1)]
        grants: Vec<(Fence, Result<SealedSecrets, String>)>,
    },
    /// A quorum has confirmed that these grants stand, since the host said that it has their copies.
    #[n(14)]
    GrantsStand {
        #[n(0)]
        session: Session,
        #[n(1)]
        grants: Vec<(VolumeId, u64)>,
    },
    /// Asks for evidence about a cutover.
    #[n(15)]
    Challenge(#[n(0)] u64),
    /// The host is leaving, and nothing is left on it that could move.
    #[n(16)]
    HandedOver(#[n(0)] Session),
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum ToController {
    /// With the version of the host's membership.
    #[n(0)]
    Knock(#[n(0)] Version),
    /// All that a stranger is told.
    #[n(1)]
    NotEnrolled,
    #[n(2)]
    Description(#[n(0)] Signed<Description>),
    #[n(3)]
    Heartbeat(#[n(0)] Heartbeat),
    #[n(4)]
    Logs {
        #[n(0)]
        id: u64,
        #[n(1)]
        chunk: LogChunk,
    },
    #[n(5)]
    Accept(#[n(0)] Signed<Membership>),
    #[n(6)]
    Inventory {
        #[n(0)]
        session: Session,
        #[n(1)]
        held: Vec<Fence>,
        #[n(2)]
        assignments: Vec<Assignment>,
    },
    /// The host follows this recovery epoch, which is later than the leader's or another of that number.
    #[n(7)]
    Superseded {
        #[n(0)]
        epoch: u32,
    },
    #[n(8)]
    Join {
        #[n(0)]
        session: Session,
        #[n(1)]
        pass: Pass,
        #[n(2)]
        proof: Signed<Applicant>,
    },
    /// Repeated until these instances have their secrets, or have ended.
    #[n(9)]
    NeedSecrets {
        #[n(0)]
        session: Session,
        #[n(1)]
        fences: Vec<Fence>,
    },
    #[n(10)]
    Evidence(#[n(0)] Signed<Evidence>),
}

/// What one host needs to know of instances that its own call, or are called by.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Routes {
    #[n(0)]
    pub session: Session,
    /// A delta applies to this number. Without one, the message is all there is.
    #[n(1)]
    pub base: Option<u64>,
    #[n(2)]
    pub number: u64,
    #[n(3)]
    pub entries: Vec<((Topic, Fence), Route)>,
    /// The ingress and its credential, for a host that runs it. Never in a delta.
    #[n(4)]
    pub ingress: Option<(Name, Sealed)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Route {
    #[n(0)]
    Listed(#[n(0)] Notice),
    /// A new leader has yet to hear from its host, so whatever the last one said stands.
    #[n(1)]
    AsBefore,
    #[n(2)]
    Gone,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum ToPeerController {
    #[n(0)]
    Ping(#[n(0)] Ping),
    #[n(1)]
    Log(#[cbor(n(0), with = "minicbor::bytes")] Vec<u8>),
    #[n(2)]
    Call {
        #[n(0)]
        caller: Caller,
        #[n(1)]
        principal: Principal,
        /// As JSON, so that a leader which cannot read it can still say so.
        #[cbor(n(2), with = "minicbor::bytes")]
        request: Vec<u8>,
    },
    #[n(3)]
    Answer {
        #[n(0)]
        caller: Caller,
        #[cbor(n(1), with = "numbered::json")]
        reply: Result<Reply, Error>,
    },
    #[n(4)]
    Events {
        #[cbor(n(0), with = "numbered::json")]
        events: Vec<Event>,
        #[n(1)]
        batch: u64,
    },
    /// Asks for the first page of a snapshot of the ledger.
    #[n(5)]
    Fetch,
    #[n(6)]
    Page(#[n(0)] Page),
    #[n(7)]
    NextPage {
        #[n(0)]
        snapshot: u64,
        #[n(1)]
        number: u64,
    },
    /// Part of a long message, which is an encoded `Message`.
    #[n(8)]
    Chunk {
        #[n(0)]
        message_id: u64,
        #[n(1)]
        length: u64,
        #[n(2)]
        offset: u64,
        #[cbor(n(3), with = "minicbor::bytes")]
        bytes: Vec<u8>,
    },
    #[n(9)]
    Got {
        #[n(0)]
        message_id: u64,
        #[n(1)]
        offset: u64,
    },
    /// It has these on its disk, each since it applied the announcement of that version.
    #[n(10)]
    Holding(#[n(0)] Vec<(Blob, Version)>),
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Page {
    /// Random, so that pages of two snapshots are never joined.
    #[n(0)]
    pub snapshot: u64,
    #[n(1)]
    pub number: u64,
    #[n(2)]
    pub rows: Vec<Row>,
    #[n(3)]
    pub last: bool,
}

/// Each controller sends one to every other, twice a second.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Ping {
    #[n(0)]
    pub membership: Version,
    /// The ledger that its log goes on from. Absent while it has none.
    #[n(1)]
    pub applied: Option<Version>,
    /// It cannot write to its disk.
    #[n(2)]
    pub stalled: bool,
    #[n(3)]
    pub addr: Option<Addr>,
    #[n(4)]
    pub seeds: Vec<(NodeId, Name, Tier)>,
    /// The blobs in its ledger that it has yet to fetch.
    #[n(5)]
    pub lacking: u64,
    /// The highest level that its build can apply.
    #[n(6)]
    pub level: Level,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Description {
    #[n(0)]
    pub session: Session,
    #[n(1)]
    pub facts: Facts,
    /// Where it says that it can be dialled.
    #[n(2)]
    pub addr: Option<Addr>,
    /// Where else it may be.
    #[n(3)]
    pub listening: Vec<Addr>,
    /// The key to seal to.
    #[n(4)]
    pub opener: NodeId,
}

impl Signable for Description {
    const DOMAIN: &'static str = "moorline/description/1";
    type Encoding = numbered::Lenient;
}

/// What the ledger holds for one host at `version`.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Desired {
    #[n(0)]
    pub host: NodeId,
    #[n(1)]
    pub session: Session,
    /// A delta applies to this version. Without one, the message is the whole set.
    #[n(2)]
    pub base: Option<Version>,
    #[n(3)]
    pub version: Version,
    #[n(4)]
    pub run: Vec<Assignment>,
    /// Instances and claims to stop, whose logs are kept.
    #[n(5)]
    pub keep: Vec<Fence>,
    /// Instances to stop and forget. In a whole set, these are simply left out.
    #[n(6)]
    pub forget: Vec<Fence>,
    /// All of them, in a delta too. A directory that none names is left alone.
    #[n(7)]
    pub volumes: Vec<VolumeAssignment>,
    /// Present while it is retiring: the instances that it is to sign for, once it runs nothing.
    #[n(8)]
    pub owed: Option<Vec<Fence>>,
    /// Those in `run` whose secrets it is to erase, each with why. They run on, and do not start again.
    #[n(9)]
    pub withheld: Vec<(Fence, String)>,
    /// How many revocations of code the cluster has had.
    #[n(10)]
    pub revocations: u64,
}

impl Signable for Desired {
    const DOMAIN: &'static str = "moorline/assignments/1";
    type Encoding = numbered::Exact;
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Heartbeat {
    #[n(0)]
    pub session: Session,
    #[n(1)]
    pub seq: u64,
    /// The version of the desired set that the host has in memory.
    #[n(2)]
    pub received: Version,
    /// The number of the session's latest `Routes` that it has.
    #[n(3)]
    pub routes: u64,
    #[n(4)]
    pub membership: Version,
    #[n(5)]
    pub presence: Presence,
    /// Absent while the leader has acknowledged the latest.
    #[n(6)]
    pub report: Option<Report>,
    #[n(7)]
    pub vitals: Option<Box<Vitals>>,
}

/// Everything that a host runs, or has yet to hear the leader's answer about.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Report {
    #[n(0)]
    pub number: u64,
    /// The version of the desired set that would survive a crash.
    #[n(1)]
    pub stored: Version,
    #[n(2)]
    pub store_failing: bool,
    #[n(3)]
    pub instances: Vec<(Fence, Observed)>,
    /// Each with the fence of the assignment.
    #[n(4)]
    pub volumes: Vec<(VolumeId, u64, VolumeProgress)>,
    #[n(5)]
    pub parting: Option<Signed<Parting>>,
    /// The packages in its cache that it used last.
    #[n(6)]
    pub packages: Vec<Digest>,
    #[n(7)]
    pub holdings: Holdings,
    /// The workloads that its own application connects to.
    #[n(8)]
    pub follows: Option<BTreeSet<Name>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Observed {
    #[n(0)]
    pub activity: Activity,
    #[n(1)]
    pub restarts: u32,
    /// Failed runs in a row.
    #[n(2)]
    pub failures: u32,
    #[n(3)]
    pub last_exit: Option<Exit>,
    #[n(4)]
    pub ports: Ports,
    /// Of a claim that is over.
    #[n(5)]
    pub result: Option<Box<JobResult>>,
    /// Of a claim that runs, as JSON.
    #[n(6)]
    pub progress: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Activity {
    /// Nothing runs. It waits for its record to be durable, or for its lease.
    #[n(0)]
    Accepted,
    #[n(1)]
    Starting,
    /// Running, and its readiness check passes.
    #[n(2)]
    Ready,
    /// Running, with what its readiness check last said.
    #[n(3)]
    Unready(#[n(0)] String),
    #[n(4)]
    Backoff,
    #[n(5)]
    Stopping,
    #[n(6)]
    Over(#[n(0)] Outcome),
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Ack {
    #[n(0)]
    pub session: Session,
    /// The number of the latest report that the leader has.
    #[n(1)]
    pub report: u64,
    /// The presence that the ledger holds, if it knows the host.
    #[n(2)]
    pub presence: Option<Presence>,
    /// Whether the host is at least `paired`.
    #[n(3)]
    pub trusted: bool,
    /// How often the leader wants to hear from the host.
    #[n(4)]
    pub interval: Duration,
}
