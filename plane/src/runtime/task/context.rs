use std::fmt::Display;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::Shared;
use moorline_kernel::api::Endpoint;
use moorline_kernel::base::{Error, ErrorCode, Name, NodeId, Now};
use moorline_kernel::model::{Fence, JobResult, Vitals};
use moorline_kernel::port::Launch;
use parking_lot::Mutex;

use super::lease::Lease;
use super::progress::Throttle;
use crate::Plane;
use crate::actors::{Delivery, Shards};
use crate::client::{ActorRef, ActorType};
use crate::kernel_io::{Clock, Inbox, Simulator};
use crate::logs::{self, MemoryLog, Shipper};
use crate::mesh::{Endpoints, Incoming, Mesh, Source, Stream};
use crate::runtime::launch::Prepared;
use crate::runtime::{ArtifactDirs, State, StateLink};

/// One run of an instance, or one attempt at a job, as its task, handler or [`Runtime`](crate::Runtime) sees it. Cheap to clone.
///
/// ```
/// async fn index(ctx: moorline::Context) {
///     ctx.log(format!("shard {} is mine under fence {}", ctx.replica(), ctx.fence()));
///     ctx.set_ready(true);
///     ctx.stopped().await;
/// }
/// ```
#[derive(Clone)]
pub struct Context(pub(super) Arc<Inner>);

/// What the runs on one host or Seed share.
pub(crate) struct Surroundings {
    pub host: NodeId,
    pub inbox: Inbox,
    pub mesh: Mesh,
    pub plane: Plane,
    pub clock: Clock,
    pub state: Arc<StateLink>,
    pub shards: Arc<Shards>,
    pub memory_is_short: Arc<AtomicBool>,
    /// A node has one of these two.
    pub simulator: Option<Arc<dyn Simulator>>,
    pub artifact_dirs: Option<Arc<ArtifactDirs>>,
    pub shipper: Option<Shipper>,
    /// A Seed has none.
    pub vitals: Option<Arc<Mutex<Vitals>>>,
}

pub(super) struct Inner {
    pub around: Arc<Surroundings>,
    pub launch: Launch,
    pub lease: Option<Lease>,
    state: OnceLock<State>,
    prepared: Prepared,
    stopped: Shared<oneshot::Receiver<()>>,
    /// Whether the task has learned that it is asked to stop.
    seen_stop: Arc<AtomicBool>,
    ready: AtomicBool,
    alive: AtomicBool,
    log: Arc<Mutex<MemoryLog>>,
    /// Only a job has any.
    pub run_output: Mutex<Option<Box<RunOutput>>>,
    pub progress: OnceLock<Arc<Throttle>>,
    /// A handler may report its progress from a thread of its own.
    pub runtime: tokio::runtime::Handle,
}

/// What a run has left so far.
#[derive(Default)]
pub(super) struct RunOutput {
    pub result: JobResult,
    pub output: Vec<u8>,
}

impl Context {
    pub(super) fn new(
        around: Arc<Surroundings>,
        launch: Launch,
        prepared: Prepared,
        log: Arc<Mutex<MemoryLog>>,
    ) -> (Self, oneshot::Sender<()>) {
        log.lock().begin_run();
        if let Some(shipper) = &around.shipper {
            shipper.follow(&launch.assignment, logs::Source::Memory(log.clone()));
        }
        let (stop, stopped) = oneshot::channel();
        (
            Self(Arc::new(Inner {
                lease: launch.lease.map(|end| Lease::new(end, around.clock.clone())),
                state: OnceLock::new(),
                around,
                launch,
                prepared,
                stopped: stopped.shared(),
                seen_stop: Default::default(),
                ready: Default::default(),
                alive: Default::default(),
                log,
                run_output: Default::default(),
                progress: OnceLock::new(),
                runtime: tokio::runtime::Handle::current(),
            })),
            stop,
        )
    }

    /// Completes when the instance is asked to stop. If the task has not returned by the end of its
    /// grace period, its future is dropped. Dropping this future does nothing.
    pub fn stopped(&self) -> impl Future<Output = ()> + Send + use<> {
        let seen = self.0.seen_stop.clone();
        self.0.stopped.clone().map(move |_| seen.store(true, Ordering::Relaxed))
    }

    /// Whether the instance has been asked to stop.
    pub fn is_stopped(&self) -> bool {
        self.stopped().now_or_never().is_some()
    }

    /// The workload's name.
    pub fn workload(&self) -> &str {
        &self.0.launch.assignment.workload
    }

    /// The replica's number, from 0.
    pub fn replica(&self) -> u32 {
        self.0.launch.assignment.replica
    }

