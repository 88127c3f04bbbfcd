//! Workloads and their revisions.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Deref};
use std::sync::Arc;

use minicbor::{Decode, Encode};

use super::gate::{BeforeJob, Gate, JobEnd};
use super::history::Reason;
use super::instances::{InstanceRow, Instances};
use super::row::{Goal, WorkloadRow};
use crate::api::{Applied, Event, WorkloadChange};
use crate::base::{Error, ErrorCode, Hint, Name};
use crate::cluster::{Change, Detail, Step};
use crate::format::TableId;
use crate::io::{Rows, Single, Table};
use crate::model::{
    AppVersion, ApplyTerms, Assignment, Cause, Fence, JobId, Replicas, Reservation, Revision, SecretName,
    Spec, Template, Templates,
};

#[derive(Debug)]
pub struct Workloads {
    // Large rows are boxed, since a map's nodes are often half empty.
    rows: Table<Name, Box<WorkloadRow>>,
    counts: Single<Counts>,
    templates: Hint<Templates>,
    /// Those whose present revision names any secret or volume.
    with_needs: BTreeSet<Name>,
    /// Those that have shards.
    sharded: BTreeSet<Name>,
    /// Those that wait for other workloads, or for a job.
    gated: BTreeSet<Name>,
    /// The job of `update.before` that each name has, until its end is noted. There is one at a time, so this outlasts the row.
    before_jobs: Table<Name, JobId>,
}

#[derive(Debug, Default, Encode, Decode)]
struct Counts {
    #[n(0)]
    next_serial: u64,
}

