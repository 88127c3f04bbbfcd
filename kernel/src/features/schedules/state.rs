//! What the ledger holds of schedules.

use std::collections::BTreeMap;
use std::ops::Deref;

use minicbor::{Decode, Encode};

use super::covered::Covered;
use crate::api::{AppliedSchedule, WorkloadChange};
use crate::base::{Error, ErrorCode, Name};
use crate::cluster::{Change, Detail, Step};
use crate::features::jobs::Jobs;
use crate::format::TableId;
use crate::io::{Rows, Table};
use crate::model::{AppVersion, Blob, JobId, ScheduleSpec};

/// Keeps a row small, however often its schedule is run by hand.
const MOST_BESIDE: usize = 64;

#[derive(Debug)]
pub struct Schedules(Table<Name, Box<ScheduleRow>>);

#[derive(Clone, Debug, Encode, Decode)]
pub struct ScheduleRow {
    #[n(0)]
    pub spec: ScheduleSpec,
    #[n(1)]
    pub paused: bool,
    #[n(2)]
    pub(super) covered: Covered,
    /// With its slot.
    #[n(3)]
    pub last_job: Option<(JobId, u64)>,
    #[n(4)]
    pub last_success_ms: Option<u64>,
    #[n(5)]
    pub skipped: u64,
    /// Why the queue refused its last job.
    #[n(6)]
    pub problem: Option<String>,
    /// That of the last application to apply it.
    #[n(7)]
    app_version: Option<AppVersion>,
    /// The jobs that had not finished when the last was made by hand, and that slots still give way to.
    #[n(8)]
    beside: Vec<JobId>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum ScheduleCommand {
    #[n(0)]
    Apply {
        #[n(0)]
        specs: Vec<ScheduleSpec>,
        #[n(1)]
        app_version: Option<AppVersion>,
    },
    #[n(1)]
    SetPaused {
        #[n(0)]
        name: Name,
        #[n(1)]
        paused: bool,
    },
    /// Makes a job now, apart from the slots.
    #[n(2)]
    Run(#[n(0)] Name),
    #[n(3)]
    Remove(#[n(0)] Name),
    /// The slot has come, and is the only one since `since_ms`.
    #[n(4)]
    Fire {
        #[n(0)]
        name: Name,
        #[n(1)]
        since_ms: u64,
        #[n(2)]
        slot_ms: u64,
    },
}

impl ScheduleRow {
    /// The jobs that a slot would overlap.
    pub(crate) fn unfinished(&self, jobs: &Jobs) -> impl Iterator<Item = JobId> {
        let made = self.beside.iter().copied().chain(self.last_job.map(|(id, _)| id));
        made.filter(|id| jobs.get(id).is_some_and(|job| job.end().is_none()))
    }
    pub(crate) fn has_dealt_with(&self, slot_ms: u64) -> bool {
        self.covered.end_around(slot_ms).is_some()
    }
}

impl Schedules {
    pub(crate) fn new() -> Self {
        Self(Table::new(TableId::Schedules))
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 1] {
        [&mut self.0]
    }

    pub(crate) fn find(&self, name: &Name) -> Result<&ScheduleRow, Error> {
        self.0
            .get(name)
            .map(Box::as_ref)
            .ok_or_else(|| ErrorCode::NotFound.with(format!("there is no schedule `{name}`")))
    }

    fn edit(&mut self, step: &mut Step, name: &Name) -> &mut ScheduleRow {
        step.changes.push(Change::Schedule(name.clone()));
        self.0.get_mut(name).expect("the caller found it")
    }

    /// The packages and inputs that their jobs will need.
    pub(crate) fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.0.values().flat_map(|row| {
            let ScheduleSpec { kind, order, .. } = &row.spec;
            kind.template.code_blobs().chain(order.input.blob())
        })
    }

    /// New times count from now. A schedule that is paused stays so.
    pub(crate) fn apply(
        &mut self,
        step: &mut Step,
        spec: ScheduleSpec,
        version: Option<&AppVersion>,
    ) -> AppliedSchedule {
        let name = spec.name().clone();
        let applied = |change, warnings| AppliedSchedule { schedule: name.to_string(), change, warnings };
        let Some(old) = self.0.get(&name) else {
            let row = ScheduleRow {
                spec,
                paused: false,
                covered: Covered::default(),
                last_job: None,
                last_success_ms: None,
                skipped: 0,
                problem: None,
                app_version: version.cloned(),
                beside: Vec::new(),
            };
            self.0.insert(name.clone(), Box::new(row));
            self.edit(step, &name).covered.add(step.time_ms, step.time_ms);
            step.record("schedule", &name, Detail::Nothing);
            return applied(WorkloadChange::Created, Vec::new());
        };
        if let Some(warning) =
            old.app_version.as_ref().zip(version).and_then(|(theirs, own)| theirs.outranks(own))
        {
            return applied(WorkloadChange::Unchanged, vec![warning]);
        }
        let row = self.edit(step, &name);
        row.app_version = version.cloned().or(row.app_version.take());
        if row.spec == spec {
            return applied(WorkloadChange::Unchanged, Vec::new());
        } else if row.spec.when != spec.when {
            row.covered.add(step.time_ms, step.time_ms);
        }
        row.spec = spec;
        row.problem = None;
        step.record("schedule", &name, Detail::Nothing);
        applied(WorkloadChange::Updated, Vec::new())
    }

    /// The slots of a pause are not made up for.
    pub(crate) fn set_paused(&mut self, step: &mut Step, name: &Name, paused: bool) -> Result<(), Error> {
        if self.find(name)?.paused != paused {
            let row = self.edit(step, name);
            row.paused = paused;
            row.covered.add(step.time_ms, step.time_ms);
            step.record(if paused { "pause" } else { "resume" }, name, Detail::Nothing);
        }
        Ok(())
    }

    pub(crate) fn remove(&mut self, step: &mut Step, name: &Name) -> Result<(), Error> {
        self.find(name)?;
        self.0.remove(name);
        step.changes.push(Change::Schedule(name.clone()));
        step.record("unschedule", name, Detail::Nothing);
        Ok(())
    }

    /// A job has been made for this time, `beside` these.
    pub(crate) fn on_job(&mut self, step: &mut Step, name: &Name, job: (JobId, u64), mut beside: Vec<JobId>) {
        beside.truncate(MOST_BESIDE);
        let row = self.edit(step, name);
        row.last_job = Some(job);
        row.beside = beside;
        row.problem = None;
    }

    /// The slot has made its job, or is `skipped`.
    pub(crate) fn on_slot(
        &mut self,
        step: &mut Step,
        name: &Name,
        (since_ms, slot_ms): (u64, u64),
        skipped: bool,
    ) {
        let row = self.edit(step, name);
        row.covered.add(since_ms, slot_ms);
        row.skipped += u64::from(skipped);
    }

    pub(crate) fn on_refusal(&mut self, step: &mut Step, name: &Name, error: &Error) {
        self.edit(step, name).problem = Some(error.to_string());
    }

    pub(crate) fn on_success(&mut self, step: &Step, name: &Name) {
        if let Some(row) = self.0.get_mut(name) {
            row.last_success_ms = Some(step.time_ms);
        }
    }
}

impl Deref for Schedules {
    type Target = BTreeMap<Name, Box<ScheduleRow>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
