//! Starting, restarting and stopping instances. None of it needs a controller.

mod checks;
mod claims;
mod instance;
mod intake;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::checks::Checks;
use self::claims::Archived;
use self::instance::{Artifacts, Instance, Life, State, Stored, Then, Want};
use crate::api::Departure;
use crate::base::{Digest, Error, Identity, Instant, Name, NodeId, Timers, units};
use crate::features::packages::PackageCache;
use crate::features::secrets::SecretRequests;
use crate::features::volumes::HostVolumes;
use crate::format::TableId;
use crate::host::{AdmissionHook, HostConfig};
use crate::io::{Io, read_rows};
use crate::model::{
    Assignment, AttemptPhase, Exit, Facts, Fence, Outcome, Ports, Refusal, RestartPolicy, RuntimeKind,
    Templates, Usage,
};
use crate::port::{
    Effect, Launch, LeaseEnd, Purpose, Records, RunId, RuntimeCommand, RuntimeEvent, Survivor,
};
use crate::wire::Observed;

/// A start that takes longer has failed.
const START_DEADLINE: Duration = Duration::from_secs(30);

/// How long past its grace a stop goes unanswered before it is repeated.
const STOP_SLACK: Duration = Duration::from_secs(2);

/// A run that lasts this long clears the count of failures.
const STABLE: Duration = Duration::from_secs(60);

pub(crate) struct Supervisor {
    id: NodeId,
    identity: Identity,
    facts: Facts,
    admit: Option<AdmissionHook>,
    /// The controllers to fetch blobs from, until the node knows a membership.
    named: Vec<NodeId>,
    instances: BTreeMap<Fence, Box<Instance>>,
    templates: Templates,
    usage: Usage,
    archive: BTreeMap<Fence, Archived>,
    cache: PackageCache,
    secret_requests: SecretRequests,
    volumes: HostVolumes,
    /// Instances that wait for the store.
    blocked: BTreeSet<Fence>,
    timers: Timers<Fence>,
    departure: Option<Departure>,
    restarts: u64,
    /// Something may have changed since the host last made its report.
    changed: bool,
}

impl Supervisor {
    /// Starts from the stored instances, and from what the runtimes have found.
    pub fn recover(
        io: &mut Io,
        identity: Identity,
        config: &mut HostConfig,
        named: Vec<NodeId>,
        records: &Records,
    ) -> Result<Self, Error> {
        let id = identity.id();
        let mut supervisor = Self {
            id,
            identity,
            facts: config.facts.clone(),
            admit: config.admit.take(),
            named,
            instances: BTreeMap::new(),
            templates: Templates::default(),
            usage: Usage::default(),
            archive: BTreeMap::new(),
            cache: PackageCache::new(std::mem::take(&mut config.packages)),
            secret_requests: SecretRequests::default(),
            volumes: HostVolumes::load(id, records)?,
            blocked: BTreeSet::new(),
            timers: Timers::default(),
            departure: None,
            restarts: 0,
            changed: true,
        };
        for record in read_rows::<(NodeId, Fence), Stored>(records, TableId::HostInstances) {
            let ((owner, fence), stored) = record?;
            if owner == id {
                supervisor.instances.insert(fence, Box::new(Instance::from_stored(fence, stored)));
            }
        }
        supervisor.adopt(io, std::mem::take(&mut config.survivors));
        supervisor.trim_cache(io);
        Ok(supervisor)
    }

    /// Matches the stored instances with what the runtimes found.
    fn adopt(&mut self, io: &mut Io, survivors: Vec<Survivor>) {
        let mut found = BTreeMap::new();
        for survivor in survivors {
            let (Survivor::Running { run, .. } | Survivor::Ended { run, .. }) = survivor;
            found.insert(run.fence, (run, survivor));
        }

        for (&fence, (_, survivor)) in &found {
            let instance = self
                .instances
                .entry(fence)
                .or_insert_with(|| Box::new(Instance::from_stored(fence, Stored::ORPHAN)));
            if let (Life::Over(_), Survivor::Running { .. }) = (&instance.stored.life, survivor) {
                instance.stored.life = Life::Orphaned;
            }
        }
        for assignment in self.instances.values().filter_map(|instance| instance.assignment()) {
            self.usage.add(assignment.reservation());
        }
        for fence in self.instances.keys().copied().collect::<Vec<_>>() {
            self.recover_one(io, fence, found.remove(&fence));
            self.advance(io, fence);
        }
    }

