//! Capacity planning: a list of tasks, placed in order on a list of nodes by the kernel's own engine.

mod file;
mod free;
mod packing;
mod replay;
mod row;
mod stage;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use moorline::Error;
use moorline_kernel::base::Name;
use moorline_kernel::model::Template;
use moorline_kernel::placement::{Ask, Choice, Engine, Spread};

pub use self::packing::Packing;
pub use self::replay::{Replay, TimedTrace, Waits};
pub use self::row::Row;
use self::stage::Stage;

/// Nodes, and tasks in their order of arrival.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    #[doc(hidden)]
    pub nodes: Vec<Row>,
    #[doc(hidden)]
    pub tasks: Vec<Row>,
}

impl Trace {
    /// Reads two CSV files. This blocks. The error lists every problem with its file and line.
    ///
    /// Nodes have the columns `sn`, `cpu_milli`, `memory_mib`, `gpu` and `model`. Tasks have `name`,
    /// `cpu_milli`, `memory_mib`, `num_gpu`, `gpu_milli` and, if they wish, `gpu_spec`.
    pub fn read(nodes: impl AsRef<Path>, tasks: impl AsRef<Path>) -> Result<Self, Error> {
        let (nodes, tasks) = file::read(nodes.as_ref(), tasks.as_ref(), false)?;
        Ok(Self { nodes, tasks })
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
        String::from_utf8(file::write(&self.nodes, &self.tasks, packing)).expect("every field is text")
    }

    #[doc(hidden)]
    pub fn pack_with(&self, mut decide: impl FnMut(&mut Engine, &Ask) -> Option<Choice>) -> Packing {
        let mut stage = Stage::new(&self.nodes, &self.tasks);
        let began = Instant::now();
        let place = |(name, template): &(Name, Arc<Template>)| {
            let ask = Ask::new(name, template);
            decide(&mut stage.engine, &ask).inspect(|choice| stage.engine.place(&ask, choice))
        };
        let choices: Vec<_> = stage.workloads.iter().map(place).collect();
        let decisions_per_second = choices.len() as f64 / began.elapsed().as_secs_f64().max(1e-9);

        let placed =
            || self.tasks.iter().zip(&choices).filter(|(_, choice)| choice.is_some()).map(|(task, _)| task);
        let percent = |amount: fn(&Row) -> f64| {
            let used: f64 = placed().map(amount).sum();
            let all: f64 = self.nodes.iter().map(amount).sum();
            if used > 0.0 { used * 100.0 / all } else { 0.0 }
        };
        Packing {
            placed: placed().count(),
            unplaced: choices.len() - placed().count(),
            gpu_allocation_percent: percent(|row| f64::from(row.gpus * row.gpu_millis)),
            cpu_allocation_percent: percent(|row| row.cpu_millis as f64),
            memory_allocation_percent: percent(|row| row.memory as f64),
            decisions_per_second,
            places: choices.iter().map(|choice| Some(stage.place_of(choice.as_ref()?))).collect(),
        }
    }
}
