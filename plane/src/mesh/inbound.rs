//! Streams that arrive. One for a workload is authorized, and goes to a task or to the instance's port on loopback.
//! Any other goes to the handler that was registered for its kind.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;

use futures::future::{BoxFuture, Shared};
use moorline_kernel::access::{Opening, StreamRequest};
use moorline_kernel::base::{Error, ErrorCode, Name, NodeId};
use moorline_kernel::model::Fence;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::carrier::{Carrier, Pipe};
use super::{Mesh, Stream, StreamKind, stream};

/// How long a stream may take to say what it wants, and to be given it.
const PATIENCE: Duration = Duration::from_secs(10);
/// Streams that are being judged, or lead to ports. Further ones are reset.
const STREAMS: usize = 8192;
/// Streams that wait for a task to take them.
const BACKLOG: usize = 128;

/// The streams that others open to one port of a task. Dropping it sends them to the port on loopback again.
#[derive(Debug)]
pub struct Incoming {
    streams: mpsc::Receiver<Stream>,
    stopped: Option<Shared<BoxFuture<'static, ()>>>,
}

enum Taker {
    Task(mpsc::OwnedPermit<Stream>),
    Port(TcpStream),
}

impl Mesh {
    /// Runs until the network closes.
    pub fn serve(self, carrier: Arc<dyn Carrier>) -> impl Future<Output = ()> + use<> {
        self.0.carrier.get_or_init(|| carrier.clone());
        async move {
            let mut streams = JoinSet::new();
            while let Some((peer, pipe)) = carrier.accept().await {
                while streams.try_join_next().is_some() {}
                let is_expected = || self.0.handlers.lock().values().any(|handler| handler.expects(peer));
                if streams.len() < STREAMS && (self.knows(peer) || is_expected()) {
                    streams.spawn(self.clone().receive(peer, pipe));
                }
            }
        }
    }

    fn knows(&self, peer: NodeId) -> bool {
        peer == self.0.me
            || self.0.access_table.find(|access| access.knows(peer)).is_some()
            || self.0.members.lock().contains(&peer)
    }

    pub(super) async fn receive(self, peer: NodeId, mut pipe: Pipe) {
        match tokio::time::timeout(PATIENCE, stream::receive(&mut pipe)).await {
            Ok(Ok(StreamRequest::Connect(opening))) if self.knows(peer) => {
                self.serve_workload(peer, opening, pipe).await
            }
            Ok(Ok(request)) => {
                let handler =
                    StreamKind::of(&request).and_then(|kind| self.0.handlers.lock().get(&kind).cloned());
                if let Some(handler) = handler.filter(|handler| handler.expects(peer) || self.knows(peer)) {
                    handler.serve(peer, request, pipe).await;
                }
            }
            Ok(Err(_)) | Err(_) => {}
        }
    }

    async fn serve_workload(self, peer: NodeId, opening: Opening, mut pipe: Pipe) {
        let judged = async {
            let verdict = self.authorize(peer, &opening).await;
            stream::send(&mut pipe, &verdict.as_ref().map(drop)).await.ok()?;
            verdict
                .inspect_err(|error| tracing::debug!(%peer, %error, "refused a stream"))
                .ok()
                .zip(Some(opening))
        };
        let Ok(Some(((host, caller, taker), opening))) = tokio::time::timeout(PATIENCE, judged).await else {
            return;
        };
        let revoked = async move {
            let access_table = &self.0.access_table;
            access_table.until(|| access_table.of(host).ok()?.permits(peer, &opening).err()).await;
        };
        let stream = Stream::over(pipe, peer, caller.map(|name| name.to_string()), revoked);
        match taker {
            Taker::Task(place) => drop(place.send(stream)),
            Taker::Port(socket) => stream.splice(socket).await,
        }
    }

    /// The instance's host, the calling workload, and where the bytes go.
    async fn authorize(
        &self,
        peer: NodeId,
        opening: &Opening,
    ) -> Result<(NodeId, Option<Name>, Taker), Error> {
        let found = self.0.access_table.find(|access| access.tenants.contains_key(&opening.instance));
        let (host, access) = found.unwrap_or_else(|| (self.0.me, Arc::default()));
        let caller = access.permits(peer, opening)?.cloned();
        let port = access.admit(peer, opening)?;
        let listener = self.0.listeners.lock().get(&(opening.instance, opening.port.clone())).cloned();
        let closed = |why: &dyn std::fmt::Display| {
            ErrorCode::Unreachable.with(format!("nothing takes it on port {port}: {why}"))
        };
        let taker = match listener.filter(|listener| !listener.is_closed()) {
            Some(listener) => Taker::Task(listener.reserve_owned().await.map_err(|error| closed(&error))?),
            None if !self.0.sockets => return Err(closed(&"a simulation has no sockets")),
            None => {
                let socket = crate::sys::loopback::connect(port).await.map_err(|error| closed(&error))?;
                let _ = socket.set_nodelay(true);
                Taker::Port(socket)
            }
        };
        Ok((host, caller, taker))
    }

    pub fn listen(&self, fence: Fence, port: Name) -> Incoming {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        let mut listeners = self.0.listeners.lock();
        listeners.retain(|_, listener| !listener.is_closed());
        listeners.insert((fence, port), sender);
        Incoming { streams: receiver, stopped: None }
    }
}

impl Incoming {
    pub(crate) fn until(self, stopped: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { stopped: Some(stopped.boxed().shared()), ..self }
    }

    /// The next stream. Nothing, once the port has been listened on again, or the instance has been asked to stop and
    /// has taken those that were waiting.
    /// Dropping the future loses none.
    pub async fn accept(&mut self) -> Option<Stream> {
        futures::StreamExt::next(self).await
    }
}

impl futures::Stream for Incoming {
    type Item = Stream;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Stream>> {
        if self.stopped.take_if(|stopped| stopped.poll_unpin(cx).is_ready()).is_some() {
            self.streams.close();
        }
        self.streams.poll_recv(cx)
    }
}
