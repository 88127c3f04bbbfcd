//! A host as one request sees it: as it is and, if room is held there, as it will be once each holder has
//! arrived, and once all have.
//!
//! A request must fit every one of these. So small work can use a held host in the meantime, as long as the
//! holders still fit beside it afterwards.

use std::collections::BTreeSet;
use std::ops::Range;

use super::ask::Ask;
use super::hold::Hold;
use super::host::Host;
use super::mix::Mix;
use super::room::{Need, Room};
use super::score::Objection;
use crate::api::Lack;
use crate::base::{Name, units};
use crate::model::{Fence, Gpu, GpuAsk, Reservation, Resources, Shortfall, Slice, Usage};

pub(super) struct Outlook<'a> {
    host: &'a Host,
    ask: &'a Ask<'a>,
    /// The first is the present.
    usages: Vec<Usage>,
    /// The instances that each of the usages is already without.
    gone: Vec<Vec<Fence>>,
    /// Whom each of the later usages is for.
    holders: Vec<&'a Name>,
}

impl<'a> Outlook<'a> {
    pub fn new(host: &'a Host, ask: &'a Ask<'a>) -> Self {
        let binding = || host.holds.iter().filter(|hold| hold.binds(ask));
        let mut holders = Vec::from_iter(binding().map(|hold| &hold.workload).collect::<BTreeSet<_>>());
        let each = holders.len();
        holders.extend(holders.first().copied().filter(|_| each > 1));
        let usages = vec![host.usage.clone(); holders.len() + 1];
        let gone = vec![Vec::new(); holders.len() + 1];
        let mut outlook = Self { host, ask, usages, gone, holders };
        for hold in binding() {
            let own = 1 + outlook
                .holders
                .iter()
                .position(|holder| **holder == hold.workload)
                .expect("it was listed");
            outlook.fulfil(hold, own..own + 1);
            outlook.fulfil(hold, each + 1..outlook.usages.len());
        }
        if let Some((_, fence, reservation)) = ask.frees.filter(|(node, ..)| *node == host.id) {
            outlook.lose(fence, reservation);
        }
        outlook
    }

    /// Takes the hold's replica to have arrived already.
    pub fn assume(&mut self, hold: &Hold) {
        self.fulfil(hold, 0..self.usages.len());
    }

    /// Has the hold's instances leave, and its replica arrive, in these of the usages.
    fn fulfil(&mut self, hold: &Hold, which: Range<usize>) {
        for (usage, gone) in self.usages[which.clone()].iter_mut().zip(&mut self.gone[which]) {
            for leaving in &hold.leaving {
                if !gone.contains(&leaving.fence) {
                    gone.push(leaving.fence);
                    usage.remove(leaving.reservation());
                }
            }
            usage.add(hold.reservation());
        }
    }

    pub fn has(&self, fence: Fence) -> bool {
        !self.gone[0].contains(&fence)
    }

    pub fn lose(&mut self, fence: Fence, reservation: Reservation) {
        for usage in self.each_with(fence) {
            usage.remove(reservation);
        }
    }

    /// Undoes `lose`.
    pub fn keep(&mut self, fence: Fence, reservation: Reservation) {
        for usage in self.each_with(fence) {
            usage.add(reservation);
        }
    }

    fn each_with(&mut self, fence: Fence) -> impl Iterator<Item = &mut Usage> {
        self.usages
            .iter_mut()
            .zip(&self.gone)
            .filter(move |(_, gone)| !gone.contains(&fence))
            .map(|(usage, _)| usage)
    }

    pub fn check(&self) -> Result<(), Objection> {
        let Ask { workload, template, .. } = *self.ask;
        let facts = &self.host.listing.facts;
        if let Some(lack) = self.usages[0].shortfall(facts, workload, template) {
            return Err(Objection::Short(lack));
        }
        let Some(first) = self.holders.first() else { return Ok(()) };
        // It has to be the same devices in all of them.
        let enough = |ask: &GpuAsk| {
            let fits = |(gpu, free): &(&Gpu, u32)| {
                ask.parts_of(&gpu.model, gpu.memory).is_some_and(|parts| parts <= *free)
            };
            let free = self.host.devices_under(&self.usages).map(|device| device.free);
            facts.gpus.iter().zip(free).filter(fits).count() >= ask.count as usize
        };
        let mut futures = self.usages[1..].iter().zip(&self.holders);
        let holder = futures
            .find(|(usage, _)| usage.shortfall(facts, workload, template).is_some())
            .map(|future| future.1);
        let holder = holder.or((!template.gpu.iter().all(enough)).then_some(first));
        holder.map_or(Ok(()), |holder| Err(Objection::Held((*holder).clone())))
    }

