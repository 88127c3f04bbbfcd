//! The runtime port. A process has a keeper, and outlives its host's process; a task does not.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline_kernel::model::{Assignment, Exit, Fence, Ports, RuntimeKind, Template, VolumeId};
use moorline_kernel::port::{
    Input, Launch, LeaseEnd, LogChunk, RunId, RuntimeCommand, RuntimeEvent, Survivor,
};

use super::{Event, Node, World};
use crate::coverage::Sign;
use crate::{Behaviour, RuntimeFault};

/// How long a good instance takes to pass its checks.
const WARM_UP: Duration = Duration::from_millis(300);

#[derive(Default)]
pub(crate) struct Runtime {
    /// From its first start until it is released.
    pub instances: BTreeMap<Fence, Instance>,
    pub fault: RuntimeFault,
    pub shelf: super::volumes::Shelf,
    launches: u64,
}

pub(crate) struct Instance {
    pub run: RunId,
    pub assignment: Assignment,
    pub volumes: Vec<VolumeId>,
    pub stage: Stage,
    /// It is a task that could not heed a stop in time, so only its fence protects others from it.
    pub uncooperative: bool,
    lease: Option<LeaseEnd>,
    /// Tells this run's events from those of an earlier one.
    launch: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Stage {
    Starting,
    Running { since: Duration },
    Stopping,
    Ended(Exit),
}

pub(crate) struct Step {
    node: Node,
    fence: Fence,
    launch: u64,
    what: What,
}

enum What {
    Begin,
    End(Exit),
    KillHost,
    /// The keeper looks at the lease.
    Lease,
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

    pub fn is_serving(&self, now: Duration) -> bool {
        let template = &self.assignment.template;
        let warm_up = if template.readiness.is_some() { WARM_UP } else { Duration::ZERO };
        matches!(self.stage, Stage::Running { since } if now >= since + warm_up)
            && behaviour(template) != Behaviour::Hang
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
    pub fn survivors(&self) -> Vec<Survivor> {
        let survivor = |instance: &Instance| match &instance.stage {
            Stage::Ended(exit) => Survivor::Ended { run: instance.run, exit: exit.clone() },
            _ => Survivor::Running { run: instance.run, lease: instance.lease },
        };
        self.instances.values().filter(|instance| instance.is_process()).map(survivor).collect()
    }

    pub fn freeze_tasks(&mut self) {
        self.instances
            .values_mut()
            .filter(|instance| !instance.is_process())
            .for_each(|task| task.uncooperative = true);
    }
}

impl World {
    pub(super) fn report(&mut self, delay: Duration, node: Node, event: RuntimeEvent) {
        self.send(delay, node, Input::Runtime { host: self.machines[node].id, event });
    }

    fn plan(&mut self, delay: Duration, node: Node, fence: Fence, what: What) {
        let launch = self.machines[node].runtime.instances[&fence].launch;
        self.after(delay, Event::Runtime(Step { node, fence, launch, what }));
    }

