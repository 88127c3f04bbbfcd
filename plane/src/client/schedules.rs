use moorline_kernel::api::{AppliedSchedule, Request, ScheduleInfo, ScheduleRequest as Ask};
use moorline_kernel::base::{Error, ErrorCode};

use super::content::{Inputs, Uploads};
use super::images::Pins;
use super::schedule::Schedule;
use super::{JobHandle, Plane, ask};

impl Plane {
    /// Creates or updates a schedule. One that equals the last one applied changes nothing, and stays paused if it is, so
    /// an application can apply its schedules at every start. Fails with `limit` if there are 20,000 already.
    pub async fn schedule(&self, schedule: Schedule) -> Result<AppliedSchedule, Error> {
        self.schedule_all([schedule]).await?.pop().ok_or_else(empty)
    }

    /// Applies several schedules, all or none. It never removes one.
    pub async fn schedule_all(
        &self,
        schedules: impl IntoIterator<Item = Schedule>,
    ) -> Result<Vec<AppliedSchedule>, Error> {
        let schedules = Vec::from_iter(schedules);
        let (mut inputs, mut uploads) = (Inputs::default(), Uploads::new());
        let mut specs = Vec::new();
        let mut pins = Pins::new(self);
        for schedule in &schedules {
            specs.push(schedule.prepare((&mut inputs, &mut pins), &mut uploads).await?);
        }
        self.replicate_blobs(&uploads).await?;
        let request = Ask::Apply { specs, app_version: self.app_version() };
        let applied = ask!(self, Request::Schedule(request), AppliedSchedules)?;
        for one in &applied {
            self.pass_on(&one.schedule, &one.warnings);
        }
        Ok(applied)
    }

    /// Every schedule, by name.
    pub async fn schedules(&self) -> Result<Vec<ScheduleInfo>, Error> {
        ask!(self, Request::Schedule(Ask::List { only: None }), Schedules)
    }

    /// One schedule.
    pub async fn schedule_info(&self, name: &str) -> Result<ScheduleInfo, Error> {
        let found = ask!(self, Request::Schedule(Ask::List { only: Some(name.parse()?) }), Schedules)?.pop();
        found.ok_or_else(|| ErrorCode::NotFound.with(format!("there is no schedule `{name}`")))
    }

    /// Has a schedule make no jobs until it is resumed. Those that it has made go on.
    pub async fn pause_schedule(&self, name: &str) -> Result<(), Error> {
        self.order(Request::Schedule(Ask::SetPaused { name: name.parse()?, paused: true })).await
    }

    /// Has it go on with its next slot. Those that passed while it was paused get no job.
    pub async fn resume_schedule(&self, name: &str) -> Result<(), Error> {
        self.order(Request::Schedule(Ask::SetPaused { name: name.parse()?, paused: false })).await
    }

    /// Makes one of its jobs now, beside its slots. Fails with `queue-full` as [`submit`](Self::submit) does.
    pub async fn run_schedule(&self, name: &str) -> Result<JobHandle, Error> {
        let id = ask!(self, Request::Schedule(Ask::Run(name.parse()?)), Submitted)?.pop();
        Ok(self.job(id.ok_or_else(empty)?))
    }

    /// Removes a schedule. The jobs that it has made go on.
    pub async fn remove_schedule(&self, name: &str) -> Result<(), Error> {
        self.order(Request::Schedule(Ask::Remove(name.parse()?))).await
    }
}

fn empty() -> Error {
    ErrorCode::Incompatible.with("the node's answer was empty")
}