impl Workloads {
    pub(crate) fn new() -> Self {
        Self {
            rows: Table::new(TableId::Workloads),
            counts: Single::new(TableId::WorkloadCounts, Counts::default()),
            templates: Hint::default(),
            with_needs: BTreeSet::new(),
            sharded: BTreeSet::new(),
            gated: BTreeSet::new(),
            before_jobs: Table::new(TableId::BeforeJobs),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 3] {
        [&mut self.rows, &mut self.counts, &mut self.before_jobs]
    }

    /// Its row has been loaded.
    pub(crate) fn index(&mut self, name: Name) {
        let row = self.rows.get_mut_unrecorded(&name).expect("it was just loaded");
        for template in row.templates.values_mut().chain([&mut row.spec.template]) {
            self.templates.0.share(template);
        }
        self.reindex(&name);
    }

    /// Applying an entry consults these sets, so a controller that has loaded the row must have the same as one that saw it change.
    fn reindex(&mut self, name: &Name) {
        let row = self.rows.get(name).filter(|row| row.goal != Goal::Unloaded);
        for (set, belongs) in [
            (&mut self.with_needs, row.is_some_and(|row| row.live_templates().any(|one| one.has_needs()))),
            (&mut self.sharded, row.is_some_and(|row| row.spec.template.shards.is_some())),
            (&mut self.gated, row.is_some_and(|row| row.gate.as_deref().is_some_and(Gate::holds_all))),
        ] {
            if belongs {
                set.insert(name.clone());
            } else {
                set.remove(name);
            }
        }
    }

    pub(crate) fn scale(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
        to: Replicas,
    ) -> Result<(), Error> {
        let row = self.loaded_mut(name)?;
        if !row.template().volumes.is_empty() && !matches!(to, Replicas::Count(0 | 1)) {
            return Err(ErrorCode::Conflict.with(format!("`{name}` has a volume, which has one writer")));
        }
        if row.template().shards.is_some() && to != row.replicas {
            return Err(ErrorCode::Conflict.with(format!(
                "`{name}` has one replica for each shard; add hosts, and the shards spread to them"
            )));
        }
        let from = std::mem::replace(&mut row.replicas, to);
        row.rolled_back = None;
        self.changed_workload(step, instances, name, "scale", Detail::Scaled { from, to });
        Ok(())
    }

    pub(crate) fn start(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
    ) -> Result<(), Error> {
        let row = self.loaded_mut(name)?;
        if std::mem::replace(&mut row.goal, Goal::Running) == Goal::Stopped {
            row.gate_start();
        }
        row.edit_gate(Gate::retry);
        row.started_after = step.cluster.last_fence;
        row.rolled_back = None;
        self.changed_workload(step, instances, name, "start", Detail::Nothing);
        Ok(())
    }

    pub(crate) fn stop(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
    ) -> Result<(), Error> {
        self.loaded_mut(name)?.goal = Goal::Stopped;
        instances.stop_all(step, name, Cause::Stopped);
        self.changed_workload(step, instances, name, "stop", Detail::Nothing);
        Ok(())
    }

    /// Its instances have been told to stop.
    pub(crate) fn unload(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
    ) -> Result<(), Error> {
        self.loaded_mut(name)?.goal = Goal::Unloaded;
        self.changed_workload(step, instances, name, "unload", Detail::Nothing);
        Ok(())
    }

    /// The revision that the operator's rollback goes to.
    pub(crate) fn previous(&self, name: &Name) -> Result<u32, Error> {
        self.loaded(name)?
            .previous
            .ok_or_else(|| ErrorCode::Conflict.with(format!("`{name}` has no earlier revision")))
    }

    pub(crate) fn roll_back(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
    ) -> Result<(), Error> {
        let to = self.previous(name)?;
        let row = self.loaded_mut(name)?;
        let from = std::mem::replace(&mut row.revision, to);
        // A revision whose job has not succeeded is no place to come back to.
        row.previous = if row.before_job().is_some() { row.before_settled } else { Some(from) };
        row.gate_return();
        row.rolled_back = None;
        row.started_after = step.cluster.last_fence;
        self.changed_workload(
            step,
            instances,
            name,
            "rollback",
            Detail::RolledBack { from, to, reason: None },
        );
        Ok(())
    }

    pub(crate) fn abandon(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
        from: u32,
        reason: String,
    ) -> Result<(), Error> {
        let row = self.loaded_mut(name)?;
        if let Some(to) = row.settled.filter(|_| row.revision == from) {
            row.history.get_or_insert_default().note_failure(from, Some(&reason));
            row.gate_return();
            let detail = Detail::RolledBack { from, to, reason: Some(reason) };
            row.revision = to;
            row.previous = row.before_settled;
            row.rolled_back = Some(detail.to_string());
            self.changed_workload(step, instances, name, "rollback", detail);
        }
        Ok(())
    }

    pub(crate) fn settle(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
        revision: u32,
    ) -> Result<(), Error> {
        let row = self.loaded_mut(name)?;
        if row.revision == revision {
            row.settled = Some(revision);
            row.before_settled = row.previous;
            self.changed_workload(step, instances, name, "settle", Detail::Settled(revision));
        }
        Ok(())
    }

    /// What applying `spec` would do.
    pub(crate) fn preview_apply(&self, spec: &Spec, force: bool) -> Applied {
        let (change, revision) = match self.rows.get(&spec.name) {
            None => (WorkloadChange::Created, 1),
            Some(row) if row.goal == Goal::Unloaded => (WorkloadChange::Created, row.last_revision + 1),
            Some(row) if row.spec == *spec && !force => (WorkloadChange::Unchanged, row.revision),
            Some(row) if row.template().reloads_to(&spec.template) => (WorkloadChange::Updated, row.revision),
            Some(row) => (WorkloadChange::Updated, row.last_revision + 1),
        };
        let name = &spec.name;
        let warning = self.loaded(name).ok().and_then(|row| match (change, row.goal) {
            (WorkloadChange::Unchanged, Goal::Stopped) => {
                Some(format!("it is stopped, and stays so; `moorline start {name}` starts it"))
            }
            (WorkloadChange::Unchanged, _) if *row.template() != spec.template => Some(format!(
                "it was rolled back from this, and stays at revision {revision}; --force tries again"
            )),
            (_, Goal::Stopped) => Some("it was stopped, and this starts it".into()),
            _ => None,
        });
        Applied {
            workload: spec.name.to_string(),
            change,
            revision,
            warnings: Vec::from_iter(warning),
            new_volumes: Vec::new(),
            unused_volumes: Vec::new(),
            placement: None,
        }
    }

    pub(crate) fn apply(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        mut spec: Spec,
        force: bool,
    ) -> Applied {
        let applied = self.preview_apply(&spec, force);
        if applied.change == WorkloadChange::Unchanged {
            return applied;
        }
        self.templates.0.share(&mut spec.template);
        let name = spec.name.clone();
        let revision = applied.revision;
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
            started_after: step.cluster.last_fence,
            serial: self.counts.next_serial,
            app_version: None,
            edits: None,
            gate: None,
            history: None,
            set: None,
            spec,
        };
        self.counts.edit().next_serial += u64::from(applied.change == WorkloadChange::Created);
        let mut replaced = None;
        let mut was_running = false;
        if let Some(mut old) = self.rows.remove(&name) {
            row.last_revision = revision.max(old.last_revision);
            row.edits = old.edits;
            if old.goal != Goal::Unloaded {
                replaced = Some((old.revision, old.template().clone()));
                was_running = old.goal == Goal::Running;
                row.gate = old.gate.take();
                row.history = old.history.take();
                row.set = old.set.take();
                row.settled = old.settled;
                row.before_settled = old.before_settled;
                row.serial = old.serial;
                row.app_version = old.app_version.clone();
                if old.goal == Goal::Running && revision == old.revision && !force {
                    row.started_after = old.started_after;
                }
                // An unfinished rollout is no place to go back to, and nor is a revision whose job has not succeeded.
                row.previous = if revision == old.revision {
                    old.previous
                } else if old.is_rolling() {
                    old.settled
                } else if row.before_job().is_some() {
                    old.previous
                } else {
                    Some(old.revision)
                };
            }
            if old.templates.get(&revision).is_some_and(|before| *before != row.spec.template) {
                step.changes.push(Change::Reload(name.clone()));
            }
            row.templates.extend(old.templates.into_iter().filter(|(number, _)| *number != revision));
        }
        let is_new = replaced.as_ref().is_none_or(|(before, _)| *before != revision);
        if is_new && !step.of_release_1 {
            let old = replaced.as_ref().map(|(_, template)| &**template);
            row.history.get_or_insert_default().add(step, revision, Reason::Apply, old, &row.spec.template);
        }
        row.gate_update(instances, is_new);
        row.edit_gate(Gate::retry);
        if !was_running {
            row.gate_start();
        }
        let detail = Detail::Applied {
            created: applied.change == WorkloadChange::Created,
            revision,
            replicas: row.replicas,
        };
        self.rows.insert(name.clone(), Box::new(row));
        self.changed_workload(step, instances, &name, "apply", detail);
        applied
    }

