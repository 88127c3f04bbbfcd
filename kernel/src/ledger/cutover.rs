//! One plan that moves many volumes and workloads. It goes only forwards, and each step rests on signed
//! evidence from every host concerned.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{CutoverCommand, Goal, InstanceRow, Ledger, Phase, Stage, Step};
use crate::api::CutoverState;
use crate::base::{Error, ErrorCode, Name, NodeId, Signed};
use crate::limits;
use crate::model::{Evidence, Fence, Replicas};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CutoverRow {
    pub state: CutoverState,
    /// Rises with each batch.
    pub revision: u64,
    /// The operator has closed it to edits, and it goes on by itself.
    pub started: bool,
    pub items: BTreeMap<Subject, Destination>,
    /// A digest of each batch that has been applied.
    mutations: BTreeMap<Name, [u8; 32]>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Subject {
    Volume(Name),
    Workload(Name),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Destination {
    pub to: NodeId,
    /// For a volume that is yet to be adopted: a host, and a directory there.
    pub from: Option<(NodeId, String)>,
}

/// Without a destination, the subject is taken out of the plan.
pub type Edits = Vec<(Subject, Option<Destination>)>;

impl Subject {
    pub fn name(&self) -> &Name {
        let (Self::Volume(name) | Self::Workload(name)) = self;
        name
    }
}

impl Ledger {
    pub(super) fn run_cutover(
        &mut self,
        name: &Name,
        command: CutoverCommand,
        step: &mut Step,
    ) -> Result<(), Error> {
        match command {
            CutoverCommand::Edit { mutation, revision, edits } => {
                self.edit_cutover(step, name, mutation, revision, edits)
            }
            CutoverCommand::Start { revision } => self.start_cutover(step, name, revision),
            CutoverCommand::Advance { from, challenge, evidence } => {
                self.advance_cutover(step, name, from, challenge, &evidence);
                Ok(())
            }
            CutoverCommand::Delete => {
                self.cutover(name)?;
                let row = self.cutovers.remove(name).expect("it was just found");
                self.changed_cutover(step, name, row.items.keys(), "deleted".into());
                Ok(())
            }
        }
    }

    pub(crate) fn cutover(&self, name: &Name) -> Result<&CutoverRow, Error> {
        self.cutovers
            .get(name)
            .ok_or_else(|| ErrorCode::NotFound.with(format!("there is no cutover `{name}`")))
    }

    /// The plan that is to adopt a directory under this name. Until it drains, another system may be writing there.
    pub(super) fn adopting_cutover(&self, volume: &Name) -> Option<&Name> {
        let subject = Subject::Volume(volume.clone());
        let adopts = |row: &CutoverRow| {
            row.state == CutoverState::Prepared
                && row.items.get(&subject).is_some_and(|item| item.from.is_some())
        };
        self.cutovers.iter().find(|(_, row)| adopts(row)).map(|(name, _)| name)
    }

    fn changed_cutover<'a>(
        &mut self,
        step: &mut Step,
        name: &Name,
        subjects: impl Iterator<Item = &'a Subject>,
        detail: String,
    ) {
        subjects.for_each(|subject| self.wake_users(step, subject.name()));
        self.record(step, "cutover", name, detail);
    }

    fn edit_cutover(
        &mut self,
        step: &mut Step,
        name: &Name,
        mutation: Name,
        revision: u64,
        edits: Edits,
    ) -> Result<(), Error> {
        let mut row = self.cutovers.get(name).cloned().unwrap_or_else(|| {
            let (items, mutations) = Default::default();
            CutoverRow { state: CutoverState::Prepared, revision: 0, started: false, items, mutations }
        });
        let digest = *blake3::hash(&postcard::to_stdvec(&edits).expect("our types encode")).as_bytes();
        let conflict = |why: String| Err(ErrorCode::Conflict.with(format!("the cutover `{name}` {why}")));
        match row.mutations.insert(mutation.clone(), digest) {
            Some(before) if before == digest => return Ok(()),
            Some(_) => return conflict(format!("has had other edits under the mutation id `{mutation}`")),
            None if row.started => return conflict("has been started, and can no longer be edited".into()),
            None if row.revision != revision => {
                return conflict(format!("is at revision {}, not {revision}", row.revision));
            }
            None => row.revision += 1,
        }
        for (subject, destination) in &edits {
            let rival = self.cutovers.iter().find(|(other, row)| {
                *other != name && row.state != CutoverState::Done && row.items.contains_key(subject)
            });
            match (destination, rival) {
                (None, _) => drop(row.items.remove(subject)),
                (Some(_), Some((other, _))) => {
                    return conflict(format!("cannot have `{}`, which is in `{other}`", subject.name()));
                }
                (Some(destination), None) => {
                    self.may_cut_over(subject, destination, 1)?;
                    row.items.insert(subject.clone(), destination.clone());
                }
            }
        }
        if row.items.len().max(row.mutations.len()) > limits::CUTOVER_ITEMS
            || (revision == 0 && self.cutovers.len() >= limits::CUTOVERS)
        {
            let message = format!(
                "a cluster has at most {} cutovers, each of {} items and batches",
                limits::CUTOVERS,
                limits::CUTOVER_ITEMS
            );
            return Err(ErrorCode::Limit.with(message));
        }
        let detail =
            format!("revision {}, by the mutation {mutation}: {} items", row.revision, row.items.len());
        self.cutovers.insert(name.clone(), row);
        self.changed_cutover(step, name, edits.iter().map(|(subject, _)| subject), detail);
        Ok(())
    }

    /// `together` volumes are to arrive at that host.
    fn may_cut_over(
        &self,
        subject: &Subject,
        Destination { to, from }: &Destination,
        together: usize,
    ) -> Result<(), Error> {
        match (subject, from) {
            (Subject::Volume(name), Some((node, path))) => self
                .may_create_volume(name, *node, Some(path))
                .and_then(|()| self.may_keep_volumes(*to, together)),
            (Subject::Volume(name), None) => self.may_move(name, *to, together),
            (Subject::Workload(name), _) => {
                let row = self.loaded(name)?;
                let why = match () {
                    _ if !row.template().volumes.is_empty() => "follows its volumes; move those",
                    _ if row.replicas == Replicas::EveryHost => "runs on every host",
                    _ => return self.known(*to).map(drop),
                };
                Err(ErrorCode::Conflict.with(format!("`{name}` {why}")))
            }
        }
    }

    fn start_cutover(&mut self, step: &mut Step, name: &Name, revision: u64) -> Result<(), Error> {
        let row = self.cutover(name)?.clone();
        if row.revision != revision {
            return Err(ErrorCode::Conflict
                .with(format!("the cutover `{name}` is at revision {}, not {revision}", row.revision)));
        } else if row.started {
            return Ok(());
        }
        let mut arriving = BTreeMap::<NodeId, usize>::new();
        let mut adopted = BTreeSet::new();
        for (subject, item) in &row.items {
            let copies = item
                .from
                .iter()
                .map(|(node, _)| *node)
                .chain([item.to])
                .filter(|_| matches!(subject, Subject::Volume(_)));
            BTreeSet::from_iter(copies).into_iter().for_each(|node| *arriving.entry(node).or_default() += 1);
            adopted.extend(item.from.iter().map(|(node, path)| (*node, format!("{path}/"), subject.name())));
        }
        let nested =
            adopted.iter().zip(adopted.iter().skip(1)).find(|(a, b)| a.0 == b.0 && b.1.starts_with(&a.1));
        if let Some((a, b)) = nested {
            return Err(
                ErrorCode::Conflict.with(format!("the directories of `{}` and `{}` overlap", a.2, b.2))
            );
        }
        for (subject, item) in &row.items {
            self.may_cut_over(subject, item, arriving.get(&item.to).copied().unwrap_or(0))?;
            item.from.iter().try_for_each(|(node, _)| self.may_keep_volumes(*node, arriving[node]))?;
        }
        if self.volumes.len() + adopted.len() > limits::VOLUMES {
            return Err(ErrorCode::Limit.with(format!("a cluster holds at most {} volumes", limits::VOLUMES)));
        }
        for (subject, item) in &row.items {
            item.from
                .iter()
                .for_each(|(node, path)| self.create_volume(step, subject.name(), *node, Some(path.clone())));
        }
        self.cutovers.get_mut(name).expect("it was just found").started = true;
        self.record(step, "cutover", name, format!("started, at revision {revision}"));
        Ok(())
    }

    /// The hosts whose evidence the next step needs.
    pub(crate) fn cutover_hosts(&self, row: &CutoverRow) -> BTreeSet<NodeId> {
        let mut hosts = BTreeSet::new();
        for (subject, item) in &row.items {
            hosts.extend(item.from.iter().map(|(node, _)| *node).chain([item.to]));
            match subject {
                Subject::Volume(name) => {
                    hosts.extend(self.volumes.get(name).into_iter().flat_map(|volume| volume.hosts()))
                }
                Subject::Workload(name) => hosts.extend(
                    self.instances_of(name).filter(|(_, one)| !one.is_ended()).map(|(_, one)| one.node),
                ),
            }
        }
        hosts
    }

    /// The active instances of a plan's workloads that are not where they should be, and have no move under way.
    pub(crate) fn cutover_moves(&self, row: &CutoverRow) -> Vec<(Fence, NodeId)> {
        let workloads = row.items.iter().filter(|(subject, _)| matches!(subject, Subject::Workload(_)));
        let moves = workloads.flat_map(|(subject, item)| {
            let all: Vec<_> =
                self.instances_of(subject.name()).filter(|(_, one)| one.phase == Phase::Active).collect();
            let is_astray = |(_, one): &&(Fence, &InstanceRow)| {
                one.move_to.is_none()
                    && !all.iter().any(|(_, other)| (other.replica, other.node) == (one.replica, item.to))
            };
            all.iter().filter(is_astray).map(|(fence, _)| (*fence, item.to)).collect::<Vec<_>>()
        });
        moves.collect()
    }

    /// What keeps the plan from its next step, given this evidence. Without any, only the ledger is asked.
    pub(crate) fn cutover_blockers(
        &self,
        row: &CutoverRow,
        evidence: Option<&BTreeMap<NodeId, Evidence>>,
    ) -> Vec<String> {
        let shows = |node: NodeId, test: &dyn Fn(&Evidence) -> bool| {
            evidence.is_none_or(|all| all.get(&node).is_some_and(test))
        };
        let draining = row.state == CutoverState::Draining;
        let blocker = |(subject, item): (&Subject, &Destination)| match subject {
            Subject::Volume(name) => {
                let Some(volume) = self.volumes.get(name) else {
                    return Some(format!("there is no volume `{name}`"));
                };
                let why = match () {
                    _ if volume.stage != Stage::Ready => "is not ready".into(),
                    _ if !draining && let Err(error) = self.may_move(name, item.to, 1) => {
                        format!("cannot move: {error}")
                    }
                    _ if draining && volume.home != item.to => format!("is not on {}", self.name_of(item.to)),
                    _ if draining && !volume.leftovers.is_empty() => {
                        "has an old copy that is yet to be deleted".into()
                    }
                    _ if !shows(volume.home, &|said| said.writable.contains(&(volume.id, volume.fence))) => {
                        "is not vouched for by its host".into()
                    }
                    _ => return None::<String>,
                };
                Some(format!("the volume `{name}` {why}"))
            }
            Subject::Workload(name) => {
                let running =
                    self.workloads.get(name).filter(|workload| draining && workload.goal == Goal::Running)?;
                let (mut ready, mut all) = (0, 0);
                for (fence, one) in self.instances_of(name).filter(|(_, one)| !one.is_ended()) {
                    ready +=
                        u32::from(one.node == item.to && shows(item.to, &|said| said.ready.contains(&fence)));
                    all += 1;
                }
                (ready != all || Replicas::Count(ready) != running.replicas)
                    .then(|| format!("`{name}` is not ready on {} alone", self.name_of(item.to)))
            }
        };
        let silent = self.cutover_hosts(row).into_iter().filter(|host| !shows(*host, &|_| true));
        silent
            .map(|host| format!("{} has given no fresh evidence", self.name_of(host)))
            .chain(row.items.iter().filter_map(blocker))
            .collect()
    }

    fn advance_cutover(
        &mut self,
        step: &mut Step,
        name: &Name,
        from: CutoverState,
        challenge: u64,
        signed: &[(NodeId, Signed<Evidence>)],
    ) {
        let Some(mut row) = self.cutovers.get(name).filter(|row| row.started && row.state == from).cloned()
        else {
            return;
        };
        let opened =
            signed.iter().filter_map(|(node, signed)| Some((*node, signed.open(*node, self.cluster.id)?)));
        let evidence = opened.filter(|(_, said)| said.challenge == challenge).collect();
        if from == CutoverState::Done || !self.cutover_blockers(&row, Some(&evidence)).is_empty() {
            return;
        }
        row.state = if from == CutoverState::Prepared { CutoverState::Draining } else { CutoverState::Done };
        self.cutovers.insert(name.clone(), row.clone());
        self.changed_cutover(
            step,
            name,
            row.items.keys(),
            format!("{}, on the evidence of {} hosts", row.state, signed.len()),
        );
        for (subject, item) in row.items.iter().filter(|_| row.state == CutoverState::Draining) {
            if let Subject::Volume(volume) = subject
                && self.may_move(volume, item.to, 1).is_ok()
            {
                self.begin_move(step, volume, item.to);
            }
        }
    }
}
