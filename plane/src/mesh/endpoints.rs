//! Following a workload's ready instances.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures::stream::{self, BoxStream, StreamExt};
use moorline_kernel::api::Endpoint;

/// A workload's ready instances, as a [`Stream`](futures::Stream): those that there are now, and then all of
/// them again after each change. A slow reader gets only the latest. It ends when the node stops.
#[must_use]
pub struct Endpoints(BoxStream<'static, Vec<Endpoint>>);

impl Endpoints {
    /// `next` is given the last item, and returns one that differs.
    pub(crate) fn new<S: Send + 'static, F>(
        first: Vec<Endpoint>,
        state: S,
        next: impl Fn(S, Vec<Endpoint>) -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Option<(Vec<Endpoint>, S)>> + Send + 'static,
    {
        let later = stream::unfold((state, first.clone()), move |(state, known)| {
            let changed = next(state, known);
            async { changed.await.map(|(now, state)| (now.clone(), (state, now))) }
        });
        Self(stream::iter([first]).chain(later).fuse().boxed())
    }

    /// The instances, at once the first time, and after that when they have changed. Dropping the future
    /// loses nothing.
    pub async fn next(&mut self) -> Option<Vec<Endpoint>> {
        self.0.next().await
    }
}

impl futures::Stream for Endpoints {
    type Item = Vec<Endpoint>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl std::fmt::Debug for Endpoints {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Endpoints").finish_non_exhaustive()
    }
}
