//! The leader turns what hosts report of their volumes into the next step in the ledger.

use std::collections::BTreeSet;
use std::time::Duration;

use super::evacuation::{ChooseHome, next_move_from};
use super::progress::{has_more, new_route, progress_of, refusal};
use super::refusers::Refusers;
use super::rows::{Grant, Stage, VolumeCommand, VolumeRow};
use super::rules::VolumeView;
use super::stock::stock_of;
use crate::api::Health;
use crate::base::{Addr, Instant, Name, NodeId};
use crate::cluster::Fleet;
use crate::limits;
use crate::model::{Fence, Part, Session, VolumeId, VolumeProgress};

/// How often homes are looked for, for the volumes that have to leave their host.
const EVACUATE_EVERY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Handoffs {
    /// The hosts with a volume that may be ready for its next step.
    due: BTreeSet<NodeId>,
    /// The hosts whose holdings may differ from what the ledger knows.
    unstocked: BTreeSet<NodeId>,
    /// The hosts whose volumes are to leave.
    shedding: BTreeSet<NodeId>,
    evacuate_at: Instant,
    refusers: Refusers,
}

impl Handoffs {
    pub fn touch(&mut self, host: NodeId) {
        self.due.insert(host);
        self.unstocked.insert(host);
    }

    pub fn on_node_row(&mut self, view: VolumeView, node: NodeId) {
        if !view.nodes.get(&node).is_some_and(|row| row.sheds_volumes()) {
            self.shedding.remove(&node);
            return;
        }
        self.shedding.insert(node);
        // The operator may have mended what was refused, and asked again.
        for (name, _) in view.volumes.on(node) {
            self.refusers.forget(name);
        }
    }

    pub fn refusers(&self) -> &Refusers {
        &self.refusers
    }

    /// These have to precede any placement, which might make an empty volume in the place of one that they find.
    pub fn take_stock(&mut self, view: VolumeView, fleet: &Fleet) -> Vec<VolumeCommand> {
        std::mem::take(&mut self.unstocked)
            .into_iter()
            .filter_map(|host| stock_of(view, fleet, host))
            .collect()
    }

    pub fn evacuate(&mut self, now: Instant, view: VolumeView, choose: ChooseHome) -> Vec<VolumeCommand> {
        if self.shedding.is_empty() || now < self.evacuate_at || view.cluster.recovering.is_some() {
            return Vec::new();
        }
        self.evacuate_at = now + EVACUATE_EVERY;
        let next = |&from: &NodeId| {
            next_move_from(view, from, &|name, to| self.refusers.bars(now, name, from, to), choose)
        };
        self.shedding.iter().filter_map(next).collect()
    }

    /// `addresses` says where a host may be dialled.
    pub fn plan(
        &mut self,
        now: Instant,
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
                commands.extend(finished_parts(fleet, name, row));
                commands.extend(self.turn_back(now, view, fleet, name, row).or_else(|| {
                    copy_step(view, fleet, addresses, name, row)
                        .or_else(|| handoff_step(view, fleet, addresses, name, row))
                }));
            }
        }
        commands
    }

    /// Ends what a host has refused, and lets a writer go on whose target has gone. A workload's volumes turn back
    /// together, and not once one of them has arrived.
    fn turn_back(
        &mut self,
        now: Instant,
        view: VolumeView,
        fleet: &Fleet,
        name: &Name,
        row: &VolumeRow,
    ) -> Option<VolumeCommand> {
        if matches!(row.stage, Stage::Creating | Stage::Ready | Stage::Quarantined(_) | Stage::Deleting) {
            return None;
        }
        let volumes = match row.target() {
            Some(to)
                if view
                    .group_of(name)
                    .iter()
                    .any(|other| view.volumes.get(other).is_some_and(|other| other.home == to)) =>
            {
                return None;
            }
            Some(_) => fellow_travellers(view, name, row).map(|(name, row)| (name, row.fence)).collect(),
            None => vec![(name.clone(), row.fence)],
        };
        let assignments =
            [row.home].into_iter().chain(row.target()).map(|host| (host, row.assignment(name, host)));
        if let Some((host, why)) = refusal(view.nodes, fleet, assignments.chain(row.sender(name))) {
            self.refusers.note(now, name, host);
            return Some(VolumeCommand::Refuse { volumes, why });
        }
        let is_stranded =
            matches!(row.stage, Stage::Moving { to, .. } if fleet[&to].health == Health::Offline);
        (is_stranded && fleet[&row.home].is_heard()).then_some(VolumeCommand::Thaw(volumes))
    }
}

