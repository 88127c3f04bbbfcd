//! What a host knows about one instance, or one claim.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::checks::Checks;
use super::claims::Stopwatch;
use super::supplies::Supplies;
use crate::base::{Instant, Name, NodeId};
use crate::io::Io;
use crate::journal::{Space, Ticket};
use crate::model::{Assignment, Exit, Fence, JobResult, Outcome, Ports, RuntimeKind, SealedSecrets};
use crate::port::{LeaseEnd, RunId};
use crate::wire::{Activity, Observed};

pub(super) struct Instance {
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
    pub supplies: Supplies,
    /// It may have an input, an output or a download to clear away.
    pub has_files: bool,
    pub released: bool,
    pub stopwatch: Option<Box<Stopwatch>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Stored {
    /// Absent for a survivor that the host has no record of.
    pub workload: Option<Name>,
    pub life: Life,
    pub want: Want,
    pub restarts: u32,
    /// Kept for as long as it is assigned.
    pub secrets: Option<SealedSecrets>,
    /// It is a claim.
    pub job: bool,
    pub process: bool,
    pub harvest: Option<Box<JobResult>>,
    /// When a claim with a timeout was started. Only a run that has survived reads it, so it is of this boot's clock.
    pub began: Option<Instant>,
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
        harvest: None,
        began: None,
    };
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Life {
    /// Holds room.
    Assigned(Assignment),
    /// Found running with no assignment.
    Orphaned,
    Over(Outcome),
}

/// What the leader wants. It only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Want {
    Run,
    /// Stopped, with its logs.
    Keep,
    Forget,
}

pub(super) enum State {
    /// Nothing runs. It may start from `start_at` on.
    Idle {
        start_at: Instant,
    },
    Starting {
        since: Instant,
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
        then: Then,
    },
}

/// What follows a stop.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Then {
    /// The run counts as having ended this way, and the restart policy decides.
    Fail(Exit),
    End(Outcome),
    /// The node is restarting, and starts it again afterwards.
    Rest,
}

impl Instance {
    pub fn new(assignment: Assignment, refused: Option<Outcome>) -> Self {
        let (fence, workload) = (assignment.fence, Some(assignment.workload.clone()));
        let (job, process) =
            (assignment.attempt.is_some(), assignment.template.runtime == RuntimeKind::Process);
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
            supplies: Supplies::Unasked,
            has_files: stored.job,
            released: false,
            stopwatch: None,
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

    pub fn stop_grace(&self) -> Duration {
        self.assignment().map_or(Duration::ZERO, |assignment| assignment.template.stop_grace)
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.state, State::Stopping { .. } | State::Collecting { .. })
    }

    pub fn save(&mut self, io: &mut Io, host: NodeId) {
        self.written = io.journal.write(Space::HostInstances, &(host, self.fence), Some(&self.stored));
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
            harvest: self.stored.harvest.clone(),
        })
    }
}
