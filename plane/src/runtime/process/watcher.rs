//! Follows one run through its keeper, until the run and all its descendants are gone.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use moorline_kernel::model::{Assignment, Exit, Fence, Isolation, Ports, Signal};
use moorline_kernel::port::{LeaseEnd, RunId, RuntimeEvent};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::keeper::launch_spec::LaunchSpec;
use super::keeper::protocol::{FromKeeper, ToKeeper};
use super::link::{Link, Spawned};
use super::running::Running;
use super::site::Site;
use crate::mesh::{Mesh, serve_proxies};
use crate::runtime::Reporter;
use crate::sys::blocking_pool::BlockingPool;

/// How often a keeper is asked what its run uses.
const MEASURE_EVERY: Duration = Duration::from_secs(2);
/// How long a start-up waits for a keeper that is alive and does not answer.
const GREETING: Duration = Duration::from_secs(2);
/// How long past a stop's grace a keeper has to report, before the host ends the run itself.
const UNANSWERED: Duration = Duration::from_secs(5);
/// The grace of a process that is stopped at start-up, when its own is not yet known.
const SURVIVOR_GRACE: Duration = Duration::from_secs(10);
/// How long a start-up waits for strays to die. One that is stuck in the kernel is then adopted, as a run that is ending.
const STRAYS: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) enum Order {
    /// The kernel takes what is running for this run.
    Adopt(RunId, Assignment),
    Stop {
        run: RunId,
        grace: Duration,
    },
    Renew(LeaseEnd),
    Pause(moorline_kernel::base::Instant),
    Resume,
    Signal(Signal),
}

/// Why a run has no keeper.
pub(super) enum Unstarted {
    Ended(Exit),
    Refused(String),
}

/// What a start-up finds of an instance.
pub(super) enum Found {
    Greeted {
        link: Link,
        run: RunId,
        ports: Ports,
        lease: Option<LeaseEnd>,
    },
    /// Something of it may run: its keeper is frozen or slow, or has gone and left processes that have yet to die.
    Silent(Option<Link>),
    Ended(RunId, Exit),
}

/// What every watcher needs.
#[derive(Clone, Debug)]
pub(super) struct Watcher {
    pub site: Arc<Site>,
    pub reporter: Reporter,
    pub pool: BlockingPool,
    /// Without one, no local proxy is served.
    pub mesh: Option<Mesh>,
}

/// The watcher's side of a run.
pub(super) struct Watched {
    pub orders: mpsc::UnboundedReceiver<Order>,
    /// Set once the keeper has said that the command runs.
    pub running: Arc<OnceLock<Arc<Running>>>,
}

impl Watcher {
    /// An error means that it cannot tell whether the instance runs.
    pub async fn find(&self, fence: Fence) -> io::Result<Found> {
        let site = self.site.clone();
        if let Some(stream) = self.pool.run(move || site.connect(fence)).await? {
            let mut link = Link::new(stream, None)?;
            let site = self.site.clone();
            if self.pool.run(move || site.runs_as_another(fence)).await? {
                return Ok(self.end_survivor(fence, link, "as another user than --run-as names").await);
            }
            match tokio::time::timeout(GREETING, link.next()).await {
                Ok(Some(FromKeeper::Running { run, ports, lease })) => {
                    if link.hello.map_or(Isolation::None, |hello| hello.isolation) < self.site.min_isolation {
                        return Ok(self
                            .end_survivor(fence, link, "with less isolation than --min-isolation")
                            .await);
                    }
                    return Ok(Found::Greeted { link, run, ports, lease });
                }
                Err(_) => return Ok(Found::Silent(Some(link))),
                Ok(_) => {}
            }
        }
        let site = self.site.clone();
        if let Some((run, exit)) = self.pool.run(move || site.recorded_exit(fence)).await? {
            return Ok(Found::Ended(run, exit));
        }
        let deadline = Instant::now() + STRAYS;
        while self.kill_strays(fence).await? {
            if Instant::now() >= deadline {
                return Ok(Found::Silent(None));
            }
        }
        Ok(Found::Ended(RunId { fence, restarts: 0 }, Exit::Lost))
    }

