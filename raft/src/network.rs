//! openraft's calls to other logs, as messages that may be lost, repeated or reordered.
//!
//! The durations here are on openraft's clock, which [`pace`](crate::pace) slows.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{AsyncRuntime, EmptyNode, RaftNetworkFactory};
use parking_lot::Mutex;

use crate::executor::{self, Executor, Sleep, Time};
use crate::format::encode_entry;
use crate::message::{Append, Body, Candidacy, Request, Response};
use crate::types::{Snapshot, Types, Vote, Voter};

/// The next heartbeat waits for the last, so a lost one must be given up well within the leader's lease.
const HEARTBEAT_PATIENCE: Duration = Duration::from_millis(150);
/// For a request that waits for a write, beyond the time that the peer says its writes take.
const PATIENCE: Duration = Duration::from_millis(500);
/// A vote that comes late still counts, unless a later election has begun.
const VOTE_PATIENCE: Duration = Duration::from_secs(8);
/// The slowest link, in bytes a second, over which any entry gets through.
const SLOWEST: usize = 512 << 10;
/// The appends to one peer that may be unanswered, and their bytes.
pub(crate) const WINDOW: usize = 32;
const WINDOW_BYTES: usize = 4 << 20;

type Rpc<T> = Result<T, RPCError<Types>>;

/// The messages that tasks have made, and the requests that wait for a response.
#[derive(Clone)]
pub(crate) struct Network(Arc<Mutex<State>>);

struct State {
    next_id: u64,
    outgoing: Vec<Outgoing>,
    waiting: BTreeMap<(Voter, u64), oneshot::Sender<Response>>,
    write_times: BTreeMap<Voter, Duration>,
}

pub(crate) struct Outgoing {
    pub to: Voter,
    pub id: u64,
    pub body: Body,
}

impl Network {
    /// `first_id` is random, so that a response to an earlier start answers nothing in this one.
    pub fn new(first_id: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            next_id: first_id,
            outgoing: Vec::new(),
            waiting: BTreeMap::new(),
            write_times: BTreeMap::new(),
        })))
    }

    pub fn take_outgoing(&self) -> Vec<Outgoing> {
        std::mem::take(&mut self.0.lock().outgoing)
    }

    pub fn respond(&self, to: Voter, id: u64, response: Response) {
        self.0.lock().outgoing.push(Outgoing { to, id, body: Body::Response(response) });
    }

    /// `write_time` is how long the sender's writes take.
    pub fn on_response(&self, from: Voter, id: u64, response: Response, write_time: Duration) {
        let mut state = self.0.lock();
        state.write_times.insert(from, write_time);
        if let Some(sender) = state.waiting.remove(&(from, id)) {
            let _ = sender.send(response);
        }
    }

    fn ask(&self, to: Voter, request: Request) -> Asked {
        let (sender, response) = oneshot::channel();
        let mut state = self.0.lock();
        state.next_id += 1;
        let id = state.next_id;
        state.waiting.insert((to, id), sender);
        state.outgoing.push(Outgoing { to, id, body: Body::Request(request) });
        Asked { network: self.clone(), key: (to, id), response }
    }
}

/// A request that has been sent. Its response is no longer awaited once this is dropped.
struct Asked {
    network: Network,
    key: (Voter, u64),
    response: oneshot::Receiver<Response>,
}

impl Asked {
    async fn wait(mut self, patience: Duration) -> Option<Response> {
        Executor::timeout(patience, &mut self.response).await.ok()?.ok()
    }
}

impl Drop for Asked {
    fn drop(&mut self) {
        self.network.0.lock().waiting.remove(&self.key);
    }
}

fn silence() -> Unreachable<Types> {
    Unreachable::new(&std::io::Error::from(std::io::ErrorKind::TimedOut))
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, to: Voter, _: &EmptyNode) -> Client {
        Client { network: self.clone(), to }
    }
}

pub(crate) struct Client {
    network: Network,
    to: Voter,
}

impl Client {
    async fn canvass(
        &self,
        kind: fn(Candidacy) -> Request,
        rpc: VoteRequest<Types>,
    ) -> Rpc<VoteResponse<Types>> {
        let candidacy = Candidacy {
            vote: rpc.vote.into(),
            last: rpc.last_log_id.map(Into::into),
            asked_by: rpc.leadership_transfer_from.map(Into::into),
        };
        match self.network.ask(self.to, kind(candidacy)).wait(VOTE_PATIENCE).await {
            Some(Response::Voted { vote, granted, last }) => {
                Ok(VoteResponse::new(Vote::from(vote), last.map(Into::into), granted))
            }
            _ => Err(silence().into()),
        }
    }
}

impl NetVote<Types> for Client {
    async fn vote(&mut self, rpc: VoteRequest<Types>, _: RPCOption) -> Rpc<VoteResponse<Types>> {
        self.canvass(Request::Vote, rpc).await
    }

    async fn pre_vote(&mut self, rpc: VoteRequest<Types>, _: RPCOption) -> Rpc<VoteResponse<Types>> {
        self.canvass(Request::PreVote, rpc).await
    }
}

