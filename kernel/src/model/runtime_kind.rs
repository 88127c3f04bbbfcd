use std::fmt;

use minicbor::{Decode, Encode};

use crate::base::Name;

/// What runs an instance.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(flat)]
pub enum RuntimeKind {
    #[n(0)]
    Process,
    #[n(1)]
    Task(#[n(0)] Name),
    #[n(2)]
    Custom(#[n(0)] Name),
    /// A job type.
    #[n(3)]
    Handler(#[n(0)] Name),
}

impl fmt::Display for RuntimeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Process => f.write_str("process"),
            Self::Task(name) => write!(f, "task:{name}"),
            Self::Custom(name) => name.fmt(f),
            Self::Handler(name) => write!(f, "job:{name}"),
        }
    }
}
