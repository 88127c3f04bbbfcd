//! A running log: carries the kernel's commands, other logs' messages and the disk's replies to openraft.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use moorline_kernel::base::codec::Kind;
use moorline_kernel::base::{ErrorCode, Instant, NodeId};
use moorline_kernel::format::numbered;
use moorline_kernel::port::{LogCommand, LogEvent};
use openraft::async_runtime::WatchReceiver;
use openraft::entry::RaftEntry;
use openraft::storage::{RaftLogStorage, RaftLogStorageExt};
use openraft::{Config, LinearizerOption, RaftLogReader, ServerState, SnapshotPolicy};

use crate::disk::DiskReply;
use crate::executor::Executor;
use crate::format::Head;
use crate::health::DiskHealth;
use crate::inbound::Inbound;
use crate::leadership::{Facts, Leadership, SILENCE};
use crate::machine::{Machine, Raft};
use crate::members::{MemberChanges, voters};
use crate::message::{Body, Message, Request, Response};
use crate::network::{Network, Outgoing};
use crate::output::{Output, Outputs};
use crate::pace::{Measures, Pace};
use crate::storage::Storage;
use crate::types::{Data, Entry, LeaderId, LogId, Membership, Metrics, Types, Vote, Voter, is_quorum};

/// On openraft's clock. A follower refuses other candidates for one lease after a heartbeat, and stands itself up to one
/// lease later. A leader stops taking proposals after only one, so its clock runs at half the speed: both then give
/// each other up after the same silence.
const LEASE: Duration = SILENCE.checked_div(LEADER_STRETCH).unwrap();
const LEADER_STRETCH: u32 = 2;
const HEARTBEAT: Duration = Duration::from_millis(100);
const SOONEST_ELECTION: Duration = Duration::from_millis(400);
/// A heavy log keeps only the entries of so long, however few those are.
const HEAVY_KEEPS: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Settings {
    pub me: NodeId,
    /// The last entry that the store's ledger includes.
    pub stored: u64,
    /// If the log is empty, it begins with these voters. Without any, it waits to be added.
    pub founders: BTreeSet<NodeId>,
    /// Fresh for each start.
    pub random: u64,
    /// Entries that gather before the log is compacted. As many are kept for a controller that lags.
    pub compact_every: u64,
    /// Of the newest entries, which are read without the disk.
    pub cache_bytes: usize,
    /// A log with more than this is heavy.
    pub heavy_bytes: u64,
}

impl Settings {
    pub fn new(me: NodeId, stored: u64, founders: BTreeSet<NodeId>, random: u64) -> Self {
        Self { me, stored, founders, random, compact_every: 256, cache_bytes: 1 << 20, heavy_bytes: 2 << 20 }
    }

    fn config(&self) -> Config {
        let lease = LEASE.as_millis() as u64;
        let config = Config {
            cluster_name: "moorline".into(),
            heartbeat_interval: HEARTBEAT.as_millis() as u64,
            election_timeout_min: SOONEST_ELECTION.as_millis() as u64,
            election_timeout_max: lease,
            enable_pre_vote: Some(true),
            // A leader that hears no quorum falls silent by turns, so that those who still hear it can elect another.
            quorum_loss_probe_interval: Some(2 * lease),
            // It would stand without a pre-vote, and depose whoever has led since.
            enable_leader_restore: Some(false),
            // A disk can damage its last write.
            allow_log_reversion: Some(true),
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: self.compact_every,
            ..Config::default()
        };
        config.validate().expect("the timeouts fit each other")
    }
}

/// One controller's log.
///
/// Give it any number of commands and replies, then call [`flush`](Self::flush), take its outputs, and flush again by
/// its [`deadline`](Self::deadline) at the latest. It is closed by dropping it, as a crash would.
pub struct Replica {
    settings: Settings,
    now: Instant,
    executor: Executor,
    /// What real time is divided by for openraft's clock. Without it, that clock stands still.
    slowdown: Option<u32>,
    core: Core,
    outputs: Outputs,
    storage: Storage,
    machine: Machine,
    network: Network,
    pace: Pace,
    health: DiskHealth,
    leadership: Leadership,
    member_changes: MemberChanges,
    /// The keys of those that have been sent something. Checking one takes longer than the rest of sending.
    keys: BTreeMap<Voter, Option<NodeId>>,
    /// What the store included when a compaction was last asked for.
    compacting: u64,
    /// What the store included at that time, while the log is heavy.
    shedding: Option<(u64, Instant)>,
}

enum Core {
    /// openraft is reading the log. These commands wait for that.
    Opening(oneshot::Receiver<Result<Raft, String>>, Vec<LogCommand>),
    Open(Box<Open>),
    Failed,
}