    fn recover_one(&mut self, io: &mut Io, fence: Fence, found: Option<(RunId, Survivor)>) {
        let instance = self.instances.get_mut(&fence).expect("the caller listed it");
        let exclusive = instance.assignment().is_some_and(|assignment| assignment.lease.is_some());
        if let Some((run, _)) = &found {
            instance.stored.restarts = instance.stored.restarts.max(run.restarts);
        }
        match found {
            Some((_, Survivor::Running { lease, .. })) => {
                instance.state = State::Starting { since: io.now };
                // Without a keeper's deadline, nobody knows how much of the lease is left.
                let spent = LeaseEnd { stop_at: io.now, kill_at: io.now };
                instance.lease = exclusive.then(|| lease.unwrap_or(spent));
                if self.reason_to_stop(io, &self.instances[&fence]).is_none() {
                    self.start(io, fence);
                }
            }
            _ if instance.assignment().is_none() => {}
            _ if exclusive => self.end(io, fence, Outcome::LeaseExpired),
            Some((run, Survivor::Ended { exit, .. })) if run == instance.run() && exit != Exit::Lost => {
                self.ended_run(io, fence, exit);
            }
            // It may be what ended the last start. Whether it gets another attempt is for the leader to say.
            _ if instance.stored.job => self.end(io, fence, Outcome::Finished(Exit::Lost)),
            _ => {}
        }
    }

    pub fn set_named(&mut self, controllers: Vec<NodeId>) {
        self.named = controllers;
    }

    pub fn rename(&mut self, name: Name) {
        self.facts.name = name;
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    pub fn volumes(&self) -> &HostVolumes {
        &self.volumes
    }

    pub fn cached_packages(&self) -> Vec<Digest> {
        self.cache.report()
    }

    /// Local restarts since the node started.
    pub fn restarts(&self) -> u64 {
        self.restarts
    }

    pub fn is_idle(&self) -> bool {
        self.instances.is_empty()
    }

    pub fn has_changed(&self) -> bool {
        self.changed
    }

    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub fn observe(&self, io: &Io) -> impl Iterator<Item = (Fence, Observed)> {
        self.instances.iter().filter_map(|(fence, instance)| Some((*fence, instance.observe(io)?)))
    }

    /// Each with its ports, and with whether it is ready.
    pub fn assigned(&self) -> impl Iterator<Item = (&Assignment, &Ports, bool)> {
        self.instances.values().filter_map(|instance| {
            let ready =
                matches!(&instance.state, State::Running { checks, .. } if checks.unready().is_none());
            Some((instance.assignment()?, &instance.ports, ready))
        })
    }

    /// Whether nothing runs, and no crash could bring anything back.
    pub fn has_durably_ended_all(&self, io: &Io) -> bool {
        self.instances.values().all(|instance| {
            matches!((&instance.state, &instance.stored.life), (State::Idle { .. }, Life::Over(_)))
                && io.journal.is_durable(instance.written)
        })
    }

    pub fn is_stopping_any(&self) -> bool {
        self.instances.values().any(|instance| instance.is_stopping())
    }

    pub fn has_undelivered_result(&self) -> bool {
        self.instances.values().any(|instance| instance.has_undelivered_result())
    }

    pub fn longest_grace(&self) -> Duration {
        self.instances.values().map(|instance| instance.stop_grace()).max().unwrap_or_default()
    }

    pub fn leave(&mut self, io: &mut Io, how: Departure) {
        self.departure = Some(how);
        for fence in self.instances.keys().copied().collect::<Vec<_>>() {
            self.advance(io, fence);
        }
    }

    /// There is news of the disk: a batch is durable or has stalled, or its room has changed.
    pub fn on_stored(&mut self, io: &mut Io) {
        if io.journal.is_failing() {
            let waiting = self
                .instances
                .values()
                .filter(|instance| instance.stored.job && instance.assignment().is_some());
            self.blocked.extend(waiting.map(|instance| instance.fence));
        }
        for fence in std::mem::take(&mut self.blocked) {
            self.advance(io, fence);
        }
        self.changed = true;
    }

    pub fn flush(&mut self, io: &mut Io) {
        while let Some(fence) = self.timers.pop(io.now) {
            self.advance(io, fence);
        }
        self.volumes.flush(io, |volume| self.instances.values().any(|instance| instance.may_write(volume)));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.volumes.deadline()).min()
    }

