//! The operator's calls about schedules.

use std::time::Duration;

use moorline_kernel::api::{Request, ScheduleRequest};
use moorline_kernel::base::Name;
use moorline_kernel::model::{ScheduleSpec, Submission, When};

use crate::scenario::{Action, Batch};

/// The call that the action stands for, if it is one of these.
pub(crate) fn request(action: &Action) -> Option<Request> {
    Some(Request::Schedule(match action {
        Action::Schedule { name, every_s, ms, overlap, catch_up } => {
            let batch = Batch { name: name.clone(), ms: *ms, ..Batch::default() };
            let Submission { kind, mut orders } =
                batch.submission().unwrap_or_else(|error| panic!("{error}"));
            let when = When::Every(Duration::from_secs((*every_s).into()));
            let spec =
                ScheduleSpec { kind, order: orders.remove(0), when, overlap: *overlap, catch_up: *catch_up };
            ScheduleRequest::Apply { specs: vec![spec], app_version: None }
        }
        Action::PauseSchedule { name, paused } => {
            ScheduleRequest::SetPaused { name: Name::lossy(name), paused: *paused }
        }
        Action::RunSchedule { name } => ScheduleRequest::Run(Name::lossy(name)),
        Action::RemoveSchedule { name } => ScheduleRequest::Remove(Name::lossy(name)),
        _ => return None,
    }))
}
