//! What the ledger holds of a volume, and the commands that change it.

use std::collections::BTreeMap;
use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::base::{Addr, ClusterId, Name, NodeId, Signed};
use crate::cluster::Step;
use crate::limits;
use crate::model::{
    Feed, Fence, Header, Holdings, Part, Session, SnapshotId, Tier, VolumeAssignment, VolumeId, VolumeReceipt,
};

#[derive(Clone, Debug, Encode, Decode)]
pub struct VolumeRow {
    #[n(0)]
    pub id: VolumeId,
    /// The host whose copy counts.
    #[n(1)]
    pub home: NodeId,
    /// The directory that it was adopted from, and its host, until it has moved.
    #[n(2)]
    pub(super) adopted: Option<(NodeId, String)>,
    /// The home has yet to say that it has that copy, since a recovery or the operator's `Reclaim`.
    #[n(3)]
    pub unchecked: bool,
    /// Rises with each change of `stage`. A host's word counts only for the fence that it names.
    #[n(4)]
    pub fence: u64,
    #[n(5)]
    pub stage: Stage,
    /// Hosts with a copy that no longer counts, and the fence at which that became so.
    #[n(6)]
    pub leftovers: BTreeMap<NodeId, u64>,
    /// That of the snapshot that it was restored from.
    #[n(7)]
    pub(super) restored_lineage: Option<VolumeId>,
    /// The target that has been told to copy ahead.
    #[n(8)]
    pub(super) mirrored: Option<NodeId>,
    /// Why its last move was called off.
    #[n(9)]
    pub refusal: Option<String>,
    /// The instance that wrote to the copy which this one replaces. No other starts until that has ended.
    #[n(10)]
    pub former_writer: Option<Fence>,
    /// The tier that its last writer asked for.
    #[n(11)]
    pub(super) tier: Option<Tier>,
    #[n(12)]
    pub(super) schedule: Option<Box<Schedule>>,
}

/// When a volume has snapshots taken, and how the last one went.
#[derive(Clone, Debug, Encode, Decode)]
pub(super) struct Schedule {
    #[n(0)]
    pub every: Option<Duration>,
    #[n(1)]
    pub keep: u32,
    /// The cluster's uptime when the last was begun.
    #[n(2)]
    pub began: Option<Duration>,
    #[n(3)]
    pub problem: Option<String>,
}

impl Schedule {
    pub fn is_due(&self, uptime: Duration) -> bool {
        self.every.is_some_and(|every| self.began.is_none_or(|began| began + every <= uptime))
    }
}

