use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::codec;

/// Part of an instance's output. `offset` is past the one asked for if older output was rotated away.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct LogChunk {
    #[n(0)]
    pub offset: u64,
    #[serde(with = "codec::bytes")]
    #[cbor(n(1), with = "minicbor::bytes")]
    pub bytes: Vec<u8>,
}

impl LogChunk {
    /// Asking for this offset gives no bytes, and the offset at which the output ends now.
    pub const END: u64 = u64::MAX;
}
