//! One run of a test: its parts, and the loop that gives the test, the world and the nodes their turns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::time::Instant;

use super::faults::Faults;
use super::machines::Machines;
use super::panics::{self, Watching};
use super::processes::{Condition, Processes, TICK};
use super::shared::Shared;
use super::striker::Striker;
use crate::Violation;
use crate::base::Node;
use crate::base::dice::Dice;
use crate::world::World;

/// A test that has not ended after this much virtual time is waiting for something that will not come.
const LONGEST: Duration = Duration::from_secs(24 * 3600);

type Invariant = (String, Box<dyn FnMut() -> Result<(), String> + Send>);

#[derive(Default)]
pub(super) struct Settings {
    pub seed: u64,
    /// Otherwise they follow from the seed.
    pub faults: Option<Faults>,
    /// For a report.
    pub is_recorded: bool,
    /// Panics are not printed.
    pub is_quiet: bool,
}

/// What a test has a handle on.
pub(super) struct Parts {
    pub shared: Arc<Shared>,
    pub machines: Machines,
    pub striker: Striker,
    pub invariants: Mutex<Vec<Invariant>>,
    pub allows_panics: AtomicBool,
    pub dice: Mutex<Dice>,
}

pub(super) struct Run {
    pub parts: Arc<Parts>,
    processes: Arc<Processes>,
    main: Runtime,
    began: Instant,
    _panics: Watching,
}

impl Run {
    pub fn new(settings: Settings) -> Self {
        let processes = Arc::<Processes>::default();
        let (main, began) = processes.main_runtime();
        let shared = Arc::new(Shared::new(World::empty(settings.seed, settings.is_recorded), began));
        let parts = Parts {
            machines: Machines::new(shared.clone(), processes.clone()),
            shared,
            striker: Striker::new(settings.seed, settings.faults),
            invariants: Mutex::default(),
            allows_panics: AtomicBool::new(false),
            dice: Mutex::new(Dice::new(settings.seed, 4)),
        };
        moorline::ports::set_inline(true);
        Self { parts: parts.into(), processes, main, began, _panics: Watching::begin(settings.is_quiet) }
    }

    /// Also returns the trace's hash at the end of each virtual second.
    pub fn play<T>(&self, test: impl Future<Output = T>) -> Result<(T, Vec<blake3::Hash>), Violation> {
        let shared = &self.parts.shared;
        let mut trace = Vec::new();
        let mut whole = Box::pin(async {
            tokio::select! {
                biased;
                violation = self.run_events(&mut trace) => Err(violation),
                value = test => Ok(value),
            }
        });
        let mut served = self.began;
        let value = loop {
            let turn = self.processes.run_main(&self.main, served, whole.as_mut());
            self.note_panic(None);
            served = match turn {
                Ok(value) => break value,
                Err(now) => now,
            };
            shared.set_time(served);
            self.processes.serve(
                served,
                |node, life| self.condition(node, life),
                |node| self.note_panic(Some(node)),
            );
        };
        let _context = self.main.enter();
        drop(whole);
        let value = value?;
        self.check_invariants();
        let world = shared.world();
        trace.push(world.trace_hash());
        world.violation().cloned().map_or(Ok((value, trace)), Err)
    }

    fn condition(&self, node: Node, life: u64) -> Condition {
        match &self.parts.shared.catch_up().machines()[node] {
            machine if machine.life() != life => Condition::Ended,
            machine if machine.is_paused() => Condition::Paused,
            _ => Condition::Awake,
        }
    }

    fn note_panic(&self, node: Option<Node>) {
        if let Some(message) = panics::take().filter(|_| !self.parts.allows_panics.load(Ordering::Relaxed)) {
            self.parts.shared.world().violate("no-panic", node, format!("a task {message}"));
        }
    }

    fn check_invariants(&self) {
        // They are taken out, since one may add another.
        let mut invariants = std::mem::take(&mut *self.parts.invariants.lock());
        for (name, check) in &mut invariants {
            if let Err(message) = check() {
                self.parts.shared.catch_up().violate(name, None, message);
            }
        }
        self.parts.invariants.lock().splice(..0, invariants);
    }

    async fn run_events(&self, trace: &mut Vec<blake3::Hash>) -> Violation {
        let shared = &self.parts.shared;
        let mut tick_at = Duration::ZERO;
        loop {
            let now = shared.now();
            if tick_at <= now {
                self.check_invariants();
                tick_at = TICK * (now.as_micros() / TICK.as_micros() + 1) as u32;
            }
            let next = {
                let mut world = shared.catch_up();
                if now.as_secs() as usize > trace.len() {
                    trace.resize(now.as_secs() as usize, world.trace_hash());
                }
                if now >= LONGEST {
                    world.violate("test-ends", None, "the test was still running after a virtual day".into());
                }
                if let Some(violation) = world.violation().cloned() {
                    return violation;
                }
                let look_at =
                    if self.processes.is_empty() { Duration::from_secs(now.as_secs() + 1) } else { tick_at };
                world.next_event().map_or(look_at, |at| at.min(look_at))
            };
            shared.wait_for_change(next).await;
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        // Each of these may hold the parts, which hold them.
        let invariants = std::mem::take(&mut *self.parts.invariants.lock());
        drop(invariants);
        self.parts.machines.clear();
        self.processes.end_all();
        moorline::ports::set_inline(false);
    }
}
