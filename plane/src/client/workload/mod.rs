mod container;
mod container_keys;
pub(super) mod file;
pub(super) mod image_source;
pub(crate) mod keys;
mod normal_form;
mod placement;
mod process;
mod process_keys;
mod tables;
mod update;
pub(super) mod values;

use std::time::Duration;

use moorline_kernel::base::{Error, ErrorCode, Name};
use moorline_kernel::model::{self, Probe, Replicas, RestartPolicy, Revision, RuntimeKind, Spec, Template};

pub use self::container::Network;
pub use self::file::{read_workload_dir, read_workloads};
use self::image_source::ImageSource;
pub use self::process::ConfigFile;
pub use self::update::{BeforeUpdate, Update};
use crate::client::actors::ActorType;
use crate::mistakes::Mistakes;
use crate::package::Package;

/// Something to keep running. Mistakes are reported when it is applied.
///
/// It serializes as a JSON workload file, in normal form.
///
/// ```
/// # async fn example(plane: moorline::Plane) -> moorline::Result<()> {
/// use moorline::{Check, Workload};
///
/// let web = Workload::process("web", ["server", "--port={{port.http}}"])
///     .port("http", None)
///     .readiness(Check::http("http", "/health"))
///     .require("os == linux")
///     .replicas(3);
/// plane.apply(web).await?.ready().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Workload {
    pub(crate) spec: Spec,
    pub(crate) package: Option<Package>,
    /// Absent once its image is pinned.
    pub(crate) source: Option<Box<ImageSource>>,
    pub(crate) mistakes: Mistakes,
    /// The revision that it must have when this is applied.
    pub(crate) revision: Option<Revision>,
}

impl Workload {
    /// Runs the task that hosts have registered under `task`, as `NAME` or with a version as `NAME@2`. The workload gets the
    /// same name.
    pub fn task(task: &str) -> Self {
        Self::registered(task, RuntimeKind::task)
    }

    /// Runs the actors that hosts have [registered](crate::NodeBuilder::actor) for this type, in 64 [shards](Self::shards). The
    /// workload gets the type's name.
    ///
    /// Each shard is an exclusive replica. Its [lease](Self::lease) is 3.5 s and its [`move_after`](Self::move_after) 1 s,
    /// whatever the cluster's timing, so that a key soon answers again. On poor links, lengthen both.
    pub fn actors<Request, Reply>(kind: ActorType<Request, Reply>) -> Self {
        Self::task(&kind.full_name()).for_actors()
    }

    fn for_actors(self) -> Self {
        self.exclusive()
            .lease(Duration::from_millis(3500))
            .move_after(Duration::from_secs(1))
            .port(Template::ACTOR_PORT, None)
            .shards(64)
    }

    /// How many shards the keys of its [actors](Self::actors) are divided among, from 1 to 1,024. Take several for each host that
    /// there will ever be: the number is fixed for as long as the workload or its state exists.
    pub fn shards(self, shards: u32) -> Self {
        self.replicas(shards).edit(|template, _| template.shards = Some(shards))
    }

    pub(crate) fn registered(text: &str, parse: fn(&str) -> Result<RuntimeKind, Error>) -> Self {
        let mut mistakes = Mistakes::default();
        let runtime = mistakes.note(parse(text)).unwrap_or(RuntimeKind::Process);
        let name = runtime.name().cloned().unwrap_or_else(|| Name::lossy(text));
        Self { mistakes, ..Self::from_spec(Spec::new(name, runtime)) }
    }

    /// Runs a command, without a shell. `{{port.NAME}}` expands in it.
    pub fn process(name: &str, command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut mistakes = Mistakes::default();
        let spec = Spec::new(mistakes.name(name), RuntimeKind::Process);
        Self { mistakes, ..Self::from_spec(spec) }.args(command)
    }

    /// Runs a package's entry point as a process, with any [`args`](Self::args). Applying it sends the package to the
    /// controllers, and hosts fetch it from them. The process finds its files in `MOORLINE_PACKAGE`.
    pub fn package(name: &str, package: &Package) -> Self {
        let workload = Self { package: Some(package.clone()), ..Self::process(name, [""; 0]) };
        workload.edit(|template, _| template.package = Some(package.reference.clone()))
    }

    /// Runs on the [`Runtime`](crate::Runtime) that hosts or Seeds have registered under `runtime`.
    pub fn custom(name: &str, runtime: &str) -> Self {
        let mut mistakes = Mistakes::default();
        let spec = Spec::new(mistakes.name(name), RuntimeKind::Custom(mistakes.name(runtime)));
        Self { mistakes, ..Self::from_spec(spec) }
    }

    pub(crate) fn from_spec(spec: Spec) -> Self {
        Self { spec, package: None, source: None, mistakes: Mistakes::default(), revision: None }
    }

