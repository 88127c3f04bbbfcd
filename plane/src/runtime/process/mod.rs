//! The process runtime: starts a keeper for each run, and adopts those that an earlier start left.

mod link;
mod site;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::base::{Error, NodeId};
use moorline_kernel::model::{Check, Duty, Exit, Fence, Ports, Probe};
use moorline_kernel::port::{Launch, LeaseEnd, Purpose, RunId, RuntimeCommand, RuntimeEvent, Survivor};
use tokio::sync::mpsc;

use self::link::Link;
use self::site::Site;
use super::keeper::protocol::{Brief, FromKeeper, ToKeeper};
use super::keeper::{Keeper, log_files};
use super::{Reporter, checks, launch};
use crate::lane::Lane;
use crate::machine;
use crate::mesh::gateway_url;
use crate::ports::{Inbox, Port, Task, blocking};

/// The processes of one host.
#[derive(Debug)]
pub struct Processes {
    reporter: Reporter,
    site: Arc<Site>,
    runs: BTreeMap<Fence, Run>,
    lanes: Lanes,
}

/// One for each kind of work, so that a burst of one holds up no other.
#[derive(Clone, Debug, Default)]
struct Lanes {
    starts: Lane,
    checks: Lane,
    ends: Lane,
    reads: Lane,
    deletes: Lane,
}

#[derive(Debug)]
struct Run {
    ports: Ports,
    /// What its command checks are modelled on. A survivor has none until it is adopted.
    brief: Option<Brief>,
    volumes: Vec<Duty>,
    /// Closed just before the run's end is reported.
    orders: mpsc::UnboundedSender<ToKeeper>,
    _watcher: Task,
}

impl Processes {
    /// Without a keeper nothing can be started, but survivors can still be stopped.
    pub async fn open(
        state: &Path,
        node: NodeId,
        keeper: Option<Keeper>,
        run_as: Option<String>,
        inbox: Inbox,
    ) -> Result<(Self, Vec<Survivor>), Error> {
        let state = state.to_owned();
        let site = Arc::new(blocking(move || Site::open(state, node, keeper, run_as.as_deref())).await?);
        let lanes = Lanes::default();
        let adoptions = site.fences().into_iter().map(|fence| Link::adopt(&site, fence, &lanes.ends));
        let found = futures::future::join_all(adoptions).await;
        let mut processes =
            Self { reporter: Reporter { host: node, inbox }, site, runs: BTreeMap::new(), lanes };
        let mut survivors = Vec::new();
        for found in found {
            survivors.push(match found {
                Ok((link, run, ports, lease)) => {
                    processes.watch(run, ports, None, async { Ok(link) });
                    Survivor::Running { run, lease }
                }
                Err((run, exit)) => Survivor::Ended { run, exit },
            });
        }
        Ok((processes, survivors))
    }

    /// The user and the group that processes run as, unless those are the node's own.
    pub(crate) fn user(&self) -> Option<(u32, u32)> {
        self.site.user
    }

    fn start(&mut self, launch: &Launch) -> Result<(), Exit> {
        let run = launch.run;
        if let Some(live) = self.runs.get_mut(&run.fence).filter(|live| !live.orders.is_closed()) {
            live.brief = Some(self.site.brief(launch, launch::with_ports(launch, live.ports.clone())));
            live.volumes = launch.volumes.clone();
            self.reporter.send(RuntimeEvent::Started { run, ports: live.ports.clone() });
            return Ok(());
        }
        if self.runs.remove(&run.fence).is_some_and(|ended| ended.brief.is_none()) {
            // A survivor ended before its adoption, and that end has been reported.
            return Ok(());
        }
        let taken = |port| self.runs.values().any(|other| other.ports.values().any(|p| *p == port));
        let brief = self.site.brief(launch, launch::prepare(launch, machine::pick_port, taken)?);
        if let Some((variable, _)) = brief.secrets.iter().find(|(_, value)| value.contains(&0)) {
            return Err(Exit::failed(&format!(
                "the secret for {variable} holds a NUL byte, which no variable can; deliver it as a file"
            )));
        }
        let (site, workload, files) =
            (self.site.clone(), launch.assignment.workload.clone(), site::secrets(launch, true));
        let starts = self.lanes.starts.clone();
        self.watch(run, brief.ports.clone(), Some(brief.clone()), async move {
            let spawned = starts.run(move || {
                site.write_secrets(run.fence, &files)?;
                site.spawn(&brief, Some(&workload)).map(|keeper| (keeper, brief))
            });
            let (keeper, brief) =
                spawned.await.map_err(|error| Exit::failed(&format!("cannot start a keeper: {error}")))?;
            Link::begin(keeper, brief).await
        });
        self.runs.entry(run.fence).and_modify(|live| live.volumes = launch.volumes.clone());
        Ok(())
    }

