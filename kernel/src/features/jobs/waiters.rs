//! The leader's clocks for the queue: delays, callers who wait for a job, and pruning.

use std::collections::BTreeMap;
use std::time::Duration;

use super::rows::{JobCommand, JobStage};
use super::state::Jobs;
use crate::base::{Instant, Timers};
use crate::cluster::deposed;
use crate::io::Io;
use crate::limits;
use crate::model::{Caller, JobId};

/// How long a caller is kept waiting for a job. It is well within the deadline of a call.
const AWAIT: Duration = Duration::from_secs(10);

/// How often an entry may be made for pruning alone.
const PRUNE_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct JobWaiters {
    delays: Timers<JobId>,
    waiters: BTreeMap<JobId, Vec<Caller>>,
    patience: Timers<JobId>,
    prune_at: Instant,
}

impl JobWaiters {
    /// Only the wall clock can tell a new leader how much of a delay has passed. However wrong that is, no job waits
    /// for longer than its delay from now.
    pub fn new(io: &Io, jobs: &Jobs) -> Self {
        let mut waiters = Self::default();
        for id in jobs.delayed() {
            let JobStage::Delayed { since_ms, wait } = jobs[&id].stage else { continue };
            waiters.delays.set(
                id,
                io.now + wait.saturating_sub(Duration::from_millis(io.wall_ms.saturating_sub(since_ms))),
            );
        }
        waiters
    }

    pub fn park(&mut self, now: Instant, job: JobId, caller: Caller) {
        self.waiters.entry(job).or_default().push(caller);
        self.patience.set_by(job, now + AWAIT);
    }

    pub fn abandon(self, io: &mut Io) {
        for caller in self.waiters.into_values().flatten() {
            io.answer(caller, Err(deposed()));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.delays.next()
    }

    pub fn len(&self) -> usize {
        self.delays.keys().count() + self.waiters.len()
    }

    /// Returns those who waited for the job, if it has finished.
    pub fn on_job(&mut self, now: Instant, jobs: &Jobs, id: JobId) -> Vec<Caller> {
        let stage = jobs.get(&id).map(|row| &row.stage);
        match stage {
            Some(JobStage::Delayed { wait, .. }) => self.delays.set(id, now + *wait),
            _ => self.delays.cancel(&id),
        }
        if !matches!(stage, Some(JobStage::Finished { .. }) | None) {
            return Vec::new();
        }
        self.patience.cancel(&id);
        self.waiters.remove(&id).unwrap_or_default()
    }

    /// A job, and those who have waited long enough for it. They are told how it stands, and ask again.
    pub fn poll_impatient(&mut self, now: Instant) -> Option<(JobId, Vec<Caller>)> {
        let id = self.patience.pop(now)?;
        Some((id, self.waiters.remove(&id).unwrap_or_default()))
    }

    /// `busy` says that an entry is being made in any case.
    pub fn plan(&mut self, io: &Io, jobs: &Jobs, uptime: Duration, busy: bool) -> Vec<JobCommand> {
        let due = std::iter::from_fn(|| self.delays.pop(io.now)).take(limits::COMMANDS_PER_ENTRY);
        let mut commands: Vec<_> = due.map(JobCommand::Wake).collect();
        if (busy || !commands.is_empty() || io.now >= self.prune_at)
            && let count @ 1.. = jobs.prunable(uptime).len()
        {
            self.prune_at =
                io.now + if count < limits::COMMANDS_PER_ENTRY { PRUNE_EVERY } else { Duration::ZERO };
            commands.push(JobCommand::Prune);
        }
        commands
    }
}