    pub(super) fn runtime_command(&mut self, node: Node, command: RuntimeCommand) {
        let machine = &mut self.machines[node];
        let (instances, soon) = (&mut machine.runtime.instances, Duration::from_micros(100));
        match command {
            RuntimeCommand::Start(launch) => self.start(node, launch),
            RuntimeCommand::Stop { run, grace } => self.stop(node, run, grace),
            RuntimeCommand::Renew { fence, lease } => {
                let now = machine.clock.mono(self.now);
                if let Some(held) =
                    instances.get_mut(&fence).and_then(|i| i.lease.as_mut()).filter(|held| now < held.stop_at)
                {
                    *held = lease.max(*held);
                }
                let length = instances.get(&fence).and_then(|instance| instance.assignment.lease);
                // A real node may be answered by its own controller within one tick of its clock.
                if length.is_some_and(|length| lease.kill_at >= now + length)
                    && self.machines[node].kernel().is_some()
                {
                    let message =
                        format!("the lease of fence {fence} runs from its grant, and not from its request");
                    self.violate("one-exclusive-owner", Some(node), message);
                }
            }
            RuntimeCommand::Check { run, purpose, .. } => {
                let passes = instances.get(&run.fence).is_some_and(|instance| instance.is_serving(self.now));
                self.report(
                    soon,
                    node,
                    RuntimeEvent::Checked { run, purpose, result: passes.then_some(()).ok_or("no".into()) },
                );
            }
            RuntimeCommand::Release { fence } | RuntimeCommand::Forget { fence, .. } => {
                if instances.remove(&fence).is_some_and(|instance| !matches!(instance.stage, Stage::Ended(_)))
                {
                    self.violate(
                        "no-orphans",
                        Some(node),
                        format!("instance {fence} was given up while it ran"),
                    );
                }
            }
            RuntimeCommand::Volume(duty) => self.take_duty(node, duty),
            RuntimeCommand::Supply { assignment, sources } => self.supply(node, assignment, sources),
            RuntimeCommand::Collect { fence, succeeded } => self.collect(node, fence, succeeded),
            RuntimeCommand::Clear { fence } => self.clear(node, fence),
            RuntimeCommand::Evict(package) => self.evict(node, package),
            RuntimeCommand::Entrust { .. } => {}
            RuntimeCommand::ReadLogs { id, .. } => {
                self.report(soon, node, RuntimeEvent::Logs { id, chunk: LogChunk::default() });
            }
        }
    }

    fn start(&mut self, node: Node, Launch { run, assignment, lease, secrets, volumes, .. }: Launch) {
        self.trace.update(&run.fence.get().to_le_bytes());
        let (machine, fence) = (&mut self.machines[node], run.fence);
        if let Some(live) =
            machine.runtime.instances.get_mut(&fence).filter(|i| !matches!(i.stage, Stage::Ended(_)))
        {
            live.run = run;
            let started = live.is_live().then(|| RuntimeEvent::Started { run, ports: live.ports() });
            self.coverage.hit(Sign::Adopted);
            return started.into_iter().for_each(|event| self.report(Duration::ZERO, node, event));
        }
        machine.runtime.launches += 1;
        let (launch, fault) = (machine.runtime.launches, machine.runtime.fault);
        let instance = Instance {
            run,
            assignment,
            volumes: volumes.iter().map(|duty| duty.id).collect(),
            stage: Stage::Starting,
            uncooperative: false,
            lease,
            launch,
        };
        let keeper =
            lease.filter(|_| instance.is_process()).map(|lease| machine.clock.until(self.now, lease.stop_at));
        machine.runtime.instances.insert(fence, instance);
        self.check_secrets(node, fence, &secrets);
        self.check_supplies(node, fence);
        self.check_launch(node, fence);
        self.check_writer(node, fence, &volumes);
        let delay = self.dice.millis(1..=20);
        match fault {
            RuntimeFault::HangStarts => self.coverage.hit(Sign::HungStart),
            RuntimeFault::FailStarts => {
                self.coverage.hit(Sign::FailedStart);
                self.plan(delay, node, fence, What::End(Exit::failed("it cannot start")));
            }
            _ => self.plan(delay, node, fence, What::Begin),
        }
        keeper.into_iter().for_each(|delay| self.plan(delay, node, fence, What::Lease));
    }

    fn stop(&mut self, node: Node, run: RunId, grace: Duration) {
        let runtime = &mut self.machines[node].runtime;
        let Some(instance) =
            runtime.instances.get_mut(&run.fence).filter(|i| !matches!(i.stage, Stage::Ended(_)))
        else {
            return self.report(Duration::ZERO, node, RuntimeEvent::Exited { run, exit: Exit::Lost });
        };
        instance.run = run;
        let mut delay = self.dice.millis(1..=30).min(grace);
        if runtime.fault == RuntimeFault::IgnoreStops {
            self.coverage.hit(Sign::IgnoredStop);
            instance.uncooperative |= !instance.is_process();
            delay = grace;
            if self.dice.percent(50) {
                return;
            }
        }
        self.wind_down(node, run.fence, delay, Exit::Signal(15));
    }

