//! A machine, and the life of the process on it: boot, inputs, pauses and crashes.

use std::sync::Arc;
use std::time::Duration;

use moorline::ports::Inbox;
use moorline_kernel::access::Access;
use moorline_kernel::base::{Addr, Identity, Name, NodeId, Site};
use moorline_kernel::model::{CodePolicy, Facts, Gpu, Resources, RuntimeKind, Token};
use moorline_kernel::port::{Input, StoreEvent};
use moorline_kernel::protocol::Protocol;
use moorline_kernel::{AdmissionHook, Config, ControllerConfig, Founder, HostConfig, Kernel};

use super::blobs::Depot;
use super::clock::Clock;
use super::disk::Disk;
use super::runtime::Runtime;
use super::{Event, Node, World};
use crate::Aim;
use crate::coverage::Sign;
use crate::scenario::{PACKAGE_BYTES, signer};

/// Short, so that runs reach checkpoints and the pruning behind them.
pub(crate) const AUDIT_SPAN: u32 = 12;

/// Small, so that ledgers travel in several pages, and those in pieces.
const CHUNK_BYTES: usize = 1024;
const PAGE_BYTES: usize = 1536;
/// Small, so that plans take several entries. Half of the seeds have it.
const ENTRY_BYTES: usize = 512;

pub(crate) struct Machine {
    pub name: String,
    /// It is one of the founders, whom every owner names.
    pub controller: bool,
    pub identity: Identity,
    pub id: NodeId,
    /// What it claims.
    pub facts: Facts,
    /// Whether it dials its controllers, and whether that is the only way to meet it.
    pub dials: bool,
    pub dial_only: bool,
    /// What its owner starts it with.
    pub token: Option<Token>,
    /// What the release that is installed on it speaks.
    pub protocol: Protocol,
    /// New with each boot.
    pub site: Site,
    /// What its process last made of its routes.
    pub access: Arc<Access>,
    pub process: Process,
    /// Counts the processes that have run here.
    pub life: u64,
    pub powered: bool,
    /// When a pause ends, and the inputs that wait for that.
    pub paused: Option<(Duration, Vec<Input>)>,
    /// A crash that waits for its moment, and whether it takes the power too.
    pub aim: Option<(Aim, bool)>,
    /// It is shutting down, and whether it is to start again when it has.
    pub leaving: Option<bool>,
    pub clock: Clock,
    pub disk: Disk,
    pub depot: Depot,
    pub runtime: Runtime,
    wake_at: Option<Duration>,
}

pub(crate) enum Process {
    Down,
    Kernel(Box<Kernel>),
    /// A real `Node`, whose driver calls the ports itself.
    Driver(Inbox),
}

impl Machine {
    pub fn is_up(&self) -> bool {
        !matches!(self.process, Process::Down)
    }

    pub fn is_awake(&self) -> bool {
        self.is_up() && self.paused.is_none()
    }

    pub fn kernel(&self) -> Option<&Kernel> {
        if let Process::Kernel(kernel) = &self.process { Some(kernel) } else { None }
    }

    /// Whether its owner's hook refuses the workload.
    pub fn refuses(&self, workload: &str) -> bool {
        workload == "picky" && is_odd(&self.name) && !matches!(self.process, Process::Driver(_))
    }
}

fn is_odd(name: &str) -> bool {
    name.ends_with(['1', '3', '5', '7', '9'])
}

/// Where a machine is to be found, until addresses are swapped.
pub(crate) fn address(name: &str) -> Addr {
    name.parse().unwrap_or_else(|error| panic!("a node's name must be a host name too: {error}"))
}

