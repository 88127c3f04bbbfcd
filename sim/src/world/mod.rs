//! The simulated world: machines, their four ports, and one queue of events in virtual time.
//!
//! Each port's module holds its state, the events that it schedules, and its faults.

mod actions;
mod admission;
mod blobs;
mod clock;
mod dice;
mod disk;
mod jobs;
mod log;
mod machine;
mod network;
mod operator;
mod recovery;
mod runtime;
mod twins;
mod volumes;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use moorline_kernel::port::{Effect, Input};

pub(crate) use self::dice::Dice;
pub(crate) use self::machine::{AUDIT_SPAN, Machine, Process, address};
pub(crate) use self::operator::parse_entry;
pub(crate) use self::runtime::{Instance, Stage, behaviour};
use crate::check::Checkers;
use crate::report::Timeline;
use crate::{Coverage, Outcome, Setup, Violation};

/// Events at one instant, for each machine, beyond which time is taken to have stopped.
const EVENTS_PER_INSTANT: usize = 10_000;

/// A machine's position in [`World::machines`].
pub(crate) type Node = usize;

pub(crate) struct World {
    pub now: Duration,
    pub dice: Dice,
    pub machines: Vec<Machine>,
    pub names: BTreeMap<String, Node>,
    pub network: network::Network,
    pub log: log::Log,
    pub operator: operator::Operator,
    tokens: admission::Tokens,
    shipments: jobs::Shipments,
    pub checkers: Checkers,
    pub coverage: Coverage,
    pub violation: Option<Violation>,
    pub checked: bool,
    pub timeline: Timeline,
    pub trace: blake3::Hasher,
    seed: u64,
    /// Times in microseconds. The count keeps events of one instant in order; the last is a slot.
    queue: BinaryHeap<Reverse<(u64, u64, usize)>>,
    slots: Vec<Option<Event>>,
    free_slots: Vec<usize>,
    scheduled: u64,
    this_instant: usize,
}

pub(crate) enum Event {
    /// For the node's process of that `life`, and dropped if it has since ended.
    Input {
        node: Node,
        life: u64,
        input: Input,
    },
    Wake(Node),
    Resume(Node),
    Network(network::Step),
    Log(log::Step),
    Disk {
        node: Node,
        life: u64,
    },
    Runtime(runtime::Step),
    Volume(volumes::Step),
    Blob(blobs::Step),
    Job(jobs::Step),
}

impl World {
    pub fn new(setup: &Setup, recording: bool) -> Self {
        let mut world = Self::empty(setup.seed, recording);
        world.network.discovery = setup.discovery;
        for name in setup.names() {
            let node = world.add_machine(&name, name.starts_with('c'));
            world.machines[node].dial_only = setup.dial_only.contains(&name);
            world.machines[node].dials = world.machines[node].dial_only || setup.dial_out.contains(&name);
        }
        world
    }

    pub fn empty(seed: u64, recording: bool) -> Self {
        Self {
            now: Duration::ZERO,
            dice: Dice::new(seed, 0),
            machines: Vec::new(),
            names: BTreeMap::new(),
            network: Default::default(),
            log: Default::default(),
            operator: Default::default(),
            tokens: Default::default(),
            shipments: Default::default(),
            checkers: Checkers::default(),
            coverage: Coverage::default(),
            violation: None,
            checked: true,
            timeline: Timeline::new(recording),
            trace: blake3::Hasher::new(),
            seed,
            queue: BinaryHeap::new(),
            slots: Vec::new(),
            free_slots: Vec::new(),
            scheduled: 0,
            this_instant: 0,
        }
    }

    pub fn node(&self, name: &str) -> Node {
        *self.names.get(name).unwrap_or_else(|| panic!("there is no node `{name}`"))
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[slot] = Some(event);
        self.scheduled += 1;
        self.queue.push(Reverse(((self.now + delay).as_micros() as u64, self.scheduled, slot)));
    }

    /// Gives an input to the process that runs on `node` now, if it is still running then.
    pub fn send(&mut self, delay: Duration, node: Node, input: Input) {
        self.after(delay, Event::Input { node, life: self.machines[node].life, input });
    }

    pub fn next_event(&self) -> Option<Duration> {
        self.queue.peek().map(|Reverse((at, ..))| Duration::from_micros(*at))
    }

    /// Runs one event if one is due by `limit` and nothing has broken. Says whether it did.
    pub fn step(&mut self, limit: Duration) -> bool {
        let Some(at) = self.next_event().filter(|at| *at <= limit && self.violation.is_none()) else {
            return false;
        };
        let Reverse((_, _, slot)) = self.queue.pop().expect("it was just seen");
        self.this_instant = if at > self.now { 0 } else { self.this_instant + 1 };
        self.now = self.now.max(at);
        if self.this_instant > EVENTS_PER_INSTANT * self.machines.len() {
            self.violate("time-passes", None, "events follow each other without end at one instant".into());
        }
        self.free_slots.push(slot);
        match self.slots[slot].take().expect("a queued slot is full") {
            Event::Input { node, life, input } if life == self.machines[node].life => {
                self.deliver(node, input)
            }
            Event::Disk { node, life } if life == self.machines[node].life => self.finish_write(node),
            Event::Input { .. } | Event::Disk { .. } => {}
            Event::Wake(node) => self.wake(node),
            Event::Resume(node) => self.resume(node),
            Event::Network(step) => self.network_step(step),
            Event::Log(step) => self.log_step(step),
            Event::Runtime(step) => self.runtime_step(step),
            Event::Volume(step) => self.volume_step(step),
            Event::Blob(step) => self.blob_step(step),
            Event::Job(step) => self.job_step(step),
        }
        true
    }

    pub fn run_to(&mut self, time: Duration) {
        while self.step(time) {}
        if self.violation.is_none() {
            self.now = self.now.max(time);
        }
    }

    /// Hands one of a node's effects to its port.
    pub fn perform(&mut self, node: Node, effect: Effect) {
        self.trace.update(&(self.now.as_micros() as u64 ^ (node as u64) << 48).to_le_bytes());
        self.check_for_leaks(node, &effect);
        match effect {
            Effect::Net(command) => self.network_command(node, command),
            Effect::Log(command) => self.log_command(node, command),
            Effect::Store(batch) => self.begin_write(node, batch),
            Effect::Blob(command) => self.blob_command(node, command),
            Effect::Runtime { command, .. } => self.runtime_command(node, command),
            Effect::Reply { id, reply } => self.on_reply(id, reply),
            Effect::Event(_) | Effect::Distrust(_) => {}
            Effect::Halt(Ok(())) => self.exit(node),
            Effect::Halt(Err(error)) => self.on_failure(node, &error),
            Effect::Access { host, access } => self.on_access(node, host, access),
        }
    }

    /// Only the first violation is kept, and it ends the run.
    pub fn violate(&mut self, invariant: &str, node: Option<Node>, message: String) {
        if !self.checked {
            return;
        }
        let node = node.map(|node| self.machines[node].name.clone());
        self.violation.get_or_insert(Violation { invariant: invariant.into(), at: self.now, node, message });
    }

    pub fn outcome(&self) -> Outcome {
        Outcome {
            violation: self.violation.clone(),
            trace_hash: self.trace.finalize().to_string(),
            virtual_time: self.now,
            coverage: self.coverage.clone(),
        }
    }
}
