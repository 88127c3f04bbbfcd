//! Running a command inside an instance.

use std::fmt;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use moorline_kernel::access::StreamRequest;
use moorline_kernel::api::{ExecOrder, InstanceState, Request, Terminal};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::Exit;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::protocol::Ask;
use super::{Link, Plane, ask};
use crate::mesh::{self, Pipe};
use crate::sys::Task;

/// The most bytes of input or output in one frame.
pub(crate) const PIECE: usize = 32 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToCommand {
    Input(Vec<u8>),
    EndOfInput,
    Resize { columns: u16, rows: u16 },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromCommand {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// Sent while there is no output, so that the host notices a caller that has gone.
    Idle,
    Exited(Exit),
}

/// A command that has not been started. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Exec {
    plane: Plane,
    workload: String,
    replica: Option<u32>,
    command: Vec<String>,
    terminal: Option<Terminal>,
}

/// The standard input of a command. Dropping it ends that input.
#[derive(Debug)]
pub struct ExecInput(mpsc::Sender<ToCommand>);

/// What a command writes, and how it ends. Dropping it kills the command.
pub struct ExecOutput {
    frames: BoxStream<'static, FromCommand>,
    _sender: Task,
}

/// One thing that a command has done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExecEvent {
    /// It wrote this to standard output, or to its terminal.
    Stdout(Vec<u8>),
    /// It wrote this to standard error.
    Stderr(Vec<u8>),
    /// It has ended with this status, which for a signal is 128 and its number. Nothing follows.
    Exited(i32),
}

impl Plane {
    /// Runs a command, without a shell, beside a running process: in its confinement, under its limits and with its
    /// variables. The audit log records the command.
    ///
    /// Fails with `forbidden` if the host's owner [refuses that](crate::NodeBuilder::no_exec), and with `conflict` if no
    /// process of the workload runs.
    ///
    /// ```
    /// # async fn example(plane: moorline::Plane) -> moorline::Result<()> {
    /// let (_input, mut output) = plane.exec("web", ["cat", "/etc/os-release"]).await?;
    /// while let moorline::ExecEvent::Stdout(bytes) = output.next().await? {
    ///     println!("{} bytes", bytes.len());
    /// }
    /// # Ok(()) }
    /// ```
    pub fn exec(&self, workload: &str, command: impl IntoIterator<Item = impl Into<String>>) -> Exec {
        let command = command.into_iter().map(Into::into).collect();
        Exec { plane: self.clone(), workload: workload.into(), replica: None, command, terminal: None }
    }

    /// A stream of the command's frames. The host takes it only from a controller, which has the command recorded first.
    pub(crate) async fn open_exec(&self, order: ExecOrder) -> Result<Pipe, Error> {
        let local = match (self.dialer().await?, &self.link) {
            (None, Link::Local(local)) => local,
            (dialer, _) => return dialer.expect("any other has one").open(&Ask::Exec(order)).await,
        };
        let host = ask!(self, Request::Exec(order.clone()), Host)?;
        let addrs = ask!(self, Request::Addresses(host), Addresses)?;
        let opened =
            local.mesh.request_stream(host, addrs, &StreamRequest::Exec(order), mesh::DEADLINE).await;
        opened.map_err(|error| match error.downcast::<Error>() {
            Ok(refusal) => refusal,
            Err(error) => ErrorCode::Unreachable.with(format!("{host} did not take the stream: {error}")),
        })
    }
}

impl Exec {
    /// In this replica; by default, in the lowest that runs.
    pub fn replica(self, replica: u32) -> Self {
        Self { replica: Some(replica), ..self }
    }

    /// Gives it a terminal of this size, with `kind` as its variable `TERM`.
    pub fn terminal(self, kind: &str, columns: u16, rows: u16) -> Self {
        Self { terminal: Some(Terminal { kind: kind.into(), columns, rows }), ..self }
    }

    async fn start(self) -> Result<(ExecInput, ExecOutput), Error> {
        let Self { plane, workload, replica, command, terminal } = self;
        let mut instances = plane.instances(Some(&workload)).await?;
        instances.retain(|one| replica.is_none_or(|replica| one.replica == replica));
        let running = instances.iter().filter(|one| one.state == InstanceState::Running);
        let Some(fence) = running.min_by_key(|one| (!one.ready, one.replica)).and_then(|one| one.fence)
        else {
            return Err(match (instances.first(), replica) {
                (Some(one), _) => ErrorCode::Conflict
                    .with(format!("{workload}/{} is {}, and not running", one.replica, one.state)),
                (None, Some(replica)) => {
                    ErrorCode::NotFound.with(format!("`{workload}` has no instance of replica {replica}"))
                }
                (None, None) => ErrorCode::Conflict.with(format!("`{workload}` has no instance")),
            });
        };
        let (reader, mut writer) =
            tokio::io::split(plane.open_exec(ExecOrder { fence, command, terminal }).await?);
        let (input, mut typed) = mpsc::channel(4);
        let sender = Task::spawn(async move {
            while let Some(frame) = typed.recv().await {
                if mesh::send(&mut writer, &frame).await.is_err() {
                    return;
                }
            }
            let _ = mesh::send(&mut writer, &ToCommand::EndOfInput).await;
        });
        let frames =
            stream::unfold(reader, async |mut reader| Some((mesh::receive(&mut reader).await.ok()?, reader)));
        Ok((ExecInput(input), ExecOutput { frames: frames.fuse().boxed(), _sender: sender }))
    }
}

impl IntoFuture for Exec {
    type Output = Result<(ExecInput, ExecOutput), Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

impl ExecInput {
    /// Waits while the command is behind. What it no longer reads is dropped. Dropping the future may send a part.
    pub async fn write(&self, bytes: &[u8]) {
        for piece in bytes.chunks(PIECE) {
            let _ = self.0.send(ToCommand::Input(piece.into())).await;
        }
    }

    /// Gives its terminal another size.
    pub async fn resize(&self, columns: u16, rows: u16) {
        let _ = self.0.send(ToCommand::Resize { columns, rows }).await;
    }
}

impl ExecOutput {
    /// Fails with `failed` if the command cannot be started or passes a limit, and with `unreachable` if the stream breaks
    /// or access to it ends. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<ExecEvent, Error> {
        loop {
            return Ok(match self.frames.next().await {
                Some(FromCommand::Idle) => continue,
                Some(FromCommand::Stdout(bytes)) => ExecEvent::Stdout(bytes),
                Some(FromCommand::Stderr(bytes)) => ExecEvent::Stderr(bytes),
                Some(FromCommand::Exited(Exit::Code(code) | Exit::Denied(code))) => ExecEvent::Exited(code),
                Some(FromCommand::Exited(Exit::Signal(signal))) => {
                    ExecEvent::Exited(signal.saturating_add(128))
                }
                Some(FromCommand::Exited(exit)) => return Err(ErrorCode::Failed.with(exit.to_string())),
                None => {
                    return Err(ErrorCode::Unreachable
                        .with("the stream to the command broke, or access to it has ended"));
                }
            });
        }
    }
}

impl fmt::Debug for ExecOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExecOutput").finish_non_exhaustive()
    }
}