    /// Relays orders to a keeper, and its news to the kernel, until the run has ended.
    fn watch(
        &mut self,
        run: RunId,
        ports: Ports,
        brief: Option<Brief>,
        link: impl Future<Output = Result<Link, Exit>> + Send + 'static,
    ) {
        let (orders, mut queue) = mpsc::unbounded_channel();
        let (reporter, site, ends) = (self.reporter.clone(), self.site.clone(), self.lanes.ends.clone());
        let watcher = Task::spawn(async move {
            let exit = match link.await {
                Err(exit) => exit,
                Ok(mut link) => loop {
                    tokio::select! {
                        Some(order) = queue.recv() => link.send(&order).await,
                        news = link.next() => match news {
                            Some(FromKeeper::Running { ports, .. }) => reporter.send(RuntimeEvent::Started { run, ports }),
                            Some(FromKeeper::Exited(exit)) => break link.finish(exit, &ends).await,
                            None => break link.finish(ends.run(move || site.post_mortem(run.fence).1).await, &ends).await,
                        },
                    }
                },
            };
            queue.close();
            reporter.send(RuntimeEvent::Exited { run, exit });
        });
        self.runs.insert(run.fence, Run { ports, brief, volumes: Vec::new(), orders, _watcher: watcher });
    }

    fn order(&self, fence: Fence, order: ToKeeper) -> bool {
        self.runs.get(&fence).is_some_and(|run| run.orders.send(order).is_ok())
    }

    fn check(&self, run: RunId, purpose: Purpose, check: Check) {
        let Some((brief, volumes)) =
            self.runs.get(&run.fence).and_then(|live| Some((live.brief.clone()?, live.volumes.clone())))
        else {
            return;
        };
        let (reporter, site, lanes) = (self.reporter.clone(), self.site.clone(), self.lanes.clone());
        tokio::spawn(async move {
            let result = match &check.probe {
                Probe::Command(command) => {
                    let args =
                        command.iter().map(|arg| launch::expand(arg, &brief.ports, &volumes)).collect();
                    run_check(site, &lanes, Brief { args, ..brief }, check.timeout).await
                }
                probe => checks::over_network(probe, &brief.ports, check.timeout).await,
            };
            reporter.send(RuntimeEvent::Checked { run, purpose, result });
        });
    }
}

/// A check's command gets a keeper too, with its timeout as a lease, so that it leaves nothing behind.
async fn run_check(site: Arc<Site>, lanes: &Lanes, brief: Brief, timeout: Duration) -> Result<(), String> {
    const LATE: &str = "the command timed out";
    let deadline = machine::monotonic() + timeout;
    let lease = Some(LeaseEnd { stop_at: deadline, kill_at: deadline });
    let brief = Brief { lease, memory_limit: None, dirs: None, ..brief };
    // One whose time ran out while it waited is not started, or the kernel could order them faster than they go.
    let spawned = lanes.checks.run(move || {
        (machine::monotonic() < deadline).then(|| site.spawn(&brief, None).map(|keeper| (keeper, brief)))
    });
    let (keeper, brief) = spawned.await.ok_or(LATE)?.map_err(|error| error.to_string())?;
    let mut link = Link::begin(keeper, brief).await.map_err(|exit| exit.to_string())?;
    let exit = loop {
        match link.next().await {
            Some(FromKeeper::Running { .. }) => {}
            Some(FromKeeper::Exited(exit)) => break exit,
            None => break Exit::Lost,
        }
    };
    match link.finish(exit, &lanes.ends).await {
        Exit::Code(0) => Ok(()),
        Exit::LeaseExpired => Err(LATE.into()),
        exit => Err(exit.to_string()),
    }
}

impl Port<RuntimeCommand> for Processes {
    fn submit(&mut self, command: RuntimeCommand) {
        let (site, reporter) = (self.site.clone(), self.reporter.clone());
        match command {
            RuntimeCommand::Start(launch) => {
                if let Err(exit) = self.start(&launch) {
                    reporter.send(RuntimeEvent::Exited { run: launch.run, exit });
                }
            }
            RuntimeCommand::Stop { run, grace } => {
                if !self.order(run.fence, ToKeeper::Stop { grace }) {
                    reporter.send(RuntimeEvent::Exited { run, exit: Exit::Lost });
                }
            }
            RuntimeCommand::Volume(_)
            | RuntimeCommand::Supply { .. }
            | RuntimeCommand::Collect { .. }
            | RuntimeCommand::Clear { .. }
            | RuntimeCommand::Evict(_) => {}
            RuntimeCommand::Renew { fence, lease } => drop(self.order(fence, ToKeeper::Renew(lease))),
            RuntimeCommand::Check { run, purpose, check } => self.check(run, purpose, check),
            RuntimeCommand::Entrust { fence, gateway } => {
                // Not left to another thread, which could write it after the instance's directory is gone.
                if let Err(error) =
                    site.entrust(fence, gateway.map(|(port, credential)| gateway_url(port, &credential)))
                {
                    tracing::warn!(%fence, %error, "cannot give the ingress its credential");
                }
            }
            RuntimeCommand::Release { fence } => {
                self.runs.remove(&fence);
                self.lanes.deletes.push(move || site.release(fence));
            }
            RuntimeCommand::Forget { fence, last_of } => {
                self.runs.remove(&fence);
                // Set aside at once, so that a new instance of that name cannot lose its cache to this.
                let cache = last_of.and_then(|workload| site.set_cache_aside(&workload, fence));
                self.lanes.deletes.push(move || site.forget(fence, cache));
            }
            RuntimeCommand::ReadLogs { id, fence, offset } => {
                let read = move || {
                    reporter
                        .send(RuntimeEvent::Logs { id, chunk: log_files::read(&site.logs(fence), offset) })
                };
                self.lanes.reads.push(read);
            }
        }
    }
}