    pub fn len(&self) -> usize {
        self.instances.len() + self.blocked.len()
    }

    fn command(&self, io: &mut Io, command: RuntimeCommand) {
        io.push(Effect::Runtime { host: self.id, command });
    }

    pub fn on_runtime(&mut self, io: &mut Io, event: RuntimeEvent) {
        let run = match event {
            RuntimeEvent::Supplied { fence, result } => return self.on_supplied(io, fence, result),
            RuntimeEvent::Collected { fence, result } => return self.on_collected(io, fence, result),
            RuntimeEvent::Logs { .. } => return,
            RuntimeEvent::Volume { id, fence, standing } => return self.on_volume(io, id, fence, standing),
            RuntimeEvent::Started { run, .. }
            | RuntimeEvent::Exited { run, .. }
            | RuntimeEvent::Checked { run, .. } => run,
        };
        let Some(instance) = self.instances.get_mut(&run.fence).filter(|instance| instance.run() == run)
        else {
            return;
        };
        match (event, &mut instance.state, &instance.stored.life) {
            (RuntimeEvent::Started { ports, .. }, State::Starting { .. }, Life::Assigned(assignment)) => {
                match &assignment.attempt {
                    Some(attempt) => tracing::debug!(job = %attempt.job, fence = %run.fence, "started"),
                    None => {
                        tracing::info!(workload = %assignment.workload, fence = %run.fence, run.restarts, "started")
                    }
                }
                instance.state = State::Running {
                    since: instance.stored.began.map_or(io.now, |began| began.min(io.now)),
                    checks: Checks::new(io.now, &assignment.template),
                };
                instance.ports = ports;
            }
            (RuntimeEvent::Checked { purpose, result, .. }, State::Running { checks, .. }, _) => {
                checks.record(io.now, purpose, result);
            }
            (RuntimeEvent::Exited { exit, .. }, State::Stopping { then, .. }, _) => match then.clone() {
                // A job that finished within its grace is done, and giving it back would run it twice.
                Then::End(Outcome::Withdrawn)
                    if exit.is_success() && instance.may_finish_while_stopping() =>
                {
                    self.ended_run(io, run.fence, exit)
                }
                Then::Fail(exit) => self.ended_run(io, run.fence, exit),
                Then::End(outcome) => self.end(io, run.fence, outcome),
                Then::Rest => instance.state = State::Idle { start_at: io.now },
            },
            (RuntimeEvent::Exited { exit, .. }, State::Starting { .. } | State::Running { .. }, _) => {
                self.ended_run(io, run.fence, exit);
            }
            _ => return,
        }
        self.advance(io, run.fence);
    }

    /// The leader lets the instance run for its lease, counted from `sent`.
    pub(crate) fn on_lease(&mut self, io: &mut Io, fence: Fence, sent: Instant) {
        let Some(instance) = self.instances.get_mut(&fence) else { return };
        let Some(length) = instance.assignment().and_then(|assignment| assignment.lease) else { return };
        let lease = LeaseEnd {
            stop_at: sent + length - instance.stop_grace().min(length / 10),
            kill_at: sent + length,
        };
        // A lease that has lapsed stays lapsed, even if this host was paused and has not yet noticed.
        if lease.stop_at > io.now && instance.lease.is_none_or(|old| old.stop_at > io.now && old < lease) {
            instance.lease = Some(lease);
            if matches!(instance.state, State::Idle { .. }) {
                self.advance(io, fence);
            } else {
                self.command(io, RuntimeCommand::Renew { fence, lease });
            }
        }
    }

