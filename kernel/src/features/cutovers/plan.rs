//! What a plan holds, and what keeps it from its next step.

use std::collections::{BTreeMap, BTreeSet};

use minicbor::{Decode, Encode};

use crate::api::CutoverState;
use crate::base::{Digest, Error, ErrorCode, Name, NodeId, Signed};
use crate::features::volumes::{Stage, VolumeView};
use crate::features::workloads::{Goal, InstanceRow, Phase};
use crate::model::{Evidence, Fence, Replicas, Subject};

#[derive(Clone, Debug, Encode, Decode)]
pub struct CutoverRow {
    #[n(0)]
    pub state: CutoverState,
    /// Rises with each batch.
    #[n(1)]
    pub revision: u64,
    /// The operator has closed it to edits, and it goes on by itself.
    #[n(2)]
    pub started: bool,
    #[n(3)]
    pub items: BTreeMap<Subject, Destination>,
    /// A digest of each batch that has been applied.
    #[n(4)]
    pub(super) mutations: BTreeMap<Name, Digest>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Destination {
    #[n(0)]
    pub to: NodeId,
    /// For a volume that is yet to be adopted: a host, and a directory there.
    #[n(1)]
    pub from: Option<(NodeId, String)>,
}

/// Without a destination, the subject is taken out of the plan.
pub type Edits = Vec<(Subject, Option<Destination>)>;

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum CutoverCommand {
    /// At revision 0, it makes the plan.
    #[n(0)]
    Edit {
        #[n(0)]
        mutation: Name,
        /// Of the edits as they were asked for, since a host's name may have changed hands by the time of a repeat.
        #[n(1)]
        digest: Digest,
        #[n(2)]
        revision: u64,
        #[n(3)]
        edits: Edits,
    },
    #[n(1)]
    Start {
        #[n(0)]
        revision: u64,
    },
    /// The leader vouches that the challenge is recent.
    #[n(2)]
    Advance {
        #[n(0)]
        from: CutoverState,
        #[n(1)]
        challenge: u64,
        #[n(2)]
        evidence: Vec<(NodeId, Signed<Evidence>)>,
    },
    #[n(3)]
    Delete,
}

impl CutoverRow {
    pub(crate) fn has_had(&self, mutation: &Name) -> bool {
        self.mutations.contains_key(mutation)
    }

    /// The hosts whose evidence the next step needs.
    pub(crate) fn hosts(&self, view: VolumeView) -> BTreeSet<NodeId> {
        let mut hosts = BTreeSet::new();
        for (subject, item) in &self.items {
            hosts.insert(item.to);
            match subject {
                Subject::Volume(name) => {
                    hosts.extend(view.volumes.get(name).into_iter().flat_map(|volume| volume.hosts()))
                }
                Subject::Workload(name) => hosts.extend(
                    view.instances.of(name).filter(|(_, one)| !one.is_ended()).map(|(_, one)| one.node),
                ),
            }
        }
        hosts
    }

    /// The active instances of a plan's workloads that are not where they should be, and have no move under way.
    pub(crate) fn moves(&self, view: VolumeView) -> Vec<(Fence, NodeId)> {
        let workloads = self.items.iter().filter(|(subject, _)| matches!(subject, Subject::Workload(_)));
        let moves = workloads.flat_map(|(subject, item)| {
            let all: Vec<_> =
                view.instances.of(subject.name()).filter(|(_, one)| one.phase == Phase::Active).collect();
            let is_astray = |(_, one): &&(Fence, &InstanceRow)| {
                one.move_to.is_none()
                    && !all.iter().any(|(_, other)| (other.replica, other.node) == (one.replica, item.to))
            };
            all.iter().filter(is_astray).map(|(fence, _)| (*fence, item.to)).collect::<Vec<_>>()
        });
        moves.collect()
    }

    /// The volumes whose move was called off, or could not begin, and now can.
    pub(crate) fn stragglers(&self, view: VolumeView) -> impl Iterator<Item = (Name, NodeId)> {
        self.items.iter().filter_map(move |(subject, item)| {
            let Subject::Volume(name) = subject else { return None };
            let volume = view.volumes.get(name).filter(|volume| volume.stage == Stage::Ready)?;
            (volume.home != item.to && view.may_move(name, item.to, 1).is_ok())
                .then(|| (name.clone(), item.to))
        })
    }

