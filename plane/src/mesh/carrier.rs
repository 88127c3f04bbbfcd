//! What the mesh needs of a network: pipes between keys.

use futures::future::BoxFuture;
use moorline_kernel::base::{Addr, NodeId};
use tokio::io::{AsyncRead, AsyncWrite};

/// The part of the network port that the kernel has no hand in.
pub trait Carrier: Send + Sync {
    /// Directly at one of `addrs`, or else through a controller.
    fn open(&self, peer: NodeId, addrs: Vec<Addr>) -> BoxFuture<'_, Result<Pipe, String>>;
    /// The next pipe that another node has opened. Nothing, once the network has closed.
    fn accept(&self) -> BoxFuture<'_, Option<(NodeId, Pipe)>>;
}

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// Bytes to and from an authenticated key.
pub type Pipe = Box<dyn Duplex>;