    /// Does whatever is due for one instance, and sets its timer.
    fn advance(&mut self, io: &mut Io, fence: Fence) {
        self.changed = true;
        self.timers.cancel(&fence);
        let Some(instance) = self.instances.get(&fence) else { return };
        if !io.journal.is_durable(instance.written) {
            self.blocked.insert(fence);
        }
        match (&instance.state, self.reason_to_stop(io, instance)) {
            (State::Idle { .. }, _) if matches!(instance.stored.life, Life::Over(_)) => {
                return self.tidy(io, fence);
            }
            (State::Idle { .. }, Some(Then::End(outcome))) => {
                self.end(io, fence, outcome);
                return self.advance(io, fence);
            }
            (&State::Idle { start_at }, _) if instance.lacks_artifacts() => {
                let wanted = instance.stored.want == Want::Run
                    && self.departure.is_none()
                    && instance.artifacts == Artifacts::Unasked;
                if wanted && start_at <= io.now && io.journal.is_durable(instance.accepted) {
                    self.supply(io, fence);
                }
            }
            (State::Idle { .. }, _) if instance.lacks_secrets() => self.await_secrets(io, fence),
            (&State::Idle { start_at }, _) => {
                let leased =
                    instance.lease.is_some() || instance.assignment().is_some_and(|a| a.lease.is_none());
                let allowed = leased
                    && instance.stored.want == Want::Run
                    && self.departure.is_none()
                    && self.has_its_volumes(instance);
                if allowed && start_at <= io.now && io.journal.is_durable(instance.accepted) {
                    self.start(io, fence);
                }
            }
            (State::Starting { .. } | State::Running { .. }, Some(then)) => self.stop(io, fence, then),
            (State::Starting { .. }, None) | (State::Collecting { .. }, _) => {}
            (State::Running { .. }, None) => self.run_checks(io, fence),
            (State::Stopping { again_at, then }, _) => {
                if *again_at <= io.now {
                    self.stop(io, fence, then.clone());
                }
            }
        }
        self.set_timer(io, fence);
    }

