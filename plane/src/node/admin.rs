//! The server of the admin socket. [`crate::client::socket`] has the protocol.

use std::fs;
use std::io;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::api::{Event, JobRequest, Reply, Request};
use moorline_kernel::base::{Error, ErrorCode, clip};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use zeroize::Zeroizing;

use crate::client::socket::{Ask, Connection, LONGEST, Password, send};
use crate::mesh::Wire;
use crate::sys::state_files::SOCKET;
use crate::sys::{Task, io_error};
use crate::sys::{absent_is_fine, os};
use crate::{Events, Plane};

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
    password: Password,
    long_requests: Semaphore,
    lingering: Semaphore,
}

pub(crate) fn serve(dir: &Path, plane: Plane, password: Password) -> Result<Task, Error> {
    let path = dir.join(SOCKET);
    let listener = absent_is_fine(fs::remove_file(&path)).and_then(|()| os::listen_locally(dir, SOCKET));
    let listener = listener.map_err(io_error(format_args!("cannot listen on {}", path.display())))?;
    Ok(Task::spawn(async move {
        let mut clients = JoinSet::new();
        let lingering = Semaphore::new(LINGERING.min(os::descriptor_limit() / 2) as usize);
        let places = Arc::new(Places { password, long_requests: Semaphore::new(LONG_REQUESTS), lingering });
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
    match places.password.begins(&line) {
        Some(true) => {}
        Some(false) => return Err(io::ErrorKind::PermissionDenied.into()),
        None => return Err(io::Error::other("it has no password")),
    }
    if line.len() as u64 == SHORT && !line.ends_with(b"\n") {
        let _place = places.long_requests.acquire().await;
        timeout(PATIENCE, connection.take(LONGEST - SHORT).read_until(b'\n', &mut line)).await??;
    }
    Ok(serde_json::from_slice(&line[Password::LENGTH..])?)
}

impl Ask {
    fn lingers(&self) -> bool {
        match self {
            Self::Call(request) => matches!(**request, Request::Job(JobRequest::Await(_))),
            Self::Events | Self::Connect(_) | Self::Get(_) | Self::Host(..) => true,
            Self::Put(_) | Self::Backup { .. } => false,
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
            let blob_store = plane.blob_store().map_err(io::Error::other)?;
            let wanted = !blob_store.notice(blob).await;
            send(&mut connection, &wanted).await?;
            let stored = if wanted { blob_store.put(blob, &mut connection).await } else { Ok(()) };
            send(&mut connection, &stored).await
        }
        Ok(Ask::Get(blob)) => {
            let file = plane.open_blob(blob).await;
            send(&mut connection, &file.as_ref().map(drop)).await?;
            tokio::io::copy_buf(
                &mut BufReader::with_capacity(
                    1 << 20,
                    tokio::fs::File::from_std(file.map_err(io::Error::other)?),
                ),
                &mut connection,
            )
            .await
            .map(drop)
        }
        Ok(Ask::Backup { recovery_key, stale }) => {
            let plane = plane.acting_as(&format!("uid {uid}"));
            let write = if stale { plane.stale() } else { plane }.backup_writer(recovery_key);
            send(&mut connection, &Ok::<(), Error>(())).await?;
            Wire::run(Box::new(connection), |wire| wire.send_file(write).map(|()| wire.linger())).await
        }
        Ok(Ask::Host(host, request)) => {
            let pipe = plane.stream_to_host(host, request).await;
            send(&mut connection, &pipe.as_ref().map(drop)).await?;
            tokio::io::copy_bidirectional_with_sizes(
                &mut connection,
                &mut pipe.map_err(io::Error::other)?,
                256 << 10,
                256 << 10,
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
                crate::mesh::Stream::over(Box::new(connection), stream.peer(), None, std::future::pending())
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
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let error = ErrorCode::Forbidden
                .with("the key in this directory is not that of the node that runs in it");
            send(&mut connection, &Err::<Reply, _>(error)).await
        }
        Err(error) => {
            let message = format!(
                "the node, of version {}, cannot read the request; use a command of that version: {}",
                env!("CARGO_PKG_VERSION"),
                clip(&error.to_string(), 200)
            );
            send(&mut connection, &Err::<Reply, _>(ErrorCode::Incompatible.with(message))).await
        }
    }
}
