//! The host's connection to one keeper.

use std::process::Child;
use std::sync::Arc;
use std::time::Duration;

use moorline_kernel::model::{Exit, Fence, Ports};
use moorline_kernel::port::{LeaseEnd, RunId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::site::Site;
use crate::lane::Lane;
use crate::runtime::keeper::protocol::{self, Brief, FromKeeper, ToKeeper};

/// How long a start-up waits for a keeper that is alive and does not answer.
const GREETING: Duration = Duration::from_secs(2);

pub(super) struct Link {
    stream: UnixStream,
    received: Vec<u8>,
    /// Absent for a keeper that an earlier start of the node spawned.
    child: Option<Unreaped>,
}

/// A keeper that has just been spawned, and the socket that is its standard input.
pub(super) struct Spawned(pub Unreaped, pub std::os::unix::net::UnixStream);

/// A child of the application's process. It is waited for by id, so that the application's other
/// children are left to the application.
pub(super) struct Unreaped(pub Option<Child>);

impl Drop for Unreaped {
    fn drop(&mut self) {
        // The node has gone and the process carries on. The keeper must not end as a zombie in it.
        if let Some(mut child) = self.0.take() {
            let _ = std::thread::Builder::new()
                .name("moorline-reaper".into())
                .stack_size(64 << 10)
                .spawn(move || child.wait());
        }
    }
}

impl Link {
    fn new(stream: std::os::unix::net::UnixStream, child: Option<Unreaped>) -> std::io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream: UnixStream::from_std(stream)?, received: Vec::new(), child })
    }

    pub async fn begin(Spawned(child, stream): Spawned, brief: Brief) -> Result<Self, Exit> {
        let mut link = Self::new(stream, Some(child)).map_err(|error| Exit::failed(&error.to_string()))?;
        link.send(&ToKeeper::Run(Box::new(brief))).await;
        Ok(link)
    }

    /// The keeper of `fence` if it is alive, and otherwise how its run ended.
    pub async fn adopt(
        site: &Arc<Site>,
        fence: Fence,
        lane: &Lane,
    ) -> Result<(Self, RunId, Ports, Option<LeaseEnd>), (RunId, Exit)> {
        if let Ok(mut link) = site.connect(fence).and_then(|stream| Self::new(stream, None)) {
            match tokio::time::timeout(GREETING, link.next()).await {
                Ok(Some(FromKeeper::Running { run, ports, lease })) => return Ok((link, run, ports, lease)),
                // It is frozen, not gone, so a second one must not be started.
                Err(_) => return Ok((link, RunId { fence, restarts: 0 }, Ports::new(), None)),
                Ok(Some(FromKeeper::Exited(_)) | None) => {}
            }
        }
        let site = site.clone();
        Err(lane.run(move || site.post_mortem(fence)).await)
    }

    /// A keeper that has gone shows in `next`.
    pub async fn send(&mut self, order: &ToKeeper) {
        let _ = self.stream.write_all(&protocol::frame(order)).await;
    }

    /// Nothing, once the keeper has gone. Dropping the future loses no message.
    pub async fn next(&mut self) -> Option<FromKeeper> {
        loop {
            if let Some(message) = protocol::take(&mut self.received).ok()? {
                return Some(message);
            }
            self.stream.read_buf(&mut self.received).await.ok().filter(|length| *length > 0)?;
        }
    }

    /// Collects the keeper, which is exiting, and passes `exit` on.
    pub async fn finish(self, exit: Exit, lane: &Lane) -> Exit {
        let Self { stream, child, .. } = self;
        drop(stream);
        if let Some(mut unreaped) = child {
            lane.run(move || unreaped.0.take().map(|mut child| child.wait())).await;
        }
        exit
    }
}
