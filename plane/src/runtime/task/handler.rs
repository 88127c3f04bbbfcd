//! The handler of a typed job, as a runtime.

use std::fmt;
use std::time::Duration;

use moorline_kernel::model::Retry;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Context;
use crate::client::job::JobType;
use crate::runtime::{BoxError, Runtime, with_sources};

/// Why a handler failed, and whether to try again. Any error converts to one that is final, so `?` works. That
/// is why it cannot be a [`std::error::Error`] itself. The job's reason has the error's sources too.
#[derive(Debug)]
pub struct JobError {
    error: BoxError,
    retry: Retry,
}

pub(crate) struct Handler<I, O, F>(pub JobType<I, O>, pub F);

impl JobError {
    /// A failure that may pass. The job is tried again after a backoff, if it has an attempt left.
    pub fn passing(error: impl Into<BoxError>) -> Self {
        Self { error: error.into(), retry: Retry::Passing }
    }

    /// Another system has said to come back after this long. The first 20 times, that costs the job no attempt.
    pub fn rate_limited(retry_after: Duration) -> Self {
        Self { error: "it was rate-limited".into(), retry: Retry::After(retry_after) }
    }

    /// The error that it was made from.
    pub fn into_inner(self) -> BoxError {
        self.error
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
        let (input, output) = self.0.codecs();
        let handled = async {
            let bytes = ctx.input().await.map_err(JobError::passing)?;
            let unreadable = |error: crate::Error| JobError { error: error.into(), retry: Retry::Elsewhere };
            let running = self.1(ctx.clone(), input.read(bytes, "its input").map_err(unreadable)?);
            let result = running.await?;
            ctx.set_output(
                output
                    .write(&result)
                    .map_err(|error| format!("its result cannot be written as JSON: {error}"))?,
            );
            Ok(())
        };
        handled.await.map_err(|JobError { error, retry }| {
            ctx.set_retry(retry);
            error
        })
    }
}

/// The alternate form, `{:#}`, has the sources too.
impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() { f.write_str(&with_sources(&*self.error)) } else { self.error.fmt(f) }
    }
}
