//! What really is the case, for those who may look and not touch.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::NodeId;
use moorline_kernel::base::Addr;
use moorline_kernel::ledger::Ledger;
use moorline_kernel::model::{Blob, Part, Version, VolumeId};
use moorline_kernel::port::Source;

use crate::base::event::{BlobStep, Transfer};
use crate::base::{Node, address};
use crate::machine::Machine;
use crate::machine::volumes::Offer;
use crate::ports::log::Log;
use crate::ports::network::Network;

/// The spare machine that starts with a copy of another's disk.
pub(crate) const TWIN: &str = "t0";

pub(crate) struct Scene<'a> {
    pub now: Duration,
    pub machines: &'a [Machine],
    pub names: &'a BTreeMap<String, Node>,
    pub network: &'a Network,
    pub log: &'a Log,
    /// The index that the log has reached. While an entry is being checked, it is the one before that.
    pub log_len: u64,
}

impl<'a> Scene<'a> {
    pub fn node(&self, name: &str) -> Node {
        *self.names.get(name).unwrap_or_else(|| panic!("there is no node `{name}`"))
    }

    pub fn id(&self, name: &str) -> NodeId {
        self.machines[self.node(name)].id()
    }

    /// The machines with this key. A Seed has none, and a copied disk makes a second.
    pub fn holders_of(&self, key: NodeId) -> impl Iterator<Item = &'a Machine> {
        self.machines.iter().filter(move |machine| machine.id() == key)
    }

    pub fn next_entry(&self) -> Version {
        Version { epoch: self.log.epoch(), index: self.log_len + 1 }
    }

    pub fn leader_ledger(&self) -> Option<&'a Ledger> {
        self.machines[self.log.leader()?].ledger()
    }

    /// Whether it has applied the log as far as `log_len`.
    pub fn is_whole(&self, ledger: &Ledger) -> bool {
        ledger.cluster.version == Version { epoch: self.log.epoch(), index: self.log_len }
    }

    pub fn whole_ledger(&self) -> Option<&'a Ledger> {
        self.leader_ledger().filter(|ledger| self.is_whole(ledger))
    }

    /// The spare machine, while it runs with a copy of another machine's disk.
    pub fn twin(&self) -> Option<Node> {
        self.names.get(TWIN).copied().filter(|twin| self.machines[*twin].is_up())
    }

    pub fn is_spare(&self, node: Node) -> bool {
        self.machines[node].name() == TWIN
    }

    /// Whether the machine is at the address that it began with.
    pub fn is_at_home(&self, node: Node) -> bool {
        self.network.node_at(&address(self.machines[node].name())) == Some(node)
    }

    /// Whether a stream could be opened now and, if so, whether it would need a relay.
    pub fn stream_path(&self, from: Node, to: Node, addrs: &[Addr]) -> Option<bool> {
        self.network.stream_path(self.machines, from, to, addrs)
    }

    /// For each blob of a transfer, the first of its sources that is in reach and has it.
    pub fn blob_sources(&self, step: &BlobStep) -> BTreeMap<Blob, Node> {
        if !self.machines[step.node].disk.fault().takes_files() {
            return BTreeMap::new();
        }
        let blobs = match &step.what {
            Transfer::Fetch(blob) => vec![*blob],
            Transfer::Supply { assignment, .. } => assignment.blobs().collect(),
        };
        let find = |blob: Blob, source: &Source| {
            self.machines.iter().position(|machine| {
                machine.id() == source.node
                    && machine.is_awake()
                    && machine.blob_store.serves(blob, source)
                    && self.stream_path(step.node, machine.node(), &source.addrs).is_some()
            })
        };
        let sharers = |blob| match &step.what {
            Transfer::Supply { assignment, .. } => {
                self.machines[step.node].blob_store.sharers(assignment.fence, blob)
            }
            Transfer::Fetch(_) => &[],
        };
        let first = |blob| sharers(blob).iter().chain(&step.sources).find_map(|source| find(blob, source));
        blobs.into_iter().filter_map(|blob| Some((blob, first(blob)?))).collect()
    }

    /// The machine in reach that would send the node what its assignment with this id asks for, and what it offers.
    pub fn volume_source(&self, node: Node, id: VolumeId) -> Option<(Node, Offer)> {
        let taker = &self.machines[node];
        let part = &taker.volumes.assignment(id)?.part;
        self.machines.iter().find_map(|source| {
            let (from, addrs, offer) = match part {
                Part::Receive { from, addrs, header, .. } => {
                    let lends = source.volumes.lends(source.life(), id, taker.id(), header);
                    (from, addrs, lends.then_some(Offer::Still(header.entries))?)
                }
                Part::Mirror(feed) | Part::Store(_, feed) | Part::Restore(feed) => {
                    (&feed.from, &feed.addrs, source.volumes.offer(source.life(), feed, taker.id())?)
                }
                _ => return None,
            };
            let in_reach = source.node() == node || self.stream_path(node, source.node(), addrs).is_some();
            (source.id() == *from && in_reach).then_some((source.node(), offer))
        })
    }
}
