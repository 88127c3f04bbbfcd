use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::words::words;
use crate::model::Fence;

/// The record of a host's retirement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RetirementInfo {
    /// The cluster's id, in hex.
    pub cluster: String,
    /// The name that the host had.
    pub name: String,
    /// Who gave it its disposition.
    pub actor: String,
    /// When, in milliseconds since 1970.
    pub time_ms: u64,
    /// Whether the host takes part.
    pub disposition: Disposition,
    /// How far it has come.
    pub state: RetirementState,
    /// 1 at first. It rises with an escalation, and at the end.
    pub generation: u64,
    /// When it ended.
    pub retired_ms: Option<u64>,
    /// The instances whose removal the host has signed for.
    pub confirmed: Vec<Fence>,
    /// The instances that were given up without that.
    pub abandoned: Vec<Fence>,
    /// The volumes that it still had when its key was revoked.
    pub quarantined: Vec<String>,
    /// The secrets that it may have seen, and that should be changed. Filled in for a single node only.
    pub secrets: Option<Vec<String>>,
}

words! {
    /// Whether a host takes part in its retirement.
    Disposition {
        /// It hands on its work and its volumes, and signs for that.
        Withdrawn = "withdrawn",
        /// It is gone.
        Lost = "lost",
    }
}

words! {
    /// How far a retirement has come.
    #[derive(minicbor::Encode, minicbor::Decode)]
    #[cbor(flat)]
    RetirementState {
        /// The host may still hold work, a lease, or access to other hosts.
        #[n(0)]
        Retiring = "retiring",
        /// It holds none of those, and its key is refused.
        #[n(1)]
        Retired = "retired",
    }
}
