//! What one controller's log says to another's, and openraft's calls in those terms.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::port::{Input, LogEvent};
use openraft::error::{Fatal, RPCError, RaftError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::{EmptyNode, LogId, RaftNetwork, RaftNetworkFactory, Snapshot, Vote};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::election::ElectionMessage;
use super::format::{Compaction, Position, StoredEntry, StoredVote};
use super::types::{Types, Voter};
use crate::kernel_io::Inbox;

/// How long a request is waited for, beyond the time that its size accounts for.
const PATIENCE: Duration = Duration::from_millis(1400);
/// For this long after an entry, another is expected.
const BUSY: Duration = Duration::from_millis(50);
/// The slowest link, in bytes a second, over which any entry gets through.
const SLOWEST: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    Request(u64, Request),
    Response(u64, Response),
    ElectionMessage(ElectionMessage),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Append {
        vote: StoredVote,
        previous: Option<Position>,
        entries: Vec<StoredEntry>,
        committed: Option<Position>,
    },
    Vote {
        vote: StoredVote,
        last: Option<Position>,
    },
    /// The rows of a snapshot go from kernel to kernel. This only says where the log goes on from.
    Install {
        vote: StoredVote,
        compaction: Compaction,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Response {
    Appended,
    AppendedTo(Option<Position>),
    Conflict,
    Outvoted(StoredVote),
    Voted {
        vote: StoredVote,
        granted: bool,
        last: Option<Position>,
    },
    Installed(StoredVote),
    /// The node is still fetching the ledger.
    NotYet,
}

type Waiting = BTreeMap<(Voter, u64), oneshot::Sender<Response>>;

/// The way out, and the requests that wait for a response.
#[derive(Clone)]
pub(super) struct Outbox {
    inbox: Inbox,
    next: Arc<AtomicU64>,
    waiting: Arc<Mutex<Waiting>>,
}

impl Outbox {
    /// `first` is random, so that a response to an earlier start answers nothing in this one.
    pub fn new(inbox: Inbox, first: u64) -> Self {
        Self { inbox, next: Arc::new(first.into()), waiting: Arc::default() }
    }

    pub fn send(&self, to: Voter, note: &Note) -> usize {
        let bytes = codec::encode(Kind::RaftMessage, note);
        let length = bytes.len();
        if let Some(to) = to.id() {
            self.inbox.send(Input::Log(LogEvent::Send { to, bytes }));
        }
        length
    }

    fn ask(&self, to: Voter, request: Request) -> Asked {
        let id = self.next.fetch_add(1, Ordering::Relaxed);
        let (sender, response) = oneshot::channel();
        let mut waiting = self.waiting.lock();
        waiting.retain(|_, sender| !sender.is_closed());
        waiting.insert((to, id), sender);
        let length = self.send(to, &Note::Request(id, request));
        Asked { response, until: Instant::now() + PATIENCE + Duration::from_secs((length / SLOWEST) as u64) }
    }

    pub fn answer(&self, from: Voter, id: u64, response: Response) {
        let _ = self.waiting.lock().remove(&(from, id)).map(|sender| sender.send(response));
    }
}

struct Asked {
    response: oneshot::Receiver<Response>,
    until: Instant,
}

impl Asked {
    async fn wait(&mut self) -> Option<Response> {
        tokio::time::timeout_at(self.until, &mut self.response).await.ok()?.ok()
    }
}

/// Identifies the entries of an append.
type Span = (Vote<Voter>, Option<LogId<Voter>>, LogId<Voter>);

pub(super) struct Client {
    outbox: Outbox,
    to: Voter,
    /// openraft gives up on any call after one heartbeat interval, and makes it again. An append that
    /// needs longer, for its size or a slow disk, is waited for again instead of being sent again.
    appending: Option<(Span, Asked)>,
    /// The last entries that it took, and when.
    appended: Option<(Span, Instant)>,
}

type Rpc<T> = Result<T, RPCError<Voter, EmptyNode, RaftError<Voter>>>;

fn silence() -> Unreachable {
    Unreachable::new(&std::io::Error::from(std::io::ErrorKind::TimedOut))
}

impl RaftNetworkFactory<Types> for Outbox {
    type Network = Client;

    async fn new_client(&mut self, to: Voter, _: &EmptyNode) -> Client {
        Client { outbox: self.clone(), to, appending: None, appended: None }
    }
}

impl RaftNetwork<Types> for Client {
    async fn append_entries(
        &mut self,
        rpc: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Rpc<AppendEntriesResponse<Voter>> {
        // openraft follows each commit with an empty append, which the next entry would have to wait
        // behind. That entry, or the next heartbeat, carries the commit index as well.
        let just_took = |((vote, _, last), at): (Span, Instant)| {
            (vote, Some(last)) == (rpc.vote, rpc.prev_log_id) && at.elapsed() < BUSY
        };
        if rpc.entries.is_empty() && self.appended.is_some_and(just_took) {
            return Ok(AppendEntriesResponse::Success);
        }
        let span = rpc.entries.last().map(|last| (rpc.vote, rpc.prev_log_id, last.log_id));
        let ask = || {
            let previous = rpc.prev_log_id.map(Into::into);
            let committed = rpc.leader_commit.map(Into::into);
            let entries = rpc.entries.into_iter().map(Into::into).collect();
            self.outbox
                .ask(self.to, Request::Append { vote: (&rpc.vote).into(), previous, entries, committed })
        };
        let earlier =
            self.appending.take().filter(|(same, asked)| Some(*same) == span && Instant::now() < asked.until);
        let mut asked = earlier.map_or_else(ask, |(_, asked)| asked);
        let response = match span {
            Some(span) => self.appending.insert((span, asked)).1.wait().await,
            None => asked.wait().await,
        };
        self.appending = None;
        self.appended =
            span.filter(|_| matches!(response, Some(Response::Appended))).map(|span| (span, Instant::now()));
        match response {
            Some(Response::Appended) => Ok(AppendEntriesResponse::Success),
            Some(Response::AppendedTo(last)) => {
                Ok(AppendEntriesResponse::PartialSuccess(last.map(Into::into)))
            }
            Some(Response::Conflict) => Ok(AppendEntriesResponse::Conflict),
            Some(Response::Outvoted(vote)) => Ok(AppendEntriesResponse::HigherVote(vote.into())),
            _ => Err(silence().into()),
        }
    }

    async fn vote(&mut self, rpc: VoteRequest<Voter>, _: RPCOption) -> Rpc<VoteResponse<Voter>> {
        let request = Request::Vote { vote: (&rpc.vote).into(), last: rpc.last_log_id.map(Into::into) };
        match self.outbox.ask(self.to, request).wait().await {
            Some(Response::Voted { vote, granted, last }) => Ok(VoteResponse {
                vote: vote.into(),
                vote_granted: granted,
                last_log_id: last.map(Into::into),
            }),
            _ => Err(silence().into()),
        }
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote<Voter>,
        snapshot: Snapshot<Types>,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Voter>, StreamingError<Types, Fatal<Voter>>> {
        let request = Request::Install { vote: (&vote).into(), compaction: (&snapshot.meta).into() };
        match self.outbox.ask(self.to, request).wait().await {
            Some(Response::Installed(vote)) => Ok(SnapshotResponse::new(vote.into())),
            _ => Err(silence().into()),
        }
    }
}