    fn reason_to_stop(&self, io: &Io, instance: &Instance) -> Option<Then> {
        let Some(assignment) = instance.assignment() else { return Some(Then::End(Outcome::Stopped)) };
        let departure = self.departure;
        // A stop waits for its record to be tried, not to be durable: it may be what frees the disk.
        if instance.stored.want != Want::Run && io.journal.was_tried(instance.written) {
            Some(Then::End(Outcome::Stopped))
        } else if instance.lease.is_some_and(|lease| lease.stop_at <= io.now) {
            Some(Then::End(Outcome::LeaseExpired))
        } else if departure == Some(Departure::StopAll)
            || !self.facts.runtimes.contains(&assignment.template.runtime)
            || assignment.template.barred_from(&self.facts).is_some()
        {
            Some(Then::End(Outcome::Withdrawn))
        } else if instance.stored.job
            && matches!(instance.state, State::Idle { .. })
            && io.journal.is_failing()
        {
            // The leader gives such a claim to another host, so it must not start here when the disk recovers.
            Some(Then::End(Outcome::Refused(Refusal::Disk)))
        } else if departure.is_some()
            && matches!(assignment.template.runtime, RuntimeKind::Task(_) | RuntimeKind::Handler(_))
        {
            Some(if assignment.lease.is_some() || instance.stored.job {
                Then::End(Outcome::Withdrawn)
            } else {
                Then::Rest
            })
        } else {
            match &instance.state {
                State::Starting { since } if *since + START_DEADLINE <= io.now => {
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

    fn start(&mut self, io: &mut Io, fence: Fence) {
        let secrets = self.open_secrets(&self.instances[&fence]);
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        let survived = matches!(
            std::mem::replace(&mut instance.state, State::Starting { since: io.now }),
            State::Starting { .. }
        );
        if instance.timeout().is_some() && instance.stored.began.is_none() {
            instance.stored.began = Some(io.now);
            instance.save(io, self.id);
        }
        instance.begin_phase(instance.stored.began.unwrap_or(io.now), AttemptPhase::Execute);
        let assignment = instance.assignment().expect("only assigned instances start").clone();
        let volumes = self.volumes.named_by(&assignment.template);
        let launch = Launch {
            run: instance.run(),
            assignment,
            ports: instance.ports.clone(),
            lease: instance.lease,
            secrets,
            volumes,
            survived,
        };
        self.command(io, RuntimeCommand::Start(launch));
    }

    fn stop(&mut self, io: &mut Io, fence: Fence, then: Then) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        let left = instance.lease.map_or(Duration::MAX, |lease| lease.kill_at - io.now);
        let grace = if instance.is_stopping() { Duration::ZERO } else { instance.stop_grace().min(left) };
        instance.state = State::Stopping { again_at: io.now + grace + STOP_SLACK, then };
        let run = instance.run();
        self.command(io, RuntimeCommand::Stop { run, grace });
    }

    fn run_checks(&mut self, io: &mut Io, fence: Fence) {
        for purpose in [Purpose::Readiness, Purpose::Liveness] {
            let instance = self.instances.get_mut(&fence).expect("the caller found it");
            let State::Running { since, checks } = &mut instance.state else { return };
            if *since + STABLE <= io.now {
                instance.failures = 0;
            }
            if let Some(check) = checks.poll(io.now, purpose) {
                let run = instance.run();
                self.command(io, RuntimeCommand::Check { run, purpose, check });
            }
        }
        // A check that went unanswered may have been the last straw.
        if let Some(then) = self.reason_to_stop(io, &self.instances[&fence]) {
            self.stop(io, fence, then);
        }
    }

    /// One run has ended without being asked to. The restart policy decides what follows.
    fn ended_run(&mut self, io: &mut Io, fence: Fence, exit: Exit) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        let Some(assignment) = instance.assignment() else { return self.end(io, fence, Outcome::Stopped) };
        if instance.stored.job {
            return self.collect(io, fence, exit);
        }
        tracing::info!(workload = %assignment.workload, %fence, %exit, "ended");
        let restart = assignment.template.restart;
        let again = match restart.policy {
            _ if exit == Exit::LeaseExpired => return self.end(io, fence, Outcome::LeaseExpired),
            RestartPolicy::Always => true,
            RestartPolicy::OnFailure => !exit.is_success(),
            RestartPolicy::Never => false,
        };
        instance.last_exit = Some(exit.clone());
        if !again {
            return self.end(io, fence, Outcome::Finished(exit));
        }
        let pause = restart.backoff.saturating_mul(1 << instance.failures.min(31)).min(restart.max_backoff);
        instance.state = State::Idle { start_at: io.now + pause };
        instance.failures = instance.failures.saturating_add(1);
        instance.stored.restarts = instance.stored.restarts.saturating_add(1);
        instance.save(io, self.id);
        self.restarts += 1;
    }

    fn end(&mut self, io: &mut Io, fence: Fence, outcome: Outcome) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        if let Some(assignment) = instance.assignment() {
            match &assignment.attempt {
                Some(attempt) => tracing::debug!(job = %attempt.job, %fence, %outcome, "over"),
                None => tracing::info!(workload = %assignment.workload, %fence, %outcome, "over"),
            }
            self.usage.remove(assignment.reservation());
        }
        instance.stored.life = Life::Over(outcome);
        instance.stored.secrets = None;
        instance.lease = None;
        instance.state = State::Idle { start_at: Instant::default() };
        instance.stopwatch = None;
        instance.save(io, self.id);
        self.blocked.insert(fence);
        self.advance_writers(io);
    }

    /// Clears up after an instance that is over, once a crash could no longer revive it.
    fn tidy(&mut self, io: &mut Io, fence: Fence) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        if instance.stored.job {
            return self.tidy_claim(io, fence);
        } else if !io.journal.is_durable(instance.written) {
            return;
        }
        let want = instance.stored.want;
        if std::mem::take(&mut instance.has_files) {
            self.command(io, RuntimeCommand::Clear { fence });
        }
        if want != Want::Forget {
            return self.command(io, RuntimeCommand::Release { fence });
        }
        let workload = self.instances.remove(&fence).and_then(|instance| instance.stored.workload);
        let last_of = workload.filter(|name| self.is_last_of(name));
        self.command(io, RuntimeCommand::Forget { fence, last_of });
        io.journal.write::<_, Stored>(TableId::HostInstances, &(self.id, fence), None);
    }

    fn set_timer(&mut self, io: &Io, fence: Fence) {
        let instance = &self.instances[&fence];
        let lease = instance.lease.map(|lease| lease.stop_at);
        let deadlines = match &instance.state {
            State::Idle { start_at } => [lease, Some(*start_at).filter(|at| *at > io.now), None],
            State::Starting { since } => [lease, Some(*since + START_DEADLINE), None],
            State::Running { since, checks } => {
                let stable = (instance.failures > 0).then(|| *since + STABLE);
                [lease, checks.deadline(), instance.timeout().map(|timeout| *since + timeout).or(stable)]
            }
            State::Stopping { again_at, .. } => [Some(*again_at), None, None],
            State::Collecting { .. } => [None; 3],
        };
        if let Some(at) = deadlines.into_iter().flatten().min() {
            self.timers.set(fence, at);
        }
    }
}
