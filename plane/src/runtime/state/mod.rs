//! The state of a task or an actor, as its code sees it.

mod cache;
mod link;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;

use moorline_kernel::base::{Error, ErrorCode, clip};
use moorline_kernel::model::{Bytes, EntryName, Fence, Found, KeyWrite, Wanted};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) use self::cache::Cache;
pub(crate) use self::link::StateLink;
pub(super) use self::link::unexpected;
pub(super) use self::writer::{Writer, chain};
use crate::client::json;
use crate::sys::Task;

/// Small named values that outlast restarts and moves: an actor's, or those of one replica of a task. They are replicated in
/// the ledger, encrypted like secrets, and in its backups. Names are not encrypted. Cheap to clone.
///
/// **For a task**, each method asks the leader, and a change is durable when it returns. After its future is dropped, it may
/// still take effect.
///
/// **For an actor**, the methods work in memory. All the changes of one call are stored together once it returns `Ok`, and
/// before its reply is sent. If it fails or panics, none is.
///
/// # Errors
///
/// | Code | When |
/// |---|---|
/// | `limit` | A name is over 256 bytes, a value over 64 KiB, all of them over 256 KiB, or the cluster's state over 512 MiB |
/// | `invalid`, `incompatible` | A value cannot be written as JSON, or what is stored is of another type |
/// | `forbidden` | The fence is stale, since the replica has a newer instance; or this is a job, which has no state |
/// | `no-quorum`, `io` | For 30 s there was no leader, or its disk is full. Nothing was changed |
/// | `unconfirmed` | The change may or may not have taken effect |
/// | `conflict` | An actor's is used while that handles no call |
///
/// ```
/// async fn count_starts(ctx: moorline::Context) -> moorline::Result<()> {
///     let starts: u64 = ctx.state().get("starts").await?.unwrap_or(0);
///     ctx.state().put("starts", &(starts + 1)).await?;
///     Ok(ctx.stopped().await)
/// }
/// ```
#[derive(Clone)]
pub struct State(Place);

#[derive(Clone)]
enum Place {
    Actor(Arc<Mutex<Cache>>),
    Task(Arc<Replica>),
    None(&'static str),
}

struct Replica {
    link: Arc<StateLink>,
    fence: Fence,
    writer: Writer,
    _chain: Task,
}

/// Several changes to a [`State`], which take effect together or not at all. Mistakes are reported when they are applied.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Changes {
    values: BTreeMap<String, Option<Bytes>>,
    mistake: Option<Error>,
}

impl State {
    pub(super) fn of_actor(cache: Arc<Mutex<Cache>>) -> Self {
        Self(Place::Actor(cache))
    }

    pub(super) fn of_task(link: Arc<StateLink>, fence: Fence, runtime: &tokio::runtime::Handle) -> Self {
        let (writer, chain) = chain(fence);
        let shared = link.clone();
        let task = runtime.spawn(async move { chain.run(&shared).await });
        Self(Place::Task(Arc::new(Replica { link, fence, writer, _chain: Task(task) })))
    }

    pub(super) fn none(why: &'static str) -> Self {
        Self(Place::None(why))
    }

    /// The value of this name, read as JSON.
    pub async fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        let mistyped = |error| {
            ErrorCode::Incompatible
                .with(format!("the value of `{}` is of another type: {error}", clip(name, 80)))
        };
        self.value(name).await?.map(|bytes| serde_json::from_slice(&bytes).map_err(mistyped)).transpose()
    }

    /// The value of this name, as it is stored.
    pub async fn get_bytes(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.value(name).await?.map(|bytes| bytes.to_vec()))
    }

    async fn value(&self, name: &str) -> Result<Option<Bytes>, Error> {
        let entry = EntryName::Value(name.into());
        entry.check(0)?;
        match &self.0 {
            Place::Actor(cache) => {
                let cache = cache.lock();
                cache.check_open().map(|()| cache.get(&entry).cloned())
            }
            Place::Task(replica) => {
                Ok(replica.read(Wanted::Value(name.into())).await?.pop().map(|(_, value)| value))
            }
            Place::None(why) => Err(ErrorCode::Forbidden.with(*why)),
        }
    }

    /// The names that begin with `prefix`, in order.
    pub async fn list(&self, prefix: &str) -> Result<Vec<String>, Error> {
        EntryName::Value(prefix.into()).check(0)?;
        let names = |entries: &[(EntryName, Bytes)]| {
            let name = |(name, _): &(EntryName, _)| match name {
                EntryName::Value(name) if name.starts_with(prefix) => Some(name.clone()),
                _ => None,
            };
            entries.iter().filter_map(name).collect()
        };
        match &self.0 {
            Place::Actor(cache) => {
                let cache = cache.lock();
                cache.check_open().map(|()| names(cache.entries().0))
            }
            Place::Task(replica) => Ok(names(&replica.read(Wanted::Names(prefix.into())).await?)),
            Place::None(why) => Err(ErrorCode::Forbidden.with(*why)),
        }
    }

    /// Sets a value, as JSON.
    pub fn put<'a, T: Serialize + ?Sized>(
        &'a self,
        name: &str,
        value: &T,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<'a, T> {
        self.apply(Changes::new().put(name, value))
    }

    /// Sets a value to these bytes.
    pub async fn put_bytes(&self, name: &str, value: &[u8]) -> Result<(), Error> {
        self.apply(Changes::new().put_bytes(name, value)).await
    }

    /// Deletes a value, if there is one.
    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        self.apply(Changes::new().delete(name)).await
    }

    /// Makes all of these changes, or none.
    pub async fn apply(&self, changes: Changes) -> Result<(), Error> {
        changes.mistake.map_or(Ok(()), Err)?;
        let changes =
            changes.values.into_iter().map(|(name, value)| (EntryName::Value(name), value)).collect();
        match &self.0 {
            Place::Actor(cache) => cache.lock().apply(changes),
            Place::Task(replica) => {
                let write = KeyWrite { key: Bytes::default(), changes, wake_ms: None };
                write.validate()?;
                cache::check_changed(write.weight())?;
                replica.writer.write(write).await
            }
            Place::None(why) => Err(ErrorCode::Forbidden.with(*why)),
        }
    }
}

impl Replica {
    async fn read(&self, wanted: Wanted) -> Result<Vec<(EntryName, Bytes)>, Error> {
        match self.link.read(self.fence, wanted).await? {
            Found::Entries(entries) => Ok(entries),
            _ => Err(unexpected()),
        }
    }
}

impl Changes {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a value, as JSON.
    pub fn put<T: Serialize + ?Sized>(mut self, name: &str, value: &T) -> Self {
        match json::encode(&value) {
            Ok(bytes) => drop(self.values.insert(name.into(), Some(bytes.into()))),
            Err(error) => {
                self.mistake = Some(
                    ErrorCode::Invalid
                        .with(format!("`{}` cannot be written as JSON: {error}", clip(name, 80))),
                )
            }
        }
        self
    }

    /// Sets a value to these bytes.
    pub fn put_bytes(mut self, name: &str, value: &[u8]) -> Self {
        self.values.insert(name.into(), Some(value.into()));
        self
    }

    /// Deletes a value, if there is one.
    pub fn delete(mut self, name: &str) -> Self {
        self.values.insert(name.into(), None);
        self
    }
}

impl std::fmt::Debug for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("State").finish_non_exhaustive()
    }
}
