//! A host asks for the secrets of each instance that names any, until it has them.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::base::Instant;
use crate::model::{Fence, Session};
use crate::wire::ToController;

/// The least time before the same is asked for again.
const ASK_AGAIN: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct SecretRequests {
    /// Some of these may have ceased to wait.
    waiting: BTreeSet<Fence>,
    again_at: Instant,
}

impl SecretRequests {
    pub fn is_due(&self, now: Instant) -> bool {
        !self.waiting.is_empty() && now >= self.again_at
    }

    pub fn add(&mut self, now: Instant, fence: Fence) {
        if self.waiting.insert(fence) {
            self.again_at = now;
        }
    }

    /// The answer may have been cut short, so the rest are asked for at once.
    pub fn on_answer(&mut self, now: Instant) {
        self.again_at = now;
    }

    /// What to send with the next heartbeat.
    pub fn poll(
        &mut self,
        now: Instant,
        session: Session,
        still_lacks: impl Fn(&Fence) -> bool,
    ) -> Option<ToController> {
        self.waiting.retain(still_lacks);
        if !self.is_due(now) {
            return None;
        }
        self.again_at = now + ASK_AGAIN;
        Some(ToController::NeedSecrets { session, fences: self.waiting.iter().copied().collect() })
    }
}
