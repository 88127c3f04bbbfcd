//! A controller's blobs on disk.
//!
//! ```text
//! blobs/DIGEST-SIZE        a whole one, which matched its digest when it was written
//! blobs/DIGEST-SIZE.part   one that is being fetched
//! blobs/DIGEST-SIZE.N      one that an application is putting here, or that is being pulled
//! ```

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::base::{Digest, Error, ErrorCode};
use moorline_kernel::model::Blob;
use moorline_kernel::port::{BlobEvent, Input};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::{TempPath, found_in, parse_name};
use crate::kernel_io::Inbox;
use crate::sys::disk::AsyncFile;
use crate::sys::os::{private_dir, private_file, sync_dir};
use crate::sys::state_files::BLOBS;
use crate::sys::{absent_is_fine, blocking, io_error};

const SCRUB_EVERY: Duration = Duration::from_secs(24 * 3600);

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
        (Arc::new(Self { dir: state.join(BLOBS), inbox, turn: Mutex::new(()) }), Self::found(state))
    }

    /// This blocks.
    pub fn found(state: &Path) -> Vec<Blob> {
        found_in(&state.join(BLOBS)).into_iter().map(|(digest, size)| Blob { digest, size }).collect()
    }

    /// Its file, once that has been found to match its digest. This blocks.
    pub fn open_whole(&self, blob: Blob) -> io::Result<File> {
        self.checked(blob, |mut file| {
            let mut hasher = blake3::Hasher::new();
            hasher.update_reader(&mut file)?;
            if (hasher.count(), hasher.finalize().into()) != (blob.size, blob.digest) {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "its bytes do not match its digest"));
            }
            file.rewind().map(|()| file)
        })
    }

    /// A file that `check` finds to be something else, or cannot read, becomes the start of a fetch. The kernel then has the
    /// rest fetched from another controller. This blocks.
    pub(super) fn checked<T>(&self, blob: Blob, check: impl FnOnce(File) -> io::Result<T>) -> io::Result<T> {
        let path = self.path(blob);
        check(File::open(&path)?).map_err(|error| {
            tracing::warn!(%blob, %error, "a stored blob is damaged; another controller may have it");
            let _turn = self.turn.lock();
            if fs::rename(&path, path.with_added_extension("part")).is_ok() {
                self.tell(BlobEvent::Gone(blob));
            }
            io::Error::new(io::ErrorKind::InvalidData, error)
        })
    }

    /// Reads each blob once a day, so that damage is mended while another controller still has it whole.
    pub(super) async fn scrub(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SCRUB_EVERY).await;
            let dir = self.dir.clone();
            let names = blocking(move || {
                Vec::from_iter(
                    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name()),
                )
            })
            .await;
            for (digest, size) in names.iter().filter_map(|name| parse_name(name.to_str()?)) {
                let me = self.clone();
                blocking(move || drop(me.open_whole(Blob { digest, size }))).await;
            }
        }
    }

    pub fn path(&self, blob: Blob) -> PathBuf {
        self.dir.join(blob.to_string())
    }

    pub(super) async fn part(&self, blob: Blob) -> io::Result<PathBuf> {
        let dir = self.dir.clone();
        let part = self.path(blob).with_added_extension("part");
        blocking(move || private_dir(&dir).map(|()| part)).await
    }

    /// Whether it is here, and whole. If so the kernel is told, since the operator may have copied it in.
    pub async fn notice(self: &Arc<Self>, blob: Blob) -> bool {
        let me = self.clone();
        blocking(move || {
            let is_whole = me.open_whole(blob).is_ok();
            let _turn = me.turn.lock();
            (is_whole && me.path(blob).exists()).then(|| me.tell(BlobEvent::Held(blob))).is_some()
        })
        .await
    }

    pub(super) fn tell(&self, event: BlobEvent) {
        self.inbox.send(Input::Blob(event));
    }

    /// An empty file for bytes that are to become a blob. It is named so that a start after a crash deletes it.
    pub async fn draft(&self, digest: Digest, size: u64) -> io::Result<(File, TempPath)> {
        let dir = self.dir.clone();
        let draft = TempPath::beside(&self.path(Blob { digest, size }));
        blocking(move || {
            private_dir(&dir)
                .and_then(|()| private_file().read(true).open(&draft.0))
                .map(|file| (file, draft))
        })
        .await
    }

    /// Reads exactly its bytes.
    pub async fn put(self: &Arc<Self>, blob: Blob, source: impl AsyncRead + Unpin) -> Result<(), Error> {
        let written = async {
            let (file, draft) = self.draft(blob.digest, blob.size).await?;
            let file = AsyncFile::new(file);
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
    pub async fn commit(self: &Arc<Self>, blob: Blob, file: AsyncFile, draft: PathBuf) -> io::Result<()> {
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
