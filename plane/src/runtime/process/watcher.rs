//! Follows one run through its keeper, until the run and all its descendants are gone.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use moorline_kernel::model::{Exit, Fence, Ports};
use moorline_kernel::port::{LeaseEnd, RunId, RuntimeEvent};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::keeper::protocol::{FromKeeper, LaunchSpec, ToKeeper};
use super::link::{Link, Spawned};
use super::site::Site;
use crate::runtime::Reporter;
use crate::sys::blocking_pool::BlockingPool;

/// How long a start-up waits for a keeper that is alive and does not answer.
const GREETING: Duration = Duration::from_secs(2);
/// How long past a stop's grace a keeper has to report, before the host ends the run itself.
const UNANSWERED: Duration = Duration::from_secs(5);
/// The grace of a process that is stopped at start-up, when its own is not yet known.
const NEW_USER_GRACE: Duration = Duration::from_secs(10);
/// How long a start-up waits for strays to die. One that is stuck in the kernel is then adopted, as a run that is ending.
const STRAYS: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) enum Order {
    /// The kernel takes what is running for this run.
    Adopt(RunId),
    Stop {
        run: RunId,
        grace: Duration,
    },
    Renew(LeaseEnd),
    Pause(moorline_kernel::base::Instant),
    Resume,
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
}

/// The watcher's side of a run.
pub(super) struct Watched {
    pub orders: mpsc::UnboundedReceiver<Order>,
    /// Set once the keeper has said that the command runs.
    pub ports: Arc<OnceLock<Ports>>,
}

impl Watcher {
    /// An error means that it cannot tell whether the instance runs.
    pub async fn find(&self, fence: Fence) -> io::Result<Found> {
        let site = self.site.clone();
        if let Some(stream) = self.pool.run(move || site.connect(fence)).await? {
            let mut link = Link::new(stream, None)?;
            let site = self.site.clone();
            if self.pool.run(move || site.runs_as_another(fence)).await? {
                return Ok(self.end_for_new_user(fence, link).await);
            }
            match tokio::time::timeout(GREETING, link.next()).await {
                Ok(Some(FromKeeper::Running { run, ports, lease })) => {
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

    /// To the kernel the run has then vanished, as in a reboot, so it is started again as the user that is now named.
    async fn end_for_new_user(&self, fence: Fence, mut link: Link) -> Found {
        tracing::warn!(%fence, "stopping a process that runs as another user than --run-as names");
        link.send(&ToKeeper::Stop { grace: NEW_USER_GRACE }).await;
        let exited =
            async { while link.next().await.is_some_and(|news| !matches!(news, FromKeeper::Exited(_))) {} };
        let _ = tokio::time::timeout(NEW_USER_GRACE + UNANSWERED, exited).await;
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
        mut watched: Watched,
        spawn: impl Future<Output = Result<(Spawned, LaunchSpec), Exit>>,
    ) {
        let mut spawn = std::pin::pin!(spawn);
        let mut renewal = None;
        let spawned = loop {
            tokio::select! {
                biased;
                Some(order) = watched.orders.recv() => match order {
                    Order::Stop { .. } => break Err(Exit::Lost),
                    Order::Renew(lease) => renewal = Some(lease),
                    Order::Adopt(_) | Order::Pause(_) | Order::Resume => {} },
                spawned = &mut spawn => break spawned,
            }
        };
        let ended = async {
            let (keeper, launch_spec) = spawned?;
            let link =
                Link::begin(keeper, LaunchSpec { lease: renewal.or(launch_spec.lease), ..launch_spec })
                    .await?;
            Ok(self.follow(run, None, link, &mut watched).await)
        };
        let (Ok(exit) | Err(exit)) = ended.await;
        self.end(run, exit, watched);
    }

    /// Takes over a survivor. Only the kernel knows which run that is, and it begins by adopting or stopping it.
    pub async fn adopt(self, mut watched: Watched, link: Option<Link>) {
        let (run, first) = loop {
            match watched.orders.recv().await {
                Some(order @ (Order::Adopt(run) | Order::Stop { run, .. })) => break (run, order),
                Some(Order::Renew(_) | Order::Pause(_) | Order::Resume) => {}
                None => return,
            }
        };
        let exit = match link {
            Some(link) => self.follow(run, Some(first), link, &mut watched).await,
            None => self.post_mortem(run).await,
        };
        self.end(run, exit, watched);
    }

    fn end(&self, run: RunId, exit: Exit, mut watched: Watched) {
        watched.orders.close();
        self.reporter.send(RuntimeEvent::Exited { run, exit });
    }

    async fn follow(
        &self,
        run: RunId,
        mut order: Option<Order>,
        mut link: Link,
        watched: &mut Watched,
    ) -> Exit {
        let started = |ports: &Ports| self.reporter.send(RuntimeEvent::Started { run, ports: ports.clone() });
        let paused = |until, paused| self.reporter.send(RuntimeEvent::Paused { run, until, paused });
        let mut give_up_at: Option<Instant> = None;
        let exit = loop {
            match order.take() {
                Some(Order::Adopt(_)) => watched.ports.get().map_or((), started),
                Some(Order::Renew(lease)) => link.send(&ToKeeper::Renew(lease)).await,
                Some(Order::Stop { grace, .. }) => {
                    let at = Instant::now() + grace + UNANSWERED;
                    give_up_at = Some(give_up_at.map_or(at, |sooner| sooner.min(at)));
                    link.send(&ToKeeper::Stop { grace }).await;
                }
                Some(Order::Pause(until)) if link.can_pause => link.send(&ToKeeper::Pause { until }).await,
                Some(Order::Pause(until)) => paused(until, false),
                Some(Order::Resume) if link.can_pause => link.send(&ToKeeper::Resume).await,
                Some(Order::Resume) | None => {}
            }
            tokio::select! {
                            biased;
                            news = link.next() => match news {
                                Some(FromKeeper::Running { ports, .. }) => started(watched.ports.get_or_init(|| ports)),
                                Some(FromKeeper::Exited(exit)) => break Some(exit),
            Some(FromKeeper::Paused { until }) => paused(until, true),
            Some(FromKeeper::CanPause) => {}
                                None => break None,
                            },
                            Some(next) = watched.orders.recv() => order = Some(next),
                            () = async { tokio::time::sleep_until(give_up_at.expect("it is set")).await }, if give_up_at.is_some() => break None,
                        }
        };
        link.finish();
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
