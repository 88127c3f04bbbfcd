//! A host as amounts, a request as amounts, and how well the one fits the other.

use std::collections::BTreeMap;

use super::idle::Size;
use super::mix::{Device, Mix};
use crate::base::Name;
use crate::model::{Facts, Gpu, GpuAsk, Resources, Shortfall, Strategy, Template, Usage};

/// A loss is counted in these parts of a device. Finer differences are rounding errors.
const LOSS_UNITS: f32 = 10_000.0;

/// Work is small if it asks for less than one in so many of a host's cores.
const SMALL_WORK: u64 = 16;

/// The significant bits to which an idle host's cores and bytes are rounded.
const CPU_BITS: u32 = 4;
const MEMORY_BITS: u32 = 3;

/// All that a [`Fit`] depends on. Hosts with equal rooms are scored once.
///
/// Hardly any two machines have quite the same size, and which idle one is opened matters little. So an
/// idle host is scored by a round size near its own. Whether a request fits it is checked apart from this.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Room {
    /// A hash of the rest, which settles nearly every comparison.
    pub fingerprint: u64,
    free: Resources,
    /// The most CPU and memory that a host with this room can have free.
    most: (u64, u64),
    cpu_millis: u64,
    memory: u64,
    instances: u32,
    /// In order.
    devices: Vec<Device>,
}

/// Which of a room's devices, by position.
pub(super) type Picked = u128;

/// Requests of one shape fit every room equally well.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    resources: Resources,
    gpu: Option<GpuAsk>,
    pub order: Order,
}

/// What counts first in a [`Fit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Order {
    /// The least loss, then the fullest host.
    Pack,
    /// The emptiest host, then the least loss.
    Spread,
    /// The least loss, then the emptiest host. So work without a GPU spreads, and strands none.
    Considerate,
}

/// A shape, worked out for the kinds of device that there are.
#[derive(Debug)]
pub(super) struct Need {
    pub number: usize,
    pub shape: Shape,
    parts: Vec<Option<u32>>,
}

/// Lower is better. It is made of the loss, which is how much less GPU capacity the usual work could go on
/// to use; the thousandths of the host that would be reserved; and the host's instances.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Fit([i32; 3]);

impl Order {
    pub fn of(template: &Template) -> Self {
        match (template.placement.strategy, &template.gpu) {
            (Some(Strategy::Pack), _) => Self::Pack,
            (Some(Strategy::Spread), _) => Self::Spread,
            (None, Some(_)) if template.placement.spread_group.is_none() => Self::Pack,
            (None, _) => Self::Considerate,
        }
    }
}

impl Shape {
    pub fn of(template: &Template) -> Self {
        Self { resources: template.resources.clone(), gpu: template.gpu.clone(), order: Order::of(template) }
    }
}

impl Need {
    pub fn new(number: usize, shape: Shape, kinds: &BTreeMap<(String, u64), u32>) -> Self {
        let mut parts = vec![None; kinds.len()];
        for ((model, memory), kind) in kinds {
            parts[*kind as usize] = shape.gpu.as_ref().and_then(|ask| ask.parts_of(model, *memory));
        }
        Self { number, shape, parts }
    }

    /// What it takes of the device, if that has enough left.
    pub fn parts(&self, device: Device) -> Option<u32> {
        self.parts[device.kind as usize].filter(|parts| *parts <= device.free)
    }

    pub fn asks_for_gpus(&self) -> bool {
        self.shape.gpu.is_some()
    }

    /// The devices of a host of this size that it counts as taking. Small work without a GPU is in the way of nothing.
    pub fn takes_of(&self, size: Size) -> u32 {
        match &self.shape.gpu {
            Some(ask) => ask.count,
            None if self.shape.resources.cpu_millis >= size.cpu_millis / SMALL_WORK => 1,
            None => size.devices,
        }
    }

    fn count(&self) -> usize {
        self.shape.gpu.as_ref().map_or(0, |ask| ask.count as usize)
    }
}

impl Fit {
    fn new(order: Order, loss: i32, share: i32, instances: i32) -> Self {
        Self(match order {
            // An idle host comes after every host in use, so that packing takes the fewest.
            Order::Pack => [loss, i32::from(instances == 0) * 2000 - share, -instances],
            Order::Spread => [share, instances, loss],
            Order::Considerate => [loss, share, instances],
        })
    }

    pub fn with_more_loss(mut self, order: Order, devices: f32) -> Self {
        *self.loss(order) += (devices * LOSS_UNITS) as i32;
        self
    }

