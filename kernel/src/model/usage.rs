//! What the instances on a host hold, and whether one more fits.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cached, Facts, Gpu, GpuAsk, Resources, Shortfall, Slice, Template};
use crate::base::Name;
use crate::limits;

/// What one instance, or one claim, holds on its host.
#[derive(Clone, Copy, Debug)]
pub struct Reservation<'a> {
    pub workload: &'a Name,
    pub template: &'a Template,
    pub gpus: &'a [Slice],
}

/// What the instances on one host hold between them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub reserved: Resources,
    pub instances: u32,
    /// The claims among those. One that waits for its children has given up its slot.
    pub jobs: u32,
    /// Parts, by device.
    gpus: BTreeMap<Name, u64>,
    ports: BTreeMap<u16, u64>,
    /// Instances by their package, or by each of their layers and its architecture. They share one copy.
    packages: BTreeMap<(Option<Name>, Cached), u64>,
    /// Instances by workload, and by each workload that they must be apart from.
    residents: BTreeMap<Name, u64>,
    repelled: BTreeMap<Name, u64>,
    weight: usize,
}

/// Adds or takes away. A count of zero has no entry.
fn tally<K: Ord + Clone>(counts: &mut BTreeMap<K, u64>, key: &K, amount: u64, add: bool) {
    match counts.get_mut(key) {
        _ if amount == 0 => {}
        None if add => _ = counts.insert(key.clone(), amount),
        Some(count) if add => *count = count.wrapping_add(amount),
        Some(count) if *count != amount => *count = count.wrapping_sub(amount),
        _ => _ = counts.remove(key),
    }
}

fn code_of(template: &Template) -> impl Iterator<Item = (Option<Name>, Cached)> {
    let variants = template.image().into_iter().flat_map(|image| &image.variants);
    let layers =
        variants.flat_map(|(arch, variant)| variant.cached().map(|layer| (Some(arch.clone()), layer)));
    template.package.iter().map(|package| (None, Cached::from(&**package))).chain(layers)
}

impl Usage {
    pub const NONE: Self = Self {
        reserved: Resources { cpu_millis: 0, memory: 0, custom: BTreeMap::new() },
        instances: 0,
        jobs: 0,
        gpus: BTreeMap::new(),
        ports: BTreeMap::new(),
        packages: BTreeMap::new(),
        residents: BTreeMap::new(),
        repelled: BTreeMap::new(),
        weight: 0,
    };

    pub fn free(&self, capacity: &Resources) -> Resources {
        let left = |(name, count): (&Name, &u64)| {
            (name.clone(), count.saturating_sub(self.reserved.custom.get(name).copied().unwrap_or(0)))
        };
        Resources {
            cpu_millis: capacity.cpu_millis.saturating_sub(self.reserved.cpu_millis),
            memory: capacity.memory.saturating_sub(self.reserved.memory),
            custom: capacity.custom.iter().map(left).collect(),
        }
    }

    pub fn has(&self, workload: &Name) -> bool {
        self.residents.contains_key(workload)
    }

    /// The devices of which any part is held.
    pub fn devices(&self) -> impl Iterator<Item = &Name> {
        self.gpus.keys()
    }

    pub fn free_parts(&self, gpu: &Gpu) -> u32 {
        u64::from(Gpu::WHOLE).saturating_sub(self.gpus.get(&gpu.id).copied().unwrap_or(0)) as u32
    }

    /// The first thing that one more instance would lack, whichever devices it took.
    pub fn shortfall(&self, facts: &Facts, workload: &Name, template: &Template) -> Option<Shortfall> {
        let has_gpus = |ask: &GpuAsk| {
            let fits =
                |gpu: &&Gpu| ask.parts_of(&gpu.model, gpu.memory).is_some_and(|p| p <= self.free_parts(gpu));
            facts.gpus.iter().filter(fits).count() >= ask.count as usize
        };
        self.lack(&facts.capacity, template, template.gpu.as_ref().is_none_or(has_gpus))
            .or_else(|| self.conflict(facts, workload, template))
    }

