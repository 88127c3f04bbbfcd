//! One turn of one key: load it if need be, handle a call or a reminder, store what changed, and only then reply.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use moorline_kernel::base::{Error, ErrorCode, clip};
use moorline_kernel::model::{Bytes, Found, KeyWrite, Wanted};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::context::ActorContext;
use super::reminders;
use super::replies::{self, Steadiness};
use crate::actors::{Answer, CallError, Delivery, MESSAGE_BYTES, too_long};
use crate::client::json;
use crate::runtime::state::{Cache, Writer, unexpected};
use crate::runtime::{BoxError, Context, panicked, with_sources};

/// One owner for each customer, device or room, somewhere in the fleet.
///
/// A key is activated at its first call, handles one call at a time, and is dropped when it is idle, when memory is short or
/// when its shard moves. Only what it has put in its [state](ActorContext::state) outlasts that.
///
/// An `Err` or a panic fails the call, stores none of its changes, and ends the activation. The next call gets a new one. So an
/// error that is part of the protocol belongs in the reply.
///
/// ```
/// use moorline::{Actor, ActorContext, ActorType, BoxError, Node, Workload};
///
/// const COUNTER: ActorType<u64, u64> = ActorType::new("counter");
///
/// struct Counter(u64);
///
/// impl Counter {
///     async fn activate(ctx: ActorContext) -> Result<Self, BoxError> {
///         Ok(Self(ctx.state().get("count").await?.unwrap_or(0)))
///     }
/// }
///
/// impl Actor for Counter {
///     type Request = u64;
///     type Reply = u64;
///
///     async fn call(&mut self, ctx: &ActorContext, more: u64) -> Result<u64, BoxError> {
///         self.0 += more;
///         ctx.state().put("count", &self.0).await?;
///         Ok(self.0)
///     }
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), BoxError> {
/// # let state = tempfile::tempdir()?;
/// let node = Node::controller(&state).actor(COUNTER, Counter::activate).start().await?;
/// node.plane().apply(Workload::actors(COUNTER).shards(8)).await?;
/// assert_eq!(node.plane().actor(COUNTER, "ann@example.com").call(&2).await?, 2);
/// # Ok(node.stop_all().await?) }
/// ```
pub trait Actor: Send + 'static {
    /// What it is asked.
    type Request: DeserializeOwned + Send;
    /// What it answers.
    type Reply: Serialize;

    /// How long it stays active without a call.
    const IDLE: Duration = Duration::from_secs(300);
    /// How many calls may wait for it. A further one fails with `busy`.
    const MAILBOX: usize = 1024;

    /// Handles one call. When its shard moves, this has the workload's `stop_grace` to return, and is then dropped.
    fn call(
        &mut self,
        ctx: &ActorContext,
        request: Self::Request,
    ) -> impl Future<Output = Result<Self::Reply, BoxError>> + Send;

    /// Handles a [reminder](ActorContext::remind_after) that is due, as if it were a call. If that fails, it comes again after
    /// five seconds.
    fn remind(
        &mut self,
        ctx: &ActorContext,
        name: &str,
    ) -> impl Future<Output = Result<(), BoxError>> + Send {
        let _ = (ctx, name);
        async { Ok(()) }
    }
}

pub(super) type Activate<'a, A> = dyn Fn(ActorContext) -> BoxFuture<'static, Result<A, BoxError>> + Sync + 'a;

/// A key that is loaded. It has no actor while only its replies have been needed.
pub(super) struct Activation<A> {
    ctx: ActorContext,
    actor: Option<A>,
}

pub(super) enum Work {
    Call(Delivery),
    Wake,
}

/// What the turns of one shard share.
pub(super) struct Turns<'a, A> {
    pub shard: &'a Context,
    pub activate: &'a Activate<'a, A>,
    pub writer: Writer,
    pub steadiness: Mutex<Steadiness>,
}