    /// To the kernel the run has then vanished, as in a reboot, so it is started again as the host now demands.
    async fn end_survivor(&self, fence: Fence, mut link: Link, how: &str) -> Found {
        tracing::warn!(%fence, "stopping a process that runs {how}");
        link.send(&ToKeeper::Stop { grace: SURVIVOR_GRACE }).await;
        let exited =
            async { while link.next().await.is_some_and(|news| !matches!(news, FromKeeper::Exited(_))) {} };
        let _ = tokio::time::timeout(SURVIVOR_GRACE + UNANSWERED, exited).await;
        let run = RunId { fence, restarts: 0 };
        self.post_mortem(run).await;
        Found::Ended(run, Exit::Lost)
    }

    async fn kill_strays(&self, fence: Fence) -> io::Result<bool> {
        let mark = self.site.mark(fence);
        self.pool.run(move || mark.kill_all()).await
    }

    /// Starts a run. Until its keeper has its launch spec nothing runs, so a stop need not wait for a disk that hangs.
    pub async fn start(
        self,
        run: RunId,
        assignment: Assignment,
        mut watched: Watched,
        spawn: impl Future<Output = Result<(Spawned, LaunchSpec), Unstarted>>,
    ) {
        let mut spawn = std::pin::pin!(spawn);
        let mut renewal = None;
        let spawned = loop {
            tokio::select! {
                biased;
                Some(order) = watched.orders.recv() => match order {
                    Order::Stop { .. } => break Err(Unstarted::Ended(Exit::Lost)),
                    Order::Renew(lease) => renewal = Some(lease),
                    Order::Adopt(..) | Order::Pause(_) | Order::Resume | Order::Signal(_) => {}
                },
                spawned = &mut spawn => break spawned,
            }
        };
        let exit = match spawned {
            Ok((keeper, launch_spec)) => {
                match Link::begin(keeper, LaunchSpec { lease: renewal.or(launch_spec.lease), ..launch_spec })
                    .await
                {
                    Ok(link) => self.follow(run, Order::Adopt(run, assignment), link, &mut watched).await,
                    Err(exit) => exit,
                }
            }
            Err(Unstarted::Ended(exit)) => exit,
            Err(Unstarted::Refused(why)) => {
                watched.orders.close();
                self.reporter.send(RuntimeEvent::Refused { run, why });
                // For a kernel that has begun to stop it meanwhile.
                Exit::Lost
            }
        };
        self.end(run, exit, watched);
    }

    /// Takes over a survivor. Only the kernel knows which run that is, and it begins by adopting or stopping it.
    pub async fn adopt(self, mut watched: Watched, link: Option<Link>) {
        let (run, first) = loop {
            match watched.orders.recv().await {
                Some(order @ (Order::Adopt(run, _) | Order::Stop { run, .. })) => break (run, order),
                Some(Order::Renew(_) | Order::Pause(_) | Order::Resume | Order::Signal(_)) => {}
                None => return,
            }
        };
        let exit = match link {
            Some(link) => self.follow(run, first, link, &mut watched).await,
            None => self.post_mortem(run).await,
        };
        self.end(run, exit, watched);
    }

    fn end(&self, run: RunId, exit: Exit, mut watched: Watched) {
        watched.orders.close();
        self.reporter.send(RuntimeEvent::Exited { run, exit });
    }

