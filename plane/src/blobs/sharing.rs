//! The packages and layers that a host fetches, and serves to others meanwhile and for a while after.
//!
//! A file is unlinked once it has been unpacked, and is served from its descriptor. So a crash leaves nothing to clear up.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::BoxFuture;
use moorline_kernel::access::StreamRequest;
use moorline_kernel::api::{BlobRequest, Reply};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::limits;
use moorline_kernel::model::{Blob, Cached, Fence};
use moorline_kernel::port::Source;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::chunks::{CHUNK, SILENCE};
use super::pieces::Pieces;
use super::swarm;
use crate::mesh::Mesh;
use crate::sys::blocking;
use crate::sys::blocking_pool::off_the_runtime;
use crate::sys::os::private_file;

/// Files that are kept for others. The oldest gives way.
const KEPT: usize = 64;
/// How long the leader has to name other hosts, before the controllers are asked for the blob itself.
const INTRODUCTION: Duration = Duration::from_secs(5);

/// Asks the leader, in this host's name.
type AskLeader = Box<dyn Fn(BlobRequest) -> BoxFuture<'static, Result<Reply, Error>> + Send + Sync>;

pub(crate) struct Sharing {
    me: NodeId,
    mesh: Mesh,
    ask_leader: AskLeader,
    shared: Mutex<BTreeMap<Cached, Shared>>,
}

struct Shared {
    pieces: Arc<Pieces>,
    /// Absent while it is being fetched.
    until: Option<Instant>,
}

/// Takes back the offer of a download that does not finish.
struct Unfinished<'a>(&'a Sharing, Cached);

impl Sharing {
    pub fn new(me: NodeId, mesh: Mesh, ask_leader: AskLeader) -> Arc<Self> {
        Arc::new(Self { me, mesh, ask_leader, shared: Mutex::default() })
    }

    /// Completes the file at `part`, which is to become `cached`, for the instance or the claim with this fence.
    pub async fn fetch(
        self: &Arc<Self>,
        (cached, blob): (Cached, Blob),
        fence: Fence,
        controllers: &[Source],
        part: &Path,
    ) -> io::Result<()> {
        let part = part.to_owned();
        let pieces =
            Arc::new(Pieces::new(blob, blocking(move || private_file().read(true).open(part)).await?));
        let open = |Source { node, addrs, .. }| async move {
            self.mesh.request_stream(node, addrs, &StreamRequest::Pieces { blob, fence }, SILENCE).await
        };
        // A controller has the blob itself, and one piece is not worth an introduction.
        if blob.size <= CHUNK || controllers.iter().any(|source| source.node == self.me) {
            return swarm::download(&pieces, &[], controllers, open).await;
        }
        self.shared.lock().insert(cached, Shared { pieces: pieces.clone(), until: None });
        let unfinished = Unfinished(self, cached);
        swarm::download(&pieces, &self.sharers(blob, fence).await, controllers, open).await?;
        std::mem::forget(unfinished);
        self.keep(cached);
        Ok(())
    }

    async fn sharers(&self, blob: Blob, fence: Fence) -> Vec<Source> {
        let asked = (self.ask_leader)(BlobRequest::Sharers { host: self.me, blob, fence });
        let Ok(Ok(Reply::Sharers(all))) = timeout(INTRODUCTION, asked).await else { return Vec::new() };
        all.into_iter().map(|(node, addrs)| Source { node, addrs, fence: Some(fence) }).collect()
    }

    fn keep(self: &Arc<Self>, cached: Cached) {
        let until = Instant::now() + limits::SHARING;
        let mut shared = self.shared.lock();
        if let Some(one) = shared.get_mut(&cached) {
            one.until = Some(until);
        }
        let oldest = shared.iter().filter_map(|(cached, one)| Some((one.until?, *cached))).min();
        let excess = oldest.filter(|_| shared.len() > KEPT);
        drop(shared);
        if let Some((_, oldest)) = excess {
            self.forget(oldest);
        }
        let me = Arc::downgrade(self);
        tokio::spawn(async move {
            tokio::time::sleep_until(until).await;
            let is_due =
                |me: &Arc<Self>| me.shared.lock().get(&cached).is_some_and(|one| one.until == Some(until));
            if let Some(me) = Weak::upgrade(&me).filter(is_due) {
                me.forget(cached);
            }
        });
    }

    pub fn forget(&self, cached: Cached) {
        if let Some(Shared { pieces, .. }) = self.shared.lock().remove(&cached) {
            pieces.abandon();
            // Closing the last descriptor deletes the file.
            off_the_runtime(move || drop(pieces));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.shared.lock().is_empty()
    }

    /// The pieces, if the leader says that the peer's own work names the blob. A stranger learns nothing from the refusal.
    pub(super) async fn offer(&self, peer: NodeId, blob: Blob, fence: Fence) -> Result<Arc<Pieces>, Error> {
        let refusal = || ErrorCode::Forbidden.with("it does not have that blob, or may not share it");
        let found =
            self.shared.lock().values().map(|one| &one.pieces).find(|pieces| pieces.blob == blob).cloned();
        let pieces = found.ok_or_else(refusal)?;
        (self.ask_leader)(BlobRequest::MayShare { peer, blob, fence }).await.map_err(|_| refusal())?;
        if pieces.is_begun().await { Ok(pieces) } else { Err(ErrorCode::Busy.with("it has no piece yet")) }
    }
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.0.forget(self.1);
    }
}
