use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use moorline_kernel::api::{ClaimInfo, JobRequest, Request};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::Fence;
use moorline_kernel::port::LogChunk;
use tokio::time::Instant;

use super::jobs::passes;
use super::pulled::Pulled;
use super::{JobHandle, Pauses, ask};

/// How long a follower waits for the host of a claim that has ended. A new leader has yet to hear from any.
const PATIENCE: Duration = Duration::from_secs(3);

/// What a job wrote to standard output and standard error, read from its hosts one claim after another, as a
/// [`Stream`](futures::Stream).
#[derive(Debug)]
#[must_use]
pub struct JobLogs(Pulled<Reader, Result<JobLogChunk, Error>>);

struct Reader {
    job: JobHandle,
    follow: bool,
    /// Only so many of each claim's last bytes.
    tail: Option<u64>,
    /// The claim that is being read, or the least that is left, and how far.
    fence: Fence,
    offset: u64,
    /// Unless it is followed, where that claim's log ended when it was first read.
    end: Option<u64>,
    unreachable_since: Option<Instant>,
    done: bool,
}

/// Some of a job's log. It can end in the middle of a line, or of a character.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobLogChunk {
    /// The claim under which it was written.
    pub claim: ClaimInfo,
    /// How many bytes before these were no longer kept.
    pub missed: u64,
    /// The bytes, as they were written.
    pub bytes: Vec<u8>,
}

impl<O> JobHandle<O> {
    /// The logs that the hosts of its last five claims have kept.
    pub fn logs(&self) -> JobLogs {
        let job = self.plane.job(self.id());
        let reader = Reader {
            job,
            follow: false,
            tail: None,
            fence: Fence::default(),
            offset: 0,
            end: None,
            unreachable_since: None,
            done: false,
        };
        JobLogs(Pulled::new(reader, |mut reader| Box::pin(async move { reader.next().await })))
    }
}

impl JobLogs {
    /// If `true`, goes on with new output and new claims until the job has finished.
    pub fn follow(mut self, follow: bool) -> Self {
        self.0.reader().follow = follow;
        self
    }

    /// Begins each claim's log at most this many bytes before its end. What is passed over counts as [`missed`](JobLogChunk::missed).
    pub fn tail_bytes(mut self, bytes: u64) -> Self {
        self.0.reader().tail = Some(bytes);
        self
    }

    /// The next bytes. A host that is out of reach gives an `unreachable` error, after which reading goes on with the
    /// next claim. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<Result<JobLogChunk, Error>> {
        futures::StreamExt::next(self).await
    }
}

impl Reader {
    async fn next(&mut self) -> Option<Result<JobLogChunk, Error>> {
        let mut pauses = Pauses::new();
        while !self.done {
            match self.read(&mut pauses).await {
                Ok(None) => {}
                Err(error) if self.follow && passes(&error) => pauses.next().await,
                result => {
                    self.done = result.as_ref().is_err_and(|error| error.code() != ErrorCode::Unreachable);
                    return result.transpose();
                }
            }
        }
        None
    }

    async fn read(&mut self, pauses: &mut Pauses) -> Result<Option<JobLogChunk>, Error> {
        let info = self.job.info().await?;
        let Some(claim) = info.claims.into_iter().find(|claim| claim.fence >= self.fence) else {
            self.done = !self.follow || info.state.is_finished();
            if !self.done {
                pauses.next().await;
            }
            return Ok(None);
        };
        if std::mem::replace(&mut self.fence, claim.fence) != claim.fence {
            self.offset = 0;
            self.end = None;
        }
        let plane = &self.job.plane;
        let fence = claim.fence;
        let read =
            async |offset| ask!(plane, Request::Job(JobRequest::Logs { job: info.id, fence, offset }), Logs);
        let fetch = async {
            if self.end.is_some_and(|end| self.offset >= end) {
                return Ok(LogChunk::default());
            }
            let from = match self.tail.filter(|_| self.offset == 0) {
                Some(bytes) => read(LogChunk::END).await?.offset.saturating_sub(bytes),
                None => self.offset,
            };
            let chunk = read(from).await?;
            if !self.follow && self.end.is_none() {
                self.end = Some(read(LogChunk::END).await?.offset);
            }
            Ok::<_, Error>(chunk)
        };
        let mut missed = None;
        match fetch.await {
            Ok(chunk) if !chunk.bytes.is_empty() => {
                let missed = chunk.offset.saturating_sub(self.offset);
                self.offset = chunk.offset.saturating_add(chunk.bytes.len() as u64);
                self.unreachable_since = None;
                return Ok(Some(JobLogChunk { claim, missed, bytes: chunk.bytes }));
            }
            Err(error) if error.code() == ErrorCode::Unreachable => missed = Some(error),
            // The claim has been refused meanwhile.
            Err(error) if error.code() != ErrorCode::NotFound => return Err(error),
            _ => self.unreachable_since = None,
        }
        let hopes =
            missed.is_some() && self.unreachable_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE;
        if self.follow && (claim.ending.is_none() || hopes) {
            pauses.next().await;
            return Ok(None);
        }
        self.fence = Fence::new(claim.fence.get() + 1);
        self.offset = 0;
        self.end = None;
        self.unreachable_since = None;
        missed.map_or(Ok(None), Err)
    }
}

impl futures::Stream for JobLogs {
    type Item = Result<JobLogChunk, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll(cx)
    }
}
