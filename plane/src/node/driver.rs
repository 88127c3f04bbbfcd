//! Runs a kernel on tokio: inputs in, effects out to the ports. It decides nothing.

use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::Kernel;
use moorline_kernel::base::Error;
use moorline_kernel::model::Vitals;
use moorline_kernel::port::{Batch, BlobCommand, Effect, Input, NetCommand};
use parking_lot::Mutex;

use super::environment::Uplinks;
use crate::kernel_io::calls::Calls;
use crate::kernel_io::{Clock, Inputs, Port};
use crate::mesh::Mesh;
use crate::runtime::Runtimes;
use crate::sys::machine::Sampler;

/// Inputs of each kind that share one flush. The bound keeps a turn short.
const TURN: usize = 256;
const SAMPLE_EVERY: Duration = Duration::from_secs(2);
/// How long a node that stops waits for its disk. All that was acknowledged is durable already.
const CLOSE: Duration = Duration::from_secs(10);

pub(crate) struct Driver {
    pub kernel: Kernel,
    pub clock: Clock,
    pub inputs: Inputs,
    pub uplinks: Uplinks,
    pub store: Box<dyn Port<Batch>>,
    pub blobs: Box<dyn Port<BlobCommand>>,
    pub mesh: Mesh,
    pub runtimes: Runtimes,
    pub sampler: Sampler,
    pub vitals: Arc<Mutex<Vitals>>,
}

impl Driver {
    /// Returns when the kernel halts, once the ports have closed.
    pub async fn run(mut self, mut calls: Calls) -> Result<(), Error> {
        let started = (self.clock)().mono;
        let mut sample_at = started;
        let result = loop {
            let now = (self.clock)();
            if sample_at <= now.mono {
                sample_at = now.mono + SAMPLE_EVERY;
                let mut vitals = Box::new(self.vitals.lock().clone());
                (self.sampler)(&mut vitals);
                vitals.uptime_seconds = (now.mono - started).as_secs();
                self.kernel.handle(now, Input::Vitals(vitals));
            }
            self.kernel.flush(now);
            calls.set_controller(self.kernel.ledger().is_some());
            if let Some(result) = self.perform(&mut calls) {
                break result;
            }
            // tokio's timers stand still while the machine sleeps, so they are never trusted for long.
            let wait = self.kernel.deadline().map_or(sample_at, |at| at.min(sample_at)) - (self.clock)().mono;
            let first = tokio::select! {
                biased;
                Some(located) = self.runtimes.next_located() => {
                    self.runtimes.on_located(located);
                    None
                }
                Some(call) = calls.calls.recv() => Some(calls.admit(call)),
                Some(input) = self.inputs.next() => Some(input),
                () = tokio::time::sleep(wait) => None,
            };
            let now = (self.clock)();
            for input in first.into_iter().chain(self.inputs.waiting(TURN)) {
                self.kernel.handle(now, input);
            }
            for _ in 0..TURN {
                let Ok(call) = calls.calls.try_recv() else { break };
                self.kernel.handle(now, calls.admit(call));
            }
        };
        drop(calls);
        drop(self.blobs);
        let runtimes = self.runtimes.close();
        self.uplinks.network.close().await;
        let files = async { tokio::join!(runtimes, self.store.close(), self.uplinks.log.close()) };
        if tokio::time::timeout(CLOSE, files).await.is_err() {
            tracing::warn!("the disk is still busy, or does not answer; not waiting for it");
        }
        result
    }

    fn perform(&mut self, calls: &mut Calls) -> Option<Result<(), Error>> {
        while let Some(effect) = self.kernel.poll_effect() {
            match effect {
                Effect::Net(command) => {
                    if let NetCommand::PeerPolicy { peer, policy } = &command {
                        self.mesh.set_member(*peer, policy.member);
                    }
                    self.uplinks.network.submit(command);
                }
                Effect::Blob(command) => self.blobs.submit(command),
                Effect::Log(command) => self.uplinks.log.submit(command),
                Effect::Store(batch) => self.store.submit(batch),
                Effect::Runtime { host, command } => self.runtimes.submit(host, command),
                Effect::Reply { id, reply } => {
                    drop(calls.waiting.remove(&id).map(|caller| caller.send(reply)))
                }
                Effect::Event(event) => drop(calls.events.send(Arc::new(event))),
                Effect::Access { host, access } => self.runtimes.follow(host, &access),
                Effect::Distrust(host) => self.runtimes.proxies.distrust(host),
                Effect::Operators(keys) => calls.set_operators(keys),
                Effect::Halt(result) => return Some(result),
            }
        }
        None
    }
}
