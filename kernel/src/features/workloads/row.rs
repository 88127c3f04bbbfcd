//! What the ledger holds of one workload, and the commands that change it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use minicbor::{Decode, Encode};

use super::gate::{BeforeJob, Gate};
use super::history::History;
use super::instances::{Instances, Phase};
use crate::api::RevisionInfo;
use crate::base::Name;
use crate::format::numbered;
use crate::model::{AppVersion, ApplyTerms, Fence, JobId, Replicas, Revision, Spec, Template};

#[derive(Clone, Debug, Encode, Decode)]
pub struct WorkloadRow {
    /// The last one applied. `scale`, `stop` and `rollback` leave it as it is.
    #[n(0)]
    pub spec: Spec,
    #[n(1)]
    pub goal: Goal,
    #[n(2)]
    pub replicas: Replicas,
    /// The revisions that are current, previous or settled, or that an instance still has.
    #[cbor(n(3), with = "numbered::shared_map")]
    pub templates: BTreeMap<u32, Arc<Template>>,
    #[n(4)]
    pub revision: u32,
    #[n(5)]
    pub last_revision: u32,
    /// Where `rollback` goes.
    #[n(6)]
    pub previous: Option<u32>,
    /// The last revision that was seen ready everywhere. A failed rollout returns to it.
    #[n(7)]
    pub settled: Option<u32>,
    /// Where `rollback` went from that revision.
    #[n(8)]
    pub before_settled: Option<u32>,
    /// Why the last rollout was abandoned.
    #[n(9)]
    pub rolled_back: Option<String>,
    /// Instances up to this fence belong to an earlier start, so their finishing no longer counts.
    #[n(10)]
    pub started_after: Fence,
    /// Rises with each workload that is created. Among equals, the oldest goes first.
    #[n(11)]
    pub serial: u64,
    /// That of the last application to apply it.
    #[n(12)]
    pub app_version: Option<AppVersion>,
    /// How often what is asked of it has changed.
    #[n(13)]
    pub(super) edits: Option<u64>,
    /// Absent once nothing holds it back.
    #[n(14)]
    pub gate: Option<Box<Gate>>,
    #[n(15)]
    pub(super) history: Option<History>,
    /// The set that it was last applied in.
    #[n(16)]
    pub set: Option<Box<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum Goal {
    #[n(0)]
    Running,
    #[n(1)]
    Stopped,
    /// The row goes once its last instance has ended.
    #[n(2)]
    Unloaded,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum WorkloadCommand {
    #[n(0)]
    Apply {
        #[n(0)]
        specs: Vec<Spec>,
        #[n(1)]
        force: bool,
        #[n(2)]
        terms: Option<ApplyTerms>,
    },
    #[n(1)]
    Scale {
        #[n(0)]
        workload: Name,
        #[n(1)]
        replicas: Replicas,
    },
    #[n(2)]
    Stop {
        #[n(0)]
        workload: Name,
    },
    #[n(3)]
    Start {
        #[n(0)]
        workload: Name,
    },
    #[n(4)]
    Unload {
        #[n(0)]
        workload: Name,
    },
    /// The operator's rollback, to the revision before this one.
    #[n(5)]
    Rollback {
        #[n(0)]
        workload: Name,
    },
    /// The leader's rollback, from `revision` to the last that settled.
    #[n(6)]
    Abandon {
        #[n(0)]
        workload: Name,
        #[n(1)]
        revision: u32,
        #[n(2)]
        reason: String,
    },
    #[n(7)]
    Settle {
        #[n(0)]
        workload: Name,
        #[n(1)]
        revision: u32,
    },
    /// Without a replica, it is a rollout of an equal revision.
    #[n(8)]
    Restart {
        #[n(0)]
        workload: Name,
        #[n(1)]
        replica: Option<u32>,
    },
    #[n(9)]
    Promote {
        #[n(0)]
        workload: Name,
    },
}

impl WorkloadRow {
    pub fn holds(&self, replica: u32) -> bool {
        self.gate.as_ref().is_some_and(|gate| gate.holds(replica))
    }

    /// The revision that a new instance of the replica gets, if it may have one.
    pub fn revision_for(&self, replica: u32) -> Option<u32> {
        if self.holds(replica) { self.held_revision() } else { Some(self.revision) }
    }

    /// The same, for the replicas that are held. Volumes follow the present revision, so an earlier one with others waits.
    pub fn held_revision(&self) -> Option<u32> {
        self.gate.as_ref().filter(|gate| !gate.starting)?;
        self.settled.filter(|settled| self.templates[settled].volumes == self.template().volumes)
    }

    /// What the replica is judged by.
    pub(crate) fn template_for(&self, replica: u32) -> &Arc<Template> {
        &self.templates[&self.revision_for(replica).unwrap_or(self.revision)]
    }

    /// The templates that new instances are made from.
    pub(super) fn live_templates(&self) -> impl Iterator<Item = &Arc<Template>> {
        [self.revision]
            .into_iter()
            .chain(self.held_revision())
            .filter_map(|revision| self.templates.get(&revision))
    }

    pub(crate) fn awaits_others(&self) -> bool {
        self.gate.as_ref().is_some_and(|gate| gate.after)
    }

    pub(crate) fn before_job(&self) -> Option<&BeforeJob> {
        self.gate.as_ref()?.before.as_ref()
    }

    pub(crate) fn awaited_job(&self) -> Option<JobId> {
        if let BeforeJob::Made(job) = self.before_job()? { Some(*job) } else { None }
    }

    pub(crate) fn revisions(&self) -> Vec<RevisionInfo> {
        self.history.clone().unwrap_or_default().infos(self.revision, self.previous)
    }

    pub(super) fn edit_gate(&mut self, edit: impl FnOnce(&mut Gate)) {
        let mut gate = self.gate.take().map_or_else(Gate::default, |gate| *gate);
        edit(&mut gate);
        gate.starting &= gate.after;
        self.gate = (!gate.is_open()).then(|| Box::new(gate));
    }

    /// It is new, or was stopped.
    pub(super) fn gate_start(&mut self) {
        if self.spec.after.is_some() {
            self.edit_gate(|gate| {
                gate.after = true;
                gate.starting = true;
            });
        }
    }

    /// Sets what its spec, which has just been applied, has to pass. `is_new` says that it has made a revision.
    pub(super) fn gate_update(&mut self, instances: &Instances, is_new: bool) {
        let is_unproven =
            is_new && self.settled.is_none_or(|settled| self.templates[&settled] != *self.template());
        let (has_after, has_before) = (self.spec.after.is_some(), self.spec.before.is_some());
        let canaries = self
            .spec
            .update
            .canary
            .filter(|_| self.is_rolling())
            .map(|count| self.canaries(instances, count));
        self.edit_gate(|gate| {
            if is_new {
                gate.after = gate.starting || is_unproven;
                gate.before = is_unproven.then_some(BeforeJob::Due);
                gate.canaries = is_unproven.then(BTreeSet::new);
            }
            gate.after &= has_after;
            gate.before.take_if(|_| !has_before);
            gate.canaries = gate.canaries.take().and(canaries);
        });
    }

    /// It has gone back to an earlier revision, which only a start can hold back.
    pub(super) fn gate_return(&mut self) {
        self.edit_gate(|gate| {
            *gate = Gate { after: gate.starting, starting: gate.starting, ..Gate::default() }
        });
    }

    /// The lowest replicas. Those of an `every-host` workload have the numbers of their hosts.
    fn canaries(&self, instances: &Instances, count: u32) -> BTreeSet<u32> {
        if let Replicas::Count(_) = self.replicas {
            return (0..count.min(crate::limits::REPLICAS)).collect();
        }
        let active = instances.of(&self.spec.name).filter(|(_, row)| row.phase == Phase::Active);
        let mut replicas = BTreeSet::from_iter(active.map(|(_, row)| row.replica));
        if replicas.is_empty() {
            replicas.extend(0..count.min(crate::limits::REPLICAS));
        }
        replicas.into_iter().take(count as usize).collect()
    }

    pub(super) fn present(&self) -> Revision {
        Revision { number: self.revision, edits: Some(self.edits.unwrap_or(0)) }
    }
    /// Whether a replica can go to another host and lose nothing.
    pub(crate) fn can_move(&self) -> bool {
        self.replicas != Replicas::EveryHost
            && self.template().volumes.is_empty()
            && !self.template().is_finite()
    }

    pub fn template(&self) -> &Arc<Template> {
        &self.templates[&self.revision]
    }

    /// Whether it has a replica that is not expected to end by itself.
    pub(crate) fn should_be_running(&self) -> bool {
        self.goal == Goal::Running && self.replicas != Replicas::Count(0) && !self.template().is_finite()
    }

    /// Whether a revision is replacing one that was known to work.
    pub fn is_rolling(&self) -> bool {
        self.settled.is_some_and(|settled| settled != self.revision)
    }

    /// Whether `every-host` instances stay on hosts that the new revision rules out. They do until it has
    /// proved itself, so that a mistyped rule does not stop the workload everywhere.
    pub(crate) fn spares_unsuited(&self) -> bool {
        self.goal == Goal::Running && self.replicas == Replicas::EveryHost && self.is_rolling()
    }
}
