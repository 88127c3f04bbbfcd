//! The driver's side of the kernel's ports. Shared with the simulator and the tests; not a stable API.

mod network;
pub(crate) mod store;

use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use moorline_kernel::base::{Error, ErrorCode, Identity, Now, Site};
use moorline_kernel::model::{Facts, Vitals};
use moorline_kernel::port::{
    Batch, BlobCommand, Input, LogCommand, NetCommand, Records, RuntimeCommand, Survivor,
};
use tokio::sync::mpsc;

pub use self::network::{Discovery, Network};
pub use self::store::Store;
pub(crate) use crate::lane::blocking;
pub use crate::log::Log;
pub use crate::machine::now;
pub use crate::mesh::{Carrier, Pipe};
pub use crate::runtime::{Embedded, Processes};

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

/// A simulated machine has no disk for blobs, and its `Plane` announces none.
impl Port<BlobCommand> for () {
    fn submit(&mut self, _: BlobCommand) {}
}

pub type Clock = Arc<dyn Fn() -> Now + Send + Sync>;
/// Returns the given port if it is free, or else another that is.
pub type PickPort = fn(Option<u16>) -> io::Result<u16>;
pub type Sampler = Box<dyn FnMut(&mut Vitals) + Send>;

/// All that a node gets from the world around it.
pub struct Environment {
    pub identity: Identity,
    pub site: Site,
    pub entropy: [u8; 32],
    pub clock: Clock,
    /// The machine's name, system and capacity, before the builder's settings.
    pub machine: Facts,
    pub sampler: Sampler,
    pub pick_port: PickPort,
    pub records: Records,
    pub store: Box<dyn Port<Batch>>,
    pub processes: Box<dyn Port<RuntimeCommand>>,
    pub survivors: Vec<Survivor>,
}

/// The ports that are opened once the kernel has read its records.
pub struct Uplinks {
    pub network: Box<dyn Port<NetCommand>>,
    pub listening: Vec<String>,
    pub carrier: Arc<dyn Carrier>,
    pub log: Box<dyn Port<LogCommand>>,
}

impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Environment").field("identity", &self.identity).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Uplinks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Uplinks").field("listening", &self.listening).finish_non_exhaustive()
    }
}

/// Where ports put the kernel's inputs.
#[derive(Clone, Debug)]
pub struct Inbox {
    /// Bounded by the commands that are outstanding.
    answers: mpsc::UnboundedSender<Input>,
    network: mpsc::Sender<Input>,
}

#[derive(Debug)]
pub struct Inputs {
    answers: mpsc::UnboundedReceiver<Input>,
    network: mpsc::Receiver<Input>,
}

pub fn inbox() -> (Inbox, Inputs) {
    let (answers, network) = (mpsc::unbounded_channel(), mpsc::channel(NETWORK_BACKLOG));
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

/// A text file, read as peer and workload files are.
pub fn read_text(path: &std::path::Path, largest: u64) -> Result<String, Error> {
    crate::files::text::Text::read_up_to(path, largest).map(|text| text.body)
}

pub(crate) fn io_error(what: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Error {
    move |error| ErrorCode::Io.with(format!("{what}: {error}"))
}

/// A task that ends with its owner.
#[derive(Debug)]
pub(crate) struct Task<T = ()>(pub tokio::task::JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    pub fn spawn(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(future))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
