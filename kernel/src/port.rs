//! What enters and leaves the kernel, and the contract of each of its four ports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::access::{Access, Credential};
use crate::api::{Event, Principal, Reply, Request};
use crate::base::{Addr, Error, Instant, Name, NodeId, Site};
use crate::model::{
    Assignment, Backends, Blob, Check, Consumption, Exit, Fence, Isolation, JobResult, Ports, Secrets,
    Version, Vitals, VolumeAssignment, VolumeId, VolumeProgress,
};
pub use crate::model::{Cached, LogChunk};

#[derive(Clone, Debug)]
pub enum Input {
    Net(NetEvent),
    Log(LogEvent),
    Store(StoreEvent),
    Blob(BlobEvent),
    /// `host` is the node's own id, or one of its Seeds'.
    Runtime {
        host: NodeId,
        event: RuntimeEvent,
    },
    Vitals(Box<Vitals>),
    /// Where other nodes can dial this one.
    Advertise(Addr),
    /// Every call gets exactly one [`Effect::Reply`].
    Call {
        id: CallId,
        principal: Principal,
        request: Box<Request>,
    },
}

#[derive(Clone, Debug)]
pub enum Effect {
    Net(NetCommand),
    Log(LogCommand),
    Store(Batch),
    Blob(BlobCommand),
    Runtime {
        host: NodeId,
        command: RuntimeCommand,
    },
    Reply {
        id: CallId,
        reply: Result<Reply, Error>,
    },
    Event(Event),
    /// Replaces what the host's streams are judged by.
    Access {
        host: NodeId,
        access: Arc<Access>,
    },
    /// The host is no longer trusted, so the streams that this controller has opened to it are to end.
    Distrust(NodeId),
    /// The keys that this controller's ledger has as operators', whether or not their access has ended. No other stranger is listened to.
    Operators(BTreeSet<NodeId>),
    /// The last effect: the node has shut down, or cannot go on.
    Halt(Result<(), Error>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

/// Chosen by the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DialId(pub u64);

/// Chosen by the network, in rising order, and never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnId(pub u64);

/// The network authenticates the key at the far end of a connection, and promises nothing else: the
/// protocol survives messages that are lost, repeated or reordered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NetCommand {
    Dial {
        dial: DialId,
        addr: Addr,
    },
    Send {
        conn: ConnId,
        bytes: Vec<u8>,
    },
    Close {
        conn: ConnId,
    },
    /// Stands until the next for that key. Every key starts with the default.
    PeerPolicy {
        peer: NodeId,
        policy: PeerPolicy,
    },
    /// While a key is wanted, a network that can discover keeps looking for it.
    Seek {
        peer: NodeId,
        wanted: bool,
    },
}

/// What a connected key is to this node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerPolicy {
    /// The limits on strangers do not apply to it.
    pub member: bool,
    /// This node relays its streams. When that ends, so do they.
    pub relayed: bool,
    /// It may relay this node's streams.
    pub relay: bool,
    /// This node is to be reachable through it.
    pub reserve: bool,
    /// Connections from any other site are a twin's, and carry no streams.
    pub site: Option<Site>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NetEvent {
    /// `dial` is present if this answers our own dial.
    Connected {
        conn: ConnId,
        peer: NodeId,
        site: Site,
        dial: Option<DialId>,
    },
    DialFailed {
        dial: DialId,
        reason: String,
    },
    /// The address is this node's own.
    DialedSelf {
        dial: DialId,
    },
    Received {
        conn: ConnId,
        bytes: Vec<u8>,
    },
    Closed {
        conn: ConnId,
    },
    /// All the addresses that this node listens on now.
    Listening(Vec<Addr>),
    /// An announcement, which proves nothing.
    Discovered {
        peer: NodeId,
        addr: Addr,
    },
}

/// The log delivers the same entries in the same order to every controller. A proposal may be lost,
/// or committed long after it was made. Those of one leader otherwise keep their order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogCommand {
    Propose(Vec<u8>),
    /// Asks a quorum, now, whether this node still leads in `term`.
    Confirm {
        id: u64,
        term: u64,
    },
    /// The store holds everything up to `index`, so a restart need not deliver it again.
    Compact {
        index: u64,
    },
    /// Makes these the members, if this node still leads in `term`. It may be lost, like a proposal, but
    /// never takes effect after a later one.
    /// A leader that is to go makes way for another instead, which has to be asked in its turn.
    SetMembers {
        term: u64,
        members: Members,
    },
    /// This node is about to stop. It stands for no more elections and, if it leads, has another take over.
    /// Answered by `HandedOver`.
    HandOver,
    /// What another controller's log has sent.
    Receive {
        from: NodeId,
        bytes: Vec<u8>,
    },
    /// This node has become a controller, and its store holds the ledger as of `applied`. If it is one of
    /// the `founders` of a new cluster, the log begins with those as its voters.
    Open {
        applied: Version,
        founders: BTreeSet<NodeId>,
    },
    /// This node is not a controller, so any log that it has is to be deleted.
    Erase,
    /// The cluster has been recovered without this node, whose ledger of `epoch` may have writes that no other has. The
    /// log, the blobs and these rows are to be kept out of the way. Answered by `SetAside`.
    SetAside {
        epoch: u32,
        rows: Batch,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    pub voters: BTreeSet<NodeId>,
    /// They get every entry, and count for no quorum.
    pub learners: BTreeSet<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogEvent {
    Leading {
        term: u64,
    },
    Following {
        leader: Option<NodeId>,
    },
    /// Indexes rise, with gaps. After a restart, entries since the last `Compact` come again.
    Committed {
        index: u64,
        bytes: Vec<u8>,
    },
    Confirmed {
        id: u64,
        leading: bool,
    },
    /// The members, as last committed. The leader is told after each `Leading`, and of each change.
    Members(Members),
    /// The entries that this node needs are gone. It can go on once its store holds a ledger as new as
    /// the leader's, and it has said so with `Compact`.
    Behind,
    /// A leader can commit nothing, or a follower can store nothing, for want of disks that work. Without an
    /// error, that is over.
    Stalled(Option<Error>),
    /// Another controller leads, or waiting longer would not help.
    HandedOver,
    /// What was to be set aside is, durably.
    SetAside,
    /// For another controller's log. It may be lost.
    Send {
        to: NodeId,
        bytes: Vec<u8>,
    },
    Failed(Error),
}

/// Everything in a node's store.
pub type Records = BTreeMap<Vec<u8>, Vec<u8>>;

/// An absent value deletes its key.
pub type Changes = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

/// What the store does all at once or not at all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    /// First, every key whose first byte is below this is deleted.
    pub clear_below: u8,
    pub changes: Arc<Changes>,
}

/// The kernel has at most one batch outstanding. The store keeps at it until it is durable, however long that takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreEvent {
    Durable,
    /// The disk has refused the outstanding batch, for this reason. A disk that hangs gives no event at all.
    Stalled(String),
    /// The bytes that the disk can still take, without the reserve that the store and the log keep for themselves.
    Room(u64),
    /// The store is of no further use.
    Failed(Error),
}

