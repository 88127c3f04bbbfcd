//! An application's say in where work goes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use moorline_kernel::placement::Candidate;

use super::NodeBuilder;

/// These hooks run on whichever controller leads, so give every controller the same. They must not block.
/// They are also asked by `explain`, a dry run and `rebalance`, and may be asked twice about one placement.
/// Calling one of these methods again adds a hook.
impl NodeBuilder {
    /// Leaves out the hosts for which `filter` is false, or panics. It must depend only on the candidate,
    /// because waiting work is looked at again only when a host or the workload changes.
    pub fn placement_filter(
        mut self,
        filter: impl Fn(&Candidate<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        let earlier = self.hooks.filter.take();
        self.hooks.filter = Some(Arc::new(move |candidate| {
            earlier.iter().all(|earlier| earlier(candidate)) && guarded(|| filter(candidate)).unwrap_or(false)
        }));
        self
    }

    /// Ranks hosts: the highest wins, after the workload's preferences and spreading and before its strategy.
    /// A panic counts as 0. With a score, every host is rated for every placement.
    pub fn placement_score(mut self, score: impl Fn(&Candidate<'_>) -> i64 + Send + Sync + 'static) -> Self {
        let earlier = self.hooks.score.take();
        self.hooks.score = Some(Arc::new(move |candidate| {
            let earlier = earlier.as_ref().map_or(0, |earlier| earlier(candidate));
            earlier.saturating_add(guarded(|| score(candidate)).unwrap_or(0))
        }));
        self
    }

    /// Has the last word on each placement. An `Err` is the reason that users are shown, and the next best
    /// host is put to the gate. It may depend on anything, such as a quota or the time of day: work that it
    /// keeps from every host is put to it again, after half a second at first and every 16 s at most.
    pub fn placement_gate(
        mut self,
        gate: impl Fn(&Candidate<'_>) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        let earlier = self.hooks.gate.take();
        self.hooks.gate = Some(Arc::new(move |candidate| {
            earlier.iter().try_for_each(|earlier| earlier(candidate))?;
            guarded(|| gate(candidate)).unwrap_or_else(|| Err("the gate panicked".into()))
        }));
        self
    }
}

fn guarded<T>(hook: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(hook)).ok()
}
