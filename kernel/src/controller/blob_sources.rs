//! Where a controller fetches a blob. Only the leader asks a host, which may have a slow link.

use crate::base::NodeId;
use crate::cluster::Fleet;
use crate::io::Io;
use crate::ledger::Ledger;
use crate::model::Blob;
use crate::port::Source;

/// The host that made it, if it is an output, and then the other controllers.
pub(super) fn for_leader(io: &Io, ledger: &Ledger, fleet: &Fleet, blob: Blob) -> Vec<Source> {
    let claim = ledger.blobs.get(&blob).and_then(|row| ledger.jobs.current_claim(row.origin?));
    let host = claim.map(|claim| {
        let node = ledger.nodes.machine_of(claim.node);
        Source {
            node,
            addrs: fleet.addresses(io, ledger.cluster_view(), node),
            fence: Some(claim.assignment.fence),
        }
    });
    host.into_iter().chain(for_follower(io, ledger, None)).collect()
}

/// The other controllers, with the leader first.
pub(super) fn for_follower(io: &Io, ledger: &Ledger, leader: Option<NodeId>) -> Vec<Source> {
    let others = ledger.cluster_view().other_controllers(io).into_iter();
    let mut peers: Vec<_> = others.filter(|other| io.links.is_connected(*other)).collect();
    peers.sort_by_key(|other| Some(*other) != leader);
    peers.into_iter().map(|node| Source { node, addrs: Vec::new(), fence: None }).collect()
}
