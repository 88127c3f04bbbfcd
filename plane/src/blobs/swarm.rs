//! Fetching a package or a layer from several hosts at once. The controllers are asked only once those have nothing more
//! to give.

use std::io;
use std::time::Duration;

use futures::future::join_all;
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::port::Source;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::chunks::{self, SILENCE};
use super::pieces::Pieces;
use crate::mesh::Pipe;

/// A peer that is silent for this long is given up.
const PEER_SILENCE: Duration = Duration::from_secs(5);
/// How long the peers may bring nothing. Those further up the line give up on a silent one well before that.
const STARVED: Duration = Duration::from_secs(15);
/// A piece is asked of a second source once the first has had it for this long, and for four times what the second needs.
const OVERDUE: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_millis(20);
/// How long a download may get nowhere.
const PATIENCE: Duration = Duration::from_secs(30);

struct Download<'a, F> {
    pieces: &'a Pieces,
    /// Opens a stream to a source that has agreed to serve the pieces.
    open: F,
    /// When each piece was asked for, while that is unanswered.
    asked: Mutex<Vec<Option<Instant>>>,
}

/// Completes the pieces.
pub(super) async fn download<F, O>(
    pieces: &Pieces,
    peers: &[Source],
    controllers: &[Source],
    open: F,
) -> io::Result<()>
where
    F: Fn(Source) -> O,
    O: Future<Output = io::Result<Pipe>>,
{
    let total = chunks::count(pieces.blob);
    let download = Download { pieces, open, asked: Mutex::new(vec![None; total as usize]) };
    let from_anyone = async {
        let mut from_peers = std::pin::pin!(join_all(peers.iter().map(|peer| download.use_peer(peer))));
        tokio::select! {
            biased;
            _ = &mut from_peers => return download.use_controllers(controllers).await,
            () = download.starved() => {}
        }
        let from_peers = async {
            from_peers.await;
            std::future::pending().await
        };
        tokio::select! {
            result = download.use_controllers(controllers) => result,
            never = from_peers => never,
        }
    };
    tokio::select! {
        biased;
        () = pieces.exceed(total - 1) => Ok(()),
        result = from_anyone => result,
    }
}

fn is_busy(error: &io::Error) -> bool {
    error
        .get_ref()
        .and_then(|inner| inner.downcast_ref::<Error>())
        .is_some_and(|error| error.code() == ErrorCode::Busy)
}

