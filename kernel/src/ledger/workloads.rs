//! Workloads and their revisions.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Cause, Change, Ledger, Step, WorkloadCommand};
use crate::api::{Applied, Event, Reply, WorkloadChange};
use crate::base::{Error, ErrorCode, Name};
use crate::limits;
use crate::model::{Fence, Replicas, Spec, Target, Template};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkloadRow {
    /// The last one applied. `scale`, `stop` and `rollback` leave it as it is.
    pub spec: Spec,
    pub goal: Goal,
    pub replicas: Replicas,
    /// The revisions that are current, previous or settled, or that an instance still has.
    pub templates: BTreeMap<u32, Arc<Template>>,
    pub revision: u32,
    pub last_revision: u32,
    /// Where `rollback` goes.
    pub previous: Option<u32>,
    /// The last revision that was seen ready everywhere. A failed rollout returns to it.
    pub settled: Option<u32>,
    /// Where `rollback` went from that revision.
    pub before_settled: Option<u32>,
    /// Why the last rollout was abandoned.
    pub rolled_back: Option<String>,
    /// Instances up to this fence belong to an earlier start, so their finishing no longer counts.
    pub started_after: Fence,
    /// Rises with each workload that is created. Among equals, the oldest goes first.
    pub serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Goal {
    Running,
    Stopped,
    /// The row goes once its last instance has ended.
    Unloaded,
}

impl WorkloadRow {
    pub fn template(&self) -> &Arc<Template> {
        &self.templates[&self.revision]
    }

    /// Whether it has a replica that is not expected to end by itself.
    pub(super) fn should_be_running(&self) -> bool {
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

impl Ledger {
    pub(super) fn run_workload(&mut self, command: WorkloadCommand, step: &mut Step) -> Result<Reply, Error> {
        let last_fence = self.cluster.last_fence;
        let (name, action, detail) = match command {
            WorkloadCommand::Apply { specs, force } => return self.apply_specs(step, specs, force),
            WorkloadCommand::Scale { workload, replicas } => {
                let row = self.loaded_mut(&workload)?;
                if !row.template().volumes.is_empty() && !matches!(replicas, Replicas::Count(0 | 1)) {
                    return Err(
                        ErrorCode::Conflict.with(format!("`{workload}` has a volume, which has one writer"))
                    );
                }
                let before = std::mem::replace(&mut row.replicas, replicas);
                row.rolled_back = None;
                (workload, "scale", format!("{before} -> {replicas}"))
            }
            WorkloadCommand::Stop { workload } => {
                self.loaded_mut(&workload)?.goal = Goal::Stopped;
                self.stop_instances(step, &workload, Cause::Stopped);
                (workload, "stop", String::new())
            }
            WorkloadCommand::Start { workload } => {
                let row = self.loaded_mut(&workload)?;
                (row.goal, row.started_after, row.rolled_back) = (Goal::Running, last_fence, None);
                (workload, "start", String::new())
            }
            WorkloadCommand::Unload { workload } => {
                self.loaded_mut(&workload)?.goal = Goal::Unloaded;
                self.stop_instances(step, &workload, Cause::Unloaded);
                // A later workload of that name is not the one that the operator looked at.
                if self.cluster.ingress.is(&workload) {
                    self.set_ingress(step, None);
                }
                (workload, "unload", String::new())
            }
            WorkloadCommand::Rollback { workload } => {
                let row = self.loaded(&workload)?;
                let none = || ErrorCode::Conflict.with(format!("`{workload}` has no earlier revision"));
                let (from, to) = (row.revision, row.previous.ok_or_else(none)?);
                self.check_package(&row.templates[&to])?;
                let row = self.loaded_mut(&workload)?;
                (row.revision, row.previous, row.rolled_back, row.started_after) =
                    (to, Some(from), None, last_fence);
                (workload, "rollback", format!("revision {from} -> {to}"))
            }
            WorkloadCommand::Abandon { workload, revision, reason } => {
                let row = self.loaded_mut(&workload)?;
                let Some(to) = row.settled.filter(|_| row.revision == revision) else {
                    return Ok(Reply::Done);
                };
                let detail = format!("revision {revision} -> {to}: {reason}");
                (row.revision, row.previous, row.rolled_back) =
                    (to, row.before_settled, Some(detail.clone()));
                (workload, "rollback", detail)
            }
            WorkloadCommand::Settle { workload, revision } => {
                let row = self.loaded_mut(&workload)?;
                if row.revision != revision {
                    return Ok(Reply::Done);
                }
                (row.settled, row.before_settled) = (Some(revision), row.previous);
                (workload, "settle", format!("revision {revision}"))
            }
        };
        self.changed_workload(step, &name, action, detail);
        Ok(Reply::Done)
    }

    /// What applying `spec` would do.
    pub(crate) fn preview_apply(&self, spec: &Spec, force: bool) -> Applied {
        let (change, revision) = match self.workloads.get(&spec.name) {
            None => (WorkloadChange::Created, 1),
            Some(row) if row.goal == Goal::Unloaded => (WorkloadChange::Created, row.last_revision + 1),
            Some(row) if row.spec == *spec && !force => (WorkloadChange::Unchanged, row.revision),
            Some(row) if *row.template() == spec.template => (WorkloadChange::Updated, row.revision),
            Some(row) => (WorkloadChange::Updated, row.last_revision + 1),
        };
        Applied { workload: spec.name.to_string(), change, revision, warnings: Vec::new(), placement: None }
    }

    fn apply_specs(&mut self, step: &mut Step, specs: Vec<Spec>, force: bool) -> Result<Reply, Error> {
        let new = specs.iter().filter(|spec| !self.workloads.contains_key(&spec.name)).count();
        if self.workloads.len() + new > limits::WORKLOADS {
            return Err(
                ErrorCode::Limit.with(format!("a cluster holds at most {} workloads", limits::WORKLOADS))
            );
        }
        for spec in
            specs.iter().filter(|spec| self.preview_apply(spec, force).change != WorkloadChange::Unchanged)
        {
            self.check_package(&spec.template)?;
            spec.template.package.iter().try_for_each(|package| self.check_stored(package.blob))?;
        }
        let warnings = self.doubts(&specs);
        let applied = specs
            .into_iter()
            .zip(warnings)
            .map(|(spec, warnings)| Applied { warnings, ..self.apply_spec(step, spec, force) });
        Ok(Reply::Applied(applied.collect()))
    }

    /// For each of these, its targets that will lead nowhere once they are all applied, and a secret that it lacks.
    pub(crate) fn doubts(&self, specs: &[Spec]) -> Vec<Vec<String>> {
        let batch: BTreeMap<_, _> = specs.iter().map(|spec| (&spec.name, &spec.template)).collect();
        let doubt = |target: &Target| {
            let template = batch
                .get(&target.workload)
                .copied()
                .or_else(|| Some(self.loaded(&target.workload).ok()?.template()));
            let why = match (template.map(|template| &template.ports), &target.port) {
                (None, _) => "there is no such workload yet",
                (Some(ports), None) if ports.is_empty() => "it names no port",
                (Some(ports), None) if ports.len() > 1 => "it has several ports; write WORKLOAD:PORT",
                (Some(ports), Some(port)) if !ports.contains_key(port) => "it has no such port",
                _ => return None,
            };
            Some(format!("it connects to `{target}`, but {why}"))
        };
        let doubts = |spec: &Spec| {
            let lacking =
                self.secret_lacking(&spec.name, &spec.template).map(|why| format!("it waits, since {why}"));
            spec.template.connects_to.iter().filter_map(doubt).chain(lacking).collect()
        };
        specs.iter().map(doubts).collect()
    }

    fn apply_spec(&mut self, step: &mut Step, mut spec: Spec, force: bool) -> Applied {
        let applied = self.preview_apply(&spec, force);
        if applied.change == WorkloadChange::Unchanged {
            return applied;
        }
        self.templates.share(&mut spec.template);
        let (name, revision) = (spec.name.clone(), applied.revision);
        let mut row = WorkloadRow {
            goal: Goal::Running,
            replicas: spec.replicas,
            templates: BTreeMap::from([(revision, spec.template.clone())]),
            revision,
            last_revision: revision,
            previous: None,
            settled: None,
            before_settled: None,
            rolled_back: None,
            started_after: self.cluster.last_fence,
            serial: self.cluster.next_serial,
            spec,
        };
        self.cluster.next_serial += u64::from(applied.change == WorkloadChange::Created);
        if let Some(old) = self.workloads.remove(&name) {
            row.last_revision = revision.max(old.last_revision);
            if old.goal != Goal::Unloaded {
                (row.settled, row.before_settled, row.serial) = (old.settled, old.before_settled, old.serial);
                if old.goal == Goal::Running && revision == old.revision && !force {
                    row.started_after = old.started_after;
                }
                // An unfinished rollout is no place to go back to.
                let back = old.settled.filter(|_| old.is_rolling()).unwrap_or(old.revision);
                row.previous = if revision == old.revision { old.previous } else { Some(back) };
            }
            row.templates.extend(old.templates);
        }
        let detail = format!("{}, revision {revision}, replicas {}", applied.change, row.replicas);
        self.workloads.insert(name.clone(), Box::new(row));
        self.changed_workload(step, &name, "apply", detail);
        applied
    }

    /// Replaces its instances with equal ones, under the update limits.
    pub(super) fn roll(&mut self, step: &mut Step, name: &Name) {
        let row = self.workloads.get_mut(name).expect("the caller found it");
        let revision = row.last_revision + 1;
        row.templates.insert(revision, row.template().clone());
        (row.revision, row.last_revision, row.rolled_back) = (revision, revision, None);
        row.started_after = self.cluster.last_fence;
        self.changed_workload(step, name, "roll", format!("revision {revision}, for a new secret"));
    }

    fn changed_workload(&mut self, step: &mut Step, name: &Name, action: &str, detail: String) {
        self.record(step, action, name, detail.clone());
        step.outcome.events.push(Event::Workload {
            workload: name.to_string(),
            action: action.into(),
            detail,
        });
        step.outcome.changes.push(Change::Workload(name.clone()));
        let row = &self.workloads[name];
        match row.goal == Goal::Unloaded || !row.template().has_needs() {
            true => self.with_needs.remove(name),
            false => self.with_needs.insert(name.clone()),
        };
        if self.workloads[name].goal == Goal::Unloaded {
            self.drop_history(step, name);
        }
        self.tidy_workload(step, name);
    }

    /// Drops the revisions that nothing needs, and an unloaded workload that has no instance left.
    pub(super) fn tidy_workload(&mut self, step: &mut Step, name: &Name) {
        let row = &self.workloads[name];
        if row.goal == Goal::Unloaded && self.instances_of(name).next().is_none() {
            self.workloads.remove(name);
            self.with_needs.remove(name);
            return step.outcome.changes.push(Change::Workload(name.clone()));
        }
        let named = [Some(row.revision), row.previous, row.settled, row.before_settled];
        let unused = |revision: &u32| !named.contains(&Some(*revision)) && !self.index.uses(name, *revision);
        for revision in row.templates.keys().copied().filter(unused).collect::<Vec<_>>() {
            self.workloads.get_mut(name).expect("it was just read").templates.remove(&revision);
        }
    }

    pub(crate) fn loaded(&self, name: &Name) -> Result<&WorkloadRow, Error> {
        let row = self.workloads.get(name).filter(|row| row.goal != Goal::Unloaded);
        row.map(Box::as_ref).ok_or_else(|| ErrorCode::NotFound.with(format!("there is no workload `{name}`")))
    }

    fn loaded_mut(&mut self, name: &Name) -> Result<&mut WorkloadRow, Error> {
        self.loaded(name)?;
        Ok(self.workloads.get_mut(name).expect("it was just read"))
    }
}
