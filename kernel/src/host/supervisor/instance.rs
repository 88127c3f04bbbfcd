//! What a host knows about one instance, or one claim.

use std::collections::BTreeMap;
use std::time::Duration;

use minicbor::{Decode, Encode};
use tracing::Span;

use super::checks::Checks;
use super::config_files::Rendered;
use crate::base::{Instant, Name, NodeId};
use crate::format::TableId;
use crate::io::{Io, Ticket};
use crate::model::{
    Assignment, AttemptPhase, Consumption, Exit, Fence, JobResult, Outcome, Ports, RuntimeKind, SealedSecrets,
};
use crate::port::{Cached, LeaseEnd, RunId};
use crate::wire::{Activity, Observed};

pub(crate) type Instances = BTreeMap<Fence, Box<Instance>>;

pub(crate) struct Instance {
    pub fence: Fence,
    pub stored: Stored,
    pub state: State,
    /// Never stored: no lease resumes from disk.
    pub lease: Option<LeaseEnd>,
    pub failures: u32,
    pub last_exit: Option<Exit>,
    pub ports: Ports,
    /// The write that must be durable before it starts, so that a crash cannot orphan it.
    pub accepted: Ticket,
    /// The write that must be durable before its end is reported, so that a crash cannot revive it.
    pub written: Ticket,
    pub artifacts: Artifacts,
    /// It may have an input, an output or a download to clear away.
    pub has_files: bool,
    pub released: bool,
    pub pause: Pause,
    pub stopwatch: Option<Box<Stopwatch>>,
    /// Absent for a run that was adopted.
    pub rendered: Option<Box<Rendered>>,
    pub consumption: Option<Consumption>,
    /// What its job last said, as JSON.
    pub progress: Option<Box<str>>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub(crate) struct Stored {
    /// Absent for a survivor that the host has no record of.
    #[n(0)]
    pub workload: Option<Name>,
    #[n(1)]
    pub life: Life,
    #[n(2)]
    pub want: Want,
    #[n(3)]
    pub restarts: u32,
    /// Kept for as long as it is assigned.
    #[n(4)]
    pub secrets: Option<SealedSecrets>,
    /// It is a claim.
    #[n(5)]
    pub job: bool,
    #[n(6)]
    pub process: bool,
    #[n(7)]
    pub result: Option<Box<JobResult>>,
    /// When a claim with a timeout was started. Only a run that has survived reads it, so it is of this boot's clock.
    #[n(8)]
    pub began: Option<Instant>,
    /// Why it may no longer have its secrets, and so must not start again.
    #[n(9)]
    pub withheld: Option<String>,
}

impl Stored {
    pub const ORPHAN: Self = Self {
        workload: None,
        life: Life::Orphaned,
        want: Want::Keep,
        restarts: 0,
        secrets: None,
        job: false,
        process: false,
        result: None,
        began: None,
        withheld: None,
    };
}

#[derive(Clone, Debug, Encode, Decode)]
#[cbor(flat)]
pub(crate) enum Life {
    /// Holds room.
    #[n(0)]
    Assigned(#[n(0)] Assignment),
    /// Found running with no assignment.
    #[n(1)]
    Orphaned,
    #[n(2)]
    Over(#[n(0)] Outcome),
}

/// What the leader wants. It only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(flat)]
pub(crate) enum Want {
    #[n(0)]
    Run,
    /// Stopped, with its logs.
    #[n(1)]
    Keep,
    #[n(2)]
    Forget,
}

pub(crate) enum State {
    /// Nothing runs. It may start from `start_at` on.
    Idle {
        start_at: Instant,
    },
    /// It has `survived` if it was found running, so that only its adoption is under way.
    Starting {
        since: Instant,
        survived: bool,
    },
    Running {
        since: Instant,
        checks: Checks,
    },
    /// A claim's run has ended, and the runtime has been asked for what it left.
    Collecting {
        exit: Exit,
        since: Instant,
    },
    /// The stop is repeated at `again_at`.
    Stopping {
        again_at: Instant,
        /// Its grace counts on renewals of its lease.
        is_leased: bool,
        then: Then,
    },
}

#[derive(Default)]
pub(crate) struct Stopwatch {
    running: Option<(AttemptPhase, Instant, Span)>,
    pub phases: Vec<(AttemptPhase, Duration)>,
}

/// How far its package and its input are from being on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Artifacts {
    Unasked,
    Asked,
    There,
}

/// How far its run is from holding still for a snapshot that has to be taken by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pause {
    None,
    Asked(Instant),
    Paused(Instant),
}

/// What follows a stop.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Then {
    /// The run counts as having ended this way, and the restart policy decides.
    Fail(Exit),
    End(Outcome),
    /// The node is restarting, and starts it again afterwards.
    Rest,
    /// It could not be paused for a snapshot, and starts again once that is taken.
    MakeWay,
}

impl Instance {
    pub fn new(assignment: Assignment, refused: Option<Outcome>) -> Self {
        let fence = assignment.fence;
        let workload = Some(assignment.workload.clone());
        let job = assignment.attempt.is_some();
        let process = assignment.template.runtime == RuntimeKind::Process;
        let life = refused.map_or(Life::Assigned(assignment), Life::Over);
        Self {
            has_files: false,
            ..Self::from_stored(
                fence,
                Stored { workload, life, want: Want::Run, job, process, ..Stored::ORPHAN },
            )
        }
    }