/// The instances that wrote to a copy which has been replaced, and whose hosts are not there to say that they have
/// stopped. An exclusive one is left to its lease.
pub(crate) fn lost_writers(view: VolumeView, fleet: &Fleet) -> Vec<Fence> {
    let former = view.volumes.replaced().iter().filter_map(|name| view.volumes[name].former_writer);
    let is_lost = |fence: &Fence| {
        view.instances.get(fence).is_some_and(|row| {
            !row.is_ended() && row.lease.is_none() && fleet[&row.node].health == Health::Offline
        })
    };
    former.filter(is_lost).collect()
}

/// This volume, and the others of its workload that are making the same move.
fn fellow_travellers<'a>(
    view: VolumeView<'a>,
    name: &Name,
    row: &'a VolumeRow,
) -> impl Iterator<Item = (Name, &'a VolumeRow)> {
    let group = view
        .group_of(name)
        .into_iter()
        .filter_map(move |name| view.volumes.get(&name).map(|row| (name, row)));
    group.filter(move |(_, other)| (other.home, other.target()) == (row.home, row.target()))
}

fn finished_parts(fleet: &Fleet, name: &Name, row: &VolumeRow) -> Vec<VolumeCommand> {
    let done = |node: NodeId| {
        let assignment = row.assignment(name, node);
        let due = match assignment.part {
            Part::Create | Part::Restore(_) | Part::Import => true,
            Part::Write => row.unchecked,
            Part::Delete => node != row.home || row.leftovers.is_empty(),
            _ => false,
        };
        (due && progress_of(fleet, name, row, node) == Some(&VolumeProgress::Done))
            .then(|| VolumeCommand::Done { name: name.clone(), node, fence: assignment.fence })
    };
    row.hosts().filter_map(done).collect()
}

fn copy_step(
    view: VolumeView,
    fleet: &Fleet,
    addresses: &dyn Fn(NodeId) -> Vec<Addr>,
    name: &Name,
    row: &VolumeRow,
) -> Option<VolumeCommand> {
    let (Stage::Mirroring { source, .. } | Stage::Restoring { source, .. }) = &row.stage else { return None };
    if let Some(addrs) = new_route(fleet, addresses, source, &row.sender(name)?) {
        return Some(VolumeCommand::Route { name: name.clone(), fence: row.fence, addrs });
    }
    let to = row.target().filter(|to| fleet[to].is_heard())?;
    let mirroring =
        fellow_travellers(view, name, row).filter(|(_, row)| matches!(row.stage, Stage::Mirroring { .. }));
    let caught_up = |(name, row): (Name, &VolumeRow)| {
        (progress_of(fleet, &name, row, to) == Some(&VolumeProgress::CaughtUp)).then_some((name, row.fence))
    };
    mirroring.map(caught_up).collect::<Option<_>>().map(VolumeCommand::Freeze)
}

fn handoff_step(
    view: VolumeView,
    fleet: &Fleet,
    addresses: &dyn Fn(NodeId) -> Vec<Addr>,
    name: &Name,
    row: &VolumeRow,
) -> Option<VolumeCommand> {
    let Stage::Moving { to, frozen, grant } = &row.stage else { return None };
    if let Some(VolumeProgress::Received(receipt)) = progress_of(fleet, name, row, *to)
        && row.is_settled_by(view.cluster.id, receipt)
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
        (old.session, old.header) != (session, header) || has_more(&next.addrs, &old.addrs)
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
