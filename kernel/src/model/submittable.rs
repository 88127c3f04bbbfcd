//! Which jobs running work may submit.

use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};

use super::RuntimeKind;
use crate::base::{Error, Name};

/// One entry of `may_submit`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(flat)]
pub enum Submittable {
    /// A job type or a task, of any version. To a process, which runs commands as it is, also a command with that name.
    #[n(0)]
    Named(#[n(0)] Name),
    /// Any command or package with that name.
    #[n(1)]
    Process(#[n(0)] Name),
}

impl FromStr for Submittable {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.strip_prefix("process:") {
            Some(name) => name.parse().map(Self::Process),
            None => RuntimeKind::handler(text)
                .map(|kind| Self::Named(kind.name().expect("a handler has one").clone())),
        }
    }
}

impl fmt::Display for Submittable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => name.fmt(f),
            Self::Process(name) => write!(f, "process:{name}"),
        }
    }
}
