use std::fmt;

use minicbor::{Decode, Encode};

use crate::base::{Error, ErrorCode, Name, clip};

/// What runs an instance. A task or a job type has a version, which is absent for the first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(flat)]
pub enum RuntimeKind {
    #[n(0)]
    Process,
    #[n(1)]
    Task(#[n(0)] Name, #[n(1)] Option<u32>),
    #[n(2)]
    Custom(#[n(0)] Name),
    /// A job type.
    #[n(3)]
    Handler(#[n(0)] Name, #[n(1)] Option<u32>),
}

impl RuntimeKind {
    /// From `NAME`, or `NAME@VERSION`.
    pub fn task(text: &str) -> Result<Self, Error> {
        versioned(text).map(|(name, version)| Self::Task(name, version))
    }

    /// From `NAME`, or `NAME@VERSION`.
    pub fn handler(text: &str) -> Result<Self, Error> {
        versioned(text).map(|(name, version)| Self::Handler(name, version))
    }

    /// The name that it is registered under, without a version.
    pub fn name(&self) -> Option<&Name> {
        match self {
            Self::Process => None,
            Self::Task(name, _) | Self::Custom(name) | Self::Handler(name, _) => Some(name),
        }
    }

    /// The same with its version, as people write it.
    pub fn full_name(&self) -> String {
        match self {
            Self::Task(name, Some(version)) | Self::Handler(name, Some(version)) => {
                format!("{name}@{version}")
            }
            _ => self.name().map_or("process", |name| name).into(),
        }
    }
}

fn versioned(text: &str) -> Result<(Name, Option<u32>), Error> {
    let (name, version) = text.split_once('@').unwrap_or((text, "1"));
    match version.parse() {
        Ok(version @ 1..) => Ok((name.parse()?, Some(version).filter(|version| *version > 1))),
        _ => Err(ErrorCode::Invalid
            .with(format!("the version in `{}` must be a whole number from 1", clip(text, 80)))),
    }
}

impl fmt::Display for RuntimeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Task(..) => write!(f, "task:{}", self.full_name()),
            Self::Handler(..) => write!(f, "job:{}", self.full_name()),
            Self::Process | Self::Custom(_) => f.pad(&self.full_name()),
        }
    }
}
