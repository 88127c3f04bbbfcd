//! The admin socket: one JSON line asks, and one answers, or one follows another for events, or
//! the connection becomes a stream.

use std::fs;
use std::io::{self, Write};

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, Stream, StreamExt};
use moorline_kernel::api::{Event, JobRequest, Reply, Request};
use moorline_kernel::base::{Error, ErrorCode, NodeId};
use moorline_kernel::model::{Blob, Target};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};

use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use zeroize::Zeroizing;

use crate::disk::absent_is_fine;
use crate::os::{self, BlockingLocalStream, LocalStream};
use crate::ports::{Task, io_error};
use crate::state_dir::SOCKET;
use crate::{Events, Plane};

/// Bytes in a request.
const LONGEST: u64 = 64 << 20;
/// A longer request has to wait for one of a few places, which bounds the memory that requests take.
const SHORT: u64 = 64 << 10;
const LONG_REQUESTS: usize = 16;
/// How long a client has for its request.
const PATIENCE: Duration = Duration::from_secs(30);
/// Clients that stay for as long as they like: readers of events, streams and blobs, and those who wait for a job. A
/// further one is refused, so that they never keep a command out. They get half of the descriptors at most.
const LINGERING: u64 = 16_384;

/// What the clients share.
struct Places {
    long_requests: Semaphore,
    lingering: Semaphore,
}

#[derive(Serialize, Deserialize)]
enum Ask {
    Call(Box<Request>),
    Events,
    /// Answered by the node and the workload at the far end, and then by the stream.
    Connect(String),
    /// Answered by whether its bytes are wanted. If so they follow, and are answered by a result.
    Put(Blob),
    /// Answered by a result, and then by its bytes.
    Get(Blob),
}

type Connection = BufReader<LocalStream>;

pub(crate) fn serve(dir: &Path, plane: Plane) -> Result<Task, Error> {
    let path = dir.join(SOCKET);
    let listener = absent_is_fine(fs::remove_file(&path)).and_then(|()| os::listen_locally(dir, SOCKET));
    let listener = listener.map_err(io_error(format_args!("cannot listen on {}", path.display())))?;
    Ok(Task::spawn(async move {
        let mut clients = JoinSet::new();
        let lingering = Semaphore::new(LINGERING.min(os::descriptor_limit() / 2) as usize);
        let places = Arc::new(Places { long_requests: Semaphore::new(LONG_REQUESTS), lingering });
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    // Subscribed here, in the order of connecting, and so before any later client's call.
                    Ok((stream, _)) => drop(clients.spawn(answer(BufReader::new(stream), plane.clone(), plane.events(), places.clone()))),
                    // Most likely out of descriptors, which passes.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
                Some(_) = clients.join_next() => {}
            }
        }
    }))
}

async fn read_request(connection: &mut Connection, places: &Places) -> io::Result<Ask> {
    let mut line = Zeroizing::new(Vec::new());
    timeout(PATIENCE, connection.take(SHORT).read_until(b'\n', &mut line)).await??;
    if line.len() as u64 == SHORT && !line.ends_with(b"\n") {
        let _place = places.long_requests.acquire().await;
        timeout(PATIENCE, connection.take(LONGEST - SHORT).read_until(b'\n', &mut line)).await??;
    }
    Ok(serde_json::from_slice(&line)?)
}

impl Ask {
    fn lingers(&self) -> bool {
        match self {
            Self::Call(request) => matches!(**request, Request::Job(JobRequest::Await(_))),
            Self::Events | Self::Connect(_) | Self::Get(_) => true,
            Self::Put(_) => false,
        }
    }
}

