//! Measures the time that the ledger is told has passed.

use std::time::Duration;

use crate::base::Instant;

/// The longest that the leader goes without telling the ledger.
pub(crate) const LONGEST_TICK: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Ticker {
    since: Option<Instant>,
}

impl Ticker {
    /// The time since the last tick, once that is a `period`. Without a period, nothing waits for time to pass.
    pub fn poll(&mut self, now: Instant, period: Option<Duration>) -> Option<Duration> {
        let Some(period) = period else {
            self.since = None;
            return None;
        };
        let passed = now - *self.since.get_or_insert(now);
        (passed >= period).then(|| {
            self.since = Some(now);
            passed
        })
    }
}
