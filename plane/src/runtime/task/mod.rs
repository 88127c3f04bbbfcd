//! Runs tasks and applications' own runtimes, as futures on the caller's tokio runtime.

mod attempt;
mod context;
mod handler;
mod lease;
mod progress;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use moorline_kernel::base::{Identity, NodeId};
use moorline_kernel::model::{Check, Exit, Fence, Probe, RuntimeKind};
use moorline_kernel::port::{Launch, Purpose, RunId, RuntimeCommand, RuntimeEvent, Survivor};
use parking_lot::Mutex;
use tokio::task::JoinError;
use tokio::time::sleep;
use tracing::Instrument;

pub use self::attempt::JobSpan;
pub use self::context::Context;
pub(crate) use self::context::Surroundings;
pub(crate) use self::handler::Handler;
pub use self::handler::JobError;
use super::{BoxError, DynRuntime, Reporter, Runtime, StateLink, checks, launch, panicked, with_sources};
use crate::client::{Local, Plane};
use crate::kernel_io::{Clock, Inbox, PickPort, Port, calls};
use crate::logs::MemoryLog;
use crate::mesh::Mesh;
use crate::sys::Task;

/// How long a runtime has to list its survivors, or for one try at `stop`.
const PATIENCE: Duration = Duration::from_secs(5);

/// The in-process runtimes of one host or Seed.
pub struct Embedded {
    reporter: Reporter,
    pick_port: PickPort,
    surroundings: Arc<Surroundings>,
    runtimes: BTreeMap<RuntimeKind, Arc<dyn DynRuntime>>,
    /// Found at start-up, and neither adopted nor stopped yet.
    survivors: BTreeMap<Fence, Arc<dyn DynRuntime>>,
    runs: BTreeMap<Fence, Run>,
    logs: BTreeMap<Fence, Arc<Mutex<MemoryLog>>>,
}

struct Run {
    context: Option<Context>,
    /// Carries the grace of each stop. Closed just before the run's end is reported.
    stops: mpsc::UnboundedSender<Duration>,
    _supervisor: Task,
}

impl Embedded {
    pub(crate) fn new(
        surroundings: Surroundings,
        pick_port: PickPort,
        runtimes: BTreeMap<RuntimeKind, Arc<dyn DynRuntime>>,
    ) -> Self {
        Self {
            reporter: Reporter { host: surroundings.host, inbox: surroundings.inbox.clone() },
            pick_port,
            surroundings: surroundings.into(),
            runtimes,
            survivors: Default::default(),
            runs: Default::default(),
            logs: Default::default(),
        }
    }

    /// A host with a single runtime, and no node behind it.
    pub fn with(host: NodeId, inbox: Inbox, kind: RuntimeKind, runtime: impl Runtime) -> Self {
        let mesh = Mesh::new(host, true);
        let clock: Clock = Arc::new(crate::sys::machine::now);
        let local = Local::new(
            calls::channel().0,
            mesh.clone(),
            Identity::from_secret(host.as_bytes()),
            clock.clone(),
        );
        let shards = local.actors.shards().clone();
        let plane = Plane::local(local);
        let state = StateLink::new(&plane, host, host.as_bytes()).into();
        Self::new(
            Surroundings {
                host,
                inbox,
                mesh,
                plane,
                clock,
                state,
                shards,
                memory_is_short: Arc::default(),
                simulator: None,
                artifact_dirs: None,
                shipper: None,
                vitals: None,
            },
            crate::sys::machine::pick_port,
            BTreeMap::from([(kind, Arc::new(runtime) as _)]),
        )
    }

    pub(crate) async fn find_survivors(&mut self) -> Vec<Survivor> {
        for (kind, runtime) in self.runtimes.iter().filter(|(kind, _)| matches!(kind, RuntimeKind::Custom(_)))
        {
            let asked = runtime.clone();
            match guarded(async move { asked.survivors().await }).await {
                Ok(fences) => self.survivors.extend(fences.into_iter().map(|fence| (fence, runtime.clone()))),
                Err(error) => tracing::warn!(runtime = %kind, %error, "cannot list the runtime's survivors"),
            }
        }
        self.survivors
            .keys()
            .map(|&fence| Survivor::Running { run: RunId { fence, restarts: 0 }, lease: None })
            .collect()
    }

    pub(crate) fn has(&self, fence: Fence) -> bool {
        self.logs.contains_key(&fence) || self.survivors.contains_key(&fence)
    }

    fn live(&self, fence: Fence) -> Option<&Run> {
        self.runs.get(&fence).filter(|run| !run.stops.is_closed())
    }

