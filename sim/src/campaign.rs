use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use serde::Serialize;

use crate::{Coverage, Scenario, Violation};

/// Many seeds, each generating and running its own scenario. The result does not depend on the threads.
///
/// ```
/// use moorline_sim::{Campaign, Scenario, Setup};
///
/// let three = |seed| Scenario::generate_for(Setup::new(seed).controllers(3).hosts(2));
/// assert!(Campaign::new(0..2).scenarios(three).run(|_| {}).failures.is_empty());
/// ```
#[derive(Clone)]
#[must_use]
pub struct Campaign {
    seeds: Range<u64>,
    threads: usize,
    max_failures: usize,
    generate: Arc<dyn Fn(u64) -> Scenario + Send + Sync>,
}

impl std::fmt::Debug for Campaign {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Campaign")
            .field("seeds", &self.seeds)
            .field("threads", &self.threads)
            .finish_non_exhaustive()
    }
}

/// What a campaign found.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// How many seeds have run.
    pub seeds: u64,
    /// Those that broke an invariant, in order.
    pub failures: Vec<Failure>,
    /// A digest of every run's trace, in hex.
    pub trace_hash: String,
    /// The simulated time of all runs together.
    pub virtual_seconds: f64,
    /// The real time that they took.
    pub wall_seconds: f64,
    /// What they reached.
    pub coverage: Coverage,
}

/// A seed that broke an invariant.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// The seed.
    pub seed: u64,
    /// What broke.
    #[serde(flatten)]
    pub violation: Violation,
}

impl Campaign {
    /// Runs [`Scenario::generate`] for each seed, on every core.
    pub fn new(seeds: Range<u64>) -> Self {
        Self {
            seeds,
            threads: std::thread::available_parallelism().map_or(1, NonZeroUsize::get),
            max_failures: usize::MAX,
            generate: Arc::new(Scenario::generate),
        }
    }

    /// Uses this many threads.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: threads.max(1), ..self }
    }

    /// Runs no further seeds once this many have failed.
    pub fn max_failures(self, failures: usize) -> Self {
        Self { max_failures: failures.max(1), ..self }
    }

    /// Makes the scenarios some other way.
    pub fn scenarios(self, generate: impl Fn(u64) -> Scenario + Send + Sync + 'static) -> Self {
        Self { generate: Arc::new(generate), ..self }
    }

    /// Runs every seed. `progress` is shown the summary so far after each.
    pub fn run(&self, mut progress: impl FnMut(&Summary)) -> Summary {
        let began = Instant::now();
        let taken = &AtomicU64::new(0);
        let mut summary = Summary::default();
        let mut trace = blake3::Hasher::new();
        std::thread::scope(|scope| {
            let (sender, outcomes) = mpsc::sync_channel(256);
            for sender in vec![sender; self.threads] {
                scope.spawn(move || {
                    let next = || {
                        self.seeds
                            .start
                            .checked_add(taken.fetch_add(1, Ordering::Relaxed))
                            .filter(|seed| *seed < self.seeds.end)
                    };
                    while next().is_some_and(|seed| sender.send((seed, (self.generate)(seed).run())).is_ok())
                    {
                    }
                });
            }
            // Outcomes are taken in the order of their seeds, whichever thread finishes first.
            let mut early = BTreeMap::new();
            for (seed, outcome) in outcomes {
                early.insert(seed, outcome);
                while let Some((seed, outcome)) = early.remove_entry(&(self.seeds.start + summary.seeds)) {
                    trace.update(outcome.trace_hash.as_bytes());
                    summary.seeds += 1;
                    summary.virtual_seconds += outcome.virtual_time.as_secs_f64();
                    summary.wall_seconds = began.elapsed().as_secs_f64();
                    summary.coverage.add(&outcome.coverage);
                    summary.failures.extend(outcome.violation.map(|violation| Failure { seed, violation }));
                    progress(&summary);
                    if summary.failures.len() == self.max_failures {
                        return;
                    }
                }
            }
        });
        Summary { trace_hash: trace.finalize().to_string(), ..summary }
    }
}
