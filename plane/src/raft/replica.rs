//! A running log: carries the kernel's commands, and other logs' requests, to openraft.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::LogStart;
use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::base::{Error, NodeId};
use moorline_kernel::port::{Input, LogCommand, LogEvent, Members};
use openraft::error::Fatal;
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, VoteRequest};
use openraft::{ChangeMembers, Config, EmptyNode, Raft, RaftMetrics, ServerState, SnapshotPolicy};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::election::{self, Action, Election, Facts};
use super::format::Meta;
use super::machine::{self, Machine};
use super::network::{Note, Outbox, Request, Response};
use super::runtime::quietly;
use super::storage::Storage;
use super::types::{Types, Voter};
use crate::kernel_io::Inbox;
use crate::sys::state_files;
use crate::sys::{Task, blocking};

/// Entries that gather before the log is compacted. As many are kept for a controller that lags.
const COMPACT_EVERY: u64 = 256;
/// A log of more bytes than this keeps only the entries of the last few seconds, however few those are.
const HEAVY: u64 = 2 << 20;
const HEAVY_KEEPS: Duration = Duration::from_secs(10);
/// How long a write may take before the disk counts as hung. With no other controller to take over, that is nearly
/// as long as a caller waits.
const HUNG: Duration = Duration::from_secs(3);
const HUNG_ALONE: Duration = Duration::from_secs(8);
/// Requests of other logs that may wait for the disk. Further ones are dropped.
const REQUESTS: usize = 32;

pub(super) struct Replica {
    me: Voter,
    raft: Raft<Types>,
    metrics: watch::Receiver<RaftMetrics<Voter, EmptyNode>>,
    storage: Storage,
    machine: Machine,
    outbox: Outbox,
    election: Election,
    inbox: Inbox,
    /// The last entry that the store's ledger includes.
    stored: u64,
    /// What the store included at that time, while the log is heavy.
    shedding: Option<(u64, Instant)>,
    requests: JoinSet<()>,
    /// The members that the kernel asked for in a term, and the step towards them that is under way.
    wanted: Option<(u64, Members)>,
    changing: Option<Task>,
}

fn config() -> Config {
    let lease = election::SILENCE.as_millis() as u64 - 100;
    Config {
        cluster_name: "moorline".into(),
        enable_tick: false,
        // openraft's ticks are off, so these only bound a call, and how long a voter refuses other candidates.
        heartbeat_interval: lease - 2,
        election_timeout_min: lease - 1,
        election_timeout_max: lease,
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: COMPACT_EVERY,
        ..Config::default()
    }
}

impl Replica {
    pub async fn open(path: &Path, me: NodeId, start: LogStart, inbox: Inbox) -> Result<Self, Error> {
        let failed = |error: &dyn std::fmt::Display| state_files::damaged(path, error);
        let owned = path.to_owned();
        let storage = blocking(move || Storage::open(&owned, start)).await?;
        storage.finish_install().await.map_err(|error| failed(&error))?;
        let machine = Machine::new(storage.clone(), inbox.clone());
        let stored = start.applied.index;
        let last = storage.last_id().map_or(0, |id| id.index);
        // One of several controllers may have fetched a ledger that is ahead of its log.
        if stored < machine.compacted() || (start.alone && stored > last) {
            return Err(failed(&format_args!("it does not continue from {} beside it", state_files::STORE)));
        }
        let random = crate::sys::random_number()?;
        let me = Voter::from(me);
        let outbox = Outbox::new(inbox.clone(), random >> 1);
        let raft =
            quietly(Raft::new(me, Arc::new(config()), outbox.clone(), storage.clone(), machine.clone()))
                .await;
        let raft = raft.map_err(|error| failed(&error))?;
        let founding = start.alone && !raft.is_initialized().await.map_err(|error| failed(&error))?;
        if founding {
            raft.initialize(BTreeSet::from([me])).await.map_err(|error| failed(&error))?;
        }
        let election = Election::new(Instant::now(), random, start.alone && !founding);
        let metrics = raft.metrics();
        let requests = JoinSet::new();
        Ok(Self {
            me,
            raft,
            metrics,
            storage,
            machine,
            outbox,
            election,
            inbox,
            stored,
            shedding: None,
            requests,
            wanted: None,
            changing: None,
        })
    }

