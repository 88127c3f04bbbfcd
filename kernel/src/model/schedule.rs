//! A job that is made again and again, and the times of its slots.

use std::fmt;
use std::time::Duration;

use croner::Cron;
use croner::errors::CronError;
use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::tz::{TimeZone, TimeZoneDatabase};
use jiff::{Timestamp, ZonedDateTime};
use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use super::{JobKind, Order, Submission};
use crate::base::words::words;
use crate::base::{Error, ErrorCode, Name, clip};
use crate::limits;

/// A schedule as the operator declared it. It has the name of its jobs.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct ScheduleSpec {
    #[n(0)]
    pub kind: JobKind,
    #[n(1)]
    pub order: Order,
    #[n(2)]
    pub when: When,
    #[n(3)]
    pub overlap: Overlap,
    #[n(4)]
    pub catch_up: CatchUp,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(flat)]
pub enum When {
    #[n(0)]
    Cron {
        #[n(0)]
        expression: String,
        #[n(1)]
        timezone: String,
    },
    /// At each multiple of this since 1970.
    #[n(1)]
    Every(#[n(0)] Duration),
}

words! {
    /// What a slot does while the job of an earlier one has not finished.
    #[derive(Default, Encode, Decode)]
    #[cbor(flat)]
    Overlap {
        /// It makes no job.
        #[default]
        #[n(0)]
        Skip = "skip",
        /// It makes its job all the same.
        #[n(1)]
        Allow = "allow",
        /// It makes its job, and the earlier one is cancelled.
        #[n(2)]
        Replace = "replace",
    }
}

words! {
    /// Which slots get a job after they were missed, as when no controller led.
    #[derive(Default, Encode, Decode)]
    #[cbor(flat)]
    CatchUp {
        /// The latest.
        #[default]
        #[n(0)]
        Last = "last",
        /// Each of them, up to the latest 1,000.
        #[n(1)]
        All = "all",
        /// None.
        #[n(2)]
        None = "none",
    }
}

/// A [`When`] that has been read. Times are in milliseconds since 1970.
pub(crate) enum Calendar {
    Cron(Box<Cron>, TimeZone),
    Every(u64),
}

impl ScheduleSpec {
    pub fn name(&self) -> &Name {
        &self.kind.name
    }

    pub fn submission(&self) -> Submission {
        Submission { kind: self.kind.clone(), orders: vec![self.order.clone()] }
    }

    /// What is wrong with it beside its job, each with the key of the file that it concerns.
    pub fn problems(&self) -> Vec<(&'static str, String)> {
        let mut found = Vec::from_iter(self.when.calendar().err());
        found.extend(
            self.order
                .key
                .as_ref()
                .map(|_| ("key", "a schedule's jobs have no `key`: each slot makes one".into())),
        );
        found.extend(
            self.order.after().first().map(|_| ("after", "a schedule's jobs cannot wait for others".into())),
        );
        found
    }

