//! The process runtime: starts a keeper for each run, and adopts those that an earlier start left.

pub(super) mod keeper;
mod link;
mod site;
mod strays;
mod watcher;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use moorline_kernel::base::{Error, NodeId};
use moorline_kernel::model::{Check, Exit, Fence, Ports, Probe};
use moorline_kernel::port::{Launch, LeaseEnd, Purpose, RunId, RuntimeCommand, RuntimeEvent, Survivor};
use tokio::sync::mpsc;

use self::keeper::protocol::{FromKeeper, LaunchSpec};
use self::keeper::{Keeper, log_files};
use self::link::Link;
use self::site::Site;
use self::watcher::{Found, Order, Watched, Watcher};
use super::{Reporter, checks, launch};
use crate::kernel_io::{Inbox, Port};
use crate::mesh::gateway_url;
use crate::sys::blocking_pool::BlockingPool;
use crate::sys::{Task, blocking, io_error, machine, os};

/// Each run takes a descriptor. So many are left to the node itself, so that it can still work, and start again.
const SPARE_DESCRIPTORS: u64 = 64;

/// The processes of one host.
#[derive(Debug)]
pub struct Processes {
    watcher: Watcher,
    runs: BTreeMap<Fence, Run>,
    pools: Pools,
}

/// A pool for each kind of work, so that a burst of one holds up no other.
#[derive(Clone, Debug)]
struct Pools {
    /// Small changes to directories, which keep their order among themselves and before later starts and deletions.
    ordered: BlockingPool,
    starts: BlockingPool,
    checks: BlockingPool,
    reads: BlockingPool,
    deletes: BlockingPool,
}

#[derive(Debug)]
struct Run {
    /// The ports that it was started with, which a survivor's keeper has to tell.
    picked: Ports,
    /// Set once the keeper has said that the command runs.
    ports: Arc<OnceLock<Ports>>,
    /// What its command checks are modelled on. A survivor has none until it is adopted.
    launch: Option<Box<Launch>>,
    /// Closed just before the run's end is reported.
    orders: mpsc::UnboundedSender<Order>,
    _watcher: Task,
}

impl Run {
    fn new<F: Future<Output = ()> + Send + 'static>(picked: Ports, watch: impl FnOnce(Watched) -> F) -> Self {
        let (orders, queue) = mpsc::unbounded_channel();
        let ports = Arc::<OnceLock<_>>::default();
        let watcher = Task::spawn(watch(Watched { orders: queue, ports: ports.clone() }));
        Self { picked, ports, launch: None, orders, _watcher: watcher }
    }

    fn is_live(&self) -> bool {
        !self.orders.is_closed()
    }

    fn has_port(&self, port: u16) -> bool {
        self.ports.get().unwrap_or(&self.picked).values().any(|own| *own == port)
    }
}

impl Processes {
    /// Without a keeper nothing can be started, but survivors can still be stopped. It fails if it cannot tell whether
    /// one of them still runs.
    pub async fn open(
        state: &Path,
        node: NodeId,
        keeper: Option<Keeper>,
        run_as: Option<String>,
        inbox: Inbox,
    ) -> Result<(Self, Vec<Survivor>), Error> {
        let state = state.to_owned();
        let open = move || {
            let site = Site::open(state, node, keeper, run_as.as_deref())?;
            site.fences()
                .map(|fences| (Arc::new(site), fences))
                .map_err(io_error("cannot list the instances"))
        };
        let (site, fences) = blocking(open).await?;
        let watcher =
            Watcher { site, reporter: Reporter { host: node, inbox }, pool: BlockingPool::default() };
        let found = futures::future::try_join_all(fences.iter().map(|fence| watcher.find(*fence))).await;
        let found = found.map_err(io_error(format_args!(
            "cannot tell which of the {} instances from the last start still run, with a limit of {} open files",
            fences.len(),
            os::descriptor_limit()
        )))?;

        let mut runs = BTreeMap::new();
        let mut survivors = Vec::new();
        for (fence, found) in fences.into_iter().zip(found) {
            let (link, run, ports, lease) = match found {
                Found::Greeted { link, run, ports, lease } => (Some(link), run, Some(ports), lease),
                // The kernel's own record has the count of restarts.
                Found::Silent(link) => (link, RunId { fence, restarts: 0 }, None, None),
                Found::Ended(run, exit) => {
                    survivors.push(Survivor::Ended { run, exit });
                    continue;
                }
            };
            let survivor = Run::new(Ports::new(), |watched| watcher.clone().adopt(watched, link));
            if let Some(ports) = ports {
                survivor.ports.get_or_init(|| ports);
            }
            runs.insert(fence, survivor);
            survivors.push(Survivor::Running { run, lease });
        }
        let pools = Pools {
            ordered: BlockingPool::serial(),
            starts: Default::default(),
            checks: Default::default(),
            reads: Default::default(),
            deletes: Default::default(),
        };
        Ok((Self { watcher, runs, pools }, survivors))
    }

