//! How a plan is edited and started, and then goes on: only forwards.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use super::plan::{CutoverRow, Destination, Edits, may_cut_over};
use crate::api::CutoverState;
use crate::base::{Digest, Error, ErrorCode, Name, NodeId, Signed};
use crate::cluster::{Change, Detail, Step};
use crate::features::volumes::VolumeView;
use crate::format::TableId;
use crate::io::{Rows, Table};
use crate::limits;
use crate::model::{Evidence, Subject};

#[derive(Debug)]
pub struct Cutovers {
    rows: Table<Name, CutoverRow>,
}

/// A volume's name, and the host and path of the directory that becomes it.
type Adoption = (Name, NodeId, String);

impl Cutovers {
    pub(crate) fn new() -> Self {
        Self { rows: Table::new(TableId::Cutovers) }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 1] {
        [&mut self.rows]
    }

    pub(crate) fn find(&self, name: &Name) -> Result<&CutoverRow, Error> {
        self.rows.get(name).ok_or_else(|| ErrorCode::NotFound.with(format!("there is no cutover `{name}`")))
    }

    /// The plan that is to adopt a directory under this name. Until it drains, another system may be writing there.
    pub(crate) fn adopting(&self, volume: &Name) -> Option<&Name> {
        let subject = Subject::Volume(volume.clone());
        let adopts = |row: &CutoverRow| {
            row.state == CutoverState::Prepared
                && row.items.get(&subject).is_some_and(|item| item.from.is_some())
        };
        self.rows.iter().find(|(_, row)| adopts(row)).map(|(name, _)| name)
    }

    /// The plan that has adopted a directory on this host under this name, and has yet to copy it to its target.
    pub(crate) fn bringing(&self, volume: &Name, from: NodeId) -> Option<&Name> {
        let subject = Subject::Volume(volume.clone());
        let brings = |row: &CutoverRow| {
            row.state == CutoverState::Draining
                && row.items.get(&subject).is_some_and(|item| item.from.is_some() && item.to != from)
        };
        self.rows.iter().find(|(_, row)| brings(row)).map(|(name, _)| name)
    }

