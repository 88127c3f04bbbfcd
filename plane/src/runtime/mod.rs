//! The runtime port: tasks and applications' own runtimes inside this process, and processes outside it.

#[cfg(not(unix))]
mod absent;
mod actor;
mod artifact_dirs;
mod artifacts;
mod cache;
mod checks;
mod launch;
#[cfg(unix)]
mod process;
mod router;
mod state;
mod task;
#[cfg(unix)]
mod volumes;

use std::any::Any;
use std::error::Error;
use std::fmt::Display;
use std::path::PathBuf;

use futures::future::BoxFuture;

use moorline_kernel::base::NodeId;
use moorline_kernel::model::{CodePolicy, Fence, Isolation};
use moorline_kernel::port::{Input, RuntimeEvent};

#[cfg(not(unix))]
pub use self::absent::{Keeper, Processes};
#[cfg(not(unix))]
pub(crate) use self::absent::{VolumeDirs, Volumes};
pub(crate) use self::actor::Actors;
pub use self::actor::{Actor, ActorContext};
pub(crate) use self::artifact_dirs::ArtifactDirs;
pub(crate) use self::artifacts::Artifacts;
pub(crate) use self::cache::Unpacker;
#[cfg(unix)]
pub use self::process::Processes;
#[cfg(unix)]
pub use self::process::keeper::Keeper;
pub(crate) use self::router::Runtimes;
pub(crate) use self::state::StateLink;
pub use self::state::{Changes, State};
pub use self::task::{Context, Embedded, JobError, JobSpan};
pub(crate) use self::task::{Handler, Surroundings};
#[cfg(unix)]
pub(crate) use self::volumes::{VolumeDirs, Volumes};

use crate::client::protocol::Password;
use crate::kernel_io::Inbox;
use crate::mesh::Mesh;

/// What a host's owner has said about its processes.
#[derive(Debug)]
pub struct ProcessOptions {
    pub(crate) run_as: Option<String>,
    pub(crate) min_isolation: Isolation,
    pub(crate) adopt_under: Option<PathBuf>,
    /// What their local proxies lead into.
    pub(crate) mesh: Option<Mesh>,
    /// The node's own, from which those of its processes are derived.
    pub(crate) password: Option<Password>,
    pub(crate) code: CodePolicy,
    pub(crate) shipper: Option<crate::logs::Shipper>,
}

impl Default for ProcessOptions {
    fn default() -> Self {
        Self {
            run_as: None,
            min_isolation: Isolation::None,
            adopt_under: None,
            mesh: None,
            password: None,
            code: CodePolicy::default(),
            shipper: None,
        }
    }
}

/// Any error that a [`Runtime`] wants to return.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Your own way to run instances: containers, virtual machines, or a device behind a [`Seed`](crate::Seed).
///
/// When its node shuts down for a restart, the futures of `run` are dropped and `stop` is not called,
/// so that what they started can carry on. A panic counts as an error.
///
/// ```
/// use moorline::{BoxError, Context, Fence, Runtime};
///
/// struct Lamp;
///
/// impl Runtime for Lamp {
///     async fn run(&self, ctx: Context) -> Result<(), BoxError> {
///         println!("on, under {}", ctx.fence());
///         Ok(ctx.stopped().await)
///     }
///
///     async fn stop(&self, fence: Fence) -> Result<(), BoxError> {
///         Ok(println!("off, under {fence}"))
///     }
/// }
/// ```
pub trait Runtime: Send + Sync + 'static {
    /// Starts the instance, or adopts it if one with this fence is already running. Returns when it
    /// has ended by itself, or when [`Context::stopped`] completes.
    fn run(&self, ctx: Context) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Ends whatever still runs under this fence, and succeeds if nothing does. It is called after
    /// each `run`, and for survivors that are no longer wanted. An instance that was told to stop
    /// keeps its room, and this is called again, until it succeeds.
    fn stop(&self, fence: Fence) -> impl Future<Output = Result<(), BoxError>> + Send {
        let _ = fence;
        async { Ok(()) }
    }

    /// The instances that are still running from before this node started. It has five seconds.
    fn survivors(&self) -> impl Future<Output = Result<Vec<Fence>, BoxError>> + Send {
        async { Ok(Vec::new()) }
    }
}