    #[doc(hidden)]
    pub fn into_spec(self) -> Result<Spec, Error> {
        self.mistakes.check().and_then(|()| self.spec.validate()).map(|()| self.spec)
    }

    /// The workload's name.
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    fn edit(mut self, edit: impl FnOnce(&mut Template, &mut Mistakes)) -> Self {
        edit(self.spec.template_mut(), &mut self.mistakes);
        self
    }

    /// Gives it another name.
    pub fn named(mut self, name: &str) -> Self {
        self.spec.name = self.mistakes.name(name);
        self
    }

    /// Adds arguments.
    pub fn args(self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.edit(|template, _| template.args.extend(args.into_iter().map(Into::into)))
    }

    /// Sets a variable. `{{port.NAME}}` expands in its value.
    pub fn env(self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.edit(|template, _| drop(template.env.insert(key.into(), value.into())))
    }

    /// Gives it a [secret](crate::Plane::set_secret): a process in this variable, and a task through
    /// [`Context::secret`](crate::Context::secret). It then runs only on `pinned` hosts.
    pub fn secret(self, variable: impl Into<String>, name: &str) -> Self {
        self.use_secret(variable.into(), name, false)
    }

    /// Like [`secret`](Self::secret), but a process gets an owner-only file, whose path is in the variable.
    pub fn secret_file(self, variable: impl Into<String>, name: &str) -> Self {
        self.use_secret(variable.into(), name, true)
    }

    fn use_secret(self, variable: String, name: &str, file: bool) -> Self {
        self.edit(|template, mistakes| {
            template
                .secrets
                .extend(mistakes.note(name.parse()).map(|name| (variable, model::SecretUse { name, file })))
        })
    }

    /// Gives it a directory that outlasts it, on the host where it first runs unless the volume exists already.
    /// `{{volume.NAME}}` expands to the path. The workload has one replica, which runs where the volume is.
    pub fn volume(self, name: &str) -> Self {
        self.edit(|template, mistakes| _ = template.volumes.insert(mistakes.name(name)))
    }

    /// Names a port: a fixed number, or `None` for one that the host picks.
    pub fn port(self, name: &str, number: impl Into<Option<u16>>) -> Self {
        self.edit(|template, mistakes| _ = template.ports.insert(mistakes.name(name), number.into()))
    }

    /// Lets it reach another workload: `web` or, to name one of several ports, `web:http`. Repeatable.
    ///
    /// A task then uses [`Context::connect`](crate::Context::connect). Anything else is given a port on
    /// loopback that leads there, named `to.web` or `to.web.http`.
    pub fn connects_to(self, target: &str) -> Self {
        self.edit(|template, mistakes| {
            template.connects_to.extend(mistakes.note(target.parse::<model::Target>()))
        })
    }

    /// Lets it submit jobs of this type or task, of any version, and read their results: through
    /// [`Context::plane`](crate::Context::plane), or from a process through [`Plane::from_env`](crate::Plane::from_env) or the
    /// `moorline` command. Repeatable.
    ///
    /// A process may also submit commands with that name. A task or a handler needs `process:NAME` for that. A job that it
    /// submits gets no secret, target or privilege that it lacks itself.
    pub fn may_submit(self, job: &str) -> Self {
        self.edit(|template, mistakes| {
            template
                .may_submit
                .get_or_insert_default()
                .extend(mistakes.note(job.parse::<model::Submittable>()))
        })
    }

    /// Gives it a configuration, which a task reads with [`Context::config`](crate::Context::config), and a process as JSON in
    /// `MOORLINE_CONFIG`. A change is rolled out like any other.
    pub fn config(self, config: &impl serde::Serialize) -> Self {
        let json = super::json::encode(config).and_then(|bytes| serde_json::from_slice(&bytes));
        let unwritable =
            |error| ErrorCode::Invalid.with(format!("the `config` cannot be written as JSON: {error}"));
        self.edit(|template, mistakes| {
            template.config = mistakes.note(json.map_err(unwritable)).map(super::json::canonical)
        })
    }

    /// Has applying it fail with `conflict` unless the workload is at this revision. With 0, it must not exist.
    pub fn if_revision(self, revision: impl Into<Revision>) -> Self {
        Self { revision: Some(revision.into()), ..self }
    }

    /// The revision that it quotes, as one that was [read back](crate::Plane::definition) does.
    pub fn quoted_revision(&self) -> Option<Revision> {
        self.revision
    }

    /// How many to keep running; 1 by default.
    pub fn replicas(mut self, count: u32) -> Self {
        self.spec.replicas = Replicas::Count(count);
        self
    }

