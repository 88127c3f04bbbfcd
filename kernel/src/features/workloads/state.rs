//! Workloads and their revisions.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Deref};
use std::sync::Arc;

use minicbor::{Decode, Encode};

use super::instances::{InstanceRow, Instances};
use crate::api::{Applied, Event, WorkloadChange};
use crate::base::{Error, ErrorCode, Name};
use crate::cluster::{Change, Detail, Step};
use crate::format::{TableId, numbered};
use crate::io::{Rows, Single, Table};
use crate::model::{
    AppVersion, ApplyTerms, Assignment, Cause, Fence, Replicas, Reservation, Revision, SecretName, Spec,
    Template, Templates,
};

#[derive(Debug)]
pub struct Workloads {
    // Large rows are boxed, since a map's nodes are often half empty.
    rows: Table<Name, Box<WorkloadRow>>,
    counts: Single<Counts>,
    templates: Templates,
    /// Those whose present revision names any secret or volume.
    with_needs: BTreeSet<Name>,
    /// Those that have shards.
    sharded: BTreeSet<Name>,
}

#[derive(Debug, Default, Encode, Decode)]
struct Counts {
    #[n(0)]
    next_serial: u64,
}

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
    edits: Option<u64>,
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
}

impl WorkloadRow {
    fn present(&self) -> Revision {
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

impl Workloads {
    pub(crate) fn new() -> Self {
        Self {
            rows: Table::new(TableId::Workloads),
            counts: Single::new(TableId::WorkloadCounts, Counts::default()),
            templates: Templates::default(),
            with_needs: BTreeSet::new(),
            sharded: BTreeSet::new(),
        }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 2] {
        [&mut self.rows, &mut self.counts]
    }

    /// Its row has been loaded.
    pub(crate) fn index(&mut self, name: Name) {
        let row = self.rows.get_mut_unrecorded(&name).expect("it was just loaded");
        for template in row.templates.values_mut().chain([&mut row.spec.template]) {
            self.templates.share(template);
        }
        self.sharded.extend(row.spec.template.shards.map(|_| name.clone()));
        if row.templates.get(&row.revision).is_some_and(|template| template.has_needs()) {
            self.with_needs.insert(name);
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
        row.goal = Goal::Running;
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
        row.previous = Some(from);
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
        Applied {
            workload: spec.name.to_string(),
            change,
            revision,
            warnings: Vec::new(),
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
        self.templates.share(&mut spec.template);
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
            spec,
        };
        self.counts.edit().next_serial += u64::from(applied.change == WorkloadChange::Created);
        if let Some(old) = self.rows.remove(&name) {
            row.last_revision = revision.max(old.last_revision);
            row.edits = old.edits;
            if old.goal != Goal::Unloaded {
                row.settled = old.settled;
                row.before_settled = old.before_settled;
                row.serial = old.serial;
                row.app_version = old.app_version.clone();
                if old.goal == Goal::Running && revision == old.revision && !force {
                    row.started_after = old.started_after;
                }
                // An unfinished rollout is no place to go back to.
                let back = old.settled.filter(|_| old.is_rolling()).unwrap_or(old.revision);
                row.previous = if revision == old.revision { old.previous } else { Some(back) };
            }
            if old.templates.get(&revision).is_some_and(|before| *before != row.spec.template) {
                step.changes.push(Change::Reload(name.clone()));
            }
            row.templates.extend(old.templates.into_iter().filter(|(number, _)| *number != revision));
        }
        let detail = Detail::Applied {
            created: applied.change == WorkloadChange::Created,
            revision,
            replicas: row.replicas,
        };
        self.sharded.extend(row.spec.template.shards.map(|_| name.clone()));
        self.rows.insert(name.clone(), Box::new(row));
        self.changed_workload(step, instances, &name, "apply", detail);
        applied
    }

    /// Replaces its instances with equal ones, under the update limits.
    pub(crate) fn roll(&mut self, step: &mut Step, instances: &mut Instances, name: &Name) {
        let row = self.rows.get_mut(name).expect("the caller found it");
        let revision = row.last_revision + 1;
        row.templates.insert(revision, row.template().clone());
        row.revision = revision;
        row.last_revision = revision;
        row.rolled_back = None;
        row.started_after = step.cluster.last_fence;
        self.changed_workload(step, instances, name, "roll", Detail::Rolled(revision));
    }

    fn changed_workload(
        &mut self,
        step: &mut Step,
        instances: &mut Instances,
        name: &Name,
        action: &'static str,
        detail: Detail,
    ) {
        if !matches!(detail, Detail::Settled(_)) {
            *self.rows.get_mut(name).expect("the caller found it").edits.get_or_insert(0) += 1;
        }
        step.record(action, name, detail.clone());
        step.events.push(Event::Workload {
            workload: name.to_string(),
            action: action.into(),
            detail: detail.to_string(),
        });
        step.changes.push(Change::Workload(name.clone()));
        let row = &self.rows[name];
        match row.goal == Goal::Unloaded || !row.template().has_needs() {
            true => self.with_needs.remove(name),
            false => self.with_needs.insert(name.clone()),
        };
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
            self.with_needs.remove(name);
            self.sharded.remove(name);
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

    pub(crate) fn note_applier(&mut self, name: &Name, version: Option<&AppVersion>) {
        if let Some(version) = version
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

    /// The workloads whose present revision names any of these.
    pub(crate) fn naming(&self, names: &[SecretName]) -> Vec<Name> {
        let names_one =
            |workload: &&Name| self.rows[*workload].template().secret_names().any(|one| names.contains(one));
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