    /// Replaces its instances with equal ones, under the update limits. What holds the present revision back holds the new one.
    pub(crate) fn roll(&mut self, step: &mut Step, instances: &mut Instances, name: &Name, reason: Reason) {
        let row = self.rows.get_mut(name).expect("the caller found it");
        let revision = row.last_revision + 1;
        let template = row.template().clone();
        if !step.of_release_1 {
            row.history.get_or_insert_default().add(step, revision, reason, None, &template);
        }
        row.templates.insert(revision, template);
        row.revision = revision;
        row.last_revision = revision;
        row.rolled_back = None;
        row.started_after = step.cluster.last_fence;
        let action = if reason == Reason::Restart { "restart" } else { "roll" };
        self.changed_workload(step, instances, name, action, Detail::Rolled(revision));
    }

    pub(crate) fn restart(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
        replica: Option<u32>,
    ) -> Result<(), Error> {
        let row = self.loaded(name)?;
        if row.goal == Goal::Stopped {
            return Err(
                ErrorCode::Conflict.with(format!("`{name}` is stopped; `moorline start {name}` starts it"))
            );
        } else if let Some(replica) = replica {
            return instances.restart(step, name, replica);
        } else if row.gate.is_some() {
            let message = format!(
                "an update or the start of `{name}` is held; promote it or roll it back first, or give --replica"
            );
            return Err(ErrorCode::Conflict.with(message));
        }
        self.roll(step, instances, name, Reason::Restart);
        Ok(())
    }

