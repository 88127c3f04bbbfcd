use std::sync::Arc;

use moorline_kernel::base::Name;
use moorline_kernel::model::{Facts, RuntimeKind, Tier};

use super::{Declared, Settings};
use crate::mistakes::Mistakes;
use crate::runtime::{DynRuntime, Runtime};

/// A host inside the controller's process: an adapter for a device or service that cannot run Moorline.
///
/// It has a key of its own, derived from its controller's key and its name, and is placed on like any
/// host. It has no capacity until it is given some, so only work that reserves nothing fits.
///
/// ```
/// # async fn example(sign: impl moorline::Runtime) -> moorline::Result<()> {
/// use moorline::{Node, Seed, Tier, Workload};
///
/// let seed = Seed::new("lobby", Tier::Paired).runtime("sign", sign);
/// let node = Node::controller("state").seed(seed).start().await?;
/// node.plane().apply(Workload::custom("greeting", "sign").args(["Welcome"])).await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct Seed {
    pub(super) tier: Tier,
    pub(super) runtimes: Vec<(RuntimeKind, Arc<dyn DynRuntime>)>,
    pub(super) mistakes: Mistakes,
    settings: Settings,
    os: Name,
    arch: Name,
}

impl Seed {
    /// A Seed under the operator's name and tier. A peer list leaves that tier alone unless it lists
    /// the Seed's key, and [`set_tier`](crate::Plane::set_tier) outlasts it until it is changed here.
    pub fn new(name: &str, tier: Tier) -> Self {
        let mut mistakes = Mistakes::default();
        let settings = Settings { name: Some(mistakes.name(name)), ..Settings::default() };
        Self {
            tier,
            runtimes: Vec::new(),
            mistakes,
            settings,
            os: Name::lossy("none"),
            arch: Name::lossy("none"),
        }
    }

    /// Runs the workloads that name this runtime.
    pub fn runtime(mut self, name: &str, runtime: impl Runtime) -> Self {
        self.runtimes.push((RuntimeKind::Custom(self.mistakes.name(name)), Arc::new(runtime)));
        self
    }

    /// Sets a label. The keys `os` and `arch` set those facts, which are otherwise `none`.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        match (key.into(), value.into()) {
            (key, value) if key == "os" => self.os = self.mistakes.name(&value),
            (key, value) if key == "arch" => self.arch = self.mistakes.name(&value),
            (key, value) => _ = self.settings.labels.insert(key, value),
        }
        self
    }

    /// Sets capacity, as [`NodeBuilder::capacity`](crate::NodeBuilder::capacity) does.
    pub fn capacity(mut self, capacity: &str) -> Self {
        self.mistakes.note(self.settings.capacity.set(capacity));
        self
    }

    /// Sets how many jobs it runs at once, as [`NodeBuilder::concurrency`](crate::NodeBuilder::concurrency) does.
    pub fn concurrency(mut self, jobs: u32) -> Self {
        self.settings.concurrency = Some(jobs);
        self
    }

    /// Declares a GPU, as [`NodeBuilder::gpu`](crate::NodeBuilder::gpu) does.
    pub fn gpu(mut self, gpu: &str) -> Self {
        self.settings.gpus.extend(self.mistakes.note(Declared::parse(gpu)));
        self
    }

    pub(super) fn facts(&self) -> Facts {
        let runtimes = self.runtimes.iter().map(|(kind, _)| kind.clone()).collect();
        self.settings
            .facts(Facts { runtimes, ..Facts::new(Name::lossy(""), self.os.clone(), self.arch.clone()) })
    }
}

impl std::fmt::Debug for Seed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Seed").field("tier", &self.tier).field("facts", &self.facts()).finish()
    }
}
