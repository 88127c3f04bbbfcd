//! What the leader asks of a host about a volume, and what the host answers.

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{Header, Session, VolumeId};
use crate::base::{Addr, Name, NodeId, Signable, Signed};

/// What one host is to do about one volume, for as long as the volume is at this fence.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct VolumeAssignment {
    #[n(0)]
    pub id: VolumeId,
    #[n(1)]
    pub name: Name,
    #[n(2)]
    pub fence: u64,
    /// Where an adopted directory is.
    #[n(3)]
    pub path: Option<String>,
    #[n(4)]
    pub part: Part,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Part {
    /// Make the directory, or find the adopted one. Nothing else ever makes one that is empty.
    #[n(0)]
    Create,
    /// Let one instance write.
    #[n(1)]
    Write,
    /// Let none write and, once none does, list the files, and serve them to this host alone.
    #[n(2)]
    Lend(#[n(0)] NodeId),
    /// Fetch the files, under a grant to this session.
    #[n(3)]
    Receive {
        #[n(0)]
        from: NodeId,
        #[n(1)]
        addrs: Vec<Addr>,
        #[n(2)]
        header: Header,
        #[n(3)]
        session: Session,
    },
    /// Neither use the directory nor delete it.
    #[n(4)]
    Keep,
    #[n(5)]
    Delete,
}

/// How far a host is with its assignment.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum VolumeProgress {
    /// With the bytes that it has dealt with.
    #[n(0)]
    Working(#[n(0)] u64),
    /// The last try failed, and another will follow.
    #[n(1)]
    Failed(#[n(0)] String),
    /// A copy that is being received is then whole and durable, and has no receipt yet.
    #[n(2)]
    Done,
    #[n(3)]
    Listed(#[n(0)] Header),
    #[n(4)]
    Received(#[n(0)] Signed<VolumeReceipt>),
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
    type Encoding = crate::base::codec::Fixed;
}
