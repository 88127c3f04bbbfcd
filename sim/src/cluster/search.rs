//! Looking for a seed under which a test fails, and for the fewest faults that make it so.

use std::fmt;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::faults::Faults;
use crate::Violation;

/// The real time that shrinking takes at most.
const PATIENCE: Duration = Duration::from_secs(60);
/// Any change shifts every later chance, so a smaller schedule is tried under this many seeds.
const RESEEDS: u64 = 3;
/// A fault is not made shorter than this.
const SHORTEST: Duration = Duration::from_millis(500);

/// How a [campaign](crate::Cluster::campaign) made a test fail. Its `Debug` is its `Display`, so that `unwrap` shows it well.
#[derive(Clone)]
#[non_exhaustive]
pub struct Finding {
    /// With the faults, this [replays](crate::Cluster::replay) it.
    pub seed: u64,
    /// The fewest that were found to break the same invariant.
    pub faults: Faults,
    /// What broke.
    pub violation: Violation,
    /// That run as one self-contained HTML page, with a lane for each node.
    pub report: String,
}

/// A run that failed.
pub(super) struct Failed {
    pub seed: u64,
    pub faults: Faults,
    pub violation: Violation,
}

/// The lowest seed that fails, however many threads there are.
pub(super) fn first_failure(seeds: Range<u64>, run: impl Fn(u64) -> Option<Failed> + Sync) -> Option<Failed> {
    let next = AtomicU64::new(seeds.start);
    let end = AtomicU64::new(seeds.end);
    let work = || {
        let take =
            || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| *seed < end.load(Ordering::Relaxed));
        std::iter::from_fn(take)
            .find_map(&run)
            .inspect(|failed| _ = end.fetch_min(failed.seed, Ordering::Relaxed))
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(
            (0..std::thread::available_parallelism().map_or(1, NonZeroUsize::get)).map(|_| scope.spawn(work)),
        );
        threads
            .into_iter()
            .filter_map(|thread| thread.join().expect("a run catches its panics"))
            .min_by_key(|failed| failed.seed)
    })
}

struct Shrinker<F> {
    best: Failed,
    run: F,
    began: Instant,
}

pub(super) fn shrink(failed: Failed, run: impl Fn(u64, Faults) -> Option<Failed>) -> Failed {
    let mut shrinker = Shrinker { best: failed, run, began: Instant::now() };
    while shrinker.drop_some() {}
    for position in 0..shrinker.best.faults.len() {
        while shrinker.best.faults.0[position].lasts >= SHORTEST * 2
            && shrinker.attempt(|faults| faults.0[position].shorten())
        {}
    }
    shrinker.best
}

impl<F: Fn(u64, Faults) -> Option<Failed>> Shrinker<F> {
    fn attempt(&mut self, change: impl FnOnce(&mut Faults)) -> bool {
        let mut faults = self.best.faults.clone();
        change(&mut faults);
        let seeds = (0..RESEEDS)
            .map(|offset| self.best.seed.wrapping_add(offset))
            .take_while(|_| self.began.elapsed() < PATIENCE);
        let mut failures = seeds.filter_map(|seed| (self.run)(seed, faults.clone()));
        let found = failures.find(|failed| failed.violation.invariant == self.best.violation.invariant);
        found.map(|failed| self.best = failed).is_some()
    }

    /// All of them, then halves, and so on down to each by itself. Says whether any went.
    fn drop_some(&mut self) -> bool {
        let before = self.best.faults.len();
        let mut size = before;
        while size > 0 {
            let mut end = self.best.faults.len();
            while end > 0 {
                let start = end.saturating_sub(size);
                self.attempt(|faults| drop(faults.0.drain(start..end)));
                end = start;
            }
            size = (size / 2).min(self.best.faults.len());
        }
        self.best.faults.len() < before
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, faults, violation, .. } = self;
        match faults.is_empty() {
            true => write!(f, "{violation}\nwith seed {seed}, and no fault"),
            false => write!(f, "{violation}\nwith seed {seed}, and these faults:\n{faults}"),
        }
    }
}

impl fmt::Debug for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Finding {}
