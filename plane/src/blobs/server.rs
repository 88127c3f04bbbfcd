//! Serves a controller's blobs, and the outputs of a host's claims, to those whom the kernel allows.

use std::io::ErrorKind;
use std::sync::Arc;

use moorline_kernel::api::{BlobRequest, Request};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::model::{Blob, Fence};
use tokio::sync::Semaphore;

use super::Depot;
use super::pieces::{Offered, SILENCE};
use crate::driver::Caller;
use crate::mesh::{self, Pipe};
use crate::ports::blocking;
use crate::runtime::Yard;

/// Blobs that are being sent. A further asker is told to come again.
const AT_ONCE: usize = 64;

pub(crate) struct Server {
    caller: Caller,
    depot: Arc<Depot>,
    yard: Arc<Yard>,
    places: Semaphore,
}

impl Server {
    pub fn new(caller: Caller, depot: Arc<Depot>, yard: Arc<Yard>) -> Self {
        Self { caller, depot, yard, places: Semaphore::new(AT_ONCE) }
    }

    pub async fn serve(&self, peer: NodeId, blob: Blob, fence: Option<Fence>, mut pipe: Pipe) {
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
        let (depot, yard) = (self.depot.clone(), self.yard.clone());
        let found = blocking(move || match (std::fs::File::open(depot.path(blob)), fence) {
            (Ok(file), _) => Offered::new(file, blob).inspect_err(|error| {
                if error.kind() == ErrorKind::InvalidData {
                    tracing::warn!(%blob, "a stored blob is damaged; another controller may have it");
                    depot.delete(blob);
                }
            }),
            (Err(_), Some(fence)) => Offered::new(yard.open_output(fence)?, blob),
            (Err(error), None) => Err(error),
        });
        found.await.map_err(|error| match error.kind() {
            ErrorKind::NotFound => ErrorCode::NotFound.with("it does not have it"),
            _ => ErrorCode::Damaged.with(format!("its copy cannot be read: {error}")),
        })
    }
}
