//! Runs a replica on tokio: the time, commands and the disk's replies in, events and writes out.

use std::path::Path;

use futures::FutureExt;
use moorline_kernel::LogStart;
use moorline_kernel::base::{Error, Instant, NodeId};
use moorline_kernel::port::{Input, LogCommand, LogEvent};
use moorline_raft::{Output, Replica, Settings};
use tokio::sync::mpsc;

use super::disk::Disk;
use crate::kernel_io::Inbox;
use crate::sys::state_files::{self, damaged};
use crate::sys::{blocking, random_number};

/// Commands that share one flush. The bound keeps a turn short.
const TURN: usize = 256;

pub(super) struct Running {
    replica: Replica,
    disk: Disk,
    began: tokio::time::Instant,
}

impl Running {
    pub async fn open(path: &Path, me: NodeId, start: LogStart) -> Result<Self, Error> {
        let owned = path.to_owned();
        let settings = Settings::new(me, start.applied.index, start.founders.clone(), random_number()?);
        let (disk, head) = blocking(move || Disk::open(&owned, &start)).await?;
        let Some(replica) = Replica::open(Instant::default(), settings, head) else {
            disk.close().await;
            return Err(damaged(
                path,
                format_args!("it does not continue from {} beside it", state_files::STORE),
            ));
        };
        Ok(Self { replica, disk, began: tokio::time::Instant::now() })
    }

    /// Runs until there are no more commands, or until one that ends this log, which is returned.
    pub async fn run(
        mut self,
        path: &Path,
        commands: &mut mpsc::UnboundedReceiver<LogCommand>,
        inbox: &Inbox,
    ) -> Result<Option<LogCommand>, Error> {
        let result = self.serve(path, commands, inbox).await;
        self.disk.close().await;
        result
    }

    fn now(&self) -> Instant {
        Instant::default() + self.began.elapsed()
    }

    async fn serve(
        &mut self,
        path: &Path,
        commands: &mut mpsc::UnboundedReceiver<LogCommand>,
        inbox: &Inbox,
    ) -> Result<Option<LogCommand>, Error> {
        loop {
            self.replica.flush(self.now());
            while let Some(output) = self.replica.poll_output() {
                match output {
                    Output::Event(LogEvent::Failed(error)) => return Err(damaged(path, error.message())),
                    Output::Event(event) => inbox.send(Input::Log(event)),
                    Output::Members { members, .. } => inbox.send(Input::Log(LogEvent::Members(members))),
                    Output::Disk(request) => self.disk.submit(request),
                }
            }
            let deadline = self.replica.deadline().map(|at| self.began + (at - Instant::default()));
            let mut next = tokio::select! {
                biased;
                reply = self.disk.reply() => {
                    self.replica.on_disk(self.now(), reply?);
                    None
                }
                command = commands.recv() => Some(command),
                () = tokio::time::sleep_until(deadline.unwrap_or(self.began)), if deadline.is_some() => None,
            };
            for _ in 0..TURN {
                match next.take().or_else(|| commands.recv().now_or_never()) {
                    None => break,
                    Some(
                        last @ (None
                        | Some(
                            LogCommand::Erase | LogCommand::SetAside { .. } | LogCommand::Open { .. },
                        )),
                    ) => return Ok(last),
                    Some(Some(command)) => self.replica.command(self.now(), command),
                }
            }
        }
    }
}
