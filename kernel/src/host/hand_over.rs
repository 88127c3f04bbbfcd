//! A host that waits for its work to move before it stops.

use std::time::Duration;

use crate::api::Departure;
use crate::base::Instant;
use crate::limits;

#[derive(Clone, Copy)]
pub(super) struct HandOver {
    until: Instant,
    grace: Duration,
    /// When it last had a leader. Without one, nothing moves.
    led_at: Instant,
}

impl HandOver {
    pub fn new(now: Instant, patience: Duration, grace: Duration) -> Self {
        Self {
            until: now + patience.min(limits::DURATION),
            grace: grace.min(limits::RESTART_GRACE),
            led_at: now,
        }
    }

    /// The leader has said that nothing more will move.
    pub fn on_done(&mut self, now: Instant) {
        self.until = now;
    }

    /// How the host is to leave, once it is time.
    pub fn poll(&mut self, now: Instant, has_leader: bool) -> Option<Departure> {
        if has_leader {
            self.led_at = now;
        }
        (now >= self.until.min(self.led_at + limits::LEADERLESS))
            .then_some(Departure::Restart { grace: self.grace })
    }
}