    pub(crate) fn edit(
        &mut self,
        step: &mut Step,
        view: VolumeView,
        name: &Name,
        (mutation, digest): (Name, Digest),
        revision: u64,
        edits: Edits,
    ) -> Result<(), Error> {
        let mut row = self.rows.get(name).cloned().unwrap_or_else(|| CutoverRow {
            state: CutoverState::Prepared,
            revision: 0,
            started: false,
            items: BTreeMap::new(),
            mutations: BTreeMap::new(),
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
            let rival = self.rows.iter().find(|(other, row)| {
                *other != name && row.state != CutoverState::Done && row.items.contains_key(subject)
            });
            if row.items.get(subject).is_some_and(|item| item.from.is_some())
                && destination.as_ref().is_none_or(|new| new.from.is_none())
            {
                check_not_awaited(view, subject.name())?;
            }
            match (destination, rival) {
                (None, _) => drop(row.items.remove(subject)),
                (Some(_), Some((other, _))) => {
                    return conflict(format!("cannot have `{}`, which is in `{other}`", subject.name()));
                }
                (Some(destination), None) => {
                    may_cut_over(view, subject, destination, 1)?;
                    row.items.insert(subject.clone(), destination.clone());
                }
            }
        }
        if row.items.len().max(row.mutations.len()) > limits::CUTOVER_ITEMS
            || (revision == 0 && self.rows.len() >= limits::CUTOVERS)
        {
            let message = format!(
                "a cluster has at most {} cutovers, each of {} items and batches",
                limits::CUTOVERS,
                limits::CUTOVER_ITEMS
            );
            return Err(ErrorCode::Limit.with(message));
        }
        let detail =
            Detail::CutoverEdited { revision: row.revision, mutation, items: row.items.len() as u64 };
        self.rows.insert(name.clone(), row);
        changed(step, name, edits.iter().map(|(subject, _)| subject), detail);
        Ok(())
    }

    /// The directories that starting the plan adopts as volumes. Nothing, if it has been started already.
    pub(crate) fn may_start(
        &self,
        view: VolumeView,
        name: &Name,
        revision: u64,
    ) -> Result<Option<Vec<Adoption>>, Error> {
        let row = self.find(name)?;
        if row.revision != revision {
            return Err(ErrorCode::Conflict
                .with(format!("the cutover `{name}` is at revision {}, not {revision}", row.revision)));
        } else if row.started {
            return Ok(None);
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
            for node in BTreeSet::from_iter(copies) {
                *arriving.entry(node).or_default() += 1;
            }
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
            may_cut_over(view, subject, item, arriving.get(&item.to).copied().unwrap_or(0))?;
            row.check_followers(view, subject, item)?;
            item.from.iter().try_for_each(|(node, _)| view.may_keep_volumes(*node, arriving[node]))?;
        }
        if view.volumes.len() + adopted.len() > limits::VOLUMES {
            return Err(ErrorCode::Limit.with(format!("a cluster holds at most {} volumes", limits::VOLUMES)));
        }
        let directory = |(subject, item): (&Subject, &Destination)| {
            let (node, path) = item.from.clone()?;
            Some((subject.name().clone(), node, path))
        };
        Ok(Some(row.items.iter().filter_map(directory).collect()))
    }

    pub(crate) fn start(&mut self, step: &mut Step, name: &Name) {
        let row = self.rows.get_mut(name).expect("the caller found it");
        row.started = true;
        step.record("cutover", name, Detail::CutoverStarted(row.revision));
    }

    /// Takes the next step if the evidence allows it. Returns the volumes that are to move now.
    pub(crate) fn advance(
        &mut self,
        step: &mut Step,
        view: VolumeView,
        name: &Name,
        from: CutoverState,
        challenge: u64,
        signed: &[(NodeId, Signed<Evidence>)],
    ) -> Vec<(Name, NodeId)> {
        let Some(mut row) = self.rows.get(name).filter(|row| row.started && row.state == from).cloned()
        else {
            return Vec::new();
        };
        let opened =
            signed.iter().filter_map(|(node, signed)| Some((*node, signed.open(*node, view.cluster.id)?)));
        let evidence = opened.filter(|(_, said)| said.challenge == challenge).collect();
        if from == CutoverState::Done || !row.blockers(view, Some(&evidence)).is_empty() {
            return Vec::new();
        }
        row.state = if from == CutoverState::Prepared { CutoverState::Draining } else { CutoverState::Done };
        self.rows.insert(name.clone(), row.clone());
        changed(
            step,
            name,
            row.items.keys(),
            Detail::CutoverAdvanced { state: row.state, hosts: signed.len() as u64 },
        );
        let moving = |(subject, item): (Subject, Destination)| match subject {
            Subject::Volume(volume) if row.state == CutoverState::Draining => Some((volume, item.to)),
            _ => None,
        };
        row.items.into_iter().filter_map(moving).collect()
    }

    /// Returns the volumes that it had adopted and not begun to move. Another system may be writing to those still.
    pub(crate) fn delete(
        &mut self,
        step: &mut Step,
        view: VolumeView,
        name: &Name,
    ) -> Result<Vec<Name>, Error> {
        let row = self.find(name)?;
        let adopted =
            row.items.iter().filter(|(_, item)| item.from.is_some() && row.state == CutoverState::Prepared);
        let adopted: Vec<_> = adopted.map(|(subject, _)| subject.name().clone()).collect();
        adopted.iter().try_for_each(|volume| check_not_awaited(view, volume))?;
        let row = self.rows.remove(name).expect("it was just found");
        changed(step, name, row.items.keys(), Detail::Deleted);
        Ok(if row.started { adopted } else { Vec::new() })
    }
}

impl Deref for Cutovers {
    type Target = BTreeMap<Name, CutoverRow>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

/// A workload that waits for a plan's directory would be given an empty volume once the plan let go of it.
fn check_not_awaited(view: VolumeView, volume: &Name) -> Result<(), Error> {
    let waits = |user| {
        ErrorCode::Conflict.with(format!("`{user}` waits for the directory of `{volume}`; stop it first"))
    };
    view.workloads.running_users_of(volume).next().map_or(Ok(()), |user| Err(waits(user)))
}

fn changed<'a>(step: &mut Step, name: &Name, subjects: impl Iterator<Item = &'a Subject>, detail: Detail) {
    step.changes.extend(subjects.map(|subject| Change::Volume(subject.name().clone())));
    step.record("cutover", name, detail);
}