    async fn follow(&self, run: RunId, first: Order, mut link: Link, watched: &mut Watched) -> Exit {
        let paused = |until, paused| self.reporter.send(RuntimeEvent::Paused { run, until, paused });
        let mut order = Some(first);
        let mut assigned = None;
        let mut unannounced = false;
        let mut proxies = None;
        let mut give_up_at: Option<Instant> = None;
        // A keeper is asked again only once it has answered, so that a frozen one never fills the socket.
        let mut measure_at = Some(Instant::now() + MEASURE_EVERY);
        let mut overflowed = false;
        let exit = loop {
            let can_pause = link.hello.is_some() && cfg!(target_os = "linux");
            match order.take() {
                Some(Order::Adopt(_, assignment)) => {
                    assigned = Some(assignment);
                    unannounced = true;
                }
                Some(Order::Renew(lease)) => link.send(&ToKeeper::Renew(lease)).await,
                Some(Order::Stop { grace, .. }) => {
                    let at = Instant::now() + grace + UNANSWERED;
                    give_up_at = Some(give_up_at.map_or(at, |sooner| sooner.min(at)));
                    link.send(&ToKeeper::Stop { grace }).await;
                }
                Some(Order::Pause(until)) if can_pause => link.send(&ToKeeper::Pause { until }).await,
                Some(Order::Pause(until)) => paused(until, false),
                Some(Order::Resume) if can_pause => link.send(&ToKeeper::Resume).await,
                Some(Order::Signal(signal)) if link.hello.is_some() => {
                    link.send(&ToKeeper::Signal(signal)).await
                }
                Some(Order::Resume | Order::Signal(_)) | None => {}
            }
            if let Some((running, assignment)) = watched.running.get().zip(assigned.as_ref())
                && std::mem::take(&mut unannounced)
            {
                let lent = std::mem::take(&mut link.proxies);
                let serve = |mesh| serve_proxies(mesh, assignment, &running.ports, lent);
                proxies.get_or_insert_with(|| self.mesh.as_ref().map(serve));
                self.reporter.send(RuntimeEvent::Started { run, ports: running.ports.clone() });
            }
            let measures =
                can_pause && assigned.as_ref().is_some_and(|assignment| assignment.attempt.is_none());
            tokio::select! {
                biased;
                news = link.next() => match news {
                    Some(FromKeeper::Running { ports, .. }) => _ = watched.running.set(Running::new(ports, &link)),
                    Some(FromKeeper::Exited(exit)) => break Some(exit),
                    Some(FromKeeper::Paused { until }) => paused(until, true),
                    Some(FromKeeper::Measured(consumption)) => {
                        measure_at = Some(Instant::now() + MEASURE_EVERY);
                        self.reporter.send(RuntimeEvent::Measured { run, consumption });
                    }
                    Some(FromKeeper::Overflowed) => overflowed = true,
                    Some(FromKeeper::Hello(_) | FromKeeper::Proxy(..) | FromKeeper::Probed(_) | FromKeeper::Done(_)) => {}
                    None => break None,
                },
                Some(next) = watched.orders.recv() => order = Some(next),
                () = at(give_up_at) => break None,
                () = at(measure_at.filter(|_| measures)) => {
                    measure_at = None;
                    link.send(&ToKeeper::Measure).await;
                }
            }
        };
        drop(proxies);
        link.finish();
        if let Some(assignment) = assigned.filter(|_| overflowed) {
            let site = self.site.clone();
            self.pool.run(move || site.empty_scratch(&assignment)).await;
        }
        match exit {
            Some(exit) => exit,
            None => self.post_mortem(run).await,
        }
    }

    /// Ends a run whose keeper has gone or does not answer. It returns only once nothing of the run is left.
    async fn post_mortem(&self, run: RunId) -> Exit {
        let mut pause = Duration::from_millis(2);
        while !matches!(self.kill_strays(run.fence).await, Ok(false)) {
            tokio::time::sleep(pause).await;
            pause = Duration::from_secs(1).min(pause * 2);
        }
        let site = self.site.clone();
        match self.pool.run(move || site.recorded_exit(run.fence)).await {
            // The keeper of an earlier run may have written late.
            Ok(Some((recorded, exit))) if recorded == run => exit,
            _ => Exit::Lost,
        }
    }
}

/// Never, without a time.
async fn at(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