impl World {
    pub fn add_machine(&mut self, name: &str, controller: bool) -> Node {
        let node = self.machines.len();
        let identity = self.identity_of(name);
        let gpu =
            |index| Gpu { id: Name::lossy(&format!("GPU-{index}")), model: "sim".into(), memory: 12 << 30 };
        let signers = (name == "h2").then(|| signer("alice").id()).into_iter().collect();
        let mut facts = Facts {
            code: CodePolicy { signers, packages_only: false, cache: 2 * PACKAGE_BYTES },
            gpus: (0..if is_odd(name) { 2 } else { 0 }).map(gpu).collect(),
            capacity: Resources { cpu_millis: 4000, memory: 8 << 30, custom: Default::default() },
            runtimes: [
                RuntimeKind::Process,
                RuntimeKind::Task(Name::lossy("sim")),
                RuntimeKind::Handler(Name::lossy("sim")),
            ]
            .into(),
            labels: [("zone".into(), if is_odd(name) { "b" } else { "a" }.into())].into(),
            ..Facts::new(Name::lossy(name), Name::lossy("linux"), Name::lossy("x86_64"))
        };
        facts.set_concurrency(Some(2));
        self.machines.push(Machine {
            name: name.into(),
            controller,
            id: identity.id(),
            identity,
            facts,
            dials: false,
            dial_only: false,
            token: None,
            protocol: Protocol::CURRENT,
            site: Site((node as u64) << 32),
            access: Arc::default(),
            process: Process::Down,
            life: 0,
            powered: true,
            paused: None,
            aim: None,
            leaving: None,
            clock: Clock::new(self.now, self.dice.millis(0..=100_000_000)),
            disk: Disk::default(),
            depot: Depot::default(),
            runtime: Runtime::default(),
            wake_at: None,
        });
        self.names.insert(name.into(), node);
        self.network.addresses.insert(address(name), node);
        self.checkers.add_machine();
        if controller {
            self.log.add_founder(node, self.machines[node].id);
            self.operator.seated.insert(self.machines[node].id);
        }
        node
    }

    pub fn identity_of(&self, name: &str) -> Identity {
        Identity::from_secret(blake3::hash(format!("{} {name}", self.seed).as_bytes()).as_bytes())
    }

    pub fn boot_all(&mut self) {
        (0..self.machines.len()).for_each(|node| self.boot(node));
    }

    pub fn boot(&mut self, node: Node) {
        let machine = &mut self.machines[node];
        machine.aim = None;
        if machine.is_up() {
            machine.leaving = machine.leaving.map(|_| true);
            return;
        }
        let (machine, entropy) = (&self.machines[node], self.dice.bytes());
        let voters = || self.machines.iter().take_while(|machine| machine.controller);
        let introduced = machine.token.as_ref().is_some_and(Self::introduces);
        let named = voters().filter(|voter| voter.id != machine.id && !introduced);
        let hook: AdmissionHook =
            Arc::new(|admission| if admission.workload() == "picky" { Err("no".into()) } else { Ok(()) });
        let config = Config {
            identity: machine.identity.clone(),
            site: machine.site,
            protocol: machine.protocol,
            entropy,
            controller: ControllerConfig {
                founders: voters()
                    .filter(|_| machine.controller)
                    .map(|voter| Founder::new(&voter.identity, voter.facts.name.clone()))
                    .collect(),
                audit_span: AUDIT_SPAN,
                chunk_bytes: CHUNK_BYTES,
                entry_bytes: if self.seed.is_multiple_of(2) {
                    ENTRY_BYTES
                } else {
                    moorline_kernel::limits::ENTRY_BYTES
                },
                page_bytes: PAGE_BYTES,
                hooks: Default::default(),
                blobs: machine.depot.blobs.iter().copied().collect(),
            },
            host: Some(HostConfig {
                facts: machine.facts.clone(),
                controllers: named
                    .map(|v| (v.id, (machine.dials || machine.controller).then(|| address(&v.name))))
                    .collect(),
                discovers: self.network.discovery,
                token: machine.token.clone(),
                named: true,
                admit: machine.refuses("picky").then_some(hook),
                survivors: machine.runtime.survivors(),
                packages: machine.depot.packages.clone(),
            }),
            seeds: Vec::new(),
        };
        match Kernel::new(machine.clock.read(self.now), config, &machine.disk.records) {
            Ok(mut kernel) => {
                if !machine.dial_only {
                    kernel.handle(machine.clock.read(self.now), Input::Advertise(address(&machine.name)));
                }
                match kernel.log_start() {
                    None => self.log.erase(node),
                    Some(start) if start.applied.epoch < self.log.epoch => {}
                    Some(start) if start.joining && !self.log.is_open(node) => {
                        self.log.open(node, machine.id, start.applied.index as usize)
                    }
                    Some(_) if self.log.is_open(node) => {}
                    Some(_) => self.violate(
                        "acknowledged-changes-survive",
                        Some(node),
                        "it is a controller, and its log is gone".into(),
                    ),
                }
                self.start_process(node, Process::Kernel(Box::new(kernel)));
            }
            Err(error) => {
                self.violate("acknowledged-changes-survive", Some(node), format!("it cannot start: {error}"))
            }
        }
    }

    pub fn start_process(&mut self, node: Node, process: Process) {
        (self.machines[node].process, self.machines[node].powered) = (process, true);
        self.timeline.state(self.now, node, None);
        self.trouble(node);
        self.log_changed();
        self.report_crowding(node);
        self.flush(node, false);
    }