    pub(crate) fn promote(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
    ) -> Result<(), Error> {
        let row = self.loaded_mut(name)?;
        match &row.gate {
            Some(gate) if gate.canaries.is_some() && !gate.holds_all() => {
                row.edit_gate(|gate| gate.canaries = None)
            }
            Some(gate) if gate.canaries.is_some() => {
                return Err(ErrorCode::Conflict.with(format!("the canaries of `{name}` have yet to start")));
            }
            _ => {
                return Err(
                    ErrorCode::Conflict.with(format!("`{name}` has no update that waits to be promoted"))
                );
            }
        }
        let detail = Detail::Revision(row.revision);
        self.changed_workload(step, instances, name, "promote", detail);
        Ok(())
    }

    /// The workloads that it comes after are ready.
    pub(crate) fn proceed(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
    ) -> Result<(), Error> {
        let row = self.loaded_mut(name)?;
        row.edit_gate(|gate| gate.after = false);
        let detail = Detail::Revision(row.revision);
        self.changed_workload(step, instances, name, "proceed", detail);
        Ok(())
    }

    /// Whether the job of its `update.before` is to be made now.
    pub(crate) fn awaits_its_job(&self, name: &Name) -> bool {
        let is_due = |row: &WorkloadRow| !row.awaits_others() && row.before_job() == Some(&BeforeJob::Due);
        self.loaded(name).is_ok_and(is_due) && !self.before_jobs.contains_key(name)
    }

    pub(crate) fn on_job_made(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
        job: JobId,
    ) {
        self.before_jobs.insert(name.clone(), job);
        self.rows
            .get_mut(name)
            .expect("it awaited it")
            .edit_gate(|gate| gate.before = Some(BeforeJob::Made(job)));
        self.changed_workload(step, instances, name, "before", Detail::Job(job));
    }

    pub(crate) fn on_job_ended(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
        end: JobEnd,
    ) -> Result<(), Error> {
        let job = self.before_jobs.remove(name).expect("the caller found it");
        let Some(row) = self.loaded_mut(name).ok().filter(|row| row.awaited_job() == Some(job)) else {
            return Ok(());
        };
        let next = match end {
            JobEnd::Succeeded => {
                row.history.get_or_insert_default().note_failure(row.revision, None);
                None
            }
            JobEnd::Cancelled if row.goal == Goal::Stopped => Some(BeforeJob::Due),
            JobEnd::Cancelled => {
                return self.fail_gate(
                    step,
                    instances,
                    name,
                    format!("job {job} of `update.before` was cancelled"),
                );
            }
            JobEnd::Failed(why) => {
                return self.fail_gate(
                    step,
                    instances,
                    name,
                    format!("job {job} of `update.before` failed: {why}; see `moorline job logs {job}`"),
                );
            }
        };
        let action = if next.is_none() { "proceed" } else { "before" };
        row.edit_gate(|gate| gate.before = next);
        self.changed_workload(step, instances, name, action, Detail::Job(job));
        Ok(())
    }

    /// The revision never starts, whatever `auto_rollback` says.
    pub(crate) fn fail_gate(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
        why: String,
    ) -> Result<(), Error> {
        let row = self.loaded_mut(name)?;
        if row.is_rolling() {
            let revision = row.revision;
            return self.abandon(step, instances, name, revision, why);
        }
        row.history.get_or_insert_default().note_failure(row.revision, Some(&why));
        row.edit_gate(|gate| gate.before = Some(BeforeJob::Failed(why.clone())));
        self.changed_workload(step, instances, name, "fail", Detail::Quoted(why));
        Ok(())
    }

    pub fn before_jobs(&self) -> &BTreeMap<Name, JobId> {
        &self.before_jobs
    }

    pub(crate) fn gated(&self) -> impl Iterator<Item = (&Name, &WorkloadRow)> {
        self.gated.iter().map(|name| (name, &*self.rows[name]))
    }

    pub(crate) fn members_of<'a>(&'a self, set: &'a str) -> impl Iterator<Item = &'a Name> {
        self.rows
            .iter()
            .filter(move |(_, row)| row.goal != Goal::Unloaded && row.set.as_deref() == Some(set))
            .map(|(name, _)| name)
    }

