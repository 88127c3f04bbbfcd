//! Volumes: where each is, and who may write to it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Change, InstanceRow, Ledger, NodeKind, Phase, Step, VolumeCommand};
use crate::base::{Addr, Error, ErrorCode, Name, NodeId};
use crate::limits;
use crate::model::{Fence, Header, Part, Template, Tier, VolumeAssignment, VolumeId};
use crate::wire::Session;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeRow {
    pub id: VolumeId,
    /// The host whose copy counts.
    pub home: NodeId,
    /// The directory that it was adopted from, and its host, until it has moved.
    pub(super) adopted: Option<(NodeId, String)>,
    /// The home has yet to say that it has that copy, since a recovery or the operator's `Reclaim`.
    pub unchecked: bool,
    /// Rises with each change of `stage`. A host's word counts only for the fence that it names.
    pub fence: u64,
    pub stage: Stage,
    /// Hosts with a copy that no longer counts, and the fence at which that became so.
    pub leftovers: BTreeMap<NodeId, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Creating,
    Ready,
    /// The intent is recorded. `frozen` is the fence that the source holds.
    Moving {
        to: NodeId,
        frozen: u64,
        grant: Option<Box<Grant>>,
    },
    /// Its data may be gone, or elsewhere. Only the operator can say.
    Quarantined(String),
    Deleting,
}

/// One attempt at a copy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub session: Session,
    pub header: Header,
    /// Where the source may be dialled.
    pub addrs: Vec<Addr>,
}

impl VolumeRow {
    /// Where the home's copy is, if it was adopted.
    pub fn path(&self) -> Option<&str> {
        self.adopted.as_ref().filter(|(node, _)| *node == self.home).map(|(_, path)| &**path)
    }

    /// A target that has had no grant has been sent nothing. Whatever it has is not ours to delete.
    pub(super) fn granted_target(&self) -> Option<NodeId> {
        self.target().filter(|_| matches!(self.stage, Stage::Moving { grant: Some(_), .. }))
    }

    pub fn target(&self) -> Option<NodeId> {
        if let Stage::Moving { to, .. } = self.stage { Some(to) } else { None }
    }

    /// Where it is, or where it will be if its move succeeds.
    pub(crate) fn destination(&self) -> NodeId {
        self.target().unwrap_or(self.home)
    }

    /// Those that have, or may have, a copy.
    pub fn hosts(&self) -> impl Iterator<Item = NodeId> {
        [self.home].into_iter().chain(self.target()).chain(self.leftovers.keys().copied())
    }

    pub fn duty(&self, name: &Name, host: NodeId) -> VolumeAssignment {
        let at_home = host == self.home;
        let (fence, part) = match &self.stage {
            Stage::Creating if at_home => (self.fence, Part::Create),
            Stage::Ready if at_home => (self.fence, Part::Write),
            Stage::Deleting if at_home => (self.fence, Part::Delete),
            Stage::Moving { to, frozen, .. } if at_home => (*frozen, Part::Lend(*to)),
            Stage::Moving { to, grant: Some(grant), .. } if *to == host => {
                let Grant { session, header, addrs } = (**grant).clone();
                (self.fence, Part::Receive { from: self.home, addrs, header, session })
            }
            _ => self.leftovers.get(&host).map_or((self.fence, Part::Keep), |fence| (*fence, Part::Delete)),
        };
        VolumeAssignment {
            id: self.id,
            name: name.clone(),
            fence,
            path: self.path().filter(|_| at_home).map(str::to_owned),
            part,
        }
    }
}

impl Ledger {
    pub(super) fn run_volume(&mut self, command: VolumeCommand, step: &mut Step) -> Result<(), Error> {
        match command {
            VolumeCommand::Create { name, node, path } => {
                self.may_create_volume(&name, node, path.as_deref())?;
                self.create_volume(step, &name, node, path);
            }
            VolumeCommand::Move { names, to } => {
                names.iter().try_for_each(|name| self.may_move(name, to, names.len()))?;
                names.iter().for_each(|name| self.begin_move(step, name, to));
            }
            VolumeCommand::Delete(name) => self.delete_volume(step, &name)?,
            VolumeCommand::Reclaim { name, node } => self.reclaim(step, &name, node)?,
            VolumeCommand::Done { name, node, fence } => self.duty_done(step, &name, node, fence),
            VolumeCommand::Grant { name, fence, grant } => self.grant(step, &name, fence, grant),
            VolumeCommand::Consume { name, receipt } => self.consume(step, &name, &receipt)?,
        }
        Ok(())
    }