    /// What keeps the plan from its next step, given this evidence. Without any, only the ledger is asked.
    pub(crate) fn blockers(
        &self,
        view: VolumeView,
        evidence: Option<&BTreeMap<NodeId, Evidence>>,
    ) -> Vec<String> {
        let shows = |node: NodeId, test: &dyn Fn(&Evidence) -> bool| {
            evidence.is_none_or(|all| all.get(&node).is_some_and(test))
        };
        let draining = self.state == CutoverState::Draining;
        let blocker = |(subject, item): (&Subject, &Destination)| match subject {
            Subject::Volume(name) => {
                let Some(volume) = view.volumes.get(name) else {
                    return Some(format!("there is no volume `{name}`"));
                };
                let why = match () {
                    _ if volume.stage != Stage::Ready => "is not ready".into(),
                    _ if let Err(error) = view.may_move(name, item.to, 1) => {
                        format!("cannot move: {error}")
                    }
                    _ if draining && volume.home != item.to => {
                        format!("is not on {}", view.nodes.name_of(item.to))
                    }
                    _ if draining && !volume.leftovers.is_empty() => {
                        "has an old copy that is yet to be deleted".into()
                    }
                    _ if !shows(volume.home, &|said| said.writable.contains(&(volume.id, volume.fence))) => {
                        "is not vouched for by its host".into()
                    }
                    _ if draining
                        && view
                            .workloads
                            .running_users_of(name)
                            .any(|user| view.workloads[user].should_be_running())
                        && !view.writer_of(name).is_some_and(|(fence, _)| {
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
                    view.workloads.get(name).filter(|workload| draining && workload.goal == Goal::Running)?;
                let mut ready = 0;
                let mut all = 0;
                for (fence, one) in view.instances.of(name).filter(|(_, one)| !one.is_ended()) {
                    ready +=
                        u32::from(one.node == item.to && shows(item.to, &|said| said.ready.contains(&fence)));
                    all += 1;
                }
                (ready != all || Replicas::Count(ready) != running.replicas)
                    .then(|| format!("`{name}` is not ready on {} alone", view.nodes.name_of(item.to)))
            }
        };
        let misfits = self
            .items
            .iter()
            .filter(|_| !draining)
            .filter_map(|(subject, item)| self.check_followers(view, subject, item).err());
        let silent = self.hosts(view).into_iter().filter(|host| !shows(*host, &|_| true));
        silent
            .map(|host| format!("{} has given no fresh evidence", view.nodes.name_of(host)))
            .chain(misfits.map(|error| error.to_string()))
            .chain(self.items.iter().filter_map(blocker))
            .collect()
    }

    pub(super) fn check_followers(
        &self,
        view: VolumeView,
        subject: &Subject,
        item: &Destination,
    ) -> Result<(), Error> {
        let bound_for = |other: &Name| self.items.get(&Subject::Volume(other.clone())).map(|item| item.to);
        match subject {
            Subject::Volume(name) => view.check_users_can_follow(name, item.to, bound_for),
            Subject::Workload(name) if view.workloads.loaded(name).is_ok() => {
                may_cut_over(view, subject, item, 0)
            }
            Subject::Workload(_) => Ok(()),
        }
    }
}

/// `together` volumes are to arrive at that host.
pub(super) fn may_cut_over(
    view: VolumeView,
    subject: &Subject,
    Destination { to, from }: &Destination,
    together: usize,
) -> Result<(), Error> {
    match (subject, from) {
        (Subject::Volume(name), Some((node, path))) => view
            .may_create_volume(name, *node, Some(path))
            .and_then(|()| view.may_keep_volumes(*to, together)),
        (Subject::Volume(name), None) => view.may_move(name, *to, together),
        (Subject::Workload(name), _) => {
            let row = view.workloads.loaded(name)?;
            let why = match () {
                _ if !row.template().volumes.is_empty() => "follows its volumes; move those".into(),
                _ if row.replicas == Replicas::EveryHost => "runs on every host".into(),
                _ if let Some(why) = view.misfit(row.template(), *to) => {
                    format!("cannot run on {}: {why}", view.nodes.name_of(*to))
                }
                _ => return Ok(()),
            };
            Err(ErrorCode::Conflict.with(format!("`{name}` {why}")))
        }
    }
}