    /// Refuses workloads that would wait for each other, through any number of others.
    pub(crate) fn check_order(&self, specs: &[Spec]) -> Result<(), Error> {
        if specs.iter().all(|spec| spec.after.is_none()) {
            return Ok(());
        }
        let batch = BTreeMap::from_iter(specs.iter().map(|spec| (&spec.name, spec)));
        let predecessors = |name: &Name| {
            let spec = batch.get(name).copied().or_else(|| Some(&self.loaded(name).ok()?.spec));
            spec.into_iter().flat_map(|spec| spec.after.iter().flatten())
        };
        // Depth first. Each name says whether it is still on the path.
        let mut visited = BTreeMap::new();
        for start in batch.keys().copied() {
            let mut path = vec![(start, predecessors(start))];
            visited.insert(start, true);
            while let Some((name, rest)) = path.last_mut() {
                let name = *name;
                match rest.next().map(|next| (next, visited.get(next).copied())) {
                    Some((next, Some(true))) => {
                        return Err(ErrorCode::Invalid
                            .with(format!("`{name}` and `{next}` would each start after the other")));
                    }
                    Some((_, Some(false))) => {}
                    Some((next, None)) => {
                        visited.insert(next, true);
                        path.push((next, predecessors(next)));
                    }
                    None => {
                        visited.insert(name, false);
                        path.pop();
                    }
                }
            }
        }
        Ok(())
    }

    fn changed_workload(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
        action: &'static str,
        detail: Detail,
    ) {
        // What the leader does by itself outdates no definition that was read back.
        if !matches!(action, "settle" | "proceed" | "before" | "fail") {
            *self.rows.get_mut(name).expect("the caller found it").edits.get_or_insert(0) += 1;
        }
        step.record(action, name, detail.clone());
        step.events.push(Event::Workload {
            workload: name.to_string(),
            action: action.into(),
            detail: detail.to_string(),
        });
        step.changes.push(Change::Workload(name.clone()));
        self.reindex(name);
        if self.rows[name].goal == Goal::Unloaded {
            instances.drop_history(step, name);
        }
        self.tidy(step, instances, name);
    }

    /// Drops the revisions that nothing needs, and an unloaded workload that has no instance left.
    pub(crate) fn tidy(&mut self, step: &mut Step, instances: &Instances, name: &Name) {
        let row = &self.rows[name];
        if row.goal == Goal::Unloaded && instances.of(name).next().is_none() {
            self.rows.remove(name);
            return step.changes.push(Change::Workload(name.clone()));
        }
        let named = [Some(row.revision), row.previous, row.settled, row.before_settled];
        let unused = |revision: &u32| !named.contains(&Some(*revision)) && !instances.uses(name, *revision);
        for revision in row.templates.keys().copied().filter(unused).collect::<Vec<_>>() {
            self.rows.get_mut(name).expect("it was just read").templates.remove(&revision);
        }
    }

    pub(crate) fn loaded(&self, name: &Name) -> Result<&WorkloadRow, Error> {
        let row = self.rows.get(name).filter(|row| row.goal != Goal::Unloaded);
        row.map(Box::as_ref).ok_or_else(|| ErrorCode::NotFound.with(format!("there is no workload `{name}`")))
    }

    /// With two numbers of shards in use, a key would have two owners.
    pub(crate) fn check_shards(&self, spec: &Spec) -> Result<(), Error> {
        let name = &spec.name;
        match self.rows.get(name).map(|row| row.spec.template.shards) {
            Some(shards) if shards != spec.template.shards => {
                let has = shards.map_or("no".into(), |shards| shards.to_string());
                Err(ErrorCode::Conflict.with(format!("`{name}` has {has} shards, and that is fixed; use another name, or unload it and wait for its instances to end")))
            }
            _ => Ok(()),
        }
    }

