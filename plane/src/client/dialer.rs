//! The client's side of the [protocol](super::protocol), to a node that is not in this process.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, Stream, StreamExt};
use moorline_kernel::access::StreamRequest;
use moorline_kernel::api::{Event, Reply, Request};
use moorline_kernel::base::{Addr, Error, ErrorCode, NodeId};
use moorline_kernel::model::{Blob, Bytes, Fence, Target};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::operator_link::OperatorLink;
use super::protocol::{Ask, Connection, LONGEST, Password, first_line, receive};
use crate::actors::{CallError, Message};
use crate::mesh::{Mesh, Pipe};
use crate::sys::Task;
use crate::sys::os::{self, BlockingLocalStream, LocalStream};
use crate::sys::state_files::{KEY, SOCKET};
use crate::sys::{io_error, key_file, loopback, stopped};

/// How long a controller has to take a stream, before the next is tried.
const GREETING: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub(crate) enum Dialer {
    /// The admin socket in this directory.
    Socket(Arc<Path>),
    /// The port that a process has been given.
    Port(u16, Password),
    /// The first of these that takes a stream, under an instance's fence or for the node's own application.
    Controllers(Mesh, Vec<(NodeId, Vec<Addr>)>, Option<Fence>),
    /// Any controller, under a remote operator's key.
    Operator(Arc<OperatorLink>),
}

fn password_in(dir: &Path) -> Result<Password, Error> {
    Ok(Password::of(&key_file::read(&dir.join(KEY), "node's key")?))
}

fn adopt(stream: BlockingLocalStream) -> io::Result<Pipe> {
    stream.set_nonblocking(true)?;
    Ok(Box::new(LocalStream::from_std(stream)?))
}