    /// One replica on each host that is trusted and suited.
    pub fn every_host(mut self) -> Self {
        self.spec.replicas = Replicas::EveryHost;
        self
    }

    /// Never runs a replica twice at once, at the price of stopping it when its host is cut off.
    pub fn exclusive(self) -> Self {
        self.edit(|template, _| template.exclusive = true)
    }

    /// How long an exclusive instance runs on without hearing from the leader.
    pub fn lease(self, lease: Duration) -> Self {
        self.edit(|template, _| template.lease = Some(lease))
    }

    /// How long a host may be silent before its replicas are replaced; `None` is never.
    pub fn move_after(mut self, silence: impl Into<Option<Duration>>) -> Self {
        self.spec.move_after = Some(crate::client::timing::move_after(silence.into()));
        self
    }

    /// Kills a process whose descendants, with it, use more than this many bytes. Mapped files do not count.
    pub fn memory_limit(self, bytes: u64) -> Self {
        self.edit(|template, _| template.memory_limit = Some(bytes))
    }

    /// When its host starts it again; always, by default.
    pub fn restart(self, policy: RestartPolicy) -> Self {
        self.edit(|template, _| template.restart.policy = policy)
    }

    /// The pause before a restart, which doubles from `first` up to `max`; 500 ms and 60 s by default.
    pub fn backoff(self, first: Duration, max: Duration) -> Self {
        self.edit(|template, _| (template.restart.backoff, template.restart.max_backoff) = (first, max))
    }

    /// How long it has between being asked to stop and being killed; 10 s by default.
    pub fn stop_grace(self, grace: Duration) -> Self {
        self.edit(|template, _| template.stop_grace = grace)
    }

    /// It is ready only while this passes. Without one, it is ready once it has started.
    pub fn readiness(self, check: Check) -> Self {
        self.edit(|template, mistakes| template.readiness = Some(check.finish(mistakes).into()))
    }

    /// It is stopped, and counts as having failed, when this fails.
    pub fn liveness(self, check: Check) -> Self {
        self.edit(|template, mistakes| template.liveness = Some(check.finish(mistakes).into()))
    }

    /// How a change is rolled out.
    pub fn update(mut self, update: Update) -> Self {
        self.spec.update = update.0;
        self
    }

    /// Runs a job before each new revision starts, the first too. If that fails, the revision never starts.
    pub fn before_update(mut self, job: BeforeUpdate) -> Self {
        self.mistakes.extend(job.1);
        self.spec.before = Some(Box::new(job.0));
        self
    }

    /// Delays its start, and each update, until that workload is ready. Repeatable. An instance that is lost is replaced
    /// without waiting.
    pub fn after(mut self, workload: &str) -> Self {
        self.spec.after.get_or_insert_default().insert(self.mistakes.name(workload));
        self
    }
}

/// A readiness or liveness check, which the host runs. A port is one of the workload's, or a number.
#[derive(Clone, Debug)]
#[must_use]
pub struct Check(model::Check, Mistakes);

impl Check {
    fn new(probe: impl FnOnce(&mut Mistakes) -> Probe) -> Self {
        let mut mistakes = Mistakes::default();
        Self(model::Check::new(probe(&mut mistakes)), mistakes)
    }

    /// Passes if the command, run like the process itself, exits with 0.
    pub fn command(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(|_| Probe::Command(command.into_iter().map(Into::into).collect()))
    }

    /// Passes if the port, on loopback, accepts a connection.
    pub fn tcp(port: &str) -> Self {
        Self::new(|mistakes| Probe::Tcp { port: mistakes.name(port) })
    }

    /// Passes if a GET of `path`, on loopback, has a status from 200 to 399.
    pub fn http(port: &str, path: impl Into<String>) -> Self {
        Self::new(|mistakes| Probe::Http { port: mistakes.name(port), path: path.into() })
    }

    /// The task's own word: [`set_ready`](crate::Context::set_ready) for readiness, and for liveness
    /// a call to [`report_alive`](crate::Context::report_alive) since the last check.
    pub fn reported() -> Self {
        Self::new(|_| Probe::Reported)
    }

    /// The gap between checks; 2 s by default.
    pub fn interval(mut self, interval: Duration) -> Self {
        self.0.interval = interval;
        self
    }

    /// How long one check may take; 2 s by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = timeout;
        self
    }

    /// How many failures in a row change the verdict; 3 by default.
    pub fn failures(mut self, count: u32) -> Self {
        self.0.failures = count;
        self
    }

    /// How long after a start failures do not count, until one check passes; 10 s by default.
    pub fn start_grace(mut self, grace: Duration) -> Self {
        self.0.start_grace = grace;
        self
    }

    fn finish(self, mistakes: &mut Mistakes) -> model::Check {
        mistakes.extend(self.1);
        self.0
    }
}