    /// The user and the group that processes run as, unless those are the node's own.
    pub(crate) fn user(&self) -> Option<(u32, u32)> {
        self.watcher.site.user
    }

    fn start(&mut self, launch: Launch) -> Result<(), Exit> {
        let run = launch.run;
        let site = self.watcher.site.clone();
        if let Some(live) = self.runs.get_mut(&run.fence)
            && live.orders.send(Order::Adopt(run)).is_ok()
        {
            live.launch = Some(Box::new(launch));
            return Ok(());
        }
        self.runs.remove(&run.fence);
        let limit = os::descriptor_limit();
        let live = self.runs.values().filter(|run| run.is_live()).count();
        if live as u64 + SPARE_DESCRIPTORS.min(limit / 2) >= limit {
            return Err(Exit::failed(&format!(
                "its host may have only {limit} open files; raise that limit"
            )));
        }
        let taken = |port| self.runs.values().any(|other| other.has_port(port));
        let launch_spec = site.launch_spec(&launch, launch::prepare(&launch, machine::pick_port, taken)?);
        if let Some((variable, _)) = launch_spec.secrets.iter().find(|(_, value)| value.contains(&0)) {
            return Err(Exit::failed(&format!(
                "the secret for {variable} holds a NUL byte, which no variable can; deliver it as a file"
            )));
        }
        let cache = site.cache_of(&launch.assignment);
        let files = site::secrets(&launch, true);
        let pools = self.pools.clone();
        let picked = launch_spec.ports.clone();
        let spawn = async move {
            if !pools.ordered.is_idle() {
                pools.ordered.run(|| ()).await;
            }
            let spawned = pools.starts.run(move || {
                site.write_secrets(run.fence, &files)?;
                site.spawn(&launch_spec, Some(cache)).map(|keeper| (keeper, launch_spec))
            });
            spawned.await.map_err(|error| Exit::failed(&format!("cannot start a keeper: {error}")))
        };
        let started = Run::new(picked, |watched| self.watcher.clone().start(run, watched, spawn));
        self.runs.insert(run.fence, Run { launch: Some(Box::new(launch)), ..started });
        Ok(())
    }

    fn order(&self, fence: Fence, order: Order) -> bool {
        self.runs.get(&fence).is_some_and(|run| run.orders.send(order).is_ok())
    }

    fn check(&self, run: RunId, purpose: Purpose, check: Check) {
        let Some((launch, ports)) = self
            .runs
            .get(&run.fence)
            .and_then(|live| Some((live.launch.clone()?, live.ports.get()?.clone())))
        else {
            return;
        };
        let Watcher { site, reporter, .. } = self.watcher.clone();
        let pool = self.pools.checks.clone();
        tokio::spawn(async move {
            let result = match &check.probe {
                Probe::Command(command) => {
                    let args =
                        command.iter().map(|arg| launch::expand(arg, &ports, &launch.volumes)).collect();
                    let launch_spec =
                        LaunchSpec { args, ..site.launch_spec(&launch, launch::with_ports(&launch, ports)) };
                    run_check(site, &pool, launch_spec, check.timeout).await
                }
                probe => checks::over_network(probe, &ports, check.timeout).await,
            };
            reporter.send(RuntimeEvent::Checked { run, purpose, result });
        });
    }
}

