//! How a host is kept up to date: the whole of a state, then deltas, and the whole again whenever its heartbeats show
//! that it has missed something.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::base::Instant;

/// How long a message may be on its way before it counts as lost. Each repeat doubles this, so a
/// large set on a slow link is not sent faster than it can arrive.
const PATIENCE: Duration = Duration::from_millis(250);

const DOUBLINGS: u32 = 5;

/// One host's progress through a state that has versions `V`, and parts `K` that change.
#[derive(Debug)]
pub(crate) struct Delivery<V, K> {
    /// What the host will have once all that was sent arrives. Without it, everything is sent.
    sent: Option<V>,
    /// The oldest version that the host has not acknowledged, and when that was sent.
    awaited: Option<(V, Instant)>,
    repeats: u32,
    changed: BTreeSet<K>,
    /// Something has changed that every message holds.
    touched: bool,
}

impl<V: Copy + Ord, K: Ord> Delivery<V, K> {
    pub fn new() -> Self {
        Self { sent: None, awaited: None, repeats: 0, changed: BTreeSet::new(), touched: false }
    }

    pub fn changed(&mut self, part: K) {
        self.changed.insert(part);
    }

    /// Whether the host has acknowledged all that there is.
    pub fn is_settled(&self) -> bool {
        self.sent.is_some() && self.awaited.is_none() && self.changed.is_empty()
    }

    pub fn touch(&mut self) {
        self.touched = true;
    }

    /// Has the next message be everything.
    pub fn restart(&mut self) {
        self.sent = None;
    }

    /// Counts `version` as sent, if there is anything to send. Returns the version that the message is a
    /// delta to, and the parts in it. Without such a version, it must hold everything.
    pub fn next(&mut self, now: Instant, reachable: bool, version: V) -> Option<(Option<V>, BTreeSet<K>)> {
        if !reachable {
            *self = Self::new();
            return None;
        }
        if !std::mem::take(&mut self.touched) && self.sent.is_some() && self.changed.is_empty() {
            return None;
        }
        self.awaited.get_or_insert((version, now));
        Some((self.sent.replace(version), std::mem::take(&mut self.changed)))
    }

    pub fn needs_resend(&mut self, now: Instant, received: V) -> bool {
        match self.awaited {
            Some((version, _)) if received >= version => {
                self.awaited = self.sent.filter(|sent| received < *sent).map(|sent| (sent, now));
                self.repeats = 0;
            }
            Some((_, at)) if now >= at + PATIENCE * (1 << self.repeats.min(DOUBLINGS)) => {
                self.sent = None;
                self.awaited = None;
                self.repeats += 1;
            }
            _ => {}
        }
        self.sent.is_none()
    }
}
