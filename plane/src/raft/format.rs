//! What the log stores and sends. These are our own types, so that a new openraft cannot change the format.

use std::collections::BTreeSet;

use moorline_kernel::base::codec;
use openraft::{
    CommittedLeaderId, Entry, EntryPayload, LogId, Membership, SnapshotMeta, StoredMembership, Vote,
};
use serde::{Deserialize, Serialize};

use super::types::{Types, Voter};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Position {
    term: u64,
    leader: Voter,
    index: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredEntry {
    position: Position,
    payload: Payload,
}

#[derive(Serialize, Deserialize)]
enum Payload {
    Blank,
    Ledger(#[serde(with = "codec::bytes")] Vec<u8>),
    Members(Members),
}

#[derive(Clone, Serialize, Deserialize)]
struct Members {
    /// Two sets while the membership changes.
    voters: Vec<BTreeSet<Voter>>,
    all: BTreeSet<Voter>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredVote {
    term: u64,
    leader: Voter,
    committed: bool,
}

/// The point up to which the store stands in for the log.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Compaction {
    position: Option<Position>,
    members_at: Option<Position>,
    members: Members,
}

impl Compaction {
    pub fn index(&self) -> u64 {
        self.position.map_or(0, |position| position.index)
    }
}

pub(super) type Meta = SnapshotMeta<Voter, openraft::EmptyNode>;

impl From<LogId<Voter>> for Position {
    fn from(id: LogId<Voter>) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<Position> for LogId<Voter> {
    fn from(position: Position) -> Self {
        Self::new(CommittedLeaderId::new(position.term, position.leader), position.index)
    }
}

impl From<&Membership<Voter, openraft::EmptyNode>> for Members {
    fn from(membership: &Membership<Voter, openraft::EmptyNode>) -> Self {
        Self {
            voters: membership.get_joint_config().clone(),
            all: membership.nodes().map(|(id, _)| *id).collect(),
        }
    }
}

impl From<Entry<Types>> for StoredEntry {
    fn from(entry: Entry<Types>) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => Payload::Blank,
            EntryPayload::Normal(bytes) => Payload::Ledger(bytes),
            EntryPayload::Membership(membership) => Payload::Members((&membership).into()),
        };
        Self { position: entry.log_id.into(), payload }
    }
}

impl From<StoredEntry> for Entry<Types> {
    fn from(entry: StoredEntry) -> Self {
        let payload = match entry.payload {
            Payload::Blank => EntryPayload::Blank,
            Payload::Ledger(bytes) => EntryPayload::Normal(bytes),
            Payload::Members(members) => {
                EntryPayload::Membership(Membership::new(members.voters, members.all))
            }
        };
        Self { log_id: entry.position.into(), payload }
    }
}

impl From<&Vote<Voter>> for StoredVote {
    fn from(vote: &Vote<Voter>) -> Self {
        Self { term: vote.leader_id.term, leader: vote.leader_id.node_id, committed: vote.committed }
    }
}

impl From<StoredVote> for Vote<Voter> {
    fn from(vote: StoredVote) -> Self {
        if vote.committed {
            Self::new_committed(vote.term, vote.leader)
        } else {
            Self::new(vote.term, vote.leader)
        }
    }
}

impl From<&Meta> for Compaction {
    fn from(meta: &Meta) -> Self {
        Self {
            position: meta.last_log_id.map(Into::into),
            members_at: meta.last_membership.log_id().map(Into::into),
            members: meta.last_membership.membership().into(),
        }
    }
}

impl From<Compaction> for Meta {
    fn from(Compaction { position, members_at, members }: Compaction) -> Self {
        let membership = Membership::new(members.voters, members.all);
        Self {
            last_log_id: position.map(Into::into),
            last_membership: StoredMembership::new(members_at.map(Into::into), membership),
            snapshot_id: position.map_or(0, |position| position.index).to_string(),
        }
    }
}
