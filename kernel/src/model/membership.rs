//! Who the controllers are, and the signed chain by which other nodes learn of changes.

use std::collections::BTreeMap;
use std::ops::Bound;

use serde::{Deserialize, Serialize};

use super::Version;
use crate::base::{Addr, ClusterId, Identity, NodeId, Signable, Signed};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// Its index counts the changes. The founders' membership, at 0, is never signed: owners name them.
    pub version: Version,
    /// Random for each recovery, so that two which took the same epoch can be told apart.
    pub recovery: u64,
    pub seats: BTreeMap<NodeId, Seat>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    /// The membership that it joined with.
    pub since: Version,
    pub addr: Option<Addr>,
}

impl Signable for Membership {
    const DOMAIN: &'static str = "moorline/roster/1";
}

impl Membership {
    pub fn endorsed_by(&self, signer: &Identity, cluster: ClusterId) -> Endorsed {
        Endorsed { version: self.version, signatures: vec![(signer.id(), signer.sign(cluster, self))] }
    }

    /// The same seats, as the next membership.
    pub fn successor(&self) -> Self {
        Self { version: Version { index: self.version.index + 1, ..self.version }, ..self.clone() }
    }
}

/// One membership, signed by a controller of the membership before it, and by a controller that joins with it.
/// So whichever of them an owner named, the host finds a signature to start from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endorsed {
    /// Not signed, and only there so that a node need not verify a membership that it is already past.
    pub version: Version,
    pub signatures: Vec<(NodeId, Signed<Membership>)>,
}

/// Memberships, oldest first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chain {
    pub cluster: ClusterId,
    pub links: Vec<Endorsed>,
}

impl Chain {
    /// Those of `links` that a node which knows the membership `known` has missed.
    pub(crate) fn after(cluster: ClusterId, links: &BTreeMap<Version, Endorsed>, known: Version) -> Self {
        let missed = links.range((Bound::Excluded(known), Bound::Unbounded));
        Self { cluster, links: missed.map(|(_, link)| link.clone()).collect() }
    }
}
