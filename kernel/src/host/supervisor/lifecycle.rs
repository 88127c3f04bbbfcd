//! The life of one instance or claim: its package, secrets and volumes, its runs, and clearing up after it.
//!
//! A claim differs in that it runs once, is timed, and leaves a result.

use std::time::Duration;

use super::checks::Checks;
use super::config_files::{self, Rendered};
use super::instance::{Artifacts, Instance, Instances, Life, Pause, State, Stored, Then, Want};
use super::shared::Shared;
use crate::api::Departure;
use crate::base::{Instant, clip, units};
use crate::format::TableId;
use crate::io::Io;
use crate::limits;
use crate::model::{
    AttemptPhase, Exit, JobResult, Outcome, Refusal, RestartPolicy, Retry, RuntimeKind, SealedSecrets,
    VolumeAssignment,
};
use crate::port::{Launch, LeaseEnd, Purpose, RunId, RuntimeCommand, RuntimeEvent, Survivor};

/// A start that takes longer has failed.
const START_DEADLINE: Duration = Duration::from_secs(30);

/// How long past its grace a stop goes unanswered before it is repeated.
const STOP_SLACK: Duration = Duration::from_secs(2);

/// A run that lasts this long clears the count of failures.
const STABLE: Duration = Duration::from_secs(60);

/// One instance, taken out from among the others while something happens to it.
pub(super) struct Lifecycle<'a> {
    io: &'a mut Io,
    instance: &'a mut Instance,
    others: &'a Instances,
    host: &'a mut Shared,
    forgotten: bool,
}

impl<'a> Lifecycle<'a> {
    pub fn new(
        io: &'a mut Io,
        instance: &'a mut Instance,
        others: &'a Instances,
        host: &'a mut Shared,
    ) -> Self {
        Self { io, instance, others, host, forgotten: false }
    }

    /// Whether the host has done with it, so that it is not to be put back.
    pub fn is_forgotten(&self) -> bool {
        self.forgotten
    }

    /// Goes on from what the runtimes found of it as the node started.
    pub fn recover(&mut self, found: Option<(RunId, Survivor)>) {
        let now = self.io.now;
        let exclusive = self.instance.assignment().is_some_and(|assignment| assignment.lease.is_some());
        if let Some((run, _)) = &found {
            self.instance.stored.restarts = self.instance.stored.restarts.max(run.restarts);
        }
        match found {
            Some((_, Survivor::Running { lease, .. })) => {
                self.instance.state = State::Starting { since: now, survived: true };
                // Without a keeper's deadline, nobody knows how much of the lease is left.
                let spent = LeaseEnd { stop_at: now, kill_at: now };
                self.instance.lease = exclusive.then(|| lease.unwrap_or(spent));
                if self.reason_to_stop().is_none() {
                    self.start();
                }
            }
            _ if self.instance.assignment().is_none() => {}
            _ if exclusive => self.end(Outcome::LeaseExpired),
            Some((run, Survivor::Ended { exit, .. })) if run == self.instance.run() && exit != Exit::Lost => {
                self.ended_run(exit);
            }
            // It may be what ended the last start. Whether it gets another attempt is for the leader to say.
            _ if self.instance.stored.job => self.end(Outcome::Finished(Exit::Lost)),
            _ => {}
        }
        self.advance();
    }

    /// The leader wants less of it than it did.
    pub fn retract(&mut self, want: Want) {
        let instance = &mut *self.instance;
        if instance.stored.want >= want {
            return;
        }
        instance.stored.want = want;
        // Such a record is about to be deleted, in the same batch as the desired set.
        let doomed = want == Want::Forget
            && instance.stored.job
            && !instance.stored.process
            && instance.assignment().is_none();
        if !doomed {
            self.save();
        }
        self.advance();
    }

