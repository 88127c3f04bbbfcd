//! The usual GPU work, as learned from what has been placed, and how much of a host it could still use.
//!
//! Packing puts an instance where it takes the least from that worth. The idea of scoring fragmentation
//! against the usual work is from Weng et al., "Beware of Fragmentation" (USENIX ATC 2023). The estimate is
//! our own, and is the mean of two futures:
//!
//! - **Work arrives mixed.** Each device goes on taking a shape drawn from those that fit what is left of
//!   it, until none does. The host is worth that fill, as far as its CPU and memory cover the fill's needs.
//! - **Work arrives in runs of one shape.** The host is worth, for each shape, the mean of what whole
//!   instances of it would take, and of the fill above at that shape's needs for CPU and memory.
//!
//! It uses only the basic operations of IEEE 754, in a fixed order, so every machine gets the same figures.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::{Gpu, GpuAsk, Template};

/// The commonest shapes, which stand for all. A rarer one is not counted on to arrive.
const SHAPES: usize = 64;
/// Shapes are summed this many at a time, which compiles to vector instructions.
const LANES: usize = 8;
/// Shapes that are counted. A further one is ignored until the counts are next halved.
const COUNTED: usize = 4096;
/// The counts are halved at this total, so that the mix follows the work as it changes.
const MEMORY: u32 = 1 << 16;
/// Requests for a whole device that are assumed, so that a few shares are no reason to break into one.
const WHOLE_DEVICES: u32 = 16;

type Lanes = [f32; LANES];

#[derive(Clone, Debug, Default)]
pub(super) struct Mix {
    counts: BTreeMap<Shape, u32>,
    total: u32,
    /// The total at which the mix is next worked out. Each time, every cached score is lost, so it is
    /// left until there is four times as much to go by.
    due: u32,
    usual: Vec<(Shape, f32)>,
    columns: Vec<Columns>,
    /// By kind of device.
    kinds: Vec<(String, u64, Arc<Prospects>)>,
    /// Kinds of which each shape takes the same part have the same prospects.
    shared: BTreeMap<Vec<u16>, Arc<Prospects>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    cpu_millis: u64,
    memory: u64,
    gpu: GpuAsk,
}

/// What is free of one GPU, in parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Device {
    pub kind: u32,
    pub free: u32,
}

/// Some of the usual shapes, side by side.
#[derive(Clone, Debug, Default)]
struct Columns {
    weight: Lanes,
    /// The devices that one instance uses, in sum.
    size: Lanes,
    per_cpu: Lanes,
    per_memory: Lanes,
    per_count: Lanes,
}

/// What the usual work would make of one kind of device.
#[derive(Debug, Default)]
struct Prospects {
    /// By the thousandths that are free: the devices, CPU and memory that its fill is expected to use.
    fill: Vec<[f32; 3]>,
    /// For each usual shape, 1 over the thousandths that it takes; 0 if it cannot use this kind.
    per_thousandth: Vec<Lanes>,
}

impl Mix {
    pub fn is_empty(&self) -> bool {
        self.usual.is_empty()
    }

    pub fn add_kind(&mut self, model: &str, memory: u64) {
        let prospects = self.prospects(model, memory);
        self.kinds.push((model.to_owned(), memory, prospects));
    }

    /// Says whether the worth of hosts has changed.
    pub fn learn(&mut self, template: &Template) -> bool {
        let Some(gpu) = template.gpu.clone() else { return false };
        let shape =
            Shape { cpu_millis: template.resources.cpu_millis, memory: template.resources.memory, gpu };
        if self.counts.len() < COUNTED || self.counts.contains_key(&shape) {
            *self.counts.entry(shape).or_default() += 1;
        }
        self.total += 1;
        let due = self.total >= self.due;
        if due {
            self.revise();
        }
        due
    }

    fn revise(&mut self) {
        let mut usual: Vec<_> = self.counts.iter().map(|(shape, count)| (shape, *count)).collect();
        usual.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        usual.truncate(SHAPES - 1);
        // A whole device may always be asked for, although none has been yet.
        let whole =
            Shape { cpu_millis: 0, memory: 0, gpu: GpuAsk { count: 1, millis: 1000, ..GpuAsk::default() } };
        usual.push((&whole, WHOLE_DEVICES + self.total / SHAPES as u32));
        let sum: u32 = usual.iter().map(|(_, count)| count).sum();
        self.usual =
            usual.into_iter().map(|(shape, count)| (shape.clone(), count as f32 / sum as f32)).collect();
        if self.total >= MEMORY {
            for count in self.counts.values_mut() {
                *count /= 2;
            }
            self.counts.retain(|_, count| *count > 0);
            self.total /= 2;
        }
        self.due = MEMORY.min(self.total * 4);

        self.columns = vec![Columns::default(); self.usual.len().div_ceil(LANES)];
        for (at, (shape, weight)) in self.usual.iter().enumerate() {
            // A share that is asked for by size is the smallest on the largest device.
            let parts =
                self.kinds.iter().filter_map(|(model, memory, _)| shape.gpu.parts_of(model, *memory)).min();
            let columns = &mut self.columns[at / LANES];
            let lane = at % LANES;
            columns.weight[lane] = *weight;
            let parts = parts.unwrap_or(shape.gpu.millis * Gpu::THOUSANDTH);
            columns.size[lane] = shape.gpu.count as f32 * parts as f32 / Gpu::WHOLE as f32;
            columns.per_cpu[lane] = per(shape.cpu_millis);
            columns.per_memory[lane] = per(shape.memory);
            columns.per_count[lane] = 1.0 / shape.gpu.count as f32;
        }
        self.shared.clear();
        for (model, memory, _) in std::mem::take(&mut self.kinds) {
            self.add_kind(&model, memory);
        }
    }