    pub fn validate(&self) -> Result<(), Error> {
        Submission::validate_all(&[self.submission()])?;
        match self.problems().first() {
            Some((_, why)) => Err(ErrorCode::Invalid.with(format!("schedule `{}`: {why}", self.name()))),
            None => Ok(()),
        }
    }
}

impl When {
    /// The zones are those that this build carries, so no machine's own files matter.
    pub(crate) fn calendar(&self) -> Result<Calendar, (&'static str, String)> {
        let (expression, timezone) = match self {
            Self::Every(period) if (Duration::from_secs(1)..=limits::DURATION).contains(period) => {
                return Ok(Calendar::Every(period.as_millis() as u64));
            }
            Self::Every(_) => return Err(("every", "`every` takes times from 1s to 365d".into())),
            Self::Cron { expression, timezone } => (expression, timezone),
        };
        let zone =
            TimeZoneDatabase::bundled().get(timezone).ok().filter(|zone| !zone.is_unknown()).ok_or_else(
                || {
                    (
                        "timezone",
                        format!(
                            "`{}` is not a time zone: write one such as Europe/Paris, or UTC",
                            clip(timezone, 80)
                        ),
                    )
                },
            )?;
        let invalid = |why: &dyn fmt::Display| {
            (
                "cron",
                format!(
                    "`{}` is not a cron expression such as \"30 2 * * MON-FRI\": {}",
                    clip(expression, 80),
                    clip(&why.to_string(), 200)
                ),
            )
        };
        if expression.len() > limits::TEXT_BYTES {
            return Err(invalid(&"it is too long"));
        }
        let parser =
            CronParser::builder().year(Year::Disallowed).fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = parser.parse(expression).map_err(|error| match error {
            CronError::ComponentError(_) => {
                invalid(&"its fields are minute 0-59, hour 0-23, day 1-31, month 1-12 and weekday 0-7")
            }
            error => invalid(&error),
        })?;
        let calendar = Calendar::Cron(Box::new(cron), zone);
        calendar.next(0).map(|_| calendar).ok_or_else(|| invalid(&"that day never comes"))
    }
}

impl Calendar {
    /// The first slot after that time.
    pub fn next(&self, ms: u64) -> Option<u64> {
        match self {
            Self::Every(period) => (ms / period + 1).checked_mul(*period),
            Self::Cron(cron, zone) => millis(cron.find_next_occurrence(&second_of(ms, zone)?, false).ok()?),
        }
    }

    /// The last slot up to and including that time.
    pub fn latest(&self, ms: u64) -> Option<u64> {
        match self {
            Self::Every(period) => Some(ms - ms % period),
            Self::Cron(cron, zone) => {
                millis(cron.find_previous_occurrence(&second_of(ms, zone)?, true).ok()?)
            }
        }
    }
}

fn second_of(ms: u64, zone: &TimeZone) -> Option<ZonedDateTime> {
    Some(Timestamp::from_second((ms / 1000) as i64).ok()?.to_zoned_datetime(zone.clone()))
}

fn millis(time: ZonedDateTime) -> Option<u64> {
    time.timestamp().as_millisecond().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Forwards, and checks that the way back has the same.
    fn slots(expression: &str, from: &str, count: usize) -> Vec<String> {
        let calendar =
            When::Cron { expression: expression.into(), timezone: "Europe/Paris".into() }.calendar().unwrap();
        let from = from.parse::<Timestamp>().unwrap().as_millisecond() as u64;
        let all: Vec<_> =
            std::iter::successors(calendar.next(from), |slot| calendar.next(*slot)).take(count).collect();
        for pair in all.windows(2) {
            assert_eq!(
                [calendar.latest(pair[1] - 1), calendar.latest(pair[1] + 500)],
                [Some(pair[0]), Some(pair[1])]
            );
        }
        all.into_iter()
            .map(|slot| Timestamp::from_millisecond(slot as i64).unwrap().strftime("%d %H:%M").to_string())
            .collect()
    }

    #[test]
    fn a_fixed_time_has_one_slot_on_the_days_when_the_clocks_change() {
        assert_eq!(slots("30 2 * * *", "2027-03-27T00:00Z", 3), ["27 01:30", "28 01:00", "29 00:30"]);
        assert_eq!(slots("30 2 * * *", "2027-10-30T00:00Z", 3), ["30 00:30", "31 00:30", "01 01:30"]);
        assert_eq!(slots("30 2,14 * * *", "2027-10-31T00:00Z", 2), ["31 00:30", "31 13:30"]);
    }

    #[test]
    fn an_hourly_schedule_keeps_its_pace_through_them() {
        assert_eq!(slots("30 * * * *", "2027-03-28T00:00Z", 3), ["28 00:30", "28 01:30", "28 02:30"]);
        assert_eq!(slots("30 * * * *", "2027-10-31T00:00Z", 3), ["31 00:30", "31 01:30", "31 02:30"]);
    }

    #[test]
    fn a_day_that_never_comes_is_refused() {
        let never = When::Cron { expression: "0 0 30 2 *".into(), timezone: "UTC".into() };
        assert!(never.calendar().is_err_and(|(_, why)| why.contains("never comes")));
    }
}
