use std::collections::BTreeMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::base::{Addr, ErrorCode, Identity, NodeId};
use moorline_kernel::model::{Isolation, RuntimeKind, Token};
use moorline_kernel::placement::Hooks;
use moorline_kernel::{Admission, AdmissionHook};

use super::{Declared, Protection, Seed, Settings, parse_controller};
use crate::client::ActorType;
use crate::client::job::JobType;
use crate::mistakes::Mistakes;
use crate::runtime::{
    Actor, ActorContext, Actors, BoxError, Context, DynRuntime, Handler, JobError, Keeper, Runtime, TaskFn,
    TaskOutput,
};

/// A node's settings. Mistakes in them are reported by [`start`](Self::start). Those that narrow what the node does
/// are [remembered](Protection).
///
/// ```
/// # async fn example(token: String) -> moorline::Result<()> {
/// let node = moorline::Node::host("state")
///     .join(token)
///     .label("zone", "eu-1")
///     .task("idle", |ctx| ctx.stopped())
///     .admin_socket()
///     .start()
///     .await?;
/// node.stopped().await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct NodeBuilder {
    pub(super) dir: PathBuf,
    pub(super) controller: bool,
    pub(super) needs_members: bool,
    pub(super) identity: Option<Identity>,
    pub(super) settings: Settings,
    pub(super) settings_file: Option<PathBuf>,
    pub(super) lifted: Vec<Protection>,
    pub(super) listen_by_default: bool,
    pub(super) admin_socket: bool,
    pub(super) keeper: Option<Keeper>,
    pub(super) runtimes: BTreeMap<RuntimeKind, Arc<dyn DynRuntime>>,
    pub(super) seeds: Vec<Seed>,
    pub(super) admit: Option<AdmissionHook>,
    pub(super) hooks: Hooks,
    pub(super) mistakes: Mistakes,
}

impl NodeBuilder {
    pub(super) fn new(dir: &Path, controller: bool) -> Self {
        Self {
            dir: dir.to_owned(),
            controller,
            needs_members: false,
            identity: None,
            settings: Settings::default(),
            settings_file: None,
            lifted: Vec::new(),
            listen_by_default: false,
            admin_socket: false,
            keeper: None,
            runtimes: BTreeMap::new(),
            seeds: Vec::new(),
            admit: None,
            hooks: Hooks::default(),
            mistakes: Mistakes::default(),
        }
    }

    /// The name to ask for; by default, the machine's. One that is taken gets a suffix from the id.
    pub fn name(mut self, name: &str) -> Self {
        self.settings.name = Some(self.mistakes.name(name));
        self
    }

    /// Listens on `host:port` (TCP, and QUIC where it is built in) or on a multiaddr. Repeatable.
    /// A `SocketAddr` will do. Port 0 has the system choose. Without this, the node only dials out, unless it is a member or
    /// is invited as a controller.
    pub fn listen(mut self, addr: impl Display) -> Self {
        self.settings.listen.extend(self.mistakes.note(Addr::parse_listen(&addr.to_string())));
        self
    }

    /// Where other nodes should dial this one, if that is not where it listens. It goes into invitations,
    /// and to the hosts that connect to this one's workloads.
    pub fn advertise(mut self, addr: &str) -> Self {
        self.settings.advertise = self.mistakes.note(addr.parse());
        self
    }

    /// If no address was given, listens on port 7420 of every address, IPv4 and IPv6, where that is free. A host that has an
    /// address for each of its controllers still only dials out.
    pub fn listen_by_default(self) -> Self {
        Self { listen_by_default: true, ..self }
    }

    /// Has a host obey a controller: a [`NodeId`], or `ID@ADDRESS` to dial it.
    /// Repeatable. The controllers are remembered until others are named.
    pub fn obey(mut self, controller: impl Display) -> Self {
        self.settings.controllers.extend(self.mistakes.note(parse_controller(&controller.to_string())));
        self
    }

