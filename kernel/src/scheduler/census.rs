//! Counts over all workloads, which tell a waiting one whether a search for room can come to anything.

use std::collections::BTreeMap;

use crate::limits;
use crate::model::Priority;

#[derive(Debug, Default)]
pub(crate) struct Census {
    /// Workloads by priority.
    levels: BTreeMap<i32, usize>,
    /// Workloads whose instances end by themselves.
    finite: usize,
    holds: usize,
    /// The holds of workloads that do not preempt, by priority. Such a hold may last for ever.
    patient: BTreeMap<i32, usize>,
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

    pub fn count_holds(&mut self, priority: Priority, less: usize, more: usize) {
        self.holds = self.holds + more - less;
        if !priority.preempt {
            recount(&mut self.patient, priority.level, less, more);
        }
    }

    pub fn has_finite(&self) -> bool {
        self.finite > 0
    }

    /// Whether there is any work that a workload of this priority could hold room against.
    pub fn may_hold(&self, level: i32, overtaken: bool) -> bool {
        self.levels.range(..level).next().is_some() || (overtaken && self.has_finite())
    }

    /// How many more holds such a workload may take. One that preempts has the limit to itself.
    pub fn holds_left(&self, priority: Priority) -> usize {
        let taken = self.patient.range(priority.level..).filter(|_| !priority.preempt);
        limits::HOLDS.saturating_sub(taken.map(|(_, count)| count).sum())
    }

    pub fn has_holds(&self) -> bool {
        self.holds > 0
    }
}