    fn start(&mut self, mut launch: Launch) -> Result<(), Exit> {
        let run = launch.run;
        let log = self.logs.entry(run.fence).or_default().clone();
        if let Some(context) = self.live(run.fence).and_then(|live| live.context.as_ref()) {
            self.reporter.send(RuntimeEvent::Started { run, ports: context.ports().clone() });
            return Ok(());
        }
        if let Some(simulator) = &self.surroundings.simulator {
            for volume in &mut launch.volumes {
                let dir =
                    simulator.volume_dir(volume.id).map_err(|error| Exit::failed(&error.to_string()))?;
                volume.path = Some(dir.display().to_string());
            }
        }
        let kind = &launch.assignment.template.runtime;
        let runtime = self
            .runtimes
            .get(kind)
            .ok_or_else(|| Exit::failed(&format!("there is no runtime `{kind}`")))?
            .clone();
        let others = || {
            self.runs
                .iter()
                .filter(|(fence, _)| **fence != run.fence)
                .filter_map(|(_, run)| run.context.as_ref())
        };
        let prepared = launch::prepare(&launch, self.pick_port, |port| {
            others().any(|c| c.ports().values().any(|p| *p == port))
        })?;
        self.reporter.send(RuntimeEvent::Started { run, ports: prepared.ports.clone() });
        self.supervise(run, runtime, Some(Context::new(self.surroundings.clone(), launch, prepared, log)));
        Ok(())
    }

    /// Without a context there is nothing to run, only a survivor to stop.
    fn supervise(
        &mut self,
        run: RunId,
        runtime: Arc<dyn DynRuntime>,
        work: Option<(Context, oneshot::Sender<()>)>,
    ) {
        let (stops, mut asked) = mpsc::unbounded();
        let reporter = self.reporter.clone();
        let context = work.as_ref().map(|(context, _)| context.clone());

        let supervisor = Task::spawn(async move {
            let (exit, told) = match work {
                Some((context, stop)) => run_once(runtime.clone(), context, stop, &mut asked).await,
                None => (Exit::Lost, true),
            };
            loop {
                let runtime = runtime.clone();
                // Boxed, like all that only stopping needs, so that a running instance does not hold room for it.
                let Err(error) = Box::pin(guarded(async move { runtime.stop(run.fence).await })).await else {
                    break;
                };
                tracing::warn!(fence = %run.fence, %error, "the runtime could not stop the instance");
                while asked.try_recv().is_ok() {}
                if !told || asked.next().await.is_none() {
                    break;
                }
            }
            asked.close();
            reporter.send(RuntimeEvent::Exited { run, exit });
        });
        self.survivors.remove(&run.fence);
        self.logs.entry(run.fence).or_default();
        self.runs.insert(run.fence, Run { context, stops, _supervisor: supervisor });
    }

    fn check(&self, run: RunId, purpose: Purpose, check: Check) {
        let Some(context) = self.live(run.fence).and_then(|live| live.context.clone()) else { return };
        let reporter = self.reporter.clone();
        tokio::spawn(async move {
            let result = match (&check.probe, purpose) {
                (Probe::Reported, Purpose::Readiness) if context.says_ready() => Ok(()),
                (Probe::Reported, Purpose::Liveness) if context.take_alive() => Ok(()),
                (Probe::Reported, _) => Err("the task has not said so".into()),
                (probe, _) => checks::over_network(probe, context.ports(), check.timeout).await,
            };
            reporter.send(RuntimeEvent::Checked { run, purpose, result });
        });
    }
}

/// Returns how it ended, and whether it was told to.
async fn run_once(
    runtime: Arc<dyn DynRuntime>,
    context: Context,
    stop: oneshot::Sender<()>,
    asked: &mut mpsc::UnboundedReceiver<Duration>,
) -> (Exit, bool) {
    let span = match context.job() {
        Some(job) => {
            tracing::info_span!("job", id = %job, workload = context.workload(), fence = %context.fence())
        }
        None => {
            tracing::info_span!("task", workload = context.workload(), replica = context.replica(), fence = %context.fence())
        }
    };
    let work = {
        let shown = Shown::new(context.clone());
        async move {
            let shown = shown;
            runtime.run(shown.0.clone()).await
        }
    }
    .instrument(span);
    let lease = &context.0.lease;
    let mut task = match lease.clone() {
        Some(lease) => Task::spawn(lease.bound(work)),
        None => Task::spawn(work),
    };
    let lapse = async || {
        if let Some(lease) = lease { Box::pin(lease.lapse()).await } else { std::future::pending().await }
    };
    let (grace, lapsed) = tokio::select! {
        biased;
        ended = &mut task.0 => return (exit(ended), false),
        grace = asked.next() => (grace, false),
        grace = lapse() => (Some(grace), true),
    };
    // Without a grace the node is going away, which is no reason to stop what the runtime started.
    let Some(grace) = grace else { return std::future::pending().await };
    drop(stop);
    let finish = async {
        tokio::select! {
            biased;
            ended = &mut task.0 => Some(ended),
            () = sleep(grace) => None,
            () = async { sleep(lapse().await).await } => None,
        }
    };
    let ended = match Box::pin(finish).await {
        Some(ended) => ended,
        None => {
            task.0.abort();
            (&mut task.0).await
        }
    };
    let is_task = matches!(context.0.launch.assignment.template.runtime, RuntimeKind::Task(..));
    let exit = match exit(ended) {
        _ if lapsed => Exit::LeaseExpired,
        // The task may have returned only because it was asked to stop, which is no success.
        Exit::Code(0) if is_task && context.has_seen_stop() => Exit::Lost,
        exit => exit,
    };
    (exit, true)
}

