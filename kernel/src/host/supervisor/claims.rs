//! Where a claim differs from an instance: it runs once, is timed, leaves a result, and its logs outlast the
//! leader's interest in it.

use super::Supervisor;
use super::instance::{State, Stored, Want};
use crate::base::Name;
use crate::format::TableId;
use crate::io::Io;
use crate::limits;
use crate::model::{AttemptPhase, Exit, Fence, JobResult, Outcome, Retry};
use crate::port::RuntimeCommand;

/// A claim that is over and forgotten, but for its logs.
pub(crate) struct Archived {
    pub name: Name,
    /// A process's logs outlast this start, and so does its record, by which they are deleted in their turn.
    recorded: bool,
}

impl Supervisor {
    /// A claim's run has ended.
    pub(super) fn collect(&mut self, io: &mut Io, fence: Fence, exit: Exit) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        instance.end_phase(io.now);
        let succeeded = exit.is_success();
        instance.state = State::Collecting { exit, since: io.now };
        self.command(io, RuntimeCommand::Collect { fence, succeeded });
    }

    pub(super) fn on_collected(&mut self, io: &mut Io, fence: Fence, result: Result<JobResult, String>) {
        let Some(instance) = self.instances.get_mut(&fence) else { return };
        let State::Collecting { exit, since } = &instance.state else { return };
        let exit = exit.clone();
        let since = *since;
        match result {
            Ok(mut result) => {
                if result.output.blob().is_some() {
                    instance.has_files = true;
                    result.add_phase(AttemptPhase::Upload, io.now - since);
                }
                self.end_claim(io, fence, exit, result);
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

    pub(super) fn end_claim(&mut self, io: &mut Io, fence: Fence, exit: Exit, mut result: JobResult) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        result.phases.splice(0..0, instance.stopwatch.take().into_iter().flat_map(|watch| watch.phases));
        instance.stored.result = Some(Box::new(result));
        self.end(io, fence, Outcome::Finished(exit));
    }

    /// Clears up after a claim that is over. Its secrets go at once, and its output once the leader has done with it.
    pub(super) fn tidy_claim(&mut self, io: &mut Io, fence: Fence) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        // Until its end is durable, a process's exit status is all that a restart would have to go by.
        let want = instance.stored.want;
        let recorded = instance.stored.process;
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
                io.journal.write::<_, Stored>(TableId::HostInstances, &(self.id, fence), None);
            }
            self.archive.insert(fence, Archived { name, recorded });
            self.trim_archive(io, limits::JOB_LOGS);
        }
    }

    pub(crate) fn trim_archive(&mut self, io: &mut Io, keep: usize) {
        while self.archive.len() > keep
            && let Some((fence, Archived { name, recorded })) = self.archive.pop_first()
        {
            let last_of = Some(name).filter(|name| self.is_last_of(name));
            self.command(io, RuntimeCommand::Forget { fence, last_of });
            if recorded {
                io.journal.write::<_, Stored>(TableId::HostInstances, &(self.id, fence), None);
            }
        }
    }

    /// Whether nothing of that name is left here, so that its cache can go.
    pub(super) fn is_last_of(&self, name: &Name) -> bool {
        self.archive.values().all(|other| other.name != *name)
            && self.instances.values().all(|other| other.stored.workload.as_ref() != Some(name))
    }
}