async fn answer(
    mut connection: Connection,
    plane: Plane,
    events: Events,
    places: Arc<Places>,
) -> io::Result<()> {
    // The mode is set a moment after the socket appears, so the caller is checked as well.
    let Some(uid) = os::trusted_caller(connection.get_ref()) else { return Ok(()) };
    let ask = read_request(&mut connection, &places).await;
    let events = matches!(ask, Ok(Ask::Events)).then_some(events);
    let place = ask.as_ref().is_ok_and(Ask::lingers).then(|| places.lingering.try_acquire());
    if let Some(Err(_)) = place {
        let error = ErrorCode::Busy.with("the node has as many waiting clients as it can take");
        return match events {
            Some(_) => send(&mut connection, &Event::problem("events".into(), error)).await,
            None => send(&mut connection, &Err::<(), _>(error)).await,
        };
    }
    match ask {
        Ok(Ask::Put(blob)) => {
            let depot = plane.depot().map_err(io::Error::other)?;
            let wanted = !depot.notice(blob).await;
            send(&mut connection, &wanted).await?;
            let stored = if wanted { depot.put(blob, &mut connection).await } else { Ok(()) };
            send(&mut connection, &stored).await
        }
        Ok(Ask::Get(blob)) => {
            let file = plane.open_blob(blob).await;
            send(&mut connection, &file.as_ref().map(drop)).await?;
            tokio::io::copy_buf(
                &mut BufReader::with_capacity(1 << 20, file.map_err(io::Error::other)?),
                &mut connection,
            )
            .await
            .map(drop)
        }
        Ok(Ask::Call(request)) => {
            let reply = match *request {
                Request::Resolve { workload } => plane.resolve(&workload).await.map(Reply::Endpoints),
                request => plane.acting_as(&format!("uid {uid}")).call(request).await,
            };
            send(&mut connection, &reply).await
        }
        Ok(Ask::Connect(target)) => {
            let stream = plane.connect(&target).await;
            send(&mut connection, &stream.as_ref().map(|stream| (stream.peer(), stream.workload()))).await?;
            if let Ok(stream) = stream {
                crate::Stream::over(Box::new(connection), stream.peer(), None, std::future::pending())
                    .splice(stream)
                    .await;
            }
            Ok(())
        }
        Ok(Ask::Events) => {
            let mut events = events.expect("it was kept for this");
            loop {
                let event = tokio::select! {
                    event = events.next() => event,
                    _ = connection.read_u8() => None,
                };
                let Some(event) = event else { return Ok(()) };
                send(&mut connection, &event).await?;
            }
        }
        Err(error) => {
            let message = format!(
                "the node, of version {}, cannot read the request: {error}",
                env!("CARGO_PKG_VERSION")
            );
            send(&mut connection, &Err::<Reply, _>(ErrorCode::Incompatible.with(message))).await
        }
    }
}

fn line(value: &impl Serialize) -> io::Result<Zeroizing<Vec<u8>>> {
    let mut line = Zeroizing::new(serde_json::to_vec(value)?);
    line.push(b'\n');
    Ok(line)
}

async fn send(connection: &mut Connection, value: &impl Serialize) -> io::Result<()> {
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

pub(crate) async fn call(dir: &Path, request: Request) -> Result<Reply, Error> {
    let mut connection = connect(dir).await?;
    // A shutdown waits for its instances' grace periods. Everything else has a shorter deadline than this.
    let patience =
        if matches!(request, Request::Shutdown(_)) { Duration::MAX } else { Duration::from_secs(60) };
    let exchange = async {
        send(&mut connection, &Ask::Call(Box::new(request))).await?;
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

pub(crate) async fn stream(dir: &Path, target: &Target) -> Result<crate::Stream, Error> {
    let mut connection = connect(dir).await?;
    let exchange = async {
        send(&mut connection, &Ask::Connect(target.to_string())).await?;
        receive::<Result<(NodeId, Option<String>), Error>>(&mut connection, LONGEST).await
    };
    let (peer, workload) = exchange.await.map_err(|_| crate::driver::stopped())??;
    Ok(crate::Stream::over(Box::new(connection), peer, workload, std::future::pending()))
}

pub(crate) async fn put(dir: &Path, blob: Blob, source: impl AsyncRead + Unpin) -> Result<(), Error> {
    let mut connection = connect(dir).await?;
    let exchange = async {
        send(&mut connection, &Ask::Put(blob)).await?;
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
    exchange.await.map_err(|_| crate::driver::stopped())?
}

pub(crate) async fn get(dir: &Path, blob: Blob) -> Result<impl AsyncRead + use<>, Error> {
    let mut connection = connect(dir).await?;
    let exchange = async {
        send(&mut connection, &Ask::Get(blob)).await?;
        receive::<Result<(), Error>>(&mut connection, LONGEST).await
    };
    exchange.await.map_err(|_| crate::driver::stopped())?.map(|()| connection)
}

/// Connects at once, so that the stream holds the effects of every later call.
pub(crate) fn events(dir: &Path) -> impl Stream<Item = Event> + Send + use<> {
    let asked = os::dial_locally(dir, SOCKET)
        .and_then(|mut stream| stream.write_all(&line(&Ask::Events)?).map(|()| stream));
    let connection = async { asked.and_then(adopt).ok() };
    stream::once(connection).flat_map(|connection| {
        stream::unfold(connection, async |connection| {
            let mut connection = connection?;
            Some((receive(&mut connection, u64::MAX).await.ok()?, Some(connection)))
        })
    })
}
