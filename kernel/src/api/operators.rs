use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::words::words;
use crate::base::{Name, NodeId};
use crate::model::{Fence, OperatorRole};
use std::fmt;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum OperatorRequest {
    /// The caller has made the key, and keeps its secret half for the token. Without a `life`, the token lasts a day,
    /// and the access of whoever logs in with it has no end.
    Invite {
        key: NodeId,
        name: Option<Name>,
        role: OperatorRole,
        prefix: Option<Name>,
        life: Option<Duration>,
    },
    /// By the key of a token: that is spent, and this one takes its place.
    Login(NodeId),
    Revoke(Name),
    List,
    /// The caller, if that is a remote operator.
    Whoami,
    /// Where the controllers may be dialled.
    Contacts,
}

/// Someone who operates the cluster from elsewhere.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OperatorInfo {
    /// What the audit log calls it.
    pub name: String,
    /// Its key.
    pub key: NodeId,
    /// What it may do.
    pub role: OperatorRole,
    /// What every name that it changes must begin with.
    pub prefix: Option<String>,
    /// Where it stands.
    pub state: OperatorState,
    /// When its key stops working, by the leader's clock, in milliseconds since 1970.
    pub expires_ms: Option<u64>,
    /// Who invited it.
    pub invited_by: String,
}

words! {
    /// Where an operator stands.
    OperatorState {
        /// Its token works, and nobody has logged in with it.
        Invited = "invited",
        /// It has logged in.
        Active = "active",
        /// It is past its expiry.
        Expired = "expired",
        /// It was revoked.
        Revoked = "revoked",
    }
}

/// A command to run inside an instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExecOrder {
    pub fence: Fence,
    pub command: Vec<String>,
    pub terminal: Option<Terminal>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terminal {
    /// For the variable `TERM`.
    pub kind: String,
    pub columns: u16,
    pub rows: u16,
}
