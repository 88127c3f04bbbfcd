use std::fmt;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::{Error, ErrorCode};

/// Differs for each volume that is created, in any cluster, so a directory is never taken for another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
#[cbor(transparent)]
pub struct VolumeId(#[n(0)] pub u64);

impl VolumeId {
    /// The id of the assignment that sends what the one with this id takes in.
    pub fn sender(self) -> Self {
        Self(!self.0)
    }
}

impl std::str::FromStr for VolumeId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let number = u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16);
        number.map(Self).ok_or_else(|| {
            ErrorCode::Invalid.with("the id of a copy is 16 hex digits, as `moorline volume ls` shows it")
        })
    }
}

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