    /// Has a host join a cluster with an [invitation](crate::Plane::invite) or a join secret, which sets up
    /// trust both ways. [`start`](Self::start) fails if it is refused. A host that has joined ignores it.
    ///
    /// With [`obey`](Self::obey), the token is shown to those controllers instead of its own.
    pub fn join(mut self, token: impl AsRef<str>) -> Self {
        self.settings.token = self.mistakes.note(token.as_ref().parse());
        self.settings.has_a_seat = Token::offers_a_seat(token.as_ref());
        self
    }

    /// Like [`join`](Self::join), with the token in a file.
    pub fn join_file(mut self, file: impl AsRef<Path>) -> Self {
        self.settings.join_file = Some(file.as_ref().into());
        self
    }

    /// The addresses of the machines that are to be the controllers: one to seven, and the same on every machine. This makes any
    /// node a [member](crate::Node::member). Unless it is told where to [`listen`](Self::listen), it does so on their port.
    ///
    /// To change the controllers, change the list and restart the machines one at a time.
    pub fn members(mut self, addrs: impl IntoIterator<Item = impl Display>) -> Self {
        self.needs_members = true;
        for addr in addrs {
            self.settings.members.extend(self.mistakes.note(addr.to_string().parse::<Addr>()));
        }
        self
    }

    /// What the members prove to each other, without sending it. Whoever has it can join as a `pinned` host, and run any work.
    /// [`Node::new_cluster_secret`](crate::Node::new_cluster_secret) makes one. A weak one is a mistake.
    pub fn cluster_secret(mut self, secret: impl AsRef<str>) -> Self {
        self.settings.cluster_secret = self.mistakes.note(secret.as_ref().parse());
        self
    }

    /// Like [`cluster_secret`](Self::cluster_secret), with the secret in a file.
    pub fn cluster_secret_file(mut self, file: impl AsRef<Path>) -> Self {
        self.settings.cluster_secret_file = Some(file.as_ref().into());
        self
    }

    /// Makes the application's own Ed25519 key, given by its 32 secret bytes, the node's key. It is kept in the state directory.
    /// [`start`](Self::start) fails with `conflict` if that has another.
    pub fn identity(self, secret_key: [u8; 32]) -> Self {
        Self { identity: Some(Identity::from_secret(&secret_key)), ..self }
    }

    /// The application's version, such as `1.10.2`. Rules see it as `app.version`. What this node applies leaves alone the
    /// workloads and schedules that a later version has applied.
    pub fn app_version(mut self, version: &str) -> Self {
        self.settings.app_version = self.mistakes.note(version.parse());
        self
    }

