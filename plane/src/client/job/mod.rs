pub(crate) mod file;

mod typed;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::base::{Digest, Error, Name};
use moorline_kernel::model::{Isolation, JobId, JobKind, Order, RuntimeKind, Signal, Tier};

pub use self::file::{JobFile, read_jobs};
pub use self::typed::JobType;
use super::content::{Content, Inputs, Upload, Uploads};
use super::images::Pins;
use super::json;
use crate::package::Package;
use crate::sys::blocking;
use crate::{ConfigFile, Network, Workload};

/// Turns the bytes of an output into a result.
pub(crate) type Decode<O> = fn(Vec<u8>) -> Result<O, Error>;

/// Something to run to completion, with a result of type `O`. Mistakes are reported when it is submitted.
///
/// It runs at least once, and exactly one result is accepted. [`JobType::job`] makes one for a handler. The result of
/// any other is the bytes of its output.
///
/// ```
/// # async fn example(plane: moorline::Plane) -> moorline::Result<()> {
/// let sort = moorline::Job::command(["sh", "-c", r#"sort "$MOORLINE_INPUT" > "$MOORLINE_OUTPUT""#]);
/// let job = plane.submit(sort.input("b\na\n").key("sort-1")).await?;
/// assert_eq!(job.result().await?, b"a\nb\n");
/// # Ok(()) }
/// ```
#[must_use]
pub struct Job<O = Vec<u8>> {
    pub(crate) workload: Workload,
    /// But for what the workload has, and the input.
    pub(crate) order: Order,
    pub(crate) input: Option<Content>,
    /// Whether the input is JSON, so that the order of its keys means nothing.
    pub(crate) is_json: bool,
    pub(crate) decode: Decode<O>,
}

impl Job {
    /// Runs a command, without a shell. It finds its input in the file `MOORLINE_INPUT`, and may leave an output in
    /// the file `MOORLINE_OUTPUT`. Its name is `job`.
    pub fn command(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Workload::process("job", command).into()
    }

    /// Runs a package's entry point, as [`command`](Self::command) would. It has the package's name.
    pub fn package(package: &Package) -> Self {
        Workload::package(&package.reference.head.name, package).into()
    }

    /// Runs a container from an image, which is named as for [`Workload::image`]. It finds its input as a
    /// [`command`](Self::command) would, and is called after the image.
    pub fn image(image: &str) -> Self {
        let mut workload = Workload::image("job", image);
        if let Some(source) = &workload.source {
            workload.spec.name = Name::lossy(source.origin.short_name());
        }
        workload.into()
    }

    /// Runs the handler of a [`JobType`] with this name, whose types are not known here. The input and the output are
    /// JSON, unless the type has them travel as bytes. `NAME@2` names a later [version](JobType::version).
    pub fn of_type(name: &str) -> Self {
        let workload = Workload::registered(name, RuntimeKind::handler);
        Self { is_json: true, ..workload.into() }
    }

    /// Gives it an input. One of more than 4 KiB is kept outside the ledger.
    pub fn input(self, bytes: impl Into<Vec<u8>>) -> Self {
        self.shared_input(Arc::new(bytes.into()))
    }

    /// Gives it an input that other jobs have too. A batch holds and reads those bytes once.
    pub fn shared_input(self, bytes: Arc<Vec<u8>>) -> Self {
        Self { input: Some(Content::Bytes(bytes)), ..self }
    }

    /// Gives it the bytes of a file as its input. They are read when it is submitted.
    pub fn input_file(self, file: impl AsRef<Path>) -> Self {
        Self { input: Some(Content::File(file.as_ref().into())), ..self }
    }
}

/// Runs one replica of the workload once, on whatever runtime that names. Its restart policy and its settings for
/// several replicas do not apply.
impl From<Workload> for Job {
    fn from(workload: Workload) -> Self {
        Self { workload, order: Order::default(), input: None, is_json: false, decode: Ok }
    }
}

/// Gives a job those of a workload's settings that mean the same for both.
macro_rules! as_for_a_workload {
    ($($method:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("As [`Workload::", stringify!($method), "`].")]
        pub fn $method(self, $($argument: $type),*) -> Self {
            Self { workload: self.workload.$method($($argument),*), ..self }
        }
    )*};
}

