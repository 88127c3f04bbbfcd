//! A trace whose tasks arrive, wait for room, and leave again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;
use std::sync::Arc;

use moorline::Error;
use moorline_kernel::model::Fence;
use moorline_kernel::placement::{Ask, Choice, Spread};
use serde::Serialize;

use super::file;
use super::free::Free;
use super::row::Row;
use super::stage::{Place, Stage};

/// Nodes, and tasks that say when they come and go.
#[derive(Clone, Debug)]
pub struct TimedTrace {
    nodes: Vec<Row>,
    /// In order of arrival.
    tasks: Vec<Row>,
}

/// How one trace fared under two policies.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Replay {
    /// Under the engine, with default settings.
    pub moorline: Waits,
    /// With each task on the node that has the least CPU and GPU left.
    pub best_fit: Waits,
}

/// How long the tasks of a replay waited.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Waits {
    /// Tasks that got a node, sooner or later.
    pub placed: usize,
    /// Tasks that no node could take, even empty.
    pub unplaced: usize,
    /// Tasks that were not placed on arrival.
    pub waited: usize,
    /// Over all the placed tasks.
    pub mean_wait_seconds: f64,
    /// The wait that 99 in 100 of them stayed within.
    pub p99_wait_seconds: u64,
    /// The share of all GPU capacity that was reserved, as a mean over the time in which a task waited. `None` if none did.
    pub gpu_allocation_percent: Option<f64>,
}

impl TimedTrace {
    /// As [`Trace::read`](super::Trace::read). The tasks also need `creation_time` and `deletion_time`, in whole seconds.
    pub fn read(nodes: impl AsRef<Path>, tasks: impl AsRef<Path>) -> Result<Self, Error> {
        let (nodes, mut tasks) = file::read(nodes.as_ref(), tasks.as_ref(), true)?;
        tasks.sort_by_key(|task| task.arrives);
        Ok(Self { nodes, tasks })
    }

    /// Each task arrives at its time, and once placed runs for as long as it lived. The oldest that fits goes first, and
    /// one that does not fit holds up no other.
    pub fn replay(&self) -> Replay {
        let stage = Stage::new(&self.nodes, &self.tasks);
        let mut numbers = BTreeMap::new();
        let mut shapes = Vec::new();
        for (_, template) in &stage.workloads {
            let next = numbers.len();
            shapes.push(*numbers.entry(Arc::as_ptr(template)).or_insert(next));
        }
        Replay {
            moorline: Run::new(self, &shapes, Some(stage)).finish(),
            best_fit: Run::new(self, &shapes, None).finish(),
        }
    }
}

/// The trace under one policy. Tasks are known by their positions.
struct Run<'a> {
    trace: &'a TimedTrace,
    /// A number for each task, equal for tasks that ask for the same.
    shapes: &'a [usize],
    /// Without it, the policy is best fit.
    stage: Option<Stage>,
    free: Free,
    now: u64,
    /// A line for each shape. None is empty.
    waiting: BTreeMap<usize, VecDeque<usize>>,
    /// By when they leave.
    running: BTreeMap<(u64, usize), (Place, Option<Choice>)>,
    /// Thousandths of a device.
    reserved: u64,
    waits: Vec<u64>,
}

impl<'a> Run<'a> {
    fn new(trace: &'a TimedTrace, shapes: &'a [usize], stage: Option<Stage>) -> Self {
        Self {
            trace,
            shapes,
            stage,
            free: Free::new(&trace.nodes),
            now: 0,
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            reserved: 0,
            waits: Vec::new(),
        }
    }

    fn finish(mut self) -> Waits {
        let TimedTrace { nodes, tasks } = self.trace;
        let empty = Free::new(nodes);
        let mut could_fit = BTreeMap::new();
        let mut arrivals = (0..tasks.len())
            .filter(|task| {
                let anywhere = || empty.best_fit(&tasks[*task]).is_some();
                *could_fit.entry(self.shapes[*task]).or_insert_with(anywhere)
            })
            .peekable();
        let mut seconds_of_waiting = 0.0;
        let mut reserved_meanwhile = 0.0;
        loop {
            let departure = self.running.first_key_value().map(|((time, _), _)| *time);
            let arrival = arrivals.peek().map(|task| tasks[*task].arrives);
            let Some(next) = departure.into_iter().chain(arrival).min() else { break };
            if !self.waiting.is_empty() {
                seconds_of_waiting += (next - self.now) as f64;
                reserved_meanwhile += (next - self.now) as f64 * self.reserved as f64;
            }
            self.now = next;
            if departure == Some(next) {
                let node = self.depart();
                self.fill(node);
            } else if let Some(task) = arrivals.next()
                && (self.waiting.contains_key(&self.shapes[task]) || !self.place(task))
            {
                self.waiting.entry(self.shapes[task]).or_default().push_back(task);
            }
        }

        let mut waits = self.waits;
        waits.sort_unstable();
        let capacity: f64 = nodes.iter().map(|node| f64::from(node.gpus) * 1000.0).sum();
        let available = capacity * seconds_of_waiting;
        Waits {
            placed: waits.len(),
            unplaced: tasks.len() - waits.len(),
            waited: waits.iter().filter(|wait| **wait > 0).count(),
            mean_wait_seconds: waits.iter().map(|wait| u128::from(*wait)).sum::<u128>() as f64
                / waits.len().max(1) as f64,
            p99_wait_seconds: waits.get(waits.len() * 99 / 100).copied().unwrap_or(0),
            gpu_allocation_percent: (available > 0.0).then(|| reserved_meanwhile * 100.0 / available),
        }
    }

    /// Says whether it fitted anywhere.
    fn place(&mut self, task: usize) -> bool {
        let row = &self.trace.tasks[task];
        let found = match &mut self.stage {
            None => self.free.best_fit(row).map(|place| (place, None)),
            Some(stage) => {
                let (name, template) = &stage.workloads[task];
                let ask = Ask::new(name, template);
                let Ok(choice) = stage.engine.choose(&ask, &mut Spread::default()) else { return false };
                stage.engine.place(&ask, &choice);
                Some((stage.place_of(&choice), Some(choice)))
            }
        };
        let Some((place, choice)) = found else { return false };
        self.free.take(row, &place);
        self.reserved += u64::from(row.gpus * row.gpu_millis);
        self.waits.push(self.now - row.arrives);
        self.running.insert((self.now + row.runs_for, task), (place, choice));
        true
    }

    /// Ends the next task to leave, and returns its node.
    fn depart(&mut self) -> usize {
        let ((_, task), (place, choice)) = self.running.pop_first().expect("one was seen to be due");
        let row = &self.trace.tasks[task];
        self.free.give_back(row, &place);
        self.reserved -= u64::from(row.gpus * row.gpu_millis);
        if let (Some(stage), Some(choice)) = (&mut self.stage, choice) {
            let (name, template) = &stage.workloads[task];
            stage.engine.vacate(choice.node, Fence::default(), choice.reservation(&Ask::new(name, template)));
        }
        place.0
    }

    /// Nothing that waits fitted anywhere before, so only the node that has just gained room needs a look.
    fn fill(&mut self, node: usize) {
        let mut firsts = BTreeSet::from_iter(self.waiting.values().map(|line| line[0]));
        while let Some(task) = firsts.pop_first() {
            if self.free.fits(&self.trace.tasks[task], node) && self.place(task) {
                let line = self.waiting.get_mut(&self.shapes[task]).expect("it was first in that line");
                line.pop_front();
                firsts.extend(line.front());
                if line.is_empty() {
                    self.waiting.remove(&self.shapes[task]);
                }
            }
        }
    }
}
