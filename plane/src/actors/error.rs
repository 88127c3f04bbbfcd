use std::fmt;

use moorline_kernel::base::{Error, ErrorCode};
use serde::{Deserialize, Serialize};

/// Why a call to an actor failed, and whether it may have run.
///
/// | Code | When | May it have run? |
/// |---|---|---|
/// | `invalid`, `limit` | The key or the request is unfit, or too large | No |
/// | `not-found`, `forbidden` | There is no such workload, or this caller may not reach it | No |
/// | `incompatible` | The actor cannot read the request | No |
/// | `busy` | The key's mailbox is full, or its node holds too many calls | No |
/// | `failed` | The actor returned an error, or panicked. It stored nothing | If it was activated |
/// | `limit`, `io`, `incompatible` | Its changes were refused, or its reply is too large or of another type | Yes |
/// | `unconfirmed` | Its node was lost while it had the call | Yes |
/// | `timeout` | No answer came in time | If a node had the call |
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallError {
    error: Error,
    may_have_run: bool,
}

impl CallError {
    pub(crate) fn new(error: Error, may_have_run: bool) -> Self {
        Self { error, may_have_run }
    }

    pub(super) fn into_inner(self) -> Error {
        self.error
    }

    /// The kind of error.
    pub fn code(&self) -> ErrorCode {
        self.error.code()
    }

    /// If not, the actor never saw the request, and never will. If so, it is safe to repeat the call only with the same
    /// [id](crate::ActorRef::with_id).
    pub fn may_have_run(&self) -> bool {
        self.may_have_run
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.may_have_run { "the call may have run" } else { "the call did not run" };
        write!(f, "{} ({verdict})", self.error)
    }
}

impl std::error::Error for CallError {}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        error.code().with(error.to_string())
    }
}
