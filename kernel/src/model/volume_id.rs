use std::fmt;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

/// Differs for each volume that is created, in any cluster, so a directory is never taken for another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
#[cbor(transparent)]
pub struct VolumeId(#[n(0)] pub u64);

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
