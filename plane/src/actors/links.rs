//! One stream to each node whose actors are called. It stays open, and carries any number of calls at once.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use moorline_kernel::access::StreamRequest;
use moorline_kernel::base::{Addr, Error, ErrorCode, NodeId};
use parking_lot::Mutex;
use tokio::io::BufReader;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::frames::{self, Answer, Call, Outbox};
use crate::mesh::{Mesh, Pipe};
use crate::sys::Task;

/// How long a node has to take the stream.
const GREETING: Duration = Duration::from_secs(3);
/// After a dial that failed, before the next.
const PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Links {
    mesh: Mesh,
    /// The node's, which may outlive a caller's.
    runtime: Handle,
    all: Mutex<BTreeMap<NodeId, (Arc<Link>, Task)>>,
}

#[derive(Default)]
pub(super) struct Link {
    state: Mutex<State>,
    dialled: Notify,
    outbox: Outbox,
}

#[derive(Default)]
enum State {
    #[default]
    Dialling,
    Open {
        last: u64,
        waiting: BTreeMap<u64, oneshot::Sender<Answer>>,
    },
    Closed(String),
}

/// A call that has been sent. Dropping it gives up on the answer.
pub(super) struct Sent {
    link: Arc<Link>,
    number: u64,
}

impl Links {
    pub fn new(mesh: Mesh) -> Self {
        Self { mesh, runtime: Handle::current(), all: Mutex::default() }
    }

    pub fn to(&self, node: NodeId, addrs: &[Addr]) -> Arc<Link> {
        let mut all = self.all.lock();
        if let Some((link, _)) = all.get(&node).filter(|(_, task)| !task.0.is_finished()) {
            return link.clone();
        }
        all.retain(|_, (_, task)| !task.0.is_finished());
        let link = Arc::<Link>::default();
        let task = self.runtime.spawn(link.clone().run(self.mesh.clone(), node, addrs.to_vec()));
        all.insert(node, (link.clone(), Task(task)));
        link
    }
}

impl Link {
    async fn run(self: Arc<Self>, mesh: Mesh, node: NodeId, addrs: Vec<Addr>) {
        match mesh.request_stream(node, addrs, &StreamRequest::Actors, GREETING).await {
            Ok(pipe) => {
                self.set(State::Open { last: 0, waiting: BTreeMap::new() });
                let _ = self.carry(pipe).await;
                self.set(State::Closed("the stream broke".into()));
            }
            Err(error) => {
                self.set(State::Closed(error.to_string()));
                tokio::time::sleep(PAUSE).await;
            }
        }
    }

    fn set(&self, state: State) {
        *self.state.lock() = state;
        self.dialled.notify_waiters();
    }

    async fn carry(&self, pipe: Pipe) -> io::Result<()> {
        let (reader, writer) = tokio::io::split(pipe);
        let receive = async {
            let mut reader = BufReader::with_capacity(64 << 10, reader);
            let mut buffer = Vec::new();
            loop {
                let (number, answer) = frames::read(&mut reader, &mut buffer).await?;
                if let Some(caller) = self.forget(number) {
                    drop(caller.send(answer));
                }
            }
        };
        tokio::select! {
            biased;
            result = self.outbox.send_to(writer) => result,
            result = receive => result,
        }
    }

    fn forget(&self, number: u64) -> Option<oneshot::Sender<Answer>> {
        if let State::Open { waiting, .. } = &mut *self.state.lock() { waiting.remove(&number) } else { None }
    }

    /// Waits for a dial that is under way, for at most `patience`.
    pub async fn settled(&self, patience: Duration) {
        let dialled = self.dialled.notified();
        if matches!(*self.state.lock(), State::Dialling) {
            let _ = tokio::time::timeout(patience, dialled).await;
        }
    }

    /// Nothing has been sent if this fails. The receiver is cancelled if the stream breaks.
    pub fn send(self: Arc<Self>, call: &Call) -> Result<(Sent, oneshot::Receiver<Answer>), Error> {
        let out_of_reach =
            |why: &str| ErrorCode::Unreachable.with(format!("the actor's node is out of reach: {why}"));
        let (sender, answer) = oneshot::channel();
        let number = match &mut *self.state.lock() {
            State::Dialling => return Err(out_of_reach("it has yet to answer")),
            State::Closed(why) => return Err(out_of_reach(why)),
            State::Open { .. } if self.outbox.is_full() => {
                return Err(
                    ErrorCode::Busy.with("as many calls wait for the actor's node as its stream takes")
                );
            }
            State::Open { last, waiting } => {
                *last += 1;
                waiting.insert(*last, sender);
                *last
            }
        };
        self.outbox.push(number, call);
        Ok((Sent { link: self, number }, answer))
    }
}

impl Drop for Sent {
    fn drop(&mut self) {
        self.link.forget(self.number);
    }
}
