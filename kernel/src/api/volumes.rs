use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::words::words;
use crate::base::{Name, NodeId};
use crate::model::{SnapshotId, VolumeId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum VolumeRequest {
    List {
        only: Option<Name>,
    },
    Create {
        name: Name,
        node: String,
        path: Option<String>,
    },
    Move {
        names: Vec<Name>,
        to: String,
    },
    /// The copies whose data is being kept for a day.
    Removed,
    /// All that has the name, or else only one loose `copy`.
    Remove {
        name: Name,
        copy: Option<VolumeId>,
        now: bool,
    },
    Reclaim {
        name: Name,
        node: String,
        copy: Option<VolumeId>,
    },
    Import {
        name: Name,
        node: Option<String>,
    },
    Restore {
        name: Name,
        snapshot: Option<u64>,
        to: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum SnapshotRequest {
    List {
        only: Option<Name>,
    },
    /// One that is `for_export` may be on the volume's own host, and counts for nothing else.
    Take {
        name: Name,
        to: Option<String>,
        for_export: bool,
    },

    Schedule {
        name: Name,
        every: Option<Duration>,
        keep: u32,
    },
    Remove {
        name: Name,
        number: u64,
    },
}

/// A named directory with one writer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VolumeInfo {
    /// Its name.
    pub name: String,
    /// Where it stands.
    pub state: VolumeState,
    /// The host whose copy counts.
    pub node: NodeId,
    /// That host's name.
    pub node_name: String,
    /// Its directory: an absolute path if it was adopted, and otherwise one inside the host's state directory.
    pub path: String,
    /// Rises with each step of its life.
    pub fence: u64,
    /// The workload whose instance has it.
    pub writer: Option<String>,
    /// The host that it is moving to.
    pub moving_to: Option<NodeId>,
    /// While it is copied: the bytes that the target has.
    pub bytes_copied: Option<u64>,
    /// While it is copied: the bytes in all its files.
    pub bytes: Option<u64>,
    /// Hosts that have yet to delete an old copy.
    pub leftovers: Vec<NodeId>,
    /// What it waits for.
    pub reason: Option<String>,
    /// Why a host's last try failed. It goes on trying.
    pub problem: Option<String>,
    /// Tells this copy from others that have had the name.
    pub copy: String,
    /// Why its last move was called off. It stands until the next is asked for.
    pub refusal: Option<String>,
    /// When its newest snapshot on another host was taken, in milliseconds since 1970.
    pub last_snapshot_ms: Option<u64>,
    /// The seconds between its regular snapshots, if it asks for those.
    pub snapshot_every_seconds: Option<u64>,
    /// How many of its snapshots are kept.
    pub snapshots_kept: u32,
    /// Why its last snapshot was not taken, or the next cannot be.
    pub snapshot_problem: Option<String>,
}

/// A volume's files as they were at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// The volume's name.
    pub volume: String,
    /// It rises with each snapshot in the cluster.
    pub number: u64,
    /// Where it stands.
    pub state: SnapshotState,
    /// The host that has it.
    pub node: NodeId,
    /// That host's name.
    pub node_name: String,
    /// When it was finished or, until then, begun, in milliseconds since 1970.
    pub time_ms: u64,
    /// The bytes of data in its files.
    pub bytes: u64,
    /// The bytes that crossed the network to make it.
    pub bytes_sent: u64,
    /// What it waits for, or why a host's last try failed.
    pub reason: Option<String>,
    /// Tells it from the snapshots of other volumes that have had the name.
    lineage: String,
}

impl SnapshotInfo {
    pub(crate) fn new(id: &SnapshotId, state: SnapshotState, node: NodeId, node_name: &Name) -> Self {
        Self {
            volume: id.name.to_string(),
            number: id.number,
            state,
            node,
            node_name: node_name.to_string(),
            time_ms: 0,
            bytes: 0,
            bytes_sent: 0,
            reason: None,
            lineage: id.lineage.to_string(),
        }
    }

    #[doc(hidden)]
    pub fn id(&self) -> Result<SnapshotId, crate::base::Error> {
        Ok(SnapshotId { name: self.volume.parse()?, number: self.number, lineage: self.lineage.parse()? })
    }
}

words! {
    /// Where a snapshot stands.
    SnapshotState {
        /// Its files are on their way.
        Copying = "copying",
        /// It can be restored.
        Ready = "ready",
        /// Its host has it, and the ledger did not know of it. It is restored only by its number.
        Unknown = "unknown",
        /// It can be restored for a day, and is then deleted.
        Removed = "removed",
        /// Its host has yet to delete it.
        Deleting = "deleting",
    }
}

words! {
    /// Where a volume stands.
    VolumeState {
        /// Its host has yet to make, or to find, its directory.
        Creating = "creating",
        /// One instance may write to it.
        Ready = "ready",
        /// It is to move. Its writer is being stopped, and its files listed.
        Freezing = "freezing",
        /// Its files are on their way.
        Copying = "copying",
        /// It is neither used nor deleted until the operator decides.
        Quarantined = "quarantined",
        /// Its hosts have yet to delete it.
        Deleting = "deleting",
        /// It is to move. Its files are being copied while its writer runs.
        Mirroring = "mirroring",
        /// It is being made of a snapshot.
        Restoring = "restoring",
        /// It is being made of a tar file.
        Importing = "importing",
        /// A host has this copy, and the ledger did not know of it. It stays until it is reclaimed or removed.
        Unknown = "unknown",
        /// Its data can be reclaimed for a day, and is then deleted.
        Removed = "removed",
    }
}
