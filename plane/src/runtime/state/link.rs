//! A node's way to the state in the ledger. What its instances ask for at about the same time goes in one request.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::oneshot;
use futures::stream::FuturesUnordered;
use moorline_kernel::api::{Reply, Request, StateRequest};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::limits;
use moorline_kernel::model::{Bytes, Fence, Found, KeyWrite, StateBatch, Wanted, Written};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use crate::Plane;
use crate::sys::{Task, stopped};

/// Requests of each sort that are under way. What comes meanwhile shares the next.
const IN_FLIGHT: usize = 3;
/// How long a request is waited for at first, since the controller that has it may be frozen. That doubles, so many times,
/// while the answers are slow.
const FIRST_WAIT: Duration = Duration::from_secs(2);
const DOUBLINGS: u32 = 4;
/// How long a read or a write is tried for.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) type Answerer<A> = oneshot::Sender<Result<A, Error>>;
pub(super) type Queued<Q, A> = (Q, Answerer<A>);

pub(crate) struct StateLink {
    /// These are bounded by the callers that wait.
    reads: mpsc::UnboundedSender<Queued<(Fence, Wanted), Found>>,
    writes: mpsc::UnboundedSender<Queued<StateBatch<Bytes>, Written>>,
    /// It starts at random, so no other node and no other start has the same tags.
    last_tag: AtomicU64,
    _tasks: [Task; 2],
}

/// The controllers, as one node asks them.
struct Controllers {
    plane: Plane,
    machine: NodeId,
    doublings: AtomicU32,
}

impl StateLink {
    pub fn new(plane: &Plane, machine: NodeId, entropy: &[u8; 32]) -> Self {
        let controllers =
            || Controllers { plane: plane.for_machine(machine), machine, doublings: AtomicU32::new(0) };
        let (reads, queued_reads) = mpsc::unbounded_channel();
        let (writes, queued_writes) = mpsc::unbounded_channel();
        let reader = controllers();
        let writer = controllers();
        let read_weight = |_: &_| limits::STATE_ENTRY_COST + limits::ACTOR_KEY_BYTES;
        let write_weight = |batch: &StateBatch<Bytes>| batch.writes.iter().map(KeyWrite::weight).sum();
        let random = blake3::derive_key("moorline/state-tags/1", entropy);
        Self {
            reads,
            writes,
            last_tag: AtomicU64::new(
                u64::from_be_bytes(*random.first_chunk().expect("there are 32 bytes")) >> 1,
            ),
            _tasks: [
                Task::spawn(async move { combine(queued_reads, read_weight, |all| reader.read(all)).await }),
                Task::spawn(
                    async move { combine(queued_writes, write_weight, |all| writer.write(all)).await },
                ),
            ],
        }
    }

