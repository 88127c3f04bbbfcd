use std::time::Duration;

use futures::future::BoxFuture;
use moorline_kernel::api::{JobInfo, JobRequest, JobState, QueueInfo, Request};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::limits;
use moorline_kernel::model::{JobId, Payload, Submission};
use serde::de::DeserializeOwned;

use super::content::{Inputs, Uploads};
use super::images::Pins;
use super::job::Decode;
use super::{Pauses, Plane, ask};
use crate::{Job, JobType};

/// A job that has been submitted, with a result of type `O`. Dropping it cancels nothing.
pub struct JobHandle<O = Vec<u8>> {
    pub(super) plane: Plane,
    id: JobId,
    decode: Decode<O>,
}

/// A list of jobs that has not been asked for yet. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Jobs {
    plane: Plane,
    state: Option<JobState>,
    limit: usize,
    matching: Option<String>,
}

/// A look at the queue, perhaps with new limits for it. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Queue {
    plane: Plane,
    capacity: Option<u32>,
    keep: Option<u32>,
    keep_for: Option<Duration>,
}

impl Plane {
    /// Puts a job in the queue. Fails with `queue-full` if that is at its limit. After an `unconfirmed` error, or if
    /// the future is dropped, the job may be there or not; one with a [`key`](Job::key) can safely be submitted again.
    pub async fn submit<O>(&self, job: Job<O>) -> Result<JobHandle<O>, Error> {
        self.submit_all([job])
            .await?
            .pop()
            .ok_or_else(|| ErrorCode::Incompatible.with("the node's answer was empty"))
    }

    /// Submits up to 10,000 jobs in one write: all of them, or none. The handles are in the same order.
    pub async fn submit_all<O>(
        &self,
        jobs: impl IntoIterator<Item = Job<O>>,
    ) -> Result<Vec<JobHandle<O>>, Error> {
        let jobs: Vec<_> = jobs.into_iter().take(limits::JOB_BATCH + 1).collect();
        let mut batch = Vec::<Submission>::new();
        let mut uploads = Uploads::new();
        let mut decodes = Vec::new();
        let mut inputs = Inputs::default();
        let mut pins = Pins::new(self);
        for job in jobs {
            let decode = job.decode;
            let (kind, order) = job.prepare((&mut inputs, &mut pins), &mut uploads).await?;
            match batch.last_mut().filter(|last| last.kind == kind) {
                Some(last) => last.orders.push(order),
                None => batch.push(Submission { kind, orders: vec![order] }),
            }
            decodes.push(decode);
        }
        if !uploads.is_empty() {
            // Validate first, so that a mistake is not reported only after a long upload.
            Submission::validate_all(&batch)?;
            self.replicate_blobs(&uploads).await?;
        }
        let ids = ask!(self, Request::Job(JobRequest::Submit(batch)), Submitted)?;
        Ok(ids
            .into_iter()
            .zip(decodes)
            .map(|(id, decode)| JobHandle { plane: self.clone(), id, decode })
            .collect())
    }

    /// A handle on a job that was submitted earlier, or by someone else. Its calls fail with `not-found` if there is
    /// none.
    pub fn job(&self, id: JobId) -> JobHandle {
        JobHandle { plane: self.clone(), id, decode: Ok }
    }

    /// The jobs that the cluster has, oldest first.
    pub fn jobs(&self) -> Jobs {
        Jobs { plane: self.clone(), state: None, limit: usize::MAX, matching: None }
    }

    /// Of the jobs that wait for a host, the next of each kind, with why it waits. There are at most 1,000, the oldest.
    pub async fn waiting_jobs(&self) -> Result<Vec<JobInfo>, Error> {
        ask!(self, Request::Job(JobRequest::Waiting), Jobs)
    }

    /// How many jobs there are in each state, and the limits on them.
    pub fn queue(&self) -> Queue {
        Queue { plane: self.clone(), capacity: None, keep: None, keep_for: None }
    }
}

impl<O> JobHandle<O> {
    /// The job's number.
    pub fn id(&self) -> JobId {
        self.id
    }

    /// A handle on the same job that reads its result as this type's.
    pub fn typed<I, R: DeserializeOwned>(self, job_type: JobType<I, R>) -> JobHandle<R> {
        JobHandle { plane: self.plane, id: self.id, decode: job_type.decode() }
    }

    /// How it stands now.
    pub async fn info(&self) -> Result<JobInfo, Error> {
        ask!(self.plane, Request::Job(JobRequest::Show(self.id)), Job).map(|found| found.0)
    }

