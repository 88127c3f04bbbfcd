//! A controller's blobs on disk.
//!
//! ```text
//! blobs/DIGEST-SIZE        a whole one, which matched its digest when it was written
//! blobs/DIGEST-SIZE.part   one that is being fetched
//! blobs/DIGEST-SIZE.N      one that an application is putting here
//! ```

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::Blob;
use moorline_kernel::port::{BlobEvent, Input};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::{TempPath, found_in};
use crate::kernel_io::Inbox;
use crate::sys::disk::AsyncFile;
use crate::sys::os::{private_dir, private_file, sync_dir};
use crate::sys::{absent_is_fine, blocking, io_error};

#[derive(Debug)]
pub(crate) struct BlobStore {
    dir: PathBuf,
    inbox: Inbox,
    /// Held from a change of a whole blob until the kernel has been told, so that it hears of them in order.
    turn: Mutex<()>,
}

impl BlobStore {
    /// This blocks.
    pub fn open(state: &Path, inbox: Inbox) -> (Arc<Self>, Vec<Blob>) {
        let dir = state.join("blobs");
        let held = found_in(&dir).into_iter().map(|(digest, size)| Blob { digest, size }).collect();
        (Arc::new(Self { dir, inbox, turn: Mutex::new(()) }), held)
    }

    pub fn path(&self, blob: Blob) -> PathBuf {
        self.dir.join(blob.to_string())
    }

    pub(super) async fn part(&self, blob: Blob) -> io::Result<PathBuf> {
        let dir = self.dir.clone();
        let part = self.path(blob).with_added_extension("part");
        blocking(move || private_dir(&dir).map(|()| part)).await
    }

    /// Whether it is here. If so the kernel is told, since the operator may have copied it in.
    pub async fn notice(self: &Arc<Self>, blob: Blob) -> bool {
        let me = self.clone();
        blocking(move || {
            let _turn = me.turn.lock();
            me.path(blob).exists().then(|| me.tell(BlobEvent::Held(blob))).is_some()
        })
        .await
    }

    pub(super) fn tell(&self, event: BlobEvent) {
        self.inbox.send(Input::Blob(event));
    }

    /// Reads exactly its bytes.
    pub async fn put(self: &Arc<Self>, blob: Blob, source: impl AsyncRead + Unpin) -> Result<(), Error> {
        let written = async {
            let dir = self.dir.clone();
            let draft = TempPath::beside(&self.path(blob));
            let open = move || {
                private_dir(&dir)
                    .and_then(|()| private_file().open(&draft.0))
                    .map(|file| (AsyncFile::new(file), draft))
            };
            let (file, draft) = blocking(open).await?;
            let mut source = source.take(blob.size);
            let mut hasher = blake3::Hasher::new();
            let mut buffer = Vec::with_capacity(256 << 10);
            while source.read_buf(&mut buffer).await? > 0 {
                hasher.update(&buffer);
                buffer = file.write_all(buffer).await?;
                buffer.clear();
            }
            let right = (hasher.count(), hasher.finalize().into()) == (blob.size, blob.digest);
            match right {
                true => self.commit(blob, file, draft.0.clone()).await.map(|()| true),
                false => Ok(false),
            }
        };
        let changed = || ErrorCode::Conflict.with("a package or an input changed while it was being read");
        written.await.map_err(io_error(self.dir.display()))?.then_some(()).ok_or_else(changed)
    }

    /// `file`, at `draft`, is known to be the blob.
    pub(super) async fn commit(
        self: &Arc<Self>,
        blob: Blob,
        file: AsyncFile,
        draft: PathBuf,
    ) -> io::Result<()> {
        let me = self.clone();
        // What a failed sync left reads back whole and is not on the disk, so no later try may build on it.
        file.with(move |file| {
            file.sync_all().inspect_err(|_| _ = fs::remove_file(&draft))?;
            let _turn = me.turn.lock();
            fs::rename(draft, me.path(blob))?;
            me.dir
                .ancestors()
                .take(2)
                .try_for_each(sync_dir)
                .inspect_err(|_| _ = fs::remove_file(me.path(blob)))?;
            me.tell(BlobEvent::Held(blob));
            Ok(())
        })
        .await
    }

    /// This blocks.
    pub fn delete(&self, blob: Blob) {
        let _turn = self.turn.lock();
        for path in [self.path(blob), self.path(blob).with_added_extension("part")] {
            if let Err(error) = absent_is_fine(fs::remove_file(&path)) {
                tracing::warn!(path = %path.display(), %error, "cannot delete a blob");
            }
        }
        self.tell(BlobEvent::Gone(blob));
    }
}