/// The part of a controller's store that holds blobs. An application puts one there without the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BlobCommand {
    /// Tries the sources in order, going on from what an earlier try left. Answered by `Held` or `Failed`, unless
    /// it is deleted first.
    Fetch { blob: Blob, sources: Vec<Source> },
    /// Answered by `Gone`.
    Delete(Blob),
}

/// They arrive in the order in which they came true.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BlobEvent {
    /// It matches its digest, and is durable.
    Held(Blob),
    Failed(Blob, String),
    Gone(Blob),
}

/// A node to ask for a blob.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub node: NodeId,
    pub addrs: Vec<Addr>,
    /// The token to show it: that of the instance or claim which needs the blob, or whose output it is.
    pub fence: Option<Fence>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RuntimeCommand {
    /// Puts its package or its layers in the cache, and its input where it will look for it. Answered by `Supplied`, unless it is
    /// cleared first.
    Supply {
        assignment: Assignment,
        sources: Vec<Source>,
    },
    /// Takes what a claim's run has left, with its output if it `succeeded`. Answered by `Collected`. An output that
    /// is a blob is served until it is cleared.
    Collect {
        fence: Fence,
        succeeded: bool,
    },
    /// Calls off its `Supply`, and deletes its input and output.
    Clear {
        fence: Fence,
    },
    /// Deletes a package or a layer that nothing uses from the cache, or what has arrived of it.
    Evict(Cached),
    /// Answered by `Started`, `Refused` or `Exited`. If the instance is running already, it is left alone.
    Start(Launch),
    /// Writes a running process's config files again, and sends the signals of those that have changed.
    Reconfigure(Launch),
    /// Asks, and after `grace` forces. Answered by `Exited`, even if nothing was running.
    Stop {
        run: RunId,
        grace: Duration,
    },
    /// A runtime that can, ends the instance by this deadline without being told.
    Renew {
        fence: Fence,
        lease: LeaseEnd,
    },
    /// Has the run hold still until it is resumed or stopped, and at the latest `until` then or when this node ends.
    /// Answered by `Paused`, unless the run ends first.
    Pause {
        run: RunId,
        until: Instant,
    },
    Resume {
        run: RunId,
    },
    /// Answered by `Checked`, within the check's timeout.
    Check {
        run: RunId,
        purpose: Purpose,
        check: Check,
    },
    /// The instance is over: its working directory can go.
    Release {
        fence: Fence,
    },
    /// Its logs can go too, and the cache of `last_of`, which has no instance left on this host.
    Forget {
        fence: Fence,
        last_of: Option<Name>,
    },
    /// Gives a process the way into the ingress gateway on that port, or takes it away.
    Entrust {
        fence: Fence,
        gateway: Option<(u16, Credential)>,
    },
    /// Does what the assignment asks of the disk, in place of whatever was asked about that volume before. Answered by
    /// `Volume`, as [`Part`](crate::model::Part) says. What is reported is durable. Files are served for as long as
    /// the last assignment is to serve them.
    Volume(VolumeAssignment),
    /// Nothing writes to the volume that this assignment sends, `until` then. Its last changes are to be sent, and count
    /// only if they all were by that time. Answered by `Volume`.
    Capture {
        id: VolumeId,
        until: Instant,
    },
    /// Answered by `Logs`.
    ReadLogs {
        id: u64,
        fence: Fence,
        offset: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RuntimeEvent {
    Supplied {
        fence: Fence,
        result: Result<(), String>,
    },
    Collected {
        fence: Fence,
        result: Result<JobResult, String>,
    },
    Started {
        run: RunId,
        ports: Ports,
    },
    /// It was not started, for a reason that lies with this machine.
    Refused {
        run: RunId,
        why: String,
    },
    /// Sent now and then, by a runtime that can tell.
    Measured {
        run: RunId,
        consumption: Consumption,
    },
    /// What a job says of how far it has come, as JSON.
    Progress {
        run: RunId,
        progress: String,
    },
    /// The run and all its descendants are gone.
    Exited {
        run: RunId,
        exit: Exit,
    },
    Checked {
        run: RunId,
        purpose: Purpose,
        result: Result<(), String>,
    },
    /// Nothing of the run executes, or else its runtime cannot pause it.
    Paused {
        run: RunId,
        until: Instant,
        paused: bool,
    },
    Volume {
        id: VolumeId,
        fence: u64,
        progress: VolumeProgress,
    },
    Logs {
        id: u64,
        chunk: LogChunk,
    },
}

/// One run of an instance: a local restart keeps the fence and raises the count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId {
    pub fence: Fence,
    pub restarts: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    pub run: RunId,
    pub assignment: Assignment,
    /// The ports of the previous run, to use again if they are free.
    pub ports: Ports,
    pub lease: Option<LeaseEnd>,
    /// All that it names. Only a run that is being adopted may lack them.
    pub secrets: Secrets,
    pub volumes: Vec<VolumeAssignment>,
    pub isolation: Isolation,
    /// Those that its config files list.
    pub backends: Backends,
    /// It was found running, so it must not be said to have exited for want of anything.
    pub survived: bool,
}

/// When an exclusive instance is asked to stop, and when it must be gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LeaseEnd {
    pub stop_at: Instant,
    pub kill_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Readiness,
    Liveness,
}

/// What a runtime finds of an instance when the node starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Survivor {
    /// `lease` is the deadline that a live keeper is enforcing.
    Running {
        run: RunId,
        lease: Option<LeaseEnd>,
    },
    Ended {
        run: RunId,
        exit: Exit,
    },
}
