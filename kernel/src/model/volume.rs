//! What the leader asks of a host about a volume, and what the host answers.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{Header, Session, VolumeId};
use crate::base::{Addr, Name, NodeId, Signable, Signed};

/// What one host is to do about one volume, for as long as the volume is at this fence.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct VolumeAssignment {
    /// The volume's, unless its part says otherwise.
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
    /// Serve the volume's files to this host while they are being written: `Offering`, once they are known to be fit for
    /// copying. For a `snapshot`, `CaughtUp` asks for a capture, after which it is `Offering` again.
    #[n(6)]
    Send {
        #[n(0)]
        volume: VolumeId,
        #[n(1)]
        to: NodeId,
        #[n(2)]
        snapshot: bool,
    },
    /// Keep a copy close to what is sent, for a `Receive` to finish: `CaughtUp`, once it comes no closer.
    #[n(7)]
    Mirror(#[n(0)] Feed),
    /// Keep what is sent as this snapshot, whose slot is the assignment's id: `Stored`.
    #[n(8)]
    Store(#[n(0)] SnapshotId, #[n(1)] Feed),
    /// Serve this snapshot to this host: `Offering`.
    #[n(9)]
    Serve(#[n(0)] SnapshotId, #[n(1)] NodeId),
    /// Make the volume of the snapshot that is sent.
    #[n(10)]
    Restore(#[n(0)] Feed),
    /// Make the volume of a tar file: `Offering`, while it waits for a controller to send one.
    #[n(11)]
    Import,
    /// Delete this snapshot, whose slot is the assignment's id.
    #[n(12)]
    Discard(#[n(0)] SnapshotId),
    /// Delete a copy that belongs to no volume any more.
    #[n(13)]
    Release,
}

/// Where a copy comes from: the assignment with this id and fence, on another host or the same.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Feed {
    #[n(0)]
    pub from: NodeId,
    #[n(1)]
    pub addrs: Vec<Addr>,
    #[n(2)]
    pub id: VolumeId,
    #[n(3)]
    pub fence: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
pub struct SnapshotId {
    #[n(0)]
    pub name: Name,
    /// No two of a cluster's share one.
    #[n(1)]
    pub number: u64,
    /// The id of the volume or, if that was restored, of the first one that it stems from.
    #[n(2)]
    pub lineage: VolumeId,
}

impl SnapshotId {
    /// The id of its assignments.
    pub fn slot(&self) -> VolumeId {
        VolumeId(self.lineage.0.wrapping_add(self.number))
    }
}

/// What a host has in its state directory, whether or not the ledger knows of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Holdings {
    /// Each with whether it is whole.
    #[n(0)]
    pub copies: BTreeMap<(Name, VolumeId), bool>,
    #[n(1)]
    pub snapshots: BTreeMap<SnapshotId, Taken>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Taken {
    #[n(0)]
    pub time_ms: u64,
    /// Of data in its files.
    #[n(1)]
    pub bytes: u64,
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
    /// With the bytes of data that it has to send.
    #[n(5)]
    Offering(#[n(0)] u64),
    #[n(6)]
    CaughtUp,
    /// Trying again at once is of no use: the files cannot be copied faithfully, or there is no room for them.
    #[n(7)]
    Refused(#[n(0)] String),
    /// The snapshot is whole and durable. It has so many `bytes` of data, and so many were `sent` for it.
    #[n(8)]
    Stored {
        #[n(0)]
        bytes: u64,
        #[n(1)]
        sent: u64,
    },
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
