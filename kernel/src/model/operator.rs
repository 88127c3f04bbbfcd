//! People and programs that operate a cluster from elsewhere, each under a key of its own.

use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::token;
use crate::base::words::words;
use crate::base::{Addr, Error, ErrorCode, Identity, NodeId};

words! {
    /// What an operator may do.
    #[derive(Encode, Decode)]
    #[cbor(flat)]
    OperatorRole {
        /// See state and logs, and no variable, file, token or backup.
        #[n(0)]
        Read = "read",
        /// Also run work, as long as that is confined.
        #[n(1)]
        Deploy = "deploy",
        /// Everything.
        #[n(2)]
        Admin = "admin",
    }
}

/// The controllers, each with where it may be dialled.
pub type Contacts = Vec<(NodeId, Vec<Addr>)>;

/// An operator's key, and where to use it. The ledger has only the key's public half, and says what that may do.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OperatorToken {
    secret: [u8; 32],
    pub controllers: Contacts,
}

impl OperatorToken {
    pub fn new(key: &Identity, controllers: Contacts) -> Self {
        Self { secret: key.secret(), controllers }
    }

    pub fn key(&self) -> Identity {
        Identity::from_secret(&self.secret)
    }

    /// The word to paste. There is no `Display`, so that it cannot reach a log by accident.
    pub fn to_text(&self) -> String {
        token::to_word(token::OPERATOR_PREFIX, self)
    }
}

/// Letter case, line breaks, and quotes around it make no difference. No error repeats the text.
impl FromStr for OperatorToken {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let word = token::tidy(text)?;
        let another_kind = || {
            ErrorCode::Invalid.with("that is no operator's token; `moorline invite --operator` prints one")
        };
        token::from_body(word.strip_prefix(token::OPERATOR_PREFIX).ok_or_else(another_kind)?)
    }
}

impl fmt::Debug for OperatorToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OperatorToken({})", self.key().id())
    }
}