impl NetSnapshot<Types> for Client {
    type SnapshotData = ();

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let request = Request::Install { vote: vote.into(), compaction: (&snapshot.meta).into() };
        // One that is repeated after a slow write is answered at once.
        match self.network.ask(self.to, request).wait(PATIENCE).await {
            Some(Response::Installed(vote)) => Ok(SnapshotResponse::new(vote.into())),
            _ => Err(silence().into()),
        }
    }
}

impl NetTransferLeader<Types> for Client {
    async fn transfer_leader(
        &mut self,
        rpc: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Rpc<TransferLeaderResponse<Types>> {
        let last = rpc.last_log_id().map(|id| (*id).into());
        self.network.ask(
            self.to,
            Request::Transfer { vote: (*rpc.from_leader()).into(), to: *rpc.to_node_id(), last },
        );
        Ok(Ok(()))
    }
}

impl NetBackoff<Types> for Client {
    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(Duration::from_millis(50))))
    }
}

impl NetStreamAppend<Types> for Client {
    fn stream_append<'s, S>(
        &'s mut self,
        input: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Rpc<BoxStream<'s, Rpc<AppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let pipeline =
            Pipeline { client: self, input: Some(input), unanswered: VecDeque::new(), has_begun: false };
        Box::pin(async { Ok(pipeline.boxed()) })
    }
}

/// Sends each append as it comes, and yields the responses in order. It ends at the first that is not a success.
struct Pipeline<'a, S> {
    client: &'a Client,
    input: Option<S>,
    unanswered: VecDeque<Sent>,
    has_begun: bool,
}

struct Sent {
    asked: Asked,
    bytes: usize,
    pipelined: bool,
    /// Since when all before it are answered, and the next look at whether that is too long.
    timeout: Option<(Time, Sleep)>,
}

impl<S> Pipeline<'_, S> {
    fn has_room(&self) -> bool {
        self.unanswered.len() < WINDOW
            && self.unanswered.iter().map(|sent| sent.bytes).sum::<usize>() < WINDOW_BYTES
    }

    fn send(&mut self, rpc: AppendEntriesRequest<Types>) {
        // openraft follows each commit with an empty append. The next entry or heartbeat carries the commit index too.
        if std::mem::replace(&mut self.has_begun, true) && rpc.entries.is_empty() {
            return;
        }
        let pipelined = !self.unanswered.is_empty();
        let append = Append {
            vote: rpc.vote.into(),
            previous: rpc.prev_log_id.map(Into::into),
            entries: rpc.entries.into_iter().map(|entry| encode_entry(entry).to_vec().into()).collect(),
            committed: rpc.leader_commit.map(Into::into),
            pipelined,
        };
        let bytes = append.entries.iter().map(|row| row.len()).sum();
        let asked = self.client.network.ask(self.client.to, Request::Append(append));
        self.unanswered.push_back(Sent { asked, bytes, pipelined, timeout: None });
    }

    /// Nothing, if the oldest append has waited too long.
    fn poll_response(&mut self, context: &mut Context<'_>) -> Poll<Option<Response>> {
        let oldest = &mut self.unanswered[0];
        if let Poll::Ready(response) = oldest.asked.response.poll_unpin(context) {
            return Poll::Ready(response.ok());
        }
        let step = if oldest.bytes == 0 { HEARTBEAT_PATIENCE } else { PATIENCE };
        let (since, timer) = oldest.timeout.get_or_insert_with(|| (executor::now(), Executor::sleep(step)));
        loop {
            ready!(timer.poll_unpin(context));
            // An append that was given up too soon would be sent again with newer entries, which need another write, and
            // so on for ever. It may wait for the write in progress, and then for its own.
            let write_time =
                self.client.network.0.lock().write_times.get(&self.client.to).copied().unwrap_or_default();
            let longer = write_time * 2 + Duration::from_secs((oldest.bytes / SLOWEST) as u64);
            if oldest.bytes == 0 || executor::now() + PATIENCE / 2 >= *since + step + longer {
                return Poll::Ready(None);
            }
            *timer = Executor::sleep(step);
        }
    }
}

impl<S: Stream<Item = AppendEntriesRequest<Types>> + Unpin> Stream for Pipeline<'_, S> {
    type Item = Rpc<AppendResult<Types>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while self.has_room()
            && let Some(input) = &mut self.input
            && let Poll::Ready(next) = input.poll_next_unpin(context)
        {
            match next {
                Some(rpc) => self.send(rpc),
                None => self.input = None,
            }
        }
        if self.unanswered.is_empty() {
            return if self.input.is_some() { Poll::Pending } else { Poll::Ready(None) };
        }
        let response = ready!(self.poll_response(context));
        let pipelined = self.unanswered.pop_front().is_some_and(|sent| sent.pipelined);
        let result = match response {
            Some(Response::Appended(last)) => return Poll::Ready(Some(Ok(Ok(last.map(Into::into))))),
            // The append before a pipelined one has succeeded by now, so a conflict only means that it came second.
            Some(Response::Conflict { at, hint }) if !pipelined => {
                let hint = hint.map(|ids| ConflictHint::new(ids.into_iter().map(Into::into).collect()));
                Ok(Err(AppendError::Conflict { log_id: at.into(), hint }))
            }
            Some(Response::Outvoted(vote)) => Ok(Err(AppendError::HigherVote(vote.into()))),
            _ => Err(silence().into()),
        };
        self.input = None;
        self.unanswered.clear();
        Poll::Ready(Some(result))
    }
}
