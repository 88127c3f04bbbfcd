//! Begins a change of the controllers that no operator has asked for.

use crate::cluster::{ClusterView, Fleet, MemberChange, MemberChanges};
use crate::features::formation::SeatChange;
use crate::io::Io;

const ACTOR: &str = "leader";

/// The first that passes the checks that an operator's would. This controller lacks `lacking` blobs.
pub(super) fn begin_one(
    io: &Io,
    view: ClusterView,
    fleet: &Fleet,
    members: &mut MemberChanges,
    lacking: u64,
    changes: Vec<SeatChange>,
) {
    if !members.is_idle() || matches!(view.controllers.changing, Some(MemberChange::Leaving(_))) {
        return;
    }
    for change in changes {
        match change {
            SeatChange::Add(node, addr) => {
                if let Ok(membership) = members.next_membership(io, view, fleet, node, addr) {
                    return members.invite(io, None, ACTOR.into(), node, membership);
                }
            }
            SeatChange::Remove(node) => {
                if view
                    .controllers
                    .may_remove(view.nodes, node)
                    .and_then(|()| members.check_blobs(io, view, node, lacking))
                    .is_ok()
                {
                    return members.begin_removal(io, None, ACTOR.into(), node);
                }
            }
        }
    }
}
