//! What a feature makes of a request, and the answers that any call can get.

use crate::api::Reply;
use crate::base::{Error, ErrorCode};
use crate::limits;

/// `C` is the feature's own command.
pub(crate) enum Handling<C> {
    Answer(Reply),
    /// An answer that no later leader could give differently, and so needs no quorum.
    Final(Reply),
    Propose(C),
}

pub(crate) fn refused(stalled: &Error) -> Error {
    stalled.code().with(format!("nothing was changed: {stalled}"))
}

pub(crate) fn busy() -> Error {
    ErrorCode::Busy.with(format!("{} calls are waiting already", limits::CALLS))
}

pub(crate) fn deposed() -> Error {
    ErrorCode::NotLeader.with("this controller does not lead")
}