    pub fn from_stored(fence: Fence, stored: Stored) -> Self {
        Self {
            fence,
            artifacts: Artifacts::Unasked,
            has_files: stored.job,
            released: false,
            pause: Pause::None,
            stopwatch: None,
            rendered: None,
            consumption: None,
            progress: None,
            stored,
            state: State::Idle { start_at: Instant::default() },
            lease: None,
            failures: 0,
            last_exit: None,
            ports: Ports::new(),
            accepted: Ticket::default(),
            written: Ticket::default(),
        }
    }

    pub fn run(&self) -> RunId {
        RunId { fence: self.fence, restarts: self.stored.restarts }
    }

    pub fn assignment(&self) -> Option<&Assignment> {
        if let Life::Assigned(assignment) = &self.stored.life { Some(assignment) } else { None }
    }

    /// What it needs in the cache of a host with this architecture.
    pub fn cached<'a>(&'a self, arch: &'a str) -> impl Iterator<Item = Cached> {
        self.assignment().into_iter().flat_map(|assignment| assignment.template.cached(arch))
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle { .. })
    }

    pub fn stop_grace(&self) -> Duration {
        self.assignment().map_or(Duration::ZERO, |assignment| assignment.template.stop_grace)
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.state, State::Stopping { .. } | State::Collecting { .. })
    }

    pub fn save(&mut self, io: &mut Io, host: NodeId) {
        self.written = io.journal.write(TableId::HostInstances, &(host, self.fence), Some(&self.stored));
    }

    /// Nothing, once the leader has stopped wanting it and it is over.
    pub fn observe(&self, io: &Io) -> Option<Observed> {
        let activity = match (&self.state, &self.stored.life) {
            (State::Starting { .. }, _) => Activity::Starting,
            (State::Running { checks, .. }, _) => {
                checks.unready().map_or(Activity::Ready, |why| Activity::Unready(why.to_owned()))
            }
            (State::Stopping { .. } | State::Collecting { .. }, _) => Activity::Stopping,
            (State::Idle { .. }, Life::Over(_)) if self.stored.want != Want::Run => return None,
            // No crash revives a claim, so its result need not wait for the disk.
            (State::Idle { .. }, Life::Over(outcome))
                if self.stored.job || io.journal.is_durable(self.written) =>
            {
                Activity::Over(outcome.clone())
            }
            (State::Idle { .. }, Life::Over(Outcome::Refused(_))) => Activity::Accepted,
            // Its end may never be durable, and the leader must not wait for a stop that has happened.
            (State::Idle { .. }, Life::Over(_)) if io.journal.is_stalled() => Activity::Accepted,
            (State::Idle { .. }, Life::Over(_)) => Activity::Stopping,
            (State::Idle { .. }, _) if self.last_exit.is_some() => Activity::Backoff,
            (State::Idle { .. }, _) => Activity::Accepted,
        };
        Some(Observed {
            activity,
            restarts: self.stored.restarts,
            failures: self.failures,
            last_exit: self.last_exit.clone(),
            ports: self.ports.clone(),
            result: self.stored.result.clone(),
            progress: self.progress.as_deref().map(Into::into),
        })
    }
    /// A process finds even a small input in a file.
    pub fn lacks_artifacts(&self) -> bool {
        let needs = |one: &Assignment| {
            one.blobs().next().is_some()
                || (one.attempt.is_some() && one.template.runtime == RuntimeKind::Process)
        };
        self.artifacts != Artifacts::There && self.assignment().is_some_and(needs)
    }

    pub fn lacks_secrets(&self) -> bool {
        let names_some = self.assignment().is_some_and(|assignment| !assignment.template.secrets.is_empty());
        names_some
            && self.stored.secrets.is_none()
            && self.stored.withheld.is_none()
            && self.stored.want == Want::Run
    }

    /// Nothing is known of what an orphan writes to.
    pub(crate) fn may_write(&self, volume: &Name) -> bool {
        !matches!(self.state, State::Idle { .. })
            && match &self.stored.life {
                Life::Assigned(assignment) => assignment.template.volumes.contains(volume),
                Life::Orphaned => true,
                Life::Over(_) => false,
            }
    }

    /// Only a claim is timed.
    pub fn begin_phase(&mut self, now: Instant, phase: AttemptPhase) {
        let job = self.assignment().and_then(|assignment| Some(assignment.attempt.as_ref()?.job));
        if let Some(job) = job.filter(|_| {
            self.stopwatch
                .as_ref()
                .and_then(|watch| watch.running.as_ref())
                .is_none_or(|running| running.0 != phase)
        }) {
            self.end_phase(now);
            self.stopwatch.get_or_insert_default().running = Some((phase.clone(), now, phase.span(job)));
        }
    }

    pub fn end_phase(&mut self, now: Instant) {
        if let Some(Stopwatch { running, phases }) = self.stopwatch.as_deref_mut() {
            phases.extend(running.take().map(|(phase, since, _)| (phase, now - since)));
        }
    }

    /// A process that is asked to stop may end well without having done its work. Inside the node's own process, the
    /// runtime can tell the two apart.
    pub fn may_finish_while_stopping(&self) -> bool {
        self.stored.job
            && self.assignment().is_some_and(|assignment| {
                matches!(assignment.template.runtime, RuntimeKind::Handler(..) | RuntimeKind::Task(..))
            })
    }

    /// Whether it has ended with a result that the leader has yet to record.
    pub fn has_undelivered_result(&self) -> bool {
        self.stored.want == Want::Run && self.stored.result.is_some()
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.assignment()?.attempt.as_ref()?.timeout
    }
}