impl<O> Job<O> {
    /// How often it may be claimed; 3 by default. Giving this also has a run tried again that exits with another code
    /// than 0, times out or panics, which is otherwise final.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.order.attempts = Some(attempts);
        self
    }

    /// Stops an attempt that has run for this long, as a failure. There is no limit by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.order.timeout = Some(timeout);
        self
    }

    /// Keeps it from being claimed for this long after it is submitted.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.order.delay = delay;
        self
    }

    /// Makes submitting it again harmless: for as long as the cluster keeps a job with this key, that one is returned.
    /// A job that differs from it is refused with `conflict`.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.order.key = Some(key.into());
        self
    }

    /// Has it wait until another job has succeeded, and fail if that does not. Repeatable, up to 1,000 times. A handler reads
    /// their results through [`Context::after`](crate::Context::after). A process finds them in the directory `MOORLINE_AFTER`, as
    /// the files `000`, `001` and so on.
    pub fn after(mut self, job: JobId) -> Self {
        self.order.ties.get_or_insert_default().after.push(job);
        self
    }

    /// How long its host may be silent before the attempt is lost; by default, the cluster's lease.
    pub fn lease(self, lease: Duration) -> Self {
        Self { workload: self.workload.lease(lease), ..self }
    }

    /// The pause before another attempt, which doubles from `first` up to `max`; 500 ms and 60 s by default.
    pub fn backoff(self, first: Duration, max: Duration) -> Self {
        Self { workload: self.workload.backoff(first, max), ..self }
    }

    /// What the ledger is told. The blobs that it names are added to `uploads`.
    pub(super) async fn prepare(
        self,
        (inputs, pins): (&mut Inputs, &mut Pins<'_>),
        uploads: &mut Uploads,
    ) -> Result<(JobKind, Order), Error> {
        let Self { mut workload, order, input, is_json, .. } = self;
        workload.mistakes.check()?;
        if workload.spec.template.container().is_some() {
            Box::pin(pins.pin_job(&mut workload, uploads)).await?;
        }
        uploads.extend(workload.package.map(|package| (package.reference.blob, Upload::file(package.path))));
        let input_digest = match &input {
            Some(Content::Bytes(bytes)) if is_json && order.key.is_some() => meaning_of(bytes.clone()).await,
            _ => None,
        };
        let input = match input {
            Some(input) => inputs.payload(input, uploads).await?,
            None => Default::default(),
        };
        let (kind, Order { args, env, .. }) = JobKind::of(workload.spec);
        Ok((kind, Order { args, env, input, input_digest: input_digest.map(Box::new), ..order }))
    }

    as_for_a_workload! { named(name: &str);
        args(args: impl IntoIterator<Item = impl Into<String>>);
        env(key: impl Into<String>, value: impl Into<String>);
        secret(variable: impl Into<String>, name: &str);
        secret_file(variable: impl Into<String>, name: &str);
        connects_to(target: &str);
        may_submit(job: &str);
        config(config: &impl serde::Serialize);
        cpu(cores: f64);
        memory(bytes: u64);
        memory_limit(bytes: u64);
        resource(name: &str, count: u64);
        gpu(devices: f64);
        gpu_memory(bytes: u64);
        gpu_model(model: impl Into<String>);
        min_tier(tier: Tier);
        require(rule: &str);
        prefer(rule: &str);
        host(host: impl std::fmt::Display);
        priority(priority: i32);
        preempt(preempt: bool);
        preemptible(preemptible: bool);
        stop_grace(grace: Duration);
        stop_signal(signal: Signal);
        isolation(level: Isolation);
        user(user: impl Into<String>);
        writable(path: impl Into<String>);
        capability(name: &str);
        cpu_limit(cores: f64);
        pids_limit(count: u64);
        disk_limit(bytes: u64);
        file(path: impl Into<String>, file: ConfigFile);
        env_file(file: impl AsRef<Path>);
        registry_secret(name: &str);
        registry_plain_http();
        network(network: Network);
        workdir(path: impl Into<String>);
        secret_at(variable: impl Into<String>, name: &str, path: impl Into<String>);
    }
}

/// A long input is read off the runtime.
async fn meaning_of(input: Arc<Vec<u8>>) -> Option<Digest> {
    if input.len() <= 64 << 10 {
        return json::meaning(&input);
    }
    blocking(move || json::meaning(&input)).await
}

impl<O> Clone for Job<O> {
    fn clone(&self) -> Self {
        Self {
            workload: self.workload.clone(),
            order: self.order.clone(),
            input: self.input.clone(),
            is_json: self.is_json,
            decode: self.decode,
        }
    }
}

impl<O> std::fmt::Debug for Job<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Job")
            .field("workload", &self.workload)
            .field("order", &self.order)
            .finish_non_exhaustive()
    }
}
