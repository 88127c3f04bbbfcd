//! What the ledger holds of a volume, and the commands that change it.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};

use crate::base::{Addr, Name, NodeId, Signed};
use crate::cluster::Step;
use crate::model::{Header, Part, Session, VolumeAssignment, VolumeId, VolumeReceipt};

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
}

impl VolumeRow {
    /// Where the home's copy is, if it was adopted.
    pub fn path(&self) -> Option<&str> {
        self.adopted.as_ref().filter(|(node, _)| *node == self.home).map(|(_, path)| &**path)
    }

    /// A target that has had no grant has been sent nothing. Whatever it has is not ours to delete.
    pub(crate) fn granted_target(&self) -> Option<NodeId> {
        self.target().filter(|_| matches!(self.stage, Stage::Moving { grant: Some(_), .. }))
    }

    pub fn target(&self) -> Option<NodeId> {
        if let Stage::Moving { to, .. } = self.stage { Some(to) } else { None }
    }

    /// Where it is, or where it will be if its move succeeds.
    pub(crate) fn destination(&self) -> NodeId {
        self.target().unwrap_or(self.home)
    }

    /// Those that have, or may have, a copy.
    pub fn hosts(&self) -> impl Iterator<Item = NodeId> {
        [self.home].into_iter().chain(self.target()).chain(self.leftovers.keys().copied())
    }

    pub(super) fn next_fence(&self, step: &Step) -> u64 {
        self.fence.max(step.cluster.epoch_fence().get()) + 1
    }

    pub fn assignment(&self, name: &Name, host: NodeId) -> VolumeAssignment {
        let at_home = host == self.home;
        let (fence, part) = match &self.stage {
            Stage::Creating if at_home => (self.fence, Part::Create),
            Stage::Ready if at_home => (self.fence, Part::Write),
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
}
