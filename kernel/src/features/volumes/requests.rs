//! Calls about volumes and their snapshots.

use super::choice::{check_fit, new_home, snapshot_host};
use super::loose::{Fate, LooseCopy, LooseKey};
use super::rows::VolumeCommand;
use super::rules::VolumeView;
use super::snapshots::SnapshotCommand;
use super::views::{loose_info, snapshot_info, volume_info};
use crate::api::{Reply, SnapshotRequest, VolumeInfo, VolumeRequest};
use crate::base::{Error, ErrorCode, Name, NodeId, clip, units};
use crate::cluster::Fleet;
use crate::cluster::Handling::{self, Answer, Propose};
use crate::limits;
use crate::model::{SnapshotId, VolumeId};

pub(crate) fn handle(
    view: VolumeView,
    fleet: &Fleet,
    request: VolumeRequest,
) -> Result<Handling<VolumeCommand>, Error> {
    let command = match request {
        VolumeRequest::List { only } => return Ok(Answer(Reply::Volumes(list(view, fleet, only)?))),
        VolumeRequest::Removed => {
            let removed =
                view.volumes.loose().iter().filter(|(_, copy)| matches!(copy.fate, Fate::Removed(_)));
            return Ok(Answer(Reply::Volumes(
                removed.map(|(key, copy)| loose_info(view, fleet, key, copy)).collect(),
            )));
        }
        VolumeRequest::Create { name, node, path } => VolumeCommand::Create {
            name,
            node: fleet.find(view.nodes, &node)?,
            path: path.as_deref().map(normal_path).transpose()?,
        },
        VolumeRequest::Move { names, .. } if !(1..=limits::VOLUMES_PER_HOST).contains(&names.len()) => {
            return Err(
                ErrorCode::Limit.with(format!("one call moves 1 to {} volumes", limits::VOLUMES_PER_HOST))
            );
        }
        VolumeRequest::Move { names, to } => {
            let to = fleet.find(view.nodes, &to)?;
            names.iter().try_for_each(|name| {
                view.check_users_can_follow(name, to, |other| names.contains(other).then_some(to))
            })?;
            VolumeCommand::Move { names, to }
        }
        VolumeRequest::Remove { name, copy, now } => VolumeCommand::Remove { name, copy, now },
        VolumeRequest::Reclaim { name, node, copy } => {
            reclaim(view, name, fleet.find(view.nodes, &node)?, copy)?
        }
        VolumeRequest::Import { name, node } => {
            VolumeCommand::Import { node: home(view, fleet, &name, node, None)?, name }
        }
        VolumeRequest::Restore { name, snapshot, to } => {
            let snapshot = match snapshot {
                Some(number) => numbered(view, &name, number)?,
                None => newest(view, fleet, &name)?,
            };
            let to = home(view, fleet, &name, to, Some(view.volumes.snapshots()[&snapshot].host))?;
            VolumeCommand::Restore { snapshot, to }
        }
    };
    Ok(Propose(command))
}

/// By name. A volume comes before the loose copies of that name.
fn list(view: VolumeView, fleet: &Fleet, only: Option<Name>) -> Result<Vec<VolumeInfo>, Error> {
    let is_listed = |(_, copy): &(&LooseKey, &LooseCopy)| !matches!(copy.fate, Fate::Removed(_));
    let loose = |(key, copy)| loose_info(view, fleet, key, copy);
    let Some(name) = only else {
        let volumes = view.volumes.iter().map(|(name, row)| volume_info(view, fleet, name, row));
        let mut all: Vec<_> =
            volumes.chain(view.volumes.loose().iter().filter(is_listed).map(loose)).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        return Ok(all);
    };
    let copy = view
        .volumes
        .loose()
        .named(&name)
        .find(is_listed)
        .map(|(key, copy)| loose_info(view, fleet, key, copy));
    let volume = view.volumes.find(&name).map(|row| volume_info(view, fleet, &name, row));
    Ok(vec![volume.or_else(|missing| copy.ok_or(missing))?])
}

fn reclaim(
    view: VolumeView,
    name: Name,
    node: NodeId,
    copy: Option<VolumeId>,
) -> Result<VolumeCommand, Error> {
    let own = view.volumes.get(&name).map(|row| (row.id, row.home));
    let there = view
        .volumes
        .loose()
        .named(&name)
        .filter(|((_, host, _), loose)| *host == node && loose.whole && loose.fate != Fate::Deleting);
    let mut ids: Vec<_> = there.map(|((.., id), _)| *id).collect();
    ids.extend(own.filter(|(_, home)| *home == node && !view.is_at_hand(&name)).map(|(id, _)| id));
    let chosen = match (copy, &ids[..]) {
        (Some(id), _) | (None, &[id]) => Some(id),
        (None, []) => None,
        (None, _) => {
            let ids: Vec<_> = ids.iter().map(VolumeId::to_string).collect();
            let message = format!(
                "{} has several copies of `{name}`; choose one with --copy: {}",
                view.nodes.name_of(node),
                ids.join(", ")
            );
            return Err(ErrorCode::Ambiguous.with(message));
        }
    };
    Ok(match chosen.filter(|id| own.is_none_or(|(own, _)| own != *id)) {
        Some(copy) => VolumeCommand::TakeOn { name, node, copy },
        None => VolumeCommand::Reclaim { name, node },
    })
}

