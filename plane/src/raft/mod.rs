//! The log port: `moorline-raft` on redb. Its messages travel through the kernel, on the node's connections.

mod disk;
mod running;
mod set_aside;

use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use moorline_kernel::LogStart;
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::model::Version;
use moorline_kernel::port::{Input, LogCommand, LogEvent};
use tokio::sync::mpsc;

use self::running::Running;
use crate::kernel_io::{Inbox, Port};
use crate::store::db::Db;

use crate::sys::{Task, blocking};

const SET_ASIDE_AGAIN: Duration = Duration::from_secs(5);

/// The ledger's log. On a node that is not a controller, it waits to be opened.
#[derive(Debug)]
pub struct Log {
    commands: mpsc::UnboundedSender<LogCommand>,
    task: Task,
}

impl Log {
    /// Makes an empty log for a recovery epoch. This blocks.
    pub fn create(path: &Path, epoch: u32) -> Result<(), Error> {
        disk::create(path, epoch)
    }

    /// The ledger's entries after `applied` in a log that is not running. This blocks.
    pub(crate) fn tail(path: &Path, applied: Version) -> Result<Vec<(u64, Vec<u8>)>, Error> {
        disk::tail(path, applied)
    }

    /// Without a `start`, any log that is there is left alone.
    pub async fn start(
        path: &Path,
        me: NodeId,
        start: Option<LogStart>,
        inbox: Inbox,
    ) -> Result<Self, Error> {
        let replica = match start {
            Some(start) => Some(Running::open(path, me, start).await?),
            None => None,
        };
        let (commands, queue) = mpsc::unbounded_channel();
        let path = path.to_owned();
        let task = Task::spawn(async move {
            let served = AssertUnwindSafe(serve(path, me, replica, queue, &inbox)).catch_unwind().await;
            if let Err(error) =
                served.unwrap_or_else(|_| Err(ErrorCode::Failed.with("the log's task panicked")))
            {
                inbox.send(Input::Log(LogEvent::Failed(error)));
            }
        });
        Ok(Self { commands, task })
    }
}

async fn serve(
    path: PathBuf,
    me: NodeId,
    mut replica: Option<Running>,
    mut commands: mpsc::UnboundedReceiver<LogCommand>,
    inbox: &Inbox,
) -> Result<(), Error> {
    loop {
        let command = match replica.take() {
            Some(replica) => replica.run(&path, &mut commands, inbox).await?,
            None => commands.recv().await,
        };
        match command {
            None => return Ok(()),
            Some(LogCommand::Erase) => erase(&path).await?,
            Some(LogCommand::SetAside { epoch, rows }) => {
                let attempt = || {
                    let (path, rows) = (path.clone(), rows.clone());
                    blocking(move || set_aside::set_aside(&path, epoch, rows))
                };
                while let Err(error) = attempt().await {
                    tracing::error!(%error, "cannot set the old ledger aside; it stays where it is meanwhile");
                    tokio::time::sleep(SET_ASIDE_AGAIN).await;
                    if commands.is_closed() {
                        return Ok(());
                    }
                }
                inbox.send(Input::Log(LogEvent::SetAside));
            }
            Some(LogCommand::Open { applied, founders }) => {
                let start = LogStart { applied, founders, joining: true };
                replica = Some(Running::open(&path, me, start).await?);
            }
            Some(_) => {}
        }
    }
}

async fn erase(path: &Path) -> Result<(), Error> {
    let path = path.to_owned();
    blocking(move || Db::remove(&path)).await
}

impl Port<LogCommand> for Log {
    fn submit(&mut self, command: LogCommand) {
        let _ = self.commands.send(command);
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        let Self { mut task, .. } = *self;
        Box::pin(async move { drop((&mut task.0).await) })
    }
}
