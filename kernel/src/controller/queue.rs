//! The leader's side of the queue: calls about jobs, callers who wait for one, delays, and pruning.

use std::collections::BTreeMap;
use std::time::Duration;

use super::leader::Leader;
use super::proposals;
use super::requests::Handling::{self, Answer, Propose};
use crate::api::{JobRequest, Reply};
use crate::base::{Error, ErrorCode, Instant, Timers};
use crate::io::Io;
use crate::ledger::{Caller, Command, JobCommand, JobStage, Ledger};
use crate::limits;
use crate::model::{JobId, Submission};

/// How long a caller is kept waiting for a job. It is well within the deadline of a call.
const AWAIT: Duration = Duration::from_secs(10);
/// How often an entry may be made for pruning alone.
const PRUNE_EVERY: Duration = Duration::from_secs(1);
/// Jobs in one answer.
const PAGE: usize = 1_000;

#[derive(Default)]
pub(super) struct Desk {
    delays: Timers<JobId>,
    waiters: BTreeMap<JobId, Vec<Caller>>,
    patience: Timers<JobId>,
    prune_at: Instant,
}

impl Desk {
    /// Only the wall clock can tell a new leader how much of a delay has passed. However wrong that is, no job waits
    /// for longer than its delay from now.
    pub fn new(io: &Io, ledger: &Ledger) -> Self {
        let mut desk = Self::default();
        for id in ledger.delayed_jobs() {
            let JobStage::Delayed { since_ms, wait } = ledger.jobs[&id].stage else { continue };
            desk.delays.set(
                id,
                io.now + wait.saturating_sub(Duration::from_millis(io.wall_ms.saturating_sub(since_ms))),
            );
        }
        desk
    }

    pub fn park(&mut self, now: Instant, job: JobId, caller: Caller) {
        self.waiters.entry(job).or_default().push(caller);
        self.patience.set_by(job, now + AWAIT);
    }

    pub fn abandon(self, io: &mut Io) {
        self.waiters.into_values().flatten().for_each(|caller| io.answer(caller, Err(proposals::deposed())));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.delays.next()
    }

    pub fn len(&self) -> usize {
        self.delays.keys().count() + self.waiters.len()
    }
}

impl Leader {
    pub fn job_call(&self, ledger: &Ledger, request: JobRequest) -> Result<Handling, Error> {
        let command = match request {
            JobRequest::Submit(batch) => {
                Submission::validate_all(&batch).map(|()| JobCommand::Submit(batch))?
            }
            JobRequest::Cancel(id) => JobCommand::Cancel(id),
            JobRequest::SetLimits { capacity, keep, keep_for } => {
                if capacity.into_iter().chain(keep).any(|count| !(1..=limits::JOBS_MOST).contains(&count)) {
                    return Err(ErrorCode::Invalid
                        .with(format!("a limit on jobs is from 1 to {}", limits::JOBS_MOST)));
                } else if keep_for
                    .is_some_and(|time| !(Duration::from_secs(1)..=limits::DURATION).contains(&time))
                {
                    return Err(ErrorCode::Invalid.with("finished jobs are kept for 1s to 365d"));
                }
                JobCommand::SetLimits { capacity, keep, keep_for }
            }
            // No later leader can change what has finished.
            JobRequest::Show(id) | JobRequest::Await(id) if ledger.job(id)?.end().is_some() => {
                return self.job_reply(ledger, id).map(Handling::Final);
            }
            JobRequest::Await(id) if self.term > 0 => return Ok(Handling::Await(id)),
            JobRequest::Show(id) | JobRequest::Await(id) => return self.job_reply(ledger, id).map(Answer),
            JobRequest::List { state, before, limit } => {
                return Ok(Answer(Reply::Jobs(self.jobs(ledger, state, before, limit.min(PAGE)))));
            }
            JobRequest::Logs { job, fence, offset } => {
                let turn = ledger
                    .job(job)?
                    .past
                    .iter()
                    .flat_map(|past| &past.turns)
                    .find(|turn| turn.fence == fence);
                let missing = || ErrorCode::NotFound.with(format!("job {job} has no claim {fence}"));
                return self.ask_host(ledger, turn.ok_or_else(missing)?.node, fence, offset);
            }
            JobRequest::Queue => return Ok(Answer(Reply::Queue(ledger.queue_info()))),
        };
        Ok(Propose(Command::Job(command)))
    }

    pub fn on_job(&mut self, io: &mut Io, ledger: &Ledger, id: JobId) {
        match ledger.jobs.get(&id).map(|row| &row.stage) {
            Some(JobStage::Delayed { wait, .. }) => return self.desk.delays.set(id, io.now + *wait),
            Some(JobStage::Finished { .. }) | None => {
                self.desk.patience.cancel(&id);
                for caller in self.desk.waiters.remove(&id).unwrap_or_default() {
                    io.answer(caller, self.job_reply(ledger, id));
                }
            }
            Some(JobStage::Ready | JobStage::Claimed(_)) => {}
        }
        self.desk.delays.cancel(&id);
    }

    /// Tells those who have waited long enough how their job stands. They ask again.
    pub fn flush_waiters(&mut self, io: &Io, ledger: &Ledger) {
        while let Some(id) = self.desk.patience.pop(io.now) {
            self.looks.set(0);
            let reply = self.job_reply(ledger, id);
            self.desk
                .waiters
                .remove(&id)
                .into_iter()
                .flatten()
                .for_each(|caller| self.quorum.answer(caller, reply.clone()));
        }
    }

    pub fn plan_queue(&mut self, io: &Io, ledger: &Ledger, commands: &mut Vec<Command>) {
        let due = std::iter::from_fn(|| self.desk.delays.pop(io.now)).take(limits::COMMANDS_PER_ENTRY);
        commands.extend(due.map(|id| Command::Job(JobCommand::Wake(id))));
        if (!commands.is_empty() || io.now >= self.desk.prune_at)
            && let count @ 1.. = ledger.prunable(io.wall_ms)
        {
            self.desk.prune_at =
                io.now + if count < limits::COMMANDS_PER_ENTRY { PRUNE_EVERY } else { Duration::ZERO };
            commands.push(Command::Job(JobCommand::Prune));
        }
    }
}
