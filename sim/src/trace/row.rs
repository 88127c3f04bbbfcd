//! One node or task of a trace, and what the placement engine is told of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use moorline::Tier;
use moorline_kernel::base::{Identity, Name, NodeId};
use moorline_kernel::model::{Facts, Gpu, GpuAsk, IsolationInfo, Resources, RuntimeKind};
use moorline_kernel::placement::Listing;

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
    /// In seconds. Only a replay has them.
    pub arrives: u64,
    pub runs_for: u64,
}

impl Row {
    fn resources(&self) -> Resources {
        Resources { cpu_millis: self.cpu_millis, memory: self.memory, custom: BTreeMap::new() }
    }

    pub(super) fn shape(&self, models: Vec<String>) -> (Resources, Option<GpuAsk>) {
        let gpu = GpuAsk { count: self.gpus, millis: self.gpu_millis, memory: 0, models };
        (self.resources(), (self.gpus > 0).then_some(gpu))
    }

    pub(super) fn host(&self, position: usize, model: String) -> (NodeId, Listing) {
        let name = Name::lossy(&self.name);
        let none = Name::lossy("none");
        let gpu = |index: u32| Gpu { id: Name::lossy(&index.to_string()), model: model.clone(), memory: 0 };
        let facts = Facts {
            capacity: self.resources(),
            gpus: (0..self.gpus).map(gpu).collect(),
            runtimes: [RuntimeKind::Process].into(),
            isolation: Some(Box::new(IsolationInfo::able())),
            ..Facts::new(name.clone(), none.clone(), none)
        };
        let id = Identity::from_secret(blake3::hash(&position.to_le_bytes()).as_bytes()).id();
        (
            id,
            Listing { name, tier: Tier::Paired, facts: Arc::new(facts), labels: BTreeMap::new(), open: true },
        )
    }
}