    /// Marks the kernel's log lines with their node and virtual time.
    fn span(&self, node: Node) -> tracing::span::EnteredSpan {
        tracing::error_span!("sim", at = ?self.now, node = %self.machines[node].name).entered()
    }

    pub fn deliver(&mut self, node: Node, input: Input) {
        let span = self.span(node);
        let machine = &mut self.machines[node];
        match (&mut machine.process, &mut machine.paused) {
            (Process::Down, _) => {}
            (_, Some((_, waiting))) => waiting.push(input),
            (Process::Driver(inbox), _) => inbox.send(input),
            (Process::Kernel(kernel), _) => {
                let (synced, logged) =
                    (matches!(input, Input::Store(StoreEvent::Durable)), matches!(input, Input::Log(_)));
                kernel.handle(machine.clock.read(self.now), input);
                drop(span);
                self.flush(node, synced);
                if logged {
                    self.check_ledger(node, false);
                }
            }
        }
    }

    fn flush(&mut self, node: Node, synced: bool) {
        if synced && self.strike(node, Aim::BeforeSend) {
            return;
        }
        let span = self.span(node);
        let machine = &mut self.machines[node];
        let Process::Kernel(kernel) = &mut machine.process else { return };
        kernel.flush(machine.clock.read(self.now));
        drop(span);
        if let Some(delay) = kernel.deadline().map(|at| machine.clock.until(self.now, at))
            && machine.wake_at.is_none_or(|set| self.now + delay < set)
        {
            machine.wake_at = Some(self.now + delay);
            self.after(delay, Event::Wake(node));
        }
        while let Process::Kernel(kernel) = &mut self.machines[node].process
            && let Some(effect) = kernel.poll_effect()
        {
            self.perform(node, effect);
        }
    }

    pub(super) fn wake(&mut self, node: Node) {
        let machine = &mut self.machines[node];
        if machine.wake_at.take_if(|at| *at <= self.now).is_some() && machine.is_awake() {
            self.flush(node, false);
        }
    }

    pub fn pause(&mut self, node: Node, length: Duration) {
        if self.machines[node].is_awake() {
            self.machines[node].paused = Some((self.now + length, Vec::new()));
            self.machines[node].runtime.freeze_tasks();
            self.after(length, Event::Resume(node));
            self.coverage.hit(Sign::Pause);
            self.timeline.state(self.now, node, Some("paused"));
            self.log_changed();
        }
    }

    pub(super) fn resume(&mut self, node: Node) {
        let Some((_, waiting)) = self.machines[node].paused.take_if(|(until, _)| *until <= self.now) else {
            return;
        };
        self.timeline.state(self.now, node, None);
        self.trouble(node);
        self.log_changed();
        // Timers may fire before the waiting inputs are read, or after.
        let life = self.machines[node].life;
        if waiting.is_empty() || self.dice.percent(50) {
            self.flush(node, false);
        }
        for input in waiting {
            if self.machines[node].life == life {
                self.deliver(node, input);
            }
        }
    }

    /// Crashes the node if a crash is waiting for this moment. Says whether it did.
    pub(super) fn strike(&mut self, node: Node, moment: Aim) -> bool {
        let Some((_, power)) = self.machines[node].aim.take_if(|(aim, _)| *aim == moment) else {
            return false;
        };
        self.coverage.hit(match moment {
            Aim::Now => Sign::Crash,
            Aim::BeforeSync => Sign::CrashBeforeSync,
            Aim::AfterSync => Sign::CrashAfterSync,
            Aim::BeforeSend => Sign::CrashBeforeSend,
        });
        self.end_process(node, power);
        true
    }

    /// The node has shut down in order.
    pub(super) fn exit(&mut self, node: Node) {
        let again = self.machines[node].leaving == Some(true);
        self.coverage.hit(Sign::OrderlyExit);
        self.drain_disk(node);
        self.end_process(node, false);
        if again {
            self.boot(node);
        }
    }

    pub fn end_process(&mut self, node: Node, power: bool) {
        let machine = &mut self.machines[node];
        (machine.process, machine.paused, machine.aim, machine.leaving, machine.wake_at) =
            (Process::Down, None, None, None, None);
        machine.life += 1;
        machine.access = Arc::default();
        self.network.forget(node);
        if power {
            machine.powered = false;
            machine.site.0 += 1;
            machine.clock.reboot(self.now);
            self.coverage.hit(Sign::Reboot);
        }
        self.timeline.state(self.now, node, Some(if power { "powered off" } else { "down" }));
        self.trouble(node);
        self.drop_connections(node, !power);
        self.lose_unsynced(node);
        self.orphan_instances(node, power);
        self.log_restarts(node);
        self.operator.forget_calls_to(node);
    }
}