    fn loss(&mut self, order: Order) -> &mut i32 {
        &mut self.0[if order == Order::Spread { 2 } else { 0 }]
    }

    /// With the loss in hundredths of a device.
    pub fn coarse(mut self, order: Order) -> Self {
        let loss = self.loss(order);
        *loss = (*loss as f32 * 100.0 / LOSS_UNITS).round() as i32;
        self
    }

    /// Each with its name, and whether a higher figure wins.
    pub fn parts(self, order: Order) -> Vec<(&'static str, f64, bool)> {
        let loss = |loss: i32| ("gpu-stranded", f64::from(loss) / f64::from(LOSS_UNITS), false);
        let share = |share: i32, higher| ("share-reserved", f64::from(share) / 1000.0, higher);
        let instances = |count: i32, higher| ("instances", f64::from(count), higher);
        match (order, self.0) {
            (Order::Pack, [a, b, c]) => {
                let in_use = ("in-use", f64::from(c != 0), true);
                vec![loss(a), in_use, share(i32::from(c == 0) * 2000 - b, true), instances(-c, true)]
            }
            (Order::Spread, [a, b, c]) => vec![share(a, false), instances(b, false), loss(c)],
            (Order::Considerate, [a, b, c]) => vec![loss(a), share(b, false), instances(c, false)],
        }
    }
}

impl Room {
    /// What is free under each of the usages. `kinds` has the kind of each of the host's devices.
    pub fn of(facts: &Facts, kinds: &[u32], usages: &[Usage]) -> Self {
        let capacity = &facts.capacity;
        let mut free = usages[0].free(capacity);
        for other in usages[1..].iter().map(|usage| usage.free(capacity)) {
            free.cpu_millis = free.cpu_millis.min(other.cpu_millis);
            free.memory = free.memory.min(other.memory);
            for (count, other) in free.custom.values_mut().zip(other.custom.values()) {
                *count = *other.min(count);
            }
        }
        let mut devices: Vec<_> = Self::devices(facts, kinds, usages).collect();
        devices.sort_unstable();
        let mut cpu_millis = capacity.cpu_millis;
        let mut memory = capacity.memory;
        let instances = usages[0].instances;
        let mut most = (free.cpu_millis, free.memory);
        if instances == 0 && usages.len() == 1 {
            (cpu_millis, most.0) = round(cpu_millis, 1000, CPU_BITS);
            (memory, most.1) = round(memory, 1, MEMORY_BITS);
            free.cpu_millis = cpu_millis;
            free.memory = memory;
        }
        let name =
            |name: &Name| name.bytes().fold(0, |hash: u64, byte| hash.rotate_left(7) ^ u64::from(byte));
        let words = [free.cpu_millis, free.memory, cpu_millis, memory, instances.into()]
            .into_iter()
            .chain(free.custom.iter().flat_map(|(key, count)| [name(key), *count]))
            .chain(devices.iter().map(|device| u64::from(device.kind) << 32 | u64::from(device.free)));
        let fingerprint = words
            .fold(1, |hash: u64, word| (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29));
        Self { fingerprint, free, most, cpu_millis, memory, instances, devices }
    }

    /// In the host's order.
    pub fn devices(facts: &Facts, kinds: &[u32], usages: &[Usage]) -> impl Iterator<Item = Device> {
        let free = |gpu| usages.iter().map(|usage| usage.free_parts(gpu)).min().unwrap_or(0);
        facts.gpus.iter().zip(kinds).map(move |(gpu, kind)| Device { kind: *kind, free: free(gpu) })
    }

    /// If it is that of an idle host with several GPUs.
    pub fn idle_size(&self) -> Option<Size> {
        let devices = self.devices.len() as u32;
        (self.instances == 0 && devices > 1).then_some(Size { devices, cpu_millis: self.cpu_millis })
    }

    pub fn picked(&self, picked: Picked) -> impl Iterator<Item = Device> {
        self.devices
            .iter()
            .enumerate()
            .filter(move |(at, _)| picked >> at & 1 == 1)
            .map(|(_, device)| *device)
    }

