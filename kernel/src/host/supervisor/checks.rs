//! When to run an instance's readiness and liveness checks, and what their results add up to.

use std::time::Duration;

use crate::base::{Instant, clip};
use crate::limits;
use crate::model::{Check, Template};
use crate::port::Purpose;

/// How soon a readiness check is first repeated. The gap then grows to the check's interval.
const EAGER: Duration = Duration::from_millis(20);
/// How long past a check's timeout the runtime may take to answer.
const SLACK: Duration = Duration::from_secs(1);

pub(crate) struct Checks {
    readiness: Option<Box<Schedule>>,
    liveness: Option<Box<Schedule>>,
}

struct Schedule {
    check: Check,
    started: Instant,
    /// When the next is due or, while one is out, when it counts as failed.
    at: Instant,
    out: bool,
    passed_once: bool,
    failures: u32,
    last_error: String,
}

impl Checks {
    pub fn new(now: Instant, template: &Template) -> Self {
        let schedule = |check: &Check, at| {
            Box::new(Schedule {
                check: check.clone(),
                started: now,
                at,
                out: false,
                passed_once: false,
                failures: 0,
                last_error: "no answer yet".into(),
            })
        };
        Self {
            readiness: template.readiness.as_ref().map(|check| schedule(check, now)),
            liveness: template.liveness.as_ref().map(|check| schedule(check, now + check.interval)),
        }
    }

    /// The last error, while the readiness check has yet to pass or has failed often enough.
    pub fn unready(&self) -> Option<&str> {
        let failing = self.readiness.as_ref().filter(|s| !s.passed_once || s.failures >= s.check.failures);
        failing.map(|s| s.last_error.as_str())
    }

    /// The last error, once the liveness check has failed often enough.
    pub fn dead(&self) -> Option<&str> {
        self.liveness.as_ref().filter(|s| s.failures >= s.check.failures).map(|s| s.last_error.as_str())
    }

    fn schedule(&mut self, purpose: Purpose) -> Option<&mut Schedule> {
        match purpose {
            Purpose::Readiness => self.readiness.as_deref_mut(),
            Purpose::Liveness => self.liveness.as_deref_mut(),
        }
    }

    /// The check to run now, if one is due.
    pub fn poll(&mut self, now: Instant, purpose: Purpose) -> Option<Check> {
        let schedule = self.schedule(purpose).filter(|schedule| schedule.at <= now)?;
        if schedule.out {
            self.record(now, purpose, Err("no answer".into()));
            return None;
        }
        schedule.out = true;
        schedule.at = now + schedule.check.timeout + SLACK;
        Some(schedule.check.clone())
    }

    pub fn record(&mut self, now: Instant, purpose: Purpose, result: Result<(), String>) {
        let Some(schedule) = self.schedule(purpose).filter(|schedule| schedule.out) else { return };
        let age = now - schedule.started;
        match result {
            Ok(()) => {
                schedule.passed_once = true;
                schedule.failures = 0;
            }
            Err(error) => {
                let counts = schedule.passed_once || age >= schedule.check.start_grace;
                schedule.failures = schedule.failures.saturating_add(counts.into());
                schedule.last_error = clip(&error, limits::TEXT_BYTES);
            }
        }
        let eager = purpose == Purpose::Readiness && !schedule.passed_once;
        let interval = schedule.check.interval;
        schedule.out = false;
        schedule.at = now + if eager { (age / 4).max(EAGER).min(interval) } else { interval };
    }

    /// The instance was paused, so a check that was out says nothing about it.
    pub fn forget_outstanding(&mut self, now: Instant) {
        for schedule in self.readiness.iter_mut().chain(&mut self.liveness).filter(|schedule| schedule.out) {
            schedule.out = false;
            schedule.at = now + schedule.check.timeout;
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.readiness.iter().chain(&self.liveness).map(|schedule| schedule.at).min()
    }
}
