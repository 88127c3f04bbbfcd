//! The ports of a real node, which hand its commands to a simulated machine.

use std::sync::Arc;

use futures::future::BoxFuture;
use moorline::ports::Port;
use moorline_kernel::port::Effect;

use super::shared::Shared;
use crate::base::Node;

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

    fn perform(&self, effect: Effect) {
        let mut world = self.shared.world();
        if world.machines()[self.node].life() == self.life {
            world.perform(self.node, effect);
        }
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
