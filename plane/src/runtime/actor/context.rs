use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::limits;
use moorline_kernel::model::{Bytes, EntryName, Fence};
use parking_lot::Mutex;

use super::reminders::Reminder;
use crate::client::{ActorRef, ActorType};
use crate::runtime::state::Cache;
use crate::runtime::{Context, State};

const SHORTEST_PERIOD: Duration = Duration::from_millis(100);

/// One activation of an [`Actor`](crate::Actor), as that sees it. Cheap to clone.
#[derive(Clone)]
pub struct ActorContext {
    pub(super) shard: Context,
    pub(super) key: Bytes,
    pub(super) cache: Arc<Mutex<Cache>>,
}

impl ActorContext {
    /// The key, as its callers gave it.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// The number to show to outside systems, so that they can refuse a former owner of this key. It is its shard's, and is
    /// higher for each new owner.
    pub fn fence(&self) -> Fence {
        self.shard.fence()
    }

    /// What this key has stored.
    pub fn state(&self) -> State {
        State::of_actor(self.cache.clone())
    }

    /// Its shard, with the workload's configuration, secrets, targets and log.
    pub fn shard(&self) -> &Context {
        &self.shard
    }

    /// Another actor, as [`Context::actor`] gives it. Two that await each other's replies wait until one of the calls times out.
    pub fn actor<Request, Reply>(
        &self,
        kind: ActorType<Request, Reply>,
        key: impl AsRef<[u8]>,
    ) -> ActorRef<Request, Reply> {
        self.shard.actor(kind, key)
    }

    /// Has [`Actor::remind`](crate::Actor::remind) called once, after this long, wherever the key is by then. It replaces any reminder of that name.
    ///
    /// A reminder is stored with the call's other changes, and fails as a [`State`]'s `put` does. It goes by the host's wall clock.
    pub fn remind_after(&self, name: &str, delay: Duration) -> Result<(), Error> {
        self.set_reminder(name, delay, Duration::ZERO)
    }

    /// The same, again and again. Fails with `invalid` for a period under 100 ms. Times that were missed come as one.
    pub fn remind_every(&self, name: &str, period: Duration) -> Result<(), Error> {
        if period < SHORTEST_PERIOD {
            return Err(ErrorCode::Invalid.with("a reminder's period is at least 100ms"));
        }
        self.set_reminder(name, period, period)
    }

    fn set_reminder(&self, name: &str, delay: Duration, period: Duration) -> Result<(), Error> {
        if delay > limits::DURATION {
            return Err(ErrorCode::Invalid.with("a reminder comes within 365d"));
        }
        let reminder = Reminder {
            due_ms: self.shard.now().wall_ms + delay.as_micros().div_ceil(1000) as u64,
            period_ms: period.as_millis() as u64,
        };
        self.cache.lock().apply(vec![(EntryName::Reminder(name.into()), Some(reminder.bytes()))])
    }

    /// Deletes a reminder, if there is one.
    pub fn cancel_reminder(&self, name: &str) -> Result<(), Error> {
        self.cache.lock().apply(vec![(EntryName::Reminder(name.into()), None)])
    }
}

impl std::fmt::Debug for ActorContext {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ActorContext").field("shard", &self.shard).finish_non_exhaustive()
    }
}