impl<F: Fn(Source) -> O, O: Future<Output = io::Result<Pipe>>> Download<'_, F> {
    fn is_whole(&self) -> bool {
        self.pieces.count() == chunks::count(self.pieces.blob)
    }

    async fn starved(&self) {
        while timeout(STARVED, self.pieces.exceed(self.pieces.count())).await.is_ok() {}
    }

    /// One that lies or stalls is not asked again.
    async fn use_peer(&self, peer: &Source) {
        loop {
            match self.use_source(peer, PEER_SILENCE).await {
                Err(error) if is_busy(&error) => sleep(IDLE * 5).await,
                Err(error) => {
                    return tracing::debug!(peer = %peer.node, %error, "a peer gives no more pieces");
                }
                Ok(()) => return,
            }
        }
    }

    /// One at a time. One that is only busy is waited for.
    async fn use_controllers(&self, controllers: &[Source]) -> io::Result<()> {
        let began = Instant::now();
        let mut hopeful_at = began;
        while !self.is_whole() {
            let before = self.pieces.count();
            let mut why = "no node that has it is in reach".to_owned();
            for controller in controllers {
                let Err(error) = self.use_source(controller, SILENCE).await else { return Ok(()) };
                if is_busy(&error) {
                    hopeful_at = Instant::now();
                }
                why = format!("{}: {error}", controller.node);
            }
            if self.pieces.count() > before {
                hopeful_at = Instant::now();
            } else if hopeful_at.elapsed() >= PATIENCE {
                return Err(io::Error::other(why));
            }
            sleep((began.elapsed() / 4).clamp(IDLE, Duration::from_secs(2))).await;
        }
        Ok(())
    }

    /// Returns once the pieces are whole.
    async fn use_source(&self, source: &Source, silence: Duration) -> io::Result<()> {
        let mut pipe = timeout(silence, (self.open)(source.clone())).await??;
        self.pieces.greet(&mut pipe, silence).await?;
        let mut pace = Duration::ZERO;
        while !self.is_whole() {
            let Some(index) = self.take_next(OVERDUE.max(pace * 4)) else {
                sleep(IDLE).await;
                continue;
            };
            let began = Instant::now();
            let fetched = self.pieces.fetch(&mut pipe, index, silence).await;
            self.asked.lock()[index as usize] = None;
            match fetched? {
                true => pace = began.elapsed(),
                // Another source may have it.
                false => sleep(IDLE * 2).await,
            }
        }
        Ok(())
    }

    /// The first that is missing, since that is what the hosts behind this one will ask for first.
    fn take_next(&self, overdue: Duration) -> Option<u64> {
        let mut asked = self.asked.lock();
        let is_free = |(index, at): &(u64, &mut Option<Instant>)| {
            at.is_none_or(|at| at.elapsed() >= overdue) && !self.pieces.has(*index)
        };
        let (index, at) = (0..).zip(asked.iter_mut()).find(is_free)?;
        *at = Some(Instant::now());
        Some(index)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use moorline_kernel::base::Identity;
    use moorline_kernel::model::Blob;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::super::chunks::{CHUNK, Offered};
    use super::*;

    const PIECES: u64 = 6;

    #[derive(Clone)]
    enum Server {
        Honest(Arc<Pieces>),
        /// It sends the values, and then nothing.
        Stalled(Vec<u8>),
    }

    fn bytes() -> Vec<u8> {
        (0..PIECES * CHUNK - 7).map(|at| (at % 251) as u8).collect()
    }

    fn offered() -> Offered {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&bytes()).and_then(|()| file.rewind()).unwrap();
        Offered::new(file, Blob::of(&bytes())).unwrap()
    }

    fn honest() -> Server {
        Server::Honest(Arc::new(Pieces::whole(offered())))
    }

    fn liar() -> Server {
        let offered = offered();
        (0..PIECES).for_each(|index| offered.file.write_all_at(b"lie", index * CHUNK).unwrap());
        Server::Honest(Arc::new(Pieces::whole(offered)))
    }

    fn empty() -> (Arc<Pieces>, std::fs::File) {
        let file = tempfile::tempfile().unwrap();
        (Arc::new(Pieces::new(Blob::of(&bytes()), file.try_clone().unwrap())), file)
    }

    /// The last server is the controller. Returns how many pieces' worth each has sent.
    async fn fetch((pieces, file): (Arc<Pieces>, std::fs::File), servers: &[Server]) -> Vec<u64> {
        let source = |at: usize| Source {
            node: Identity::from_secret(&[at as u8; 32]).id(),
            addrs: vec![],
            fence: None,
        };
        let sources = Vec::from_iter((0..servers.len()).map(source));
        let relays = Mutex::new(Vec::new());
        let open = |asked: Source| {
            let at = sources.iter().position(|source| *source == asked).unwrap();
            let (server, relays) = (servers[at].clone(), &relays);
            async move {
                let (near, outer) = tokio::io::duplex(1 << 16);
                let (inner, far) = tokio::io::duplex(1 << 16);
                let mut far: Pipe = Box::new(far);
                match server {
                    Server::Honest(theirs) if !theirs.is_begun().await => {
                        return Err(io::Error::other(ErrorCode::Busy.with("not yet")));
                    }
                    Server::Honest(theirs) => tokio::spawn(async move { theirs.serve(&mut far).await }),
                    Server::Stalled(values) => tokio::spawn(async move {
                        far.write_all(&values).await?;
                        far.read_to_end(&mut Vec::new()).await.map(drop)
                    }),
                };
                relays.lock().push((at, tokio::spawn(relay(inner, outer))));
                Ok(Box::new(near) as Pipe)
            }
        };
        let (controller, peers) = sources.split_last().unwrap();
        download(&pieces, peers, std::slice::from_ref(controller), open).await.unwrap();
        let mut got = vec![0; bytes().len()];
        file.read_exact_at(&mut got, 0).unwrap();
        assert!(got == bytes());
        let mut sent = vec![0; servers.len()];
        for (at, relay) in relays.into_inner() {
            sent[at] += relay.await.unwrap() / CHUNK.saturating_sub(7);
        }
        sent
    }

    /// Counts the server's bytes, until the client has gone.
    async fn relay(server: tokio::io::DuplexStream, client: tokio::io::DuplexStream) -> u64 {
        let ((mut from_server, mut to_server), (mut from_client, mut to_client)) =
            (tokio::io::split(server), tokio::io::split(client));
        let mut sent = 0;
        let down = async {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
                sent += length as u64;
                let _ = to_client.write_all(&buffer[..length]).await;
            }
        };
        tokio::select! {
            () = down => {}
            _ = tokio::io::copy(&mut from_client, &mut to_server) => {}
        }
        sent
    }

    #[tokio::test]
    async fn peers_share_the_work_and_one_that_lies_or_stalls_costs_one_piece() {
        let stalled = Server::Stalled(offered().values.concat());
        let sent = fetch(empty(), &[liar(), stalled, honest(), honest(), honest()]).await;
        assert!(sent[0] == 1 && sent[1] == 0 && sent[2] > 0 && sent[3] > 0 && sent[4] == 0, "{sent:?}");
    }

    #[tokio::test]
    async fn the_controller_sends_only_what_an_earlier_try_and_the_peers_have_not() {
        let (pieces, file) = empty();
        file.write_all_at(&bytes()[..4 * CHUNK as usize], 0).unwrap();
        file.write_all_at(b"rot", CHUNK).unwrap();
        assert_eq!(fetch((pieces, file), &[liar(), honest()]).await, [1, 3]);
    }

    #[tokio::test]
    async fn a_host_serves_pieces_while_it_lacks_others() {
        let (first, _) = empty();
        let (near, far) = tokio::io::duplex(1 << 16);
        let mut near: Pipe = Box::new(near);
        tokio::spawn(async { Pieces::whole(offered()).serve(&mut (Box::new(far) as Pipe)).await });
        first.greet(&mut near, SILENCE).await.unwrap();
        let second = empty();
        let theirs = second.0.clone();
        let lead = async {
            for index in 0..PIECES {
                assert!(first.fetch(&mut near, index, SILENCE).await.unwrap());
                theirs.exceed(index).await;
            }
        };
        let servers = [Server::Honest(first.clone()), honest()];
        assert_eq!(tokio::join!(lead, fetch(second, &servers)).1, [PIECES, 0]);
    }
}
