//! Who the controllers are, and the signed chain by which other nodes learn of changes.

use std::collections::BTreeMap;
use std::ops::Bound;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::Version;
use crate::base::{Addr, ClusterId, Identity, NodeId, Signable, Signed};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Membership {
    /// Its index counts the changes. The founders' membership, at 0, is never signed: owners name them.
    #[n(0)]
    pub version: Version,
    /// Random for each recovery, so that two which took the same epoch can be told apart.
    #[n(1)]
    pub recovery: u64,
    #[n(2)]
    pub members: BTreeMap<NodeId, Member>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Member {
    /// The membership that it joined with.
    #[n(0)]
    pub since: Version,
    #[n(1)]
    pub addr: Option<Addr>,
}

impl Signable for Membership {
    const DOMAIN: &'static str = "moorline/roster/1";
    type Encoding = crate::base::codec::Fixed;
}

impl Membership {
    pub fn endorsed_by(&self, signer: &Identity, cluster: ClusterId) -> Endorsed {
        Endorsed { version: self.version, signatures: vec![(signer.id(), signer.sign(cluster, self))] }
    }

    pub(crate) fn addresses(&self) -> Vec<(NodeId, Option<Addr>)> {
        self.members.iter().map(|(id, member)| (*id, member.addr.clone())).collect()
    }

    /// The same members, as the next membership.
    pub fn successor(&self) -> Self {
        Self { version: Version { index: self.version.index + 1, ..self.version }, ..self.clone() }
    }
}

/// One membership, signed by a controller of the membership before it, and by a controller that joins with it.
/// So whichever of them an owner named, the host finds a signature to start from.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Endorsed {
    /// Not signed, and only there so that a node need not verify a membership that it is already past.
    #[n(0)]
    pub version: Version,
    #[n(1)]
    pub signatures: Vec<(NodeId, Signed<Membership>)>,
}

/// Memberships, oldest first.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Chain {
    #[n(0)]
    pub cluster: ClusterId,
    #[n(1)]
    pub links: Vec<Endorsed>,
}

impl Chain {
    /// Those of `links` that a node which knows the membership `known` has missed.
    pub(crate) fn after(cluster: ClusterId, links: &BTreeMap<Version, Endorsed>, known: Version) -> Self {
        let missed = links.range((Bound::Excluded(known), Bound::Unbounded));
        Self { cluster, links: missed.map(|(_, link)| link.clone()).collect() }
    }
}