    pub fn on_run_event(&mut self, run: RunId, event: RuntimeEvent) {
        let now = self.io.now;
        let instance = &mut *self.instance;
        if instance.run() != run {
            return;
        }
        match (event, &mut instance.state, &instance.stored.life) {
            (RuntimeEvent::Started { ports, .. }, State::Starting { .. }, Life::Assigned(assignment)) => {
                match &assignment.attempt {
                    Some(attempt) => tracing::debug!(job = %attempt.job, fence = %run.fence, "started"),
                    None => {
                        tracing::info!(workload = %assignment.workload, fence = %run.fence, run.restarts, "started")
                    }
                }
                instance.state = State::Running {
                    since: instance.stored.began.map_or(now, |began| began.min(now)),
                    checks: Checks::new(now, &assignment.template),
                };
                instance.ports = ports;
            }
            (RuntimeEvent::Refused { why, .. }, State::Starting { .. }, _) => {
                self.end(Outcome::Refused(Refusal::CannotStart(clip(&why, limits::TEXT_BYTES))));
            }
            (RuntimeEvent::Paused { until, paused, .. }, State::Running { .. }, _)
                if instance.pause == Pause::Asked(until) =>
            {
                match paused {
                    true => instance.pause = Pause::Paused(until),
                    false => self.stop(Then::MakeWay),
                }
            }
            (RuntimeEvent::Checked { purpose, result, .. }, State::Running { checks, .. }, _)
                if instance.pause == Pause::None =>
            {
                checks.record(now, purpose, result);
            }
            (RuntimeEvent::Exited { exit, .. }, State::Stopping { then, .. }, _) => match then.clone() {
                // A job that finished within its grace is done, and giving it back would run it twice.
                Then::End(Outcome::Withdrawn)
                    if exit.is_success() && instance.may_finish_while_stopping() =>
                {
                    self.ended_run(exit)
                }
                Then::Fail(exit) => self.ended_run(exit),
                Then::End(outcome) => self.end(outcome),
                Then::Rest => instance.state = State::Idle { start_at: now },
                Then::MakeWay => {
                    instance.state = State::Idle { start_at: now };
                    instance.stored.restarts = instance.stored.restarts.saturating_add(1);
                    self.save();
                }
            },
            (
                RuntimeEvent::Exited { exit: Exit::Failed(why), .. },
                State::Starting { survived: false, .. },
                _,
            ) if instance.stored.job => {
                self.end(Outcome::Refused(Refusal::CannotStart(why)));
            }
            (RuntimeEvent::Exited { exit, .. }, State::Starting { .. } | State::Running { .. }, _) => {
                self.ended_run(exit);
            }
            _ => return,
        }
        self.advance();
    }

    /// The leader lets it run for its lease, counted from `sent`.
    pub fn on_lease(&mut self, sent: Instant) {
        let now = self.io.now;
        let Some(length) = self.instance.assignment().and_then(|assignment| assignment.lease) else { return };
        let lease = LeaseEnd {
            stop_at: sent + length - self.instance.stop_grace().min(length / 10),
            kill_at: sent + length,
        };
        // A lease that has lapsed stays lapsed, even if this host was paused and has not yet noticed.
        if lease.stop_at > now && self.instance.lease.is_none_or(|old| old.stop_at > now && old < lease) {
            self.instance.lease = Some(lease);
            if self.instance.is_idle() {
                self.advance();
            } else {
                self.command(RuntimeCommand::Renew { fence: self.instance.fence, lease });
            }
        }
    }

    pub fn on_supplied(&mut self, result: Result<(), String>) {
        let instance = &mut *self.instance;
        if instance.artifacts != Artifacts::Asked || !instance.is_idle() || instance.assignment().is_none() {
            return;
        }
        instance.end_phase(self.io.now);
        instance.artifacts = if result.is_ok() { Artifacts::There } else { Artifacts::Unasked };
        match result {
            Ok(()) => {
                for cached in instance.cached(&self.host.facts.arch) {
                    self.host.cache.on_whole(cached);
                }
            }
            Err(why) if instance.stored.job => {
                self.end(Outcome::Refused(Refusal::CannotStart(clip(&why, limits::TEXT_BYTES))))
            }
            Err(why) => self.ended_run(Exit::failed(&why)),
        }
        self.advance();
    }

    pub fn on_secrets(&mut self, grant: Result<SealedSecrets, String>) {
        if !self.instance.lacks_secrets() || !self.instance.is_idle() {
            return;
        }
        match grant {
            Ok(sealed) if sealed.open(&self.host.identity, self.instance.fence).is_some() => {
                self.instance.stored.secrets = Some(sealed);
                // Whatever has started can start again after a reboot, with no leader in reach. A claim cannot.
                if !self.instance.stored.job {
                    self.save();
                    self.instance.accepted = self.instance.written;
                }
            }
            Ok(_) => return,
            Err(why) => self.end(Outcome::Refused(Refusal::Withheld(clip(&why, limits::TEXT_BYTES)))),
        }
        self.host.secret_requests.on_answer(self.io.now);
        self.advance();
    }

