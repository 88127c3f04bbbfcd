//! The shards that run on this node, and the way in to them.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};

use futures::channel::oneshot;
use futures::future::BoxFuture;
use moorline_kernel::access::{Opening, StreamRequest};
use moorline_kernel::base::{Error, ErrorCode, Name, NodeId};
use moorline_kernel::model::{Fence, Template, check_key, shard_of};
use parking_lot::Mutex;
use tokio::io::BufReader;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::frames::{self, Answer, Call, Outbox};
use crate::mesh::{self, Accesses, Pipe, StreamHandler};

/// Bytes of the calls that a node has taken and not answered. Each counts for `CALL_COST` beside its request.
const HELD_BYTES: usize = 256 << 20;
const CALL_COST: usize = 1 << 10;

pub(crate) struct Shards {
    accesses: Accesses,
    running: Mutex<BTreeMap<Fence, Running>>,
    held: Arc<Semaphore>,
    port: Name,
}

#[derive(Clone)]
struct Running {
    host: NodeId,
    replica: u32,
    shards: u32,
    /// Bounded by `held`.
    calls: mpsc::UnboundedSender<Delivery>,
}

/// A call that has reached its shard. It is answered when it is dropped, if not before.
pub(crate) struct Delivery {
    pub call: Call,
    sender: Option<Sender>,
    has_begun: bool,
    _held: Option<OwnedSemaphorePermit>,
}

enum Sender {
    Local(oneshot::Sender<Answer>),
    Remote(Weak<Outbox>, u64),
}

impl Shards {
    pub fn new(accesses: Accesses) -> Self {
        Self {
            accesses,
            running: Mutex::default(),
            held: Semaphore::new(HELD_BYTES).into(),
            port: Name::lossy(Template::ACTOR_PORT),
        }
    }

    /// The shard is here until the receiver is closed.
    pub fn open(
        &self,
        host: NodeId,
        fence: Fence,
        replica: u32,
        shards: u32,
    ) -> mpsc::UnboundedReceiver<Delivery> {
        let (calls, receiver) = mpsc::unbounded_channel();
        let mut running = self.running.lock();
        running.retain(|_, shard| !shard.calls.is_closed());
        running.insert(fence, Running { host, replica, shards, calls });
        receiver
    }

    /// A call from this node itself.
    pub(super) fn call(&self, me: NodeId, call: Call) -> oneshot::Receiver<Answer> {
        let (sender, answer) = oneshot::channel();
        self.deliver(me, call, Sender::Local(sender));
        answer
    }

    fn deliver(&self, peer: NodeId, call: Call, sender: Sender) {
        let shard = self.running.lock().get(&call.shard).cloned();
        let mut delivery = Delivery { call, sender: Some(sender), has_begun: false, _held: None };
        let Some(shard) = shard else { return };
        match self.admit(peer, &shard, &delivery.call) {
            Ok(held) => {
                delivery._held = Some(held);
                drop(shard.calls.send(delivery));
            }
            // The kernel has yet to publish the instance, or has withdrawn it.
            Err(error) if matches!(error.code(), ErrorCode::Unreachable | ErrorCode::NotRunning) => {}
            Err(error) => delivery.answer(Answer::refused(error)),
        }
    }

    fn admit(&self, peer: NodeId, shard: &Running, call: &Call) -> Result<OwnedSemaphorePermit, Error> {
        let opening = Opening { instance: call.shard, port: self.port.clone(), caller: call.caller };
        self.accesses.of(shard.host)?.permits(peer, &opening)?;
        check_key(&call.key)?;
        // One key has one activation only if every caller picks the same shard for it.
        if shard_of(&call.key, shard.shards) != shard.replica {
            return Err(ErrorCode::Invalid.with("that key is not of this shard"));
        }
        let held = self.held.clone().try_acquire_many_owned((CALL_COST + call.request.len()) as u32);
        held.map_err(|_| ErrorCode::Busy.with("the actor's node has as many calls as it takes"))
    }

    async fn serve_stream(&self, peer: NodeId, mut pipe: Pipe) -> io::Result<()> {
        mesh::send(&mut pipe, &Ok::<(), Error>(())).await?;
        let (reader, writer) = tokio::io::split(pipe);
        let outbox = Arc::<Outbox>::default();
        let receive = async {
            let mut reader = BufReader::with_capacity(64 << 10, reader);
            let mut buffer = Vec::new();
            loop {
                outbox.room().await;
                let (number, call) = frames::read(&mut reader, &mut buffer).await?;
                self.deliver(peer, call, Sender::Remote(Arc::downgrade(&outbox), number));
            }
        };
        tokio::select! {
            biased;
            result = outbox.send_to(writer) => result,
            result = receive => result,
        }
    }
}

impl StreamHandler for Shards {
    fn serve(&self, peer: NodeId, _: StreamRequest, pipe: Pipe) -> BoxFuture<'_, ()> {
        Box::pin(async move { drop(self.serve_stream(peer, pipe).await) })
    }
}

impl Delivery {
    /// The actor is about to see it.
    pub fn begin(&mut self) {
        self.has_begun = true;
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub fn answer(mut self, answer: Answer) {
        self.send(answer);
    }

    fn send(&mut self, answer: Answer) {
        match self.sender.take() {
            Some(Sender::Local(sender)) => drop(sender.send(answer)),
            Some(Sender::Remote(outbox, number)) if let Some(outbox) = outbox.upgrade() => {
                outbox.push(number, &answer)
            }
            Some(Sender::Remote(..)) | None => {}
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.send(if self.has_begun { Answer::Lost } else { Answer::Moved });
    }
}
