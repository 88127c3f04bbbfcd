//! Getting packages and large inputs to the controllers, and large outputs from them.

use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::api::{BlobRequest, Request};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::{Blob, Payload};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::Instant;

use super::content::{Content, Uploads};
use super::socket;
use super::{Link, Pauses, Plane, ask};
use crate::blobs::{BlobStore, NO_BLOBS};
use crate::sys::io_error;

/// A minute, and a second for each 256 KiB.
fn patience(bytes: u64) -> Duration {
    Duration::from_secs(60 + (bytes >> 18))
}

impl Plane {
    pub(crate) fn blob_store(&self) -> Result<&Arc<BlobStore>, Error> {
        if let Link::Local(.., Some(blob_store)) = &self.link {
            Ok(blob_store)
        } else {
            Err(ErrorCode::Limit.with(NO_BLOBS))
        }
    }

    /// Returns once a quorum of controllers has them all.
    pub(super) async fn replicate_blobs(&self, uploads: &Uploads) -> Result<(), Error> {
        let all = Vec::from_iter(uploads.keys().copied());
        let mut pauses = Pauses::new();
        let deadline = Instant::now() + patience(all.iter().map(|blob| blob.size).sum());
        if all.is_empty() || matches!(self.link, Link::Local(.., None)) {
            return all.is_empty().then_some(()).ok_or_else(|| ErrorCode::Limit.with(NO_BLOBS));
        }
        let lacking = async || ask!(self, Request::Blob(BlobRequest::Stock(all.clone())), Lacking);
        // Even those that count as stored are offered, since a cluster that was restored from a backup has none.
        let mut offers = lacking().await.map(|_| all.clone())?;
        while !offers.is_empty() {
            for blob in offers {
                self.put(blob, &uploads[&blob]).await?;
            }
            pauses.next().await;
            offers = lacking().await?;
            if !offers.is_empty() && Instant::now() >= deadline {
                return Err(ErrorCode::Timeout
                    .with("too few controllers have stored the package or the input; nothing was changed"));
            }
        }
        Ok(())
    }

    async fn put(&self, blob: Blob, content: &Content) -> Result<(), Error> {
        match &self.link {
            Link::Socket(dir) => socket::put(dir, blob, content.open().await?).await,
            Link::Local(..) if self.blob_store()?.notice(blob).await => Ok(()),
            Link::Local(..) => self.blob_store()?.put(blob, content.open().await?).await,
        }
    }

    pub(super) async fn bytes_of(&self, payload: Payload) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::with_capacity(payload.size() as usize);
        self.copy_out(payload, &mut bytes).await.map(|_| bytes)
    }

    pub(super) async fn copy_out(
        &self,
        payload: Payload,
        mut sink: impl AsyncWrite + Unpin,
    ) -> Result<u64, Error> {
        let source: Box<dyn AsyncRead + Send + Unpin> = match (&payload, &self.link) {
            (Payload::Inline(bytes), _) => Box::new(&bytes[..]),
            (Payload::Blob(blob), Link::Socket(dir)) => Box::new(socket::get(dir, *blob).await?),
            (Payload::Blob(blob), Link::Local(..)) => Box::new(self.open_blob(*blob).await?),
        };
        let mut source = source.take(payload.size());
        let mut hasher = blake3::Hasher::new();
        let mut buffer = vec![0; payload.size().min(256 << 10) as usize];
        let copied = async {
            while let length @ 1.. = source.read(&mut buffer).await? {
                hasher.update(&buffer[..length]);
                sink.write_all(&buffer[..length]).await?;
            }
            sink.flush().await
        };
        copied.await.map_err(io_error("cannot copy the output"))?;
        match payload.blob().filter(|blob| blob.digest != hasher.finalize().into()) {
            Some(blob) => {
                Err(ErrorCode::Damaged.with(format!("the blob {blob} is damaged here, or was cut short")))
            }
            None => Ok(payload.size()),
        }
    }

    /// This controller need not be one of the quorum that has it, and then fetches it in a moment.
    pub(crate) async fn open_blob(&self, blob: Blob) -> Result<tokio::fs::File, Error> {
        let path = self.blob_store()?.path(blob);
        let mut pauses = Pauses::new();
        let deadline = Instant::now() + patience(blob.size);
        loop {
            match tokio::fs::File::open(&path).await {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound && Instant::now() < deadline => {
                    if !ask!(self, Request::Blob(BlobRequest::Stock(vec![blob])), Lacking)?.is_empty()
                        && !path.exists()
                    {
                        return Err(ErrorCode::NotFound
                            .with("the controllers no longer have the output; a backup holds none"));
                    }
                    pauses.next().await
                }
                opened => {
                    return opened
                        .map_err(io_error(format_args!("this controller does not have {}", path.display())));
                }
            }
        }
    }
}
