//! Sends each command to the runtime that has its instance.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use moorline_kernel::access::Access;
use moorline_kernel::base::NodeId;
use moorline_kernel::model::{Exit, Fence, RuntimeKind};
use moorline_kernel::port::{Launch, RunId, RuntimeCommand, RuntimeEvent};

use super::{Artifacts, Embedded, Reporter, Volumes};
use crate::kernel_io::{Inbox, Port};
use crate::mesh::LocalProxies;

/// Whether the volumes of a run can be used.
pub(crate) type Located = (NodeId, RunId, Result<(), Exit>);

pub(crate) struct Runtimes {
    me: NodeId,
    inbox: Inbox,
    embedded: BTreeMap<NodeId, Embedded>,
    processes: Box<dyn Port<RuntimeCommand>>,
    pub proxies: LocalProxies,
    /// Absent on a simulated node, where `processes` takes their commands.
    volumes: Option<Volumes>,
    artifacts: Option<Artifacts>,
    /// Starts that wait for a look at their volumes, which can hang with the disk.
    held: BTreeMap<Fence, Launch>,
    looks: FuturesUnordered<BoxFuture<'static, Located>>,
}

impl Runtimes {
    pub fn new(
        me: NodeId,
        inbox: Inbox,
        embedded: BTreeMap<NodeId, Embedded>,
        processes: Box<dyn Port<RuntimeCommand>>,
        proxies: LocalProxies,
        disk: Option<(Volumes, Artifacts)>,
    ) -> Self {
        let (volumes, artifacts) = disk.unzip();
        Self {
            me,
            inbox,
            embedded,
            processes,
            proxies,
            volumes,
            artifacts,
            held: Default::default(),
            looks: Default::default(),
        }
    }

    pub fn follow(&mut self, host: NodeId, access: &Arc<Access>) {
        for command in self.proxies.follow(host, access) {
            self.route(host, command);
        }
    }

    pub fn submit(&mut self, host: NodeId, command: RuntimeCommand) {
        match (command, &mut self.volumes) {
            (RuntimeCommand::Volume(volume), Some(volumes)) => volumes.submit(volume),
            (RuntimeCommand::Capture { id, until }, Some(volumes)) => volumes.capture(id, until),
            (RuntimeCommand::Start(mut launch), Some(volumes)) if !launch.volumes.is_empty() => {
                let run = launch.run;
                let look = volumes.locate(&mut launch);
                if launch.survived {
                    return self.route(host, RuntimeCommand::Start(launch));
                }
                self.held.insert(run.fence, launch);
                self.looks.push(Box::pin(async move { (host, run, look.await) }));
            }
            (RuntimeCommand::Reconfigure(mut launch), Some(volumes)) => {
                // Only the paths are wanted: the process has its volumes open.
                drop(volumes.locate(&mut launch));
                self.route(host, RuntimeCommand::Reconfigure(launch));
            }
            (RuntimeCommand::Renew { fence, lease }, _) if let Some(launch) = self.held.get_mut(&fence) => {
                launch.lease = Some(lease);
            }
            (RuntimeCommand::Stop { run, .. }, _) if self.held.contains_key(&run.fence) => {
                self.held.remove(&run.fence);
                self.report_exit(host, run, Exit::Lost);
            }
            (command, _) => self.route(host, command),
        }
    }

    /// The next start whose volumes have been located, or `None` if none is waiting for that. Dropping the future loses
    /// nothing.
    pub async fn next_located(&mut self) -> Option<Located> {
        self.looks.next().await
    }

    pub fn on_located(&mut self, (host, run, result): Located) {
        let Some((_, launch)) = self.held.extract_if(run.fence..=run.fence, |_, held| held.run == run).next()
        else {
            return;
        };
        match result {
            Ok(()) => self.route(host, RuntimeCommand::Start(launch)),
            Err(exit) => self.report_exit(host, run, exit),
        }
    }

    fn report_exit(&self, host: NodeId, run: RunId, exit: Exit) {
        Reporter { host, inbox: self.inbox.clone() }.send(RuntimeEvent::Exited { run, exit });
    }

    /// Ends the tasks at once. The future waits for the deletions that have been ordered.
    pub fn close(self) -> impl Future<Output = ()> {
        let processes = self.processes.close();
        let artifacts = self.artifacts;
        async move {
            processes.await;
            if let Some(artifacts) = artifacts {
                artifacts.close().await;
            }
        }
    }

    fn route(&mut self, host: NodeId, mut command: RuntimeCommand) {
        if let RuntimeCommand::Start(launch) = &mut command {
            self.proxies.prepare(host, launch);
        }
        let embedded = self.embedded.get_mut(&host).expect("every local host has runtimes");
        let inside = match &command {
            RuntimeCommand::Collect { fence, .. } if embedded.has(*fence) => true,
            RuntimeCommand::Supply { .. }
            | RuntimeCommand::Collect { .. }
            | RuntimeCommand::Clear { .. }
            | RuntimeCommand::Evict(_) => {
                return match &mut self.artifacts {
                    Some(artifacts) => artifacts.submit(host, command),
                    None => self.processes.submit(command),
                };
            }
            _ if host != self.me => true,
            RuntimeCommand::Forget { fence, last_of: None } if embedded.has(*fence) => true,
            RuntimeCommand::Start(launch) => launch.assignment.template.runtime != RuntimeKind::Process,
            RuntimeCommand::Stop { run, .. }
            | RuntimeCommand::Check { run, .. }
            | RuntimeCommand::Pause { run, .. }
            | RuntimeCommand::Resume { run } => embedded.has(run.fence),
            RuntimeCommand::Renew { fence, .. }
            | RuntimeCommand::Release { fence }
            | RuntimeCommand::ReadLogs { fence, .. } => embedded.has(*fence),
            RuntimeCommand::Entrust { .. }
            | RuntimeCommand::Reconfigure(_)
            | RuntimeCommand::Volume(_)
            | RuntimeCommand::Capture { .. } => false,
            RuntimeCommand::Forget { .. } => {
                // The workload may have been a process at another revision, and have left a cache.
                self.processes.submit(command.clone());
                true
            }
        };
        if inside { embedded.submit(command) } else { self.processes.submit(command) }
    }
}