    /// The number to show to outside systems, so that they can refuse a former owner.
    pub fn fence(&self) -> Fence {
        self.0.launch.run.fence
    }

    /// How often this host has restarted the instance.
    pub fn restarts(&self) -> u32 {
        self.0.launch.run.restarts
    }

    /// The host, or the Seed, that runs it.
    pub fn node(&self) -> NodeId {
        self.0.around.host
    }

    /// The workload's arguments.
    pub fn args(&self) -> &[String] {
        &self.0.prepared.args
    }

    /// One of the workload's `env` values. The process's own environment is not consulted.
    pub fn env(&self, key: &str) -> Option<&str> {
        self.0.prepared.env.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    /// The value of the [secret](crate::Workload::secret) that the workload names by this variable. It stays
    /// the same for the life of the instance. Other secrets cannot be asked for.
    pub fn secret(&self, variable: &str) -> Option<&[u8]> {
        self.0.launch.secrets.get(variable).map(|value| &**value)
    }

    /// The directory of one of the workload's [volumes](crate::Workload::volume). Nothing may write there once
    /// the run has ended. In a simulation it is a temporary one.
    pub fn volume(&self, name: &str) -> Option<&Path> {
        self.0.launch.volumes.iter().find(|volume| &*volume.name == name)?.path.as_deref().map(Path::new)
    }

    /// The ids of the GPUs that the instance was given, whole or in part. Nothing keeps it from the others.
    pub fn gpus(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.launch.assignment.gpus.iter().map(|slice| &*slice.device)
    }

    /// One of the workload's ports.
    pub fn port(&self, name: &str) -> Option<u16> {
        self.0.prepared.ports.get(name).copied()
    }

    /// Opens a stream to a workload that this one [connects to](crate::Workload::connects_to), as
    /// [`Plane::connect`](crate::Plane::connect) does. It needs no controller, unless as a relay. Fails with
    /// `forbidden` for any other workload, and with `unreachable` if no instance takes the stream.
    pub async fn connect(&self, target: &str) -> Result<Stream, Error> {
        self.0.around.mesh.connect_from(&self.source(), &target.parse()?, None).await
    }

    /// The same, to one instance that [`resolve`](Self::resolve) gave. Fails with `unreachable` if that is no longer ready.
    pub async fn connect_to(&self, target: &str, instance: &Endpoint) -> Result<Stream, Error> {
        self.0.around.mesh.connect_from(&self.source(), &target.parse()?, Some(instance.fence)).await
    }

    /// A handle with which it submits the jobs that its workload [declares](crate::Workload::may_submit), and follows, reads and
    /// cancels those. It works on any host. Any other call, and any call once the fence is stale, fails with `forbidden`.
    ///
    /// A job gives up its slot when it first waits for one of its children. They are cancelled if it is.
    pub fn plane(&self) -> Plane {
        self.0.around.plane.for_instance(self.fence())
    }

    /// The actor of this type that has the key, as [`Plane::actor`] gives it. Its calls fail with `forbidden` unless this
    /// workload [connects to](crate::Workload::connects_to) that one, even if they are the same.
    pub fn actor<Request, Reply>(
        &self,
        kind: ActorType<Request, Reply>,
        key: impl AsRef<[u8]>,
    ) -> ActorRef<Request, Reply> {
        self.0.around.plane.actor(kind, key).called_by(self.source())
    }

    /// What this replica has stored. It goes with the replica from host to host, and only its newest instance reaches it.
    pub fn state(&self) -> State {
        let Inner { around, launch, state, runtime, .. } = &*self.0;
        let open = || match (self.job(), launch.assignment.template.shards) {
            (Some(_), _) => State::none("a job has no state; give it an input, or have it call an actor"),
            (_, Some(_)) => State::none(
                "a shard has no state of its own; use the actor's, or apply this as a task if it is one",
            ),
            (None, None) => State::of_task(around.state.clone(), self.fence(), runtime),
        };
        state.get_or_init(open).clone()
    }

    /// The workload's [configuration](crate::Workload::config), or `null` if it has none. Fails with `incompatible` if that is no `T`.
    pub fn config<T: serde::de::DeserializeOwned>(&self) -> Result<T, Error> {
        let json = self.0.launch.assignment.template.config.as_deref().unwrap_or("null");
        serde_json::from_str(json).map_err(|error| {
            ErrorCode::Incompatible
                .with(format!("the `config` of `{}` is of another type: {error}", self.workload()))
        })
    }

    /// The ready instances of a workload that this one connects to, as far as this host has been told. Fails with
    /// `forbidden` for any other workload.
    pub fn resolve(&self, workload: &str) -> Result<Vec<Endpoint>, Error> {
        self.0.around.mesh.resolve(&self.source(), &workload.parse()?)
    }

    /// Follows what [`resolve`](Self::resolve) gives.
    pub fn watch(&self, workload: &str) -> Result<Endpoints, Error> {
        let state = (self.0.around.mesh.clone(), self.source(), workload.parse::<Name>()?);
        Ok(Endpoints::new(self.resolve(workload)?, state, |(mesh, source, workload), known| async move {
            Some((mesh.changed(&source, &workload, &known).await?, (mesh, source, workload)))
        }))
    }

    /// Takes the streams that others open to one of the workload's ports, which then needs no socket. Fails with
    /// `not-found` if it has no such port.
    pub fn listen(&self, port: &str) -> Result<Incoming, Error> {
        let known = self.0.launch.assignment.template.ports.get_key_value(port);
        let missing = || ErrorCode::NotFound.with(format!("`{}` has no port `{port}`", self.workload()));
        Ok(self
            .0
            .around
            .mesh
            .listen(self.fence(), known.ok_or_else(missing)?.0.clone())
            .until(self.stopped()))
    }

    /// While the workload is the [ingress](crate::Plane::set_ingress): the URL, with the credential in it, of
    /// a proxy that leads to every exposed port. It changes with each designation. A task needs no proxy,
    /// since [`connect`](Self::connect) then reaches them all.
    pub fn ingress_gateway(&self) -> Option<String> {
        self.0.around.mesh.gateway_of(&self.source())
    }

    fn source(&self) -> Source {
        let assignment = &self.0.launch.assignment;
        Source {
            host: self.0.around.host,
            fence: assignment.fence,
            workload: assignment.workload.clone(),
            template: assignment.template.clone(),
        }
    }

    /// The answer to a [`Check::reported`](crate::Check::reported) readiness check. It starts as `false`.
    pub fn set_ready(&self, ready: bool) {
        self.0.ready.store(ready, Ordering::Relaxed);
    }

    /// Passes the next [`Check::reported`](crate::Check::reported) liveness check.
    pub fn report_alive(&self) {
        self.0.alive.store(true, Ordering::Relaxed);
    }

    /// Sets one of its host's numbers, as [`Node::set_vital`](crate::Node::set_vital) does. It outlasts the run. A Seed
    /// has none.
    pub fn set_vital(&self, key: &str, value: f64) -> bool {
        self.0.around.vitals.as_ref().is_some_and(|vitals| vitals.lock().set_extra(key, value))
    }

    /// Adds a line to the instance's log, of which the last 64 KiB are kept, in memory.
    pub fn log(&self, line: impl Display) {
        let line = format!("{line}\n");
        self.0.log.lock().append(line.as_bytes(), self.now().wall_ms);
    }

    /// Has the calls for its shard come here.
    pub(crate) fn open_shard(&self) -> Result<tokio::sync::mpsc::UnboundedReceiver<Delivery>, Error> {
        let template = &self.0.launch.assignment.template;
        let unsharded = || {
            ErrorCode::Invalid.with(format!(
                "`{}` is a type of actor; apply it with `Workload::actors`, or as `actors` in a file",
                template.runtime.full_name()
            ))
        };
        Ok(self.0.around.shards.open(
            self.node(),
            self.fence(),
            self.replica(),
            template.shards.ok_or_else(unsharded)?,
        ))
    }

    pub(crate) fn state_link(&self) -> &StateLink {
        &self.0.around.state
    }

    pub(crate) fn now(&self) -> Now {
        (self.0.around.clock)()
    }

    pub(crate) fn holds_its_lease(&self) -> bool {
        self.0.lease.as_ref().is_some_and(|lease| !lease.is_over())
    }

    pub(crate) fn memory_is_short(&self) -> bool {
        self.0.around.memory_is_short.load(Ordering::Relaxed)
    }

    pub(super) fn ports(&self) -> &moorline_kernel::model::Ports {
        &self.0.prepared.ports
    }

    pub(super) fn says_ready(&self) -> bool {
        self.0.ready.load(Ordering::Relaxed)
    }

    pub(super) fn has_seen_stop(&self) -> bool {
        self.0.seen_stop.load(Ordering::Relaxed)
    }

    pub(super) fn take_alive(&self) -> bool {
        self.0.alive.swap(false, Ordering::Relaxed)
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context")
            .field("workload", &self.workload())
            .field("fence", &self.fence())
            .finish_non_exhaustive()
    }
}