    fn prospects(&mut self, model: &str, memory: u64) -> Arc<Prospects> {
        let thousandths = |parts: u32| (parts / Gpu::THOUSANDTH).max(1) as u16;
        let takes =
            self.usual.iter().map(|(shape, _)| shape.gpu.parts_of(model, memory).map_or(0, thousandths));
        let new = |takes: &Vec<u16>| Arc::new(Prospects::new(&self.usual, takes));
        self.shared.entry(takes.collect()).or_insert_with_key(new).clone()
    }

    /// How many devices the usual work could still use on a host with this much free.
    pub fn worth(&self, cpu_millis: u64, memory: u64, devices: impl Iterator<Item = Device>) -> f32 {
        let mut free = devices.filter(|device| device.free >= Gpu::THOUSANDTH).peekable();
        if self.is_empty() || free.peek().is_none() {
            return 0.0;
        }
        // With a trace more of each, a shape that asks for none is never short of it.
        let cpu = cpu_millis as f32 + 1e-3;
        let memory = memory as f32 + 1e-3;
        let mut fill = [0.0; 3];
        let mut slots = [[0.0; LANES]; SHAPES / LANES];
        while let Some(device) = free.next() {
            let alike = 1.0 + std::iter::from_fn(|| free.next_if_eq(&device)).count() as f32;
            let prospects = &self.kinds[device.kind as usize].2;
            let left = device.free / Gpu::THOUSANDTH;
            fill = std::array::from_fn(|part| fill[part] + alike * prospects.fill[left as usize][part]);
            for (slots, per_thousandth) in slots.iter_mut().zip(&prospects.per_thousandth) {
                *slots = std::array::from_fn(|lane| {
                    slots[lane] + alike * floor(left as f32 * per_thousandth[lane])
                });
            }
        }
        let [fill, fill_cpu, fill_memory] = fill;
        let mixed = fill * least(1.0, least(cpu / fill_cpu, memory / fill_memory));
        let mut runs = [0.0; LANES];
        for (shapes, slots) in self.columns.iter().zip(&slots) {
            runs = std::array::from_fn(|lane| {
                let covered = least(cpu * shapes.per_cpu[lane], memory * shapes.per_memory[lane]);
                let whole = floor(least(covered, slots[lane] * shapes.per_count[lane])) * shapes.size[lane];
                runs[lane] + shapes.weight[lane] * (whole + least(fill, covered * shapes.size[lane]))
            });
        }
        (mixed + runs.iter().sum::<f32>() / 2.0) / 2.0
    }
}

impl Prospects {
    /// `takes` has the thousandths that each usual shape takes of this kind, or 0.
    fn new(usual: &[(Shape, f32)], takes: &[u16]) -> Self {
        let mut per_thousandth = vec![[0.0; LANES]; usual.len().div_ceil(LANES)];
        // By thousandths: the chance of such a shape, and that chance times its devices, CPU and memory.
        let mut draws = BTreeMap::<usize, (f32, [f32; 3])>::new();
        for (at, ((shape, weight), &taken)) in
            usual.iter().zip(takes).enumerate().filter(|(_, (_, t))| **t > 0)
        {
            per_thousandth[at / LANES][at % LANES] = 1.0 / f32::from(taken);
            let each = |amount: u64| amount as f32 / shape.gpu.count as f32;
            let uses = [f32::from(taken) / 1000.0, each(shape.cpu_millis), each(shape.memory)];
            let (chance, sums) = draws.entry(taken.into()).or_default();
            *chance += weight;
            *sums = std::array::from_fn(|part| sums[part] + weight * uses[part]);
        }
        let draws = Vec::from_iter(draws);
        let mut fill = vec![[0.0; 3]; if usual.is_empty() { 0 } else { 1001 }];
        for left in 1..fill.len() {
            let mut chances = 0.0;
            let mut sums = [0.0; 3];
            for (taken, (chance, uses)) in draws.iter().take_while(|(taken, _)| *taken <= left) {
                chances += chance;
                sums =
                    std::array::from_fn(|part| sums[part] + uses[part] + chance * fill[left - taken][part]);
            }
            // A gap that only the rarest shapes fit may never be filled.
            fill[left] = sums.map(|sum| sum / f32::max(chances, 1.0 / SHAPES as f32));
        }
        Self { fill, per_thousandth }
    }
}

/// 1 over the amount, or a figure that is never the limit.
fn per(amount: u64) -> f32 {
    if amount == 0 { 1e12 } else { 1.0 / amount as f32 }
}

/// `f32::min` also looks for NaN, which keeps it from being one instruction.
fn least(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

/// For numbers from 0 to a million, forgiving the error of a reciprocal. Adding and subtracting a number so
/// large that it has no fraction rounds to the nearest whole, where `f32::floor` would be a call.
fn floor(number: f32) -> f32 {
    const WHOLE: f32 = (3 << 22) as f32;
    (number - 0.4999 + WHOLE) - WHOLE
}
