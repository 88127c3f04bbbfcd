//! How two nodes agree on a version of the [wire](crate::wire) protocol. None of this may ever change.
//!
//! A frame is a message's envelope, whose first byte is its version, and then two bytes: the oldest and the newest
//! version that the sender speaks. A node writes in its own oldest until it has heard the other end of the connection,
//! and then in the newest that both speak. It answers a message that it cannot read with those two bytes alone,
//! and the sender takes that message for lost.
//!
//! So there is no handshake to lose. A new field needs no new version: see [`format`](crate::format).

use std::fmt;

use crate::base::codec::{self, DecodeError, Kind};
use crate::base::{Error, ErrorCode, NodeId};
use crate::format::numbered;
use crate::wire::Message;

/// The versions that one build speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protocol {
    pub oldest: u8,
    pub newest: u8,
}

impl Protocol {
    pub const CURRENT: Self = Self { oldest: 2, newest: 2 };

    pub fn speaks(self, version: u8) -> bool {
        (self.oldest..=self.newest).contains(&version)
    }

    /// The newest version that both speak.
    pub fn agree(self, other: Self) -> Option<u8> {
        Some(self.newest.min(other.newest)).filter(|version| self.speaks(*version) && other.speaks(*version))
    }

    /// Makes a frame of an envelope, or of nothing. `other` is what the receiver is known to speak.
    pub fn frame(self, other: Option<Self>, mut envelope: Vec<u8>) -> Vec<u8> {
        if let Some(version) = envelope.first_mut() {
            *version = other.and_then(|other| self.agree(other)).unwrap_or(self.oldest);
        }
        envelope.extend([self.oldest, self.newest]);
        envelope
    }

    /// What a frame's sender speaks, and its envelope.
    pub fn unframe(frame: &[u8]) -> Option<(Self, &[u8])> {
        frame.split_last_chunk().map(|(envelope, &[oldest, newest])| (Self { oldest, newest }, envelope))
    }

    /// Fields that this build does not know are skipped. The sender counts on one only where the level allows it.
    pub fn read(self, frame: &[u8]) -> Result<Message, DecodeError> {
        let (_, envelope) = Self::unframe(frame).ok_or(DecodeError::Malformed)?;
        match envelope.first() {
            Some(&version) if !self.speaks(version) => Err(DecodeError::Version(version)),
            _ => numbered::from_slice(codec::body(Kind::Message, envelope)?),
        }
    }

    /// Why the two cannot talk, if they cannot.
    pub(crate) fn version_mismatch(self, peer: NodeId, theirs: Self) -> Option<Error> {
        let older = if theirs.newest < self.newest { "that node" } else { "this one" };
        let why = || format!("{peer} speaks {theirs}, and this node {self}; upgrade {older}");
        self.agree(theirs).is_none().then(|| ErrorCode::Incompatible.with(why()))
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.oldest == self.newest {
            true => write!(f, "protocol {}", self.newest),
            false => write!(f, "protocols {} to {}", self.oldest, self.newest),
        }
    }
}
