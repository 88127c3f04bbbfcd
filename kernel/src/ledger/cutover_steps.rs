//! How a cutover that has been started goes on: only forwards, and on signed evidence from every host concerned.

use std::collections::{BTreeMap, BTreeSet};

use super::{CutoverRow, Destination, Goal, InstanceRow, Ledger, Phase, Stage, Step, Subject};
use crate::api::CutoverState;
use crate::base::{Name, NodeId, Signed};
use crate::model::{Evidence, Fence, Replicas};

impl Ledger {
    /// The hosts whose evidence the next step needs.
    pub(crate) fn cutover_hosts(&self, row: &CutoverRow) -> BTreeSet<NodeId> {
        let mut hosts = BTreeSet::new();
        for (subject, item) in &row.items {
            hosts.insert(item.to);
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

    /// The volumes whose move was called off, or could not begin, and now can.
    pub(crate) fn cutover_stragglers<'a>(
        &'a self,
        row: &'a CutoverRow,
    ) -> impl Iterator<Item = (Name, NodeId)> {
        row.items.iter().filter_map(|(subject, item)| {
            let Subject::Volume(name) = subject else { return None };
            let volume = self.volumes.get(name).filter(|volume| volume.stage == Stage::Ready)?;
            (volume.home != item.to && self.may_move(name, item.to, 1).is_ok())
                .then(|| (name.clone(), item.to))
        })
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
                    _ if let Err(error) = self.may_move(name, item.to, 1) => {
                        format!("cannot move: {error}")
                    }
                    _ if draining && volume.home != item.to => format!("is not on {}", self.name_of(item.to)),
                    _ if draining && !volume.leftovers.is_empty() => {
                        "has an old copy that is yet to be deleted".into()
                    }
                    _ if !shows(volume.home, &|said| said.writable.contains(&(volume.id, volume.fence))) => {
                        "is not vouched for by its host".into()
                    }
                    _ if draining
                        && self
                            .running_users_of(name)
                            .any(|user| self.workloads[user].should_be_running())
                        && !self.writer_of(name).is_some_and(|(fence, _)| {
                            shows(item.to, &|said| said.ready.contains(&fence))
                        }) =>
                    {
                        "has arrived, and its workload is not ready".into()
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
        let misfits = row
            .items
            .iter()
            .filter(|_| !draining)
            .filter_map(|(subject, item)| self.check_followers(row, subject, item).err());
        let silent = self.cutover_hosts(row).into_iter().filter(|host| !shows(*host, &|_| true));
        silent
            .map(|host| format!("{} has given no fresh evidence", self.name_of(host)))
            .chain(misfits.map(|error| error.to_string()))
            .chain(row.items.iter().filter_map(blocker))
            .collect()
    }

    pub(super) fn advance_cutover(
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
