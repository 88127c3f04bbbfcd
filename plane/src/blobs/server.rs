//! Serves a controller's blobs, and a host's packages, layers and outputs, to those whom the kernel allows.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use futures::future::BoxFuture;
use moorline_kernel::access::StreamRequest;
use moorline_kernel::api::{BlobRequest, Request};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::model::{Blob, Fence};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::chunks::{Offered, SILENCE};
use super::pieces::Pieces;
use super::{BlobStore, Sharing};
use crate::kernel_io::Caller;
use crate::mesh::{self, Pipe, StreamHandler};
use crate::sys::blocking;

/// Blobs that are being sent. A further asker is told to come again.
const AT_ONCE: usize = 64;

/// Opens the output that a claim has left on this host. It blocks.
type OpenOutput = Arc<dyn Fn(Fence) -> io::Result<File> + Send + Sync>;

pub(crate) struct Server {
    caller: Caller,
    blob_store: Arc<BlobStore>,
    open_output: OpenOutput,
    places: Semaphore,
    sharing: Arc<Sharing>,
}

impl Server {
    pub fn new(
        caller: Caller,
        blob_store: Arc<BlobStore>,
        open_output: OpenOutput,
        sharing: Arc<Sharing>,
    ) -> Self {
        Self { caller, blob_store, open_output, places: Semaphore::new(AT_ONCE), sharing }
    }

    /// Tells the asker whether it is to be served. If so, returns what was offered, and the place that the stream holds.
    async fn admit<T>(
        &self,
        pipe: &mut Pipe,
        offer: impl Future<Output = Result<T, Error>>,
    ) -> Option<(T, SemaphorePermit<'_>)> {
        let offered = match self.places.try_acquire() {
            Ok(place) => offer.await.map(|offered| (offered, place)),
            Err(_) => Err(ErrorCode::Busy.with("it is sending as many blobs as it can")),
        };
        let verdict = offered.as_ref().map(drop).map_err(Error::clone);
        tokio::time::timeout(SILENCE, mesh::send(pipe, &verdict)).await.ok()?.ok()?;
        offered.ok()
    }

    async fn offer_pieces(&self, peer: NodeId, blob: Blob, fence: Fence) -> Result<Arc<Pieces>, Error> {
        match self.caller.is_controller() {
            true => Ok(Arc::new(Pieces::whole(self.offer(peer, blob, Some(fence)).await?))),
            false => self.sharing.offer(peer, blob, fence).await,
        }
    }

    async fn offer(&self, peer: NodeId, blob: Blob, fence: Option<Fence>) -> Result<Offered, Error> {
        self.caller.call("a stream", Request::Blob(BlobRequest::MayRead { peer, blob, fence })).await?;
        let blob_store = self.blob_store.clone();
        let open_output = self.open_output.clone();
        let found =
            blocking(move || match (blob_store.checked(blob, |file| Offered::new(file, blob)), fence) {
                (Err(error), Some(fence)) if error.kind() == ErrorKind::NotFound => {
                    Offered::new(open_output(fence)?, blob)
                }
                (offered, _) => offered,
            });
        found.await.map_err(|error| match error.kind() {
            ErrorKind::NotFound => ErrorCode::NotFound.with("it does not have it"),
            _ => ErrorCode::Damaged.with(format!("its copy cannot be read: {error}")),
        })
    }
}

impl StreamHandler for Server {
    /// Only the leader knows which hosts are fetching.
    fn expects(&self, _: NodeId) -> bool {
        !self.sharing.is_empty()
    }

    fn serve(&self, peer: NodeId, request: StreamRequest, mut pipe: Pipe) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if let StreamRequest::Read { blob, fence } = request
                && let Some((offered, _place)) = self.admit(&mut pipe, self.offer(peer, blob, fence)).await
            {
                let _ = offered.send(&mut pipe).await;
            } else if let StreamRequest::Pieces { blob, fence } = request
                && let Some((pieces, _place)) =
                    self.admit(&mut pipe, self.offer_pieces(peer, blob, fence)).await
            {
                let _ = pieces.serve(&mut pipe).await;
            }
        })
    }
}
