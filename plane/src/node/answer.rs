//! The server's side of the [protocol](crate::client::protocol), whichever way a client has come.

use std::io;
use std::time::Duration;

use moorline_kernel::api::{Event, JobRequest, Reply, Request};
use moorline_kernel::base::{Error, ErrorCode, clip};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use zeroize::Zeroizing;

use crate::client::protocol::{Ask, Connection, LONGEST, Password, send};
use crate::client::pull_order::{PullNews, PullOrder};
use crate::mesh::{Pipe, Stream, Wire};
use crate::sys::os;
use crate::{Events, Plane};
use futures::future::BoxFuture;

/// A longer request has to wait for one of a few places, which bounds the memory that requests take.
const SHORT: u64 = 64 << 10;
const LONG_REQUESTS: usize = 16;
/// How long a client has for its request.
const PATIENCE: Duration = Duration::from_secs(30);
/// Clients that stay for as long as they like: readers of events, streams and blobs, and those who wait for a job. A
/// further one is refused, so that they never keep a command out. They get half of the descriptors at most.
const LINGERING: u64 = 16_384;

/// What the clients that come one way share.
pub(super) struct Places {
    long_requests: Semaphore,
    lingering: Semaphore,
}

/// One client.
pub(super) struct Client<'a> {
    /// It has the client's name and rights.
    pub plane: Plane,
    pub password: Option<&'a Password>,
    /// Only an operator has these, and with them the node's own streams and backups.
    pub events: Option<Events>,
    /// For a remote operator: completes when its access has ended. It is told whether a stale reading is asked for.
    pub lapsed: Option<&'a (dyn Fn(bool) -> BoxFuture<'a, ()> + Sync)>,
}

impl Places {
    pub fn new() -> Self {
        Self {
            long_requests: Semaphore::new(LONG_REQUESTS),
            lingering: Semaphore::new(LINGERING.min(os::descriptor_limit() / 2) as usize),
        }
    }

    async fn read_request(
        &self,
        connection: &mut Connection,
        password: Option<&Password>,
    ) -> io::Result<Ask> {
        let mut line = Zeroizing::new(Vec::new());
        timeout(PATIENCE, connection.take(SHORT).read_until(b'\n', &mut line)).await??;
        let start = match password.map(|password| password.begins(&line)) {
            None => 0,
            Some(Some(true)) => Password::LENGTH,
            Some(Some(false)) => return Err(io::ErrorKind::PermissionDenied.into()),
            Some(None) => return Err(io::Error::other("it has no password")),
        };
        if line.len() as u64 == SHORT && !line.ends_with(b"\n") {
            let _place = self.long_requests.acquire().await;
            timeout(PATIENCE, connection.take(LONGEST - SHORT).read_until(b'\n', &mut line)).await??;
        }
        Ok(serde_json::from_slice(&line[start..])?)
    }

    pub async fn answer(&self, mut connection: Connection, client: Client<'_>) -> io::Result<()> {
        let Client { plane, password, events, lapsed } = client;
        let is_operator = events.is_some();
        let ask = match self.read_request(&mut connection, password).await {
            Ok(ask) => ask,
            Err(error) => return send(&mut connection, &Err::<(), _>(unreadable(&error, is_operator))).await,
        };
        let events = events.filter(|_| matches!(ask, Ask::Events));
        let place = lingers(&ask).then(|| self.lingering.try_acquire());
        if let Some(Err(_)) = place {
            let error = ErrorCode::Busy.with("the node has as many waiting clients as it can take");
            return match events {
                Some(_) => send(&mut connection, &Event::problem("events".into(), error)).await,
                None => send(&mut connection, &Err::<(), _>(error)).await,
            };
        }
        let lapsed = match (&ask, lapsed) {
            (Ask::Call(_), _) if !lingers(&ask) => None,
            (Ask::Output { stale, .. } | Ask::Backup { stale, .. }, Some(lapsed)) => Some(lapsed(*stale)),
            (_, lapsed) => lapsed.map(|lapsed| lapsed(false)),
        };
        let served = serve(
            ask,
            connection,
            Client { plane, password, events, lapsed: None },
            (is_operator, lapsed.is_some()),
        );
        match lapsed {
            Some(lapsed) => tokio::select! { served = served => served, () = lapsed => Ok(()) },
            None => served.await,
        }
    }
}

