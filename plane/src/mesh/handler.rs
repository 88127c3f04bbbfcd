//! How other parts of the node take streams from the mesh, which does not know them.

use futures::future::BoxFuture;
use moorline_kernel::access::StreamRequest;
use moorline_kernel::base::NodeId;
use moorline_kernel::model::Fence;

use super::carrier::Pipe;

/// Answers one kind of stream, once it is registered with [`Mesh::accept`](super::Mesh::accept).
pub(crate) trait StreamHandler: Send + Sync {
    /// Whether to read a request from this peer even if it is no member, and no workload here knows it.
    fn expects(&self, _peer: NodeId) -> bool {
        false
    }

    /// Decides whether the peer may have what it asks for, sends that verdict, and then serves it.
    fn serve(&self, peer: NodeId, request: StreamRequest, pipe: Pipe) -> BoxFuture<'_, ()>;
}

/// Answers a connection to the port of the process with this fence. Anybody on the machine can make one.
pub(crate) type ProcessCalls = dyn Fn(Fence, Pipe) -> BoxFuture<'static, ()> + Send + Sync;

/// What a handler can be registered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StreamKind {
    Volume,
    Blob,
    Call,
    Actors,
    Operator,
    Exec,
}

impl StreamKind {
    /// A stream to a workload has none, since the mesh serves those itself.
    pub(super) fn of(request: &StreamRequest) -> Option<Self> {
        match request {
            StreamRequest::Connect(_) => None,
            StreamRequest::Fetch(_)
            | StreamRequest::Copy { .. }
            | StreamRequest::Export(_)
            | StreamRequest::Import(_) => Some(Self::Volume),
            StreamRequest::Read { .. } | StreamRequest::Pieces { .. } => Some(Self::Blob),
            StreamRequest::Call(_) => Some(Self::Call),
            StreamRequest::Actors => Some(Self::Actors),
            StreamRequest::Operate => Some(Self::Operator),
            StreamRequest::Exec(_) => Some(Self::Exec),
        }
    }
}