/// A check's command gets a keeper too, with its timeout as a lease, so that it leaves nothing behind.
async fn run_check(
    site: Arc<Site>,
    pool: &BlockingPool,
    launch_spec: LaunchSpec,
    timeout: Duration,
) -> Result<(), String> {
    const LATE: &str = "the command timed out";
    let deadline = machine::monotonic() + timeout;
    let lease = Some(LeaseEnd { stop_at: deadline, kill_at: deadline });
    let launch_spec = LaunchSpec { lease, memory_limit: None, dirs: None, ..launch_spec };
    // A check that timed out in the queue is not started, or the kernel could order checks faster than they finish.
    let spawned = pool.run(move || {
        (machine::monotonic() < deadline)
            .then(|| site.spawn(&launch_spec, None).map(|keeper| (keeper, launch_spec)))
    });
    let (keeper, launch_spec) = spawned.await.ok_or(LATE)?.map_err(|error| error.to_string())?;
    let mut link = Link::begin(keeper, launch_spec).await.map_err(|exit| exit.to_string())?;
    let exit = loop {
        match link.next().await {
            Some(FromKeeper::Exited(exit)) => break exit,
            Some(_) => {}
            None => break Exit::Lost,
        }
    };
    link.finish();
    match exit {
        Exit::Code(0) => Ok(()),
        Exit::LeaseExpired => Err(LATE.into()),
        exit => Err(exit.to_string()),
    }
}

impl Port<RuntimeCommand> for Processes {
    fn submit(&mut self, command: RuntimeCommand) {
        let Watcher { site, reporter, .. } = self.watcher.clone();
        let deletes = self.pools.deletes.clone();
        match command {
            RuntimeCommand::Start(launch) => {
                let run = launch.run;
                if let Err(exit) = self.start(launch) {
                    reporter.send(RuntimeEvent::Exited { run, exit });
                }
            }
            RuntimeCommand::Stop { run, grace } => {
                if !self.order(run.fence, Order::Stop { run, grace }) {
                    reporter.send(RuntimeEvent::Exited { run, exit: Exit::Lost });
                }
            }
            RuntimeCommand::Pause { run, until } => drop(self.order(run.fence, Order::Pause(until))),
            RuntimeCommand::Resume { run } => drop(self.order(run.fence, Order::Resume)),
            RuntimeCommand::Volume(_)
            | RuntimeCommand::Capture { .. }
            | RuntimeCommand::Supply { .. }
            | RuntimeCommand::Collect { .. }
            | RuntimeCommand::Clear { .. }
            | RuntimeCommand::Evict(_) => {}
            RuntimeCommand::Renew { fence, lease } => drop(self.order(fence, Order::Renew(lease))),
            RuntimeCommand::Check { run, purpose, check } => self.check(run, purpose, check),
            RuntimeCommand::Entrust { fence, gateway } => self.pools.ordered.push(move || {
                if let Err(error) =
                    site.entrust(fence, gateway.map(|(port, credential)| gateway_url(port, &credential)))
                {
                    tracing::warn!(%fence, %error, "cannot give the ingress its credential");
                }
            }),
            RuntimeCommand::Release { fence } => {
                self.runs.remove(&fence);
                self.pools.ordered.push(move || deletes.push(move || site.release(fence)));
            }
            RuntimeCommand::Forget { fence, last_of } => {
                self.runs.remove(&fence);
                self.pools.ordered.push(move || {
                    // Set aside first, so that a new instance of that name cannot lose its cache to this.
                    let caches = last_of.map(|name| site.set_caches_aside(&name, fence)).unwrap_or_default();
                    deletes.push(move || site.forget(fence, caches));
                });
            }
            RuntimeCommand::ReadLogs { id, fence, offset } => {
                let read = move || {
                    reporter
                        .send(RuntimeEvent::Logs { id, chunk: log_files::read(&site.logs(fence), offset) })
                };
                self.pools.reads.push(read);
            }
        }
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        let pools = self.pools;
        Box::pin(async move {
            pools.ordered.idle().await;
            pools.deletes.idle().await;
        })
    }
}
