//! The steps of a move, each from one row to the next.
//!
//! ```text
//! Begin     the writer runs on. The source lists the files, and says whether they can be copied faithfully
//! Route     the target fetches them, again and again, until it comes no closer
//! Freeze    the writer is stopped, and the source holds the fence: it lists the files, and lets nothing write
//! Grant     one attempt, for the target's session and that list. A later grant voids it
//! Consume   the target's signed receipt makes it the home. Only now is the source told to delete its copy
//! ```
//!
//! Only the home is ever told that it may write, and the source has durably given that up before it makes the list that
//! counts. So there is at most one writable copy, wherever a crash falls.

use super::rows::{Grant, Source, Stage, VolumeRow};
use crate::base::{Addr, Digest, NodeId, Signed};
use crate::cluster::{Nodes, Step, VolumeStep};
use crate::model::VolumeReceipt;

/// A step with a `fence` is void once the volume is past that.
pub(crate) enum MoveStep {
    /// A move to where it is calls off any other. One that is `frozen` from the start has had its writer told to stop.
    Begin {
        to: NodeId,
        frozen: bool,
    },
    /// A restore has this step too.
    Route {
        fence: u64,
        addrs: Vec<Addr>,
    },
    /// It is mirroring, and its writer has been told to stop.
    Freeze,
    /// Voids any grant, as calling the move off does.
    Thaw {
        fence: u64,
    },
    /// It is moving.
    Refuse(String),
    /// It has no writer.
    Grant {
        fence: u64,
        grant: Box<Grant>,
    },
    Consume(Signed<VolumeReceipt>),
}

/// Edits the row, and returns its next stage with what the audit log is to say. Nothing, if the step is void.
pub(super) fn advance(
    step: &Step,
    nodes: &Nodes,
    row: &mut VolumeRow,
    what: MoveStep,
) -> Option<(Stage, VolumeStep)> {
    let next = row.next_fence(step);
    let from = nodes.name_of(row.home);
    let freeze = |to| {
        (
            Stage::Moving { to, frozen: next, grant: None },
            VolumeStep::Moving { from: from.clone(), to: nodes.name_of(to) },
        )
    };
    let mirror = |to| {
        (
            Stage::Mirroring { to, source: Source::new(next) },
            VolumeStep::Mirroring { from: from.clone(), to: nodes.name_of(to) },
        )
    };
    Some(match (what, row.stage.clone()) {
        (MoveStep::Route { fence, .. } | MoveStep::Thaw { fence } | MoveStep::Grant { fence, .. }, _)
            if fence != row.fence =>
        {
            return None;
        }
        (MoveStep::Begin { to, .. }, _) if to == row.destination() => return None,
        (MoveStep::Begin { to, frozen }, _) => {
            leave_target(row, nodes, next);
            match frozen {
                _ if to == row.home => (Stage::Ready, VolumeStep::CalledOff),
                true => freeze(to),
                false => mirror(to),
            }
        }
        (MoveStep::Route { addrs, .. }, mut stage) => {
            let (Stage::Mirroring { source, .. } | Stage::Restoring { source, .. }) = &mut stage else {
                return None;
            };
            source.addrs = Some(addrs);
            let taker = row.destination();
            row.leftovers.remove(&taker);
            row.mirrored = row.target();
            (stage, VolumeStep::Routed(nodes.name_of(taker)))
        }
        (MoveStep::Freeze, _) => freeze(row.destination()),
        (MoveStep::Thaw { .. }, Stage::Moving { to, .. }) => {
            row.mirrored = row.granted_target();
            mirror(to)
        }
        (MoveStep::Refuse(why), _) => {
            leave_target(row, nodes, next);
            row.refusal = Some(why.clone());
            (Stage::Ready, VolumeStep::Refused(why))
        }
        (MoveStep::Grant { grant, .. }, Stage::Moving { to, frozen, .. })
            if (grant.header.volume, grant.header.revision) == (row.id, frozen) =>
        {
            row.leftovers.remove(&to);
            let detail = VolumeStep::Granted {
                to: nodes.name_of(to),
                entries: grant.header.entries,
                bytes: grant.header.bytes,
            };
            (Stage::Moving { to, frozen, grant: Some(grant) }, detail)
        }
        (MoveStep::Consume(signed), Stage::Moving { to, grant: Some(grant), .. })
            if row.is_settled_by(step.cluster.id, &signed) =>
        {
            // An adopted directory was never Moorline's to delete.
            if row.adopted.take().is_none_or(|(node, _)| node != row.home) {
                row.leftovers.insert(row.home, next);
            }
            row.home = to;
            row.mirrored = None;
            (Stage::Ready, VolumeStep::Arrived(nodes.name_of(to), Digest(grant.header.digest)))
        }
        (MoveStep::Thaw { .. } | MoveStep::Grant { .. } | MoveStep::Consume(_), _) => return None,
    })
}

/// The present target, if it has been sent anything, is to delete that.
fn leave_target(row: &mut VolumeRow, nodes: &Nodes, fence: u64) {
    row.leftovers.extend(row.granted_target().filter(|old| !nodes.is_revoked(*old)).map(|old| (old, fence)));
    row.mirrored = None;
}
