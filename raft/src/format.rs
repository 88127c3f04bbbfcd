//! What the log stores. These are our own types, so that a new openraft cannot change the format.

use std::collections::{BTreeMap, BTreeSet};

use minicbor::{Decode, Encode};
use moorline_kernel::base::codec::{self, DecodeError, Kind};
use openraft::{EntryPayload, StoredMembership};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::disk::{Change, Row};
use crate::types::{Data, Entry, LeaderId, LogId, Membership, Meta, Vote, Voter};

const EPOCH: &str = "epoch";
const VOTE: &str = "vote";
const PURGED: &str = "purged";
const COMPACTED: &str = "compacted";

/// All that a log holds but its entries.
#[derive(Clone, Debug, Default)]
pub struct Head {
    /// The recovery epoch that the log belongs to.
    pub epoch: u32,
    pub(crate) vote: Option<Vote>,
    pub(crate) purged: Option<LogId>,
    pub(crate) last: Option<LogId>,
    pub(crate) compaction: Meta,
    /// Of all the entries.
    pub(crate) bytes: u64,
}

impl Head {
    /// From the table of state, the last entry, and the bytes of all the entries.
    pub fn read(
        state: &BTreeMap<String, Vec<u8>>,
        last: Option<&[u8]>,
        bytes: u64,
    ) -> Result<Self, DecodeError> {
        fn get<T: DeserializeOwned>(
            state: &BTreeMap<String, Vec<u8>>,
            key: &str,
        ) -> Result<Option<T>, DecodeError> {
            state.get(key).map(|value| codec::decode(Kind::RaftState, value)).transpose()
        }
        let purged = get::<Position>(state, PURGED)?.map(LogId::from);
        Ok(Self {
            epoch: get(state, EPOCH)?.unwrap_or_default(),
            vote: get::<StoredVote>(state, VOTE)?.map(Vote::from),
            purged,
            last: last.map(decode_entry).transpose()?.map(|entry| entry.log_id).or(purged),
            compaction: get::<Compaction>(state, COMPACTED)?.map(Meta::from).unwrap_or_default(),
            bytes,
        })
    }

    /// The latest in which it has voted, or heard a leader.
    pub fn term(&self) -> u64 {
        self.vote.map_or(0, |vote| vote.leader_id.term)
    }

    /// The index up to which the store stands in for the log.
    pub fn compacted(&self) -> u64 {
        self.compaction.last_log_id.map_or(0, |id| id.index)
    }
}

impl Change {
    /// What a new log begins with.
    pub fn epoch(epoch: u32) -> Self {
        Self::put(EPOCH, &epoch)
    }

    pub(crate) fn vote(vote: Vote) -> Self {
        Self::put(VOTE, &StoredVote::from(vote))
    }

    pub(crate) fn purged(through: LogId) -> Self {
        Self::put(PURGED, &Position::from(through))
    }

    pub(crate) fn compacted(meta: &Meta) -> Self {
        Self::put(COMPACTED, &Compaction::from(meta))
    }

    fn put(key: &'static str, value: &impl Serialize) -> Self {
        Self::Put(key, codec::encode(Kind::RaftState, value))
    }

    /// Whether it records a snapshot, made here or received.
    pub fn is_snapshot(&self) -> bool {
        matches!(self, Self::Put(COMPACTED, _))
    }
}

/// What an entry holds.
#[derive(Debug, PartialEq, Eq)]
pub enum Content {
    Blank,
    Ledger(Vec<u8>),
    Members,
}

impl Content {
    /// Also returns the entry's index.
    pub fn read(row: &[u8]) -> Result<(u64, Self), DecodeError> {
        let StoredEntry { position, payload } = codec::decode(Kind::RaftEntry, row)?;
        let content = match payload {
            Payload::Blank => Self::Blank,
            Payload::Ledger(bytes) => Self::Ledger(bytes),
            Payload::Members(_) => Self::Members,
        };
        Ok((position.index, content))
    }
}

pub(crate) fn encode_entry(entry: Entry) -> Row {
    let payload = match entry.payload {
        EntryPayload::Blank => Payload::Blank,
        EntryPayload::Normal(Data(bytes)) => Payload::Ledger(bytes),
        EntryPayload::Membership(membership) => Payload::Members((&membership).into()),
    };
    codec::encode(Kind::RaftEntry, &StoredEntry { position: entry.log_id.into(), payload }).into()
}

pub(crate) fn decode_entry(row: &[u8]) -> Result<Entry, DecodeError> {
    let StoredEntry { position, payload } = codec::decode(Kind::RaftEntry, row)?;
    let payload = match payload {
        Payload::Blank => EntryPayload::Blank,
        Payload::Ledger(bytes) => EntryPayload::Normal(Data(bytes)),
        Payload::Members(members) => EntryPayload::Membership(members.into()),
    };
    Ok(Entry { log_id: position.into(), payload })
}

#[derive(Clone, Copy, Serialize, Deserialize, Encode, Decode)]
pub(crate) struct Position {
    #[n(0)]
    term: u64,
    #[n(1)]
    leader: Voter,
    #[n(2)]
    index: u64,
}

#[derive(Serialize, Deserialize)]
struct StoredEntry {
    position: Position,
    payload: Payload,
}

#[derive(Serialize, Deserialize)]
enum Payload {
    Blank,
    Ledger(#[serde(with = "codec::bytes")] Vec<u8>),
    Members(Members),
}

#[derive(Clone, Serialize, Deserialize, Encode, Decode)]
struct Members {
    /// Two sets while the membership changes.
    #[n(0)]
    voters: Vec<BTreeSet<Voter>>,
    #[n(1)]
    all: BTreeSet<Voter>,
}

#[derive(Clone, Copy, Serialize, Deserialize, Encode, Decode)]
pub(crate) struct StoredVote {
    #[n(0)]
    term: u64,
    #[n(1)]
    leader: Voter,
    #[n(2)]
    committed: bool,
}

/// The point up to which the store stands in for the log.
#[derive(Clone, Serialize, Deserialize, Encode, Decode)]
pub(crate) struct Compaction {
    #[n(0)]
    position: Option<Position>,
    #[n(1)]
    members_at: Option<Position>,
    #[n(2)]
    members: Members,
}

impl Compaction {
    pub fn index(&self) -> u64 {
        self.position.map_or(0, |position| position.index)
    }
}

impl From<LogId> for Position {
    fn from(id: LogId) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<Position> for LogId {
    fn from(position: Position) -> Self {
        Self::new(LeaderId { term: position.term, node_id: position.leader }, position.index)
    }
}

impl From<&Membership> for Members {
    fn from(membership: &Membership) -> Self {
        Self {
            voters: membership.get_joint_config().clone(),
            all: membership.nodes().map(|(id, _)| *id).collect(),
        }
    }
}

impl From<Members> for Membership {
    fn from(members: Members) -> Self {
        Self::new_with_defaults(members.voters, members.all)
    }
}

impl From<Vote> for StoredVote {
    fn from(vote: Vote) -> Self {
        Self { term: vote.leader_id.term, leader: vote.leader_id.node_id, committed: vote.committed }
    }
}

impl From<StoredVote> for Vote {
    fn from(vote: StoredVote) -> Self {
        Self { leader_id: LeaderId { term: vote.term, node_id: vote.leader }, committed: vote.committed }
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
        Self {
            last_log_id: position.map(Into::into),
            last_membership: StoredMembership::new(members_at.map(Into::into), members.into()),
        }
    }
}
