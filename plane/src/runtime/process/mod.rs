//! The process runtime: starts a keeper for each run, and adopts those that an earlier start left.

mod abilities;
mod accounts;
mod checks;
mod config_files;
mod container;
mod environment;
mod exec;
mod given;
mod image_files;
pub(super) mod keeper;
mod layout;
mod link;
mod ownership;
mod ports;
mod recipe;
mod running;
mod site;
mod standard_files;
mod strays;
mod watcher;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use moorline_kernel::base::{Error, NodeId};
use moorline_kernel::model::{Check, Exit, Fence, IsolationInfo, Ports};
use moorline_kernel::port::{Launch, Purpose, RunId, RuntimeCommand, RuntimeEvent, Survivor};
use tokio::sync::mpsc;

use self::checks::Checker;
use self::exec::{Execs, Target};
use self::keeper::Keeper;
use self::running::Running;
use self::site::Site;
use self::watcher::{Found, Order, Unstarted, Watched, Watcher};
use super::{ProcessOptions, Reporter, Unpacker, launch};
use crate::kernel_io::{Inbox, Port};
use crate::logs::{Shipper, Source};
use crate::mesh::StreamKind;
use crate::mesh::gateway_url;
use crate::sys::blocking_pool::BlockingPool;
use crate::sys::{Task, blocking, io_error, machine, os};

/// Each run takes a descriptor. So many are left to the node itself, so that it can still work, and start again.
const SPARE_DESCRIPTORS: u64 = 64;
const RECONFIGURE_AGAIN: Duration = Duration::from_secs(5);

/// The processes of one host.
pub struct Processes {
    watcher: Watcher,
    runs: BTreeMap<Fence, Run>,
    pools: Pools,
    execs: Option<Arc<Execs>>,
    shipper: Option<Shipper>,
}

impl std::fmt::Debug for Processes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Processes").field("runs", &self.runs).finish_non_exhaustive()
    }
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
    running: Arc<OnceLock<Arc<Running>>>,
    /// What its command checks are modelled on. A survivor has none until it is adopted.
    launch: Option<Arc<Launch>>,
    /// Counts the orders to write its config files, of which only the newest is tried again.
    reconfigured: Arc<AtomicU64>,
    /// Closed just before the run's end is reported.
    orders: mpsc::UnboundedSender<Order>,
    _watcher: Task,
}

impl Run {
    fn new<F: Future<Output = ()> + Send + 'static>(picked: Ports, watch: impl FnOnce(Watched) -> F) -> Self {
        let (orders, queue) = mpsc::unbounded_channel();
        let running = Arc::<OnceLock<_>>::default();
        let watcher = Task::spawn(watch(Watched { orders: queue, running: running.clone() }));
        Self { picked, running, launch: None, reconfigured: Arc::default(), orders, _watcher: watcher }
    }

    fn is_live(&self) -> bool {
        !self.orders.is_closed()
    }

    fn has_port(&self, port: u16) -> bool {
        self.running.get().map_or(&self.picked, |running| &running.ports).values().any(|own| *own == port)
    }
}

