use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::codec;

/// One record, as the store holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Row {
    #[serde(with = "codec::bytes")]
    #[cbor(n(0), with = "minicbor::bytes")]
    pub key: Vec<u8>,
    #[serde(with = "codec::bytes")]
    #[cbor(n(1), with = "minicbor::bytes")]
    pub value: Vec<u8>,
}
