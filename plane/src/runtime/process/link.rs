//! The host's connection to one keeper.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::time::Duration;

use moorline_kernel::base::Name;
use moorline_kernel::model::Exit;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use super::keeper::descriptors;
use super::keeper::launch_spec::LaunchSpec;
use super::keeper::protocol::{self, FromKeeper, Hello, ToKeeper};
use super::keeper::unreaped::Unreaped;

pub(super) struct Link {
    stream: UnixStream,
    received: Vec<u8>,
    files: VecDeque<OwnedFd>,
    /// These two have come by the time that the keeper says `Running`, unless it is release 1's.
    pub hello: Option<Hello>,
    pub proxies: BTreeMap<Name, Vec<TcpListener>>,
    /// Absent for a keeper that an earlier start of the node spawned.
    child: Option<Unreaped>,
}

/// A keeper that has just been spawned, and the socket that is its standard input.
pub(super) struct Spawned(pub Unreaped, pub std::os::unix::net::UnixStream);

impl Link {
    pub fn new(stream: std::os::unix::net::UnixStream, child: Option<Unreaped>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream: UnixStream::from_std(stream)?,
            received: Vec::new(),
            files: VecDeque::new(),
            hello: None,
            proxies: BTreeMap::new(),
            child,
        })
    }

    pub async fn begin(Spawned(child, stream): Spawned, launch_spec: LaunchSpec) -> Result<Self, Exit> {
        let mut link = Self::new(stream, Some(child)).map_err(|error| Exit::failed(&error.to_string()))?;
        link.send(&ToKeeper::Run(Box::new(launch_spec))).await;
        Ok(link)
    }

    /// A keeper that has gone shows in `next`.
    pub async fn send(&mut self, order: &ToKeeper) {
        let _ = self.stream.write_all(&protocol::frame(order)).await;
    }

    /// The next message, or `None` once the keeper has gone. Dropping the future loses no message.
    pub async fn next(&mut self) -> Option<FromKeeper> {
        loop {
            match protocol::take(&mut self.received).ok()? {
                Some(FromKeeper::Hello(hello)) => self.hello = Some(hello),
                Some(FromKeeper::Proxy(name, count)) => {
                    let listeners = self.files.drain(..count.min(self.files.len()));
                    self.proxies.insert(name, listeners.map(TcpListener::from).collect());
                }
                Some(message) => return Some(message),
                None => {
                    let receive = || descriptors::receive(&self.stream, &mut self.received, &mut self.files);
                    self.stream
                        .async_io(Interest::READABLE, receive)
                        .await
                        .ok()
                        .filter(|length| *length > 0)?;
                }
            }
        }
    }

    /// Collects the keeper once it has exited, which on a stalled disk can be long after its run.
    pub fn finish(self) {
        let Some(mut keeper) = self.child else { return };
        tokio::spawn(async move {
            let mut pause = Duration::from_millis(1);
            while keeper.0.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None))) {
                tokio::time::sleep(pause).await;
                pause = Duration::from_secs(1).min(pause * 2);
            }
            keeper.0.take();
        });
    }
}
