//! Getting packages and large inputs to the controllers, and large outputs from them.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::api::{BlobRequest, JobRequest, Request};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::{Blob, JobId, Payload};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::Instant;

use super::content::{Upload, Uploads};
use super::protocol::Ask;
use super::{Link, Pauses, Plane, ask};
use crate::blobs::{BlobStore, NO_BLOBS};
use crate::kernel_io::Simulator;
use crate::sys::{blocking, io_error};

const REMIND_EVERY: Duration = Duration::from_secs(5);

/// A minute, and a second for each 256 KiB.
fn patience(bytes: u64) -> Duration {
    Duration::from_secs(60 + (bytes >> 18))
}

impl Plane {
    pub(crate) fn blob_store(&self) -> Result<&Arc<BlobStore>, Error> {
        let blob_store = if let Link::Local(local) = &self.link { local.blob_store.as_ref() } else { None };
        blob_store.ok_or_else(|| ErrorCode::Limit.with(NO_BLOBS))
    }

    fn simulator(&self) -> Option<&dyn Simulator> {
        if let Link::Local(local) = &self.link { local.simulator.as_deref() } else { None }
    }

    /// Returns once a quorum of controllers has them all.
    pub(super) async fn replicate_blobs(&self, uploads: &Uploads) -> Result<(), Error> {
        let all = Vec::from_iter(uploads.keys().copied());
        let mut pauses = Pauses::new();
        let deadline = Instant::now() + patience(all.iter().map(|blob| blob.size).sum());
        if all.is_empty() {
            return Ok(());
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
                    .with("too few controllers have stored the package, the image or the input; nothing was changed"));
            }
        }
        Ok(())
    }

    async fn put(&self, blob: Blob, upload: &Upload) -> Result<(), Error> {
        if !matches!(upload, Upload::Pulled)
            && !self.has_blob(blob).await?
            && let Some(source) = upload.open().await?
        {
            self.put_blob(blob, source).await?;
        }
        Ok(())
    }

    /// Does the work, and meanwhile keeps the controllers from dropping blobs that nothing names yet.
    pub(super) async fn keeping<T>(&self, blobs: impl Fn() -> Vec<Blob>, work: impl Future<Output = T>) -> T {
        let remind = async {
            loop {
                tokio::time::sleep(REMIND_EVERY).await;
                if let blobs @ [_, ..] = &blobs()[..] {
                    let _ = self.order(Request::Blob(BlobRequest::Stock(blobs.to_vec()))).await;
                }
            }
        };
        tokio::select! {
            done = work => done,
            never = remind => never,
        }
    }

    /// Whether the controller in this process has it whole. Any other says so itself when it is offered.
    pub(crate) async fn has_blob(&self, blob: Blob) -> Result<bool, Error> {
        Ok(match (self.dialer().await?, self.simulator()) {
            (Some(_), _) => false,
            (None, Some(simulator)) => simulator.holds(blob),
            (None, None) => self.blob_store()?.notice(blob).await,
        })
    }

    pub(crate) async fn put_blob(&self, blob: Blob, source: impl AsyncRead + Unpin) -> Result<(), Error> {
        match (self.dialer().await?, self.simulator()) {
            (Some(dialer), _) => dialer.put(blob, source).await,
            (None, Some(simulator)) => {
                let mut bytes = Vec::new();
                source
                    .take(blob.size)
                    .read_to_end(&mut bytes)
                    .await
                    .map_err(io_error("cannot read the blob"))?;
                simulator.put(blob, bytes);
                Ok(())
            }
            (None, None) => self.blob_store()?.put(blob, source).await,
        }
    }

    /// Fails unless this caller may store it.
    pub(crate) async fn check_upload(&self, blob: Blob) -> Result<(), Error> {
        if self.origin.is_none() && self.operator.is_none() {
            Ok(())
        } else {
            self.order(Request::Blob(BlobRequest::Stock(vec![blob]))).await
        }
    }

    /// The output of a job that this caller may read, if it is a blob.
    pub(crate) async fn open_output(&self, job: JobId) -> Result<Box<dyn AsyncRead + Send + Unpin>, Error> {
        if let Some(dialer) = self.dialer().await? {
            return Ok(Box::new(dialer.open(&Ask::Output { job, stale: self.stale }).await?));
        }
        let (_, output) = *ask!(self, Request::Job(JobRequest::Show(job)), Job)?;
        let blob = output
            .as_ref()
            .and_then(Payload::blob)
            .ok_or_else(|| ErrorCode::NotFound.with(format!("job {job} has no large output")))?;
        Self { origin: None, operator: None, ..self.clone() }.read_blob(blob).await
    }

    async fn read_blob(&self, blob: Blob) -> Result<Box<dyn AsyncRead + Send + Unpin>, Error> {
        Ok(match self.simulator().and_then(|simulator| simulator.read(blob)) {
            Some(bytes) => Box::new(std::io::Cursor::new(bytes)),
            None => Box::new(tokio::fs::File::from_std(self.open_blob(blob).await?)),
        })
    }

    pub(super) async fn bytes_of(&self, job: JobId, payload: Payload) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::with_capacity(payload.size() as usize);
        self.copy_out(job, payload, &mut bytes).await.map(|_| bytes)
    }

    pub(super) async fn copy_out(
        &self,
        job: JobId,
        payload: Payload,
        mut sink: impl AsyncWrite + Unpin,
    ) -> Result<u64, Error> {
        let source: Box<dyn AsyncRead + Send + Unpin> = match &payload {
            Payload::Inline(bytes) => Box::new(&bytes[..]),
            Payload::Blob(blob) if self.own_node().is_some() && self.dialer().await?.is_none() => {
                self.read_blob(*blob).await?
            }
            Payload::Blob(_) => Box::pin(self.open_output(job)).await?,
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
