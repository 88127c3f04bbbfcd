//! Schedules as `docs/jobs.md` describes them: one job for a slot, and no slot passed over without a reason.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::{CatchUp, JobId, Overlap};
use moorline_kernel::base::Name;
use moorline_kernel::ledger::ScheduleCommand;
use moorline_kernel::model::{AppVersion, ScheduleSpec, When};

use crate::base::coverage::Sign;
use crate::base::findings::Findings;
use crate::features::jobs::queue::Queue;
use crate::model::Model;
use crate::ports::scene::Scene;

#[derive(Default)]
pub(crate) struct Schedules(BTreeMap<Name, Schedule>);

struct Schedule {
    spec: ScheduleSpec,
    version: Option<AppVersion>,
    paused: bool,
    /// The times that have been dealt with, each from and to.
    spans: Vec<(u64, u64)>,
    /// Its last slot, unless its times have been changed or paused since.
    last_slot: Option<u64>,
    /// Those that the next slot may overlap.
    jobs: Vec<JobId>,
    /// When a slot was last proposed, in the simulator's own time.
    fired_at: Duration,
}

impl Schedules {
    pub fn names(&self) -> Vec<Name> {
        self.0.keys().cloned().collect()
    }

    pub fn check_command(
        &mut self,
        scene: &Scene,
        model: &mut Model,
        queue: &mut Queue,
        findings: &mut Findings,
        command: ScheduleCommand,
    ) {
        let now_ms = model.sequence.time_ms();
        match command {
            ScheduleCommand::Apply { specs, app_version } => {
                for spec in specs {
                    self.apply(spec, app_version.as_ref(), now_ms);
                }
            }
            ScheduleCommand::SetPaused { name, paused } => {
                if let Some(schedule) = self.0.get_mut(&name).filter(|schedule| schedule.paused != paused) {
                    schedule.paused = paused;
                    schedule.begin_again(now_ms);
                }
            }
            ScheduleCommand::Remove(name) => drop(self.0.remove(&name)),
            ScheduleCommand::Run(name) => {
                if let Some(schedule) = self.0.get_mut(&name) {
                    schedule.make_job(scene, model, queue, findings);
                }
            }
            ScheduleCommand::Fire { name, since_ms, slot_ms } => {
                if let Some(schedule) = self.0.get_mut(&name) {
                    schedule.fire(scene, model, queue, findings, (since_ms, slot_ms));
                }
            }
        }
    }

    fn apply(&mut self, spec: ScheduleSpec, version: Option<&AppVersion>, now_ms: u64) {
        let new = || Schedule {
            spec: spec.clone(),
            version: None,
            paused: false,
            spans: vec![(now_ms, now_ms)],
            last_slot: None,
            jobs: Vec::new(),
            fired_at: Duration::ZERO,
        };
        let schedule = self.0.entry(spec.name().clone()).or_insert_with(new);
        if schedule.version.as_ref().zip(version).is_some_and(|(theirs, own)| theirs.outranks(own).is_some())
        {
            return;
        } else if schedule.spec.when != spec.when {
            schedule.begin_again(now_ms);
        }
        schedule.version = version.cloned().or(schedule.version.take());
        schedule.spec = spec;
    }

    /// A schedule that should have had a slot since then, and has not. A clock that was set back may rightly hold it up.
    pub fn silent(&self, scene: &Scene, queue: &Queue, since: Duration) -> Option<&Name> {
        let is_silent = |schedule: &Schedule| {
            !schedule.paused && schedule.fired_at < since && schedule.unfinished(queue).is_empty()
        };
        self.0
            .iter()
            .find(|(_, schedule)| is_silent(schedule) && clocks_are_true(scene))
            .map(|(name, _)| name)
    }
}

fn clocks_are_true(scene: &Scene) -> bool {
    scene.machines.iter().all(|machine| !machine.clock().has_jumped())
}

impl Schedule {
    fn begin_again(&mut self, now_ms: u64) {
        self.spans.push((now_ms, now_ms));
        self.last_slot = None;
    }

    fn unfinished(&self, queue: &Queue) -> Vec<JobId> {
        self.jobs
            .iter()
            .copied()
            .filter(|id| queue.jobs().get(id).is_some_and(|job| !job.state.is_finished()))
            .collect()
    }

    fn skips(&self, queue: &Queue) -> bool {
        self.spec.overlap == Overlap::Skip && !self.unfinished(queue).is_empty()
    }

    fn make_job(
        &mut self,
        scene: &Scene,
        model: &mut Model,
        queue: &mut Queue,
        findings: &mut Findings,
    ) -> bool {
        let earlier = self.unfinished(queue);
        let Some(made) = queue.submit(scene, model, findings, vec![self.spec.submission()], None) else {
            return false;
        };
        match self.spec.overlap {
            Overlap::Allow => self.jobs.clear(),
            Overlap::Replace => {
                for earlier in earlier {
                    findings.hit(Sign::SlotReplaced);
                    queue.cancel(scene, model, findings, earlier);
                }
            }
            _ => {}
        }
        self.jobs.push(made);
        true
    }

    fn fire(
        &mut self,
        scene: &Scene,
        model: &mut Model,
        queue: &mut Queue,
        findings: &mut Findings,
        (since_ms, slot_ms): (u64, u64),
    ) {
        self.fired_at = scene.now;
        if self.paused || self.spans.iter().any(|(first, last)| (*first..=*last).contains(&slot_ms)) {
            return;
        }
        self.check_slot(scene, findings, slot_ms);
        if self.skips(queue) {
            findings.hit(Sign::SlotSkipped);
        } else if !self.make_job(scene, model, queue, findings) {
            return;
        }
        self.spans.push((since_ms, slot_ms));
        self.last_slot = Some(slot_ms);
    }

    fn check_slot(&self, scene: &Scene, findings: &mut Findings, slot_ms: u64) {
        let When::Every(period) = self.spec.when else { return };
        let period = period.as_millis() as u64;
        let now_ms = scene.machines[0].clock().read(scene.now).wall_ms;
        let gap = self.last_slot.map_or(period, |last| slot_ms.saturating_sub(last));
        let why = if !slot_ms.is_multiple_of(period) {
            "is none of its slots"
        } else if !clocks_are_true(scene) {
            return findings.hit(Sign::SlotAfterAJump);
        } else if slot_ms > now_ms {
            "has not come"
        } else if gap > period && self.spec.catch_up == CatchUp::All {
            "follows one that got no job"
        } else if gap > period {
            return findings.hit(Sign::SlotMissed);
        } else if slot_ms + period < now_ms && self.spec.catch_up == CatchUp::All {
            return findings.hit(Sign::SlotMadeUp);
        } else {
            return;
        };
        findings.violate(
            "one-job-for-a-slot",
            None,
            format!("the time {slot_ms} of `{}` {why}", self.spec.name()),
        );
    }
}
