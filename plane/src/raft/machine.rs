//! openraft's state machine. The real one is the kernel's ledger; this hands entries to it, and lets
//! openraft drop those that the kernel has said are in the store.

use std::io::Cursor;
use std::sync::Arc;

use moorline_kernel::port::{Input, LogEvent, Members};
use openraft::storage::RaftStateMachine;
use openraft::{
    EmptyNode, Entry, EntryPayload, LogId, RaftLogReader, RaftSnapshotBuilder, Snapshot, StoredMembership,
};
use parking_lot::Mutex;

use super::format::{Compaction, Meta};
use super::storage::{Storage, Stored};
use super::types::{Types, Voter};
use crate::kernel_io::Inbox;

#[derive(Clone)]
pub(super) struct Machine {
    storage: Storage,
    inbox: Inbox,
    state: Arc<Mutex<State>>,
}

struct State {
    applied: Meta,
    compacted: Meta,
    /// How far the next snapshot may reach, if short of all that was applied.
    limit: Option<u64>,
}

impl Machine {
    pub fn new(storage: Storage, inbox: Inbox) -> Self {
        let compacted = storage.compaction();
        let state = State { applied: compacted.clone(), compacted, limit: None };
        Self { storage, inbox, state: Arc::new(Mutex::new(state)) }
    }

    pub fn compacted(&self) -> u64 {
        self.state.lock().compacted.last_log_id.map_or(0, |id| id.index)
    }

    pub fn allow_compaction(&self, index: u64) {
        self.state.lock().limit = Some(index);
    }

    pub fn announce_members(&self) {
        announce(&self.inbox, &self.state.lock().applied);
    }

    async fn record(&self, meta: Meta) -> Stored<()> {
        self.storage.record_compaction(Compaction::from(&meta)).await?;
        let compacted = &mut self.state.lock().compacted;
        if meta.last_log_id >= compacted.last_log_id {
            *compacted = meta;
        }
        Ok(())
    }
}

/// While the voters change, both the old and the new count as voters.
fn announce(inbox: &Inbox, applied: &Meta) {
    let members = applied.last_membership.membership();
    let voters = members.voter_ids().filter_map(Voter::id).collect();
    let learners = members.learner_ids().filter_map(Voter::id).collect();
    inbox.send(Input::Log(LogEvent::Members(Members { voters, learners })));
}

/// The ledger's rows are the snapshot, and the kernels exchange those, so this carries no bytes.
pub(super) fn snapshot(meta: Meta) -> Snapshot<Types> {
    Snapshot { meta, snapshot: Box::default() }
}

impl RaftSnapshotBuilder<Types> for Machine {
    async fn build_snapshot(&mut self) -> Stored<Snapshot<Types>> {
        let (mut meta, limit) = {
            let state = self.state.lock();
            (state.applied.clone(), state.limit)
        };
        if let Some(limit) = limit {
            // The store may be ahead of this log, and only the latest members are at hand.
            let fits = meta.last_log_id.is_some_and(|id| limit <= id.index)
                && meta.last_membership.log_id().is_none_or(|id| id.index <= limit);
            let entries = self.storage.try_get_log_entries(limit..=limit).await?;
            meta.last_log_id = entries.first().map(|entry| entry.log_id).filter(|_| fits);
        }
        if meta.last_log_id < self.state.lock().compacted.last_log_id
            || (limit.is_some() && meta.last_log_id.is_none())
        {
            return Ok(snapshot(self.state.lock().compacted.clone()));
        }
        let meta = Meta::from(Compaction::from(&meta));
        self.record(meta.clone()).await?;
        Ok(snapshot(meta))
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> Stored<(Option<LogId<Voter>>, StoredMembership<Voter, EmptyNode>)> {
        let applied = self.state.lock().applied.clone();
        Ok((applied.last_log_id, applied.last_membership))
    }

    async fn apply<I: IntoIterator<Item = Entry<Types>> + Send>(&mut self, entries: I) -> Stored<Vec<()>> {
        let applied = &mut self.state.lock().applied;
        let apply = |Entry { log_id, payload }| {
            applied.last_log_id = Some(log_id);
            match payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(bytes) => {
                    self.inbox.send(Input::Log(LogEvent::Committed { index: log_id.index, bytes }))
                }
                EntryPayload::Membership(members) => {
                    applied.last_membership = StoredMembership::new(Some(log_id), members);
                    announce(&self.inbox, applied);
                }
            }
        };
        Ok(entries.into_iter().map(apply).collect())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn begin_receiving_snapshot(&mut self) -> Stored<Box<Cursor<Vec<u8>>>> {
        Ok(Box::default())
    }

    async fn install_snapshot(&mut self, meta: &Meta, _: Box<Cursor<Vec<u8>>>) -> Stored<()> {
        self.state.lock().applied = meta.clone();
        self.announce_members();
        self.record(meta.clone()).await
    }

    async fn get_current_snapshot(&mut self) -> Stored<Option<Snapshot<Types>>> {
        let compacted = self.state.lock().compacted.clone();
        Ok(compacted.last_log_id.is_some().then(|| snapshot(compacted)))
    }
}

#[cfg(test)]
mod tests {
    use openraft::testing::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;

    impl From<u64> for Voter {
        fn from(number: u64) -> Self {
            let mut key = [0; 32];
            key[24..].copy_from_slice(&number.to_be_bytes());
            Self(key)
        }
    }

    struct Fresh;

    impl StoreBuilder<Types, Storage, Machine, TempDir> for Fresh {
        async fn build(&self) -> Stored<(TempDir, Storage, Machine)> {
            let dir = tempfile::tempdir().unwrap();
            let start =
                moorline_kernel::LogStart { applied: Default::default(), alone: false, joining: true };
            let storage = Storage::open(&dir.path().join("log"), start).unwrap();
            Ok((dir, storage.clone(), Machine::new(storage, crate::kernel_io::inbox().0)))
        }
    }

    #[test]
    fn openrafts_storage_suite_passes() {
        Suite::test_all(Fresh).unwrap();
    }
}