struct Open {
    raft: Raft,
    metrics: openraft::type_config::alias::WatchReceiverOf<Types, Metrics>,
    inbound: Inbound,
}

impl Replica {
    /// Nothing, if the log does not continue from the store.
    pub fn open(now: Instant, settings: Settings, head: Head) -> Option<Self> {
        // One of several controllers may have fetched a ledger that is ahead of its log.
        let is_ahead = settings.founders.len() == 1 && settings.stored > head.last.map_or(0, |id| id.index);
        if settings.stored < head.compacted() || is_ahead {
            return None;
        }
        let outputs = Outputs::default();
        let storage = Storage::new(head, outputs.clone());
        let machine = Machine::new(storage.clone(), outputs.clone(), settings.stored);
        let network = Network::new(settings.random >> 1);
        let executor = Executor::seeded(settings.random);
        let (sender, opened) = oneshot::channel();
        let opening = open(settings.clone(), network.clone(), storage.clone(), machine.clone());
        executor.add(async { drop(sender.send(opening.await.map_err(|error| error.to_string()))) });
        Some(Self {
            leadership: Leadership::new(settings.me.into()),
            settings,
            now,
            executor,
            slowdown: Some(1),
            core: Core::Opening(opened, Vec::new()),
            outputs,
            storage,
            machine,
            network,
            pace: Pace::default(),
            health: DiskHealth::default(),
            member_changes: MemberChanges::default(),
            keys: BTreeMap::new(),
            compacting: 0,
            shedding: None,
        })
    }

    fn set_time(&mut self, now: Instant) {
        if let Some(slowdown) = self.slowdown {
            self.executor.advance((now - self.now) / slowdown);
        }
        self.now = self.now.max(now);
    }

    /// `Open`, `Erase` and `SetAside` are for its owner, and do nothing here.
    pub fn command(&mut self, now: Instant, command: LogCommand) {
        self.set_time(now);
        let raft = match &mut self.core {
            Core::Open(open) => open.raft.clone(),
            Core::Opening(_, waiting) => {
                return waiting
                    .extend(Some(command).filter(|command| !matches!(command, LogCommand::Receive { .. })));
            }
            Core::Failed => return,
        };
        match command {
            LogCommand::Propose(bytes) if self.leadership.term().is_some() => {
                self.executor.add(async move { drop(raft.client_write_ff(Data(bytes), None).await) })
            }
            LogCommand::Confirm { id, term } if self.leadership.term() == Some(term) => {
                let outputs = self.outputs.clone();
                self.executor.add(async move {
                    let read_index = LinearizerOption::new(Some(Duration::ZERO), true);
                    let confirmed = raft.get_read_linearizer(read_index).await;
                    let leading =
                        confirmed.is_ok_and(|read| read.read_log_id().committed_leader_id().term == term);
                    outputs.tell(LogEvent::Confirmed { id, leading });
                });
            }
            LogCommand::Confirm { id, .. } => self.outputs.tell(LogEvent::Confirmed { id, leading: false }),
            LogCommand::SetMembers { term, members } if self.leadership.term() == Some(term) => {
                if members.voters.contains(&self.settings.me) {
                    self.member_changes.want(Some((term, members)));
                } else {
                    self.member_changes.want(None);
                    self.leadership.make_way_for(voters(&members.voters));
                }
            }
            LogCommand::Compact { index } => self.machine.on_stored(index),
            LogCommand::HandOver => self.leadership.leave(),
            LogCommand::Receive { from, bytes } => match numbered::decode(Kind::RaftMessage, &bytes) {
                Ok(message) => self.on_message(from.into(), message),
                Err(error) => {
                    tracing::warn!(%from, %error, "a message from another controller's log cannot be read")
                }
            },
            LogCommand::Propose(_) | LogCommand::SetMembers { .. } => {}
            LogCommand::Open { .. } | LogCommand::SetAside { .. } | LogCommand::Erase => {}
        }
    }

    fn on_message(&mut self, from: Voter, message: Message) {
        self.leadership.on_message(self.now, from, &message);
        let Message { id, body, delay_ms, write_ms, .. } = message;
        let request = match body {
            Body::Request(request) => request,
            Body::Response(response) => {
                self.pace.on_response(self.now, from, id);
                return self.network.on_response(from, id, response, Duration::from_millis(write_ms.into()));
            }
        };
        let own = self.storage.vote();
        let delay = Duration::from_millis(delay_ms.into());
        let is_stalled = self.disk_problem().is_some();
        match &request {
            Request::Append(append) => {
                let vote = Vote::from(append.vote);
                if Some(vote) >= own && self.leadership.on_leader(self.now, vote) {
                    self.pace.follow(delay);
                }
                if Some(vote) == own && !self.storage.is_saving_vote() {
                    self.pace.end_election();
                }
                // They would only pile up behind the stuck write.
                if is_stalled && !append.entries.is_empty() {
                    return;
                }
            }
            _ if is_stalled => return,
            Request::Vote(candidacy) if Some(candidacy.vote.into()) >= own => self.pace.follow(delay),
            Request::Install { compaction, .. } if compaction.index() > self.machine.stored() => {
                self.outputs.tell(LogEvent::Behind);
                return self.network.respond(from, id, Response::NotYet);
            }
            Request::Transfer { to, .. }
                if *to == self.settings.me.into() && self.leadership.is_leaving() =>
            {
                return;
            }
            _ => {}
        }
        if let Core::Open(open) = &mut self.core {
            open.inbound.on_request(&self.executor, from, id, request);
        }
    }

