//! What may be done with a volume, given the hosts and the workloads that name it.

use super::rows::Stage;
use super::state::Volumes;
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::cluster::{ClusterRow, NodeKind, Nodes};
use crate::features::secrets::SecretStore;
use crate::features::workloads::{InstanceRow, Instances, Phase, Workloads};
use crate::limits;
use crate::model::{Fence, Template, Tier};

/// What the rules about volumes read.
#[derive(Clone, Copy)]
pub(crate) struct VolumeView<'a> {
    pub cluster: &'a ClusterRow,
    pub nodes: &'a Nodes,
    pub workloads: &'a Workloads,
    pub instances: &'a Instances,
    pub secrets: &'a SecretStore,
    pub volumes: &'a Volumes,
}

impl<'a> VolumeView<'a> {
    /// Whether `more` further copies may come to the host.
    pub(crate) fn may_keep_volumes(&self, node: NodeId, more: usize) -> Result<(), Error> {
        let row = self.nodes.known(node)?;
        let (code, why) = match () {
            _ if matches!(row.kind, NodeKind::Seed { .. }) => {
                (ErrorCode::Conflict, "it is a Seed".to_owned())
            }
            _ if row.tier < Tier::Paired => (ErrorCode::Conflict, "it is not trusted".to_owned()),
            _ if row.facts.is_none() => {
                (ErrorCode::Conflict, "it has no host that has been heard from".to_owned())
            }
            _ if row.hold.is_some() => (ErrorCode::Conflict, format!("it is {}", row.status())),
            _ if self.volumes.count_on(node) + more > limits::VOLUMES_PER_HOST => {
                (ErrorCode::Limit, format!("a host holds at most {}", limits::VOLUMES_PER_HOST))
            }
            _ => return Ok(()),
        };
        Err(code.with(format!("{} cannot take a volume: {why}", row.name)))
    }

    pub(crate) fn may_create_volume(
        &self,
        name: &Name,
        node: NodeId,
        path: Option<&str>,
    ) -> Result<(), Error> {
        let nested = |a: &str, b: &str| format!("{a}/").starts_with(&format!("{b}/"));
        let overlaps = |other: &str| path.is_some_and(|path| nested(path, other) || nested(other, path));
        let rival =
            self.volumes.on(node).find(|(_, row)| row.home == node && row.path().is_some_and(overlaps));
        if self.volumes.contains_key(name) {
            Err(ErrorCode::Conflict.with(format!("there is a volume `{name}` already")))
        } else if let Some((other, _)) = rival {
            Err(ErrorCode::Conflict.with(format!("that directory overlaps the volume `{other}`")))
        } else if self.volumes.len() >= limits::VOLUMES {
            Err(ErrorCode::Limit.with(format!("a cluster holds at most {} volumes", limits::VOLUMES)))
        } else {
            self.may_keep_volumes(node, 1)
        }
    }

    /// The instance that has it, or has yet to say that it has let go.
    pub fn writer_of(&self, volume: &Name) -> Option<(Fence, &'a InstanceRow)> {
        let mut there = self.instances.on(self.volumes.get(volume)?.home);
        there.find(|(_, row)| !row.is_ended() && self.workloads.template_of(row).volumes.contains(volume))
    }

    /// The host that a workload's volumes tie it to, if any exists yet, or why it has to wait. Its own active
    /// instance is no reason to wait, since the planner stops that before it places another.
    pub(crate) fn home_of(&self, workload: &Name, template: &Template) -> Result<Option<NodeId>, String> {
        let mut home = None;
        for (name, row) in template.volumes.iter().filter_map(|name| self.volumes.get_key_value(name)) {
            let writer = self
                .writer_of(name)
                .filter(|(_, writer)| writer.workload != *workload || writer.phase != Phase::Active);
            let why = match (&row.stage, writer) {
                (Stage::Moving { to, .. }, _) => format!("is moving to {}", self.nodes.name_of(*to)),
                (Stage::Quarantined(why), _) => format!("is quarantined: {why}"),
                (Stage::Deleting, _) => "is being deleted".into(),
                (_, Some((fence, writer))) => {
                    format!("is still held by {}/{} (fence {fence})", writer.workload, writer.replica)
                }
                _ if home.replace(row.home).is_some_and(|other| other != row.home) => {
                    "is on another host than its other volumes".into()
                }
                _ => continue,
            };
            return Err(format!("the volume `{name}` {why}"));
        }
        let new = template.volumes.iter().filter(|name| !self.volumes.contains_key(*name)).count();
        if self.volumes.len() + new > limits::VOLUMES {
            return Err(format!("a cluster holds at most {} volumes", limits::VOLUMES));
        }
        Ok(home)
    }

