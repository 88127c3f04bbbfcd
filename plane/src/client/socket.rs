//! The admin socket's protocol, and its client. One line asks: the password, and JSON. Then one line answers, or events follow a
//! line each, or the connection becomes a stream.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use futures::stream::{self, Stream, StreamExt};
use moorline_kernel::access::StreamRequest;
use moorline_kernel::api::{Event, Reply, Request};
use moorline_kernel::base::{Error, ErrorCode, Identity, NodeId};
use moorline_kernel::model::{Blob, Target};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;
use zeroize::Zeroizing;

use crate::mesh::Pipe;
use crate::sys::os::{self, BlockingLocalStream, LocalStream};
use crate::sys::state_files::{KEY, SOCKET};
use crate::sys::{io_error, key_file};

/// Bytes in a request.
pub(crate) const LONGEST: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) enum Ask {
    Call(Box<Request>),
    Events,
    /// Answered by the node and the workload at the far end, and then by the stream.
    Connect(String),
    /// Answered by whether its bytes are wanted. If so they follow, and are answered by a result.
    Put(Blob),
    /// Answered by a result, and then by its bytes.
    Get(Blob),
    /// Answered by a result, and then by a backup, as a file on a wire.
    Backup {
        recovery_key: NodeId,
        stale: bool,
    },
    /// Answered by a result, and then by the stream that the host has agreed to.
    Host(NodeId, StreamRequest),
}

/// Shows that a client can read the node's key, which confined work cannot, even where it can reach the socket.
#[derive(Clone)]
pub(crate) struct Password(blake3::Hash);

impl Password {
    /// In hex.
    pub const LENGTH: usize = 64;

    pub fn of(identity: &Identity) -> Self {
        Self(blake3::derive_key("moorline/admin-socket/1", &*Zeroizing::new(identity.secret())).into())
    }

    /// `None` if the request does not begin with a password. The comparison takes constant time.
    pub fn begins(&self, request: &[u8]) -> Option<bool> {
        Some(blake3::Hash::from_hex(request.get(..Self::LENGTH)?).ok()? == self.0)
    }
}

/// The first line on a connection.
fn request(dir: &Path, ask: &Ask) -> Result<Zeroizing<Vec<u8>>, Error> {
    let Password(password) = Password::of(&key_file::read(&dir.join(KEY), "node's key")?);
    let line = line(ask).map_err(io_error("cannot write the request"))?;
    Ok([password.to_hex().as_bytes(), &line].concat().into())
}

pub(crate) type Connection = BufReader<LocalStream>;

fn line(value: &impl Serialize) -> io::Result<Zeroizing<Vec<u8>>> {
    let mut line = Zeroizing::new(serde_json::to_vec(value)?);
    line.push(b'\n');
    Ok(line)
}

pub(crate) async fn send(connection: &mut Connection, value: &impl Serialize) -> io::Result<()> {
    connection.write_all(&line(value)?).await
}

async fn receive<T: DeserializeOwned>(connection: &mut Connection, limit: u64) -> io::Result<T> {
    let mut line = Zeroizing::new(Vec::new());
    connection.take(limit).read_until(b'\n', &mut line).await?;
    Ok(serde_json::from_slice(&line)?)
}

fn adopt(stream: BlockingLocalStream) -> io::Result<Connection> {
    stream.set_nonblocking(true)?;
    LocalStream::from_std(stream).map(BufReader::new)
}

pub(crate) async fn connect(dir: &Path) -> Result<Connection, Error> {
    os::dial_locally(dir, SOCKET).and_then(adopt).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => ErrorCode::NotRunning.with(format!(
            "no node is running in {}; start one with `moorline up`, or name its directory with --dir",
            dir.display()
        )),
        _ => io_error(dir.join(SOCKET).display())(error),
    })
}

pub(crate) async fn call(dir: &Path, call: Request) -> Result<Reply, Error> {
    let mut connection = connect(dir).await?;
    // A shutdown waits for its instances' grace periods. Everything else has a shorter deadline than this.
    let patience = if matches!(call, Request::Shutdown(_)) { Duration::MAX } else { Duration::from_secs(60) };
    let request = request(dir, &Ask::Call(Box::new(call)))?;
    let exchange = async {
        connection.write_all(&request).await?;
        receive::<Result<Reply, Error>>(&mut connection, u64::MAX).await
    };
    match timeout(patience, exchange).await {
        Ok(Ok(reply)) => reply,
        Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
            Err(ErrorCode::Incompatible.with(format!("the node's answer cannot be read: {error}")))
        }
        Ok(Err(_)) => Err(ErrorCode::Unconfirmed.with("the node stopped before it answered")),
        Err(_) => Err(ErrorCode::Timeout.with("the node did not answer within a minute")),
    }
}

pub(crate) async fn stream(dir: &Path, target: &Target) -> Result<crate::mesh::Stream, Error> {
    let mut connection = connect(dir).await?;
    let request = request(dir, &Ask::Connect(target.to_string()))?;
    let exchange = async {
        connection.write_all(&request).await?;
        receive::<Result<(NodeId, Option<String>), Error>>(&mut connection, LONGEST).await
    };
    let (peer, workload) = exchange.await.map_err(|_| crate::sys::stopped())??;
    Ok(crate::mesh::Stream::over(Box::new(connection), peer, workload, std::future::pending()))
}

pub(crate) async fn put(dir: &Path, blob: Blob, source: impl AsyncRead + Unpin) -> Result<(), Error> {
    let mut connection = connect(dir).await?;
    let request = request(dir, &Ask::Put(blob))?;
    let exchange = async {
        connection.write_all(&request).await?;
        if receive(&mut connection, LONGEST).await? {
            // If the node stops reading, its answer says why.
            let _ = tokio::io::copy_buf(
                &mut BufReader::with_capacity(1 << 20, source.take(blob.size)),
                &mut connection,
            )
            .await;
            let _ = connection.shutdown().await;
        }
        receive::<Result<(), Error>>(&mut connection, LONGEST).await
    };
    exchange.await.map_err(|_| crate::sys::stopped())?
}

pub(crate) async fn get(dir: &Path, blob: Blob) -> Result<Pipe, Error> {
    open(dir, &Ask::Get(blob)).await
}

pub(crate) async fn backup(dir: &Path, recovery_key: NodeId, stale: bool) -> Result<Pipe, Error> {
    open(dir, &Ask::Backup { recovery_key, stale }).await
}

pub(crate) async fn host(dir: &Path, host: NodeId, request: StreamRequest) -> Result<Pipe, Error> {
    open(dir, &Ask::Host(host, request)).await
}

async fn open(dir: &Path, ask: &Ask) -> Result<Pipe, Error> {
    let mut connection = connect(dir).await?;
    let request = request(dir, ask)?;
    let exchange = async {
        connection.write_all(&request).await?;
        receive::<Result<(), Error>>(&mut connection, LONGEST).await
    };
    exchange.await.map_err(|_| crate::sys::stopped())??;
    Ok(Box::new(connection))
}

/// Connects at once, so that the stream holds the effects of every later call.
pub(crate) fn events(dir: &Path) -> impl Stream<Item = Event> + Send + use<> {
    let asked = os::dial_locally(dir, SOCKET).and_then(|mut stream| {
        stream.write_all(&request(dir, &Ask::Events).map_err(io::Error::other)?).map(|()| stream)
    });
    let connection = async { asked.and_then(adopt).ok() };
    stream::once(connection).flat_map(|connection| {
        stream::unfold(connection, async |connection| {
            let mut connection = connection?;
            Some((receive(&mut connection, u64::MAX).await.ok()?, Some(connection)))
        })
    })
}
