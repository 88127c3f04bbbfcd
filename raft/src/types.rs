//! The types that openraft is instantiated with.

use std::collections::BTreeSet;
use std::fmt;

use moorline_kernel::base::NodeId;
use openraft::EmptyNode;
use openraft::type_config::alias;
use serde::{Deserialize, Serialize};

use crate::executor::Executor;

openraft::declare_raft_types!(pub(crate) Types: D = Data, R = (), NodeId = Voter, Node = EmptyNode, AsyncRuntime = Executor);

pub(crate) type Entry = alias::EntryOf<Types>;
pub(crate) type LeaderId = openraft::impls::leader_id_adv::LeaderId<u64, Voter>;
pub(crate) type LogId = openraft::LogId<LeaderId>;
pub(crate) type Membership = openraft::Membership<Voter, EmptyNode>;
pub(crate) type Meta = openraft::SnapshotMeta<LeaderId, Membership>;
pub(crate) type Metrics = openraft::RaftMetrics<Types>;
/// The ledger's rows are the snapshot, and the kernels exchange those, so openraft's carries no bytes.
pub(crate) type Snapshot = alias::SnapshotOf<Types, ()>;
pub(crate) type Vote = openraft::Vote<LeaderId>;

/// An entry of the ledger.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Data(pub Vec<u8>);

impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

/// A controller's public key. The log stores and sends it, so it is a part of the format.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    minicbor::Encode,
    minicbor::Decode,
)]
#[cbor(transparent)]
pub(crate) struct Voter(#[cbor(n(0), with = "minicbor::bytes")] pub [u8; 32]);

impl Voter {
    pub fn id(self) -> Option<NodeId> {
        NodeId::from_bytes(self.0).ok()
    }
}

impl From<NodeId> for Voter {
    fn from(id: NodeId) -> Self {
        Self(*id.as_bytes())
    }
}

impl fmt::Display for Voter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(&self.0[..8]))
    }
}

/// While the voters change, it takes a majority of the old ones and one of the new.
pub(crate) fn is_quorum(membership: &Membership, counts: impl Fn(Voter) -> bool) -> bool {
    let is_majority =
        |set: &BTreeSet<Voter>| set.iter().filter(|voter| counts(**voter)).count() > set.len() / 2;
    let sets = membership.get_joint_config();
    !sets.is_empty() && sets.iter().all(is_majority)
}
