//! Whether the disk works.

use std::time::Duration;

use moorline_kernel::base::Instant;

/// How long a write may take before the disk counts as hung, unless the last was slow too.
const HUNG: Duration = Duration::from_secs(3);
/// The most, and the time with no other controller to take over. It is nearly as long as a caller waits.
const HUNG_AT_LAST: Duration = Duration::from_secs(8);

#[derive(Default)]
pub(crate) struct DiskHealth {
    /// When the write in progress began, and when the disk last got through anything since.
    writing: Option<(Instant, Instant)>,
    last_write_took: Duration,
    refusal: Option<String>,
}

impl DiskHealth {
    pub fn on_write(&mut self, now: Instant) {
        self.writing = Some((now, now));
    }

    /// Returns how long it took, unless the disk refused it at first.
    pub fn on_written(&mut self, now: Instant) -> Duration {
        let began = self.writing.take().map(|(began, _)| began).filter(|_| self.refusal.is_none());
        self.refusal = None;
        self.last_write_took = began.map_or(Duration::ZERO, |began| now - began);
        self.last_write_took
    }

    pub fn on_refused(&mut self, why: String) {
        self.refusal = Some(why);
    }

    pub fn on_working(&mut self, now: Instant) {
        self.refusal = None;
        if let Some((_, moved)) = &mut self.writing {
            *moved = now;
        }
    }

    /// Of the last write, or of the one in progress if that is longer already.
    pub fn write_time(&self, now: Instant) -> Duration {
        self.writing
            .map_or(Duration::ZERO, |(began, _)| now - began)
            .max(self.last_write_took)
            .min(HUNG_AT_LAST)
    }

    /// When the write in progress will count as hung.
    pub fn hangs_at(&self, is_alone: bool) -> Option<Instant> {
        let patience =
            if is_alone { HUNG_AT_LAST } else { (self.last_write_took * 3).clamp(HUNG, HUNG_AT_LAST) };
        self.writing.map(|(_, moved)| moved + patience)
    }

    /// Why nothing can be written.
    pub fn problem(&self, now: Instant, is_alone: bool) -> Option<String> {
        let is_hung = self.hangs_at(is_alone).is_some_and(|at| at <= now);
        self.refusal.clone().or_else(|| is_hung.then(|| "the disk does not answer".into()))
    }
}
