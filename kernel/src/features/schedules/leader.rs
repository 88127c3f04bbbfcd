//! Proposes each slot when the leader's wall clock reaches it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::state::{ScheduleCommand, ScheduleRow, Schedules};
use crate::base::{Instant, Name};
use crate::features::jobs::Jobs;
use crate::io::Io;
use crate::limits;
use crate::model::{Calendar, CatchUp, Overlap};

/// A slot that is no later than this was not missed. That leaves time for an election.
const ON_TIME_MS: u64 = limits::LEADERLESS.as_millis() as u64;
/// The pause after the queue has refused a job.
const RETRY_MS: u64 = 1000;
/// How often a late slot looks whether the job before it has finished.
const QUEUE_MS: u64 = 100;

#[derive(Default)]
pub(crate) struct SlotClock {
    /// When to look at each schedule, by the wall clock.
    looks: BTreeMap<Name, u64>,
    queue: BTreeSet<(u64, Name)>,
    /// What the wall clock said at the last plan.
    wall_ms: u64,
    wake_at: Option<Instant>,
}

impl SlotClock {
    pub fn new(schedules: &Schedules) -> Self {
        let mut clock = Self::default();
        clock.look_at_all(schedules);
        clock
    }

    fn look_at_all(&mut self, schedules: &Schedules) {
        for name in schedules.keys() {
            self.set(name, Some(0));
        }
    }

    fn set(&mut self, name: &Name, at: Option<u64>) {
        if let Some(old) = self.looks.remove(name) {
            self.queue.remove(&(old, name.clone()));
        }
        if let Some(at) = at {
            self.looks.insert(name.clone(), at);
            self.queue.insert((at, name.clone()));
        }
    }

    pub fn on_schedule(&mut self, io: &Io, schedules: &Schedules, name: &Name) {
        self.set(
            name,
            schedules.get(name).map(|row| if row.problem.is_some() { io.wall_ms + RETRY_MS } else { 0 }),
        );
    }

    pub fn plan(&mut self, io: &Io, schedules: &Schedules, jobs: &Jobs) -> Vec<ScheduleCommand> {
        let now = io.wall_ms;
        if std::mem::replace(&mut self.wall_ms, now) > now {
            self.look_at_all(schedules);
        }
        let due = self.queue.iter().take_while(|(at, _)| *at <= now).take(limits::COMMANDS_PER_ENTRY);
        let mut commands = Vec::new();
        for name in due.map(|(_, name)| name.clone()).collect::<Vec<_>>() {
            let row = &schedules[&name];
            let again = match next_slot(row, now) {
                None => None,
                Some((_, slot_ms)) if slot_ms > now => Some(slot_ms),
                Some((_, slot_ms)) if waits_its_turn(row, jobs, slot_ms, now) => Some(now + QUEUE_MS),
                Some((since_ms, slot_ms)) => {
                    commands.push(ScheduleCommand::Fire { name: name.clone(), since_ms, slot_ms });
                    Some(now + RETRY_MS)
                }
            };
            self.set(&name, again);
        }
        self.wake_at =
            self.queue.first().map(|(at, _)| io.now + Duration::from_millis(at.saturating_sub(now)));
        commands
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.wake_at
    }
}

/// Missed slots do not overlap by their own doing, so they take turns rather than skip or replace each other. Nor is one
/// skipped for a job from before the outage, which may have ended long ago with nobody to tell.
fn waits_its_turn(row: &ScheduleRow, jobs: &Jobs, slot_ms: u64, now: u64) -> bool {
    row.unfinished(jobs).map(|id| &jobs[&id]).any(|job| match row.spec.overlap {
        Overlap::Allow => false,
        Overlap::Replace => job.submitted_ms >= slot_ms,
        Overlap::Skip => job.submitted_ms >= slot_ms || slot_ms + ON_TIME_MS < now,
    })
}

/// The slot to deal with next, which may have passed, and since when it is the only one.
pub(super) fn next_slot(row: &ScheduleRow, now: u64) -> Option<(u64, u64)> {
    let calendar = row.spec.when.calendar().ok().filter(|_| !row.paused)?;
    let on_time = now.saturating_sub(ON_TIME_MS);
    let mut since = row.covered.end_before(now).unwrap_or(on_time);
    let mut slot = calendar.next(since)?;
    if slot < on_time {
        let first = match row.spec.catch_up {
            CatchUp::Last => calendar.latest(now)?,
            CatchUp::All => oldest_made_up(&calendar, slot, now)?,
            CatchUp::None => {
                calendar.latest(now).filter(|latest| *latest >= on_time).or_else(|| calendar.next(now))?
            }
        };
        if first > slot {
            since = first;
            slot = first;
        }
    }
    while let Some(end) = row.covered.end_around(slot) {
        since = end;
        slot = calendar.next(end)?;
    }
    Some((since, slot))
}

fn oldest_made_up(calendar: &Calendar, oldest_missed: u64, now: u64) -> Option<u64> {
    let backwards = std::iter::successors(calendar.latest(now), |slot| calendar.latest(slot.checked_sub(1)?));
    backwards.take_while(|slot| *slot >= oldest_missed).take(limits::MISSED_SLOTS).last()
}
