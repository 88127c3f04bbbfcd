//! A job with the times at which it is made, from code or from a file.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::{CatchUp, JobKind, Order, Overlap, ScheduleSpec, When};

use super::content::{Inputs, Uploads};
use super::images::Pins;
use super::job::file::job;
use super::workload::file::read_each;
use crate::Job;
use crate::files::reader::{Field, Reader, set};
use crate::files::shape::{self, Described, Shape};

pub(crate) const KEYS: [Described; 5] = [
    ("cron", Shape::Text, "Minute, hour, day, month and weekday, perhaps after a second"),
    ("timezone", Shape::Text, "That of `cron`, such as Europe/Paris; UTC by default"),
    ("every", Shape::Word, "The time between two jobs, in place of `cron`"),
    (
        "overlap",
        Shape::OneOf(&["skip", "allow", "replace"]),
        "What happens while an earlier job has not finished",
    ),
    ("catch_up", Shape::OneOf(&["last", "all", "none"]), "Which missed times get a job"),
];

/// A job that is made again and again, exactly once for each slot. Mistakes are reported when it is applied.
///
/// ```
/// # async fn example(plane: moorline::Plane) -> moorline::Result<()> {
/// use moorline::{Job, Schedule};
///
/// let nightly = Schedule::cron("backup", "30 2 * * *", Job::command(["backup.sh"])).timezone("Europe/Paris");
/// plane.schedule(nightly).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Schedule {
    job: Job,
    when: When,
    overlap: Overlap,
    catch_up: CatchUp,
}

impl Schedule {
    /// Has a slot whenever the expression matches: minute, hour, day, month and weekday, perhaps after a second. Its
    /// jobs get the schedule's name.
    pub fn cron<O>(name: &str, expression: &str, job: Job<O>) -> Self {
        Self::new(
            job.named(name),
            When::Cron { expression: expression.trim().into(), timezone: "UTC".into() },
        )
    }

    /// Has a slot at each multiple of the period since 1970. That is from a second to a year.
    pub fn every<O>(name: &str, period: Duration, job: Job<O>) -> Self {
        Self::new(job.named(name), When::Every(period))
    }

    fn new<O>(Job { workload, order, input, is_json, .. }: Job<O>, when: When) -> Self {
        Self {
            job: Job { workload, order, input, is_json, decode: Ok },
            when,
            overlap: Overlap::Skip,
            catch_up: CatchUp::Last,
        }
    }

    /// The zone of a cron expression, such as `Europe/Paris`; UTC by default.
    pub fn timezone(mut self, zone: &str) -> Self {
        match &mut self.when {
            When::Cron { timezone, .. } => *timezone = zone.trim().into(),
            When::Every(_) => {
                _ = self.job.workload.mistakes.note::<()>(Err(
                    ErrorCode::Invalid.with("a `timezone` goes with `cron`, not with `every`")
                ))
            }
        }
        self
    }

    /// What a slot does while an earlier job has not finished; it is skipped by default.
    pub fn overlap(self, overlap: Overlap) -> Self {
        Self { overlap, ..self }
    }

    /// Which slots get a job after they were missed; the last by default.
    pub fn catch_up(self, catch_up: CatchUp) -> Self {
        Self { catch_up, ..self }
    }

    /// The schedule's name.
    pub fn name(&self) -> &str {
        self.job.workload.name()
    }

    fn spec(&self, kind: JobKind, order: Order) -> ScheduleSpec {
        ScheduleSpec { kind, order, when: self.when.clone(), overlap: self.overlap, catch_up: self.catch_up }
    }

    pub(super) async fn prepare(
        &self,
        known: (&mut Inputs, &mut Pins<'_>),
        uploads: &mut Uploads,
    ) -> Result<ScheduleSpec, Error> {
        let (kind, order) = self.job.clone().prepare(known, uploads).await?;
        let spec = self.spec(kind, order);
        spec.validate().map(|()| spec)
    }
}

/// Reads a schedule file: TOML or JSON, with one schedule at the top level or several under `schedule`. Each has a
/// job's keys, with `cron` and `timezone` or with `every`. This blocks. The error lists every problem with its line.
pub fn read_schedules(path: impl AsRef<Path>) -> Result<Vec<Schedule>, Error> {
    let mut lines = BTreeMap::new();
    let contents = read_each(path.as_ref(), "schedule", |table, reader| {
        let schedule = schedule(table, reader)?;
        if let Some(first) = lines.insert(schedule.name().to_owned(), table.item.line) {
            reader.problem(
                table.item.line,
                format!("`{}` is also the name of the schedule on line {first}", schedule.name()),
            );
        }
        Some(schedule)
    })?;
    Ok(contents.items)
}

fn schedule(table: Field, reader: &mut Reader) -> Option<Schedule> {
    let fields = reader.table(table);
    let find = |key: &str| fields.iter().copied().find(|field| field.key == key);
    let job = job(table, &fields, &shape::names(&KEYS), reader);
    if find("name").is_none() && !fields.is_empty() {
        reader.problem(table.item.line, "the schedule needs a `name`");
    }
    let timezone = find("timezone").and_then(|field| reader.text(field)).unwrap_or("UTC").trim().into();
    let when = match (find("cron"), find("every"), find("timezone")) {
        (Some(cron), None, _) => {
            reader.text(cron).map(|text| When::Cron { expression: text.trim().into(), timezone })
        }
        (None, Some(every), None) => reader.duration(every).map(When::Every),
        (None, Some(_), Some(timezone)) => {
            reader.problem(timezone.item.line, "a `timezone` goes with `cron`, not with `every`");
            None
        }
        (_, every, _) => {
            reader.problem(
                every.unwrap_or(table).item.line,
                "the schedule needs exactly one of `cron` and `every`",
            );
            None
        }
    };
    let overlap = find("overlap").and_then(|field| reader.parsed(field));
    let catch_up = find("catch_up").and_then(|field| reader.parsed(field));
    let mut schedule = Schedule::new(job?, when?);
    set(&mut schedule.overlap, overlap);
    set(&mut schedule.catch_up, catch_up);
    let (kind, _) = JobKind::of(schedule.job.workload.spec.clone());
    for (key, why) in schedule.spec(kind, schedule.job.order.clone()).problems() {
        reader.problem(find(key).unwrap_or(table).item.line, why);
    }
    Some(schedule)
}
