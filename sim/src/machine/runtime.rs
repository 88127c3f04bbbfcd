//! The runtime port. A process has a keeper, and outlives its host's process; a task does not.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline_kernel::base::Instant;
use moorline_kernel::limits::BLOB_BYTES;
use moorline_kernel::model::{
    Assignment, Blob, Exit, Fence, JobResult, Payload, Ports, Retry, RuntimeKind, Template, VolumeId,
};
use moorline_kernel::port::{LeaseEnd, RunId, RuntimeEvent, Survivor};

use crate::base::Node;
use crate::base::context::{Context, Host};
use crate::base::coverage::Sign;
use crate::base::event::{Event, Moment, RuntimeStep};
use crate::scenario::{Behaviour, Conduct, RuntimeFault};

/// How long a good instance takes to pass its checks.
const WARM_UP: Duration = Duration::from_millis(300);

pub(crate) const CANNOT_START: &str = "it cannot start";

#[derive(Default)]
pub(crate) struct Runtime {
    /// An instance is kept here from its first start until the host releases it.
    instances: BTreeMap<Fence, Instance>,
    fault: RuntimeFault,

    launches: u64,
}

pub(crate) struct Instance {
    pub run: RunId,
    pub assignment: Assignment,
    pub volumes: Vec<VolumeId>,
    pub stage: Stage,
    /// It is a task that could not heed a stop in time, so only its fence protects others from it.
    pub uncooperative: bool,
    pub lease: Option<LeaseEnd>,
    pub started_at: Duration,
    /// When it was started or, once it has, when it ended.
    pub changed_at: Duration,
    /// How the run before this one ended, unless its host had released that.
    pub previous: Option<Ending>,
    /// By its machine's clock.
    paused_until: Option<Instant>,
    /// Tells this run's events from those of an earlier one.
    launch: u64,
}

pub(crate) struct Ending {
    pub exit: Exit,
    pub at: Duration,
    pub lasted: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Stage {
    Starting,
    Running { since: Duration },
    Stopping,
    Ended(Exit),
}

/// What has happened to an instance, for the checkers to look at.
pub(crate) enum Change {
    Began,
    /// It has been told to stop, or has ended.
    Stopped,
    /// It is a job that takes its machine down with it.
    KilledHost,
}

pub(crate) fn behaviour(template: &Template) -> Behaviour {
    match template.env.get("SIM").map(String::as_str) {
        Some("crash") => Behaviour::Crash,
        Some("crash-late") => Behaviour::CrashLate,
        Some("finish") => Behaviour::Finish,
        Some("hang") => Behaviour::Hang,
        _ => Behaviour::Good,
    }
}

impl Instance {
    pub fn is_process(&self) -> bool {
        self.assignment.template.runtime == RuntimeKind::Process
    }

    /// Whether its code is executing.
    pub fn is_live(&self) -> bool {
        matches!(self.stage, Stage::Running { .. } | Stage::Stopping)
    }

    pub fn is_paused(&self, now: Instant) -> bool {
        self.paused_until.is_some_and(|until| now < until)
    }

    pub fn is_serving(&self, now: Duration) -> bool {
        let template = &self.assignment.template;
        let warm_up = if template.readiness.is_some() { WARM_UP } else { Duration::ZERO };
        matches!(self.stage, Stage::Running { since } if now >= since + warm_up)
            && behaviour(template) != Behaviour::Hang
    }

    fn ending(&self) -> Option<Ending> {
        let Stage::Ended(exit) = &self.stage else { return None };
        Some(Ending { exit: exit.clone(), at: self.changed_at, lasted: self.changed_at - self.started_at })
    }

    fn ports(&self) -> Ports {
        let chosen = (20_000 + self.run.fence.get() % 20_000) as u16;
        self.assignment
            .template
            .ports
            .iter()
            .map(|(name, fixed)| (name.clone(), fixed.unwrap_or(chosen)))
            .collect()
    }
}

impl Runtime {
    pub fn instances(&self) -> &BTreeMap<Fence, Instance> {
        &self.instances
    }

    #[cfg(test)]
    pub fn instances_mut(&mut self) -> &mut BTreeMap<Fence, Instance> {
        &mut self.instances
    }

    pub fn fault(&self) -> RuntimeFault {
        self.fault
    }

    pub fn set_fault(&mut self, fault: RuntimeFault) {
        self.fault = fault;
    }

