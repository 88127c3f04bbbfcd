//! The leader turns what hosts report of their volumes into the next step in the ledger.

use std::collections::BTreeSet;

use super::leader::Leader;
use super::requests::Handling::{self, Answer, Propose};
use crate::api::{Reply, VolumeInfo, VolumeRequest, VolumeState};
use crate::base::{Error, ErrorCode, Name, NodeId, clip};
use crate::io::Io;
use crate::ledger::{Command, Grant, Ledger, Stage, VolumeCommand, VolumeRow};
use crate::limits;
use crate::model::{Part, VolumeProgress, VolumeReceipt};
use crate::wire::{Session, ToHost};

impl Leader {
    pub fn volume_call(&self, ledger: &Ledger, request: VolumeRequest) -> Result<Handling, Error> {
        let command = match request {
            VolumeRequest::List { only: Some(name) } => {
                return Ok(Answer(Reply::Volumes(vec![self.volume_info(
                    ledger,
                    &name,
                    ledger.volume(&name)?,
                )])));
            }
            VolumeRequest::List { only: None } => {
                let all = ledger.volumes.iter().map(|(name, row)| self.volume_info(ledger, name, row));
                return Ok(Answer(Reply::Volumes(all.collect())));
            }
            VolumeRequest::Create { name, node, path } => VolumeCommand::Create {
                name,
                node: self.find_node(ledger, &node)?,
                path: path.as_deref().map(normal_path).transpose()?,
            },
            VolumeRequest::Move { names, .. } if !(1..=limits::VOLUMES_PER_HOST).contains(&names.len()) => {
                return Err(ErrorCode::Limit
                    .with(format!("one call moves 1 to {} volumes", limits::VOLUMES_PER_HOST)));
            }
            VolumeRequest::Move { names, to } => {
                let to = self.find_node(ledger, &to)?;
                names.iter().try_for_each(|name| {
                    ledger.check_users_can_follow(name, to, |other| names.contains(other).then_some(to))
                })?;
                VolumeCommand::Move { names, to }
            }
            VolumeRequest::Delete(name) => VolumeCommand::Delete(name),
            VolumeRequest::Reclaim { name, node } => {
                VolumeCommand::Reclaim { name, node: self.find_node(ledger, &node)? }
            }
        };
        Ok(Propose(Command::Volume(command)))
    }

    /// What the host has said about the duty that it has now.
    pub fn standing(&self, name: &Name, row: &VolumeRow, host: NodeId) -> Option<&VolumeProgress> {
        let (fence, standing) = self.fleet.contacts.get(&host)?.seen.as_ref()?.volumes.get(&row.id)?;
        (*fence == row.duty(name, host).fence).then_some(standing)
    }

    pub fn plan_volumes(&mut self, io: &Io, ledger: &Ledger) -> Vec<Command> {
        let (mut commands, mut seen) = (Vec::new(), BTreeSet::new());
        while commands.len() < limits::COMMANDS_PER_ENTRY
            && let Some(host) = self.volume_hosts.pop_first()
        {
            for (name, row) in ledger.volumes_on(host).filter(|(name, _)| seen.insert(*name)) {
                commands.extend(self.next_steps(io, ledger, name, row).into_iter().map(Command::Volume));
            }
        }
        commands
    }

    fn next_steps(&self, io: &Io, ledger: &Ledger, name: &Name, row: &VolumeRow) -> Vec<VolumeCommand> {
        let done = |node: NodeId| {
            let duty = row.duty(name, node);
            let due = duty.part == Part::Create
                || (duty.part == Part::Write && row.unchecked)
                || (duty.part == Part::Delete && (node != row.home || row.leftovers.is_empty()));
            (due && self.standing(name, row, node) == Some(&VolumeProgress::Done))
                .then(|| VolumeCommand::Done { name: name.clone(), node, fence: duty.fence })
        };
        row.hosts().filter_map(done).chain(self.handoff_step(io, ledger, name, row)).collect()
    }

