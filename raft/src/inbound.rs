//! Other logs' requests, on their way to openraft.

use std::collections::BTreeMap;
use std::sync::Arc;

use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest, VoteResponse};

use crate::executor::Executor;
use crate::format::decode_entry;
use crate::machine::Raft;
use crate::message::{Append, Candidacy, Request, Response};
use crate::network::{Network, WINDOW};
use crate::types::{LeaderId, LogId, Snapshot, Types, Vote, Voter};

/// Requests that may wait for the disk. Further ones are dropped.
const REQUESTS: usize = 4 * WINDOW;

/// A place in the log of a leader.
type Place = (LeaderId, Option<LogId>);

pub(crate) struct Inbound {
    raft: Raft,
    network: Network,
    /// Each request that openraft has yet to answer holds a clone.
    unanswered: Arc<()>,
    /// How far the appends reach that openraft has been given.
    reached: Option<Place>,
    /// Appends that have overtaken the one before, which a short message does to a long one. openraft would refuse
    /// them, and the leader would begin again.
    early: BTreeMap<Place, (Voter, u64, Append)>,
}

impl Inbound {
    pub fn new(raft: Raft, network: Network) -> Self {
        Self { raft, network, unanswered: Arc::new(()), reached: None, early: BTreeMap::new() }
    }

    pub fn on_request(&mut self, executor: &Executor, from: Voter, id: u64, request: Request) {
        let raft = self.raft.clone();
        match request {
            Request::Append(append) => {
                let after = (Vote::from(append.vote).leader_id, append.previous.map(LogId::from));
                if append.pipelined && Some(after) > self.reached {
                    if self.early.len() == WINDOW {
                        self.early.pop_first();
                    }
                    self.early.insert(after, (from, id, append));
                    return;
                }
                self.append(executor, from, id, append);
                while let Some(next) =
                    self.early.first_entry().filter(|next| Some(*next.key()) <= self.reached)
                {
                    let (from, id, append) = next.remove();
                    self.append(executor, from, id, append);
                }
            }
            Request::PreVote(candidacy) => self.serve(executor, from, id, async move {
                raft.pre_vote(candidacy.into()).await.ok().map(voted)
            }),
            Request::Vote(candidacy) => self
                .serve(executor, from, id, async move { raft.vote(candidacy.into()).await.ok().map(voted) }),
            Request::Install { vote, compaction } => self.serve(executor, from, id, async move {
                let snapshot = Snapshot { meta: compaction.into(), snapshot: () };
                let installed = raft.install_full_snapshot(vote.into(), snapshot).await.ok()?;
                Some(Response::Installed(installed.vote.into()))
            }),
            Request::Transfer { vote, to, last } => self.serve(executor, from, id, async move {
                let request = TransferLeaderRequest::new(vote.into(), to, last.map(Into::into));
                let _ = raft.handle_transfer_leader(request).await;
                None
            }),
        }
    }

    fn append(&mut self, executor: &Executor, from: Voter, id: u64, append: Append) {
        let Ok(entries) = append.entries.iter().map(|row| decode_entry(row)).collect() else {
            return tracing::warn!(%from, "an entry from another controller's log cannot be read");
        };
        let request = AppendEntriesRequest::<Types> {
            vote: append.vote.into(),
            prev_log_id: append.previous.map(Into::into),
            entries,
            leader_commit: append.committed.map(Into::into),
        };
        self.reached = self.reached.max(Some((request.vote.leader_id, request.last_log_id())));
        let raft = self.raft.clone();
        self.serve(executor, from, id, async move {
            Some(match raft.append_entries(request).await.ok()? {
                Ok(last) => Response::Appended(last.map(Into::into)),
                Err(AppendError::Conflict { log_id, hint }) => {
                    let hint = hint.map(|hint| hint.log_ids.into_iter().map(Into::into).collect());
                    Response::Conflict { at: log_id.into(), hint }
                }
                Err(AppendError::HigherVote(vote)) => Response::Outvoted(vote.into()),
            })
        });
    }

    fn serve(
        &self,
        executor: &Executor,
        from: Voter,
        id: u64,
        work: impl Future<Output = Option<Response>> + Send + 'static,
    ) {
        if Arc::strong_count(&self.unanswered) > REQUESTS {
            return;
        }
        let network = self.network.clone();
        let unanswered = self.unanswered.clone();
        executor.add(async move {
            if let Some(response) = work.await {
                network.respond(from, id, response);
            }
            drop(unanswered);
        });
    }
}

impl From<Candidacy> for VoteRequest<Types> {
    fn from(Candidacy { vote, last, asked_by }: Candidacy) -> Self {
        Self {
            vote: vote.into(),
            last_log_id: last.map(Into::into),
            leadership_transfer_from: asked_by.map(Into::into),
        }
    }
}

fn voted(response: VoteResponse<Types>) -> Response {
    let last = response.last_log_id.map(Into::into);
    Response::Voted { vote: response.vote.into(), granted: response.vote_granted, last }
}