    pub(crate) fn volume(&self, name: &Name) -> Result<&VolumeRow, Error> {
        self.volumes.get(name).ok_or_else(|| ErrorCode::NotFound.with(format!("there is no volume `{name}`")))
    }

    pub(crate) fn volumes_on(&self, node: NodeId) -> impl Iterator<Item = (&Name, &VolumeRow)> {
        self.volumes_by_host.get(&node).into_iter().flatten().map(|name| (name, &self.volumes[name]))
    }

    /// Whether `more` further copies may come to the host.
    pub(crate) fn may_keep_volumes(&self, node: NodeId, more: usize) -> Result<(), Error> {
        let row = self.known(node)?;
        let (code, why) = match () {
            _ if matches!(row.kind, NodeKind::Seed { .. }) => {
                (ErrorCode::Conflict, "it is a Seed".to_owned())
            }
            _ if row.tier < Tier::Paired => (ErrorCode::Conflict, "it is not trusted".to_owned()),
            _ if row.facts.is_none() => {
                (ErrorCode::Conflict, "it has no host that has been heard from".to_owned())
            }
            _ if row.hold.is_some() => (ErrorCode::Conflict, format!("it is {}", row.status())),
            _ if self.volumes_by_host.get(&node).map_or(0, BTreeSet::len) + more
                > limits::VOLUMES_PER_HOST =>
            {
                (ErrorCode::Limit, format!("a host holds at most {}", limits::VOLUMES_PER_HOST))
            }
            _ => return Ok(()),
        };
        Err(code.with(format!("{} cannot take a volume: {why}", row.name)))
    }