/// What a task may return: `()`, or a `Result` whose error can be shown. The sources of a [`BoxError`], and of an `anyhow`
/// error, are shown with it.
pub trait TaskOutput: sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        fn into_result(self) -> Result<(), String>;
    }
}

impl TaskOutput for () {}

impl sealed::Sealed for () {
    fn into_result(self) -> Result<(), String> {
        Ok(())
    }
}

impl<E: Display> TaskOutput for Result<(), E> {}

impl<E: Display> sealed::Sealed for Result<(), E> {
    fn into_result(self) -> Result<(), String> {
        self.map_err(|error| format!("{error:#}"))
    }
}

/// An async function, as a runtime.
pub(crate) struct TaskFn<F>(pub F);

impl<F: Fn(Context) -> T + Send + Sync + 'static, T: Future<Output: TaskOutput> + Send + 'static> Runtime
    for TaskFn<F>
{
    async fn run(&self, ctx: Context) -> Result<(), BoxError> {
        let output = self.0(ctx).await;
        match error_in(&output) {
            Some(error) => Err(with_sources(error).into()),
            None => Ok(sealed::Sealed::into_result(output)?),
        }
    }
}

/// A task's error need only be something that can be shown, so its sources are to be had only from the types known here.
fn error_in(output: &dyn Any) -> Option<&dyn Error> {
    fn error<E: 'static>(output: &dyn Any) -> Option<&E> {
        output.downcast_ref::<Result<(), E>>()?.as_ref().err()
    }
    let boxed = error::<BoxError>(output).map(|error| &**error as &dyn Error);
    boxed
        .or_else(|| Some(&**error::<Box<dyn Error>>(output)?))
        .or_else(|| Some(error::<std::io::Error>(output)?))
}

/// An error, and each of its sources that it does not quote itself.
fn with_sources(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for source in
        std::iter::successors(error.source(), |error| (*error).source()).take(16).map(ToString::to_string)
    {
        if !text.contains(&source) {
            text = format!("{text}: {source}");
        }
    }
    text
}

fn panicked(payload: &(dyn Any + Send)) -> String {
    let text = payload
        .downcast_ref::<&str>()
        .copied()
        .or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    format!("panicked: {}", text.unwrap_or("no message"))
}

/// [`Runtime`], in a form that can be boxed.
pub(crate) trait DynRuntime: Send + Sync {
    fn run(&self, ctx: Context) -> BoxFuture<'_, Result<(), BoxError>>;
    fn stop(&self, fence: Fence) -> BoxFuture<'_, Result<(), BoxError>>;
    fn survivors(&self) -> BoxFuture<'_, Result<Vec<Fence>, BoxError>>;
}

impl<R: Runtime> DynRuntime for R {
    fn run(&self, ctx: Context) -> BoxFuture<'_, Result<(), BoxError>> {
        Box::pin(Runtime::run(self, ctx))
    }

    fn stop(&self, fence: Fence) -> BoxFuture<'_, Result<(), BoxError>> {
        Box::pin(Runtime::stop(self, fence))
    }

    fn survivors(&self) -> BoxFuture<'_, Result<Vec<Fence>, BoxError>> {
        Box::pin(Runtime::survivors(self))
    }
}

/// Where one host's runtimes send their events.
#[derive(Clone, Debug)]
struct Reporter {
    host: NodeId,
    inbox: Inbox,
}

impl Reporter {
    fn send(&self, event: RuntimeEvent) {
        self.inbox.send(Input::Runtime { host: self.host, event });
    }
}
