//! Blobs: packages, layers, and the large inputs and outputs of jobs. The kernel says which to fetch and who may read them.

mod chunks;
mod pieces;
mod server;
mod sharing;
mod store;
mod swarm;

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use moorline_kernel::access::StreamRequest;
use moorline_kernel::base::{Digest, Error, ErrorCode};
use moorline_kernel::model::Blob;
use moorline_kernel::port::{BlobCommand, BlobEvent, Source};
use tokio::time::Instant;

pub(crate) use self::server::Server;
pub(crate) use self::sharing::Sharing;
pub(crate) use self::store::BlobStore;
use crate::kernel_io::Port;
use crate::mesh::Mesh;
use crate::sys::Task;
use crate::sys::blocking_pool::{BlockingPool, off_the_runtime};
use crate::sys::disk::{AsyncFile, remove_tree};

pub(crate) const NO_BLOBS: &str = "this node has no such package, input or output on a disk of its own";

/// How long a download that nobody went on with is kept.
const STALE: Duration = Duration::from_secs(24 * 3600);

/// A controller's side of the blob port.
pub(crate) struct Blobs {
    blob_store: Arc<BlobStore>,
    mesh: Mesh,
    fetches: BTreeMap<Blob, Task>,
    deletes: BlockingPool,
    _scrub: Task,
}

impl Blobs {
    pub fn new(blob_store: Arc<BlobStore>, mesh: Mesh) -> Self {
        Self {
            _scrub: Task::spawn(blob_store.clone().scrub()),
            blob_store,
            mesh,
            fetches: BTreeMap::new(),
            deletes: BlockingPool::default(),
        }
    }
}

impl Port<BlobCommand> for Blobs {
    fn submit(&mut self, command: BlobCommand) {
        let blob_store = self.blob_store.clone();
        let mesh = self.mesh.clone();
        self.fetches.retain(|_, task| !task.0.is_finished());
        match command {
            BlobCommand::Fetch { blob, sources } => {
                let fetch = async move {
                    let fetched = async {
                        if blob_store.notice(blob).await {
                            return Ok(());
                        }
                        let part = blob_store.part(blob).await?;
                        let file = download(&mesh, blob, &sources, &part, Duration::ZERO).await?;
                        blob_store.commit(blob, file, part).await
                    };
                    if let Err(error) = fetched.await {
                        blob_store.tell(BlobEvent::Failed(blob, error.to_string()));
                    }
                };
                self.fetches.insert(blob, Task::spawn(fetch));
            }
            BlobCommand::Delete(blob) => {
                self.fetches.remove(&blob);
                self.deletes.push(move || blob_store.delete(blob));
            }
        }
    }
}

/// Completes the file at `part` from whichever sources have the blob. It gives up once a round of them all has got
/// nowhere, and nothing has for `patience`. A source that is only busy is waited for.
pub(crate) async fn download(
    mesh: &Mesh,
    blob: Blob,
    sources: &[Source],
    part: &Path,
    patience: Duration,
) -> io::Result<AsyncFile> {
    let began = Instant::now();
    let mut hopeful_at = Instant::now();
    loop {
        let mut added = 0;
        let mut busy = false;
        let mut why = "no node that has it is in reach".to_owned();
        for Source { node, addrs, fence } in sources {
            let request = StreamRequest::Read { blob, fence: *fence };
            let tried = async {
                let mut pipe = mesh.request_stream(*node, addrs.clone(), &request, chunks::SILENCE).await?;
                chunks::receive(&mut pipe, blob, part, &mut added).await
            };
            match tried.await {
                Ok(file) => return Ok(file),
                Err(error) => {
                    busy |= error
                        .get_ref()
                        .and_then(|inner| inner.downcast_ref::<Error>())
                        .is_some_and(|error| error.code() == ErrorCode::Busy);
                    why = format!("{node}: {error}");
                }
            }
        }
        if added > 0 || busy {
            hopeful_at = Instant::now();
        } else if hopeful_at.elapsed() >= patience {
            return Err(io::Error::other(why));
        }
        tokio::time::sleep((began.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_secs(2)))
            .await;
    }
}

/// What in a folder is named `DIGEST-NUMBER`, oldest first. Drafts that a crash left are deleted, and so are old
/// downloads. This blocks.
pub(crate) fn found_in(dir: &Path) -> Vec<(Digest, u64)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let modified = entry.metadata().and_then(|meta| meta.modified()).ok();
        let name = name.to_string_lossy();
        let (stem, suffix) = name.split_once('.').unwrap_or((&name, ""));
        let Some(named) = parse_name(stem) else {
            continue;
        };
        match suffix {
            "" => found.push((modified, named)),
            "part" if modified.and_then(|at| at.elapsed().ok()).is_some_and(|age| age < STALE) => {}
            _ => discard(&entry.path()),
        }
    }
    found.sort();
    found.into_iter().map(|(_, named)| named).collect()
}

fn parse_name(name: &str) -> Option<(Digest, u64)> {
    name.split_once('-').and_then(|(digest, number)| digest.parse().ok().zip(number.parse().ok()))
}

fn discard(path: &Path) {
    let _ = remove_tree(path);
}

/// A draft's path. Whatever is still there when this is dropped is deleted.
pub(crate) struct TempPath(pub PathBuf);

impl TempPath {
    pub fn beside(path: &Path) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(path.with_added_extension(NEXT.fetch_add(1, Ordering::Relaxed).to_string()))
    }
}

impl Drop for TempPath {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        off_the_runtime(move || discard(&path));
    }
}
