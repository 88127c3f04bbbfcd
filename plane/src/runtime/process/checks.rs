//! Readiness and liveness checks of a process.

use std::sync::Arc;

use moorline_kernel::model::{Check, Exit, Isolation, Probe};
use moorline_kernel::port::{Launch, LeaseEnd};

use super::keeper::launch_spec::{Bounds, LaunchSpec};
use super::keeper::protocol::FromKeeper;
use super::link::Link;
use super::ports;
use super::running::Running;
use super::site::Site;
use crate::runtime::checks::over_network;
use crate::sys::blocking_pool::BlockingPool;
use crate::sys::machine;

const LATE: &str = "the command timed out";

pub(super) struct Checker {
    pub site: Arc<Site>,
    pub pool: BlockingPool,
    pub launch: Arc<Launch>,
    pub running: Arc<Running>,
}

impl Checker {
    pub async fn run(self, check: Check) -> Result<(), String> {
        match &check.probe {
            Probe::Command(command) => self.by_command(command.clone(), &check).await,
            Probe::Tcp { port } | Probe::Http { port, .. } => {
                over_network(&check.probe, &self.running.ports, check.timeout).await?;
                match self.running.ports.get(port) {
                    Some(_) if self.launch.assignment.template.ports.contains_key(port) => {
                        let inner = self.site.recipe.values(&self.launch, &self.running.ports).ports[port];
                        self.owns(inner).await
                    }
                    _ => Ok(()),
                }
            }
            Probe::Reported => Err("a process cannot report".into()),
        }
    }

    /// Another program may have taken the port since the start, and the relay into a private network takes every
    /// connection. An unconfined process may have a helper listen for it, as `docker run` does.
    async fn owns(&self, port: u16) -> Result<(), String> {
        let Some(hello) = self.running.hello.filter(|hello| hello.isolation > Isolation::None) else {
            return Ok(());
        };
        if hello.isolation == Isolation::Standard && self.running.own_ports.lock().contains(&port) {
            return Ok(());
        } else if !self.pool.run(move || ports::listens(hello, port)).await {
            return Err(format!("port {port}: it is not listening there itself"));
        }
        self.running.own_ports.lock().insert(port);
        Ok(())
    }

    /// The command gets a keeper too, with its timeout as a lease, so that it leaves nothing behind.
    async fn by_command(self, command: Vec<String>, check: &Check) -> Result<(), String> {
        let Self { site, pool, launch, running } = self;
        let deadline = machine::monotonic() + check.timeout;
        let spawn = move || {
            // One that timed out in the queue is not started, or the kernel could order checks faster than they finish.
            if machine::monotonic() >= deadline {
                return Err(std::io::Error::other(LATE));
            }
            let mut launch_spec = LaunchSpec {
                lease: Some(LeaseEnd { stop_at: deadline, kill_at: deadline }),
                bounds: Bounds::default(),
                ..site.beside(&launch, &running)?
            };
            let values = site.recipe.values(&launch, &running.ports);
            launch_spec.program.args = command.iter().map(|arg| values.expand(arg)).collect();
            Ok((site.spawn(launch.run.fence, None)?, launch_spec))
        };
        let (keeper, launch_spec) = pool.run(spawn).await.map_err(|error| error.to_string())?;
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
}
