//! Frames on an open stream: four bytes of length, big-endian, then that many bytes.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use futures::io::{BufReader, BufWriter};
use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use libp2p::{PeerId, Stream};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::config::Config;
use crate::event::{Event, Sink};
use crate::key::Key;
use crate::orders::{Order, Orders};
use crate::policy::PeerPolicies;
use crate::pool::Handle;

/// A connection may have this many of the largest frames' worth of bytes waiting to be written.
const QUEUED_FRAMES: usize = 4;
const BUFFER: usize = 4096;

/// The queues of the open connections.
#[derive(Debug)]
pub(crate) struct Connections {
    outboxes: Mutex<HashMap<u64, Outbox>>,
    next: AtomicU64,
    pub policies: PeerPolicies,
    site: u64,
    max_frame: usize,
    max_stranger_frame: usize,
}

#[derive(Debug)]
struct Outbox {
    frames: mpsc::UnboundedSender<Vec<u8>>,
    queued: Arc<AtomicUsize>,
    /// Dropping this ends the connection, even in the middle of a write.
    _open: oneshot::Sender<()>,
}

/// An authenticated stream. Dropping it closes its libp2p connection.
#[derive(Debug)]
pub(crate) struct Link {
    peer: Key,
    site: u64,
    stream: Stream,
    closer: Closer,
}

#[derive(Debug)]
pub(crate) struct Closer(pub Handle, pub Orders);

impl Drop for Closer {
    fn drop(&mut self) {
        self.1.send(Order::Close(self.0.id));
    }
}

impl Connections {
    pub fn new(config: &Config) -> Self {
        let Config { site, max_frame, max_stranger_frame, .. } = *config;
        Self {
            outboxes: Mutex::default(),
            next: AtomicU64::new(1),
            policies: PeerPolicies::default(),
            site,
            max_frame,
            max_stranger_frame,
        }
    }

    /// Before any frame, each end sends its site.
    pub async fn greet(&self, peer: Key, mut stream: Stream, closer: Closer) -> io::Result<Link> {
        let mut site = [0; 8];
        stream.write_all(&self.site.to_be_bytes()).await?;
        stream.flush().await?;
        stream.read_exact(&mut site).await?;
        let site = u64::from_be_bytes(site);
        closer.1.send(Order::SiteKnown(closer.0.id, site));
        Ok(Link { peer, site, stream, closer })
    }

    pub fn send(&self, conn: u64, bytes: Vec<u8>) {
        let mut outboxes = self.outboxes.lock();
        let Some(outbox) = outboxes.get(&conn) else { return };
        if outbox.queued.fetch_add(bytes.len(), Ordering::Relaxed) > QUEUED_FRAMES * self.max_frame {
            tracing::debug!(conn, "the peer is not reading; closing");
            outboxes.remove(&conn);
        } else {
            let _ = outbox.frames.send(bytes);
        }
    }

    pub fn close(&self, conn: u64) {
        self.outboxes.lock().remove(&conn);
    }

    /// Carries frames until either side closes.
    pub async fn serve<T>(&self, link: Link, dial: Option<u64>, sink: &Sink<T>) {
        let Link { peer, site, stream, closer } = link;
        let conn = self.next.fetch_add(1, Ordering::Relaxed);
        let (frames, outgoing) = mpsc::unbounded_channel();
        let (open, closed) = oneshot::channel();
        let queued = Arc::new(AtomicUsize::new(0));
        self.outboxes.lock().insert(conn, Outbox { frames, queued: queued.clone(), _open: open });
        sink.send(Event::Connected { conn, peer, site, dial }).await;

        let (reader, writer) = stream.split();
        let result = tokio::select! {
            result = write_frames(writer, outgoing, &queued) => result,
            result = self.read_frames(reader, conn, closer.0.peer, sink) => result,
            _ = closed => Ok(()),
        };
        tracing::trace!(conn, ?result, "closed");
        self.close(conn);
        drop(closer);
        sink.send(Event::Closed { conn }).await;
    }

    async fn read_frames<T>(
        &self,
        reader: impl AsyncRead + Unpin,
        conn: u64,
        peer: PeerId,
        sink: &Sink<T>,
    ) -> io::Result<()> {
        let mut reader = BufReader::with_capacity(BUFFER, reader);
        loop {
            let mut header = [0; 4];
            reader.read_exact(&mut header).await?;
            let length = u32::from_be_bytes(header) as usize;
            if length > self.max_frame
                || (length > self.max_stranger_frame && !self.policies.of(&peer).member)
            {
                tracing::warn!(%peer, length, "refused a frame that is too large");
                return Err(io::ErrorKind::InvalidData.into());
            }
            // Memory grows with the bytes that arrive, not with the length that a peer claims.
            let mut bytes = Vec::with_capacity(length.min(BUFFER));
            if (&mut reader).take(length as u64).read_to_end(&mut bytes).await? < length {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            sink.send(Event::Received { conn, bytes }).await;
        }
    }
}

async fn write_frames(
    writer: impl AsyncWrite + Unpin,
    mut frames: mpsc::UnboundedReceiver<Vec<u8>>,
    queued: &AtomicUsize,
) -> io::Result<()> {
    let mut writer = BufWriter::with_capacity(BUFFER, writer);
    while let Some(frame) = frames.recv().await {
        let length = u32::try_from(frame.len()).map_err(|_| io::ErrorKind::InvalidInput)?;
        writer.write_all(&length.to_be_bytes()).await?;
        writer.write_all(&frame).await?;
        queued.fetch_sub(frame.len(), Ordering::Relaxed);
        if frames.is_empty() {
            writer.flush().await?;
        }
    }
    Ok(())
}