    fn handoff_step(&self, io: &Io, ledger: &Ledger, name: &Name, row: &VolumeRow) -> Option<VolumeCommand> {
        let Stage::Moving { to, frozen, grant } = &row.stage else { return None };
        if let (Some(grant), Some(VolumeProgress::Received(receipt))) = (grant, self.standing(name, row, *to))
            && receipt.open(*to, ledger.cluster.id)
                == Some(VolumeReceipt { header: grant.header, fence: row.fence })
        {
            return Some(VolumeCommand::Consume { name: name.clone(), receipt: receipt.clone() });
        }
        // A target that has the whole copy can finish under a new session, although the source is gone.
        let header = match self.standing(name, row, row.home) {
            Some(VolumeProgress::Listed(header)) if (header.volume, header.revision) == (row.id, *frozen) => {
                *header
            }
            _ => grant.as_ref()?.header,
        };
        let session = self.fleet.contacts.get(to)?.live.as_ref()?.session;
        let source_is_heard = self.fleet.contacts[&row.home].is_heard();
        let addrs = grant
            .as_ref()
            .filter(|_| !source_is_heard)
            .map_or_else(|| self.addresses(io, ledger, row.home), |old| old.addrs.clone());
        let next = Box::new(Grant { session, header, addrs });
        let is_new = grant.as_ref().is_none_or(|old| {
            let set = |grant: &Grant| BTreeSet::from_iter(grant.addrs.clone());
            (old.session, old.header) != (session, header) || !set(&next).is_subset(&set(old))
        });
        (is_new && ledger.writer_of(name).is_none()).then(|| VolumeCommand::Grant {
            name: name.clone(),
            fence: row.fence,
            grant: next,
        })
    }

    /// The volumes whose copies the host has, and waits to hear about before it signs.
    fn unconfirmed<'a>(
        &'a self,
        ledger: &'a Ledger,
        host: NodeId,
        session: Session,
    ) -> impl Iterator<Item = &'a VolumeRow> {
        let waits = move |(name, row): &(&Name, &VolumeRow)| {
            matches!(&row.stage, Stage::Moving { to, grant: Some(grant), .. } if *to == host && grant.session == session)
                && self.standing(name, row, host) == Some(&VolumeProgress::Done)
        };
        ledger.volumes_on(host).filter(waits).map(|(_, row)| row)
    }

    pub fn check_grants(&mut self, ledger: &Ledger, host: NodeId, session: Session) {
        if self.unconfirmed(ledger, host, session).next().is_some() {
            self.quorum.confirm_grants(host, session);
        }
    }

    pub fn confirm_grants(&self, io: &mut Io, ledger: &Ledger, host: NodeId, session: Session) {
        let grants = self.unconfirmed(ledger, host, session).map(|row| (row.id, row.fence)).collect();
        io.tell_host(host, ToHost::GrantsStand { session, grants });
    }

    pub fn volume_info(&self, ledger: &Ledger, name: &Name, row: &VolumeRow) -> VolumeInfo {
        let writer = ledger.writer_of(name).map(|(_, writer)| writer.workload.to_string());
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
        let silent = row.hosts().find(|host| !self.fleet.contacts[host].is_heard());
        let reason = match (&row.stage, silent, &writer) {
            (Stage::Quarantined(why), ..) => Some(why.clone()),
            (_, Some(host), _) => Some(format!("{} is out of reach", ledger.name_of(host))),
            (Stage::Moving { .. }, _, Some(writer)) => Some(format!("waiting for `{writer}` to stop")),
            _ => None,
        };
        let problem = row.hosts().find_map(|host| match self.standing(name, row, host)? {
            VolumeProgress::Failed(why) => {
                Some(format!("{}: {}", ledger.name_of(host), clip(why, 2 * limits::TEXT_BYTES)))
            }
            _ => None,
        });
        let copied = |all: u64| match row.target().and_then(|to| self.standing(name, row, to)) {
            Some(VolumeProgress::Working(bytes)) => all.min(*bytes),
            Some(VolumeProgress::Done | VolumeProgress::Received(_)) => all,
            _ => 0,
        };
        VolumeInfo {
            name: name.to_string(),
            state,
            node: row.home,
            node_name: ledger.name_of(row.home).to_string(),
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
pub(super) fn normal_path(path: &str) -> Result<String, Error> {
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let sound = path.starts_with('/') && !parts.is_empty() && !parts.contains(&"..");
    if !sound || path.len() > limits::PATH_BYTES || path.contains(char::is_control) {
        let message =
            format!("`{}` cannot be adopted: give an absolute path below `/`, without `..`", clip(path, 200));
        return Err(ErrorCode::Invalid.with(message));
    }
    Ok(format!("/{}", parts.join("/")))
}
