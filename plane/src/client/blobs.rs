//! Getting packages and large inputs to the controllers, and large outputs from them.

use std::io::ErrorKind;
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
use crate::sys::{blocking, io_error};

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
        // Even those that count as stored are offered, which mends a copy that is damaged or lost.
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
            (Payload::Blob(blob), Link::Local(..)) => {
                Box::new(tokio::fs::File::from_std(self.open_blob(*blob).await?))
            }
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

    /// This controller need not be one of the quorum that has it, or its copy may be damaged. It then fetches it in a moment.
    pub(crate) async fn open_blob(&self, blob: Blob) -> Result<std::fs::File, Error> {
        let mut pauses = Pauses::new();
        let deadline = Instant::now() + patience(blob.size);
        let mut is_hopeless = false;
        loop {
            let store = self.blob_store()?.clone();
            match blocking(move || store.open_whole(blob)).await {
                Ok(file) => return Ok(file),
                Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) => {
                    return Err(io_error(format_args!("cannot read the blob {blob}"))(error));
                }
                Err(_) if is_hopeless || Instant::now() >= deadline => {
                    return Err(ErrorCode::NotFound.with(format!(
                        "the blob {blob} is damaged or lost here, and no controller in reach has it whole"
                    )));
                }
                Err(_) => {
                    let here = self.this_node().await?;
                    let is_cut_off = here.controllers.len() > 1
                        && !here.controllers.iter().any(|other| other.id != here.id && other.connected);
                    let lacking =
                        async { ask!(self, Request::Blob(BlobRequest::Stock(vec![blob])), Lacking) };
                    is_hopeless = is_cut_off || lacking.await.is_ok_and(|lacking| !lacking.is_empty());
                    pauses.next().await;
                }
            }
        }
    }
}
