//! The streams that this host takes about volumes, and from whom.

use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use moorline_kernel::access::StreamRequest;
use moorline_kernel::api::{Reply, Request};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::model::SnapshotId;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::dirs::VolumeDirs;
use super::export::write_tar;
use crate::kernel_io::Caller;
use crate::mesh::{self, Pipe, StreamHandler, Wire};

pub(super) struct Offers {
    caller: Caller,
    dirs: Arc<VolumeDirs>,
    open: Mutex<Vec<Offer>>,
}

struct Offer {
    request: StreamRequest,
    /// Or else any controller.
    to: Option<NodeId>,
    /// Closed once the offer has ended.
    pipes: mpsc::Sender<Pipe>,
}

impl Offers {
    pub fn new(caller: Caller, dirs: Arc<VolumeDirs>) -> Self {
        Self { caller, dirs, open: Mutex::default() }
    }

    /// The streams that ask for exactly this, from that node or else from any controller.
    pub fn offer(&self, request: StreamRequest, to: Option<NodeId>) -> mpsc::Receiver<Pipe> {
        let (pipes, taker) = mpsc::channel(1);
        let mut open = self.open.lock();
        open.retain(|offer| !offer.pipes.is_closed() && offer.request != request);
        open.push(Offer { request, to, pipes });
        taker
    }

    async fn is_controller(&self, peer: NodeId) -> bool {
        let reply = self.caller.call("a stream", Request::ThisNode).await;
        matches!(reply, Ok(Reply::ThisNode(info)) if info.controllers.iter().any(|controller| controller.id == peer))
    }

    async fn taker(&self, peer: NodeId, request: &StreamRequest) -> Result<mpsc::OwnedPermit<Pipe>, Error> {
        let offer = self
            .open
            .lock()
            .iter()
            .find(|offer| offer.request == *request)
            .map(|offer| (offer.to, offer.pipes.clone()));
        let pipes = match offer {
            Some((Some(to), pipes)) if to == peer => Some(pipes),
            Some((None, pipes)) if self.is_controller(peer).await => Some(pipes),
            _ => None,
        };
        pipes
            .and_then(|pipes| pipes.try_reserve_owned().ok())
            .ok_or_else(|| ErrorCode::Forbidden.with("it does not offer that now"))
    }

    async fn export(&self, peer: NodeId, id: SnapshotId, mut pipe: Pipe) {
        let verdict = if self.is_controller(peer).await {
            Ok(())
        } else {
            Err(ErrorCode::Forbidden.with("only a controller may export"))
        };
        if !answer(&mut pipe, verdict).await {
            return;
        }
        let store = self.dirs.store(&id);
        let send = move |wire: &mut Wire| {
            let write = |out: &mut dyn io::Write| {
                store
                    .manifest(id.number)
                    .and_then(|manifest| write_tar(&store, &manifest, out))
                    .map_err(|error| ErrorCode::Failed.with(error.to_string()))
            };
            let _ = wire.send_file(write);
            wire.linger();
        };
        Wire::run(pipe, send).await;
    }
}

/// Says whether the stream goes on.
async fn answer(pipe: &mut Pipe, verdict: Result<(), Error>) -> bool {
    matches!(tokio::time::timeout(mesh::DEADLINE, mesh::send(pipe, &verdict)).await, Ok(Ok(())))
        && verdict.is_ok()
}

impl StreamHandler for Offers {
    fn expects(&self, peer: NodeId) -> bool {
        self.open.lock().iter().any(|offer| offer.to == Some(peer) && !offer.pipes.is_closed())
    }

    fn serve(&self, peer: NodeId, request: StreamRequest, mut pipe: Pipe) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if let StreamRequest::Export(id) = request {
                return self.export(peer, id, pipe).await;
            }
            let taker = self.taker(peer, &request).await;
            if answer(&mut pipe, taker.as_ref().map(drop).map_err(Error::clone)).await
                && let Ok(taker) = taker
            {
                taker.send(pipe);
            }
        })
    }
}
