//! The leader begins the snapshots that are due, and carries each through.

use std::collections::BTreeSet;
use std::time::Duration;

use super::choice::snapshot_host;
use super::progress::{new_route, progress_with, refusal};
use super::refusers::Refusers;
use super::rules::VolumeView;
use super::snapshots::{SnapshotCommand, SnapshotRow, SnapshotStage};
use crate::api::Health;
use crate::base::{Addr, Instant, NodeId};
use crate::cluster::Fleet;
use crate::limits;
use crate::model::{SnapshotId, Tier, VolumeProgress};

#[derive(Default)]
pub(crate) struct Snapshotter {
    /// The hosts with a snapshot that may be ready for its next step.
    due: BTreeSet<NodeId>,
    /// The cluster's uptime when the schedules were last looked at.
    looked_at: Option<Duration>,
    refusers: Refusers,
}

impl Snapshotter {
    pub fn touch(&mut self, host: NodeId) {
        self.due.insert(host);
    }

    /// `addresses` says where a host may be dialled.
    pub fn plan(
        &mut self,
        now: Instant,
        view: VolumeView,
        fleet: &Fleet,
        addresses: &dyn Fn(NodeId) -> Vec<Addr>,
    ) -> Vec<SnapshotCommand> {
        let mut commands = Vec::new();
        let mut seen = BTreeSet::new();
        while commands.len() < limits::COMMANDS_PER_ENTRY
            && let Some(host) = self.due.pop_first()
        {
            for (id, row) in view.volumes.snapshots().involving(host).filter(|(id, _)| seen.insert(*id)) {
                commands.extend(self.next_step(now, view, fleet, addresses, id, row));
            }
        }
        let uptime = view.cluster.uptime();
        if self.looked_at.replace(uptime) != Some(uptime) && view.cluster.recovering.is_none() {
            let due = view.volumes.scheduled().filter(|name| view.volumes[*name].schedule().is_due(uptime));
            let takes = due.filter_map(|name| {
                let on = snapshot_host(view, fleet, name, false, &|host| self.refusers.has(now, name, host))
                    .ok()?;
                Some(SnapshotCommand::Take { name: name.clone(), on, for_export: false })
            });
            commands.extend(takes.take(limits::COMMANDS_PER_ENTRY));
        }
        commands
    }

    fn next_step(
        &mut self,
        now: Instant,
        view: VolumeView,
        fleet: &Fleet,
        addresses: &dyn Fn(NodeId) -> Vec<Addr>,
        id: &SnapshotId,
        row: &SnapshotRow,
    ) -> Option<SnapshotCommand> {
        let own = row.assignment(id);
        let source = match (&row.stage, own.as_ref().and_then(|own| progress_with(fleet, row.host, own))) {
            (SnapshotStage::Deleting, Some(VolumeProgress::Done)) => {
                return Some(SnapshotCommand::Discarded(id.clone()));
            }
            (SnapshotStage::Taking { .. }, Some(&VolumeProgress::Stored { bytes, sent })) => {
                return Some(SnapshotCommand::Stored { id: id.clone(), bytes, sent });
            }
            (SnapshotStage::Taking { source, .. }, _) => source,
            _ => return None,
        };
        let sender = row.sender(id)?;
        let refused =
            refusal(view.nodes, fleet, own.map(|own| (row.host, own)).into_iter().chain([sender.clone()]));
        let unfit = row.parties().find_map(|host| match () {
            _ if fleet[&host].health == Health::Offline => {
                Some((host, format!("{} is offline", view.nodes.name_of(host))))
            }
            _ if view.nodes[&host].tier < Tier::Paired => {
                Some((host, format!("{} is no longer trusted", view.nodes.name_of(host))))
            }
            _ => None,
        });
        if let Some((host, why)) = refused.or(unfit) {
            self.refusers.note(now, &id.name, host);
            return Some(SnapshotCommand::Abandon { id: id.clone(), why });
        }
        new_route(fleet, addresses, source, &sender).map(|addrs| SnapshotCommand::Route(id.clone(), addrs))
    }
}
