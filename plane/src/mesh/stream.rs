//! The bytes of one stream. They travel in frames, so that an orderly end can be told from a broken one.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use moorline_kernel::base::NodeId;
use moorline_kernel::base::codec::{self, Kind};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use super::carrier::Pipe;

/// Bytes in a frame, and in each direction's buffer.
pub(super) const BUFFER: usize = 32 << 10;
const HEADER: usize = 2;
/// How long what was written may take to leave, once the stream has been dropped.
const LINGER: Duration = Duration::from_secs(30);

/// An authenticated, encrypted byte stream between two instances, or from a controller to one.
///
/// It behaves as a TCP stream does: each direction can be shut down by itself, and what was written is
/// still sent after a drop. If the path breaks or access is withdrawn, a read fails with `ConnectionReset`.
#[derive(Debug)]
pub struct Stream {
    input: DuplexStream,
    output: DuplexStream,
    state: Arc<State>,
    peer: NodeId,
    workload: Option<String>,
    _alive: oneshot::Sender<()>,
}

#[derive(Debug, Default)]
struct State {
    /// The far end has said that it is done.
    finished: AtomicBool,
    /// The far end must not be told that.
    aborted: AtomicBool,
}

impl Stream {
    /// A stream over `pipe`, which is reset when `revoked` completes.
    pub(crate) fn over(
        pipe: Pipe,
        peer: NodeId,
        workload: Option<String>,
        revoked: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let (input, delivered) = tokio::io::duplex(BUFFER);
        let (output, written) = tokio::io::duplex(BUFFER);
        let (alive, dropped) = oneshot::channel();
        let state = Arc::<State>::default();
        let shared = state.clone();
        let (reader, writer) = tokio::io::split(pipe);
        tokio::spawn(async move {
            let mut sending = std::pin::pin!(send_frames(written, writer, &shared));
            let receiving = async {
                // A path that is broken one way is broken both ways.
                if receive_frames(reader, delivered, &shared).await.is_ok() {
                    std::future::pending().await
                }
            };
            let mut receiving = std::pin::pin!(receiving);
            let mut revoked = std::pin::pin!(revoked);
            let mut dropped = dropped;
            let mut sent = false;
            loop {
                tokio::select! {
                    biased;
                    () = &mut revoked => return,
                    _ = &mut sending, if !sent => sent = true,
                    () = &mut receiving => return,
                    _ = &mut dropped => break,
                }
            }
            if !sent {
                let _ = tokio::time::timeout(LINGER, sending).await;
            }
        });
        Self { input, output, state, peer, workload, _alive: alive }
    }

    /// The node at the far end, whose key the connection has proved.
    pub fn peer(&self) -> NodeId {
        self.peer
    }

    /// The workload at the far end. A stream that a controller opened for the operator has none.
    pub fn workload(&self) -> Option<&str> {
        self.workload.as_deref()
    }

    /// Copies both ways until both have ended. If either side breaks, or this is cut short, so is the other.
    pub(crate) async fn splice(mut self, mut other: impl End) {
        self.reset_on_drop(true);
        other.reset_on_drop(true);
        if tokio::io::copy_bidirectional_with_sizes(&mut self, &mut other, BUFFER, BUFFER).await.is_ok() {
            other.reset_on_drop(false);
        }
    }
}

/// What a stream can be spliced to.
pub(crate) trait End: AsyncRead + AsyncWrite + Unpin {
    /// Whether a drop shows at the far end as a break. A shutdown is an orderly end in any case.
    fn reset_on_drop(&self, on: bool);
}

impl End for Stream {
    fn reset_on_drop(&self, on: bool) {
        self.state.aborted.store(on, Ordering::Release);
    }
}

/// The socket is reset by the system, so this works even if the process is killed.
impl End for TcpStream {
    fn reset_on_drop(&self, on: bool) {
        crate::sys::os::reset_on_close(self, on);
    }
}

