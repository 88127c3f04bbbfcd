//! Calls about volumes, and what the leader shows of them.

use super::leader::progress_of;
use super::rows::{Stage, VolumeCommand, VolumeRow};
use super::rules::VolumeView;
use crate::api::{Reply, VolumeInfo, VolumeRequest, VolumeState};
use crate::base::{Error, ErrorCode, Name, clip};
use crate::cluster::Fleet;
use crate::cluster::Handling::{self, Answer, Propose};
use crate::limits;
use crate::model::VolumeProgress;

impl VolumeView<'_> {
    pub fn handle(self, fleet: &Fleet, request: VolumeRequest) -> Result<Handling<VolumeCommand>, Error> {
        let command = match request {
            VolumeRequest::List { only: Some(name) } => {
                return Ok(Answer(Reply::Volumes(vec![self.info(fleet, &name, self.volumes.find(&name)?)])));
            }
            VolumeRequest::List { only: None } => {
                let all = self.volumes.iter().map(|(name, row)| self.info(fleet, name, row));
                return Ok(Answer(Reply::Volumes(all.collect())));
            }
            VolumeRequest::Create { name, node, path } => VolumeCommand::Create {
                name,
                node: fleet.find(self.nodes, &node)?,
                path: path.as_deref().map(normal_path).transpose()?,
            },
            VolumeRequest::Move { names, .. } if !(1..=limits::VOLUMES_PER_HOST).contains(&names.len()) => {
                return Err(ErrorCode::Limit
                    .with(format!("one call moves 1 to {} volumes", limits::VOLUMES_PER_HOST)));
            }
            VolumeRequest::Move { names, to } => {
                let to = fleet.find(self.nodes, &to)?;
                names.iter().try_for_each(|name| {
                    self.check_users_can_follow(name, to, |other| names.contains(other).then_some(to))
                })?;
                VolumeCommand::Move { names, to }
            }
            VolumeRequest::Delete(name) => VolumeCommand::Delete(name),
            VolumeRequest::Reclaim { name, node } => {
                VolumeCommand::Reclaim { name, node: fleet.find(self.nodes, &node)? }
            }
        };
        Ok(Propose(command))
    }

    pub fn info(self, fleet: &Fleet, name: &Name, row: &VolumeRow) -> VolumeInfo {
        let writer = self.writer_of(name).map(|(_, writer)| writer.workload.to_string());
        let bytes = if let Stage::Moving { grant: Some(grant), .. } = &row.stage {
            Some(grant.header.bytes)
        } else {
            None
        };
        let state = match row.stage {
            Stage::Creating => VolumeState::Creating,
            Stage::Ready if row.unchecked => VolumeState::Creating,
            Stage::Ready => VolumeState::Ready,
            Stage::Moving { grant: None, .. } => VolumeState::Freezing,
            Stage::Moving { .. } => VolumeState::Copying,
            Stage::Quarantined(_) => VolumeState::Quarantined,
            Stage::Deleting => VolumeState::Deleting,
        };
        let silent = row.hosts().find(|host| !fleet[host].is_heard());
        let reason = match (&row.stage, silent, &writer) {
            (Stage::Quarantined(why), ..) => Some(why.clone()),
            (_, Some(host), _) => Some(format!("{} is out of reach", self.nodes.name_of(host))),
            (Stage::Moving { .. }, _, Some(writer)) => Some(format!("waiting for `{writer}` to stop")),
            _ => None,
        };
        let problem = row.hosts().find_map(|host| match progress_of(fleet, name, row, host)? {
            VolumeProgress::Failed(why) => {
                Some(format!("{}: {}", self.nodes.name_of(host), clip(why, 2 * limits::TEXT_BYTES)))
            }
            _ => None,
        });
        let copied = |all: u64| match row.target().and_then(|to| progress_of(fleet, name, row, to)) {
            Some(VolumeProgress::Working(bytes)) => all.min(*bytes),
            Some(VolumeProgress::Done | VolumeProgress::Received(_)) => all,
            _ => 0,
        };
        VolumeInfo {
            name: name.to_string(),
            state,
            node: row.home,
            node_name: self.nodes.name_of(row.home).to_string(),
            path: row.path().map_or_else(|| format!("volumes/{name}.{}", row.id), str::to_owned),
            fence: row.fence,
            writer,
            moving_to: row.target(),
            bytes_copied: bytes.map(copied),
            bytes,
            leftovers: row.leftovers.keys().copied().collect(),
            reason,
            problem,
        }
    }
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
