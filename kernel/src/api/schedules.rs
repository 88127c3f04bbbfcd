use serde::{Deserialize, Serialize};

use super::WorkloadChange;
use crate::base::Name;
use crate::format::numbered;
use crate::model::{AppVersion, CatchUp, JobId, Overlap, ScheduleSpec};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum ScheduleRequest {
    /// All of them, or none.
    Apply {
        #[serde(with = "numbered::in_json")]
        specs: Vec<ScheduleSpec>,
        app_version: Option<AppVersion>,
    },
    List {
        only: Option<Name>,
    },
    SetPaused {
        name: Name,
        paused: bool,
    },
    Run(Name),
    Remove(Name),
}

/// What applying a schedule did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AppliedSchedule {
    /// Its name.
    pub schedule: String,
    /// Whether it is new, differs from before, or was left as it was.
    pub change: WorkloadChange,
    /// What may not be as was meant.
    pub warnings: Vec<String>,
}

/// A job that is made again and again. Times are by the leader's clock, in milliseconds since 1970.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ScheduleInfo {
    /// Its name, which its jobs have too.
    pub name: String,
    /// Its cron expression, if it has one.
    pub cron: Option<String>,
    /// The time zone of that.
    pub timezone: Option<String>,
    /// Or else the time between two slots.
    pub every_ms: Option<u64>,
    /// What a slot does while an earlier job has not finished.
    pub overlap: Overlap,
    /// Which missed slots get a job.
    pub catch_up: CatchUp,
    /// Whether it makes no jobs for now.
    pub paused: bool,
    /// What runs its jobs, as in [`JobInfo::runtime`](super::JobInfo::runtime).
    pub runtime: String,
    /// Their command, or their arguments.
    pub command: Vec<String>,
    /// Its next slot, unless it is paused.
    pub next_ms: Option<u64>,
    /// The last job that it made.
    pub last_job: Option<JobId>,
    /// That job's slot.
    pub last_slot_ms: Option<u64>,
    /// When one of its jobs last succeeded.
    pub last_success_ms: Option<u64>,
    /// The slots that made no job, since an earlier one had not finished.
    pub skipped: u64,
    /// Why the job of the slot that is due cannot be made. It is tried again each second.
    pub problem: Option<String>,
}