    /// Whether the host has room for those of the volumes that do not exist yet.
    pub(crate) fn can_start_volumes(&self, template: &Template, node: NodeId) -> bool {
        let new = template.volumes.iter().filter(|name| !self.volumes.contains_key(*name)).count();
        new == 0 || self.may_keep_volumes(node, new).is_ok()
    }

    pub fn may_delete(&self, name: &Name) -> Result<(), Error> {
        self.volumes.find(name)?;
        let Some(user) =
            self.workloads.users_of(name).next().or(self.writer_of(name).map(|(_, writer)| &writer.workload))
        else {
            return Ok(());
        };
        Err(ErrorCode::Conflict
            .with(format!("`{user}` uses the volume `{name}`; unload that, and wait until it has stopped")))
    }

    /// `together` volumes are to go there at once.
    pub(crate) fn may_move(&self, name: &Name, to: NodeId, together: usize) -> Result<(), Error> {
        let row = self.volumes.find(name)?;
        let why = match &row.stage {
            Stage::Ready if row.unchecked => format!(
                "has not been found on {}; if it is elsewhere, reclaim it there",
                self.nodes.name_of(row.home)
            ),
            Stage::Ready | Stage::Moving { .. } if row.home == to || row.target() == Some(to) => {
                return Ok(());
            }
            Stage::Ready | Stage::Moving { .. } => return self.may_keep_volumes(to, together),
            Stage::Creating => "has not been created yet".into(),
            Stage::Quarantined(why) => format!("is quarantined: {why}"),
            Stage::Deleting => "is being deleted".into(),
        };
        Err(ErrorCode::Conflict.with(format!("the volume `{name}` {why}")))
    }

    /// Why the host could not run this, however empty it were.
    pub(crate) fn misfit(&self, template: &Template, node: NodeId) -> Option<String> {
        let Some((row, host)) = self.nodes.get(&node).and_then(|row| Some((row, row.profile()?))) else {
            return Some("it has no host that has been heard from".into());
        };
        if row.tier < template.min_tier() {
            Some(format!("it needs the tier `{}`", template.min_tier()))
        } else if let Some(secret) = self.secrets.kept_from(template, node) {
            Some(format!("the secret `{secret}` is limited to other hosts"))
        } else {
            template.unsuited(node, host).map(|_| "its rules or its runtime do not fit there".into())
        }
    }

    /// A move that would leave a running workload with nowhere to run is most likely a mistake. `bound_for` says
    /// where the other volumes that move with it go.
    pub(crate) fn check_users_can_follow(
        &self,
        name: &Name,
        to: NodeId,
        bound_for: impl Fn(&Name) -> Option<NodeId>,
    ) -> Result<(), Error> {
        let ends_on =
            |other: &Name| bound_for(other).or_else(|| self.volumes.get(other).map(|row| row.destination()));
        let calls_off = self.volumes.get(name).is_some_and(|row| row.home == to);
        for user in self.workloads.running_users_of(name).filter(|_| !calls_off) {
            let template = self.workloads[user].template();
            let apart = template.volumes.iter().find(|other| ends_on(other).is_some_and(|host| host != to));
            let apart =
                apart.map(|other| format!("its volume `{other}` would not be there; move them together"));
            if let Some(why) = apart.or_else(|| self.misfit(template, to)) {
                let message = format!(
                    "`{user}` could not follow `{name}` to {}: {why}. To move it even so, stop `{user}`",
                    self.nodes.name_of(to)
                );
                return Err(ErrorCode::Conflict.with(message));
            }
        }
        Ok(())
    }

    pub fn may_reclaim(&self, name: &Name, node: NodeId) -> Result<(), Error> {
        let row = self.volumes.find(name)?;
        let doubtful = row.stage == Stage::Ready && row.unchecked;
        if !matches!(row.stage, Stage::Quarantined(_)) && !doubtful {
            return Err(
                ErrorCode::Conflict.with(format!("the volume `{name}` is not quarantined; move it instead"))
            );
        } else if let Some((_, writer)) = self.writer_of(name) {
            let message = format!("`{}` still holds the volume `{name}`; stop that first", writer.workload);
            return Err(ErrorCode::Conflict.with(message));
        }
        // A host that is retiring may hand on what it has.
        if node != row.home || self.nodes[&node].tier < Tier::Paired {
            self.may_keep_volumes(node, 1)?;
        }
        Ok(())
    }
}