    /// What runs is left alone.
    pub fn erase_secrets(&mut self, why: &str) {
        let stored = &mut self.instance.stored;
        if stored.withheld.is_none() {
            stored.withheld = Some(clip(why, limits::TEXT_BYTES));
            stored.secrets = None;
            self.save();
            self.advance();
        }
    }

    pub fn on_collected(&mut self, result: Result<JobResult, String>) {
        let State::Collecting { exit, since } = &self.instance.state else { return };
        let exit = exit.clone();
        let took = self.io.now - *since;
        match result {
            Ok(JobResult { retry: Retry::Elsewhere, .. }) => {
                self.end(Outcome::Refused(Refusal::CannotStart(exit.to_string())))
            }
            Ok(mut result) => {
                if result.output.blob().is_some() {
                    self.instance.has_files = true;
                    result.add_phase(AttemptPhase::Upload, took);
                }
                self.end_claim(exit, result);
            }
            // The failure is the host's, so another attempt may well succeed.
            Err(why) => self
                .end_claim(Exit::failed(&why), JobResult { retry: Retry::Passing, ..JobResult::default() }),
        }
        self.advance();
    }

    /// Does whatever is due, and sets its timer.
    pub fn advance(&mut self) {
        let fence = self.instance.fence;
        let now = self.io.now;
        self.host.changed = true;
        self.host.timers.cancel(&fence);
        if !self.io.journal.is_durable(self.instance.written) {
            self.host.blocked.insert(fence);
        }
        let instance = &*self.instance;
        let may_begin = |start_at| {
            instance.stored.want == Want::Run
                && self.host.departure.is_none()
                && start_at <= now
                && self.io.journal.is_durable(instance.accepted)
        };
        match (&instance.state, self.reason_to_stop()) {
            (State::Idle { .. }, _) if matches!(instance.stored.life, Life::Over(_)) => return self.tidy(),
            (State::Idle { .. }, Some(Then::End(outcome))) => {
                self.end(outcome);
                return self.advance();
            }
            (&State::Idle { start_at }, _) if instance.lacks_artifacts() => {
                if instance.artifacts == Artifacts::Unasked && may_begin(start_at) {
                    self.supply();
                }
            }
            (State::Idle { .. }, _) if instance.lacks_secrets() => {
                self.instance.begin_phase(now, AttemptPhase::Secret);
                self.host.secret_requests.add(now, fence);
            }
            (&State::Idle { start_at }, _) => {
                let leased =
                    instance.lease.is_some() || instance.assignment().is_some_and(|a| a.lease.is_none());
                if leased && may_begin(start_at) && self.has_its_volumes() {
                    self.start();
                }
            }
            (State::Starting { .. } | State::Running { .. }, Some(then)) => self.stop(then),
            (State::Starting { .. }, None) | (State::Collecting { .. }, _) => {}
            (State::Running { .. }, None) => {
                self.follow_snapshot();
                if self.instance.pause == Pause::None {
                    self.follow_config();
                    self.run_checks();
                }
            }
            (State::Stopping { again_at, is_leased, then }, _) => {
                if *again_at <= now
                    || (*is_leased && instance.lease.is_some_and(|lease| lease.stop_at <= now))
                {
                    self.stop(then.clone());
                }
            }
        }
        self.set_timer();
    }

    fn reason_to_stop(&self) -> Option<Then> {
        let Self { io, instance, host, .. } = self;
        let Some(assignment) = instance.assignment() else { return Some(Then::End(Outcome::Stopped)) };
        let departure = host.departure;
        // A stop waits for its record to be tried, not to be durable: it may be what frees the disk.
        if instance.stored.want != Want::Run && io.journal.was_tried(instance.written) {
            Some(Then::End(Outcome::Stopped))
        } else if instance.lease.is_some_and(|lease| lease.stop_at <= io.now) {
            Some(Then::End(Outcome::LeaseExpired))
        } else if departure == Some(Departure::StopAll)
            || !host.facts.runtimes.contains(&assignment.template.runtime)
            // What runs was confined when it started, whatever the host has since found that it can do.
            || assignment.template.barred_from(&host.facts).is_some_and(|why| instance.is_idle() || !why.is_inability())
        {
            Some(Then::End(Outcome::Withdrawn))
        } else if let Some(why) = instance.stored.withheld.as_ref().filter(|_| instance.is_idle()) {
            Some(Then::End(Outcome::Refused(Refusal::Withheld(why.clone()))))
        } else if instance.stored.job && instance.is_idle() && io.journal.is_failing() {
            // The leader gives such a claim to another host, so it must not start here when the disk recovers.
            Some(Then::End(Outcome::Refused(Refusal::Disk)))
        } else if departure.is_some()
            && matches!(assignment.template.runtime, RuntimeKind::Task(..) | RuntimeKind::Handler(..))
        {
            Some(if assignment.lease.is_some() || instance.stored.job {
                Then::End(Outcome::Withdrawn)
            } else {
                Then::Rest
            })
        } else {
            match &instance.state {
                State::Starting { since, .. } if *since + START_DEADLINE <= io.now => {
                    Some(Then::Fail(Exit::failed("it did not start within 30s")))
                }
                State::Running { since, .. }
                    if let Some(timeout) =
                        instance.timeout().filter(|timeout| *since + *timeout <= io.now) =>
                {
                    Some(Then::Fail(Exit::failed(&format!(
                        "it timed out after {}",
                        units::duration(timeout)
                    ))))
                }
                State::Running { checks, .. } => checks
                    .dead()
                    .map(|why| Then::Fail(Exit::failed(&format!("its liveness check failed: {why}")))),
                _ => None,
            }
        }
    }