/// What a turn leaves.
pub(super) struct Turned<A> {
    pub key: Bytes,
    pub activation: Option<Box<Activation<A>>>,
    pub wake: Wake,
}

pub(super) enum Wake {
    AsBefore,
    At(Option<u64>),
    /// A reminder has failed, or what is stored is not known.
    Soon,
}

impl<'s, A: Actor> Turns<'s, A> {
    pub async fn take(
        &self,
        key: Bytes,
        mut activation: Option<Box<Activation<A>>>,
        work: Work,
    ) -> Turned<A> {
        let mut delivery = if let Work::Call(delivery) = work { Some(delivery) } else { None };
        let handled =
            AssertUnwindSafe(self.handle(&key, &mut activation, delivery.as_mut())).catch_unwind().await;
        let result = match handled {
            Ok(Ok(answer)) => self
                .store(activation.as_ref().expect("it was loaded"))
                .await
                .map(|wake| (answer, wake))
                .map_err(|error| (error, Wake::Soon)),
            Ok(Err(error)) => Err((error, Wake::AsBefore)),
            Err(panic) => Err((
                ErrorCode::Failed.with(format!("the actor {}", clip(&panicked(&*panic), 1024))),
                Wake::AsBefore,
            )),
        };
        let wake = match (result, delivery) {
            (Ok((answer, wake_ms)), delivery) => {
                // The process may have stood still since it last looked, while another host took the shard.
                if let Some(delivery) = delivery.filter(|_| self.shard.holds_its_lease()) {
                    delivery.answer(answer);
                }
                activation.take_if(|activation| activation.actor.is_none());
                return Turned { key, activation, wake: Wake::At(wake_ms) };
            }
            (Err((error, wake)), Some(delivery)) => {
                match (error.code(), delivery.has_begun()) {
                    // Dropping it says whether it may have run, and has the caller look for the shard again.
                    (
                        ErrorCode::Forbidden
                        | ErrorCode::Unconfirmed
                        | ErrorCode::NoQuorum
                        | ErrorCode::NotRunning
                        | ErrorCode::Timeout,
                        _,
                    ) => {}
                    (_, has_begun) => delivery.answer(Answer::Failed(CallError::new(error, has_begun))),
                }
                wake
            }
            (Err((error, _)), None) => {
                let key = key.escape_ascii();
                self.shard.log(format_args!("a reminder of `{key}` failed: {error}"));
                tracing::warn!(%key, %error, "a reminder failed, and comes again");
                Wake::Soon
            }
        };
        Turned { key, activation: None, wake }
    }

    /// After an error, the activation is not to be used again.
    async fn handle(
        &self,
        key: &Bytes,
        activation: &mut Option<Box<Activation<A>>>,
        delivery: Option<&mut Delivery>,
    ) -> Result<Answer, Error> {
        let activation = match activation {
            Some(activation) => activation,
            None => activation.insert(Box::pin(self.load(key)).await?),
        };
        activation.ctx.cache.lock().open();
        match delivery {
            Some(delivery) => self.call(activation, delivery).await,
            None => Box::pin(self.wake(activation)).await.map(|()| Answer::Done(Bytes::default())),
        }
    }

    async fn load(&self, key: &Bytes) -> Result<Box<Activation<A>>, Error> {
        let Found::Entries(entries) =
            self.shard.state_link().read(self.shard.fence(), Wanted::Key(key.clone())).await?
        else {
            return Err(unexpected());
        };
        let cache = Arc::new(Mutex::new(Cache::new(key.clone(), entries)));
        Ok(Box::new(Activation {
            ctx: ActorContext { shard: self.shard.clone(), key: key.clone(), cache },
            actor: None,
        }))
    }

