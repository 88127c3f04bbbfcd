//! What a host signs about its own state, for the steps that cannot be taken back.

use serde::{Deserialize, Serialize};

use super::{Fence, VolumeId};
use crate::base::Signable;

/// A retiring host's word that it runs nothing, and that no crash can bring these instances back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parting {
    pub removed: Vec<Fence>,
}

/// The answer to a challenge about a cutover.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    pub challenge: u64,
    /// The volumes that it has found on its disk, and may write to, each with its fence.
    pub writable: Vec<(VolumeId, u64)>,
    pub ready: Vec<Fence>,
}

impl Signable for Parting {
    const DOMAIN: &'static str = "moorline/parting/1";
    type Encoding = crate::base::codec::Fixed;
}

impl Signable for Evidence {
    const DOMAIN: &'static str = "moorline/evidence/1";
    type Encoding = crate::base::codec::Fixed;
}
