//! Streams between simulated machines. They have no latency, and break within a second of losing their path.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use moorline::NodeId;
use moorline::ports::{Carrier, Pipe};
use moorline_kernel::base::Addr;
use tokio::sync::{Mutex, mpsc};

use super::shared::Shared;
use crate::base::Node;

const BUFFER: usize = 64 << 10;

pub(super) struct Pipes {
    shared: Arc<Shared>,
    node: Node,
    arrivals: Mutex<mpsc::UnboundedReceiver<(NodeId, Pipe)>>,
}

impl Pipes {
    pub fn new(shared: Arc<Shared>, node: Node) -> Self {
        let (sender, arrivals) = mpsc::unbounded_channel();
        shared.arrivals.lock().insert(node, sender);
        Self { shared, node, arrivals: Mutex::new(arrivals) }
    }
}

impl Carrier for Pipes {
    fn open(&self, peer: NodeId, addrs: Vec<Addr>) -> BoxFuture<'_, Result<Pipe, String>> {
        Box::pin(async move {
            let shared = self.shared.clone();
            let from = self.node;
            let (me, to) = {
                let world = shared.catch_up();
                let scene = world.scene();
                let to = scene
                    .machines
                    .iter()
                    .position(|machine| machine.id() == peer)
                    .filter(|to| scene.stream_path(from, *to, &addrs).is_some())
                    .ok_or("there is no path")?;
                (scene.machines[from].id(), to)
            };
            let (near, mut a) = tokio::io::duplex(BUFFER);
            let (far, mut b) = tokio::io::duplex(BUFFER);
            shared.arrivals.lock()[&to].send((me, Box::new(far))).map_err(|_| "it has stopped")?;
            tokio::spawn(async move {
                let lost = async {
                    while shared.catch_up().scene().stream_path(from, to, &addrs).is_some() {
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                };
                tokio::select! {
                    biased;
                    _ = tokio::io::copy_bidirectional(&mut a, &mut b) => {}
                    () = lost => {}
                }
            });
            Ok(Box::new(near) as Pipe)
        })
    }

    fn accept(&self) -> BoxFuture<'_, Option<(NodeId, Pipe)>> {
        Box::pin(async { self.arrivals.lock().await.recv().await })
    }
}
