//! What happened on each machine, and when, for the picture of a run.

use std::collections::BTreeMap;
use std::time::Duration;

use moorline::Tier;
use moorline_kernel::model::{Assignment, Fence};

use crate::base::Node;

/// Lanes, and spans or marks, that are drawn. Beyond these a picture shows nothing.
pub(crate) const LANES: usize = 40;
const ITEMS: usize = 20_000;

/// What happened where, kept only for a report.
pub(crate) struct Timeline {
    recording: bool,
    marks: Vec<(Duration, Option<Node>, String)>,
    spans: Vec<Span>,
    open: BTreeMap<(Node, Track), usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Track {
    Tier,
    State,
    Instance(Fence),
}

pub(crate) struct Span {
    pub node: Node,
    pub track: Track,
    pub from: Duration,
    pub to: Option<Duration>,
    pub label: String,
}

impl Timeline {
    pub fn new(recording: bool) -> Self {
        Self { recording, marks: Vec::new(), spans: Vec::new(), open: BTreeMap::new() }
    }

    pub fn marks(&self) -> &[(Duration, Option<Node>, String)] {
        &self.marks
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    pub fn mark(&mut self, now: Duration, node: Option<Node>, text: impl FnOnce() -> String) {
        if self.recording && self.marks.len() < ITEMS {
            self.marks.push((now, node, text()));
        }
    }

    /// Ends what the track shows and, with a label, begins something else.
    fn set(&mut self, now: Duration, node: Node, track: Track, label: impl FnOnce() -> Option<String>) {
        if !self.recording || node >= LANES {
            return;
        }
        let open = self.open.get(&(node, track)).copied();
        let label = label();
        if open.map(|index| &self.spans[index].label) != label.as_ref() {
            if let Some(index) = self.open.remove(&(node, track)) {
                self.spans[index].to = Some(now);
            }
            if let Some(label) = label.filter(|_| self.spans.len() < ITEMS) {
                self.open.insert((node, track), self.spans.len());
                self.spans.push(Span { node, track, from: now, to: None, label });
            }
        }
    }

    pub fn state(&mut self, now: Duration, node: Node, state: Option<&str>) {
        self.set(now, node, Track::State, || state.map(str::to_owned));
    }

    pub fn tiers(&mut self, now: Duration, tiers: impl Iterator<Item = Tier>) {
        for (node, tier) in tiers.take(if self.recording { LANES } else { 0 }).enumerate() {
            self.set(now, node, Track::Tier, || Some(tier.to_string()));
        }
    }

    pub fn begin(
        &mut self,
        now: Duration,
        node: Node,
        Assignment { workload, replica, fence, .. }: &Assignment,
    ) {
        self.set(now, node, Track::Instance(*fence), || Some(format!("{workload}/{replica} #{fence}")));
    }

    pub fn end(&mut self, now: Duration, fence: Fence, node: Node) {
        self.set(now, node, Track::Instance(fence), || None);
    }
}
