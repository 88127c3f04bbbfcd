use std::fmt;

use serde::{Deserialize, Serialize};

/// What went wrong: a stable code for programs, and a message for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    code: ErrorCode,
    message: String,
}

impl Error {
    /// An error with this code and message.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// The kind of error. Codes never change their meaning; messages may.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// What happened and, where it is known, what to do.
    pub fn message(&self) -> &str {
        &self.message
    }
}

macro_rules! codes {
    ($($(#[$doc:meta])* $variant:ident = $text:literal,)*) => {
        /// The kind of an [`Error`]. It is shown, and written in JSON, in kebab case.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum ErrorCode {
            $($(#[$doc])* #[serde(rename = $text)] $variant,)*
        }

        impl ErrorCode {
            /// The code as it appears in JSON.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }
    };
}

codes! {
    /// An argument or a setting is malformed.
    Invalid = "invalid",
    /// A peer, workload or settings file cannot be used.
    InvalidFile = "invalid-file",
    /// There is no such workload, node, instance or entry.
    NotFound = "not-found",
    /// More than one node matches.
    Ambiguous = "ambiguous",
    /// The request does not fit the present state.
    Conflict = "conflict",
    /// A stated limit would be passed.
    Limit = "limit",
    /// Too many calls are waiting. Try again.
    Busy = "busy",
    /// Another key answered at an address that is bound or pinned.
    KeyMismatch = "key-mismatch",
    /// A listed host's owner has not named this cluster's controller.
    NotEnrolled = "not-enrolled",
    /// A node cannot be reached.
    Unreachable = "unreachable",
    /// The time allowed ran out. Nothing was cancelled.
    Timeout = "timeout",
    /// A peer or a directory uses a version that this build does not know.
    Incompatible = "incompatible",
    /// The call needs a controller, and this node is only a host.
    NotController = "not-controller",
    /// The leader changed while the call was under way.
    NotLeader = "not-leader",
    /// Too few controllers are in reach. Nothing was changed.
    NoQuorum = "no-quorum",
    /// The change was proposed and not confirmed. It may or may not have taken effect.
    Unconfirmed = "unconfirmed",
    /// No node is running there, or it has stopped.
    NotRunning = "not-running",
    /// Another process is using the state directory.
    Locked = "locked",
    /// Stored data is damaged.
    Damaged = "damaged",
    /// The audit chain has an edited or missing record.
    AuditBroken = "audit-broken",
    /// A job or a workload failed, or an update was rolled back.
    Failed = "failed",
    /// The operating system refused something.
    Io = "io",
    /// The invitation has no use left, or this key has spent its own.
    InvitationUsed = "invitation-used",
    /// The invitation is past its expiry.
    InvitationExpired = "invitation-expired",
    /// The invitation was revoked.
    InvitationRevoked = "invitation-revoked",
    /// The cluster does not accept the token: for its signer, its kind, or a join secret that is gone.
    TokenRefused = "token-refused",
    /// A node's key, a package or its signer was revoked for good.
    Revoked = "revoked",
    /// Two live nodes use one key.
    DuplicateIdentity = "duplicate-identity",
    /// The caller has no access to that workload.
    Forbidden = "forbidden",
    /// A node cannot be retired as lost while it may still be heard from.
    NodeStillReporting = "node-still-reporting",
    /// The node has been retired, or is being.
    NodeAlreadyRetired = "node-already-retired",
    /// The queue has as many unfinished jobs as it takes. Nothing was submitted.
    QueueFull = "queue-full",
    /// The job was cancelled.
    Cancelled = "cancelled",
}

impl ErrorCode {
    #[doc(hidden)]
    pub fn with(self, message: impl Into<String>) -> Error {
        Error::new(self, message)
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