    fn command(&mut self, command: RuntimeCommand) {
        self.host.command(self.io, command);
    }

    fn save(&mut self) {
        self.instance.save(self.io, self.host.id);
    }

    fn delete_record(&mut self) {
        self.io.journal.write::<_, Stored>(
            TableId::HostInstances,
            &(self.host.id, self.instance.fence),
            None,
        );
    }

    fn supply(&mut self) {
        let instance = &mut *self.instance;
        let assignment = instance.assignment().expect("it lacks artifacts").clone();
        instance.artifacts = Artifacts::Asked;
        instance.has_files = true;
        if assignment.blobs().next().is_some() {
            instance.begin_phase(self.io.now, AttemptPhase::Download);
        }
        if assignment.template.code_blobs().next().is_some() {
            for cached in instance.cached(&self.host.facts.arch) {
                self.host.cache.on_needed(cached);
            }
            self.host.trim_cache(self.io, self.others.values().map(|other| &**other).chain([&*instance]));
        }
        let sources = self.host.blob_sources(self.io, instance.fence);
        self.command(RuntimeCommand::Supply { assignment, sources });
    }

    /// Whether each of its volumes is here, and has no other writer.
    fn has_its_volumes(&self) -> bool {
        let Some(assignment) = self.instance.assignment() else { return true };
        let named = &assignment.template.volumes;
        let is_free = |volume: &&VolumeAssignment| {
            named.contains(&volume.name)
                && self.host.volumes.must_be_still().is_none_or(|(still, _)| *still != volume.name)
                && self.others.values().all(|other| !other.may_write(&volume.name))
        };
        named.is_empty() || self.host.volumes.writable().filter(is_free).count() == named.len()
    }

    fn start(&mut self) {
        let now = self.io.now;
        let survived = matches!(self.instance.state, State::Starting { .. });
        self.instance.state = State::Starting { since: now, survived };
        self.instance.pause = Pause::None;
        if self.instance.timeout().is_some() && self.instance.stored.began.is_none() {
            self.instance.stored.began = Some(now);
            self.save();
        }
        let instance = &mut *self.instance;
        instance.begin_phase(instance.stored.began.unwrap_or(now), AttemptPhase::Execute);
        instance.consumption = None;
        let launch = Launch { survived, ..self.launch() };
        let Launch { assignment, backends, .. } = &launch;
        let is_known = !survived && !assignment.template.process().files.is_empty();
        self.instance.rendered = is_known.then(|| {
            Box::new(Rendered { template: assignment.template.clone(), backends: backends.clone() })
        });
        self.command(RuntimeCommand::Start(launch));
    }

    fn launch(&self) -> Launch {
        let Self { io, instance, host, .. } = self;
        let assignment = instance.assignment().expect("only assigned instances run").clone();
        let template = &assignment.template;
        let sealed = instance.stored.secrets.as_ref();
        Launch {
            run: instance.run(),
            volumes: host.volumes.named_by(template),
            isolation: template.isolation_on(&host.facts),
            backends: config_files::backends(template, host.told.as_deref(), io.me).unwrap_or_default(),
            ports: instance.ports.clone(),
            lease: instance.lease,
            secrets: sealed
                .and_then(|sealed| sealed.open(&host.identity, instance.fence))
                .unwrap_or_default(),
            survived: false,
            assignment,
        }
    }

