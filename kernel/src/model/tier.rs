use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::{Error, ErrorCode, clip};

/// How far the operator trusts a node. Nothing that a node says about itself changes it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Encode, Decode,
)]
#[cbor(flat)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Tier {
    /// Known, and never given new work.
    #[n(0)]
    Discovered,
    /// Given ordinary work.
    #[n(1)]
    Paired,
    /// Also given work that asks for the highest trust.
    #[n(2)]
    Pinned,
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Discovered => "discovered",
            Self::Paired => "paired",
            Self::Pinned => "pinned",
        })
    }
}

impl FromStr for Tier {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "discovered" => Ok(Self::Discovered),
            "paired" => Ok(Self::Paired),
            "pinned" => Ok(Self::Pinned),
            _ => Err(ErrorCode::Invalid
                .with(format!("`{}` is not a tier: write discovered, paired or pinned", clip(text, 80)))),
        }
    }
}
