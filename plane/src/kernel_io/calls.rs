//! API calls into a running kernel, and its events on their way out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use moorline_kernel::api::{Event, Principal, Reply, Request};
use moorline_kernel::base::{Error, NodeId};
use moorline_kernel::port::{CallId, Input};
use parking_lot::Mutex;
use tokio::sync::{broadcast, mpsc, oneshot};

use crate::sys::stopped;

/// Events that a reader may fall behind by before it is told that it missed some.
const EVENT_BACKLOG: usize = 8192;

pub(crate) struct Call {
    principal: Principal,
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
    is_controller: Arc<AtomicBool>,
    operators: Arc<Mutex<BTreeSet<NodeId>>>,
}

pub(crate) struct Calls {
    pub calls: mpsc::UnboundedReceiver<Call>,
    pub events: broadcast::Sender<Arc<Event>>,
    pub waiting: BTreeMap<CallId, oneshot::Sender<Result<Reply, Error>>>,
    next: u64,
    is_controller: Arc<AtomicBool>,
    operators: Arc<Mutex<BTreeSet<NodeId>>>,
}

pub(crate) fn channel() -> (Caller, Calls) {
    let (sender, calls) = mpsc::unbounded_channel();
    let events = broadcast::Sender::new(EVENT_BACKLOG);
    let is_controller = Arc::<AtomicBool>::default();
    let operators = Arc::<Mutex<_>>::default();
    (
        Caller {
            calls: sender,
            events: events.downgrade(),
            is_controller: is_controller.clone(),
            operators: operators.clone(),
        },
        Calls { calls, events, waiting: BTreeMap::new(), next: 0, is_controller, operators },
    )
}

impl Caller {
    /// The request is made at once, whether or not the future is awaited.
    pub fn call(&self, actor: &str, request: Request) -> impl Future<Output = Result<Reply, Error>> + use<> {
        self.call_as(Principal::administrator(actor), request)
    }

    pub fn call_as(
        &self,
        principal: Principal,
        request: Request,
    ) -> impl Future<Output = Result<Reply, Error>> + use<> {
        let (reply, answer) = oneshot::channel();
        let _ = self.calls.send(Call { principal, request, reply });
        async { answer.await.unwrap_or_else(|_| Err(stopped())) }
    }

    /// As of the kernel's last turn.
    pub fn is_controller(&self) -> bool {
        self.is_controller.load(Ordering::Relaxed)
    }

    /// Whether the ledger here has the key as an operator's, even one whose access has ended.
    pub fn knows_operator(&self, key: NodeId) -> bool {
        self.is_controller() && self.operators.lock().contains(&key)
    }

    pub fn subscribe(&self) -> Option<broadcast::Receiver<Arc<Event>>> {
        self.events.upgrade().map(|events| events.subscribe())
    }

    pub fn emit(&self, event: Event) {
        let _ = self.events.upgrade().map(|events| events.send(Arc::new(event)));
    }
}

impl Calls {
    pub fn set_controller(&self, is_controller: bool) {
        self.is_controller.store(is_controller, Ordering::Relaxed);
    }

    pub fn set_operators(&self, keys: BTreeSet<NodeId>) {
        *self.operators.lock() = keys;
    }

    pub fn admit(&mut self, Call { principal, request, reply }: Call) -> Input {
        self.next += 1;
        self.waiting.insert(CallId(self.next), reply);
        Input::Call { id: CallId(self.next), principal, request: Box::new(request) }
    }
}