    pub(super) fn may_create_volume(
        &self,
        name: &Name,
        node: NodeId,
        path: Option<&str>,
    ) -> Result<(), Error> {
        let nested = |a: &str, b: &str| format!("{a}/").starts_with(&format!("{b}/"));
        let overlaps = |other: &str| path.is_some_and(|path| nested(path, other) || nested(other, path));
        let rival =
            self.volumes_on(node).find(|(_, row)| row.home == node && row.path().is_some_and(overlaps));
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

    pub(super) fn create_volume(&mut self, step: &mut Step, name: &Name, home: NodeId, path: Option<String>) {
        self.cluster.volumes_made += 1;
        let seed = (self.cluster.id, self.cluster.version, self.cluster.volumes_made);
        let hash = blake3::hash(&postcard::to_stdvec(&seed).expect("numbers encode"));
        let id = VolumeId(u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer")));
        let detail = format!(
            "{} on {}",
            path.as_ref().map_or("created".into(), |path| format!("adopted from {path}")),
            self.name_of(home)
        );
        let row = VolumeRow {
            id,
            home,
            adopted: path.map(|path| (home, path)),
            unchecked: false,
            fence: 0,
            stage: Stage::Creating,
            leftovers: BTreeMap::new(),
        };
        self.set_stage(step, name, row, Stage::Creating, detail);
    }

    /// Raises the fence.
    pub(super) fn set_stage(
        &mut self,
        step: &mut Step,
        name: &Name,
        mut row: VolumeRow,
        stage: Stage,
        detail: String,
    ) {
        (row.fence, row.stage) = (self.next_fence_of(&row), stage);
        self.record(step, "volume", name, format!("fence {}: {detail}", row.fence));
        self.put_volume(step, name, Some(row));
    }

    pub(super) fn next_fence_of(&self, row: &VolumeRow) -> u64 {
        row.fence.max(self.epoch_fence().get()) + 1
    }

    pub(super) fn put_volume(&mut self, step: &mut Step, name: &Name, row: Option<VolumeRow>) {
        let mut hosts: BTreeSet<_> = self.volumes.remove(name).iter().flat_map(VolumeRow::hosts).collect();
        for host in &hosts {
            if self.volumes_by_host.get_mut(host).is_some_and(|names| names.remove(name) && names.is_empty())
            {
                self.volumes_by_host.remove(host);
            }
        }
        if let Some(row) = row.filter(|row| {
            row.stage != Stage::Deleting || !row.leftovers.is_empty() || !self.is_revoked(row.home)
        }) {
            hosts.extend(row.hosts());
            self.volumes.insert(name.clone(), row);
            self.index_volume(name);
        }
        step.outcome.changes.extend(hosts.into_iter().map(Change::Volumes));
        self.wake_users(step, name);
    }

    pub(super) fn index_volume(&mut self, name: &Name) {
        for host in self.volumes[name].hosts() {
            self.volumes_by_host.entry(host).or_default().insert(name.clone());
        }
    }

    /// The workloads whose present revision names it.
    pub(crate) fn users_of(&self, volume: &Name) -> impl Iterator<Item = &Name> {
        self.with_needs
            .iter()
            .filter(move |workload| self.workloads[*workload].template().volumes.contains(volume))
    }

    pub(super) fn wake_users(&self, step: &mut Step, volume: &Name) {
        step.outcome.changes.extend(self.users_of(volume).cloned().map(Change::Workload));
    }

    /// The instance that has it, or has yet to say that it has let go.
    pub(crate) fn writer_of(&self, volume: &Name) -> Option<(Fence, &InstanceRow)> {
        let mut there = self.instances_on(self.volumes.get(volume)?.home);
        there.find(|(_, row)| !row.is_ended() && self.template_of(row).volumes.contains(volume))
    }

    /// The host that a workload's volumes tie it to, if any exists yet, or why it has to wait. Its own active
    /// instance is no reason to wait, since the planner stops that before it places another.
    pub(crate) fn volumes_home(
        &self,
        workload: &Name,
        template: &Template,
    ) -> Result<Option<NodeId>, String> {
        if let Some((name, plan)) =
            template.volumes.iter().find_map(|name| Some((name, self.adopting_cutover(name)?)))
        {
            return Err(format!("the volume `{name}` is to come with the cutover `{plan}`"));
        }
        let mut home = None;
        for (name, row) in template.volumes.iter().filter_map(|name| self.volumes.get_key_value(name)) {
            let writer = self
                .writer_of(name)
                .filter(|(_, writer)| writer.workload != *workload || writer.phase != Phase::Active);
            let why = match (&row.stage, writer) {
                (Stage::Moving { to, .. }, _) => format!("is moving to {}", self.name_of(*to)),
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

    pub(super) fn volume_refusal(
        &self,
        workload: &Name,
        template: &Template,
        node: NodeId,
    ) -> Option<String> {
        match self.volumes_home(workload, template) {
            Err(why) => Some(why),
            Ok(home) if home.is_some_and(|home| home != node) => {
                Some("its volumes are on another host".into())
            }
            Ok(_) if template.volumes.iter().any(|name| self.writer_of(name).is_some()) => {
                Some("its volume has a writer".into())
            }
            Ok(_) => (!self.can_start_volumes(template, node)).then(|| "it cannot take the volumes".into()),
        }
    }

    fn delete_volume(&mut self, step: &mut Step, name: &Name) -> Result<(), Error> {
        let mut row = self.volume(name)?.clone();
        let user = self.users_of(name).next().or(self.writer_of(name).map(|(_, writer)| &writer.workload));
        if let Some(user) = user {
            let message =
                format!("`{user}` uses the volume `{name}`; unload that, and wait until it has stopped");
            return Err(ErrorCode::Conflict.with(message));
        }
        if row.stage != Stage::Deleting {
            row.leftovers.extend(row.granted_target().map(|target| (target, self.next_fence_of(&row))));
            self.set_stage(step, name, row, Stage::Deleting, "to be deleted".into());
        }
        Ok(())
    }

    fn duty_done(&mut self, step: &mut Step, name: &Name, node: NodeId, fence: u64) {
        let Some(mut row) = self.volumes.get(name).cloned() else { return };
        let duty = row.duty(name, node);
        match duty.part {
            _ if duty.fence != fence => {}
            Part::Create => self.set_stage(step, name, row, Stage::Ready, "ready".into()),
            Part::Write if row.unchecked => {
                self.put_volume(step, name, Some(VolumeRow { unchecked: false, ..row }))
            }
            Part::Delete if node != row.home => {
                row.leftovers.remove(&node);
                self.record(step, "volume", name, format!("the old copy on {} is gone", self.name_of(node)));
                self.put_volume(step, name, Some(row));
            }
            // The row is what tells the other hosts to delete theirs.
            Part::Delete if row.leftovers.is_empty() => {
                self.record(step, "volume", name, "deleted".into());
                self.put_volume(step, name, None);
            }
            _ => {}
        }
    }
}