    pub fn on_disk(&mut self, now: Instant, reply: DiskReply) {
        self.set_time(now);
        match reply {
            DiskReply::Written(bytes) => {
                let took = self.health.on_written(self.now);
                if self.storage.is_saving_vote() {
                    self.pace.on_election_step(took);
                }
                self.storage.on_written(bytes);
            }
            DiskReply::Read(rows) => self.storage.on_read(rows),
            DiskReply::Refused(why) => self.health.on_refused(why),
            DiskReply::Working => self.health.on_working(self.now),
        }
    }

    /// Runs openraft until it waits.
    pub fn flush(&mut self, now: Instant) {
        self.set_time(now);
        loop {
            self.executor.run();
            self.finish_opening();
            self.review();
            if self.executor.is_idle() {
                break;
            }
        }
        if self.storage.begin_write() {
            self.health.on_write(self.now);
        }
        self.storage.trim(self.machine.applied(), self.settings.cache_bytes);
        self.send();
    }

    fn finish_opening(&mut self) {
        let Core::Opening(opened, waiting) = &mut self.core else { return };
        match opened.try_recv() {
            Ok(Some(Ok(raft))) => {
                let waiting = std::mem::take(waiting);
                // A crash can fall between a compaction and the purge that follows it.
                if let Some(index) = self.storage.compacted().checked_sub(self.settings.compact_every) {
                    let raft = raft.clone();
                    self.executor.add(async move { drop(raft.trigger().purge_log(index).await) });
                }
                let inbound = Inbound::new(raft.clone(), self.network.clone());
                self.core = Core::Open(Box::new(Open { metrics: raft.metrics(), raft, inbound }));
                for command in waiting {
                    self.command(self.now, command);
                }
            }
            Ok(Some(Err(why))) => self.fail(why),
            Ok(None) | Err(_) => {}
        }
    }

    fn fail(&mut self, why: String) {
        self.core = Core::Failed;
        self.outputs.tell(LogEvent::Failed(ErrorCode::Damaged.with(why)));
    }

    /// Acts on what openraft has come to.
    fn review(&mut self) {
        let problem = self.disk_problem();
        let is_alone = self.is_alone();
        let Core::Open(open) = &self.core else { return };
        let raft = &open.raft;
        let metrics = open.metrics.borrow_watched();
        if let Err(fatal) = metrics.running_state.clone() {
            drop(metrics);
            return self.fail(fatal.to_string());
        }
        let membership = metrics.membership_config.membership();
        let is_fresh =
            |acked: openraft::type_config::alias::SerdeInstantOf<Types>| self.executor.now() < *acked + LEASE;
        let facts = Facts {
            now: self.now,
            silence: SILENCE * self.pace.stretch(),
            metrics: &metrics,
            is_elected: metrics.state == ServerState::Leader && Some(metrics.vote) == self.storage.vote(),
            has_quorum: metrics.last_quorum_acked.is_some_and(is_fresh)
                || is_quorum(membership, |voter| voter == metrics.id),
            stalled: problem.as_deref(),
        };
        if let Some(successor) = self.leadership.poll_successor(&facts) {
            let raft = raft.clone();
            self.executor.add(async move { drop(raft.trigger().transfer_leader(successor).await) });
        }
        if self.leadership.report(&facts, &self.outputs) {
            self.machine.announce_members();
        }
        if self.leadership.term().is_some() {
            self.pace.lead();
        }
        self.member_changes.flush(&self.executor, raft, self.leadership.term(), membership);

        let switches = raft.runtime_config();
        let may_stand = problem.is_none() && !self.leadership.is_leaving();
        if switches.is_elect_enabled() != may_stand {
            switches.elect(may_stand);
        }
        if switches.is_heartbeat_enabled() == is_alone {
            switches.heartbeat(!is_alone);
        }
        // openraft does nothing while it saves a vote, and the others' silence meanwhile proves nothing.
        let role = if facts.is_elected { LEADER_STRETCH } else { 1 };
        self.slowdown = (!self.storage.is_saving_vote()).then(|| role * self.pace.stretch());
        drop(metrics);
        let raft = raft.clone();
        self.compact(raft.clone());
        self.shed_weight(raft);
    }

