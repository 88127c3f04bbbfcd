//! Runs a kernel on tokio: inputs in, effects out to the ports. It decides nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::Kernel;
use moorline_kernel::api::{Event, Reply, Request};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::Vitals;
use moorline_kernel::port::{Batch, BlobCommand, CallId, Effect, Input, NetCommand};
use parking_lot::Mutex;
use tokio::sync::{broadcast, mpsc, oneshot};

use crate::mesh::Mesh;
use crate::ports::{Clock, Inputs, Port, Sampler, Uplinks};
use crate::runtime::Runtimes;

/// Inputs of each kind that share one flush. The bound keeps a turn short.
const TURN: usize = 256;
const SAMPLE_EVERY: Duration = Duration::from_secs(2);
/// How long a node that stops waits for its disk. All that was acknowledged is durable already.
const CLOSE: Duration = Duration::from_secs(10);
/// Events that a reader may fall behind by before it is told that it missed some.
const EVENT_BACKLOG: usize = 8192;

pub(crate) struct Driver {
    pub kernel: Kernel,
    pub clock: Clock,
    pub inputs: Inputs,
    pub uplinks: Uplinks,
    pub store: Box<dyn Port<Batch>>,
    pub blobs: Box<dyn Port<BlobCommand>>,
    pub mesh: Mesh,
    pub runtimes: Runtimes,
    pub sampler: Sampler,
    pub vitals: Arc<Mutex<Vitals>>,
}

pub(crate) struct Call {
    actor: String,
    request: Request,
    reply: oneshot::Sender<Result<Reply, Error>>,
}

/// The way into a driver.
#[derive(Clone, Debug)]
pub(crate) struct Caller {
    /// Each call has a caller waiting, and the kernel refuses calls past its limit.
    calls: mpsc::UnboundedSender<Call>,
    /// Weak, so that streams of events end with the driver.
    events: broadcast::WeakSender<Arc<Event>>,
}

pub(crate) struct Calls {
    calls: mpsc::UnboundedReceiver<Call>,
    events: broadcast::Sender<Arc<Event>>,
    waiting: BTreeMap<CallId, oneshot::Sender<Result<Reply, Error>>>,
    next: u64,
}

pub(crate) fn channel() -> (Caller, Calls) {
    let ((sender, calls), events) = (mpsc::unbounded_channel(), broadcast::Sender::new(EVENT_BACKLOG));
    (
        Caller { calls: sender, events: events.downgrade() },
        Calls { calls, events, waiting: BTreeMap::new(), next: 0 },
    )
}

pub(crate) fn stopped() -> Error {
    ErrorCode::NotRunning.with("the node has stopped")
}

impl Caller {
    /// The request is made at once, whether or not the future is awaited.
    pub fn call(&self, actor: &str, request: Request) -> impl Future<Output = Result<Reply, Error>> + use<> {
        let (reply, answer) = oneshot::channel();
        let _ = self.calls.send(Call { actor: actor.to_owned(), request, reply });
        async { answer.await.unwrap_or_else(|_| Err(stopped())) }
    }

    pub fn subscribe(&self) -> Option<broadcast::Receiver<Arc<Event>>> {
        self.events.upgrade().map(|events| events.subscribe())
    }

    pub fn emit(&self, event: Event) {
        let _ = self.events.upgrade().map(|events| events.send(Arc::new(event)));
    }
}

impl Calls {
    fn admit(&mut self, Call { actor, request, reply }: Call) -> Input {
        self.next += 1;
        self.waiting.insert(CallId(self.next), reply);
        Input::Call { id: CallId(self.next), actor, request: Box::new(request) }
    }
}

impl Driver {
    /// Returns when the kernel halts, once the ports have closed.
    pub async fn run(mut self, mut calls: Calls) -> Result<(), Error> {
        let started = (self.clock)().mono;
        let mut sample_at = started;
        let result = loop {
            let now = (self.clock)();
            if sample_at <= now.mono {
                sample_at = now.mono + SAMPLE_EVERY;
                let mut vitals = Box::new(self.vitals.lock().clone());
                (self.sampler)(&mut vitals);
                vitals.uptime_seconds = (now.mono - started).as_secs();
                self.kernel.handle(now, Input::Vitals(vitals));
            }
            self.kernel.flush(now);
            if let Some(result) = self.perform(&mut calls) {
                break result;
            }
            // tokio's timers stand still while the machine sleeps, so they are never trusted for long.
            let wait = self.kernel.deadline().map_or(sample_at, |at| at.min(sample_at)) - (self.clock)().mono;
            let first = tokio::select! {
                            biased;
            Some(located) = self.runtimes.next_located() => {
                self.runtimes.on_located(located);
                None
            }
            Some(call) = calls.calls.recv() => Some(calls.admit(call)),
                            Some(input) = self.inputs.next() => Some(input),
                            () = tokio::time::sleep(wait) => None,
                        };
            let now = (self.clock)();
            for input in first.into_iter().chain(self.inputs.waiting(TURN)) {
                self.kernel.handle(now, input);
            }
            for _ in 0..TURN {
                let Ok(call) = calls.calls.try_recv() else { break };
                self.kernel.handle(now, calls.admit(call));
            }
        };
        drop(calls);
        drop(self.blobs);
        let runtimes = self.runtimes.close();
        self.uplinks.network.close().await;
        let files = async { tokio::join!(runtimes, self.store.close(), self.uplinks.log.close()) };
        if tokio::time::timeout(CLOSE, files).await.is_err() {
            tracing::warn!("the disk is still busy, or does not answer; not waiting for it");
        }
        result
    }

    fn perform(&mut self, calls: &mut Calls) -> Option<Result<(), Error>> {
        while let Some(effect) = self.kernel.poll_effect() {
            match effect {
                Effect::Net(command) => {
                    if let NetCommand::PeerPolicy { peer, regard } = &command {
                        self.mesh.set_member(*peer, regard.member);
                    }
                    self.uplinks.network.submit(command);
                }
                Effect::Blob(command) => self.blobs.submit(command),
                Effect::Log(command) => self.uplinks.log.submit(command),
                Effect::Store(batch) => self.store.submit(batch),
                Effect::Runtime { host, command } => self.runtimes.submit(host, command),
                Effect::Reply { id, reply } => {
                    drop(calls.waiting.remove(&id).map(|caller| caller.send(reply)))
                }
                Effect::Event(event) => drop(calls.events.send(Arc::new(event))),
                Effect::Access { host, access } => self.runtimes.follow(host, &access),
                Effect::Distrust(host) => self.runtimes.doors.distrust(host),
                Effect::Halt(result) => return Some(result),
            }
        }
        None
    }
}
