//! Everything that can be scheduled, as plain data. The port that schedules an event gives it meaning.

use std::time::Duration;

use moorline_kernel::api::Request;
use moorline_kernel::base::{Addr, NodeId};
use moorline_kernel::model::{Assignment, Blob, Exit, Fence, VolumeId};
use moorline_kernel::port::{DialId, Input, LogEvent, Source};

use crate::base::Node;

pub(crate) enum Event {
    /// An input for a node's process. It is dropped if the process of that `life` has since ended.
    Input {
        node: Node,
        life: u64,
        input: Input,
    },
    Wake(Node),
    Resume(Node),
    Network(NetworkStep),
    Flap(Flap),
    Log(LogStep),
    Disk {
        node: Node,
        life: u64,
    },
    Runtime(RuntimeStep),
    Volume(VolumeStep),
    Blob(BlobStep),
    /// The operator asks again whether a quorum has the blobs of a call.
    Ask(Box<Shipment>),
    /// A machine that a job took down starts again.
    PowerOn(Node),
    /// A job with children takes its next step.
    Parent(Node, Fence),
}

pub(crate) enum NetworkStep {
    Dial {
        from: Node,
        life: u64,
        dial: DialId,
        addr: Addr,
        tries: u8,
    },
    /// A message reaches the connection end `to`. Without `bytes`, the other end has closed.
    Arrive {
        to: u64,
        from: Node,
        at: Node,
        bytes: Option<Vec<u8>>,
    },
    Lookup {
        node: Node,
        peer: NodeId,
        search: u64,
    },
}

/// A node's links go down or come up, `left` more times.
pub(crate) struct Flap {
    pub node: Node,
    pub period: Duration,
    pub left: u16,
    /// How often the network had been mended when this began. Mending it again ends the flapping.
    pub mends: u64,
}

pub(crate) enum LogStep {
    Wake(Node),
    /// The log's disk may be through with a request.
    Disk {
        node: Node,
        life: u64,
    },
    /// These reach the node's kernel together.
    Tell {
        node: Node,
        life: u64,
        events: Vec<LogEvent>,
    },
    /// A proposal that was held up.
    Late {
        epoch: u32,
        bytes: Vec<u8>,
    },
    /// A message between two founders that have no cluster yet.
    Carry {
        from: Node,
        to: Node,
        bytes: Vec<u8>,
    },
}

pub(crate) struct RuntimeStep {
    pub node: Node,
    pub fence: Fence,
    pub launch: u64,
    pub what: Moment,
}

pub(crate) enum Moment {
    Begin,
    End(Exit),
    KillHost,
    /// The keeper looks at the lease.
    Lease,
}

pub(crate) struct VolumeStep {
    pub node: Node,
    pub id: VolumeId,
    pub number: u64,
}

pub(crate) struct BlobStep {
    pub node: Node,
    pub life: u64,
    pub number: u64,
    pub sources: Vec<Source>,
    pub what: Transfer,
}

pub(crate) enum Transfer {
    Fetch(Blob),
    Supply { assignment: Box<Assignment>, round: u32 },
}

/// A call that waits until a quorum has the blobs that it names.
pub(crate) struct Shipment {
    pub node: Node,
    pub blobs: Vec<Blob>,
    pub request: Request,
    pub asks: u32,
}
