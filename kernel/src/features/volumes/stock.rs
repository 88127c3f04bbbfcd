//! Compares what a host says that it has with what the ledger knows.

use super::loose::Fate;
use super::progress::{progress_of, progress_with};
use super::rows::VolumeCommand;
use super::rules::VolumeView;
use crate::base::NodeId;
use crate::cluster::Fleet;
use crate::model::{Holdings, Tier, VolumeProgress};

/// A host tells of a change of its holdings in the report that tells of the assignment which made it. So its latest
/// report is never behind what the ledger has made of its progress.
pub(crate) fn stock_of(view: VolumeView, fleet: &Fleet, node: NodeId) -> Option<VolumeCommand> {
    let held = &fleet.get(&node)?.seen.as_ref()?.holdings;
    let volumes = view.volumes;
    let mut found = Holdings::default();
    let mut gone = Holdings::default();
    if view.nodes.get(&node)?.tier >= Tier::Paired {
        let copies = held.copies.iter().filter(|((name, id), _)| !volumes.knows_copy(name, node, *id));
        found.copies = copies.map(|(key, whole)| (key.clone(), *whole)).collect();
        let snapshots = held.snapshots.iter().filter(|(id, _)| !volumes.snapshots().contains_key(*id));
        found.snapshots = snapshots.map(|(id, taken)| (id.clone(), *taken)).collect();
    }
    for ((name, _, id), copy) in volumes.loose().on(node) {
        let is_gone = match copy.assignment(name, *id).filter(|_| copy.fate == Fate::Deleting) {
            Some(release) => progress_with(fleet, node, &release) == Some(&VolumeProgress::Done),
            None => !held.copies.contains_key(&(name.clone(), *id)),
        };
        gone.copies.extend(is_gone.then(|| ((name.clone(), *id), copy.whole)));
    }
    for (name, row) in volumes.on(node).filter(|(_, row)| row.is_sought_on(node)) {
        let copy = (name.clone(), row.id);
        if !held.copies.contains_key(&copy)
            && matches!(progress_of(fleet, name, row, node), Some(VolumeProgress::Failed(_)))
        {
            gone.copies.insert(copy, true);
        }
    }
    for (id, row) in volumes.snapshots().involving(node) {
        if row.host == node && row.is_whole() && !held.snapshots.contains_key(id) {
            gone.snapshots.insert(id.clone(), row.taken);
        }
    }
    (found != Holdings::default() || gone != Holdings::default()).then_some(VolumeCommand::Stock {
        node,
        found,
        gone,
    })
}
