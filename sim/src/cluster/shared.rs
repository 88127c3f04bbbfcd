//! The world of a cluster, which the test and its nodes share, kept in step with the test's paused clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use moorline::NodeId;
use moorline::ports::Pipe;
use moorline_kernel::base::Now;
use moorline_kernel::model::Blob;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use crate::base::Node;
use crate::world::World;

pub(super) struct Shared {
    world: Mutex<World>,
    began: Instant,
    now: Mutex<Duration>,
    /// Tells the task that runs the world's events that there may be an earlier one.
    changed: Notify,
    /// Where the streams to each machine go.
    pub arrivals: Mutex<BTreeMap<Node, mpsc::UnboundedSender<(NodeId, Pipe)>>>,
    /// The bytes of every blob that any machine has had.
    pub blobs: Mutex<BTreeMap<Blob, Arc<[u8]>>>,
}

impl Shared {
    pub fn new(world: World, began: Instant) -> Self {
        Self {
            world: Mutex::new(world),
            began,
            now: Mutex::default(),
            changed: Notify::new(),
            arrivals: Mutex::default(),
            blobs: Mutex::default(),
        }
    }

    pub fn now(&self) -> Duration {
        *self.now.lock()
    }

    /// The test's clock has moved.
    pub fn set_time(&self, now: Instant) {
        *self.now.lock() = now - self.began;
    }

    /// Reads a machine's clock, and runs no event.
    pub fn read_clock(&self, node: Node) -> Now {
        self.world.lock().machines()[node].clock().read(self.now())
    }

    /// The world, once the events that are due have run.
    pub fn catch_up(&self) -> MutexGuard<'_, World> {
        let mut world = self.world.lock();
        world.run_to(self.now());
        world
    }

    /// The world, for a change that may schedule events.
    pub fn world(&self) -> MutexGuard<'_, World> {
        self.changed.notify_one();
        self.catch_up()
    }

    /// Returns when the world may have changed, or at the virtual time `until`.
    pub async fn wait_for_change(&self, until: Duration) {
        let _ = tokio::time::timeout_at(self.began + until, self.changed.notified()).await;
    }
}