    /// What its config files should be made from, if that is known and they were not.
    fn due_config(&self) -> Option<Rendered> {
        let template = &self.instance.assignment()?.template;
        if template.process().files.is_empty() || self.instance.stored.withheld.is_some() {
            return None;
        }
        let backends = config_files::backends(template, self.host.told.as_deref(), self.io.me)?;
        Some(Rendered { template: template.clone(), backends })
            .filter(|due| self.instance.rendered.as_deref() != Some(due))
    }

    fn follow_config(&mut self) {
        if matches!(self.instance.state, State::Running { since, .. } if since + config_files::SETTLE <= self.io.now)
            && let Some(due) = self.due_config()
        {
            self.instance.rendered = Some(Box::new(due));
            self.command(RuntimeCommand::Reconfigure(self.launch()));
        }
    }

    fn stop(&mut self, then: Then) {
        let now = self.io.now;
        let instance = &mut *self.instance;
        let left = instance.lease.map_or(Duration::MAX, |lease| lease.kill_at - now);
        let is_leased = !instance.is_stopping()
            && instance.assignment().is_some_and(|assignment| assignment.template.shards.is_some())
            && instance.lease.is_some_and(|lease| lease.stop_at > now);
        let grace = if instance.is_stopping() {
            Duration::ZERO
        } else if is_leased {
            instance.stop_grace()
        } else {
            instance.stop_grace().min(left)
        };
        instance.state = State::Stopping { again_at: now + grace + STOP_SLACK, is_leased, then };
        if matches!(self.instance.pause, Pause::Paused(_)) {
            // A stop ends the pause, so the capture has to end first.
            self.host.volumes.spoil_capture(self.io);
        }
        self.command(RuntimeCommand::Stop { run: self.instance.run(), grace });
    }

    /// Pauses the run while one of its volumes has to hold still, and lets it go on afterwards.
    fn follow_snapshot(&mut self) {
        let still = self.host.volumes.must_be_still().filter(|(volume, _)| self.instance.may_write(volume));
        let run = self.instance.run();
        match (still.map(|(_, until)| until), self.instance.pause) {
            (Some(until), Pause::Asked(asked) | Pause::Paused(asked)) if asked == until => {}
            (Some(until), _) => {
                self.instance.pause = Pause::Asked(until);
                self.command(RuntimeCommand::Pause { run, until });
            }
            (None, Pause::None) => {}
            (None, _) => {
                self.instance.pause = Pause::None;
                if let State::Running { checks, .. } = &mut self.instance.state {
                    checks.forget_outstanding(self.io.now);
                }
                self.command(RuntimeCommand::Resume { run });
            }
        }
    }

    fn run_checks(&mut self) {
        for purpose in [Purpose::Readiness, Purpose::Liveness] {
            let State::Running { since, checks } = &mut self.instance.state else { return };
            if *since + STABLE <= self.io.now {
                self.instance.failures = 0;
            }
            if let Some(check) = checks.poll(self.io.now, purpose) {
                self.command(RuntimeCommand::Check { run: self.instance.run(), purpose, check });
            }
        }
        // A check that went unanswered may have been the last straw.
        if let Some(then) = self.reason_to_stop() {
            self.stop(then);
        }
    }

    /// One run has ended without being asked to. The restart policy decides what follows.
    fn ended_run(&mut self, exit: Exit) {
        let now = self.io.now;
        let instance = &mut *self.instance;
        let fence = instance.fence;
        let Some(assignment) = instance.assignment() else { return self.end(Outcome::Stopped) };
        if instance.stored.job {
            instance.end_phase(now);
            let succeeded = exit.is_success();
            instance.state = State::Collecting { exit, since: now };
            return self.command(RuntimeCommand::Collect { fence, succeeded });
        }
        tracing::info!(workload = %assignment.workload, %fence, %exit, "ended");
        let restart = assignment.template.restart;
        let again = match restart.policy {
            _ if exit == Exit::LeaseExpired => return self.end(Outcome::LeaseExpired),
            RestartPolicy::Always => true,
            RestartPolicy::OnFailure => !exit.is_success(),
            RestartPolicy::Never => false,
        };
        instance.last_exit = Some(exit.clone());
        if !again {
            return self.end(Outcome::Finished(exit));
        }
        let pause = restart.backoff.saturating_mul(1 << instance.failures.min(31)).min(restart.max_backoff);
        instance.state = State::Idle { start_at: now + pause };
        instance.failures = instance.failures.saturating_add(1);
        instance.stored.restarts = instance.stored.restarts.saturating_add(1);
        self.save();
        self.host.restarts += 1;
    }