/// Tells a simulator of a run, for its timeline.
struct Shown(Context);

impl Shown {
    fn new(context: Context) -> Self {
        let shown = Self(context);
        shown.tell(true);
        shown
    }

    fn tell(&self, is_running: bool) {
        if let Some(simulator) = &self.0.0.around.simulator {
            simulator.on_run(&self.0.0.launch.assignment, is_running);
        }
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        self.tell(false);
    }
}

fn exit(ended: Result<Result<(), BoxError>, JoinError>) -> Exit {
    match ended.map_err(describe) {
        Ok(Ok(())) => Exit::Code(0),
        Ok(Err(error)) => Exit::failed(&with_sources(&*error)),
        Err(why) => Exit::failed(&why),
    }
}

fn describe(error: JoinError) -> String {
    error
        .try_into_panic()
        .map_or("it did not stop within its grace period".into(), |payload| panicked(&*payload))
}

/// Runs the application's code with a deadline, and survives its panic.
async fn guarded<T: Send + 'static>(
    work: impl Future<Output = Result<T, BoxError>> + Send + 'static,
) -> Result<T, BoxError> {
    let mut task = Task::spawn(work);
    tokio::time::timeout(PATIENCE, &mut task.0).await?.map_err(describe)?
}

impl Port<RuntimeCommand> for Embedded {
    fn submit(&mut self, command: RuntimeCommand) {
        match command {
            RuntimeCommand::Start(launch) => {
                let run = launch.run;
                if let Err(exit) = self.start(launch) {
                    self.reporter.send(RuntimeEvent::Exited { run, exit });
                }
            }
            RuntimeCommand::Stop { run, grace } => {
                if let Some(runtime) = self.survivors.get(&run.fence) {
                    self.supervise(run, runtime.clone(), None);
                } else if self
                    .runs
                    .get(&run.fence)
                    .is_none_or(|live| live.stops.unbounded_send(grace).is_err())
                {
                    self.reporter.send(RuntimeEvent::Exited { run, exit: Exit::Lost });
                }
            }
            RuntimeCommand::Renew { fence, lease: end } => {
                if let Some(lease) =
                    self.runs.get(&fence).and_then(|run| run.context.as_ref()?.0.lease.as_ref())
                {
                    lease.renew(end);
                }
            }
            // Tasks get the gateway's credential from their context instead.
            RuntimeCommand::Entrust { .. } => {}
            RuntimeCommand::Pause { run, until } => {
                self.reporter.send(RuntimeEvent::Paused { run, until, paused: false })
            }
            RuntimeCommand::Resume { .. }
            | RuntimeCommand::Reconfigure(_)
            | RuntimeCommand::Capture { .. }
            | RuntimeCommand::Volume(_)
            | RuntimeCommand::Supply { .. }
            | RuntimeCommand::Clear { .. }
            | RuntimeCommand::Evict(_) => {}
            RuntimeCommand::Collect { fence, succeeded } => {
                match self.runs.get(&fence).and_then(|run| run.context.as_ref()) {
                    Some(context) => context.collect(&self.reporter, succeeded),
                    None => {
                        self.reporter.send(RuntimeEvent::Collected { fence, result: Ok(Default::default()) })
                    }
                }
            }
            RuntimeCommand::Check { run, purpose, check } => self.check(run, purpose, check),
            RuntimeCommand::Release { fence } => drop(self.runs.remove(&fence)),
            RuntimeCommand::Forget { fence, .. } => {
                drop((self.runs.remove(&fence), self.logs.remove(&fence)))
            }
            RuntimeCommand::ReadLogs { id, fence, offset } => {
                let chunk = self.logs.get(&fence).map(|log| log.lock().read(offset)).unwrap_or_default();
                self.reporter.send(RuntimeEvent::Logs { id, chunk });
            }
        }
    }
}

impl std::fmt::Debug for Embedded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.runtimes.keys()).finish()
    }
}