async fn serve(
    ask: Ask,
    mut connection: Connection,
    client: Client<'_>,
    (is_operator, is_remote): (bool, bool),
) -> io::Result<()> {
    let Client { plane, password, events, .. } = client;
    match ask {
        Ask::Call(request) => {
            let reply = match *request {
                Request::Resolve { workload } => plane.resolve(&workload).await.map(Reply::Endpoints),
                request => plane.call(request).await,
            };
            send(&mut connection, &reply).await?;
        }
        Ask::Put(blob) => {
            let wanted = async { plane.check_upload(blob).await.and(Ok(!plane.has_blob(blob).await?)) }.await;
            send(&mut connection, &wanted).await?;
            if wanted == Ok(true) {
                let stored = plane.put_blob(blob, &mut connection).await;
                send(&mut connection, &stored).await?;
            }
        }
        Ask::Output { job, stale } => {
            let plane = if stale { &plane.stale() } else { &plane };
            let source = plane.open_output(job).await;
            send(&mut connection, &source.as_ref().map(drop).map_err(Error::clone)).await?;
            if let Ok(source) = source {
                tokio::io::copy_buf(&mut BufReader::with_capacity(1 << 20, source), &mut connection).await?;
                // A file that has shrunk would otherwise leave the client waiting.
                connection.shutdown().await?;
            }
        }
        Ask::Actor(message) => {
            send(&mut connection, &Ok::<_, Error>(plane.call_actor(None, &message).await)).await?
        }
        Ask::Exec(order) => return splice(plane.open_exec(order).await, connection).await,
        Ask::Pull(order) => pull(&plane, order, &mut connection).await?,
        _ if !is_operator => {
            send(
                &mut connection,
                &Err::<(), _>(ErrorCode::Forbidden.with("only the node's own operator can ask that")),
            )
            .await?;
        }
        Ask::Backup { recovery_key, stale } => {
            let write = if stale { plane.stale() } else { plane }.backup_writer(recovery_key);
            send(&mut connection, &Ok::<(), Error>(())).await?;
            return Wire::run(Box::new(connection), |wire| wire.send_file(write).map(|()| wire.linger()))
                .await;
        }
        Ask::Host(host, request) => {
            return splice(plane.stream_to_host(host, request).await, connection).await;
        }
        Ask::Connect(target, only) => {
            let stream = plane.open_stream(&target, only).await;
            send(&mut connection, &stream.as_ref().map(|stream| (stream.peer(), stream.workload()))).await?;
            if let Ok(stream) = stream {
                Stream::over(Box::new(connection), stream.peer(), None, std::future::pending())
                    .splice(stream)
                    .await;
                return Ok(());
            }
        }
        Ask::Events => {
            let mut events = events.expect("it was kept for this");
            if is_remote {
                let verdict = plane.whoami().await.map(drop);
                send(&mut connection, &verdict).await?;
                if verdict.is_err() {
                    return hang_up(connection).await;
                }
            }
            loop {
                let event = tokio::select! {
                    event = events.next() => event,
                    _ = connection.read_u8() => None,
                };
                let Some(event) = event else { break };
                send(&mut connection, &event).await?;
            }
        }
    }
    if password.is_none() { hang_up(connection).await } else { Ok(()) }
}

/// A stream from another machine may lose what it has yet to send when it is dropped, so the client hangs up first.
async fn hang_up(mut connection: Connection) -> io::Result<()> {
    let _ = timeout(PATIENCE, connection.read_u8()).await;
    Ok(())
}

/// Tells the client whether a host has taken its stream, and joins the two.
async fn splice(opened: Result<Pipe, Error>, mut connection: Connection) -> io::Result<()> {
    send(&mut connection, &opened.as_ref().map(drop)).await?;
    let Ok(mut pipe) = opened else { return hang_up(connection).await };
    tokio::io::copy_bidirectional_with_sizes(&mut connection, &mut pipe, 256 << 10, 256 << 10).await.map(drop)
}

/// It ends if the client hangs up.
async fn pull(plane: &Plane, order: PullOrder, connection: &mut Connection) -> io::Result<()> {
    let (tell, mut told) = tokio::sync::mpsc::channel(1);
    let plane = plane.watching_pulls(move |progress| drop(tell.try_send(progress.clone())));
    let mut pulling = Box::pin(plane.pull(order));
    loop {
        tokio::select! {
            pulled = &mut pulling => return send(connection, &pulled.map(PullNews::Done)).await,
            Some(progress) = told.recv() => send(connection, &Ok::<_, Error>(PullNews::Progress(progress))).await?,
            _ = connection.read_u8() => return Ok(()),
        }
    }
}

fn lingers(ask: &Ask) -> bool {
    match ask {
        Ask::Call(request) => matches!(**request, Request::Job(JobRequest::Await(_))),
        Ask::Events
        | Ask::Connect(..)
        | Ask::Output { .. }
        | Ask::Host(..)
        | Ask::Actor(_)
        | Ask::Pull(_)
        | Ask::Exec(_) => true,
        Ask::Put(_) | Ask::Backup { .. } => false,
    }
}

fn unreadable(error: &io::Error, is_operator: bool) -> Error {
    match error.kind() {
        io::ErrorKind::PermissionDenied if is_operator => {
            ErrorCode::Forbidden.with("the key in this directory is not that of the node that runs in it")
        }
        io::ErrorKind::PermissionDenied => {
            ErrorCode::Forbidden.with("that is not the password of the process that has this port")
        }
        _ => ErrorCode::Incompatible.with(format!(
            "the node, of version {}, cannot read the request; use a command of that version: {}",
            env!("CARGO_PKG_VERSION"),
            clip(&error.to_string(), 200)
        )),
    }
}
