//! What a simulated port is given to act with: the time, the dice, and a way to schedule events.

use std::time::Duration;

use moorline::NodeId;
use moorline_kernel::port::{Input, RuntimeEvent};

use crate::base::Node;
use crate::base::clock::Clock;
use crate::base::coverage::Sign;
use crate::base::dice::Dice;
use crate::base::event::Event;
use crate::base::findings::Findings;
use crate::base::timeline::Timeline;

use super::queue::EventQueue;

pub(crate) struct Context {
    pub dice: Dice,
    pub findings: Findings,
    pub timeline: Timeline,
    /// A digest of everything that the nodes have done.
    pub trace: blake3::Hasher,
    now: Duration,
    queue: EventQueue,
    events_this_instant: usize,
}

/// A machine and the process that runs on it now, as its own ports see them.
#[derive(Clone, Copy)]
pub(crate) struct Host {
    pub node: Node,
    pub life: u64,
    pub id: NodeId,
    pub clock: Clock,
}

impl Context {
    pub fn new(seed: u64, recording: bool) -> Self {
        Self {
            dice: Dice::new(seed, 0),
            findings: Findings::new(),
            timeline: Timeline::new(recording),
            trace: blake3::Hasher::new(),
            now: Duration::ZERO,
            queue: EventQueue::default(),
            events_this_instant: 0,
        }
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn hit(&mut self, sign: Sign) {
        self.findings.hit(sign);
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        self.queue.push(self.now + delay, event);
    }

    /// Gives an input to the host's present process, if that is still running then.
    pub fn send(&mut self, delay: Duration, host: Host, input: Input) {
        self.after(delay, Event::Input { node: host.node, life: host.life, input });
    }

    /// Like [`send`](Self::send), for an event of the runtime port.
    pub fn report(&mut self, delay: Duration, host: Host, event: RuntimeEvent) {
        self.send(delay, host, Input::Runtime { host: host.id, event });
    }

    pub fn next_event(&self) -> Option<Duration> {
        self.queue.next_at()
    }

    /// Takes the next event and moves time to it, if it is due by `limit` and nothing has broken.
    pub fn pop(&mut self, limit: Duration) -> Option<Event> {
        let at = self.next_event().filter(|at| *at <= limit && self.findings.violation().is_none())?;
        self.events_this_instant = if at > self.now { 0 } else { self.events_this_instant + 1 };
        self.advance_to(at);
        self.queue.pop()
    }

    /// How many events have been taken since time last moved for one.
    pub fn events_this_instant(&self) -> usize {
        self.events_this_instant
    }

    pub fn advance_to(&mut self, time: Duration) {
        self.now = self.now.max(time);
        self.findings.advance_to(self.now);
    }
}