    fn short_of_custom<'a>(&self, asked: &'a Resources) -> Option<&'a Name> {
        let short =
            |(name, count): &(&Name, &u64)| **count > self.free.custom.get(*name).copied().unwrap_or(0);
        asked.custom.iter().find(short).map(|(name, _)| name)
    }

    /// Why it does not fit.
    pub fn lack(&self, need: &Need) -> Shortfall {
        let asked = &need.shape.resources;
        match self.short_of_custom(asked) {
            _ if self.devices.iter().filter_map(|device| need.parts(*device)).count() < need.count() => {
                Shortfall::Gpu
            }
            _ if asked.cpu_millis > self.most.0 => Shortfall::Cpu,
            Some(name) if asked.memory <= self.most.1 => Shortfall::Custom(name.clone()),
            _ => Shortfall::Memory,
        }
    }

    /// `worth` caches what the room is worth to the mix as it is.
    pub fn fit(&self, need: &Need, mix: &Mix, worth: &mut Option<f32>) -> Option<(Fit, Picked)> {
        let Shape { resources: asked, order, .. } = &need.shape;
        if asked.cpu_millis > self.most.0
            || asked.memory > self.most.1
            || self.short_of_custom(asked).is_some()
        {
            return None;
        }
        let cpu = self.free.cpu_millis.saturating_sub(asked.cpu_millis);
        let memory = self.free.memory.saturating_sub(asked.memory);
        let mut best: Option<((i64, i64), i32, u64, Picked)> = None;
        for picked in self.options(need) {
            let taken =
                |at: usize| if picked >> at & 1 == 1 { need.parts(self.devices[at]).unwrap_or(0) } else { 0 };
            let after =
                self.devices.iter().enumerate().map(|(at, d)| Device { free: d.free - taken(at), ..*d });
            let before = *worth.get_or_insert_with(|| {
                mix.worth(self.free.cpu_millis, self.free.memory, self.devices.iter().copied())
            });
            let parts: u64 = (0..self.devices.len()).map(|at| u64::from(taken(at))).sum();
            // What the instance itself uses is no loss.
            let loss = before - mix.worth(cpu, memory, after) - parts as f32 / Gpu::WHOLE as f32;
            let loss = if mix.is_empty() { 0 } else { (loss * LOSS_UNITS + 0.5f32.copysign(loss)) as i32 };
            let free = self.picked(picked).next().map_or(0, |device| i64::from(device.free));
            let rank = if *order == Order::Spread { (-free, loss.into()) } else { (loss.into(), free) };
            if best.is_none_or(|(other, ..)| rank < other) {
                best = Some((rank, loss, parts, picked));
            }
        }
        let (_, loss, parts, picked) = best?;
        Some((Fit::new(*order, loss, self.share(asked, parts), self.instances as i32), picked))
    }

    /// The ways to pick devices that can differ: each run of suitable ones that begins at a new sort.
    fn options(&self, need: &Need) -> impl Iterator<Item = Picked> {
        let count = need.count();
        let devices = &self.devices;
        let suitable = move |at: &usize| need.parts(devices[*at]).is_some();
        let starts = (0..devices.len())
            .filter(move |at| suitable(at) && (*at == 0 || devices[*at] != devices[at - 1]));
        let run =
            move |start| (start..devices.len()).filter(suitable).take(count).fold(0, |run, at| run | 1 << at);
        let runs = starts.map(run).take_while(move |run: &Picked| run.count_ones() as usize == count);
        runs.chain((count == 0).then_some(0))
    }

    /// The thousandths of the host that would be reserved, in whatever asked for is then the scarcest.
    fn share(&self, asked: &Resources, parts: u64) -> i32 {
        let gpus = self.devices.len() as u64 * u64::from(Gpu::WHOLE);
        let free_gpus = self.devices.iter().map(|device| u64::from(device.free)).sum();
        let amounts = [
            (asked.cpu_millis, self.free.cpu_millis, self.cpu_millis),
            (asked.memory, self.free.memory, self.memory),
            (parts, free_gpus, gpus),
        ];
        let share = |(asked, free, all): (u64, u64, u64)| {
            ((all - free.saturating_sub(asked)) as f64 * 1000.0 / all as f64) as i32
        };
        amounts.into_iter().filter(|(asked, ..)| *asked > 0).map(share).max().unwrap_or(0)
    }
}

/// The nearest number of units with so few significant bits, and a bound on the amounts that give it.
fn round(amount: u64, unit: u64, bits: u32) -> (u64, u64) {
    let dropped = f64::MANTISSA_DIGITS - bits;
    let units = (amount as f64 / unit as f64).to_bits();
    let round = (f64::from_bits((units + (1 << (dropped - 1))) >> dropped << dropped) * unit as f64) as u64;
    (round, round.saturating_add((round >> bits) + 2))
}
