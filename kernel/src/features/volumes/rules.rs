//! What may be done with a volume, given the hosts and the workloads that name it.

use std::collections::BTreeSet;

use super::loose::Fate;
use super::rows::Stage;
use super::snapshots::SnapshotStage;
use super::state::Volumes;
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::cluster::{ClusterRow, NodeKind, NodeRow, Nodes};
use crate::features::secrets::SecretStore;
use crate::features::workloads::{InstanceRow, Instances, Phase, Workloads};
use crate::limits;
use crate::model::{Fence, SnapshotId, Template, Tier, VolumeId};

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
        } else if let Some(why) = self.found_elsewhere(name).filter(|_| path.is_none()) {
            Err(ErrorCode::Conflict.with(why))
        } else if let Some((other, _)) = rival {
            Err(ErrorCode::Conflict.with(format!("that directory overlaps the volume `{other}`")))
        } else if self.volumes.len() >= limits::VOLUMES {
            Err(ErrorCode::Limit.with(format!("a cluster holds at most {} volumes", limits::VOLUMES)))
        } else {
            self.may_keep_volumes(node, 1)
        }
    }

    /// Why a volume of this name, which the ledger does not have, is known to exist even so.
    fn found_elsewhere(&self, name: &Name) -> Option<String> {
        let copy = self.volumes.loose().named(name).find(|(_, copy)| copy.fate == Fate::Unknown).map(
            |((_, host, _), _)| {
                let host = self.nodes.name_of(*host);
                format!("{host} has a copy of it. Use that with `moorline volume reclaim {name} {host}`")
            },
        );
        let snapshot = || {
            let found = self
                .volumes
                .snapshots()
                .named(name)
                .filter(|(_, row)| row.stage == SnapshotStage::Found && row.expires.is_none());
            let (id, row) = found.last()?;
            Some(format!(
                "{} has a snapshot of it. Use that with `moorline volume restore {name} --snapshot {}`",
                self.nodes.name_of(row.host),
                id.number
            ))
        };
        copy.or_else(snapshot).map(|found| format!("the ledger has no volume `{name}`, but {found}, or give it up with `moorline volume rm {name}`"))
    }

    /// Why one of its volumes that the ledger does not have must not be made empty.
    pub(crate) fn may_exist_unknown(&self, template: &Template) -> Option<String> {
        let mut new = template.volumes.iter().filter(|name| !self.volumes.contains_key(*name));
        let first = new.clone().next()?;
        new.find_map(|name| self.found_elsewhere(name)).or_else(|| {
        let may_have_it = |row: &&NodeRow| match row.kind {
    NodeKind::Host => row.tier >= Tier::Paired,
    NodeKind::Controller => row.facts.is_some(),
    NodeKind::Seed { .. } => false,
};
let silent = self.nodes.values().filter(|row| row.unsurveyed).find(may_have_it)?;
        Some(format!("{} has not said since the recovery whether it has the volume `{first}`. If it does not, run `moorline volume create {first} HOST`", silent.name))
    })
    }

    /// For whoever is about to make an empty volume of this name.
    pub(crate) fn removed_namesake(&self, name: &Name) -> Option<String> {
        let ((_, host, _), _) = self
            .volumes
            .loose()
            .named(name)
            .find(|(_, copy)| copy.whole && matches!(copy.fate, Fate::Removed(_)))?;
        let host = self.nodes.name_of(*host);
        Some(format!(
            "{host} still has a removed volume `{name}`; to use that, stop the workload and run `moorline volume reclaim {name} {host}`"
        ))
    }

    /// The instance that has it, or has yet to say that it has let go.
    pub fn writer_of(&self, volume: &Name) -> Option<(Fence, &'a InstanceRow)> {
        let row = self.volumes.get(volume)?;
        let former = row.former_writer.and_then(|fence| Some((fence, &**self.instances.get(&fence)?)));
        former
            .into_iter()
            .chain(self.instances.on(row.home))
            .find(|(_, row)| !row.is_ended() && self.workloads.template_of(row).volumes.contains(volume))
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
                (Stage::Restoring { .. }, _) => "is being restored".into(),
                (Stage::Importing, _) => "is being imported".into(),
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
        if !self.is_at_hand(name) && row.target().is_none() {
            return self.check_at_hand(name);
        } else if row.home == to || row.target() == Some(to) {
            return Ok(());
        } else if self
            .volumes
            .loose()
            .get(&(name.clone(), to, row.id))
            .is_some_and(|copy| copy.fate == Fate::Unknown)
        {
            return Err(ErrorCode::Conflict.with(format!(
            "{} has another copy of `{name}`, which the move would overwrite; remove that with `moorline volume rm {name} --copy {}`",
            self.nodes.name_of(to), row.id)));
        }
        self.may_keep_volumes(to, together)
    }

    /// Whether its home is known to have it, and lets an instance write.
    pub(crate) fn is_at_hand(&self, name: &Name) -> bool {
        self.volumes.get(name).is_some_and(|row| row.is_writable() && !row.unchecked)
    }

    fn check_at_hand(&self, name: &Name) -> Result<(), Error> {
        let row = self.volumes.find(name)?;
        let why = match &row.stage {
            Stage::Ready if row.unchecked => format!(
                "has not been found on {}; if it is elsewhere, reclaim it there",
                self.nodes.name_of(row.home)
            ),
            Stage::Ready | Stage::Mirroring { .. } => return Ok(()),
            Stage::Moving { .. } => "is in the last step of a move".into(),
            Stage::Creating | Stage::Restoring { .. } | Stage::Importing => "has not been created yet".into(),
            Stage::Quarantined(why) => format!("is quarantined: {why}"),
            Stage::Deleting => "is being deleted".into(),
        };
        Err(ErrorCode::Conflict.with(format!("the volume `{name}` {why}")))
    }

    /// A copy goes only to a host that could hold the volume. One for an export may stay on the volume's own.
    pub(crate) fn may_snapshot(&self, name: &Name, on: NodeId, for_export: bool) -> Result<(), Error> {
        self.check_at_hand(name)?;
        let row = &self.volumes[name];
        let host = self.nodes.known(on)?;
        let refusal = |why: &str| {
            Err(ErrorCode::Conflict.with(format!("{} cannot keep a snapshot of `{name}`: {why}", host.name)))
        };
        if self.volumes.snapshots().taking(name).is_some() {
            return Err(ErrorCode::Busy.with(format!("a snapshot of `{name}` is being taken")));
        } else if self.volumes.snapshots().count_on(on).max(self.volumes.snapshots().count_on(row.home))
            >= limits::SNAPSHOTS_PER_HOST
        {
            return Err(ErrorCode::Limit
                .with(format!("a host holds at most {} snapshots", limits::SNAPSHOTS_PER_HOST)));
        } else if on == row.home {
            return if for_export { Ok(()) } else { refusal("it has the volume itself") };
        }
        self.may_keep_volumes(on, 0)?;
        let misfit = self.workloads.users_of(name).find_map(|user| {
            self.misfit(self.workloads[user].template(), on)
                .map(|why| format!("`{user}` could not run there: {why}"))
        });
        let tier = || {
            row.tier
                .filter(|tier| host.tier < *tier)
                .map(|tier| format!("its last writer needed the tier `{tier}`"))
        };
        misfit.or_else(tier).map_or(Ok(()), |why| refusal(&why))
    }

    pub(crate) fn may_restore(&self, snapshot: &SnapshotId, to: NodeId) -> Result<(), Error> {
        let SnapshotId { name, number, .. } = snapshot;
        let row = self.volumes.snapshots().get(snapshot).filter(|row| row.is_whole());
        let row = row.ok_or_else(|| {
            ErrorCode::NotFound.with(format!("`{name}` has no snapshot {number} that is ready"))
        })?;
        if self.nodes[&row.host].tier < Tier::Paired {
            return Err(ErrorCode::Conflict
                .with(format!("{} has that snapshot, and is not trusted", self.nodes.name_of(row.host))));
        }
        self.check_room_for(name, to)
    }

    fn check_room_for(&self, name: &Name, node: NodeId) -> Result<(), Error> {
        if !self.volumes.contains_key(name) && self.volumes.len() >= limits::VOLUMES {
            return Err(ErrorCode::Limit.with(format!("a cluster holds at most {} volumes", limits::VOLUMES)));
        }
        self.may_keep_volumes(node, 1)
    }

    /// A tar file takes the place only of a volume that cannot be used.
    pub(crate) fn may_import(&self, name: &Name, node: NodeId) -> Result<(), Error> {
        if self.volumes.get(name).is_some_and(|row| !matches!(row.stage, Stage::Quarantined(_))) {
            return Err(ErrorCode::Conflict.with(format!(
                "there is a volume `{name}` already; import under another name, or remove it first. If its host is gone, retire that with --lost"
            )));
        }
        self.check_let_go(name)?;
        self.check_room_for(name, node)
    }

    pub(crate) fn may_take_on(&self, name: &Name, node: NodeId, id: VolumeId) -> Result<(), Error> {
        if !self
            .volumes
            .loose()
            .get(&(name.clone(), node, id))
            .is_some_and(|copy| copy.whole && copy.fate != Fate::Deleting)
        {
            return Err(ErrorCode::NotFound
                .with(format!("{} has no whole copy {id} of `{name}`", self.nodes.name_of(node))));
        }
        self.check_let_go(name)?;
        self.check_room_for(name, node)
    }

    fn check_let_go(&self, name: &Name) -> Result<(), Error> {
        let Some((_, writer)) = self.writer_of(name) else { return Ok(()) };
        Err(ErrorCode::Conflict
            .with(format!("`{}` still holds the volume `{name}`; stop that first", writer.workload)))
    }

    /// The volumes that a workload names beside this one, and this one.
    pub(crate) fn group_of(&self, name: &Name) -> BTreeSet<Name> {
        let users = self.workloads.users_of(name).map(|user| self.workloads[user].template());
        let templates =
            users.chain(self.writer_of(name).map(|(_, writer)| self.workloads.template_of(writer)));
        templates.flat_map(|template| &template.volumes).chain([name]).cloned().collect()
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
        }
        self.check_let_go(name)?;
        // A host that is retiring may hand on what it has.
        if node != row.home || self.nodes[&node].tier < Tier::Paired {
            self.may_keep_volumes(node, 1)?;
        }
        Ok(())
    }
}
