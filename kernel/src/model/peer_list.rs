use std::collections::BTreeMap;
use std::fmt;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::Tier;
use crate::base::{Addr, Error, ErrorCode, NodeId};
use crate::limits;

/// The operator's statement of which hosts get which tier, with one entry for each selector.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct PeerList(#[n(0)] Vec<PeerEntry>);

impl PeerList {
    /// Merges exact repeats, and refuses entries that contradict each other.
    pub fn new(entries: Vec<PeerEntry>) -> Result<Self, Error> {
        if entries.len() > limits::PEERS {
            let message = format!("a peer list holds at most {} entries", limits::PEERS);
            return Err(ErrorCode::Limit.with(message));
        }
        let mut list = Vec::new();
        let mut contradictions = Vec::new();
        for (entry, earlier) in entries.iter().zip(Self::earlier_entries(&entries)) {
            match earlier.map(|index| &entries[index]) {
                None => list.push(entry.clone()),
                Some(first) if first == entry => {}
                Some(first) => contradictions.push(format!("`{entry}` contradicts `{first}`")),
            }
        }
        if contradictions.is_empty() {
            return Ok(Self(list));
        }
        Err(ErrorCode::Invalid.with(contradictions.join("\n")))
    }

    /// For each entry, the position of an earlier one with the same selector.
    pub fn earlier_entries(entries: &[PeerEntry]) -> impl Iterator<Item = Option<usize>> {
        let mut seen = BTreeMap::new();
        let first = move |(index, entry): (usize, &PeerEntry)| {
            Some(*seen.entry(entry.selector()).or_insert(index)).filter(|&first| first != index)
        };
        entries.iter().enumerate().map(first)
    }

    pub fn entries(&self) -> &[PeerEntry] {
        &self.0
    }
}

/// One line of a peer list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum PeerEntry {
    /// The first key that answers our dial at `addr` gets the tier.
    #[n(0)]
    FirstUse {
        #[n(0)]
        addr: Addr,
        #[n(1)]
        tier: Tier,
    },
    /// Only `key` gets the tier. A host without an address must dial in.
    #[n(1)]
    Keyed {
        #[n(0)]
        addr: Option<Addr>,
        #[n(1)]
        key: NodeId,
        #[n(2)]
        tier: Tier,
    },
}

impl PeerEntry {
    pub fn addr(&self) -> Option<&Addr> {
        match self {
            Self::FirstUse { addr, .. } => Some(addr),
            Self::Keyed { addr, .. } => addr.as_ref(),
        }
    }

    pub fn key(&self) -> Option<NodeId> {
        match self {
            Self::FirstUse { .. } => None,
            Self::Keyed { key, .. } => Some(*key),
        }
    }

    pub fn tier(&self) -> Tier {
        let (Self::FirstUse { tier, .. } | Self::Keyed { tier, .. }) = self;
        *tier
    }

    pub fn selector(&self) -> Selector {
        match self {
            Self::FirstUse { addr, .. } | Self::Keyed { addr: Some(addr), .. } => {
                Selector::Addr(addr.clone())
            }
            Self::Keyed { addr: None, key, .. } => Selector::Key(*key),
        }
    }

    /// Whether an operator who names `selector` means this entry.
    pub fn matches(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Addr(addr) => self.addr() == Some(addr),
            Selector::Key(key) => self.key() == Some(*key),
        }
    }
}

/// The entry as a line of a plain-text peer file.
impl fmt::Display for PeerEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Keyed { addr: Some(addr), key, tier } => write!(f, "{addr} {tier} {key}"),
            _ => write!(f, "{} {}", self.selector(), self.tier()),
        }
    }
}

/// What an entry is about: its address or, if it has none, its key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Selector {
    #[n(0)]
    Addr(#[n(0)] Addr),
    #[n(1)]
    Key(#[n(0)] NodeId),
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Addr(addr) => addr.fmt(f),
            Self::Key(key) => key.fmt(f),
        }
    }
}