    pub fn clear(&mut self) {
        self.instances.clear();
    }

    pub fn forget_tasks(&mut self) {
        self.instances.retain(|_, instance| instance.is_process());
    }

    pub fn survivors(&self) -> Vec<Survivor> {
        let survivor = |instance: &Instance| match &instance.stage {
            Stage::Ended(exit) => Survivor::Ended { run: instance.run, exit: exit.clone() },
            _ => Survivor::Running { run: instance.run, lease: instance.lease },
        };
        self.instances.values().filter(|instance| instance.is_process()).map(survivor).collect()
    }

    pub fn freeze_tasks(&mut self) {
        for task in self.instances.values_mut().filter(|instance| !instance.is_process()) {
            task.uncooperative = true;
        }
    }

    fn plan(&self, cx: &mut Context, host: Host, delay: Duration, fence: Fence, what: Moment) {
        let launch = self.instances[&fence].launch;
        cx.after(delay, Event::Runtime(RuntimeStep { node: host.node, fence, launch, what }));
    }

    /// The instance, unless it has ended.
    fn unended(&mut self, fence: Fence) -> Option<&mut Instance> {
        self.instances.get_mut(&fence).filter(|instance| !matches!(instance.stage, Stage::Ended(_)))
    }

    /// Says whether this is a new run. If the instance is there already, it is adopted instead.
    pub fn start(
        &mut self,
        cx: &mut Context,
        host: Host,
        run: RunId,
        assignment: Assignment,
        lease: Option<LeaseEnd>,
        volumes: Vec<VolumeId>,
    ) -> bool {
        let fence = run.fence;
        cx.trace.update(&fence.get().to_le_bytes());
        if let Some(instance) = self.unended(fence) {
            instance.run = run;
            cx.hit(Sign::Adopted);
            if instance.is_live() {
                cx.report(Duration::ZERO, host, RuntimeEvent::Started { run, ports: instance.ports() });
            }
            return false;
        }
        self.launches += 1;
        let instance = Instance {
            run,
            assignment,
            volumes,
            stage: Stage::Starting,
            uncooperative: false,
            lease,
            started_at: cx.now(),
            changed_at: cx.now(),
            previous: self.instances.get(&fence).and_then(Instance::ending),
            paused_until: None,
            launch: self.launches,
        };
        let has_keeper = instance.is_process();
        self.instances.insert(fence, instance);
        let delay = cx.dice.millis(1..=20);
        match self.fault {
            RuntimeFault::HangStarts => cx.hit(Sign::HungStart),
            RuntimeFault::FailStarts => {
                cx.hit(Sign::FailedStart);
                self.plan(cx, host, delay, fence, Moment::End(Exit::failed(CANNOT_START)));
            }
            _ => self.plan(cx, host, delay, fence, Moment::Begin),
        }
        if has_keeper && let Some(lease) = lease {
            let delay = host.clock.until(cx.now(), lease.stop_at);
            self.plan(cx, host, delay, fence, Moment::Lease);
        }
        true
    }

    /// Whether an outsider holds a fixed port of a process that is to start, as one does while starts fail.
    pub fn has_lost_a_port(&self, Assignment { fence, template, .. }: &Assignment) -> bool {
        self.fault == RuntimeFault::FailStarts
            && template.runtime == RuntimeKind::Process
            && template.fixed_ports().next().is_some()
            && self.instances.get(fence).is_none_or(|instance| matches!(instance.stage, Stage::Ended(_)))
    }

    pub fn reconfigure(&mut self, assignment: Assignment) {
        if let Some(instance) = self.unended(assignment.fence) {
            instance.assignment = assignment;
        }
    }

    /// Says whether the instance heeds it.
    pub fn stop(&mut self, cx: &mut Context, host: Host, run: RunId, grace: Duration) -> bool {
        let fault = self.fault;
        let Some(instance) = self.unended(run.fence) else {
            cx.report(Duration::ZERO, host, RuntimeEvent::Exited { run, exit: Exit::Lost });
            return false;
        };
        instance.run = run;
        instance.paused_until = None;
        let mut delay = cx.dice.millis(1..=30).min(grace);
        if fault == RuntimeFault::IgnoreStops {
            cx.hit(Sign::IgnoredStop);
            instance.uncooperative |= !instance.is_process();
            delay = grace;
            if cx.dice.percent(50) {
                return false;
            }
        }
        self.wind_down(cx, host, run.fence, delay, Exit::Signal(15));
        true
    }