    pub fn new_tag(&self) -> u64 {
        self.last_tag.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Fails with `forbidden` if the fence is stale.
    pub async fn read(&self, fence: Fence, wanted: Wanted) -> Result<Found, Error> {
        match persist(&self.reads, (fence, wanted)).await.0? {
            Found::Stale => Err(stale(fence)),
            found => Ok(found),
        }
    }

    /// Also says whether a try that went unanswered may have taken effect.
    pub async fn write(&self, batch: StateBatch<Bytes>) -> (Result<Written, Error>, bool) {
        persist(&self.writes, batch).await
    }
}

pub(super) fn stale(fence: Fence) -> Error {
    ErrorCode::Forbidden.with(format!("the fence {fence} is stale, or its host is no longer trusted"))
}

pub(crate) fn unexpected() -> Error {
    ErrorCode::Incompatible.with("the leader gave an answer of another kind")
}

/// Asks until there is an answer, or an error that waiting would not mend. Also says whether any try is in doubt.
async fn persist<Q: Clone, A>(
    queue: &mpsc::UnboundedSender<Queued<Q, A>>,
    question: Q,
) -> (Result<A, Error>, bool) {
    let began = Instant::now();
    let mut is_in_doubt = false;
    loop {
        let (sender, answer) = oneshot::channel();
        drop(queue.send((question.clone(), sender)));
        let result = answer.await.unwrap_or_else(|_| Err(stopped()));
        let code = result.as_ref().err().map(Error::code);
        is_in_doubt |= matches!(
            code,
            Some(
                ErrorCode::Unconfirmed
                    | ErrorCode::Timeout
                    | ErrorCode::NotRunning
                    | ErrorCode::NotController
            )
        );
        let is_passing = matches!(
            code,
            Some(
                ErrorCode::Unconfirmed
                    | ErrorCode::Timeout
                    | ErrorCode::NoQuorum
                    | ErrorCode::Busy
                    | ErrorCode::NotController
            )
        );
        if !is_passing || began.elapsed() >= PATIENCE {
            return (result, is_in_doubt);
        }
        sleep((began.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(100))).await;
    }
}

/// Takes what already waits behind `first`, up to a page.
pub(super) fn fill_page<Q, A>(
    first: Queued<Q, A>,
    queue: &mut mpsc::UnboundedReceiver<Queued<Q, A>>,
    weight: impl Fn(&Q) -> usize,
) -> (Vec<Q>, Vec<Answerer<A>>) {
    let mut bytes = weight(&first.0);
    let mut page = vec![first];
    while bytes < limits::STATE_PAGE_BYTES
        && let Ok(next) = queue.try_recv()
    {
        bytes += weight(&next.0);
        page.push(next);
    }
    page.into_iter().unzip()
}

/// Has `ask` answer a page of the queue at a time.
async fn combine<Q, A, F: Future<Output = Result<Vec<A>, Error>>>(
    mut queue: mpsc::UnboundedReceiver<Queued<Q, A>>,
    weight: impl Fn(&Q) -> usize,
    ask: impl Fn(Vec<Q>) -> F,
) {
    let mut asked = FuturesUnordered::new();
    loop {
        let first = tokio::select! {
            biased;
            Some(()) = asked.next() => continue,
            first = queue.recv(), if asked.len() < IN_FLIGHT => first,
        };
        let Some(first) = first else { return };
        let (questions, senders) = fill_page(first, &mut queue, &weight);
        let answers = ask(questions);
        asked.push(async move {
            match answers.await {
                Ok(answers) => senders
                    .into_iter()
                    .zip(answers)
                    .for_each(|(sender, answer)| drop(sender.send(Ok(answer)))),
                Err(error) => senders.into_iter().for_each(|sender| drop(sender.send(Err(error.clone())))),
            }
        });
    }
}

impl Controllers {
    async fn read(&self, reads: Vec<(Fence, Wanted)>) -> Result<Vec<Found>, Error> {
        let mut all = Vec::new();
        while all.len() < reads.len() {
            match self
                .ask(StateRequest::Read { machine: self.machine, reads: reads[all.len()..].to_vec() })
                .await?
            {
                Reply::Found(page) if !page.is_empty() => all.extend(page),
                _ => return Err(unexpected()),
            }
        }
        Ok(all)
    }

    async fn write(&self, batches: Vec<StateBatch<Bytes>>) -> Result<Vec<Written>, Error> {
        match self.ask(StateRequest::Write { machine: self.machine, batches }).await? {
            Reply::Written(all) => Ok(all),
            _ => Err(unexpected()),
        }
    }

    async fn ask(&self, request: StateRequest) -> Result<Reply, Error> {
        let doublings = self.doublings.load(Ordering::Relaxed);
        let began = Instant::now();
        let Ok(reply) =
            timeout(FIRST_WAIT * (1 << doublings), self.plane.call(Request::State(request))).await
        else {
            self.doublings.store(DOUBLINGS.min(doublings + 1), Ordering::Relaxed);
            return Err(ErrorCode::Timeout.with("the controllers do not answer"));
        };
        if reply.is_ok() && began.elapsed() < FIRST_WAIT / 4 {
            self.doublings.store(0, Ordering::Relaxed);
        }
        reply
    }
}
