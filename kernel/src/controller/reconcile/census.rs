//! Counts over all workloads, which tell a waiting one whether a search for room can come to anything.

use std::collections::BTreeMap;

#[derive(Debug, Default)]
pub(super) struct Census {
    /// Workloads by priority.
    levels: BTreeMap<i32, usize>,
    /// Workloads whose instances end by themselves.
    finite: usize,
    /// Holds by priority.
    holds: BTreeMap<i32, usize>,
}

fn recount(counts: &mut BTreeMap<i32, usize>, level: i32, less: usize, more: usize) {
    if less != more {
        let count = counts.remove(&level).unwrap_or(0) + more - less;
        counts.extend((count > 0).then_some((level, count)));
    }
}

impl Census {
    pub fn count_workload(&mut self, level: i32, finite: bool, present: bool) {
        recount(&mut self.levels, level, usize::from(!present), usize::from(present));
        self.finite = self.finite + usize::from(finite && present) - usize::from(finite && !present);
    }

    pub fn count_holds(&mut self, level: i32, less: usize, more: usize) {
        recount(&mut self.holds, level, less, more);
    }

    pub fn has_finite(&self) -> bool {
        self.finite > 0
    }

    /// Whether there is any work that a workload of this priority could hold room against.
    pub fn may_hold(&self, level: i32, overtaken: bool) -> bool {
        self.levels.range(..level).next().is_some() || (overtaken && self.has_finite())
    }

    /// The holds at this priority and above.
    pub fn holds_from(&self, level: i32) -> usize {
        self.holds.range(level..).map(|(_, count)| count).sum()
    }

    pub fn has_holds(&self) -> bool {
        !self.holds.is_empty()
    }
}