    /// The next workload with shards, or the first.
    pub(crate) fn sharded_after(&self, name: Option<&Name>) -> Option<&Name> {
        self.sharded
            .range::<Name, _>((name.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
            .next()
    }

    pub(crate) fn check_revisions(&self, terms: &ApplyTerms) -> Result<(), Error> {
        for (name, &quoted) in &terms.revisions {
            let found = match self.loaded(name).map(WorkloadRow::present) {
                Ok(present) if quoted == present || quoted == present.number.into() => continue,
                Ok(present) => format!("is at revision {present}"),
                Err(_) if quoted == 0.into() => continue,
                Err(_) => "does not exist".into(),
            };
            return Err(ErrorCode::Conflict
                .with(format!("nothing was applied: `{name}` {found}, and {quoted} was quoted")));
        }
        Ok(())
    }

    /// The answer to an application that is older than the last to apply this workload.
    pub(crate) fn superseded(
        &self,
        name: &Name,
        version: Option<&AppVersion>,
        force: bool,
    ) -> Option<Applied> {
        let row = self.loaded(name).ok().filter(|_| !force)?;
        let warning = row.app_version.as_ref()?.outranks(version?)?;
        Some(Applied { warnings: vec![warning], ..self.preview_apply(&row.spec, false) })
    }

    pub(crate) fn note_applier(&mut self, name: &Name, terms: &ApplyTerms) {
        if let Some(set) = terms.set.as_deref().filter(|set| self.rows[name].set.as_deref() != Some(set)) {
            self.rows.get_mut(name).expect("it was just read").set = Some(set.into());
        }
        if let Some(version) = &terms.app_version
            && self.rows[name].app_version.clone().unwrap_or_default() != *version
        {
            self.rows.get_mut(name).expect("it was just read").app_version = Some(version.clone());
        }
    }

    /// What applying would keep as it is now, after any `scale` or `rollback`. With its revision.
    pub(crate) fn definition(&self, name: &Name) -> Result<(Spec, Revision), Error> {
        let row = self.loaded(name)?;
        Ok((
            Spec { replicas: row.replicas, template: row.template().clone(), ..row.spec.clone() },
            row.present(),
        ))
    }

    fn loaded_mut(&mut self, name: &Name) -> Result<&mut WorkloadRow, Error> {
        self.loaded(name)?;
        Ok(self.rows.get_mut(name).expect("it was just read"))
    }

    /// The workloads whose new instances would name any of these.
    pub(crate) fn naming(&self, names: &[SecretName]) -> Vec<Name> {
        let names_one = |workload: &&Name| {
            self.rows[*workload]
                .live_templates()
                .flat_map(|template| template.secret_names())
                .any(|one| names.contains(one))
        };
        self.with_needs.iter().filter(|_| !names.is_empty()).filter(names_one).cloned().collect()
    }

    /// The workloads whose present revision names it.
    pub(crate) fn users_of(&self, volume: &Name) -> impl Iterator<Item = &Name> {
        self.with_needs
            .iter()
            .filter(move |workload| self.rows[*workload].template().volumes.contains(volume))
    }

    /// Those that name a volume which does not exist.
    pub(crate) fn lacking_volumes(&self, exists: impl Fn(&Name) -> bool) -> impl Iterator<Item = &Name> {
        self.with_needs
            .iter()
            .filter(move |workload| !self.rows[*workload].template().volumes.iter().all(&exists))
    }

    pub(crate) fn running_users_of(&self, volume: &Name) -> impl Iterator<Item = &Name> {
        self.users_of(volume).filter(|user| self.rows[*user].goal == Goal::Running)
    }

    /// The template of an instance that has not ended.
    pub(crate) fn template_of(&self, row: &InstanceRow) -> &Arc<Template> {
        &self.rows[&row.workload].templates[&row.revision]
    }

    /// What an instance that has not ended holds.
    pub(crate) fn reservation_of<'a>(&'a self, row: &'a InstanceRow) -> Reservation<'a> {
        row.reservation(self.template_of(row))
    }

    pub(crate) fn assignment(&self, fence: Fence, row: &InstanceRow) -> Assignment {
        let template = self.template_of(row).clone();
        Assignment {
            fence,
            workload: row.workload.clone(),
            replica: row.replica,
            template,
            lease: row.lease,
            gpus: row.gpus.clone(),
            attempt: None,
        }
    }
}

impl Deref for Workloads {
    type Target = BTreeMap<Name, Box<WorkloadRow>>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}