    /// The same, on the very devices that the reservation names.
    pub fn shortfall_of(&self, facts: &Facts, reservation: Reservation) -> Option<Shortfall> {
        let Reservation { workload, template, gpus } = reservation;
        let fits = |(position, slice): (usize, &Slice)| {
            let enough = |gpu: &Gpu| {
                let needed = template.gpu.as_ref().and_then(|ask| ask.parts_of(&gpu.model, gpu.memory));
                needed.is_some_and(|needed| (needed..=self.free_parts(gpu)).contains(&slice.parts))
            };
            facts.gpus.iter().any(|gpu| gpu.id == slice.device && enough(gpu))
                && gpus[..position].iter().all(|earlier| earlier.device != slice.device)
        };
        let count = template.gpu.as_ref().map_or(0, |ask| ask.count as usize);
        self.lack(&facts.capacity, template, gpus.len() == count && gpus.iter().enumerate().all(fits))
            .or_else(|| self.conflict(facts, workload, template))
    }

    fn lack(&self, capacity: &Resources, template: &Template, has_gpus: bool) -> Option<Shortfall> {
        let used = &self.reserved;
        let asked = &template.resources;
        let count = |of: &Resources, name| of.custom.get(name).copied().unwrap_or(0);
        let short = |name| count(asked, name) > count(capacity, name).saturating_sub(count(used, name));
        if !has_gpus {
            Some(Shortfall::Gpu)
        } else if asked.cpu_millis > capacity.cpu_millis.saturating_sub(used.cpu_millis) {
            Some(Shortfall::Cpu)
        } else if asked.memory > capacity.memory.saturating_sub(used.memory) {
            Some(Shortfall::Memory)
        } else {
            asked.custom.keys().find(|name| short(*name)).cloned().map(Shortfall::Custom)
        }
    }

    /// What is in the way, other than an amount that each instance reserves for itself.
    pub fn conflict(&self, facts: &Facts, workload: &Name, template: &Template) -> Option<Shortfall> {
        if let Some(port) = template.fixed_ports().find(|port| self.ports.contains_key(port)) {
            Some(Shortfall::Port(port))
        } else if let Some(other) = template.placement.apart_from.iter().find(|other| self.has(other)) {
            Some(Shortfall::Apart(other.clone()))
        } else if self.repelled.contains_key(workload) {
            Some(Shortfall::Repelled)
        } else if self.instances >= limits::INSTANCES_PER_HOST
            || self.weight + template.weight() > limits::TEMPLATE_BYTES_PER_HOST
        {
            Some(Shortfall::Instances)
        } else if template.code_blobs().next().is_some()
            && self.cached_with(template, &facts.arch) > facts.code.cache
        {
            Some(Shortfall::Cache)
        } else {
            None
        }
    }

    fn cached_with(&self, template: &Template, arch: &Name) -> u64 {
        let held = self.packages.keys().filter(|(of, _)| of.as_ref().is_none_or(|of| of == arch));
        let all = BTreeSet::from_iter(held.map(|(_, cached)| *cached).chain(template.cached(arch)));
        all.iter().fold(0, |sum, cached| sum.saturating_add(cached.bytes))
    }

    pub fn add(&mut self, reservation: Reservation) {
        self.change(reservation, true);
    }

    pub fn remove(&mut self, reservation: Reservation) {
        self.change(reservation, false);
    }

    /// An adopted instance may be more than its host has room for. Sums wrap, so that it can leave again.
    fn change(&mut self, Reservation { workload, template, gpus }: Reservation, add: bool) {
        let step = if add { u64::wrapping_add } else { u64::wrapping_sub };
        let reserved = &mut self.reserved;
        let asked = &template.resources;
        reserved.cpu_millis = step(reserved.cpu_millis, asked.cpu_millis);
        reserved.memory = step(reserved.memory, asked.memory);
        self.instances = step(self.instances.into(), 1) as u32;
        self.jobs = step(self.jobs.into(), template.is_job().into()) as u32;
        self.weight = step(self.weight as u64, template.weight() as u64) as usize;
        for (name, count) in asked.custom.iter() {
            tally(&mut reserved.custom, name, *count, add);
        }
        for slice in gpus.iter() {
            tally(&mut self.gpus, &slice.device, slice.parts.into(), add);
        }
        for port in template.fixed_ports() {
            tally(&mut self.ports, &port, 1, add);
        }
        for code in code_of(template) {
            tally(&mut self.packages, &code, 1, add);
        }
        tally(&mut self.residents, workload, 1, add);
        for other in template.placement.apart_from.iter() {
            tally(&mut self.repelled, other, 1, add);
        }
    }
}