impl Dialer {
    /// Nothing has been asked if this fails.
    pub async fn dial(&self) -> Result<Pipe, Error> {
        match self {
            Self::Socket(dir) => os::dial_locally(dir, SOCKET).and_then(adopt).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => ErrorCode::NotRunning.with(format!(
                    "no node is running in {}; start one with `moorline up`, or name its directory with --dir",
                    dir.display()
                )),
                _ => io_error(dir.join(SOCKET).display())(error),
            }),
            Self::Port(port, _) => match loopback::connect(*port).await {
                Ok(socket) => Ok(Box::new(socket)),
                Err(error) => Err(ErrorCode::NotRunning.with(format!("nothing answers on the port in MOORLINE_PLANE: {error}"))),
            },
Self::Operator(link) => link.open().await,
            Self::Controllers(mesh, controllers, fence) => {
                let request = StreamRequest::Call(*fence);
                for (node, addrs) in controllers {
                    let stream = mesh.request_stream(*node, addrs.clone(), &request, GREETING);
                    if let Ok(Ok(pipe)) = timeout(GREETING, stream).await {
                        return Ok(pipe);
                    }
                }
                Err(ErrorCode::NoQuorum.with("no controller is in reach of this host"))
            }
        }
    }

    pub async fn ask(&self, ask: &Ask) -> Result<Connection, Error> {
        let mut pipe = self.dial().await?;
        let password = match self {
            Self::Socket(dir) => Some(password_in(dir)?),
            Self::Port(_, password) => Some(password.clone()),
            Self::Controllers(..) | Self::Operator(_) => None,
        };
        let line = first_line(password.as_ref(), ask).map_err(io_error("cannot write the request"))?;
        // If the node stops reading, its answer says why.
        if pipe.write_all(&line).await.is_ok() {
            let _ = pipe.flush().await;
        }
        Ok(BufReader::new(pipe))
    }

    pub async fn call(&self, call: Request) -> Result<Reply, Error> {
        if let Self::Operator(link) = self {
            for _ in 1..link.controllers().len() {
                match self.call_once(call.clone()).await {
                    // Nothing was changed. That controller has stopped or is cut off, and another may not be.
                    Err(error)
                        if matches!(error.code(), ErrorCode::NoQuorum | ErrorCode::NotController)
                            && link.pass_over() => {}
                    result => return result,
                }
            }
        }
        self.call_once(call).await
    }

    async fn call_once(&self, call: Request) -> Result<Reply, Error> {
        // A shutdown waits for its instances' grace periods. Everything else has a shorter deadline than this.
        let is_shutdown = matches!(call, Request::Shutdown(_) | Request::HandOver { .. });
        let patience = if is_shutdown { Duration::MAX } else { Duration::from_secs(60) };
        let writes = call.needs().writes;
        let exchange = async {
            let mut connection = self.ask(&Ask::Call(Box::new(call))).await?;
            receive::<Result<Reply, Error>>(&mut connection, u64::MAX).await.map_err(|error| {
                match error.kind() {
                    io::ErrorKind::InvalidData => {
                        ErrorCode::Incompatible.with(format!("the node's answer cannot be read: {error}"))
                    }
                    _ => ErrorCode::Unconfirmed.with("the node stopped before it answered"),
                }
            })?
        };
        let late = |_| Err(ErrorCode::Timeout.with("the node did not answer within a minute"));
        timeout(patience, exchange).await.unwrap_or_else(late).map_err(|error| self.reword(error, writes))
    }

    pub async fn call_actor(&self, message: &Message) -> Result<Bytes, CallError> {
        let not_run = |error| CallError::new(error, false);
        let mut connection = self.ask(&Ask::Actor(message.clone())).await.map_err(not_run)?;
        // The node keeps to the timeout itself, unless it is frozen.
        let answer = receive::<Result<Result<Bytes, CallError>, Error>>(&mut connection, LONGEST);
        match timeout(message.timeout.saturating_add(GREETING), answer).await {
            Ok(Ok(answer)) => answer.map_err(not_run)?,
            Ok(Err(_)) | Err(_) => {
                Err(CallError::new(ErrorCode::Unconfirmed.with("the node stopped before it answered"), true))
            }
        }
    }

    /// To work that calls, a node that stops is a passing thing, since it will be back or another will answer.
    fn reword(&self, error: Error, writes: bool) -> Error {
        let is_cut_short =
            matches!(error.code(), ErrorCode::Unconfirmed | ErrorCode::NotRunning | ErrorCode::Timeout);
        match self {
            Self::Port(..) | Self::Controllers(..) | Self::Operator(_) if is_cut_short => {
                let code = if writes { ErrorCode::Unconfirmed } else { ErrorCode::NoQuorum };
                code.with(error.message())
            }
            _ => error,
        }
    }

    pub async fn connect(&self, target: &Target, only: Option<Fence>) -> Result<crate::mesh::Stream, Error> {
        let mut connection = self.ask(&Ask::Connect(target.to_string(), only)).await?;
        let answer = receive::<Result<(NodeId, Option<String>), Error>>(&mut connection, LONGEST).await;
        let (peer, workload) = answer.map_err(|_| stopped())??;
        Ok(crate::mesh::Stream::over(Box::new(connection), peer, workload, std::future::pending()))
    }

    pub async fn put(&self, blob: Blob, source: impl AsyncRead + Unpin) -> Result<(), Error> {
        let mut connection = self.ask(&Ask::Put(blob)).await?;
        let broken = |_| {
            ErrorCode::Unreachable
                .with("the node stopped while a package or an input was sent; nothing was changed")
        };
        if !receive::<Result<bool, Error>>(&mut connection, LONGEST).await.map_err(broken)?? {
            return Ok(());
        }
        // If the node stops reading, its answer says why.
        let mut source = BufReader::with_capacity(1 << 20, source.take(blob.size));
        if !tokio::io::copy_buf(&mut source, &mut connection).await.is_ok_and(|sent| sent == blob.size) {
            let _ = connection.shutdown().await;
        }
        receive::<Result<(), Error>>(&mut connection, LONGEST).await.map_err(broken)?
    }

    /// For what is answered by a result, and then by a stream.
    pub async fn open(&self, ask: &Ask) -> Result<Pipe, Error> {
        let mut connection = self.ask(ask).await?;
        let answer = receive::<Result<(), Error>>(&mut connection, LONGEST).await;
        answer.unwrap_or_else(|_| Err(stopped())).map_err(|error| self.reword(error, false))?;
        Ok(Box::new(connection))
    }

    /// A remote operator's events, through one controller after another. They end with its access.
    pub fn remote_events(self) -> impl Stream<Item = Event> + Send + use<> {
        let (sender, events) = tokio::sync::mpsc::channel(64);
        let follow = Task::spawn(async move {
            loop {
                let failure = match self.open(&Ask::Events).await {
                    Ok(pipe) => {
                        let mut connection = BufReader::new(pipe);
                        while let Ok(event) = receive(&mut connection, LONGEST).await {
                            let _ = sender.send(event).await;
                        }
                        let _ = sender.send(Event::missed(0)).await;
                        continue;
                    }
                    Err(error) => error,
                };
                match (&self, failure.code()) {
                    (Self::Operator(link), code) if code != ErrorCode::Forbidden => _ = link.pass_over(),
                    _ => return,
                }
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        });
        stream::unfold((events, follow), async |(mut events, follow)| {
            Some((events.recv().await?, (events, follow)))
        })
    }

    /// Connects at once, so that the stream holds the effects of every later call. Only the admin socket has events.
    pub fn events(&self) -> impl Stream<Item = Event> + Send + use<> {
        let ask = |dir: &Path| {
            let mut stream = os::dial_locally(dir, SOCKET).ok()?;
            stream.write_all(&first_line(Some(&password_in(dir).ok()?), &Ask::Events).ok()?).ok()?;
            Some(stream)
        };
        let asked = if let Self::Socket(dir) = self { ask(dir) } else { None };
        let connection = async { adopt(asked?).ok().map(BufReader::new) };
        stream::once(connection).flat_map(|connection| {
            stream::unfold(connection, async |connection| {
                let mut connection = connection?;
                Some((receive(&mut connection, u64::MAX).await.ok()?, Some(connection)))
            })
        })
    }
}
