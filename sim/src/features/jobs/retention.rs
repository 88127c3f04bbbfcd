//! Which finished jobs are kept, as `docs/jobs.md` describes it.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use moorline_kernel::limits;
use moorline_kernel::model::{JobId, Payload};

use crate::base::coverage::Sign;
use crate::base::findings::Findings;

/// The part of `keep_for` by which a job may be kept longer.
const MARKS: u32 = 64;

/// How much of a time really passes, at the least, while the fastest clock that the generator sets counts it.
const SLOWEST: f64 = 0.96;

pub(crate) struct Retention {
    /// Oldest first.
    kept: VecDeque<Finished>,
    ever: u64,
    uptime: Duration,
    /// So many jobs had finished by that uptime.
    marks: Vec<(u64, Duration)>,
    keep: u32,
    keep_for: Duration,
}

struct Finished {
    id: JobId,
    serial: u64,
    keyed: bool,
    /// In the simulator's own time, which no clock can falsify.
    at: Duration,
    /// The room that its output takes among the blobs.
    share: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            kept: VecDeque::new(),
            ever: 0,
            uptime: Duration::ZERO,
            marks: Vec::new(),
            keep: limits::JOBS_KEPT,
            keep_for: limits::JOBS_KEPT_FOR,
        }
    }
}

impl Retention {
    pub fn count(&self) -> usize {
        self.kept.len()
    }

    pub fn set_limits(&mut self, keep: Option<u32>, keep_for: Option<Duration>) {
        self.keep = keep.unwrap_or(self.keep);
        self.keep_for = keep_for.unwrap_or(self.keep_for);
    }

    pub fn add(&mut self, now: Duration, id: JobId, keyed: bool, output: Option<&Payload>) {
        self.ever += 1;
        let share = output
            .and_then(Payload::blob)
            .map_or(0, |blob| blob.size.max(limits::ALL_BLOB_BYTES / limits::BLOBS as u64));
        self.kept.push_back(Finished { id, serial: self.ever, keyed, at: now, share });
    }

    pub fn tick(&mut self, passed: Duration, finished: u64) {
        self.uptime += passed;
        if self
            .marks
            .last()
            .is_none_or(|(count, at)| *count < finished && *at + self.keep_for / MARKS <= self.uptime)
        {
            self.marks.push((finished, self.uptime));
        }
        while self.marks.get(1).is_some_and(|(_, at)| *at + self.keep_for <= self.uptime) {
            self.marks.remove(0);
        }
    }

    /// How many there are with a key, or without, and the room that their outputs take. Those that are `needed` are kept on top
    /// of the count.
    fn load(&self, keyed: bool, needed: &BTreeSet<JobId>) -> (usize, u64) {
        let some = self.kept.iter().filter(|job| job.keyed == keyed);
        (some.clone().filter(|job| !needed.contains(&job.id)).count(), some.map(|job| job.share).sum())
    }

    pub fn refuses_keys(&self, needed: &BTreeSet<JobId>) -> bool {
        let (count, outputs) = self.load(true, needed);
        count >= self.keep as usize || outputs > limits::ALL_BLOB_BYTES / 4
    }

    pub fn keeps_too_many(&self, needed: &BTreeSet<JobId>) -> bool {
        self.load(false, needed).0 > self.keep as usize
    }

    /// Returns the jobs that are gone. Those whose results are `needed` stay.
    pub fn prune(&mut self, findings: &mut Findings, needed: &BTreeSet<JobId>) -> Vec<JobId> {
        let old = self.marks.iter().filter(|(_, at)| *at + self.keep_for <= self.uptime);
        let expired = old.map(|(count, _)| *count).max().unwrap_or(0);
        let mut gone = Vec::new();
        while gone.len() < limits::COMMANDS_PER_ENTRY {
            let (count, outputs) = self.load(false, needed);
            let many = count > self.keep as usize || outputs > limits::ALL_BLOB_BYTES / 2;
            let keyed = self
                .kept
                .iter()
                .position(|job| !needed.contains(&job.id) && job.keyed && job.serial <= expired);
            let plain = || {
                self.kept.iter().position(|job| {
                    !needed.contains(&job.id) && !job.keyed && (many || job.serial <= expired)
                })
            };
            let Some(job) = keyed.or_else(plain).and_then(|position| self.kept.remove(position)) else {
                break;
            };
            let age = findings.now() - job.at;
            if job.keyed && age < self.keep_for.mul_f64(SLOWEST) {
                findings.violate(
                    "keys-are-kept",
                    None,
                    format!("job {} and its key were pruned after {age:?}", job.id),
                );
            }
            findings.hit(if job.keyed { Sign::KeyOutlived } else { Sign::JobPruned });
            gone.push(job.id);
        }
        gone
    }
}
