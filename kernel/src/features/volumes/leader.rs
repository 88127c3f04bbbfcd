//! The leader turns what hosts report of their volumes into the next step in the ledger.

use std::collections::BTreeSet;

use super::rows::{Grant, Stage, VolumeCommand, VolumeRow};
use super::rules::VolumeView;
use crate::base::{Addr, Name, NodeId};
use crate::cluster::Fleet;
use crate::limits;
use crate::model::{Part, Session, VolumeId, VolumeProgress, VolumeReceipt};

/// The hosts with a volume that may be ready for its next step.
#[derive(Default)]
pub(crate) struct Handoffs {
    due: BTreeSet<NodeId>,
}

impl Handoffs {
    pub fn touch(&mut self, host: NodeId) {
        self.due.insert(host);
    }

    /// `addresses` says where a host may be dialled.
    pub fn plan(
        &mut self,
        view: VolumeView,
        fleet: &Fleet,
        addresses: &dyn Fn(NodeId) -> Vec<Addr>,
    ) -> Vec<VolumeCommand> {
        let mut commands = Vec::new();
        let mut seen = BTreeSet::new();
        while commands.len() < limits::COMMANDS_PER_ENTRY
            && let Some(host) = self.due.pop_first()
        {
            for (name, row) in view.volumes.on(host).filter(|(name, _)| seen.insert(*name)) {
                commands.extend(next_steps(view, fleet, addresses, name, row));
            }
        }
        commands
    }
}

/// What the host has said about the assignment that it has now.
pub(super) fn progress_of<'a>(
    fleet: &'a Fleet,
    name: &Name,
    row: &VolumeRow,
    host: NodeId,
) -> Option<&'a VolumeProgress> {
    let (fence, progress) = fleet.get(&host)?.seen.as_ref()?.volumes.get(&row.id)?;
    (*fence == row.assignment(name, host).fence).then_some(progress)
}

fn next_steps(
    view: VolumeView,
    fleet: &Fleet,
    addresses: &dyn Fn(NodeId) -> Vec<Addr>,
    name: &Name,
    row: &VolumeRow,
) -> Vec<VolumeCommand> {
    let done = |node: NodeId| {
        let assignment = row.assignment(name, node);
        let due = assignment.part == Part::Create
            || (assignment.part == Part::Write && row.unchecked)
            || (assignment.part == Part::Delete && (node != row.home || row.leftovers.is_empty()));
        (due && progress_of(fleet, name, row, node) == Some(&VolumeProgress::Done))
            .then(|| VolumeCommand::Done { name: name.clone(), node, fence: assignment.fence })
    };
    row.hosts().filter_map(done).chain(handoff_step(view, fleet, addresses, name, row)).collect()
}

fn handoff_step(
    view: VolumeView,
    fleet: &Fleet,
    addresses: &dyn Fn(NodeId) -> Vec<Addr>,
    name: &Name,
    row: &VolumeRow,
) -> Option<VolumeCommand> {
    let Stage::Moving { to, frozen, grant } = &row.stage else { return None };
    if let (Some(grant), Some(VolumeProgress::Received(receipt))) =
        (grant, progress_of(fleet, name, row, *to))
        && receipt.open(*to, view.cluster.id)
            == Some(VolumeReceipt { header: grant.header, fence: row.fence })
    {
        return Some(VolumeCommand::Consume { name: name.clone(), receipt: receipt.clone() });
    }
    // A target that has the whole copy can finish under a new session, although the source is gone.
    let header = match progress_of(fleet, name, row, row.home) {
        Some(VolumeProgress::Listed(header)) if (header.volume, header.revision) == (row.id, *frozen) => {
            *header
        }
        _ => grant.as_ref()?.header,
    };
    let session = fleet.get(to)?.live.as_ref()?.session;
    let source_is_heard = fleet[&row.home].is_heard();
    let addrs = grant
        .as_ref()
        .filter(|_| !source_is_heard)
        .map_or_else(|| addresses(row.home), |old| old.addrs.clone());
    let next = Box::new(Grant { session, header, addrs });
    let is_new = grant.as_ref().is_none_or(|old| {
        let set = |grant: &Grant| BTreeSet::from_iter(grant.addrs.clone());
        (old.session, old.header) != (session, header) || !set(&next).is_subset(&set(old))
    });
    (is_new && view.writer_of(name).is_none()).then(|| VolumeCommand::Grant {
        name: name.clone(),
        fence: row.fence,
        grant: next,
    })
}

/// The volumes whose copies the host has, and waits to hear about before it signs, each with its fence.
pub(crate) fn unconfirmed_grants(
    view: VolumeView,
    fleet: &Fleet,
    host: NodeId,
    session: Session,
) -> Vec<(VolumeId, u64)> {
    let waits = move |(name, row): &(&Name, &VolumeRow)| {
        matches!(&row.stage, Stage::Moving { to, grant: Some(grant), .. } if *to == host && grant.session == session)
            && progress_of(fleet, name, row, host) == Some(&VolumeProgress::Done)
    };
    view.volumes.on(host).filter(waits).map(|(_, row)| (row.id, row.fence)).collect()
}