    async fn activated<'a>(
        &self,
        Activation { ctx, actor }: &'a mut Activation<A>,
    ) -> Result<(&'a mut A, &'a ActorContext), Error> {
        let actor = match actor {
            Some(actor) => actor,
            None => actor.insert(
                (self.activate)(ctx.clone())
                    .await
                    .map_err(|error| failed("the actor could not be activated", &error))?,
            ),
        };
        Ok((actor, ctx))
    }

    async fn call(&self, activation: &mut Activation<A>, delivery: &mut Delivery) -> Result<Answer, Error> {
        let id = delivery.call.id;
        if let Some(id) = id {
            let cache = activation.ctx.cache.lock();
            if let Some(reply) = replies::find(&cache, id) {
                return Ok(Answer::Done(reply));
            } else if delivery
                .call
                .doubted_for
                .is_some_and(|age| replies::may_be_forgotten(&cache, self.shard.now().wall_ms, age))
            {
                return Ok(Answer::failed(
                    ErrorCode::Unconfirmed
                        .with("so many calls have come since its first try that its id may be forgotten"),
                ));
            }
        }
        let request = match serde_json::from_slice(&delivery.call.request) {
            Ok(request) => request,
            Err(error) => {
                return Ok(Answer::refused(
                    ErrorCode::Incompatible
                        .with(format!("the request is of another type: {}", clip(&error.to_string(), 1024))),
                ));
            }
        };
        let (actor, ctx) = self.activated(activation).await?;
        delivery.begin();
        let reply = actor.call(ctx, request).await.map_err(|error| failed("the actor failed", &error))?;
        let reply = json::encode(&reply).map_err(|error| {
            ErrorCode::Failed.with(format!("the actor's reply cannot be written as JSON: {error}"))
        })?;
        if reply.len() > MESSAGE_BYTES {
            return Err(too_long("a reply"));
        } else if let Some(id) = id {
            replies::keep(&mut ctx.cache.lock(), id, self.shard.now().wall_ms, &reply)?;
        }
        Ok(Answer::Done(reply.into()))
    }

    async fn wake(&self, activation: &mut Activation<A>) -> Result<(), Error> {
        let due = reminders::take_due(&mut activation.ctx.cache.lock(), self.shard.now().wall_ms);
        let Some(name) = due else { return Ok(()) };
        let (actor, ctx) = self.activated(activation).await?;
        actor.remind(ctx, &name).await.map_err(|error| failed(&format!("`{name}`"), &error))
    }

    /// Returns when the key is to be woken.
    fn store<'a>(
        &'a self,
        activation: &Activation<A>,
    ) -> impl Future<Output = Result<Option<u64>, Error>> + use<'a, 's, A> {
        let mut cache = activation.ctx.cache.lock();
        let mut expiry = None;
        if !cache.entries().1.is_empty() {
            let now = self.shard.now();
            let forget_from = self.steadiness.lock().observe(now);
            // They go with a write that is made anyway, or once they have all expired.
            if forget_from <= now.wall_ms
                && (cache.has_changed() || replies::last_expiry(&cache) <= Some(now.wall_ms))
            {
                replies::forget_expired(&mut cache, now.wall_ms);
            }
            expiry = replies::last_expiry(&cache).map(|expiry| expiry.max(forget_from));
        }
        let wake_ms =
            reminders::next(&cache).map(|(_, reminder)| reminder.due_ms).into_iter().chain(expiry).min();
        let write = KeyWrite { key: activation.ctx.key.clone(), changes: cache.close(), wake_ms };
        let writer = &self.writer;
        async move {
            if !write.changes.is_empty() {
                writer.write(write).await?;
            }
            Ok(wake_ms)
        }
    }
}

fn failed(what: &str, error: &BoxError) -> Error {
    ErrorCode::Failed.with(format!("{what}: {}", clip(&with_sources(&**error), 4096)))
}

impl<A> Drop for Activation<A> {
    fn drop(&mut self) {
        // A context that the actor has passed on must not go on with what this activation knew.
        self.ctx.cache.lock().close();
        let actor = self.actor.take();
        drop(catch_unwind(AssertUnwindSafe(|| drop(actor))));
    }
}
