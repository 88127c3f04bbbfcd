//! The channels between a running kernel and everything else: commands go out through a [`Port`], results come
//! back through the [`Inbox`], and API calls come in through a [`Caller`].

pub(crate) mod calls;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;
use moorline_kernel::base::Now;
use moorline_kernel::model::{Assignment, Blob, Fence, VolumeId};
use moorline_kernel::port::Input;
use tokio::sync::mpsc;

pub(crate) use self::calls::Caller;

/// Network events that may wait for the driver. At the limit, connections stop reading.
const NETWORK_BACKLOG: usize = 256;

/// Takes commands without blocking. What comes of them arrives in the node's [`Inbox`].
pub trait Port<C>: Send {
    fn submit(&mut self, command: C);

    /// Finishes what is in progress, and lets go of files and sockets.
    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }
}

/// What a simulated machine has in place of a disk. Its ports decide who has which blob and volume, and this has the bytes.
pub trait Simulator: Send + Sync {
    /// Whether this node has it, as a controller.
    fn holds(&self, blob: Blob) -> bool;
    fn put(&self, blob: Blob, bytes: Vec<u8>);
    /// A claim's output, for a controller to fetch.
    fn keep_output(&self, fence: Fence, blob: Blob, bytes: Vec<u8>);
    fn read(&self, blob: Blob) -> Option<Arc<[u8]>>;
    fn volume_dir(&self, volume: VolumeId) -> io::Result<PathBuf>;
    /// A run inside the node has begun, or is over.
    fn on_run(&self, assignment: &Assignment, is_running: bool);
}

pub type Clock = Arc<dyn Fn() -> Now + Send + Sync>;
/// Returns the given port if it is free, or else another that is.
pub type PickPort = fn(Option<u16>) -> io::Result<u16>;

/// Where ports put the kernel's inputs.
#[derive(Clone, Debug)]
pub struct Inbox {
    /// Bounded by the commands that are outstanding.
    answers: mpsc::UnboundedSender<Input>,
    pub(crate) network: mpsc::Sender<Input>,
}

#[derive(Debug)]
pub struct Inputs {
    answers: mpsc::UnboundedReceiver<Input>,
    network: mpsc::Receiver<Input>,
}

pub fn inbox() -> (Inbox, Inputs) {
    let answers = mpsc::unbounded_channel();
    let network = mpsc::channel(NETWORK_BACKLOG);
    (Inbox { answers: answers.0, network: network.0 }, Inputs { answers: answers.1, network: network.1 })
}

impl Inbox {
    /// Does nothing once the node has stopped.
    pub fn send(&self, input: Input) {
        let _ = self.answers.send(input);
    }
}

impl Inputs {
    pub async fn next(&mut self) -> Option<Input> {
        tokio::select! {
            biased;
            Some(input) = self.answers.recv() => Some(input),
            input = self.network.recv() => input,
        }
    }

    /// Up to `limit` of each kind that have arrived already, so that neither kind starves the other.
    pub(crate) fn waiting(&mut self, limit: usize) -> impl Iterator<Item = Input> {
        let answers = std::iter::from_fn(|| self.answers.try_recv().ok()).take(limit);
        answers.chain(std::iter::from_fn(|| self.network.try_recv().ok()).take(limit))
    }
}
