//! Typed jobs: an async function on the hosts, and a value that goes to it and comes back as JSON.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use moorline_kernel::base::ErrorCode;
use moorline_kernel::model::Retry;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Decode, Job, json};
use crate::runtime::{BoxError, Context, Runtime};

/// The name of a kind of job, with the types of its input and its result. Hosts give it a
/// [handler](crate::NodeBuilder::handler), and anyone with a [`Plane`](crate::Plane) submits it.
///
/// ```
/// use moorline::{JobType, Node};
///
/// const LENGTH: JobType<String, usize> = JobType::new("length");
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let state = tempfile::tempdir()?;
/// let node = Node::controller(&state).handler(LENGTH, |_, text| async move { Ok(text.len()) }).start().await?;
/// let job = node.plane().submit(LENGTH.job(&"moor".into())).await?;
/// assert_eq!(job.result().await?, 4);
/// # Ok(node.stop_all().await?) }
/// ```
pub struct JobType<I, O> {
    name: &'static str,
    types: PhantomData<fn(I) -> O>,
}

/// Why a handler failed, and whether to try again. Any error converts to one that is final, so `?` works. That
/// is why it cannot be a [`std::error::Error`] itself.
#[derive(Debug)]
pub struct JobError {
    error: BoxError,
    retry: Retry,
}

pub(crate) struct Handler<I, O, F>(pub PhantomData<fn(I) -> O>, pub F);

impl<I, O> JobType<I, O> {
    /// The type with this name.
    pub const fn new(name: &'static str) -> Self {
        Self { name, types: PhantomData }
    }

    /// Its name.
    pub const fn name(self) -> &'static str {
        self.name
    }
}

impl<I: Serialize, O: DeserializeOwned> JobType<I, O> {
    /// A job with this input. It has the type's name.
    pub fn job(self, input: &I) -> Job<O> {
        let mut job = Job::of_type(self.name);
        let unwritable = |error| {
            ErrorCode::Invalid
                .with(format!("the input of `{}` cannot be written as JSON: {error}", self.name))
        };
        let input = job.workload.mistakes.note(json::encode(input).map_err(unwritable));
        let Job { workload, order, input, .. } = job.input(input.unwrap_or_default());
        Job { workload, order, input, decode: self.decode() }
    }
}

impl<I, O: DeserializeOwned> JobType<I, O> {
    pub(crate) fn decode(self) -> Decode<O> {
        |bytes| {
            serde_json::from_slice(&bytes).map_err(|error| {
                ErrorCode::Incompatible.with(format!("the job's result is of another type: {error}"))
            })
        }
    }
}

impl JobError {
    /// A failure that may pass. The job is tried again after a backoff, if it has an attempt left.
    pub fn passing(error: impl Into<BoxError>) -> Self {
        Self { error: error.into(), retry: Retry::Passing }
    }

    /// Another system has said to come back after this long. The first 20 times, that costs the job no attempt.
    pub fn rate_limited(retry_after: Duration) -> Self {
        Self { error: "it was rate-limited".into(), retry: Retry::After(retry_after) }
    }
}

impl<E: Into<BoxError>> From<E> for JobError {
    fn from(error: E) -> Self {
        Self { error: error.into(), retry: Retry::Never }
    }
}

impl<I, O, F, T> Runtime for Handler<I, O, F>
where
    I: DeserializeOwned + 'static,
    O: Serialize + 'static,
    F: Fn(Context, I) -> T + Send + Sync + 'static,
    T: Future<Output = Result<O, JobError>> + Send,
{
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        let handled = async {
            let bytes = ctx.input().await.map_err(JobError::passing)?;
            let running = match serde_json::from_slice(if bytes.is_empty() { b"null" } else { &bytes }) {
                Ok(input) => self.1(ctx.clone(), input),
                Err(error) => return Err(format!("its input is of another type: {error}").into()),
            };
            drop(bytes);
            let output = json::encode(&running.await?);
            ctx.set_output(output.map_err(|error| format!("its result cannot be written as JSON: {error}"))?);
            Ok(())
        };
        handled.await.map_err(|JobError { error, retry }| {
            ctx.set_retry(retry);
            error
        })
    }
}

impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<I, O> Clone for JobType<I, O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I, O> Copy for JobType<I, O> {}

impl<I, O> fmt::Debug for JobType<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JobType").field(&self.name).finish()
    }
}