    /// Sets a label, for workloads' rules to match.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.labels.insert(key.into(), value.into());
        self
    }

    /// Overrides the probed capacity, upwards too: `cpu=4,memory=8GiB,slots=2`. Names other than `cpu`
    /// and `memory` are counted resources.
    pub fn capacity(mut self, capacity: &str) -> Self {
        self.mistakes.note(self.settings.capacity.set(capacity));
        self
    }

    /// What the host keeps for itself, written like a capacity. By default it keeps 0.1 cores and 256 MiB,
    /// or a tenth if that is less, of amounts that were probed, and nothing of those that were given.
    pub fn reserve(mut self, reserve: &str) -> Self {
        self.mistakes.note(self.settings.reserve.set(reserve));
        self
    }

    /// Declares a GPU, beside those that `nvidia-smi` finds: `model=m3,memory=24GiB`, perhaps with `id=...`
    /// or `count=4`. Repeatable.
    pub fn gpu(mut self, gpu: &str) -> Self {
        self.settings.gpus.extend(self.mistakes.note(Declared::parse(gpu)));
        self
    }

    /// Registers an async function as a task. Returning, an `Err` or a panic ends the run, and the
    /// workload's restart policy decides what follows. A name such as `index@2` gives it a version, which a workload then asks for.
    pub fn task<T>(mut self, name: &str, task: impl Fn(Context) -> T + Send + Sync + 'static) -> Self
    where
        T: Future<Output: TaskOutput> + Send + 'static,
    {
        let Some(kind) = self.mistakes.note(RuntimeKind::task(name)) else { return self };
        self.register(kind, TaskFn(task))
    }

    /// Has this host run the jobs of a type. An `Err` is final unless it is [passing](JobError::passing). A host has
    /// at most 100 types.
    pub fn handler<I, O, T>(
        mut self,
        job_type: JobType<I, O>,
        handler: impl Fn(Context, I) -> T + Send + Sync + 'static,
    ) -> Self
    where
        I: serde::de::DeserializeOwned + 'static,
        O: serde::Serialize + 'static,
        T: Future<Output = Result<O, JobError>> + Send + 'static,
    {
        let Some(kind) = self.mistakes.note(RuntimeKind::handler(&job_type.full_name())) else { return self };
        self.register(kind, Handler(job_type, handler))
    }

    /// Has this host run the shards of a type of [`Actor`]. `activate` makes the actor of a key, from its state, before that
    /// key's first call. The shards start once [`Workload::actors`](crate::Workload::actors) is applied.
    pub fn actor<A: Actor, T>(
        mut self,
        kind: ActorType<A::Request, A::Reply>,
        activate: impl Fn(ActorContext) -> T + Send + Sync + 'static,
    ) -> Self
    where
        T: Future<Output = Result<A, BoxError>> + Send + 'static,
    {
        let Some(kind) = self.mistakes.note(RuntimeKind::task(&kind.full_name())) else { return self };
        self.register(kind, Actors::new(activate))
    }

    /// How many jobs this host runs at once, from 1 to 64; by default, one for each CPU of its capacity.
    pub fn concurrency(mut self, jobs: u32) -> Self {
        self.settings.concurrency = Some(jobs);
        self
    }

    /// Runs a [package](crate::Package) only if this key, or another that is given here, has signed it. Repeatable.
    /// Commands are a matter for [`packages_only`](Self::packages_only).
    pub fn trust_signer(mut self, signer: NodeId) -> Self {
        self.settings.signers.push(signer);
        self
    }

    /// Runs no process but a package's entry point: no command, no command check, and no variable that the package
    /// does not [name](crate::Pack::env).
    pub fn packages_only(mut self) -> Self {
        self.settings.packages_only = true;
        self
    }

    /// Lets no operator [run a command](crate::Plane::exec) inside an instance here. [`packages_only`](Self::packages_only) implies it.
    pub fn no_exec(mut self) -> Self {
        self.settings.no_exec = true;
        self
    }

    /// Passes on each line that an instance or a job here writes, with its name and its time. `to` is `journald`, or takes JSON
    /// lines: `tcp:HOST:PORT`, `unix:SOCKET` or `file:PATH`. One that is slow or away holds up no work.
    pub fn ship_logs(mut self, to: &str) -> Self {
        self.settings.ship_logs = self.mistakes.note(to.parse());
        self
    }

    /// The bytes that unpacked packages may take; 10 GiB by default. The one that was needed longest ago gives way.
    pub fn package_cache(mut self, bytes: u64) -> Self {
        self.settings.package_cache = Some(bytes);
        self
    }

    /// Registers a runtime of the application's own.
    pub fn runtime(mut self, name: &str, runtime: impl Runtime) -> Self {
        let kind = RuntimeKind::Custom(self.mistakes.name(name));
        self.register(kind, runtime)
    }

    fn register(mut self, kind: RuntimeKind, runtime: impl Runtime) -> Self {
        if self.runtimes.insert(kind.clone(), Arc::new(runtime)).is_some() {
            self.mistakes.note::<()>(Err(ErrorCode::Invalid.with(format!("`{kind}` is registered twice"))));
        }
        self
    }

    /// Turns processes on. They are confined, as [`isolation`](Self::isolation) says.
    pub fn processes(self, keeper: Keeper) -> Self {
        Self { keeper: Some(keeper), ..self }
    }

    /// The level for processes that name none; [`Isolation::Standard`] by default. Under [`Isolation::None`] a process has
    /// all the authority of its user, and as the node's user can read the node's key.
    pub fn isolation(mut self, level: Isolation) -> Self {
        self.settings.isolation = Some(level);
        self
    }

    /// Runs no process that names a lower level than this, and gives it to those that name none.
    pub fn min_isolation(mut self, level: Isolation) -> Self {
        self.settings.min_isolation = Some(level);
        self
    }

    /// Runs every process as this user, with no capabilities, whatever it asks for. The node must run as root.
    pub fn run_as(mut self, user: impl Into<String>) -> Self {
        self.settings.run_as = Some(user.into());
        self
    }

    /// Lets the operator [adopt](crate::Plane::adopt_volume) directories below this one as volumes, and so read
    /// them and move them to other hosts. By default, none can be.
    pub fn adopt_under(mut self, dir: impl AsRef<Path>) -> Self {
        self.settings.adopt_under = Some(dir.as_ref().into());
        self
    }

    /// Gives the host's owner the last word on each assignment. An `Err`, or a panic, refuses it, and
    /// the controller tries another host. The hook must not block.
    pub fn admit(self, hook: impl Fn(&Admission<'_>) -> Result<(), String> + Send + Sync + 'static) -> Self {
        let guarded = move |admission: &Admission<'_>| {
            catch_unwind(AssertUnwindSafe(|| hook(admission)))
                .unwrap_or_else(|_| Err("the hook panicked".into()))
        };
        Self { admit: Some(Arc::new(guarded)), ..self }
    }

    /// Drops a setting that the node has remembered from an earlier start. Repeatable. One that is also given at this
    /// start holds.
    pub fn lift(mut self, protection: Protection) -> Self {
        self.lifted.push(protection);
        self
    }

    /// Adds a Seed. On a host, it is of use once the host has been made a controller.
    pub fn seed(mut self, mut seed: Seed) -> Self {
        self.mistakes.extend(std::mem::take(&mut seed.mistakes));
        self.seeds.push(seed);
        self
    }

    /// Has a controller run no work itself.
    pub fn no_host(mut self) -> Self {
        self.settings.no_host = true;
        self
    }

    /// Has a controller apply this peer file now and whenever it changes. A file that is missing, empty
    /// or invalid changes nothing and is reported; only a new cluster refuses to start on an invalid one.
    pub fn watch_peers(mut self, file: impl AsRef<Path>) -> Self {
        self.settings.peer_file = Some(file.as_ref().into());
        self
    }

    /// Announces this node on the local network, and shows the hosts found there as `discovered`.
    #[cfg(feature = "mdns")]
    pub fn mdns(mut self) -> Self {
        self.settings.mdns = true;
        self
    }

    /// Finds other nodes through the node at this address, and lets this one be found, by Kademlia.
    /// Repeatable. Any node that listens can be a bootstrap point. Being found grants nothing.
    #[cfg(feature = "kad")]
    pub fn bootstrap(mut self, addr: &str) -> Self {
        self.settings.bootstrap.extend(self.mistakes.note(addr.parse::<Addr>()));
        self
    }

    /// Opens an owner-only socket in the state directory, so that the `moorline` command and
    /// [`Plane::attach`](crate::Plane::attach) work against this node.
    pub fn admin_socket(self) -> Self {
        Self { admin_socket: true, ..self }
    }

    /// How long the leader is asked to wait for this host after [`shutdown`](crate::Node::shutdown):
    /// 30 s by default, and 10 minutes at most. No grace extends a lease.
    pub fn restart_grace(mut self, grace: Duration) -> Self {
        self.settings.restart_grace = Some(grace);
        self
    }

    /// Takes whatever is not set here from a TOML or JSON file.
    pub fn config_file(self, file: impl AsRef<Path>) -> Self {
        Self { settings_file: Some(file.as_ref().into()), ..self }
    }
}

impl std::fmt::Debug for NodeBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("NodeBuilder")
            .field("dir", &self.dir)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
