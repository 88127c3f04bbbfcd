use std::time::Duration;

use moorline_kernel::base::{Instant, Now};

/// One machine's clocks, as functions of the world's time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    /// The monotonic clock read `reading` at `since`, and has run at `percent` of true speed from then.
    reading: u64,
    since: Duration,
    percent: u64,
    has_drifted: bool,
    has_jumped: bool,
    wall_offset_ms: i64,
}

impl Clock {
    /// Machines were booted at different times, so their readings mean nothing to each other.
    pub fn new(now: Duration, uptime: Duration) -> Self {
        Self {
            reading: uptime.as_micros() as u64,
            since: now,
            percent: 100,
            has_drifted: false,
            has_jumped: false,
            wall_offset_ms: 1_800_000_000_000,
        }
    }

    pub fn mono(&self, now: Duration) -> Instant {
        Instant::from_micros(self.reading + (now - self.since).as_micros() as u64 * self.percent / 100)
    }

    /// What it read at a time that has passed, unless it has been started or set to another speed since.
    pub fn mono_then(&self, then: Duration) -> Option<Instant> {
        (then >= self.since).then(|| self.mono(then))
    }

    pub fn read(&self, now: Duration) -> Now {
        Now {
            mono: self.mono(now),
            wall_ms: (now.as_millis() as i64).saturating_add(self.wall_offset_ms).max(0) as u64,
        }
    }

    /// How long until the monotonic clock reads `at`.
    pub fn until(&self, now: Duration, at: Instant) -> Duration {
        let elapsed = at.as_micros().saturating_sub(self.reading).saturating_mul(100).div_ceil(self.percent);
        (self.since + Duration::from_micros(elapsed)).saturating_sub(now)
    }

    pub fn drift(&mut self, now: Duration, percent: i8) {
        *self = Self {
            reading: self.mono(now).as_micros(),
            since: now,
            percent: (100 + i64::from(percent)) as u64,
            has_drifted: true,
            ..*self
        };
    }

    pub fn has_drifted(&self) -> bool {
        self.has_drifted
    }

    pub fn has_jumped(&self) -> bool {
        self.has_jumped
    }

    pub fn jump(&mut self, seconds: i64) {
        self.has_jumped = true;
        self.wall_offset_ms = self.wall_offset_ms.saturating_add(seconds.saturating_mul(1000));
    }

    pub fn reboot(&mut self, now: Duration) {
        self.reading = 0;
        self.since = now;
    }
}
