//! Following what a job says of how far it has come.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use moorline_kernel::base::{Error, ErrorCode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::JobHandle;
use super::jobs::passes;
use super::pulled::Pulled;

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// What a job [reports](crate::Context::progress), as a [`Stream`](futures::Stream). A slow reader gets only the latest. It ends
/// when the job has finished.
#[derive(Debug)]
#[must_use]
pub struct Progress<P>(Pulled<Watcher, Result<Value, Error>>, PhantomData<fn() -> P>);

struct Watcher {
    job: JobHandle,
    last: Option<Value>,
    done: bool,
}

impl<O> JobHandle<O> {
    /// Follows its progress. A report that is no `P` gives an `incompatible` error, after which reading goes on.
    pub fn progress<P: DeserializeOwned>(&self) -> Progress<P> {
        let watcher = Watcher { job: self.plane.job(self.id()), last: None, done: false };
        Progress(
            Pulled::new(watcher, |mut watcher| Box::pin(async move { watcher.next().await })),
            PhantomData,
        )
    }
}

impl Watcher {
    async fn next(&mut self) -> Option<Result<Value, Error>> {
        while !self.done {
            match self.job.info().await {
                Ok(info) if info.state.is_finished() => self.done = true,
                Ok(info) if info.progress.is_some() && info.progress != self.last => {
                    self.last.clone_from(&info.progress);
                    return info.progress.map(Ok);
                }
                Err(error) if !passes(&error) => {
                    self.done = true;
                    return Some(Err(error));
                }
                _ => tokio::time::sleep(LOOK_EVERY).await,
            }
        }
        None
    }
}

impl<P: DeserializeOwned> Progress<P> {
    /// The next report that differs from the last. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<Result<P, Error>> {
        futures::StreamExt::next(self).await
    }
}

impl<P: DeserializeOwned> futures::Stream for Progress<P> {
    type Item = Result<P, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let other =
            |error| ErrorCode::Incompatible.with(format!("the job's progress is of another type: {error}"));
        self.0
            .poll(cx)
            .map(|report| Some(report?.and_then(|json| serde_json::from_value(json).map_err(other))))
    }
}
