//! What a workload reserves, and where it may run.

use moorline_kernel::model::{GpuAsk, Strategy, Template, Tier};

use super::Workload;
use crate::files::units::{cpu_millis, gpu_amount};

fn gpu(template: &mut Template) -> &mut GpuAsk {
    template.gpu.get_or_insert_with(|| GpuAsk { count: 1, ..GpuAsk::default() })
}

impl Workload {
    /// Reserves cores.
    pub fn cpu(self, cores: f64) -> Self {
        self.edit(|template, mistakes| {
            template.resources.cpu_millis = mistakes.note(cpu_millis(cores)).unwrap_or(0)
        })
    }

    /// Reserves bytes of memory.
    pub fn memory(self, bytes: u64) -> Self {
        self.edit(|template, _| template.resources.memory = bytes)
    }

    /// Reserves some of a resource that hosts declare, such as `slots`.
    pub fn resource(self, name: &str, count: u64) -> Self {
        self.edit(|template, mistakes| _ = template.resources.custom.insert(mistakes.name(name), count))
    }

    /// Reserves a share of one GPU, such as 0.25, or a whole number of them. The instance finds its
    /// devices in `CUDA_VISIBLE_DEVICES` and in [`Context::gpus`](crate::Context::gpus).
    pub fn gpu(self, devices: f64) -> Self {
        self.edit(|template, mistakes| match mistakes.note(gpu_amount(devices)) {
            Some((0, _)) | None => template.gpu = None,
            Some(amount) => (gpu(template).count, gpu(template).millis) = amount,
        })
    }

    /// Reserves this many bytes of one GPU. Beside whole devices, it is the least that each must have.
    pub fn gpu_memory(self, bytes: u64) -> Self {
        self.edit(|template, _| gpu(template).memory = bytes)
    }

    /// Takes only GPUs whose model has these words, such as `A10`. Repeatable, for a choice of models.
    pub fn gpu_model(self, model: impl Into<String>) -> Self {
        self.edit(|template, _| gpu(template).models.push(model.into()))
    }

    /// The lowest tier to run on. Nothing is placed below `paired`, whatever this says.
    pub fn min_tier(self, tier: Tier) -> Self {
        self.edit(|template, _| template.placement.min_tier = tier)
    }

    /// Runs only where the rule holds: `os == linux`, `zone in eu-1, eu-2`, `memory.total >= 16GiB`,
    /// `disk exists`, or with `!=`, `not in` or `not exists`. `operator:zone == eu-1` counts only a label
    /// that the operator set.
    pub fn require(self, rule: &str) -> Self {
        self.edit(|template, mistakes| template.placement.require.extend(mistakes.note(rule.parse())))
    }

    /// Prefers hosts where the rule holds. The host that meets the most such rules wins.
    pub fn prefer(self, rule: &str) -> Self {
        self.edit(|template, mistakes| template.placement.prefer.extend(mistakes.note(rule.parse())))
    }

    /// Runs only on the host with this name or id.
    pub fn host(self, host: impl std::fmt::Display) -> Self {
        self.edit(|template, mistakes| template.placement.host = Some(mistakes.name(&host.to_string())))
    }

    /// Is placed only on a host that has a replica of that workload. Repeatable.
    pub fn together_with(self, workload: &str) -> Self {
        self.edit(|template, mistakes| template.placement.together_with.push(mistakes.name(workload)))
    }

    /// Never shares a host with that workload. With its own name, no host gets two replicas. Repeatable.
    pub fn apart_from(self, workload: &str) -> Self {
        self.edit(|template, mistakes| template.placement.apart_from.push(mistakes.name(workload)))
    }

    /// Spreads replicas over the values of a label, and only then over hosts.
    pub fn spread(self, label: impl Into<String>) -> Self {
        self.edit(|template, _| template.placement.spread = Some(label.into()))
    }

    /// Spreads its replicas together with those of every other workload in this group.
    pub fn spread_group(self, group: &str) -> Self {
        self.edit(|template, mistakes| template.placement.spread_group = Some(mistakes.name(group)))
    }

    /// By default, GPU work packs and other work spreads.
    pub fn strategy(self, strategy: Strategy) -> Self {
        self.edit(|template, _| template.placement.strategy = Some(strategy))
    }

    /// Higher goes first, and has room held for it while it waits; 0 by default. Changing it restarts nothing.
    pub fn priority(mut self, priority: i32) -> Self {
        self.spec.priority.level = priority;
        self
    }

    /// Whether it may have work of a lower priority stopped, when it fits nowhere; no by default.
    pub fn preempt(mut self, preempt: bool) -> Self {
        self.spec.priority.preempt = preempt;
        self
    }

    /// Whether it may be stopped for work of a higher priority that asks to preempt; yes by default.
    pub fn preemptible(mut self, preemptible: bool) -> Self {
        self.spec.priority.preemptible = preemptible;
        self
    }
}