async fn send_frames(
    mut written: DuplexStream,
    mut wire: impl AsyncWrite + Unpin,
    state: &State,
) -> io::Result<()> {
    let mut frame = vec![0; HEADER + BUFFER];
    loop {
        let length = written.read(&mut frame[HEADER..]).await?;
        if length == 0 && state.aborted.load(Ordering::Acquire) {
            return Ok(());
        }
        frame[..HEADER].copy_from_slice(&(length as u16).to_be_bytes());
        wire.write_all(&frame[..HEADER + length]).await?;
        wire.flush().await?;
        if length == 0 {
            // The wire is not shut down: yamux resets only a stream that is dropped while open, and without
            // a reset the far end would wait for ever for room to write.
            return Ok(());
        }
    }
}

/// Fails only for the wire. If nobody reads any longer, what arrives is thrown away.
async fn receive_frames(
    mut wire: impl AsyncRead + Unpin,
    mut delivered: DuplexStream,
    state: &State,
) -> io::Result<()> {
    let mut frame = Vec::new();
    while read_frame(&mut wire, &mut frame).await? > 0 {
        let _ = delivered.write_all(&frame).await;
    }
    state.finished.store(true, Ordering::Release);
    Ok(())
}

async fn read_frame(wire: &mut (impl AsyncRead + Unpin), frame: &mut Vec<u8>) -> io::Result<usize> {
    frame.resize(wire.read_u16().await?.into(), 0);
    wire.read_exact(frame).await
}

/// Sends one message of the handshake that comes before a stream's bytes.
pub(crate) async fn send(pipe: &mut (impl AsyncWrite + Unpin), value: &impl Serialize) -> io::Result<()> {
    let body = codec::encode(Kind::Stream, value);
    let length = u16::try_from(body.len()).map_err(io::Error::other)?;
    pipe.write_all(&[&length.to_be_bytes()[..], &body].concat()).await?;
    pipe.flush().await
}

pub(crate) async fn receive<T: DeserializeOwned>(pipe: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let mut frame = Vec::new();
    read_frame(pipe, &mut frame).await?;
    codec::decode(Kind::Stream, &frame).map_err(io::Error::other)
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.input).poll_read(cx, buffer))?;
        if room > 0 && buffer.remaining() == room && !self.state.finished.load(Ordering::Acquire) {
            let why = "the stream broke, or access to it was withdrawn";
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::ConnectionReset, why)));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.output).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.output).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.reset_on_drop(false);
        Pin::new(&mut self.output).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use moorline_kernel::base::Identity;

    use super::*;

    /// Two ends, and what cuts the second.
    fn pair() -> (Stream, Stream, oneshot::Sender<()>) {
        let (a, b) = tokio::io::duplex(100);
        let (cut, revoked) = oneshot::channel();
        let id = Identity::from_secret(&[1; 32]).id();
        let far = Stream::over(Box::new(b), id, None, async { _ = revoked.await });
        (Stream::over(Box::new(a), id, None, std::future::pending()), far, cut)
    }

    #[tokio::test]
    async fn each_direction_ends_by_itself_and_a_drop_loses_nothing() {
        let (mut near, mut far, _cut) = pair();
        let sent = (0..300_000).map(|n| n as u8).collect::<Vec<_>>();
        near.write_all(b"ask").await.unwrap();
        near.shutdown().await.unwrap();
        let mut asked = String::new();
        far.read_to_string(&mut asked).await.unwrap();
        assert_eq!(asked, "ask");

        let answer = sent.clone();
        let mut got = Vec::new();
        tokio::spawn(async move { far.write_all(&answer).await });
        near.read_to_end(&mut got).await.unwrap();
        assert!(got == sent);
    }

    #[tokio::test]
    async fn a_cut_or_an_abort_is_an_error_and_never_an_end() {
        for aborted in [false, true] {
            let (mut near, far, cut) = pair();
            let _kept = if aborted {
                far.reset_on_drop(true);
                drop(far);
                (None, Some(cut))
            } else {
                drop(cut);
                (Some(far), None)
            };
            assert_eq!(near.read_u8().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        }
    }
}