    /// Waits until it has finished, in whatever way. That goes on through a change of leader, and while there is no
    /// quorum. Dropping the future cancels nothing.
    pub async fn wait(&self) -> Result<JobInfo, Error> {
        self.finished().await.map(|(info, _)| info)
    }

    /// Waits as [`wait`](Self::wait) does, for the one result that was accepted. Fails with `failed` or `cancelled` if
    /// there is none.
    pub async fn result(&self) -> Result<O, Error> {
        (self.decode)(self.plane.bytes_of(self.id, self.output().await?).await?)
    }

    /// Like [`result`](Self::result), for an output that is too large to hold. Returns its size. Only the whole can be
    /// checked, so after an error, or if the future is dropped, discard what was written.
    pub async fn write_output(&self, sink: impl tokio::io::AsyncWrite + Unpin) -> Result<u64, Error> {
        self.plane.copy_out(self.id, self.output().await?, sink).await
    }

    async fn output(&self) -> Result<Payload, Error> {
        match self.finished().await? {
            (_, Some(output)) => Ok(output),
            (JobInfo { state: JobState::Cancelled, .. }, _) => {
                Err(ErrorCode::Cancelled.with(format!("job {} was cancelled", self.id)))
            }
            (JobInfo { reason, .. }, _) => {
                Err(ErrorCode::Failed.with(format!("job {} failed: {}", self.id, reason.unwrap_or_default())))
            }
        }
    }

    /// Ends it at once, so that no result will be accepted. A host that has it stops it as soon as it hears. Fails with
    /// `conflict` if it has succeeded or failed already.
    pub async fn cancel(&self) -> Result<(), Error> {
        self.plane.order(Request::Job(JobRequest::Cancel(self.id))).await
    }

    async fn finished(&self) -> Result<(JobInfo, Option<Payload>), Error> {
        let mut pauses = Pauses::new();
        let id = self.id;
        loop {
            match async { ask!(self.plane, Request::Job(JobRequest::Await(id)), Job) }.await {
                Ok(found) if found.0.state.is_finished() => return Ok(*found),
                Err(error) if !passes(&error) => return Err(error),
                _ => pauses.next().await,
            }
        }
    }
}

/// Whether a read that failed so is worth repeating.
pub(super) fn passes(error: &Error) -> bool {
    matches!(error.code(), ErrorCode::NoQuorum | ErrorCode::Busy)
}

impl Jobs {
    /// Only those in this state.
    pub fn state(self, state: JobState) -> Self {
        Self { state: Some(state), ..self }
    }

    /// Only those that have each of these words in their number, name, command, key or failure, in any letter case.
    pub fn matching(self, words: &str) -> Self {
        Self { matching: Some(words.into()), ..self }
    }

    /// Only this many, the newest.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }
}

impl IntoFuture for Jobs {
    type Output = Result<Vec<JobInfo>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let mut jobs: Vec<JobInfo> = Vec::new();
            loop {
                let before = jobs.last().map(|job| job.id);
                let limit = (self.limit - jobs.len()).min(1_000);
                let page = ask!(
                    self.plane,
                    Request::Job(JobRequest::List {
                        state: self.state,
                        before,
                        limit,
                        matching: self.matching.clone()
                    }),
                    Jobs
                )?;
                let last_page = page.len() < limit;
                jobs.extend(page);
                if last_page || jobs.len() >= self.limit {
                    jobs.reverse();
                    return Ok(jobs);
                }
            }
        })
    }
}

impl Queue {
    /// Sets how many jobs can be queued or running; 2,000,000 at first.
    pub fn capacity(self, jobs: u32) -> Self {
        Self { capacity: Some(jobs), ..self }
    }

    /// Sets how many finished jobs are kept, with their results and keys; 100,000 at first.
    pub fn keep(self, jobs: u32) -> Self {
        Self { keep: Some(jobs), ..self }
    }

    /// Sets how long they are kept; a day at first.
    pub fn keep_for(self, time: Duration) -> Self {
        Self { keep_for: Some(time), ..self }
    }
}

impl IntoFuture for Queue {
    type Output = Result<QueueInfo, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let request = match (self.capacity, self.keep, self.keep_for) {
            (None, None, None) => JobRequest::Queue,
            (capacity, keep, keep_for) => JobRequest::SetLimits { capacity, keep, keep_for },
        };
        Box::pin(async move { ask!(self.plane, Request::Job(request), Queue) })
    }
}

impl<O> Clone for JobHandle<O> {
    fn clone(&self) -> Self {
        Self { plane: self.plane.clone(), ..*self }
    }
}

impl<O> std::fmt::Debug for JobHandle<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("JobHandle").field(&self.id).finish()
    }
}