    /// Only a keeper can pause its instance.
    pub fn pause(&mut self, cx: &mut Context, host: Host, run: RunId, until: Instant) {
        let Some(instance) = self.unended(run.fence) else { return };
        let paused = instance.is_process();
        instance.paused_until = paused.then_some(until);
        cx.hit(if paused { Sign::WriterPaused } else { Sign::WriterRestarted });
        let delay = cx.dice.millis(0..=20);
        cx.report(delay, host, RuntimeEvent::Paused { run, until, paused });
    }

    /// Has a run that is still going end by itself.
    pub fn finish(&mut self, cx: &mut Context, host: Host, fence: Fence, exit: Exit) {
        if self.instances.get(&fence).is_some_and(|instance| matches!(instance.stage, Stage::Running { .. }))
        {
            self.plan(cx, host, Duration::ZERO, fence, Moment::End(exit));
        }
    }

    pub fn resume(&mut self, fence: Fence) {
        if let Some(instance) = self.instances.get_mut(&fence) {
            instance.paused_until = None;
        }
    }

    /// Extends a lease, unless the keeper has already begun to enforce it.
    pub fn renew(&mut self, now: Instant, fence: Fence, lease: LeaseEnd) {
        if let Some(instance) = self.instances.get_mut(&fence)
            && let Some(held) = &mut instance.lease
            && now < held.stop_at
        {
            *held = lease.max(*held);
        }
    }

    pub fn is_serving(&self, now: Duration, fence: Fence) -> bool {
        self.instances.get(&fence).is_some_and(|instance| instance.is_serving(now))
    }

    pub fn release(&mut self, fence: Fence) {
        self.instances.remove(&fence);
    }

    fn wind_down(&mut self, cx: &mut Context, host: Host, fence: Fence, delay: Duration, exit: Exit) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        if instance.stage == Stage::Starting {
            return self.end(cx, host, fence, exit);
        }
        instance.stage = Stage::Stopping;
        self.plan(cx, host, delay, fence, Moment::End(exit));
    }

    pub fn step(&mut self, cx: &mut Context, host: Host, step: RuntimeStep) -> Option<Change> {
        let RuntimeStep { fence, launch, what, .. } = step;
        let lease = self.unended(fence).filter(|instance| instance.launch == launch)?.lease;
        match what {
            Moment::Begin => {
                self.begin(cx, host, fence);
                Some(Change::Began)
            }
            Moment::KillHost => Some(Change::KilledHost),
            Moment::End(exit) => {
                self.end(cx, host, fence, exit);
                Some(Change::Stopped)
            }
            Moment::Lease => {
                let lease = lease.filter(|_| self.fault != RuntimeFault::IgnoreLeases)?;
                let stop_in = host.clock.until(cx.now(), lease.stop_at);
                if !stop_in.is_zero() {
                    self.plan(cx, host, stop_in, fence, Moment::Lease);
                    return None;
                }
                cx.hit(Sign::LeaseEnforced);
                // The process takes all the time that the keeper gives it.
                let kill_in = host.clock.until(cx.now(), lease.kill_at);
                self.wind_down(cx, host, fence, kill_in, Exit::LeaseExpired);
                Some(Change::Stopped)
            }
        }
    }

    fn begin(&mut self, cx: &mut Context, host: Host, fence: Fence) {
        self.instances.get_mut(&fence).expect("the caller found it").stage =
            Stage::Running { since: cx.now() };
        let instance = &self.instances[&fence];
        let assignment = &instance.assignment;
        cx.timeline.begin(cx.now(), host.node, assignment);
        cx.report(Duration::ZERO, host, RuntimeEvent::Started { run: instance.run, ports: instance.ports() });
        if let Some(attempt) = &assignment.attempt {
            let (delay, exit) = match self.fault {
                RuntimeFault::FailJobs => {
                    cx.hit(Sign::BrokenHost);
                    (Duration::from_millis(5), Some(Exit::Code(127)))
                }
                _ => course(assignment, attempt.number),
            };
            // A parent ends when its children have.
            if children(assignment) == 0 || self.fault == RuntimeFault::FailJobs {
                self.plan(cx, host, delay, fence, exit.map_or(Moment::KillHost, Moment::End));
            }
        }
        let (delay, code) = match behaviour(&assignment.template) {
            Behaviour::Crash => (Duration::from_millis(200), 1),
            Behaviour::CrashLate => (Duration::from_secs(5), 1),
            Behaviour::Finish => (Duration::from_secs(1), 0),
            Behaviour::Good | Behaviour::Hang => return,
        };
        self.plan(cx, host, delay, fence, Moment::End(Exit::Code(code)));
    }

