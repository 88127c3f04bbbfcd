//! A trace as the placement engine sees it: its nodes as hosts, and each task as a workload of one replica.

use std::collections::BTreeMap;
use std::sync::Arc;

use moorline_kernel::base::{Name, NodeId};
use moorline_kernel::model::{GpuAsk, Resources, RuntimeKind, Spec, Template, Usage};
use moorline_kernel::placement::{Choice, Engine};

use super::row::Row;

/// A node's position in its list, and the indexes of devices there.
pub(super) type Place = (usize, Vec<usize>);

pub(super) struct Stage {
    pub engine: Engine,
    /// For each task. Tasks of one shape share their template.
    pub workloads: Vec<(Name, Arc<Template>)>,
    positions: BTreeMap<NodeId, usize>,
}

impl Stage {
    pub fn new(nodes: &[Row], tasks: &[Row]) -> Self {
        // The engine matches a model by its words, and a trace by its whole name.
        let mut models = BTreeMap::new();
        let mut model = |name: &String| {
            let next = models.len();
            models.entry(name.to_lowercase()).or_insert(next).to_string()
        };
        let mut engine = Engine::default();
        let mut positions = BTreeMap::new();
        for (position, node) in nodes.iter().enumerate() {
            let (id, listing) = node.host(position, node.models.first().map(&mut model).unwrap_or_default());
            engine.set_host(id, listing, &Usage::NONE, |_| true);
            positions.insert(id, position);
        }
        let mut templates = BTreeMap::new();
        let mut workloads = Vec::new();
        for (number, task) in tasks.iter().enumerate() {
            let shape = task.shape(task.models.iter().map(&mut model).collect());
            let template = templates.entry(shape).or_insert_with_key(template);
            workloads.push((Name::lossy(&number.to_string()), Arc::clone(template)));
        }
        Self { engine, workloads, positions }
    }

    pub fn place_of(&self, choice: &Choice) -> Place {
        let devices = choice.gpus.iter().map(|slice| slice.device.parse().expect("it was numbered"));
        (self.positions[&choice.node], devices.collect())
    }
}

fn template((resources, gpu): &(Resources, Option<GpuAsk>)) -> Arc<Template> {
    let mut spec = Spec::new(Name::lossy("task"), RuntimeKind::Process);
    let template = spec.template_mut();
    template.resources = resources.clone();
    template.gpu = gpu.clone();
    spec.template
}
