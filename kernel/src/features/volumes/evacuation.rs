//! Finds new homes for the volumes of hosts that are retiring, or are drained with their volumes.

use std::collections::BTreeSet;

use super::rows::{Stage, VolumeCommand};
use super::rules::VolumeView;
use super::views::volume_info;
use crate::api::VolumeState;
use crate::base::{Name, NodeId};
use crate::cluster::Fleet;

/// Picks the host that volumes go to: for their workload, if they have one, and among the hosts that would take them.
pub(crate) type ChooseHome<'a> = &'a mut dyn FnMut(Option<&Name>, &dyn Fn(&NodeId) -> bool) -> Option<NodeId>;

/// One workload's volumes at a time, so that each choice sees the last. `is_barred` says whether a volume is not to be
/// offered to a host just now.
pub(super) fn next_move_from(
    view: VolumeView,
    node: NodeId,
    is_barred: &dyn Fn(&Name, NodeId) -> bool,
    choose: ChooseHome,
) -> Option<VolumeCommand> {
    let movable = |name: &&Name| {
        view.volumes
            .get(*name)
            .is_some_and(|row| row.home == node && row.stage == Stage::Ready && !row.unchecked)
    };
    view.volumes.on(node).map(|(name, _)| name).filter(movable).find_map(|name| {
        let user = view
            .writer_of(name)
            .map(|(_, writer)| &writer.workload)
            .or_else(|| view.workloads.users_of(name).next());
        let all = user.map_or(BTreeSet::new(), |user| view.workloads[user].template().volumes.clone());
        let names: BTreeSet<_> = all.iter().filter(movable).chain([name]).cloned().collect();
        // Those that have left already decide it.
        let ahead = all
            .iter()
            .filter_map(|other| view.volumes.get(other))
            .map(|row| row.destination())
            .find(|host| *host != node);
        let takes = |host: &NodeId| {
            let allows = |name| !is_barred(name, *host) && view.may_move(name, *host, names.len()).is_ok();
            ahead.is_none_or(|ahead| ahead == *host) && names.iter().all(allows)
        };
        // A snapshot on the volume's own host would be lost with it.
        let has_snapshot =
            |host: &NodeId| view.volumes.snapshots().named(name).any(|(_, row)| row.host == *host);
        let to = choose(user, &|host| takes(host) && !has_snapshot(host)).or_else(|| choose(user, &takes))?;
        Some(VolumeCommand::Move { names: names.into_iter().collect(), to })
    })
}

/// Why a host still has to do with a volume.
pub(crate) enum Leaving {
    /// It is on its way.
    Waits(String),
    /// It stays until the operator does something.
    Stuck(String),
}

pub(crate) fn leaving<'a>(
    view: VolumeView<'a>,
    fleet: &'a Fleet,
    node: NodeId,
) -> impl Iterator<Item = Leaving> {
    view.volumes.on(node).map(move |(name, row)| {
        let info = volume_info(view, fleet, name, row);
        match (info.state, info.refusal) {
            (VolumeState::Ready, _) if row.home != node => {
                Leaving::Waits(format!("its old copy of the volume `{name}` is yet to be deleted"))
            }
            (VolumeState::Ready, Some(why)) => {
                Leaving::Stuck(format!("the volume `{name}` cannot move: {why}"))
            }
            (VolumeState::Ready, None) => Leaving::Stuck(format!(
                "the volume `{name}` has found no host in reach that suits it and its workload"
            )),
            (state, _) => {
                let why = info.problem.or(info.reason).map(|why| format!(": {why}")).unwrap_or_default();
                let text = format!("the volume `{name}` is {state}{why}");
                if state == VolumeState::Quarantined { Leaving::Stuck(text) } else { Leaving::Waits(text) }
            }
        }
    })
}

impl Leaving {
    pub fn into_text(self) -> String {
        let (Self::Waits(text) | Self::Stuck(text)) = self;
        text
    }
}