impl Default for Schedule {
    fn default() -> Self {
        Self { every: None, keep: limits::SNAPSHOTS_KEPT, began: None, problem: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Stage {
    #[n(0)]
    Creating,
    #[n(1)]
    Ready,
    /// The intent is recorded. `frozen` is the fence that the source holds.
    #[n(2)]
    Moving {
        #[n(0)]
        to: NodeId,
        #[n(1)]
        frozen: u64,
        #[n(2)]
        grant: Option<Box<Grant>>,
    },
    /// Its data may be gone, or elsewhere. Only the operator can say.
    #[n(3)]
    Quarantined(#[n(0)] String),
    #[n(4)]
    Deleting,
    /// It is written as ever, and copied to the host that it is to move to.
    #[n(5)]
    Mirroring {
        #[n(0)]
        to: NodeId,
        #[n(1)]
        source: Source,
    },
    /// Its home fetches it from the host that has the snapshot.
    #[n(6)]
    Restoring {
        #[n(0)]
        snapshot: SnapshotId,
        #[n(1)]
        from: NodeId,
        #[n(2)]
        source: Source,
    },
    #[n(7)]
    Importing,
}

/// The sending side of a copy.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Source {
    /// That of its assignment, which stays while the volume's rises.
    #[n(0)]
    pub fence: u64,
    /// Where it may be dialled, once it has said that it can send the files.
    #[n(1)]
    pub addrs: Option<Vec<Addr>>,
}

impl Source {
    pub(super) fn new(fence: u64) -> Self {
        Self { fence, addrs: None }
    }

    /// `taker` is the id of the assignment that fetches.
    pub(super) fn feed(&self, from: NodeId, taker: VolumeId) -> Option<Feed> {
        Some(Feed { from, addrs: self.addrs.clone()?, id: taker.sender(), fence: self.fence })
    }
}

/// One attempt at a copy.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Grant {
    #[n(0)]
    pub session: Session,
    #[n(1)]
    pub header: Header,
    /// Where the source may be dialled.
    #[n(2)]
    pub addrs: Vec<Addr>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum VolumeCommand {
    /// With a path, it adopts that directory.
    #[n(0)]
    Create {
        #[n(0)]
        name: Name,
        #[n(1)]
        node: NodeId,
        #[n(2)]
        path: Option<String>,
    },
    #[n(1)]
    Move {
        #[n(0)]
        names: Vec<Name>,
        #[n(1)]
        to: NodeId,
    },
    /// Only release 1 made this.
    #[n(2)]
    Delete(#[n(0)] Name),
    /// The operator says which copy of a quarantined volume is the true one.
    #[n(3)]
    Reclaim {
        #[n(0)]
        name: Name,
        #[n(1)]
        node: NodeId,
    },
    /// The host has created, found or deleted its copy.
    #[n(4)]
    Done {
        #[n(0)]
        name: Name,
        #[n(1)]
        node: NodeId,
        #[n(2)]
        fence: u64,
    },
    #[n(5)]
    Grant {
        #[n(0)]
        name: Name,
        #[n(1)]
        fence: u64,
        #[n(2)]
        grant: Box<Grant>,
    },
    #[n(6)]
    Consume {
        #[n(0)]
        name: Name,
        #[n(1)]
        receipt: Signed<VolumeReceipt>,
    },
    /// The source can send the files, and may be dialled there.
    #[n(7)]
    Route {
        #[n(0)]
        name: Name,
        #[n(1)]
        fence: u64,
        #[n(2)]
        addrs: Vec<Addr>,
    },
    /// The copies of these volumes, each at its fence, have caught up.
    #[n(8)]
    Freeze(#[n(0)] Vec<(Name, u64)>),
    /// The move, the restore or the import that these volumes are in, each at its fence, cannot be done.
    #[n(9)]
    Refuse {
        #[n(0)]
        volumes: Vec<(Name, u64)>,
        #[n(1)]
        why: String,
    },
    /// The target of these volumes' move has gone away, so their writer may run until it is back.
    #[n(10)]
    Thaw(#[n(0)] Vec<(Name, u64)>),
    /// All that has the name, or else only one loose `copy`.
    #[n(11)]
    Remove {
        #[n(0)]
        name: Name,
        #[n(1)]
        copy: Option<VolumeId>,
        #[n(2)]
        now: bool,
    },
    /// A loose copy becomes the volume.
    #[n(12)]
    TakeOn {
        #[n(0)]
        name: Name,
        #[n(1)]
        node: NodeId,
        #[n(2)]
        copy: VolumeId,
    },
    #[n(13)]
    Import {
        #[n(0)]
        name: Name,
        #[n(1)]
        node: NodeId,
    },
    #[n(14)]
    Restore {
        #[n(0)]
        snapshot: SnapshotId,
        #[n(1)]
        to: NodeId,
    },
    /// What the host has `found` that the ledger does not know, and what is `gone` of that which it does.
    #[n(15)]
    Stock {
        #[n(0)]
        node: NodeId,
        #[n(1)]
        found: Holdings,
        #[n(2)]
        gone: Holdings,
    },
}

impl VolumeRow {
    pub(super) fn new(id: VolumeId, home: NodeId) -> Self {
        Self {
            id,
            home,
            adopted: None,
            unchecked: false,
            fence: 0,
            stage: Stage::Creating,
            leftovers: BTreeMap::new(),
            restored_lineage: None,
            mirrored: None,
            refusal: None,
            former_writer: None,
            tier: None,
            schedule: None,
        }
    }

    /// What its snapshots have in common.
    pub fn lineage(&self) -> VolumeId {
        self.restored_lineage.unwrap_or(self.id)
    }

    pub(super) fn schedule(&self) -> Schedule {
        self.schedule.as_deref().cloned().unwrap_or_default()
    }

    /// Whether its home lets an instance write.
    pub fn is_writable(&self) -> bool {
        matches!(self.stage, Stage::Ready | Stage::Mirroring { .. })
    }

    /// Whether the host has yet to say that it has the volume, in its state directory.
    pub(super) fn is_sought_on(&self, host: NodeId) -> bool {
        self.home == host && self.unchecked && self.stage == Stage::Ready && self.path().is_none()
    }

    /// Where the home's copy is, if it was adopted.
    pub fn path(&self) -> Option<&str> {
        self.adopted.as_ref().filter(|(node, _)| *node == self.home).map(|(_, path)| &**path)
    }

    /// A target that has been told nothing has been sent nothing. Whatever it has is not ours to delete.
    pub(crate) fn granted_target(&self) -> Option<NodeId> {
        self.target().filter(|to| {
            self.mirrored == Some(*to) || matches!(self.stage, Stage::Moving { grant: Some(_), .. })
        })
    }

    /// Whether the target has signed this for the grant that stands.
    pub(super) fn is_settled_by(&self, cluster: ClusterId, receipt: &Signed<VolumeReceipt>) -> bool {
        let Stage::Moving { to, grant: Some(grant), .. } = &self.stage else { return false };
        receipt.open(*to, cluster) == Some(VolumeReceipt { header: grant.header, fence: self.fence })
    }

    pub fn target(&self) -> Option<NodeId> {
        if let Stage::Moving { to, .. } | Stage::Mirroring { to, .. } = self.stage { Some(to) } else { None }
    }

    /// Where it is, or where it will be if its move succeeds.
    pub(crate) fn destination(&self) -> NodeId {
        self.target().unwrap_or(self.home)
    }

    /// Those that have, or may have, a copy.
    pub fn hosts(&self) -> impl Iterator<Item = NodeId> {
        [self.home].into_iter().chain(self.target()).chain(self.leftovers.keys().copied())
    }

    /// Those that have an assignment for it.
    pub(super) fn parties(&self) -> impl Iterator<Item = NodeId> {
        self.hosts().chain(if let Stage::Restoring { from, .. } = self.stage { Some(from) } else { None })
    }

    pub(super) fn next_fence(&self, step: &Step) -> u64 {
        self.fence.max(step.cluster.epoch_fence().get()) + 1
    }

    pub fn assignment(&self, name: &Name, host: NodeId) -> VolumeAssignment {
        let at_home = host == self.home;
        let (fence, part) = match &self.stage {
            Stage::Creating if at_home => (self.fence, Part::Create),
            Stage::Ready | Stage::Mirroring { .. } if at_home => (self.fence, Part::Write),
            Stage::Importing if at_home => (self.fence, Part::Import),
            Stage::Restoring { from, source, .. } if at_home => {
                (self.fence, source.feed(*from, self.id).map_or(Part::Keep, Part::Restore))
            }
            Stage::Mirroring { to, source }
                if *to == host
                    && let Some(feed) = source.feed(self.home, self.id) =>
            {
                (self.fence, Part::Mirror(feed))
            }
            Stage::Deleting if at_home => (self.fence, Part::Delete),
            Stage::Moving { to, frozen, .. } if at_home => (*frozen, Part::Lend(*to)),
            Stage::Moving { to, grant: Some(grant), .. } if *to == host => {
                let Grant { session, header, addrs } = (**grant).clone();
                (self.fence, Part::Receive { from: self.home, addrs, header, session })
            }
            _ => self.leftovers.get(&host).map_or((self.fence, Part::Keep), |fence| (*fence, Part::Delete)),
        };
        VolumeAssignment {
            id: self.id,
            name: name.clone(),
            fence,
            path: self.path().filter(|_| at_home).map(str::to_owned),
            part,
        }
    }

    /// The host that sends its files beside any assignment of its own, and what that is told.
    pub fn sender(&self, name: &Name) -> Option<(NodeId, VolumeAssignment)> {
        let (host, source, part) = match &self.stage {
            Stage::Mirroring { to, source } => {
                (self.home, source, Part::Send { volume: self.id, to: *to, snapshot: false })
            }
            Stage::Restoring { snapshot, from, source } => {
                (*from, source, Part::Serve(snapshot.clone(), self.home))
            }
            _ => return None,
        };
        let path = self.path().map(str::to_owned);
        Some((
            host,
            VolumeAssignment { id: self.id.sender(), name: name.clone(), fence: source.fence, path, part },
        ))
    }
}