    fn end(&mut self, cx: &mut Context, host: Host, fence: Fence, exit: Exit) {
        let instance = self.instances.get_mut(&fence).expect("the caller found it");
        instance.stage = Stage::Ended(exit.clone());
        instance.changed_at = cx.now();
        let delay = if self.fault == RuntimeFault::LateExits {
            cx.hit(Sign::LateExit);
            cx.dice.millis(500..=9000)
        } else {
            Duration::ZERO
        };
        cx.timeline.end(cx.now(), fence, host.node);
        cx.report(delay, host, RuntimeEvent::Exited { run: instance.run, exit });
    }

    /// Says whether anything was running.
    pub fn kill_one(&mut self, cx: &mut Context, host: Host) -> bool {
        let live: Vec<Fence> = self
            .instances
            .iter()
            .filter(|(_, instance)| instance.is_live())
            .map(|(fence, _)| *fence)
            .collect();
        if live.is_empty() {
            return false;
        }
        cx.hit(Sign::Killed);
        let fence = *cx.dice.pick(&live);
        self.end(cx, host, fence, Exit::Signal(9));
        true
    }

    /// The host's process has ended, and its tasks with it; without power, so has everything.
    pub fn orphan(&mut self, cx: &mut Context, node: Node, power: bool) {
        for (fence, instance) in &mut self.instances {
            instance.paused_until = None;
            // The clock that it was read from is gone.
            instance.lease.take_if(|_| power);
            if (power || !instance.is_process()) && !matches!(instance.stage, Stage::Ended(_)) {
                instance.stage = Stage::Ended(Exit::Lost);
                instance.changed_at = cx.now();
                cx.timeline.end(cx.now(), *fence, node);
            }
        }
    }

    /// What an attempt at a job has left. Nothing, if the runtime no longer knows the claim.
    pub fn job_result(&self, fence: Fence, succeeded: bool) -> Option<JobResult> {
        let assignment = &self.instances.get(&fence)?.assignment;
        let mut result = JobResult::default();
        match conduct(assignment) {
            _ if succeeded => {
                // Halving the fence gives two claims the very same large output now and then.
                let blob = Blob::of(&(fence.get() / 2).to_be_bytes());
                result.output = if setting(assignment, "SIM_HUGE") {
                    Payload::Blob(Blob { size: BLOB_BYTES, ..blob })
                } else if setting(assignment, "SIM_LARGE") {
                    Payload::Blob(blob)
                } else {
                    Payload::of(fence.to_string().as_bytes())
                };
            }
            Conduct::Stumble => result.retry = Retry::Passing,
            Conduct::Throttled => result.retry = Retry::After(Duration::from_secs(1)),
            _ => {}
        }
        Some(result)
    }
}

fn setting<T: std::str::FromStr + Default>(assignment: &Assignment, key: &str) -> T {
    assignment.template.env.get(key).and_then(|text| text.parse().ok()).unwrap_or_default()
}

/// How many jobs a run submits and awaits.
pub(crate) fn children(assignment: &Assignment) -> u32 {
    setting(assignment, "SIM_CHILDREN")
}

/// How many generations come after those.
pub(crate) fn generations(assignment: &Assignment) -> u32 {
    setting(assignment, "SIM_GENERATIONS")
}

fn conduct(assignment: &Assignment) -> Conduct {
    serde_json::from_value(setting::<String>(assignment, "SIM_JOB").into()).unwrap_or_default()
}

/// How long a claim's run takes and how it exits. Nothing, if it takes its machine with it.
fn course(assignment: &Assignment, attempt: u32) -> (Duration, Option<Exit>) {
    let exit = match conduct(assignment) {
        Conduct::Fail | Conduct::Throttled => Some(Exit::Code(1)),
        Conduct::Stumble if attempt == 1 => Some(Exit::Code(1)),
        Conduct::Succeed | Conduct::Stumble => Some(Exit::Code(0)),
        Conduct::KillHost => None,
    };
    (Duration::from_millis(setting(assignment, "SIM_MS")), exit)
}
