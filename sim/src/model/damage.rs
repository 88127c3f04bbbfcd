//! What has been done to disks and with keys, for the invariants that a wiped or copied disk is excused from.

use std::collections::{BTreeMap, BTreeSet};

use moorline::NodeId;

use crate::base::Node;

#[derive(Default)]
pub(crate) struct Damage {
    /// Machines that have lost their records, and cannot be expected to remember what they were told.
    wiped: BTreeSet<Node>,
    /// The keys that went with a disk, and whose that was.
    lost: BTreeMap<NodeId, Node>,
    /// The keys that have been on two machines.
    cloned: BTreeSet<NodeId>,
    /// Those that have passed themselves off as a controller's.
    usurpers: BTreeSet<NodeId>,
}

impl Damage {
    pub fn note_wipe(&mut self, node: Node) {
        self.wiped.insert(node);
    }

    pub fn note_lost_key(&mut self, key: NodeId, node: Node) {
        self.lost.insert(key, node);
    }

    pub fn loser_of(&self, key: NodeId) -> Option<Node> {
        self.lost.get(&key).copied()
    }

    /// Both machines count as wiped too, since each will miss what the other is told.
    pub fn note_clone(&mut self, key: NodeId, original: Node, copy: Node) {
        self.cloned.insert(key);
        self.wiped.extend([original, copy]);
    }

    pub fn note_usurper(&mut self, key: NodeId) {
        self.usurpers.insert(key);
    }

    pub fn has_usurped(&self, key: NodeId) -> bool {
        self.usurpers.contains(&key)
    }

    /// The operator never makes a controller of such a key.
    pub fn is_suspect(&self, key: NodeId) -> bool {
        self.was_cloned(key) || self.has_usurped(key)
    }

    pub fn was_wiped(&self, node: Node) -> bool {
        self.wiped.contains(&node)
    }

    pub fn was_cloned(&self, key: NodeId) -> bool {
        self.cloned.contains(&key)
    }

    pub fn any_wiped(&self) -> bool {
        !self.wiped.is_empty()
    }

    pub fn any_cloned(&self) -> bool {
        !self.cloned.is_empty()
    }
}
