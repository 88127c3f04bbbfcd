use std::fmt;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::words::words;

words! {
/// Who says that a fact is so.
#[derive(Encode, Decode)]
#[cbor(flat)]
Origin {
/// The host's owner declared it.
#[n(0)]
Claimed = "claimed",
/// The host found it out. That is still the host's word.
#[n(1)]
Probed = "probed",
/// The operator set it, in the ledger.
#[n(2)]
Operator = "operator",
}
}
