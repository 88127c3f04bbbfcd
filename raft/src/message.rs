//! What one controller's log says to another's.

use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};

use crate::format::{Compaction, Position, StoredVote};
use crate::types::Voter;

#[derive(Encode, Decode)]
pub(crate) struct Message {
    /// Of the request, and of its response.
    #[n(0)]
    pub id: u64,
    #[n(1)]
    pub body: Body,
    /// How long the sender has found answers to take, in milliseconds.
    #[n(2)]
    pub delay_ms: u32,
    /// The sender cannot write to its disk.
    #[n(3)]
    pub stalled: bool,
    /// The sender is about to stop.
    #[n(4)]
    pub leaving: bool,
    /// How long the sender's writes take, in milliseconds, unless it cannot write.
    #[n(5)]
    pub write_ms: u32,
}

#[derive(Encode, Decode)]
pub(crate) enum Body {
    #[n(0)]
    Request(#[n(0)] Request),
    #[n(1)]
    Response(#[n(0)] Response),
}

#[derive(Encode, Decode)]
pub(crate) enum Request {
    #[n(0)]
    Append(#[n(0)] Append),
    /// Asks whether a vote would be granted, which changes nothing.
    #[n(1)]
    PreVote(#[n(0)] Candidacy),
    #[n(2)]
    Vote(#[n(0)] Candidacy),
    /// The rows of a snapshot go from kernel to kernel. This only says where the log goes on from.
    #[n(3)]
    Install {
        #[n(0)]
        vote: StoredVote,
        #[n(1)]
        compaction: Compaction,
    },
    /// The leader wants `to` elected now. It gets no response.
    #[n(4)]
    Transfer {
        #[n(0)]
        vote: StoredVote,
        #[n(1)]
        to: Voter,
        #[n(2)]
        last: Option<Position>,
    },
}

/// Without entries, it is a heartbeat.
#[derive(Encode, Decode)]
pub(crate) struct Append {
    #[n(0)]
    pub vote: StoredVote,
    #[n(1)]
    pub previous: Option<Position>,
    /// As they are stored.
    #[n(2)]
    pub entries: Vec<ByteVec>,
    #[n(3)]
    pub committed: Option<Position>,
    /// It was sent before the append that it follows was answered, and so may overtake that one.
    #[n(4)]
    pub pipelined: bool,
}

#[derive(Encode, Decode)]
pub(crate) struct Candidacy {
    #[n(0)]
    pub vote: StoredVote,
    #[n(1)]
    pub last: Option<Position>,
    /// The leader that asked for this election, whose followers need not wait for its silence.
    #[n(2)]
    pub asked_by: Option<StoredVote>,
}

#[derive(Encode, Decode)]
pub(crate) enum Response {
    /// The log is durable, and the same as the leader's, up to here.
    #[n(0)]
    Appended(#[n(0)] Option<Position>),
    #[n(1)]
    Conflict {
        #[n(0)]
        at: Position,
        /// Some of the entries that it has instead.
        #[n(1)]
        hint: Option<Vec<Position>>,
    },
    #[n(2)]
    Outvoted(#[n(0)] StoredVote),
    #[n(3)]
    Voted {
        #[n(0)]
        vote: StoredVote,
        #[n(1)]
        granted: bool,
        #[n(2)]
        last: Option<Position>,
    },
    #[n(4)]
    Installed(#[n(0)] StoredVote),
    /// The node is still fetching the ledger.
    #[n(5)]
    NotYet,
}
