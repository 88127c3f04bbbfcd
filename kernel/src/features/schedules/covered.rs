//! The times whose slots have been dealt with.
//!
//! One mark would do if clocks only went forward. But a clock that was a year ahead for a minute would then leave the
//! schedule silent for a year.

use minicbor::{Decode, Encode};

/// Beyond this many, the two closest spans become one, and the slots between them count as dealt with.
const SPANS: usize = 8;

/// Spans in order, each with its first and its last millisecond.
#[derive(Clone, Debug, Default, Encode, Decode)]
#[cbor(transparent)]
pub(super) struct Covered(#[n(0)] Vec<(u64, u64)>);

impl Covered {
    /// The end of the span that has this time.
    pub fn end_around(&self, ms: u64) -> Option<u64> {
        self.end_before(ms).filter(|end| *end >= ms)
    }

    /// The end of the last span that has begun by this time.
    pub fn end_before(&self, ms: u64) -> Option<u64> {
        self.0.iter().rfind(|(first, _)| *first <= ms).map(|(_, last)| *last)
    }

    pub fn add(&mut self, first: u64, last: u64) {
        self.0.push((first, last));
        self.0.sort_unstable();
        let gap = |spans: &[(u64, u64)], at: usize| spans[at].0.saturating_sub(spans[at - 1].1);
        while let Some(at) = (1..self.0.len()).min_by_key(|at| gap(&self.0, *at))
            && (gap(&self.0, at) == 0 || self.0.len() > SPANS)
        {
            let (_, end) = self.0.remove(at);
            self.0[at - 1].1 = end.max(self.0[at - 1].1);
        }
    }
}
