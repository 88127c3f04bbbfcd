//! What the leader shows of volumes, loose copies and snapshots.

use super::choice::snapshot_host;
use super::loose::{Fate, LooseCopy, LooseKey};
use super::progress::{progress_of, progress_with, trouble};
use super::rows::{Stage, VolumeRow};
use super::rules::VolumeView;
use super::snapshots::{SnapshotRow, SnapshotStage};
use crate::api::{SnapshotInfo, SnapshotState, VolumeInfo, VolumeState};
use crate::base::{Name, NodeId};
use crate::cluster::Fleet;
use crate::limits;
use crate::model::{SnapshotId, VolumeId, VolumeProgress};

fn bare_info(view: VolumeView, name: &Name, node: NodeId, id: VolumeId, state: VolumeState) -> VolumeInfo {
    VolumeInfo {
        name: name.to_string(),
        state,
        node,
        node_name: view.nodes.name_of(node).to_string(),
        path: format!("volumes/{name}.{id}"),
        fence: 0,
        writer: None,
        moving_to: None,
        bytes_copied: None,
        bytes: None,
        leftovers: Vec::new(),
        reason: None,
        problem: None,
        copy: id.to_string(),
        refusal: None,
        last_snapshot_ms: None,
        snapshot_every_seconds: None,
        snapshots_kept: limits::SNAPSHOTS_KEPT,
        snapshot_problem: None,
    }
}

pub(crate) fn volume_info(view: VolumeView, fleet: &Fleet, name: &Name, row: &VolumeRow) -> VolumeInfo {
    let writer = view.writer_of(name).map(|(_, writer)| writer.workload.to_string());
    let sender = row.sender(name);
    let bytes = match (
        &row.stage,
        sender.as_ref().and_then(|(host, sending)| progress_with(fleet, *host, sending)),
    ) {
        (Stage::Moving { grant: Some(grant), .. }, _) => Some(grant.header.bytes),
        (_, Some(VolumeProgress::Offering(bytes))) => Some(*bytes),
        _ => None,
    };
    let state = match row.stage {
        Stage::Creating => VolumeState::Creating,
        Stage::Ready if row.unchecked => VolumeState::Creating,
        Stage::Ready => VolumeState::Ready,
        Stage::Mirroring { .. } => VolumeState::Mirroring,
        Stage::Moving { grant: None, .. } => VolumeState::Freezing,
        Stage::Moving { .. } => VolumeState::Copying,
        Stage::Restoring { .. } => VolumeState::Restoring,
        Stage::Importing => VolumeState::Importing,
        Stage::Quarantined(_) => VolumeState::Quarantined,
        Stage::Deleting => VolumeState::Deleting,
    };
    let silent = row.parties().find(|host| !fleet[host].is_heard());
    let reason = match (&row.stage, silent, &writer) {
        (Stage::Quarantined(why), ..) => Some(why.clone()),
        (_, Some(host), _) => Some(format!("{} is out of reach", view.nodes.name_of(host))),
        (Stage::Moving { .. }, _, Some(writer)) => Some(format!("waiting for `{writer}` to stop")),
        _ => None,
    };
    let mut assignments = row.hosts().map(|host| (host, row.assignment(name, host))).chain(sender);
    let copied = |all: u64| match progress_of(fleet, name, row, row.destination()) {
        Some(VolumeProgress::Working(bytes)) => all.min(*bytes),
        Some(VolumeProgress::Done | VolumeProgress::CaughtUp | VolumeProgress::Received(_)) => all,
        _ => 0,
    };
    let schedule = row.schedule();
    let snapshots = view.volumes.snapshots();
    let elsewhere = snapshots.kept(name, row.lineage()).filter(|(_, snapshot)| snapshot.host != row.home);
    let nowhere = || {
        let due = schedule.is_due(view.cluster.uptime()) && snapshots.taking(name).is_none();
        due.then(|| snapshot_host(view, fleet, name, false, &|_| false).err())
            .flatten()
            .map(|error| error.to_string())
    };
    let bare = bare_info(view, name, row.home, row.id, state);
    VolumeInfo {
        path: row.path().map_or_else(|| bare.path.clone(), str::to_owned),
        fence: row.fence,
        writer,
        moving_to: row.target(),
        bytes_copied: bytes.map(copied),
        bytes,
        leftovers: row.leftovers.keys().copied().collect(),
        reason,
        problem: assignments.find_map(|(host, assignment)| trouble(view.nodes, fleet, host, &assignment)),
        refusal: row.refusal.clone(),
        last_snapshot_ms: elsewhere.last().map(|(_, snapshot)| snapshot.taken.time_ms),
        snapshot_every_seconds: schedule.every.map(|every| every.as_secs()),
        snapshots_kept: schedule.keep,
        snapshot_problem: nowhere().or(schedule.problem.clone()),
        ..bare
    }
}

pub(super) fn loose_info(
    view: VolumeView,
    fleet: &Fleet,
    (name, node, id): &LooseKey,
    copy: &LooseCopy,
) -> VolumeInfo {
    let host = view.nodes.name_of(*node);
    let (state, reason) = match copy.fate {
        Fate::Unknown => (
            VolumeState::Unknown,
            Some(format!(
                "use it with `moorline volume reclaim {name} {host} --copy {id}`, or give it up with `moorline volume rm {name} --copy {id}`"
            )),
        ),
        Fate::Removed(at) => {
            let hours = at.saturating_sub(view.cluster.uptime()).as_secs() / 3600;
            let use_of_it = if copy.whole {
                format!("`moorline volume reclaim {name} {host} --copy {id}` brings it back")
            } else {
                "it is not whole".into()
            };
            (VolumeState::Removed, Some(format!("kept for {hours}h more; {use_of_it}")))
        }
        Fate::Deleting => {
            (VolumeState::Deleting, (!fleet[node].is_heard()).then(|| format!("{host} is out of reach")))
        }
    };
    let problem =
        copy.assignment(name, *id).and_then(|assignment| trouble(view.nodes, fleet, *node, &assignment));
    VolumeInfo { fence: copy.fence, reason, problem, ..bare_info(view, name, *node, *id, state) }
}

pub(super) fn snapshot_info(
    view: VolumeView,
    fleet: &Fleet,
    id: &SnapshotId,
    row: &SnapshotRow,
) -> SnapshotInfo {
    let state = match row.stage {
        SnapshotStage::Taking { .. } => SnapshotState::Copying,
        SnapshotStage::Deleting => SnapshotState::Deleting,
        _ if row.expires.is_some() => SnapshotState::Removed,
        SnapshotStage::Kept => SnapshotState::Ready,
        SnapshotStage::Found => SnapshotState::Unknown,
    };
    let silent = row.parties().find(|host| !fleet[host].is_heard());
    let mut assignments =
        row.assignment(id).map(|assignment| (row.host, assignment)).into_iter().chain(row.sender(id));
    let mut info = SnapshotInfo::new(id, state, row.host, &view.nodes.name_of(row.host));
    info.time_ms = row.taken.time_ms;
    info.bytes = row.taken.bytes;
    info.bytes_sent = row.sent;
    info.reason = silent
        .map(|host| format!("{} is out of reach", view.nodes.name_of(host)))
        .or_else(|| assignments.find_map(|(host, assignment)| trouble(view.nodes, fleet, host, &assignment)));
    info
}
