//! Serves a controller's blobs, and the outputs of a host's claims, to those whom the kernel allows.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use futures::future::BoxFuture;
use moorline_kernel::access::StreamRequest;
use moorline_kernel::api::{BlobRequest, Request};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::model::{Blob, Fence};
use tokio::sync::Semaphore;

use super::BlobStore;
use super::chunks::{Offered, SILENCE};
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
}

impl Server {
    pub fn new(caller: Caller, blob_store: Arc<BlobStore>, open_output: OpenOutput) -> Self {
        Self { caller, blob_store, open_output, places: Semaphore::new(AT_ONCE) }
    }

    async fn send(&self, peer: NodeId, blob: Blob, fence: Option<Fence>, mut pipe: Pipe) {
        let place = self.places.try_acquire();
        let offered = match place {
            Ok(_) => self.offer(peer, blob, fence).await,
            Err(_) => Err(ErrorCode::Busy.with("it is sending as many blobs as it can")),
        };
        let verdict = offered.as_ref().map(drop);
        if let (Ok(Ok(())), Ok(offered)) =
            (tokio::time::timeout(SILENCE, mesh::send(&mut pipe, &verdict)).await, offered)
        {
            let _ = offered.send(&mut pipe).await;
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
    fn serve(&self, peer: NodeId, request: StreamRequest, pipe: Pipe) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if let StreamRequest::Read { blob, fence } = request {
                self.send(peer, blob, fence, pipe).await;
            }
        })
    }
}