    /// After a restart the store is ahead of what has been applied, so this can become due with no word from it.
    fn compact(&mut self, raft: Raft) {
        let covered = self.machine.covered();
        if covered > self.compacting && covered >= self.storage.compacted() + self.settings.compact_every {
            self.compacting = covered;
            self.executor.add(async move { drop(raft.trigger().snapshot().await) });
        }
    }

    /// Drops the entries of a heavy log that the store has had for a while.
    fn shed_weight(&mut self, raft: Raft) {
        if self.storage.bytes() <= self.settings.heavy_bytes {
            self.shedding = None;
        } else if let Some((index, _)) = self.shedding.take_if(|(_, at)| *at <= self.now) {
            // The snapshot that was asked for then covers them by now.
            self.executor.add(async move { drop(raft.trigger().purge_log(index).await) });
        } else if self.shedding.is_none() {
            self.shedding = Some((self.machine.covered(), self.now + HEAVY_KEEPS));
            if self.machine.covered() > self.storage.compacted() {
                self.executor.add(async move { drop(raft.trigger().snapshot().await) });
            }
        }
    }

    fn send(&mut self) {
        for Outgoing { to, id, body } in self.network.take_outgoing() {
            let measures = match &body {
                Body::Request(Request::Append(append)) if append.entries.is_empty() => Some(Measures::Link),
                Body::Request(Request::PreVote(_)) => Some(Measures::Link),
                Body::Request(Request::Vote(_)) => Some(Measures::Election),
                _ => None,
            };
            if let Some(measures) = measures {
                self.pace.on_request(self.now, id, measures);
            }
            let stalled = self.disk_problem().is_some();
            let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u32::MAX);
            let message = Message {
                id,
                body,
                delay_ms: millis(self.pace.delay()),
                write_ms: if stalled { 0 } else { millis(self.health.write_time(self.now)) },
                stalled,
                leaving: self.leadership.is_leaving(),
            };
            if let Some(to) = *self.keys.entry(to).or_insert_with(|| to.id()) {
                self.outputs
                    .tell(LogEvent::Send { to, bytes: numbered::encode(Kind::RaftMessage, &message) });
            }
        }
    }

    fn is_alone(&self) -> bool {
        let Core::Open(open) = &self.core else { return true };
        open.metrics.borrow_watched().membership_config.nodes().count() == 1
    }

    fn disk_problem(&self) -> Option<String> {
        self.health.problem(self.now, self.is_alone())
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let timer = self.executor.next_timer().zip(self.slowdown);
        [
            // An instant counts whole microseconds.
            timer.map(|(wait, slowdown)| self.now + wait * slowdown + Duration::from_micros(1)),
            self.leadership.deadline(SILENCE * self.pace.stretch()),
            self.health.hangs_at(self.is_alone()).filter(|at| *at > self.now),
            self.shedding.map(|(_, at)| at),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// The voters of the last change of members in its log, committed or not, and that entry's index. There are two sets
    /// while the voters change.
    pub fn voters(&self) -> Option<(u64, Vec<BTreeSet<NodeId>>)> {
        let Core::Open(open) = &self.core else { return None };
        let membership = open.metrics.borrow_watched().membership_config.clone();
        let keys = |set: &BTreeSet<Voter>| set.iter().filter_map(|voter| voter.id()).collect();
        Some((membership.log_id().as_ref()?.index, membership.get_joint_config().iter().map(keys).collect()))
    }
}

impl std::fmt::Debug for Replica {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Replica").field("settings", &self.settings).finish_non_exhaustive()
    }
}

async fn open(
    settings: Settings,
    network: Network,
    mut storage: Storage,
    machine: Machine,
) -> Result<Raft, Box<dyn std::error::Error + Send + Sync>> {
    let founders = voters(&settings.founders);
    let is_empty =
        storage.get_log_state().await?.last_log_id.is_none() && storage.read_vote().await?.is_none();
    let lowest = founders.first().copied().filter(|_| is_empty);
    if let Some(lowest) = lowest {
        // `Raft::initialize` would give this entry another id on each founder. The first leader would then have the others
        // delete theirs, and if it died before it had sent its own, none of them would know itself to be a voter.
        let id = LogId::new(LeaderId { term: 0, node_id: lowest }, 0);
        storage
            .blocking_append([Entry::new_membership(id, Membership::new_with_defaults(vec![founders], []))])
            .await?;
    }
    let raft = Raft::new(settings.me.into(), Arc::new(settings.config()), network, storage, machine).await?;
    if lowest.is_some() {
        raft.trigger().elect(false).await?;
    }
    Ok(raft)
}
