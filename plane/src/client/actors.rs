//! Naming a type of actor, and calling one.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use futures::FutureExt;
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::{Bytes, check_key};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Link, Plane, json};
use crate::actors::{CallError, MESSAGE_BYTES, Message, Origin, too_long};
use crate::mesh::Source;

const TIMEOUT: Duration = Duration::from_secs(30);

/// The name of a kind of [`Actor`](crate::Actor), with the types of its requests and its replies. Both travel as JSON.
pub struct ActorType<Request, Reply> {
    name: &'static str,
    version: u32,
    types: PhantomData<fn(Request) -> Reply>,
}

/// One actor, wherever it is. Making or dropping this does nothing.
#[must_use]
pub struct ActorRef<Request, Reply> {
    plane: Plane,
    /// The task that calls, unless the plane says who does.
    source: Option<Source>,
    /// With an empty request.
    message: Result<Message, Error>,
    types: PhantomData<fn(Request) -> Reply>,
}

impl<Request, Reply> ActorType<Request, Reply> {
    /// The type with this name, which is also that of its workload.
    pub const fn new(name: &'static str) -> Self {
        Self { name, version: 1, types: PhantomData }
    }

    /// Gives it another version than 1. Applying that rolls the shards over to the hosts that have it, with their state.
    /// Callers reach whichever version runs.
    #[must_use]
    pub const fn version(self, version: u32) -> Self {
        Self { version, ..self }
    }

    /// Its name.
    pub const fn name(self) -> &'static str {
        self.name
    }

    pub(crate) fn full_name(self) -> String {
        format!("{}@{}", self.name, self.version)
    }
}

impl Plane {
    /// The actor of this type that has the key: any bytes, up to 512. It can be called wherever [`connect`](Self::connect)
    /// could reach its workload.
    pub fn actor<Request, Reply>(
        &self,
        kind: ActorType<Request, Reply>,
        key: impl AsRef<[u8]>,
    ) -> ActorRef<Request, Reply> {
        self.actor_in(kind.name, key)
    }

    /// The same, in the workload of this name.
    pub fn actor_in<Request, Reply>(
        &self,
        workload: &str,
        key: impl AsRef<[u8]>,
    ) -> ActorRef<Request, Reply> {
        let key = key.as_ref();
        let message = check_key(key).and_then(|()| workload.parse()).map(|workload| Message {
            workload,
            key: key.into(),
            request: Bytes::default(),
            id: None,
            timeout: TIMEOUT,
        });
        ActorRef { plane: self.clone(), source: None, message, types: PhantomData }
    }

    pub(crate) async fn call_actor(
        &self,
        source: Option<&Source>,
        message: &Message,
    ) -> Result<Bytes, CallError> {
        let local = match &self.link {
            Link::Local(local) => local,
            Link::Distant(dialer) => return Box::pin(dialer.call_actor(message)).await,
        };
        let found;
        let source = match (source, self.origin) {
            (Some(source), _) => source,
            (None, None) => {
                if self.operator.is_some() {
                    let allowed = Box::pin(
                        self.order(moorline_kernel::api::Request::MayReach(message.workload.clone())),
                    );
                    allowed.await.map_err(|error| CallError::new(error, false))?;
                }
                let locate = || {
                    let plane = self.clone();
                    let workload = message.workload.clone();
                    async move { plane.locate(workload).await }.boxed()
                };
                return local.actors.call(Origin::Node(&locate), message).await;
            }
            (None, Some(origin)) => {
                found = origin
                    .fence
                    .filter(|_| origin.machine == local.identity.id())
                    .and_then(|fence| local.mesh.source(fence));
                let why =
                    || format!("only running work that `connects_to` `{}` may call it", message.workload);
                found.as_ref().ok_or_else(|| CallError::new(ErrorCode::Forbidden.with(why()), false))?
            }
        };
        local.actors.call(Origin::Instance(source), message).await
    }
}

impl<Request, Reply> ActorRef<Request, Reply> {
    pub(crate) fn called_by(self, source: Source) -> Self {
        Self { source: Some(source), ..self }
    }

    /// Gives the call an id, so that it takes effect once however often it is made, through a failover too. A repeat gets
    /// the first reply, whatever it asks. The id is stored with the call's changes, for five minutes or until the key's
    /// replies take 256 KiB, which is about 1,500 short ones.
    pub fn with_id(mut self, id: impl AsRef<[u8]>) -> Self {
        if let Ok(message) = &mut self.message {
            message.id = blake3::hash(id.as_ref()).as_bytes().first_chunk().copied();
        }
        self
    }

    /// How long a call waits, for a shard that moves and for the reply; 30 s by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        if let Ok(message) = &mut self.message {
            message.timeout = timeout;
        }
        self
    }
}

impl<Request: Serialize, Reply: DeserializeOwned> ActorRef<Request, Reply> {
    /// Has the actor handle the request, of up to 4 MiB, and activates it first if need be. The reply comes once all that
    /// the call stored is durable. [`CallError`] lists the ways to fail. After the future is dropped, the call may still run.
    ///
    /// Calls that overlap may be handled in any order.
    pub fn call(
        &self,
        request: &Request,
    ) -> impl Future<Output = Result<Reply, CallError>> + Send + use<Request, Reply> {
        let message = self.message.clone().and_then(|message| {
            let unwritable =
                |error| ErrorCode::Invalid.with(format!("the request cannot be written as JSON: {error}"));
            let request = json::encode(request).map_err(unwritable)?;
            if request.len() > MESSAGE_BYTES {
                return Err(too_long("a request"));
            }
            Ok(Message { request: request.into(), ..message })
        });
        let plane = self.plane.clone();
        let source = self.source.clone();
        async move {
            let reply = plane
                .call_actor(source.as_ref(), &message.map_err(|error| CallError::new(error, false))?)
                .await?;
            serde_json::from_slice(&reply).map_err(|error| {
                CallError::new(
                    ErrorCode::Incompatible.with(format!("the actor's reply is of another type: {error}")),
                    true,
                )
            })
        }
    }
}

impl<Request, Reply> Clone for ActorType<Request, Reply> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Request, Reply> Copy for ActorType<Request, Reply> {}

impl<Request, Reply> Clone for ActorRef<Request, Reply> {
    fn clone(&self) -> Self {
        Self {
            plane: self.plane.clone(),
            source: self.source.clone(),
            message: self.message.clone(),
            types: PhantomData,
        }
    }
}

impl<Request, Reply> fmt::Debug for ActorType<Request, Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ActorType").field(&self.full_name()).finish()
    }
}

impl<Request, Reply> fmt::Debug for ActorRef<Request, Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ActorRef").field(&self.message).finish()
    }
}
