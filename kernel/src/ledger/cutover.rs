//! One plan that moves many volumes and workloads, and how it is edited and started.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{CutoverCommand, Ledger, Step};
use crate::api::CutoverState;
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::limits;
use crate::model::Replicas;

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

impl CutoverRow {
    pub(crate) fn has_had(&self, mutation: &Name) -> bool {
        self.mutations.contains_key(mutation)
    }
}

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
            CutoverCommand::Edit { mutation, digest, revision, edits } => {
                self.edit_cutover(step, name, (mutation, digest), revision, edits)
            }
            CutoverCommand::Start { revision } => self.start_cutover(step, name, revision),
            CutoverCommand::Advance { from, challenge, evidence } => {
                self.advance_cutover(step, name, from, challenge, &evidence);
                Ok(())
            }
            CutoverCommand::Delete => {
                let row = self.cutover(name)?.clone();
                let adopted = row
                    .items
                    .iter()
                    .filter(|(_, item)| item.from.is_some() && row.state == CutoverState::Prepared);
                adopted.clone().try_for_each(|(subject, _)| self.check_not_awaited(subject.name()))?;
                // Another system may be writing to those directories still.
                adopted
                    .filter(|_| row.started)
                    .for_each(|(subject, _)| self.put_volume(step, subject.name(), None));
                self.cutovers.remove(name);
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

    /// A workload that waits for a plan's directory would be given an empty volume once the plan let go of it.
    fn check_not_awaited(&self, volume: &Name) -> Result<(), Error> {
        let waits = |user| {
            ErrorCode::Conflict.with(format!("`{user}` waits for the directory of `{volume}`; stop it first"))
        };
        self.running_users_of(volume).next().map_or(Ok(()), |user| Err(waits(user)))
    }

    pub(super) fn changed_cutover<'a>(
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
        (mutation, digest): (Name, [u8; 32]),
        revision: u64,
        edits: Edits,
    ) -> Result<(), Error> {
        let mut row = self.cutovers.get(name).cloned().unwrap_or_else(|| {
            let (items, mutations) = Default::default();
            CutoverRow { state: CutoverState::Prepared, revision: 0, started: false, items, mutations }
        });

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
            if row.items.get(subject).is_some_and(|item| item.from.is_some())
                && destination.as_ref().is_none_or(|new| new.from.is_none())
            {
                self.check_not_awaited(subject.name())?;
            }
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
                    _ if !row.template().volumes.is_empty() => "follows its volumes; move those".into(),
                    _ if row.replicas == Replicas::EveryHost => "runs on every host".into(),
                    _ if let Some(why) = self.misfit(row.template(), *to) => {
                        format!("cannot run on {}: {why}", self.name_of(*to))
                    }
                    _ => return Ok(()),
                };
                Err(ErrorCode::Conflict.with(format!("`{name}` {why}")))
            }
        }
    }

    pub(super) fn check_followers(
        &self,
        row: &CutoverRow,
        subject: &Subject,
        item: &Destination,
    ) -> Result<(), Error> {
        let bound_for = |other: &Name| row.items.get(&Subject::Volume(other.clone())).map(|item| item.to);
        match subject {
            Subject::Volume(name) => self.check_users_can_follow(name, item.to, bound_for),
            Subject::Workload(name) if self.loaded(name).is_ok() => self.may_cut_over(subject, item, 0),
            Subject::Workload(_) => Ok(()),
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
            self.check_followers(&row, subject, item)?;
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
}