    /// Runs until there are no more commands, or until one that ends this log, which is returned.
    pub async fn run(
        mut self,
        commands: &mut mpsc::UnboundedReceiver<LogCommand>,
    ) -> Result<Option<LogCommand>, Fatal<Voter>> {
        let result = self.serve(commands).await;
        // A write that waits for the disk holds up openraft, until the database gives it up.
        let _ = tokio::time::timeout(election::SILENCE, quietly(self.raft.shutdown())).await;
        self.storage.close().await;
        result
    }

    async fn serve(
        &mut self,
        commands: &mut mpsc::UnboundedReceiver<LogCommand>,
    ) -> Result<Option<LogCommand>, Fatal<Voter>> {
        loop {
            self.metrics.borrow_and_update().running_state.clone()?;
            let wake_at = self.election.step(Instant::now(), &self.facts());
            for action in std::mem::take(&mut self.election.actions) {
                match action {
                    Action::Send(to, message) => _ = self.outbox.send(to, &Note::ElectionMessage(message)),
                    Action::Elect => self.raft.trigger().elect().await?,
                    // While the disk fails, heartbeats would only pile up behind the stuck write.
                    Action::Heartbeat if self.storage.failure().is_some() => {}
                    Action::Heartbeat => self.raft.trigger().heartbeat().await?,
                    Action::Tell(event) => {
                        let leading = matches!(event, LogEvent::Leading { .. });
                        self.inbox.send(Input::Log(event));
                        if leading {
                            self.machine.announce_members();
                        }
                    }
                }
            }
            self.change_members();
            self.shed_weight().await?;
            tokio::select! {
                biased;
                command = commands.recv() => match command {
                    None | Some(LogCommand::Erase | LogCommand::SetAside { .. } | LogCommand::Open { .. }) => return Ok(command),
                    Some(command) => self.obey(command).await?,
                },
                changed = self.metrics.changed() => changed.map_err(|_| Fatal::Stopped)?,
                () = tokio::time::sleep_until(wake_at) => {}
            }
        }
    }

    /// Drops the entries of a heavy log that the store has had for a while.
    async fn shed_weight(&mut self) -> Result<(), Fatal<Voter>> {
        let now = Instant::now();
        if self.storage.bytes() <= HEAVY {
            self.shedding = None;
        } else if let Some((index, _)) = self.shedding.filter(|(_, since)| *since + HEAVY_KEEPS <= now) {
            // The snapshot that was asked for then covers them by now.
            self.raft.trigger().purge_log(index).await?;
            self.shedding = None;
        } else if self.shedding.is_none() {
            self.shedding = Some((self.stored, now));
            if self.stored > self.machine.compacted() {
                self.machine.allow_compaction(self.stored);
                self.raft.trigger().snapshot().await?;
            }
        }
        Ok(())
    }

    fn facts(&self) -> Facts {
        let metrics = self.metrics.borrow();
        let vote = self.storage.vote();
        let membership = metrics.membership_config.membership();
        let members: BTreeSet<_> = membership.nodes().map(|(id, _)| *id).collect();

        let patience = if members.len() > 1 { HUNG } else { HUNG_ALONE };
        let hung = || self.storage.has_hung_for(patience).then(|| "the disk does not answer".to_owned());
        Facts {
            me: self.me,
            vote,
            leads: metrics.state == ServerState::Leader && metrics.vote == vote,
            last: self.storage.last_id(),
            voters: membership.get_joint_config().clone(),
            stalled: self.storage.failure().or_else(hung),
            members: members.into_iter().chain([self.me]).collect(),
        }
    }

    async fn obey(&mut self, command: LogCommand) -> Result<(), Fatal<Voter>> {
        match command {
            LogCommand::Propose(bytes) => drop(self.raft.client_write_ff(bytes).await?),
            LogCommand::Confirm { id, term } => {
                self.election.confirm(Instant::now(), &self.facts(), id, term)
            }
            // A leader that had begun its own removal, and crashed, could neither stand nor be outvoted.
            LogCommand::SetMembers { members, .. }
                if !members.voters.iter().any(|id| Voter::from(*id) == self.me) =>
            {
                self.wanted = None;
                self.election.give_way(Instant::now());
            }
            LogCommand::SetMembers { term, members } => self.wanted = Some((term, members)),
            LogCommand::Compact { index } => {
                self.stored = self.stored.max(index);
                if index >= self.machine.compacted() + COMPACT_EVERY {
                    self.machine.allow_compaction(index);
                    self.raft.trigger().snapshot().await?;
                }
            }
            LogCommand::Receive { from, bytes } => match codec::decode(Kind::RaftMessage, &bytes) {
                Ok(Note::ElectionMessage(message)) => {
                    self.election.on_message(Instant::now(), &self.facts(), from.into(), message)
                }
                Ok(Note::Response(id, response)) => self.outbox.answer(from.into(), id, response),
                Ok(Note::Request(id, request)) => self.on_request(from.into(), id, request),
                Err(error) => {
                    tracing::warn!(%from, %error, "a message from another controller's log cannot be read")
                }
            },
            LogCommand::Open { .. } | LogCommand::SetAside { .. } | LogCommand::Erase => {
                unreachable!("they end the replica")
            }
        }
        Ok(())
    }