    pub fn room_now(&self) -> Room {
        self.host.room_under(&self.usages[..1])
    }

    /// For a request that has passed the check.
    pub fn devices(&self, mix: &Mix, need: &Need) -> Vec<Slice> {
        self.host.pick_devices(mix, need, &self.host.room_under(&self.usages), &self.usages)
    }

    pub fn lacks(&self) -> Vec<Lack> {
        let template = self.ask.template;
        let facts = &self.host.listing.facts;
        let usage = &self.usages[0];
        let asked = &template.resources;
        let free = usage.free(&facts.capacity);
        let kept = &facts.reserve;
        let lack =
            |resource: &str, [needed, free, kept]: [u64; 3], scale: f64, show: &dyn Fn(u64) -> String| {
                let kept =
                    if kept > 0 { format!(", and keeps {} for itself", show(kept)) } else { String::new() };
                let message = format!("needs {resource} {}; it has {} free{kept}", show(needed), show(free));
                let [needed, free] = [needed, free].map(|amount| amount as f64 / scale);
                (needed > free).then(|| Lack { resource: resource.into(), needed, free, message })
            };
        let cores = |millis| (millis as f64 / 1000.0).to_string();
        let plain = |count: u64| count.to_string();
        let custom = asked.custom.iter().filter_map(|(name, count)| {
            let of = |resources: &Resources| resources.custom.get(name).copied().unwrap_or(0);
            lack(name, [*count, of(&free), of(kept)], 1.0, &plain)
        });
        let cpu = lack("cpu", [asked.cpu_millis, free.cpu_millis, kept.cpu_millis], 1000.0, &cores);
        let memory = lack("memory", [asked.memory, free.memory, kept.memory], 1.0, &units::size);
        let short_of_gpus = usage.shortfall(facts, self.ask.workload, template) == Some(Shortfall::Gpu);
        let gpu = template.gpu.as_ref().filter(|_| short_of_gpus).map(|ask| self.gpu_lack(ask));
        gpu.into_iter().chain(cpu).chain(memory).chain(custom).collect()
    }

    fn gpu_lack(&self, ask: &GpuAsk) -> Lack {
        let all = &self.host.listing.facts.gpus;
        let usage = &self.usages[0];
        let models = || all.iter().filter(|gpu| ask.takes(&gpu.model));
        let share = |gpu: &Gpu| f64::from(usage.free_parts(gpu)) / f64::from(Gpu::WHOLE);
        let bytes = models().map(|gpu| (share(gpu) * gpu.memory as f64) as u64).max().unwrap_or(0);
        let fits = |gpu: &&Gpu| {
            ask.parts_of(&gpu.model, gpu.memory).is_some_and(|parts| parts <= usage.free_parts(gpu))
        };
        let (resource, needed, free, has) = if models().next().is_none() {
            let has = all
                .first()
                .map_or("no GPU".into(), |gpu| format!("only other models, such as {}", gpu.model));
            ("gpu", f64::from(ask.count * if ask.millis == 0 { 1000 } else { ask.millis }) / 1000.0, 0.0, has)
        } else if ask.memory > bytes {
            (
                "gpu_memory",
                ask.memory as f64,
                bytes as f64,
                format!("at most {} free on one", units::size(bytes)),
            )
        } else if ask.count == 1 {
            let most = (models().map(share).fold(0.0, f64::max) * 1000.0).floor() / 1000.0;
            ("gpu", f64::from(ask.millis) / 1000.0, most, format!("at most {most} free on one"))
        } else {
            let count = models().filter(fits).count();
            ("gpu", f64::from(ask.count), count as f64, format!("{count} free"))
        };
        Lack { resource: resource.into(), needed, free, message: format!("needs {ask}; it has {has}") }
    }
}