fn home(
    view: VolumeView,
    fleet: &Fleet,
    name: &Name,
    asked: Option<String>,
    near: Option<NodeId>,
) -> Result<NodeId, Error> {
    let Some(asked) = asked else { return new_home(view, fleet, name, near) };
    let node = fleet.find(view.nodes, &asked)?;
    check_fit(view, fleet, name, node).map(|()| node)
}

fn numbered(view: VolumeView, name: &Name, number: u64) -> Result<SnapshotId, Error> {
    let found = view
        .volumes
        .snapshots()
        .named(name)
        .filter(|(id, _)| id.number == number)
        .max_by_key(|(_, row)| row.counts());
    found
        .map(|(id, _)| id.clone())
        .ok_or_else(|| ErrorCode::NotFound.with(format!("`{name}` has no snapshot {number}")))
}

/// An older one is never taken in its place unasked.
fn newest(view: VolumeView, fleet: &Fleet, name: &Name) -> Result<SnapshotId, Error> {
    let lineage = view.volumes.get(name).map(|row| row.lineage());
    let all = || view.volumes.snapshots().named(name).filter(|(_, row)| row.is_whole() && !row.for_export);
    let choose = format!("choose one of `moorline volume snapshots {name}` with --snapshot");
    let last =
        all().filter(|(id, row)| !row.counts() || lineage.is_none_or(|lineage| lineage == id.lineage)).last();
    match last {
        Some((id, row)) if !row.counts() => Err(ErrorCode::Conflict.with(format!(
            "only {} vouches for the newest snapshot, {}; {choose}",
            view.nodes.name_of(row.host),
            id.number
        ))),
        Some((id, row)) if !fleet[&row.host].is_heard() => Err(ErrorCode::Unreachable.with(format!(
            "{} has the newest snapshot, {}, and is out of reach; wait, or {choose}",
            view.nodes.name_of(row.host),
            id.number
        ))),
        Some((id, _)) => Ok(id.clone()),
        None if all().next().is_some() => Err(ErrorCode::NotFound
            .with(format!("only an earlier volume called `{name}` has snapshots; {choose}"))),
        None => Err(ErrorCode::NotFound.with(format!("`{name}` has no snapshot"))),
    }
}

pub(crate) fn handle_snapshots(
    view: VolumeView,
    fleet: &Fleet,
    request: SnapshotRequest,
) -> Result<Handling<SnapshotCommand>, Error> {
    let snapshots = view.volumes.snapshots();
    let command = match request {
        SnapshotRequest::List { only } => {
            let info = |(id, row)| snapshot_info(view, fleet, id, row);
            let all: Vec<_> = match &only {
                Some(name) => snapshots.named(name).map(info).collect(),
                None => snapshots.iter().map(info).collect(),
            };
            if let Some(name) = only.as_ref().filter(|_| all.is_empty()) {
                view.volumes.find(name)?;
            }
            return Ok(Answer(Reply::Snapshots(all)));
        }
        SnapshotRequest::Take { name, to, for_export } => {
            let on = match to {
                Some(to) => fleet.find(view.nodes, &to)?,
                None => snapshot_host(view, fleet, &name, for_export, &|_| false)?,
            };
            view.may_snapshot(&name, on, for_export)?;
            SnapshotCommand::Take { name, on, for_export }
        }
        SnapshotRequest::Schedule { name, every, keep } => {
            if every.is_some_and(|every| !(limits::SNAPSHOT_GAP..=limits::DURATION).contains(&every)) {
                return Err(ErrorCode::Invalid.with(format!(
                    "the time between snapshots is from {} to 365d",
                    units::duration(limits::SNAPSHOT_GAP)
                )));
            }
            if !(1..=limits::MOST_SNAPSHOTS).contains(&keep) {
                return Err(ErrorCode::Invalid
                    .with(format!("a volume keeps from 1 to {} snapshots", limits::MOST_SNAPSHOTS)));
            }
            SnapshotCommand::Schedule { name, every, keep }
        }
        SnapshotRequest::Remove { name, number } => SnapshotCommand::Remove(numbered(view, &name, number)?),
    };
    Ok(Propose(command))
}

/// So that two spellings of one directory compare equal. Its host looks for links.
pub(crate) fn normal_path(path: &str) -> Result<String, Error> {
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let sound = path.starts_with('/') && !parts.is_empty() && !parts.contains(&"..");
    if !sound || path.len() > limits::PATH_BYTES || path.contains(char::is_control) {
        let message =
            format!("`{}` cannot be adopted: give an absolute path below `/`, without `..`", clip(path, 200));
        return Err(ErrorCode::Invalid.with(message));
    }
    Ok(format!("/{}", parts.join("/")))
}
