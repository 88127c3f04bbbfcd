//! The ports of a real node, which hand its commands to a simulated machine.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;
use moorline::ports::{Port, Simulator};
use moorline_kernel::model::{Assignment, Blob, Fence, VolumeId};
use moorline_kernel::port::Effect;

use parking_lot::MutexGuard;

use super::shared::Shared;
use crate::base::Node;
use crate::world::World;

/// One process's connection to its machine.
#[derive(Clone)]
pub(super) struct Plug {
    shared: Arc<Shared>,
    node: Node,
    life: u64,
}

struct SimulatedPort<F> {
    plug: Plug,
    effect: F,
    /// Whether closing this port is what ends the process.
    last: bool,
}

impl Plug {
    pub fn new(shared: Arc<Shared>, node: Node, life: u64) -> Self {
        Self { shared, node, life }
    }

    pub fn port<C>(&self, last: bool, effect: impl Fn(C) -> Effect + Send + 'static) -> Box<dyn Port<C>> {
        Box::new(SimulatedPort { plug: self.clone(), effect, last })
    }

    /// Nothing, once the process has ended.
    fn world(&self) -> Option<MutexGuard<'_, World>> {
        Some(self.shared.world()).filter(|world| world.machines()[self.node].life() == self.life)
    }

    fn perform(&self, effect: Effect) {
        if let Some(mut world) = self.world() {
            world.perform(self.node, effect);
        }
    }
}

impl Simulator for Plug {
    fn holds(&self, blob: Blob) -> bool {
        self.shared.catch_up().machines()[self.node].blob_store.blobs().contains(&blob)
    }

    fn put(&self, blob: Blob, bytes: Vec<u8>) {
        self.shared.blobs.lock().insert(blob, bytes.into());
        if let Some(mut world) = self.world() {
            world.put_blob(self.node, blob);
        }
    }

    fn keep_output(&self, fence: Fence, blob: Blob, bytes: Vec<u8>) {
        self.shared.blobs.lock().insert(blob, bytes.into());
        if let Some(mut world) = self.world() {
            world.keep_output(self.node, fence, blob);
        }
    }

    fn read(&self, blob: Blob) -> Option<Arc<[u8]>> {
        self.shared.blobs.lock().get(&blob).cloned()
    }

    fn volume_dir(&self, volume: VolumeId) -> io::Result<PathBuf> {
        self.shared.catch_up().volume_dir(volume)
    }

    fn on_run(&self, assignment: &Assignment, is_running: bool) {
        self.shared.catch_up().show_run(self.node, assignment, is_running);
    }
}

impl<C, F: Fn(C) -> Effect + Send> Port<C> for SimulatedPort<F> {
    fn submit(&mut self, command: C) {
        self.plug.perform((self.effect)(command));
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        if self.last {
            self.plug.perform(Effect::Halt(Ok(())));
        }
        Box::pin(async {})
    }
}