    fn end_claim(&mut self, exit: Exit, mut result: JobResult) {
        result.phases.splice(0..0, self.instance.stopwatch.take().into_iter().flat_map(|watch| watch.phases));
        self.instance.stored.result = Some(Box::new(result));
        self.end(Outcome::Finished(exit));
    }

    fn end(&mut self, outcome: Outcome) {
        let instance = &mut *self.instance;
        let fence = instance.fence;
        if let Some(assignment) = instance.assignment() {
            match &assignment.attempt {
                Some(attempt) => tracing::debug!(job = %attempt.job, %fence, %outcome, "over"),
                None => tracing::info!(workload = %assignment.workload, %fence, %outcome, "over"),
            }
            self.host.usage.remove(assignment.reservation());
        }
        instance.stored.life = Life::Over(outcome);
        instance.stored.secrets = None;
        instance.lease = None;
        instance.state = State::Idle { start_at: Instant::default() };
        instance.stopwatch = None;
        self.save();
        self.host.blocked.insert(fence);
        self.host.wake_writers(self.io, self.others.values().map(|other| &**other));
        if self.host.cache.has_doomed() {
            self.host.trim_cache(self.io, self.others.values().map(|other| &**other));
        }
    }

    /// Clears up after an instance that is over, once a crash could no longer revive it.
    fn tidy(&mut self) {
        let fence = self.instance.fence;
        if self.instance.stored.job {
            return self.tidy_claim();
        } else if !self.io.journal.is_durable(self.instance.written) {
            return;
        }
        if std::mem::take(&mut self.instance.has_files) {
            self.command(RuntimeCommand::Clear { fence });
        }
        if self.instance.stored.want != Want::Forget {
            return self.command(RuntimeCommand::Release { fence });
        }
        self.forgotten = true;
        let last_of = self
            .instance
            .stored
            .workload
            .take()
            .filter(|name| self.host.archive.is_last_of(self.others, name));
        self.command(RuntimeCommand::Forget { fence, last_of });
        self.delete_record();
    }

    /// Clears up after a claim that is over. Its secrets go at once, and its output once the leader has done with it.
    fn tidy_claim(&mut self) {
        let fence = self.instance.fence;
        let want = self.instance.stored.want;
        let recorded = self.instance.stored.process;
        // Until its end is durable, a process's exit status is all that a restart would have to go by.
        if recorded && !self.io.journal.is_durable(self.instance.written) {
            return;
        }
        if !std::mem::replace(&mut self.instance.released, true) {
            self.command(RuntimeCommand::Release { fence });
        }
        if want != Want::Run && std::mem::take(&mut self.instance.has_files) {
            self.command(RuntimeCommand::Clear { fence });
        }
        if want == Want::Forget {
            self.forgotten = true;
            if !recorded {
                self.delete_record();
            }
            let name = self.instance.stored.workload.take().expect("a claim has a name");
            self.host.archive.add(fence, name, recorded);
            self.host.archive.trim(self.io, self.host.id, self.others, limits::JOB_LOGS);
        }
    }

    fn set_timer(&mut self) {
        let instance = &*self.instance;
        let lease = instance.lease.map(|lease| lease.stop_at);
        let deadlines = match &instance.state {
            State::Idle { start_at } => [lease, Some(*start_at).filter(|at| *at > self.io.now), None],
            State::Starting { since, .. } => [lease, Some(*since + START_DEADLINE), None],
            State::Running { since, checks } => {
                let stable =
                    (instance.failures > 0 && instance.pause == Pause::None).then(|| *since + STABLE);
                [
                    lease,
                    checks.deadline().filter(|_| instance.pause == Pause::None),
                    instance.timeout().map(|timeout| *since + timeout).or(stable),
                ]
            }
            State::Stopping { again_at, is_leased, .. } => {
                [Some(*again_at), lease.filter(|_| *is_leased), None]
            }
            State::Collecting { .. } => [None; 3],
        };
        let settled = match instance.state {
            State::Running { since, .. } => Some(since + config_files::SETTLE),
            _ => None,
        };
        let reconfigure = settled.filter(|at| *at > self.io.now && self.due_config().is_some());
        if let Some(at) = deadlines.into_iter().flatten().chain(reconfigure).min() {
            self.host.timers.set(instance.fence, at);
        }
    }
}