    fn on_request(&mut self, from: Voter, id: u64, request: Request) {
        while self.requests.try_join_next().is_some() {}
        if matches!(&request, Request::Install { compaction, .. } if compaction.index() > self.stored) {
            self.inbox.send(Input::Log(LogEvent::Behind));
            self.outbox.send(from, &Note::Response(id, Response::NotYet));
        } else if self.requests.len() < REQUESTS {
            let raft = self.raft.clone();
            let storage = self.storage.clone();
            let outbox = self.outbox.clone();
            self.requests.spawn(async move {
                if let Some(response) = quietly(respond(&raft, &storage, request)).await {
                    outbox.send(from, &Note::Response(id, response));
                }
            });
        }
    }

    /// Takes the next step towards the wanted members. A node is a learner before it is a voter.
    fn change_members(&mut self) {
        let metrics = self.metrics.borrow();
        self.wanted
            .take_if(|(term, _)| *term != metrics.current_term || metrics.state != ServerState::Leader);
        let Some((_, wanted)) =
            self.wanted.as_ref().filter(|_| self.changing.as_ref().is_none_or(|task| task.0.is_finished()))
        else {
            return;
        };
        let keys = |ids: &BTreeSet<NodeId>| ids.iter().map(|id| Voter::from(*id)).collect::<BTreeSet<_>>();
        let voters = keys(&wanted.voters);
        let membership = metrics.membership_config.membership();
        let (all, present): (_, BTreeSet<_>) =
            (&voters | &keys(&wanted.learners), membership.nodes().map(|(id, _)| *id).collect());
        let step = if !all.is_subset(&present) {
            ChangeMembers::AddNodes((&all - &present).into_iter().map(|id| (id, EmptyNode {})).collect())
        } else if membership.get_joint_config()[..] != *std::slice::from_ref(&voters) {
            ChangeMembers::ReplaceAllVoters(voters)
        } else if present != all {
            ChangeMembers::RemoveNodes(&present - &all)
        } else {
            self.wanted = None;
            return;
        };
        let raft = self.raft.clone();
        self.changing = Some(Task::spawn(async move {
            if let Err(error) = quietly(raft.change_membership(step, false)).await {
                tracing::debug!(%error, "the members could not be changed yet");
                tokio::time::sleep(election::SILENCE / 10).await;
            }
        }));
    }
}

async fn respond(raft: &Raft<Types>, storage: &Storage, request: Request) -> Option<Response> {
    Some(match request {
        Request::Append { vote, previous, entries, committed } => {
            let request = AppendEntriesRequest {
                vote: vote.into(),
                prev_log_id: previous.map(Into::into),
                entries: entries.into_iter().map(Into::into).collect(),
                leader_commit: committed.map(Into::into),
            };
            match raft.append_entries(request).await.ok()? {
                AppendEntriesResponse::Success => Response::Appended,
                AppendEntriesResponse::PartialSuccess(last) => Response::AppendedTo(last.map(Into::into)),
                AppendEntriesResponse::Conflict => Response::Conflict,
                AppendEntriesResponse::HigherVote(vote) => Response::Outvoted((&vote).into()),
            }
        }
        Request::Vote { vote, last } => {
            let voted = raft.vote(VoteRequest::new(vote.into(), last.map(Into::into))).await.ok()?;
            let last = voted.last_log_id.map(Into::into);
            Response::Voted { vote: (&voted.vote).into(), granted: voted.vote_granted, last }
        }
        Request::Install { vote, compaction } => {
            // openraft drops the old entries before it installs, and a crash in between must find this.
            storage.record_compaction(compaction.clone()).await.ok()?;
            let installed =
                raft.install_full_snapshot(vote.into(), machine::snapshot(Meta::from(compaction))).await;
            Response::Installed((&installed.ok()?.vote).into())
        }
    })
}
