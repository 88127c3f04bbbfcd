//! openraft's state machine. The real one is the kernel's ledger; this hands entries to it, and lets
//! openraft drop those that the kernel has said are in the store.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use futures::{Stream, TryStreamExt};
use moorline_kernel::port::{LogEvent, Members};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::StoredMembershipOf;
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use parking_lot::Mutex;

use crate::output::{Output, Outputs};
use crate::storage::Storage;
use crate::types::{Data, Entry, LogId, Meta, Snapshot, Types, Voter};

#[derive(Clone)]
pub(crate) struct Machine {
    storage: Storage,
    outputs: Outputs,
    state: Arc<Mutex<State>>,
}

struct State {
    applied: Meta,
    /// The last entry that the store's ledger includes. It is ahead of `applied` if the ledger was fetched.
    stored: u64,
    /// As far as a snapshot may reach: the last entry that is both applied and stored.
    covered: Meta,
    /// The entries that were applied after that, each with the members if it changed them.
    uncovered: VecDeque<(LogId, Option<StoredMembershipOf<Types>>)>,
}

impl State {
    fn cover(&mut self) {
        while let Some((id, members)) = self.uncovered.pop_front_if(|(id, _)| id.index <= self.stored) {
            self.covered.last_log_id = Some(id);
            if let Some(members) = members {
                self.covered.last_membership = members;
            }
        }
    }
}

impl Machine {
    pub fn new(storage: Storage, outputs: Outputs, stored: u64) -> Self {
        let covered = storage.compaction();
        let state = State { applied: covered.clone(), stored, covered, uncovered: VecDeque::new() };
        Self { storage, outputs, state: Arc::new(Mutex::new(state)) }
    }

    pub fn applied(&self) -> u64 {
        self.state.lock().applied.last_log_id.map_or(0, |id| id.index)
    }

    pub fn stored(&self) -> u64 {
        self.state.lock().stored
    }

    pub fn covered(&self) -> u64 {
        self.state.lock().covered.last_log_id.map_or(0, |id| id.index)
    }

    pub fn on_stored(&self, index: u64) {
        let mut state = self.state.lock();
        state.stored = state.stored.max(index);
        state.cover();
    }

    /// While the voters change, both the old and the new count as voters.
    pub fn announce_members(&self) {
        let applied = &self.state.lock().applied.last_membership;
        let Some(id) = applied.log_id() else { return };
        let voters = applied.membership().voter_ids().filter_map(Voter::id).collect();
        let learners = applied.membership().non_write_voter_ids().filter_map(Voter::id).collect();
        self.outputs.push(Output::Members { index: id.index, members: Members { voters, learners } });
    }

    fn apply_one(&self, Entry { log_id, payload }: Entry) {
        let mut members = None;
        match payload {
            EntryPayload::Blank => {}
            EntryPayload::Normal(Data(bytes)) => {
                self.outputs.tell(LogEvent::Committed { index: log_id.index, bytes })
            }
            EntryPayload::Membership(membership) => {
                let stored = StoredMembership::new(Some(log_id), membership);
                self.state.lock().applied.last_membership = stored.clone();
                self.announce_members();
                members = Some(stored);
            }
        }
        let mut state = self.state.lock();
        state.applied.last_log_id = Some(log_id);
        state.uncovered.push_back((log_id, members));
        state.cover();
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = ();

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let meta = self.state.lock().covered.clone();
        self.storage.record_compaction(&meta);
        Ok(Snapshot { meta, snapshot: () })
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = ();
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        let applied = self.state.lock().applied.clone();
        Ok((applied.last_log_id, applied.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            self.apply_one(entry);
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &Meta, (): ()) -> io::Result<()> {
        {
            let mut state = self.state.lock();
            state.applied = meta.clone();
            state.covered = meta.clone();
            state.uncovered.clear();
        }
        self.announce_members();
        self.storage.install(meta).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let meta = self.storage.compaction();
        Ok(meta.last_log_id.is_some().then_some(Snapshot { meta, snapshot: () }))
    }
}

pub(crate) type Raft = openraft::Raft<Types, Machine>;
