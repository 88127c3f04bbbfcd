use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::Name;

/// What a cutover moves.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Subject {
    #[n(0)]
    Volume(#[n(0)] Name),
    #[n(1)]
    Workload(#[n(0)] Name),
}

impl Subject {
    pub fn name(&self) -> &Name {
        let (Self::Volume(name) | Self::Workload(name)) = self;
        name
    }
}
