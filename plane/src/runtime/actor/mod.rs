//! Runs the actors of one shard, as one exclusive task.
//!
//! The ledger gives a shard one instance at a time, and that gives each key one activation. An activation reads from memory,
//! which is safe for as long as the lease runs, and writes under the fence before it replies.

mod activation;
mod context;
mod reminders;
mod replies;
mod shard;
mod wakes;

use std::marker::PhantomData;

use futures::FutureExt;

pub use self::activation::Actor;
pub use self::context::ActorContext;
use super::{BoxError, Context, Runtime};

/// A type of actor, as a runtime.
pub(crate) struct Actors<A, F>(F, PhantomData<fn() -> A>);

impl<A, F> Actors<A, F> {
    pub fn new(activate: F) -> Self {
        Self(activate, PhantomData)
    }
}

impl<A: Actor, F, T> Runtime for Actors<A, F>
where
    F: Fn(ActorContext) -> T + Send + Sync + 'static,
    T: Future<Output = Result<A, BoxError>> + Send + 'static,
{
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        Ok(shard::run(ctx, &|actor| self.0(actor).boxed()).await?)
    }
}
