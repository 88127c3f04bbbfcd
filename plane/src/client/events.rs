use std::pin::Pin;
use std::task::{Context, Poll};

use futures::stream::{self, BoxStream, Stream, StreamExt};
use moorline_kernel::api::Event;
use tokio::sync::broadcast::error::RecvError;

use super::dialer::Dialer;
use super::{Link, Plane};

/// What happens in the cluster, as a [`Stream`]. It ends when the node stops.
///
/// It never holds the node up: a reader that falls 8,192 events behind gets [`Event::Missed`].
#[must_use]
pub struct Events(BoxStream<'static, Event>);

impl Plane {
    /// The events from now on. A remote operator's begin once a controller has been reached.
    pub fn events(&self) -> Events {
        let receiver = match &self.link {
            Link::Distant(dialer @ Dialer::Operator(_)) => {
                return Events(dialer.clone().remote_events().fuse().boxed());
            }
            Link::Distant(dialer) => return Events(dialer.events().fuse().boxed()),
            Link::Local(_) => self.own_node().and_then(|local| local.caller.subscribe()),
        };
        let events = stream::unfold(receiver, |receiver| async {
            let mut receiver = receiver?;
            let event = match receiver.recv().await {
                Ok(event) => Event::clone(&event),
                Err(RecvError::Lagged(count)) => Event::missed(count),
                Err(RecvError::Closed) => return None,
            };
            Some((event, Some(receiver)))
        });
        Events(events.fuse().boxed())
    }
}

impl Events {
    /// The next event. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<Event> {
        self.0.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(cx)
    }
}

impl std::fmt::Debug for Events {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
