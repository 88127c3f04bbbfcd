//! Where a claim differs from an instance: it runs once, is timed, leaves a result, and its logs outlast the
//! leader's interest in it.

use std::time::Duration;

use tracing::Span;

use super::Host;
use super::instance::{Instance, State, Stored, Want};
use crate::base::{Instant, Name};
use crate::io::Io;
use crate::journal::Space;
use crate::limits;
use crate::model::{AttemptPhase, Exit, Fence, JobResult, Outcome, Retry, RuntimeKind};
use crate::port::RuntimeCommand;

#[derive(Default)]
pub(super) struct Stopwatch {
    running: Option<(AttemptPhase, Instant, Span)>,
    phases: Vec<(AttemptPhase, Duration)>,
}

/// A claim that is over and forgotten, but for its logs.
pub(super) struct Archived {
    pub name: Name,
    /// A process's logs outlast this start, and so does its record, by which they are deleted in their turn.
    recorded: bool,
}

impl Instance {
    /// Only a claim is timed.
    pub fn begin_lap(&mut self, now: Instant, lap: AttemptPhase) {
        let job = self.assignment().and_then(|assignment| Some(assignment.attempt.as_ref()?.job));
        if let Some(job) = job.filter(|_| {
            self.stopwatch
                .as_ref()
                .and_then(|watch| watch.running.as_ref())
                .is_none_or(|running| running.0 != lap)
        }) {
            self.end_lap(now);
            self.stopwatch.get_or_insert_default().running = Some((lap.clone(), now, lap.span(job)));
        }
    }

    pub fn end_lap(&mut self, now: Instant) {
        if let Some(Stopwatch { running, phases }) = self.stopwatch.as_deref_mut() {
            phases.extend(running.take().map(|(lap, since, _)| (lap, now - since)));
        }
    }

    /// A process that is asked to stop may end well without having done its work. Inside the node's own process, the
    /// runtime can tell the two apart.
    pub fn may_finish_while_stopping(&self) -> bool {
        self.stored.job
            && self.assignment().is_some_and(|assignment| {
                matches!(assignment.template.runtime, RuntimeKind::Handler(_) | RuntimeKind::Task(_))
            })
    }

    /// Whether it has ended with a result that the leader has yet to record.
    pub fn has_undelivered_result(&self) -> bool {
        self.stored.want == Want::Run && self.stored.harvest.is_some()
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.assignment()?.attempt.as_ref()?.timeout
    }
}

impl Host {
    /// A claim's run has ended.
    pub(super) fn collect(&mut self, io: &mut Io, fence: Fence, exit: Exit) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        instance.end_lap(io.now);
        let succeeded = exit.is_success();
        instance.state = State::Collecting { exit, since: io.now };
        self.command(io, RuntimeCommand::Collect { fence, succeeded });
    }

    pub(super) fn on_collected(&mut self, io: &mut Io, fence: Fence, result: Result<JobResult, String>) {
        let Some(instance) = self.instances.get_mut(&fence) else { return };
        let State::Collecting { exit, since } = &instance.state else { return };
        let (exit, since) = (exit.clone(), *since);
        match result {
            Ok(mut harvest) => {
                if harvest.output.blob().is_some() {
                    instance.has_files = true;
                    harvest.add_phase(AttemptPhase::Upload, io.now - since);
                }
                self.end_claim(io, fence, exit, harvest);
            }
            Err(why) => self.end_claim(
                io,
                fence,
                Exit::failed(&why),
                JobResult { retry: Retry::Passing, ..JobResult::default() },
            ),
        }
        self.advance(io, fence);
    }

    pub(super) fn end_claim(&mut self, io: &mut Io, fence: Fence, exit: Exit, mut harvest: JobResult) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        harvest.phases.splice(0..0, instance.stopwatch.take().into_iter().flat_map(|watch| watch.phases));
        instance.stored.harvest = Some(Box::new(harvest));
        self.end(io, fence, Outcome::Finished(exit));
    }

    /// Clears up after a claim that is over. Its secrets go at once, and its output once the leader has done with it.
    pub(super) fn tidy_claim(&mut self, io: &mut Io, fence: Fence) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        // Until its end is durable, a process's exit status is all that a restart would have to go by.
        let (want, recorded) = (instance.stored.want, instance.stored.process);
        if recorded && !io.journal.is_durable(instance.written) {
            return;
        }
        let clear = want != Want::Run && std::mem::take(&mut instance.has_files);
        if !std::mem::replace(&mut instance.released, true) {
            self.command(io, RuntimeCommand::Release { fence });
        }
        if clear {
            self.command(io, RuntimeCommand::Clear { fence });
        }
        if want == Want::Forget {
            let name = self
                .instances
                .remove(&fence)
                .and_then(|instance| instance.stored.workload)
                .expect("a claim has a name");
            if !recorded {
                io.journal.write::<_, Stored>(Space::HostInstances, &(self.id, fence), None);
            }
            self.archive.insert(fence, Archived { name, recorded });
            self.trim_archive(io, limits::JOB_LOGS);
        }
    }

    pub(super) fn trim_archive(&mut self, io: &mut Io, keep: usize) {
        while self.archive.len() > keep
            && let Some((fence, Archived { name, recorded })) = self.archive.pop_first()
        {
            let last_of = Some(name).filter(|name| self.is_last_of(name));
            self.command(io, RuntimeCommand::Forget { fence, last_of });
            if recorded {
                io.journal.write::<_, Stored>(Space::HostInstances, &(self.id, fence), None);
            }
        }
    }

    /// Whether nothing of that name is left here, so that its cache can go.
    pub(super) fn is_last_of(&self, name: &Name) -> bool {
        self.archive.values().all(|other| other.name != *name)
            && self.instances.values().all(|other| other.stored.workload.as_ref() != Some(name))
    }
}