    fn wind_down(&mut self, node: Node, fence: Fence, delay: Duration, exit: Exit) {
        let instance = self.machines[node].runtime.instances.get_mut(&fence).expect("the caller found it");
        if instance.stage == Stage::Starting {
            return self.end(node, fence, exit);
        }
        instance.stage = Stage::Stopping;
        self.plan(delay, node, fence, What::End(exit));
        self.check_rollouts();
    }

    pub(super) fn runtime_step(&mut self, Step { node, fence, launch, what }: Step) {
        let machine = &mut self.machines[node];
        let current = |instance: &&mut Instance| {
            instance.launch == launch && !matches!(instance.stage, Stage::Ended(_))
        };
        let Some(instance) = machine.runtime.instances.get_mut(&fence).filter(current) else { return };
        match (what, instance.lease) {
            (What::Begin, _) => {
                instance.stage = Stage::Running { since: self.now };
                let (started, kind) = (
                    RuntimeEvent::Started { run: instance.run, ports: instance.ports() },
                    behaviour(&instance.assignment.template),
                );
                let course = instance
                    .assignment
                    .attempt
                    .as_ref()
                    .map(|attempt| super::jobs::course(&instance.assignment, attempt.number));
                self.timeline.begin(self.now, node, &instance.assignment);
                self.report(Duration::ZERO, node, started);
                course.into_iter().for_each(|(delay, exit)| {
                    self.plan(delay, node, fence, exit.map_or(What::KillHost, What::End))
                });
                match kind {
                    Behaviour::Crash => {
                        self.plan(Duration::from_millis(200), node, fence, What::End(Exit::Code(1)))
                    }
                    Behaviour::CrashLate => {
                        self.plan(Duration::from_secs(5), node, fence, What::End(Exit::Code(1)))
                    }
                    Behaviour::Finish => {
                        self.plan(Duration::from_secs(1), node, fence, What::End(Exit::Code(0)))
                    }
                    Behaviour::Good | Behaviour::Hang => {}
                }
                self.check_running(node, fence);
            }
            (What::KillHost, _) => self.kill_host(node),
            (What::End(exit), _) => self.end(node, fence, exit),
            (What::Lease, Some(lease)) if machine.runtime.fault != RuntimeFault::IgnoreLeases => {
                let [stop_in, kill_in] =
                    [lease.stop_at, lease.kill_at].map(|at| machine.clock.until(self.now, at));
                if stop_in.is_zero() {
                    self.coverage.hit(Sign::LeaseEnforced);
                    // It takes all the time that it is given.
                    self.wind_down(node, fence, kill_in, Exit::LeaseExpired);
                } else {
                    self.plan(stop_in, node, fence, What::Lease);
                }
            }
            (What::Lease, _) => {}
        }
    }

    fn end(&mut self, node: Node, fence: Fence, exit: Exit) {
        let runtime = &mut self.machines[node].runtime;
        let instance = runtime.instances.get_mut(&fence).expect("the caller found it");
        instance.stage = Stage::Ended(exit.clone());
        let (run, late) = (instance.run, runtime.fault == RuntimeFault::LateExits);
        let delay = if late { self.dice.millis(500..=9000) } else { Duration::ZERO };
        if late {
            self.coverage.hit(Sign::LateExit);
        }
        self.timeline.end(self.now, fence, node);
        self.report(delay, node, RuntimeEvent::Exited { run, exit });
        self.check_rollouts();
    }

    pub(super) fn kill_one(&mut self, node: Node) {
        let live: Vec<Fence> = self.machines[node]
            .runtime
            .instances
            .iter()
            .filter(|(_, i)| i.is_live())
            .map(|(f, _)| *f)
            .collect();
        if !live.is_empty() {
            self.coverage.hit(Sign::Killed);
            let fence = *self.dice.pick(&live);
            self.end(node, fence, Exit::Signal(9));
        }
    }

    /// The host's process has ended, and its tasks with it; without power, so has everything.
    pub(super) fn orphan_instances(&mut self, node: Node, power: bool) {
        for (fence, instance) in &mut self.machines[node].runtime.instances {
            if (power || !instance.is_process()) && !matches!(instance.stage, Stage::Ended(_)) {
                instance.stage = Stage::Ended(Exit::Lost);
                self.timeline.end(self.now, *fence, node);
            }
        }
    }
}
