//! The result of placing a trace.

use serde::Serialize;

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
