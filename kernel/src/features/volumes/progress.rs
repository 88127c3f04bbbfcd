//! What hosts have said about their assignments to volumes.

use std::collections::BTreeSet;

use super::rows::{Source, VolumeRow};
use crate::base::{Addr, Name, NodeId, clip};
use crate::cluster::{Fleet, Nodes};
use crate::limits;
use crate::model::{VolumeAssignment, VolumeProgress};

pub(super) fn progress_with<'a>(
    fleet: &'a Fleet,
    host: NodeId,
    assignment: &VolumeAssignment,
) -> Option<&'a VolumeProgress> {
    let (fence, progress) = fleet.get(&host)?.seen.as_ref()?.volumes.get(&assignment.id)?;
    (*fence == assignment.fence).then_some(progress)
}

/// What the host has said about the assignment that it has now.
pub(super) fn progress_of<'a>(
    fleet: &'a Fleet,
    name: &Name,
    row: &VolumeRow,
    host: NodeId,
) -> Option<&'a VolumeProgress> {
    progress_with(fleet, host, &row.assignment(name, host))
}

/// Why the host's last try failed, with its name.
pub(super) fn trouble(
    nodes: &Nodes,
    fleet: &Fleet,
    host: NodeId,
    assignment: &VolumeAssignment,
) -> Option<String> {
    let (VolumeProgress::Failed(why) | VolumeProgress::Refused(why)) =
        progress_with(fleet, host, assignment)?
    else {
        return None;
    };
    Some(format!("{}: {}", nodes.name_of(host), clip(why, 2 * limits::TEXT_BYTES)))
}

/// The first of the hosts that has refused its assignment, and why.
pub(super) fn refusal(
    nodes: &Nodes,
    fleet: &Fleet,
    mut assignments: impl Iterator<Item = (NodeId, VolumeAssignment)>,
) -> Option<(NodeId, String)> {
    let (host, assignment) = assignments.find(|(host, assignment)| {
        matches!(progress_with(fleet, *host, assignment), Some(VolumeProgress::Refused(_)))
    })?;
    Some((host, trouble(nodes, fleet, host, &assignment)?))
}

/// Where the sender may be dialled, if it offers the files and the taker has yet to be told of those addresses.
pub(super) fn new_route(
    fleet: &Fleet,
    addresses: &dyn Fn(NodeId) -> Vec<Addr>,
    source: &Source,
    (host, sending): &(NodeId, VolumeAssignment),
) -> Option<Vec<Addr>> {
    let offers = fleet[host].is_heard()
        && matches!(progress_with(fleet, *host, sending), Some(VolumeProgress::Offering(_)));
    offers
        .then(|| addresses(*host))
        .filter(|addrs| source.addrs.as_ref().is_none_or(|old| has_more(addrs, old)))
}

pub(super) fn has_more(addrs: &[Addr], old: &[Addr]) -> bool {
    !BTreeSet::from_iter(addrs).is_subset(&BTreeSet::from_iter(old))
}
