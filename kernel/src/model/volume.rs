//! What the leader asks of a host about a volume, and what the host answers.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Header;
use crate::base::{Addr, Name, NodeId, Signable, Signed};
use crate::wire::Session;

/// Differs for each volume that is created, in any cluster, so a directory is never taken for another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VolumeId(pub u64);

/// What one host is to do about one volume, for as long as the volume is at this fence.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeAssignment {
    pub id: VolumeId,
    pub name: Name,
    pub fence: u64,
    /// Where an adopted directory is.
    pub path: Option<String>,
    pub part: Part,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    /// Make the directory, or find the adopted one. Nothing else ever makes one that is empty.
    Create,
    /// Let one instance write.
    Write,
    /// Let none write and, once none does, list the files, and serve them to this host alone.
    Lend(NodeId),
    /// Fetch the files, under a grant to this session.
    Receive {
        from: NodeId,
        addrs: Vec<Addr>,
        header: Header,
        session: Session,
    },
    /// Neither use the directory nor delete it.
    Keep,
    Delete,
}

/// How far a host is with its duty.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VolumeProgress {
    /// With the bytes that it has dealt with.
    Working(u64),
    /// The last try failed, and another will follow.
    Failed(String),
    /// A copy that is being received is then whole and durable, and has no receipt yet.
    Done,
    Listed(Header),
    Received(Signed<VolumeReceipt>),
}

/// A host's word that it durably has everything in a manifest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeReceipt {
    pub header: Header,
    /// Of the grant.
    pub fence: u64,
}

impl Signable for VolumeReceipt {
    const DOMAIN: &'static str = "moorline/volume-receipt/1";
}

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
