//! Capacity planning: a list of tasks, placed in order on a list of nodes by the kernel's own engine.

mod file;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use moorline::{Error, Tier};
use moorline_kernel::base::{Identity, Name, NodeId};
use moorline_kernel::model::{Facts, Gpu, GpuAsk, Resources, RuntimeKind, Spec, Template, Usage};
use moorline_kernel::placement::{Ask, Choice, Engine, Listing, Spread};
use serde::Serialize;

/// Nodes, and tasks in their order of arrival.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    #[doc(hidden)]
    pub nodes: Vec<Row>,
    #[doc(hidden)]
    pub tasks: Vec<Row>,
}

/// What a node has, or what a task asks for.
#[doc(hidden)]
#[derive(Clone, Debug, Default)]
pub struct Row {
    pub name: String,
    pub cpu_millis: u64,
    pub memory: u64,
    pub gpus: u32,
    /// Of each device.
    pub gpu_millis: u32,
    /// A node's one model, or those that a task allows.
    pub models: Vec<String>,
}

/// What became of a trace.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Packing {
    /// Tasks that got a node.
    pub placed: usize,
    /// Tasks that fitted nowhere when they arrived.
    pub unplaced: usize,
    /// The share of all GPU capacity that is reserved at the end.
    pub gpu_allocation_percent: f64,
    /// The same for CPU.
    pub cpu_allocation_percent: f64,
    /// The same for memory.
    pub memory_allocation_percent: f64,
    /// The engine's speed, without reading and writing files.
    pub decisions_per_second: f64,
    /// For each task, the position of its node in the list, and the indexes of its devices there.
    #[serde(skip)]
    #[doc(hidden)]
    pub places: Vec<Option<(usize, Vec<usize>)>>,
}

impl Trace {
    /// Reads two CSV files. This blocks. The error lists every problem with its file and line.
    ///
    /// Nodes have the columns `sn`, `cpu_milli`, `memory_mib`, `gpu` and `model`. Tasks have `name`,
    /// `cpu_milli`, `memory_mib`, `num_gpu`, `gpu_milli` and, if they wish, `gpu_spec`.
    pub fn read(nodes: impl AsRef<Path>, tasks: impl AsRef<Path>) -> Result<Self, Error> {
        file::read(nodes.as_ref(), tasks.as_ref())
    }

    /// Places each task as a workload of one replica with default settings. None leaves or moves, and the
    /// nodes keep no reserve.
    pub fn pack(&self) -> Packing {
        self.pack_with(|engine, ask| engine.choose(ask, &mut Spread::default()).ok())
    }

    /// Where the tasks went, as CSV with the header `name,node,gpus`.
    ///
    /// # Panics
    ///
    /// It may, if the packing is of another trace.
    pub fn to_csv(&self, packing: &Packing) -> String {
        String::from_utf8(file::write(self, packing)).expect("every field is text")
    }

    #[doc(hidden)]
    pub fn pack_with(&self, mut decide: impl FnMut(&mut Engine, &Ask) -> Option<Choice>) -> Packing {
        // The engine matches a model by its words, and a trace by its whole name.
        let mut models = BTreeMap::new();
        let mut model = |name: &String| {
            let next = models.len();
            models.entry(name.to_lowercase()).or_insert(next).to_string()
        };
        let mut engine = Engine::default();
        let mut positions = BTreeMap::new();
        for (position, node) in self.nodes.iter().enumerate() {
            let (id, listing) = node.host(position, node.models.first().map(&mut model).unwrap_or_default());
            engine.set_host(id, listing, &Usage::NONE, |_| true);
            positions.insert(id, position);
        }
        let mut templates = BTreeMap::new();
        let mut workload = |(number, task): (usize, &Row)| {
            let shape = task.shape(task.models.iter().map(&mut model).collect());
            (
                Name::lossy(&number.to_string()),
                Arc::clone(templates.entry(shape).or_insert_with_key(template)),
            )
        };
        let workloads: Vec<_> = self.tasks.iter().enumerate().map(&mut workload).collect();

        let began = Instant::now();
        let place = |(name, template): &(Name, Arc<Template>)| {
            let ask = Ask::new(name, template);
            decide(&mut engine, &ask).inspect(|choice| engine.place(&ask, choice))
        };
        let choices: Vec<_> = workloads.iter().map(place).collect();
        let decisions_per_second = choices.len() as f64 / began.elapsed().as_secs_f64().max(1e-9);

        let placed =
            || self.tasks.iter().zip(&choices).filter(|(_, choice)| choice.is_some()).map(|(task, _)| task);
        let percent = |amount: fn(&Row) -> f64| {
            let used: f64 = placed().map(amount).sum();
            let all: f64 = self.nodes.iter().map(amount).sum();
            if used > 0.0 { used * 100.0 / all } else { 0.0 }
        };
        let place = |Choice { node, gpus, .. }: &Choice| {
            (
                positions[node],
                gpus.iter().map(|slice| slice.device.parse().expect("it was numbered")).collect(),
            )
        };
        Packing {
            placed: placed().count(),
            unplaced: choices.len() - placed().count(),
            gpu_allocation_percent: percent(|row| f64::from(row.gpus * row.gpu_millis)),
            cpu_allocation_percent: percent(|row| row.cpu_millis as f64),
            memory_allocation_percent: percent(|row| row.memory as f64),
            decisions_per_second,
            places: choices.iter().map(|choice| choice.as_ref().map(place)).collect(),
        }
    }
}

impl Row {
    fn resources(&self) -> Resources {
        Resources { cpu_millis: self.cpu_millis, memory: self.memory, custom: BTreeMap::new() }
    }

    fn shape(&self, models: Vec<String>) -> (Resources, Option<GpuAsk>) {
        let gpu = GpuAsk { count: self.gpus, millis: self.gpu_millis, memory: 0, models };
        (self.resources(), (self.gpus > 0).then_some(gpu))
    }

    fn host(&self, position: usize, model: String) -> (NodeId, Listing) {
        let name = Name::lossy(&self.name);
        let none = Name::lossy("none");
        let gpu = |index: u32| Gpu { id: Name::lossy(&index.to_string()), model: model.clone(), memory: 0 };
        let facts = Facts {
            capacity: self.resources(),
            gpus: (0..self.gpus).map(gpu).collect(),
            runtimes: [RuntimeKind::Process].into(),
            ..Facts::new(name.clone(), none.clone(), none)
        };
        let id = Identity::from_secret(blake3::hash(&position.to_le_bytes()).as_bytes()).id();
        (
            id,
            Listing { name, tier: Tier::Paired, facts: Arc::new(facts), labels: BTreeMap::new(), open: true },
        )
    }
}

fn template((resources, gpu): &(Resources, Option<GpuAsk>)) -> Arc<Template> {
    let mut spec = Spec::new(Name::lossy("task"), RuntimeKind::Process);
    let template = spec.template_mut();
    template.resources = resources.clone();
    template.gpu = gpu.clone();
    spec.template
}