impl Processes {
    /// Without a keeper nothing can be started, but survivors can still be stopped. It fails if it cannot tell whether
    /// one of them still runs.
    pub async fn open(
        state: &Path,
        node: NodeId,
        keeper: Option<Keeper>,
        mut options: ProcessOptions,
        inbox: Inbox,
    ) -> Result<(Self, Vec<Survivor>), Error> {
        let state = state.to_owned();
        let mesh = options.mesh.take();
        let (code, shipper) = (options.code.clone(), options.shipper.take());
        let open = move || {
            let site = Site::open(state, node, keeper, &options)?;
            site.fences()
                .map(|fences| (Arc::new(site), fences))
                .map_err(io_error("cannot list the instances"))
        };
        let (site, fences) = blocking(open).await?;
        let execs = mesh.as_ref().map(|mesh| {
            let execs = Arc::new(Execs::new(node, site.clone(), code, mesh.accesses()));
            mesh.accept(StreamKind::Exec, execs.clone());
            execs
        });
        let watcher =
            Watcher { site, reporter: Reporter { host: node, inbox }, pool: BlockingPool::default(), mesh };
        let found = futures::future::try_join_all(fences.iter().map(|fence| watcher.find(*fence))).await;
        let found = found.map_err(io_error(format_args!(
            "cannot tell which of the {} instances from the last start still run, with a limit of {} open files",
            fences.len(),
            os::descriptor_limit()
        )))?;

        let mut runs = BTreeMap::new();
        let mut survivors = Vec::new();
        for (fence, found) in fences.into_iter().zip(found) {
            let (running, link, run, lease) = match found {
                Found::Greeted { link, run, ports, lease } => {
                    (Some(Running::new(ports, &link)), Some(link), run, lease)
                }
                // The kernel's own record has the count of restarts.
                Found::Silent(link) => (None, link, RunId { fence, restarts: 0 }, None),
                Found::Ended(run, exit) => {
                    survivors.push(Survivor::Ended { run, exit });
                    continue;
                }
            };
            let survivor = Run::new(Ports::new(), |watched| watcher.clone().adopt(watched, link));
            if let Some(running) = running {
                survivor.running.get_or_init(|| running);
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
        Ok((Self { watcher, runs, pools, execs, shipper }, survivors))
    }

    /// The user and the group of `--run-as`, unless those are the node's own.
    pub(crate) fn user(&self) -> Option<os::Owner> {
        self.watcher.site.recipe.run_as().map(|account| (account.uid, account.gid))
    }

    pub(crate) fn unpacker(&self) -> Option<Unpacker> {
        self.watcher.site.unpacker()
    }

    /// What the machine was found to enforce, if it runs processes.
    pub(crate) fn isolation(&self) -> Option<IsolationInfo> {
        self.watcher.site.runs_processes().then(|| self.watcher.site.recipe.isolation())
    }

    fn start(&mut self, launch: Launch) -> Result<(), Exit> {
        let run = launch.run;
        let launch = Arc::new(launch);
        if let Some(live) = self.runs.get_mut(&run.fence)
            && live.orders.send(Order::Adopt(run, launch.assignment.clone())).is_ok()
        {
            live.launch = Some(launch);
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
        if let Some((variable, _)) =
            environment::secrets(&launch, false).iter().find(|(_, value)| value.contains(&0))
        {
            return Err(Exit::failed(&format!(
                "the secret for {variable} holds a NUL byte, which no variable can; deliver it as a file"
            )));
        }
        let taken = |port| self.runs.values().any(|other| other.has_port(port));
        let picked = launch::pick_ports(&launch, machine::pick_port, taken)?;
        let spawn = {
            let site = self.watcher.site.clone();
            let pools = self.pools.clone();
            let launch = launch.clone();
            let picked = picked.clone();
            async move {
                if let Some(why) = ports::conflict(&launch.assignment.template).await {
                    return Err(Unstarted::Refused(why));
                }
                if !pools.ordered.is_idle() {
                    pools.ordered.run(|| ()).await;
                }
                let spawned = pools.starts.run(move || site.start(&launch, picked)).await;
                spawned.map_err(|error| {
                    Unstarted::Ended(Exit::failed(&format!("it cannot be started: {error}")))
                })
            }
        };
        let assignment = launch.assignment.clone();
        let started = Run::new(picked, |watched| self.watcher.clone().start(run, assignment, watched, spawn));
        self.runs.insert(run.fence, Run { launch: Some(launch), ..started });
        Ok(())
    }

    /// Lets operators' commands join a run that has begun or been adopted, and has its lines passed on.
    fn expose(&self, fence: Fence) {
        let Some(Run { launch: Some(launch), running, orders, .. }) = self.runs.get(&fence) else { return };
        if let Some(execs) = self.execs.as_ref().filter(|_| launch.assignment.attempt.is_none()) {
            execs.add(Target { launch: launch.clone(), running: running.clone(), orders: orders.clone() });
        }
        if let Some(shipper) = &self.shipper {
            shipper.follow(&launch.assignment, Source::Files);
        }
    }

    fn release(&mut self, fence: Fence) {
        self.runs.remove(&fence);
        if let Some(execs) = &self.execs {
            execs.remove(fence);
        }
        if let Some(shipper) = &self.shipper {
            shipper.finish(fence);
        }
    }

    fn reconfigure(&self, launch: Launch) {
        let fence = launch.run.fence;
        let Some(run) = self.runs.get(&fence) else { return };
        let Some(running) = run.running.get().cloned() else { return };
        let site = self.watcher.site.clone();
        let orders = run.orders.clone();
        let pool = self.pools.ordered.clone();
        let newest = run.reconfigured.clone();
        let turn = newest.fetch_add(1, Ordering::Relaxed) + 1;
        let attempt = move || {
            let is_due = newest.load(Ordering::Relaxed) == turn && !orders.is_closed();
            let send = |signal| drop(orders.send(Order::Signal(signal)));
            if is_due { site.reconfigure(&launch, &running.ports, send) } else { Ok(()) }
        };
        tokio::spawn(async move {
            while let Err(error) = pool.run(attempt.clone()).await {
                tracing::warn!(%fence, %error, "cannot write a config file again; still trying");
                tokio::time::sleep(RECONFIGURE_AGAIN).await;
            }
        });
    }

    fn order(&self, fence: Fence, order: Order) -> bool {
        self.runs.get(&fence).is_some_and(|run| run.orders.send(order).is_ok())
    }

    fn check(&self, run: RunId, purpose: Purpose, check: Check) {
        let Some((launch, running)) =
            self.runs.get(&run.fence).and_then(|live| live.launch.clone().zip(live.running.get().cloned()))
        else {
            return;
        };
        let Watcher { site, reporter, .. } = self.watcher.clone();
        let checker = Checker { site, pool: self.pools.checks.clone(), launch, running };
        tokio::spawn(async move {
            let result = checker.run(check).await;
            reporter.send(RuntimeEvent::Checked { run, purpose, result });
        });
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
                self.expose(run.fence);
            }
            RuntimeCommand::Reconfigure(launch) => self.reconfigure(launch),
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
                self.release(fence);
                self.pools.ordered.push(move || deletes.push(move || site.release(fence)));
            }
            RuntimeCommand::Forget { fence, last_of } => {
                self.release(fence);
                let shipper = self.shipper.clone();
                self.pools.ordered.push(move || {
                    // Set aside first, so that a new instance of that name cannot lose its cache to this.
                    let caches = last_of.map(|name| site.set_caches_aside(&name, fence)).unwrap_or_default();
                    deletes.push(move || {
                        if let Some(shipper) = shipper {
                            shipper.await_drained(fence);
                        }
                        site.forget(fence, caches)
                    });
                });
            }
            RuntimeCommand::ReadLogs { id, fence, offset } => {
                let read = move || {
                    reporter.send(RuntimeEvent::Logs {
                        id,
                        chunk: crate::logs::files::read(&site.layout.logs(fence), offset),
                    })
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
