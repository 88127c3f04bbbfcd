//! A reader with an async method for its next item, as something to poll.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

/// Dropping a read that is under way must lose nothing.
pub(super) struct Pulled<R, T> {
    reader: Arc<tokio::sync::Mutex<R>>,
    next: fn(OwnedMutexGuard<R>) -> BoxFuture<'static, Option<T>>,
    /// The lock only makes this `Sync`.
    pending: Mutex<Option<BoxFuture<'static, Option<T>>>>,
}

impl<R, T> Pulled<R, T> {
    pub fn new(reader: R, next: fn(OwnedMutexGuard<R>) -> BoxFuture<'static, Option<T>>) -> Self {
        Self { reader: Arc::new(reader.into()), next, pending: Mutex::new(None) }
    }

    pub fn reader(&mut self) -> OwnedMutexGuard<R> {
        *self.pending.get_mut() = None;
        self.reader.clone().try_lock_owned().expect("only a pending read holds it")
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<T>> {
        let mut read = self.pending.get_mut().take().unwrap_or_else(|| (self.next)(self.reader()));
        let polled = read.as_mut().poll(cx);
        if polled.is_pending() {
            *self.pending.get_mut() = Some(read);
        }
        polled
    }
}

impl<R, T> std::fmt::Debug for Pulled<R, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}
